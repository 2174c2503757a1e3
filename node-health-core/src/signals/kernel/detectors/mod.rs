//! The detectors of the kernel's own faults.

crate::signals::detector::detectors! {
    kernel_lockup: KernelLockup,
    kernel_oops: KernelOops,
    out_of_memory: OutOfMemory,
    table_full: TableFull,
    clock: Clock,
    netdev_stuck: NetdevStuck,
    unclean_reboot: UncleanReboot,
}
