//! Decides which DRA devices get a taint rule: those at a PCI address that their node's agent has withdrawn.

use std::collections::{BTreeMap, BTreeSet};

use node_health_api::{PciAddress, PciRange};
use smol_str::SmolStr;

/// How a rule selects a device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceName {
    pub driver: SmolStr,
    pub pool: SmolStr,
    pub device: SmolStr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub device: DeviceName,
    pub node: SmolStr,
    pub address: PciAddress,
}

/// What matters of a ResourceSlice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub driver: SmolStr,
    pub pool: SmolStr,
    /// Only the slices with the highest in their pool count.
    pub generation: i64,
    /// For each node, the names and addresses of its devices.
    pub devices: BTreeMap<SmolStr, Vec<(SmolStr, PciAddress)>>,
}

/// For each node that has any, the devices that its agent has withdrawn; `None` if its summary cannot be read.
pub type Withdrawn = BTreeMap<SmolStr, Option<Vec<PciRange>>>;

/// The rules that should exist, given those that do.
pub fn wanted<'a>(
    withdrawn: &Withdrawn,
    slices: impl Iterator<Item = &'a Slice> + Clone,
    present: impl Iterator<Item = &'a Rule>,
) -> BTreeSet<Rule> {
    let is_withdrawn = |node: &SmolStr, address| match withdrawn.get(node) {
        Some(ranges) => ranges
            .as_ref()
            .map(|all| all.iter().any(|it| it.contains(address))),
        None => Some(false),
    };
    let mut newest = BTreeMap::new();
    for slice in slices.clone() {
        let generation = newest
            .entry((&slice.driver, &slice.pool))
            .or_insert(slice.generation);
        *generation = slice.generation.max(*generation);
    }
    // A driver that restarts takes its devices back for a moment. Their rules stay, or the scheduler
    // could allocate one as it returns.
    let kept = present.filter(|rule| is_withdrawn(&rule.node, rule.address) != Some(false));
    let mut rules: BTreeMap<_, _> = kept
        .map(|rule| (rule.device.clone(), rule.clone()))
        .collect();
    for slice in slices.filter(|it| newest[&(&it.driver, &it.pool)] == it.generation) {
        for (node, devices) in slice
            .devices
            .iter()
            .filter(|it| withdrawn.contains_key(it.0))
        {
            for &(ref name, address) in devices {
                let (driver, pool) = (slice.driver.clone(), slice.pool.clone());
                let device = DeviceName {
                    driver,
                    pool,
                    device: name.clone(),
                };
                match is_withdrawn(node, address) {
                    Some(true) => drop(rules.insert(
                        device.clone(),
                        Rule {
                            device,
                            node: node.clone(),
                            address,
                        },
                    )),
                    // The name may have moved to another device.
                    Some(false) => drop(rules.remove(&device)),
                    None => {}
                }
            }
        }
    }
    rules.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slice(node: &str, generation: i64, devices: &[(&str, &str)]) -> Slice {
        let devices = devices
            .iter()
            .map(|(name, at)| ((*name).into(), at.parse().unwrap()));
        Slice {
            driver: "gpu.example.com".into(),
            pool: node.into(),
            generation,
            devices: [(node.into(), devices.collect())].into(),
        }
    }

    fn on_a(range: &str) -> Withdrawn {
        [("a".into(), range.parse().ok().map(|it| vec![it]))].into()
    }

    fn names(rules: &BTreeSet<Rule>) -> Vec<String> {
        rules
            .iter()
            .map(|it| format!("{}/{}", it.device.pool, it.device.device))
            .collect()
    }

    #[test]
    fn each_device_at_a_withdrawn_address_of_that_node_gets_a_rule() {
        let devices = [
            ("gpu-0", "12:00.0"),
            ("gpu-0-part", "12:00.0"),
            ("vf", "12:00.1"),
            ("gpu-1", "13:00.0"),
        ];
        let slices = [slice("a", 1, &devices), slice("b", 1, &devices)];
        let rules = wanted(&on_a("12:00.0-12:00.1"), slices.iter(), [].iter());
        assert_eq!(names(&rules), ["a/gpu-0", "a/gpu-0-part", "a/vf"]);
        assert!(wanted(&Withdrawn::new(), slices.iter(), rules.iter()).is_empty());
    }

    #[test]
    fn a_rule_outlasts_its_slice_and_an_unreadable_summary_but_not_a_move_of_its_name() {
        let (withdrawn, old) = (
            on_a("12:00.0"),
            [slice("a", 1, &[("gpu-0", "12:00.0"), ("gpu-1", "13:00.0")])],
        );
        let rules = wanted(&withdrawn, old.iter(), [].iter());
        assert_eq!(wanted(&withdrawn, [].iter(), rules.iter()), rules);
        assert_eq!(wanted(&on_a("unreadable"), old.iter(), rules.iter()), rules);
        let new = [slice("a", 2, &[("gpu-0", "13:00.0"), ("gpu-1", "12:00.0")])];
        assert_eq!(
            names(&wanted(&withdrawn, new.iter().chain(&old), rules.iter())),
            ["a/gpu-1"]
        );
    }
}
