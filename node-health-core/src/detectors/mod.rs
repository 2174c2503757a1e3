//! The detectors: small state machines that turn facts into findings.

mod detector;
pub(crate) mod link_down;
pub(crate) mod link_flapping;
mod link_missing;
mod link_speed;
pub mod sandbox;

pub(crate) use self::detector::{Context, Detector, Pending};

// Each name is a key in the state file.
detector::list! {
    link_down: link_down::LinkDown,
    link_flapping: link_flapping::LinkFlapping,
    link_missing: link_missing::LinkMissing,
    link_speed: link_speed::LinkSpeed,
    sandbox: sandbox::Sandbox,
}
