//! The real agent on a large node, and on one of ten times that size.
//!
//! The devices are files in the lab's own `/sys`, as the drivers lay them out, and each RDMA port has a
//! veth. So the figures are the agent's own work, without the time that a driver takes to answer.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use node_health_core::signals::rdma::RdmaCounter;
use node_health_tests::{Agent, ApiServer, Health, Lab};

use crate::{
    Options,
    report::{self, MIB, size, time},
    usage,
};

const GPUS: usize = 8;
const PORTS: usize = 16;
const VFS_PER_PORT: usize = 16;
const DRIVES: usize = 8;

/// Growth counts as linear within this factor.
const SLACK: f64 = 1.5;

pub fn run(options: &Options) -> Result<()> {
    // They run at once, since each mostly sleeps, and has a lab of its own.
    let [none, one, ten] = thread::scope(|scope| {
        [0, 1, 10]
            .map(|scale| scope.spawn(move || measure(scale, options)))
            .map(|it| it.join().ok().context("a rig failed")?)
    });
    let (none, one, ten) = (none?, one?, ten?);
    let measures = [
        ("Resident", size as fn(f64) -> String, 30.0 * MIB, "30 MiB"),
        ("CPU a minute", time, 0.05, "50 ms"),
    ];
    for (index, (measure, show, most, goal)) in measures.into_iter().enumerate() {
        let (none, one, ten) = (none[index], one[index], ten[index]);
        report::judged(
            measure,
            show(one),
            format!("{} (no devices)", show(none)),
            goal,
            one < most,
        );
        let ratio = (ten - none) / (one - none);
        let ours = format!("{} (the devices' share: {ratio:.1}×)", show(ten));
        let goal = format!("linear (10×), within {SLACK}×");
        report::judged(
            &format!("{measure}, at ten times the devices"),
            ours,
            show(one),
            &goal,
            ratio <= 10.0 * SLACK,
        );
    }
    Ok(())
}

/// Resident bytes, and CPU seconds a minute.
fn measure(scale: usize, options: &Options) -> Result<[f64; 2]> {
    let lab = Lab::new();
    lay_out(&lab, scale)?;
    let api = ApiServer::new(&lab);
    api.create_node("node");
    let agent = Agent::builder(&lab).config("links: {include: ['eth*']}");
    let agent = agent.kubernetes("node", &api.kubeconfig()).start();
    let status = agent.wait_state("healthy");
    // A veth is a device of its own.
    let expected = scale * (GPUS + PORTS * (2 + VFS_PER_PORT) + DRIVES);
    ensure!(
        status.list("devices").len() == expected,
        "not {expected} devices: {status:?}"
    );
    for sensor in ["rdma", "gpu", "nvme", "topology"]
        .iter()
        .filter(|_| scale > 0)
    {
        ensure!(
            status.sensor(sensor)["state"] != "unsupported",
            "{}",
            status.sensor(sensor)
        );
    }
    sleep(Duration::from_secs(15));
    let (began, before) = (Instant::now(), usage::cpu(agent.pid())?);
    sleep(Duration::from_secs(options.trials(120) as u64));
    let cpu = (usage::cpu(agent.pid())? - before) * 60.0 / began.elapsed().as_secs_f64();
    Ok([usage::memory(agent.pid(), "VmRSS")?, cpu])
}

fn write(path: impl AsRef<Path>, content: &str) -> Result<()> {
    fs::create_dir_all(path.as_ref().with_file_name(""))?;
    Ok(fs::write(path, format!("{content}\n"))?)
}

fn link(to: &Path, from: impl AsRef<Path>) -> Result<()> {
    fs::create_dir_all(from.as_ref().with_file_name(""))?;
    Ok(symlink(to, from)?)
}

fn lay_out(lab: &Lab, scale: usize) -> Result<()> {
    lab.sh("mkdir net; mount --bind /sys/class/net net; mount -t tmpfs tmpfs /sys/class; mount -t tmpfs tmpfs /sys/bus
        mkdir -p /sys/class/net /sys/bus/pci/devices; mount --move net /sys/class/net").ok();
    // Each card has a domain of its own, with its root port on bus 0.
    let mut domains = 1..;
    let mut card = |class, ids, driver| {
        let domain = domains.next().unwrap_or_default();
        let root = function(
            &lab.path("devices"),
            &format!("{domain:04x}:00:01.0"),
            "60400",
            "8086:352A",
            "pcieport",
        )?;
        function(&root, &format!("{domain:04x}:01:00.0"), class, ids, driver)
    };
    for _ in 0..scale * GPUS {
        card("30200", "10DE:2330", "nvidia")?;
    }
    for number in 0..scale * DRIVES {
        let folder =
            card("10802", "144D:A80A", "nvme")?.join(format!("nvme/nvme{}", 9000 + number));
        for (name, value) in [
            ("transport", "pcie"),
            ("state", "live"),
            ("serial", "S1"),
            ("n1/device/serial", "S1"),
        ] {
            write(folder.join(name), value)?;
        }
        // No `/dev/nvme9000` exists, so no command can reach a drive of this machine.
        link(&folder, format!("/sys/class/nvme/nvme{}", 9000 + number))?;
        link(
            &folder.join("n1"),
            format!("/sys/block/nvme{}n1", 9000 + number),
        )?;
    }
    for number in 0..scale * PORTS {
        lab.cable(&format!("eth{number}"));
        let adapter = card("20700", "15B3:1021", "mlx5_core")?;
        rdma_device(&adapter, &format!("mlx5_{number}"))?;
        let domain = adapter.file_name().unwrap_or_default().to_string_lossy()[..4].to_owned();
        for index in 1..=VFS_PER_PORT {
            let address = format!("{domain}:01:{:02x}.{}", index / 8, index % 8);
            let vf = function(
                &adapter.with_file_name(""),
                &address,
                "20700",
                "15B3:101E",
                "mlx5_core",
            )?;
            link(&adapter, vf.join("physfn"))?;
            rdma_device(&vf, &format!("mlx5_{number}v{index}"))?;
        }
    }
    Ok(())
}

/// Returns its folder.
fn function(above: &Path, address: &str, class: &str, ids: &str, driver: &str) -> Result<PathBuf> {
    let folder = above.join(address);
    write(
        folder.join("uevent"),
        &format!("DRIVER={driver}\nPCI_CLASS={class}\nPCI_ID={ids}"),
    )?;
    for (name, value) in [
        ("config", "it answers at all"),
        ("numa_node", "0"),
        ("power/runtime_status", "active"),
        ("current_link_width", "16"),
        ("max_link_width", "16"),
    ] {
        write(folder.join(name), value)?;
    }
    let drivers = Path::new("/sys/bus/pci/drivers").join(driver);
    link(&folder, drivers.join(address))?;
    link(&drivers, folder.join("driver"))?;
    link(&folder, format!("/sys/bus/pci/devices/{address}"))?;
    Ok(folder)
}

/// With one InfiniBand port, which is the costlier kind to poll.
fn rdma_device(function: &Path, name: &str) -> Result<()> {
    let folder = function.join("infiniband").join(name);
    link(function, folder.join("device"))?;
    link(&folder, format!("/sys/class/infiniband/{name}"))?;
    let port = folder.join("ports/1");
    for (name, value) in [
        ("state", "4: ACTIVE"),
        ("phys_state", "5: LinkUp"),
        ("link_layer", "InfiniBand"),
        ("rate", "400 Gb/sec (4X NDR)"),
    ] {
        write(port.join(name), value)?;
    }
    for counter in RdmaCounter::ALL {
        let kind = if counter.is_drivers_own() {
            "hw_counters"
        } else {
            "counters"
        };
        write(port.join(kind).join(counter.as_str()), "0")?;
    }
    Ok(())
}
