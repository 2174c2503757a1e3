//! The detector of disks and filesystems.

crate::signals::detector::detectors! {
    storage: Storage,
}
