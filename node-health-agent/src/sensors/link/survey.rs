//! Reads the present state and the identity of every link. It blocks while the kernel's RTNL
//! lock is held.

use std::{collections::BTreeSet, fs, io, path::Path};

use anyhow::{Context, ensure};
use node_health_core::{
    config::links::Speed,
    facts::link::{
        LinkAddress, LinkClass, LinkDescription, LinkIdentity, LinkInterest, LinkSurvey,
    },
    ids::PciAddress,
};

use super::message::{self, Message};
use crate::{
    clock,
    sensors::{
        netlink::{Socket, put_attribute},
        sysfs,
    },
};

const IFLA_TARGET_NETNSID: u16 = 46;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

pub fn take(sys: &Path, interest: &LinkInterest) -> anyhow::Result<LinkSurvey> {
    let mut survey = LinkSurvey {
        begun: clock::boot(),
        ..LinkSurvey::default()
    };
    let socket = Socket::open(None).context("cannot open a netlink socket")?;
    let mut messages = ask(&socket, None).context("cannot list the links")?;
    // A dump can skip a link while others come and go, so we ask for each that we miss.
    let listed: BTreeSet<_> = messages
        .iter()
        .map(|found| LinkAddress::here(found.record.index))
        .collect();
    for address in interest.addresses.difference(&listed) {
        let found = ask(&socket, Some(*address)).unwrap_or_default();
        match address.namespace {
            None => messages.extend(found),
            id => survey
                .away
                .extend(found.iter().map(|found| message::state(&found.record, id))),
        }
    }
    for found in &messages {
        let state = message::state(&found.record, None);
        let folder = sys.join("class/net").join(found.raw_name());
        let is_ours = || sysfs::read(folder.join("ifindex")) == Some(found.record.index);
        let identity = identify(found, &folder);
        if is_hardware(found) && !is_ours() {
            // If it was renamed or removed just now, its event brings another survey.
            let again = ask(&socket, Some(state.address)).unwrap_or_default();
            ensure!(
                is_ours()
                    || again
                        .iter()
                        .all(|again| again.raw_name() != found.raw_name()),
                "{} does not show {}; mount the sysfs of this network namespace",
                sys.display(),
                state.name
            );
            continue;
        }
        let wanted =
            interest.speeds && state.carrier && interest.addresses.contains(&state.address);
        // An unknown speed reads as -1.
        let speed = wanted.then(|| sysfs::read(folder.join("speed"))).flatten();
        let speed = speed
            .filter(|speed| (1..u32::MAX).contains(speed))
            .map(Speed);
        survey.links.push(LinkDescription {
            state,
            identity,
            speed,
        });
    }
    let lent = lent(sys).into_iter();
    survey.lent = lent
        .map(|(pci, driver)| (pci, driver.map(Into::into)))
        .collect();
    Ok(survey)
}

/// One link, or all in our namespace.
fn ask(socket: &Socket, address: Option<LinkAddress>) -> io::Result<Vec<Message>> {
    let mut request = vec![0; message::HEADER];
    if let Some(LinkAddress { namespace, index }) = address {
        request[4..8].copy_from_slice(&index.to_ne_bytes());
        if let Some(id) = namespace {
            put_attribute(&mut request, IFLA_TARGET_NETNSID, &id.to_ne_bytes());
        }
    }
    put_attribute(
        &mut request,
        libc::IFLA_EXT_MASK,
        &RTEXT_FILTER_SKIP_STATS.to_ne_bytes(),
    );
    let replies = socket.request(libc::RTM_GETLINK, address.is_none(), &request)?;
    Ok(replies
        .iter()
        .filter_map(|reply| Message::parse(libc::RTM_NEWLINK, reply))
        .collect())
}

fn is_hardware(found: &Message) -> bool {
    match found.kind.as_deref() {
        None | Some("dsa") => true,
        Some("ipoib") => !found.stacked,
        Some(_) => false,
    }
}

fn identify(found: &Message, folder: &Path) -> LinkIdentity {
    let bond = matches!(found.kind.as_deref(), Some("bond" | "team"));
    let software = LinkIdentity {
        class: if bond {
            LinkClass::Bond
        } else {
            LinkClass::Virtual
        },
        driver: found.kind.as_deref().map(Into::into),
        pci: None,
        port: "".into(),
    };
    is_hardware(found)
        .then(|| identify_hardware(folder))
        .flatten()
        .unwrap_or(software)
}

fn identify_hardware(folder: &Path) -> Option<LinkIdentity> {
    let device = fs::canonicalize(folder.join("device")).ok()?;
    // A switchdev representor, such as pf0vf3, mirrors a VF's admin state and has no cable.
    let port_name: String = sysfs::read(folder.join("phys_port_name")).unwrap_or_default();
    if port_name.contains("pf") || port_name.contains("vf") {
        return None;
    }
    // A virtio NIC sits one level below its PCI function. A USB NIC's controller is not its own.
    let function = match sysfs::link_name(device.join("subsystem")).as_deref() {
        Some("pci") => Some(device.as_path()),
        Some("virtio") => device.parent(),
        _ => None,
    };
    let virtual_function = function.is_some_and(|function| function.join("physfn").exists());
    let port = sysfs::read::<u32>(folder.join("dev_port")).filter(|port| *port != 0);
    Some(LinkIdentity {
        class: if virtual_function {
            LinkClass::VirtualFunction
        } else {
            LinkClass::Physical
        },
        driver: sysfs::link_name(device.join("driver")).map(Into::into),
        pci: function.and_then(|function| function.file_name()?.to_str()?.parse().ok()),
        port: port.map(|port| port.to_string()).unwrap_or_default().into(),
    })
}

/// A device has a `net` folder while it has an interface, but lists only those of our namespace.
fn lent(sys: &Path) -> Vec<(PciAddress, Option<String>)> {
    let devices = ["bus/pci/devices", "bus/virtio/devices"]
        .into_iter()
        .flat_map(|bus| {
            fs::read_dir(sys.join(bus))
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
        });
    devices
        .filter(|device| sysfs::list(device.join("net")).is_some_and(|names| names.is_empty()))
        .filter(|device| !device.join("physfn").exists())
        .filter_map(|device| {
            let path = fs::canonicalize(&device).ok()?;
            let address = path
                .iter()
                .rev()
                .take(2)
                .find_map(|part| part.to_str()?.parse().ok())?;
            Some((address, sysfs::link_name(device.join("driver"))))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Lays out an interface on a device as sysfs does, and returns the interface's folder.
    fn interface(
        sys: &Path,
        device: &str,
        bus: &str,
        files: &[(&str, &str)],
    ) -> std::path::PathBuf {
        let device = sys.join("devices").join(device);
        let folder = device.join("net/eth0");
        fs::create_dir_all(&folder).unwrap();
        symlink(&device, folder.join("device")).unwrap();
        symlink(format!("../bus/{bus}"), device.join("subsystem")).unwrap();
        symlink("../drivers/some_driver", device.join("driver")).unwrap();
        files
            .iter()
            .for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
        folder
    }

    #[test]
    fn hardware_is_known_by_its_own_pci_function() {
        let sys = tempfile::tempdir().unwrap();
        let identify = |device, bus, files: &[_]| {
            let found = identify_hardware(&interface(sys.path(), device, bus, files))?;
            assert_eq!(found.driver.as_deref(), Some("some_driver"));
            Some(format!(
                "{:?} {} {}",
                found.class,
                found.pci.map_or("-".into(), |pci| pci.to_string()),
                found.port
            ))
        };
        assert_eq!(
            identify("0000:01:00.0", "pci", &[("dev_port", "1\n")]).unwrap(),
            "Physical 0000:01:00.0 1"
        );
        assert_eq!(
            identify("0000:02:00.0/virtio3", "virtio", &[("dev_port", "0\n")]).unwrap(),
            "Physical 0000:02:00.0 "
        );
        assert_eq!(
            identify("0000:03:00.0/usb1/1-1", "usb", &[]).unwrap(),
            "Physical - "
        );
        assert_eq!(
            identify("0000:04:00.2", "pci", &[("../../physfn", "")]).unwrap(),
            "VirtualFunction 0000:04:00.2 "
        );
        assert_eq!(
            identify("0000:05:00.0", "pci", &[("phys_port_name", "pf0vf3\n")]),
            None
        );
    }

    #[test]
    fn a_nic_whose_interfaces_are_elsewhere_is_lent_and_one_with_none_is_not() {
        let sys = tempfile::tempdir().unwrap();
        for folder in ["0000:01:00.0/net/eth0", "0000:02:00.0/net", "0000:03:00.0"] {
            fs::create_dir_all(sys.path().join("bus/pci/devices").join(folder)).unwrap();
        }
        assert_eq!(lent(sys.path()), [("0000:02:00.0".parse().unwrap(), None)]);
    }
}
