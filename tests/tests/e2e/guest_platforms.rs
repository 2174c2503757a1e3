//! The short pass on this machine's architecture. `cargo xtask platforms` adds the other.

use std::thread;

use node_health_tests::{agent, short_pass, tools};

#[test]
fn each_kernel_loads_the_probes_and_sees_a_link_fault_a_sandbox_failure_and_an_xid() {
    for it in tools::PLATFORMS.iter().filter(|it| it.is_native()) {
        let release = thread::spawn(|| short_pass::check(it, &agent::binary()))
            .join()
            .unwrap();
        assert!(release.starts_with(it.series), "{release}");
    }
}
