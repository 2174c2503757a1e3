//! The detector of memory and processors.

crate::signals::detector::detectors! {
    hardware_errors: HardwareErrors,
}
