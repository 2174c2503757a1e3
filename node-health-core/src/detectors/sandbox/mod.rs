//! `SandboxFailing` and `SandboxWedged`.

use serde::{Deserialize, Serialize};

use super::Detector;
use crate::alerts::AlertKind;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sandbox {}

impl Detector for Sandbox {
    const KINDS: &[&AlertKind] = &[];
}
