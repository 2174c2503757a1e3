//! The detectors of links.

crate::signals::detector::detectors! {
    link_down: LinkDown,
    link_flapping: LinkFlapping,
    link_errors: LinkErrors,
    link_missing: LinkMissing,
    link_speed: LinkSpeed,
    bond_degraded: BondDegraded,
}
