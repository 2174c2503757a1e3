//! Memory errors through the real EDAC core, and machine checks from QEMU's processor.

use node_health_tests::{
    GuestAgent, Health, Kernel,
    faults::{cause, kernel_events, wait_fault},
    wait,
};

use crate::guest_kernel::{LISTEN, assert_replays, node, record};

/// Without the log, only the probe can have the counters read at once.
const CONFIG: &str = "sensors: {disabled: [carrier, transmit, sandbox, pcie, kmsg]}";

#[test]
fn errors_of_memory_name_their_dimm_and_those_of_a_processor_their_bank() {
    for kernel in Kernel::all() {
        // Linux handles the machine checks only of a processor that it knows.
        let guest = node(&kernel)
            .qemu("-cpu Skylake-Server,erms=off,check=off")
            .boot();
        let agent = GuestAgent::start_with(&guest, CONFIG, "", LISTEN);
        agent.wait_condition("MemoryProblem", "False");
        record(&guest);
        let corrected = |label| kernel_events(&guest, "memory-corrected", label);

        cause(&guest, "corrected 0 99");
        cause(&guest, "corrected 1 20000");
        wait_fault(&agent, "warning", "MemoryErrors", &["DIMM_A1"]);
        let counts = || [corrected("DIMM_A0"), corrected("DIMM_A1")];
        wait::until("each error to be counted", counts, |it| *it == [99, 20_000]);
        assert_eq!(agent.status().alert_ids(), ["MemoryErrors"]);
        assert!(agent.past_events(&["--kind", "memory"]).len() < 100);

        // The kernel finds a corrected one when it next polls the banks.
        guest.hmp("mce 0 1 0x9000000000000135 0 0 0");
        guest
            .sh("echo 1 >/sys/devices/system/machinecheck/machinecheck0/check_interval")
            .ok();
        wait_fault(&agent, "warning", "MachineCheck", &["bank 1 of socket 0"]);
        // These raise an exception that it can go on from: one of a bus, and one of memory.
        guest.hmp("mce 0 2 0xb100000000000e0b 5 0 0");
        wait_fault(&agent, "critical", "MachineCheck", &["bank 2 of socket 0"]);
        guest.hmp("mce 0 3 0xb1000000000000c1 5 0 0");
        wait_fault(&agent, "critical", "MemoryUncorrectable", &["cannot name"]);
        cause(&guest, "uncorrected 0 1");
        let alert = wait_fault(&agent, "critical", "MemoryUncorrectable", &["DIMM_A0"]);
        assert_eq!(alert["action"], "repair");
        assert_replays(&guest, &agent);

        agent.stop();
        guest.reboot(&[GuestAgent::STATE_DIR]);
        let agent = GuestAgent::start(&guest, CONFIG);
        let status = agent.wait_condition("MemoryProblem", "True");
        assert_eq!(status.list("alerts"), [alert]);
    }
}
