//! Checks that every dependency may ship inside our static binary.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use spdx::{Expression, ParseMode};

use crate::shell::{Run, cargo};

/// None asks for more than a notice.
const ALLOWED: [&str; 9] = [
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Zlib",
];

fn is_allowed(licence: &str) -> bool {
    // The lax mode reads the old `MIT/Apache-2.0`.
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
        expression.evaluate(|term| {
            term.license
                .id()
                .is_some_and(|id| ALLOWED.contains(&id.name))
        })
    })
}

pub fn check(workspace: &Path) -> Result<()> {
    let metadata = cargo()
        .current_dir(workspace)
        .args(["metadata", "--locked", "--format-version=1"])
        .args(
            ["x86_64", "aarch64"].map(|arch| format!("--filter-platform={arch}-unknown-linux-gnu")),
        )
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"]
        .as_array()
        .context("cargo listed no packages")?;
    let refused: Vec<_> = packages
        .iter()
        .filter(|package| !package["license"].as_str().is_some_and(is_allowed))
        .map(|package| format!("{} under {}", package["name"], package["license"]))
        .collect();
    ensure!(
        refused.is_empty(),
        "xtask/src/licences.rs does not allow {}",
        refused.join(", ")
    );
    eprintln!("The licences of {} packages are allowed", packages.len());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_choice_must_be_allowed_and_every_obligation() {
        for licence in [
            "MIT",
            "MIT/Apache-2.0",
            "MIT OR LGPL-2.1-or-later",
            "(MIT OR GPL-2.0) AND ISC",
        ] {
            assert!(is_allowed(licence), "{licence}");
        }
        for licence in ["", "LGPL-2.1-only", "MIT AND GPL-2.0", "Proprietary"] {
            assert!(!is_allowed(licence), "{licence}");
        }
    }
}
