//! The detectors of tasks.

crate::signals::detector::detectors! {
    task_hung: TaskHung,
    service_restarting: ServiceRestarting,
}
