//! Reads the serial numbers and firmware versions for a ticket. It may block, and skips what it cannot read.

use std::{fs::File, io::Read, path::Path};

use node_health_api::{PciAddress, text};
use node_health_core::signals::link::Link;

use crate::{
    sensors::support::{interface::Interface, netlink::Socket, pci},
    sysfs,
};

pub type Field = (&'static str, String);

/// The size of a PCIe function's config space. Vital product data are far shorter.
const MAX_BYTES: u64 = 4096;

const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const DEVICE_SERIAL_NUMBER: u32 = 3;

/// The tags of vital product data: the product's name, and the fields that cannot be written.
const VPD_NAME: u8 = 0x82;
const VPD_READ_ONLY: u8 = 0x90;

fn attribute(path: impl AsRef<Path>) -> Option<String> {
    sysfs::try_read(path).filter(|text: &String| !text.is_empty())
}

fn found<const N: usize>(fields: [(&'static str, Option<String>); N]) -> Vec<Field> {
    let known = fields
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    known.collect()
}

pub fn machine(root: &Path) -> Vec<Field> {
    let dmi = |name| attribute(root.join("sys/class/dmi/id").join(name));
    let model = dmi("sys_vendor").zip(dmi("product_name"));
    found([
        (
            "Machine",
            model.map(|(vendor, name)| format!("{vendor} {name}")),
        ),
        ("Machine serial", dmi("product_serial")),
        ("BIOS", dmi("bios_version")),
    ])
}

pub fn device(root: &Path, address: Option<PciAddress>, links: &[Link]) -> Vec<Field> {
    let here = links
        .iter()
        .filter(|link| link.address().is_some_and(|at| at.is_here()));
    let mac = |link: &Link| attribute(root.join("sys/class/net").join(&*link.name).join("address"));
    let without_mac = here.clone().filter(|link| link.identity.mac.is_none());
    let mut fields: Vec<_> = without_mac
        .filter_map(mac)
        .map(|mac| ("MAC", mac))
        .collect();
    let socket = Socket::open(None).ok();
    let firmware = |link: &Link| Interface::at(link.address()?.index, socket.as_ref()?)?.firmware();
    let firmware = here.clone().find_map(firmware);
    fields.extend(match address {
        Some(address) => function(root, address, firmware),
        None => found([("Firmware", firmware)]),
    });
    fields
}

/// Each driver has its own place for these. `firmware` is a NIC's.
fn function(root: &Path, address: PciAddress, firmware: Option<String>) -> Vec<Field> {
    let folder = pci::folder(&root.join("sys"), address);
    let own = |name| attribute(folder.join(name));
    let of_class = |class, name| {
        let instance = sysfs::list(folder.join(class))?.into_iter().next()?;
        attribute(folder.join(class).join(instance).join(name))
    };
    let information = root.join(format!("proc/driver/nvidia/gpus/{address}/information"));
    let information = sysfs::read_lines(information).unwrap_or_default();
    // The driver shows question marks for what it has not read from the GPU.
    let nvidia = |key: &str| {
        let value = information
            .lines()
            .find_map(|line| line.strip_prefix(key))?
            .trim();
        (!value.contains("??")).then(|| text::clean(value, 128))
    };
    let vpd = read(&folder.join("vpd"));
    let keyword = |key| vpd_keyword(vpd_resource(&vpd, VPD_READ_ONLY)?, key).and_then(plain);
    let model = of_class("nvme", "model")
        .or_else(|| nvidia("Model:"))
        .or_else(|| own("product_name"));
    let serial = of_class("nvme", "serial")
        .or_else(|| own("serial_number"))
        .or_else(|| keyword(b"SN"));
    let firmware = firmware
        .or_else(|| of_class("nvme", "firmware_rev"))
        .or_else(|| of_class("infiniband", "fw_ver"))
        .or_else(|| nvidia("Video BIOS:"))
        .or_else(|| own("vbios_version"));
    found([
        (
            "Model",
            model.or_else(|| plain(vpd_resource(&vpd, VPD_NAME)?)),
        ),
        (
            "Part number",
            keyword(b"PN").or_else(|| own("product_number")),
        ),
        (
            "Serial number",
            serial.or_else(|| pcie_serial(&read(&folder.join("config")))),
        ),
        ("GPU UUID", nvidia("GPU UUID:")),
        ("Firmware", firmware),
    ])
}

fn read(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Only root may read all of it, and a failed device gives an error. What came before is still good.
    let _ = File::open(path).map(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    bytes
}

fn plain(bytes: &[u8]) -> Option<String> {
    Some(text::from_kernel(bytes.trim_ascii())).filter(|text| !text.is_empty())
}

/// A resource has its tag, two bytes of length, and its value.
fn vpd_resource(mut vpd: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        let (&[tag, low, high], rest) = vpd.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(u16::from_le_bytes([low, high]).into())?;
        if tag == wanted {
            return Some(value);
        }
        vpd = rest;
    }
}

/// A field has two letters, one byte of length, and its value.
fn vpd_keyword<'a>(mut fields: &'a [u8], wanted: &[u8; 2]) -> Option<&'a [u8]> {
    loop {
        let (&[first, second, length], rest) = fields.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(length.into())?;
        if [first, second] == *wanted {
            return Some(value);
        }
        fields = rest;
    }
}

/// The capability Device Serial Number, written as `lspci -vv` does.
fn pcie_serial(config: &[u8]) -> Option<String> {
    let header = |at: usize| Some((at, u32::from_le_bytes(*config.get(at..)?.first_chunk()?)));
    let next = |&(_, own): &(usize, u32)| {
        header((own >> 20) as usize & !3).filter(|it| it.0 >= FIRST_EXTENDED_CAPABILITY)
    };
    // A device that does not answer reads as a list that loops.
    let mut capabilities =
        std::iter::successors(header(FIRST_EXTENDED_CAPABILITY), next).take(config.len() / 4);
    let (at, _) = capabilities.find(|(_, header)| header & 0xffff == DEVICE_SERIAL_NUMBER)?;
    let serial = config
        .get(at + 4..at + 12)
        .filter(|bytes| *bytes != [0; 8])?;
    let bytes: Vec<_> = serial
        .iter()
        .rev()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    Some(format!("{} (the PCIe device's)", bytes.join("-")))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const FOLDER: &str = "sys/bus/pci/devices/0000:84:00.0";

    fn fields(files: &[(&str, &[u8])]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            let path = root
                .path()
                .join(if name.starts_with("proc") { "" } else { FOLDER })
                .join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        let fields = device(root.path(), "84:00.0".parse().ok(), &[]);
        fields
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect()
    }

    #[test]
    fn an_adapter_is_known_by_its_vital_product_data() {
        let vpd = b"\x82\x06\0CX-7\x1b \x90\x14\0PN\x05MCX7 EC\x01ASN\x05MT123\x78";
        let whole = fields(&[("vpd", vpd), ("infiniband/mlx5_0/fw_ver", b"28.39.1002\n")]);
        assert_eq!(
            whole,
            [
                "Model=CX-7?",
                "Part number=MCX7",
                "Serial number=MT123",
                "Firmware=28.39.1002"
            ]
        );
        assert_eq!(fields(&[("vpd", &vpd[..20])]), ["Model=CX-7?"]);
    }

    #[test]
    fn drives_and_gpus_are_known_by_their_drivers_files() {
        let drive = fields(&[
            ("nvme/nvme3/serial", b"S64G   \n"),
            ("nvme/nvme3/firmware_rev", b"GDC5\n"),
        ]);
        assert_eq!(drive, ["Serial number=S64G", "Firmware=GDC5"]);
        let amd = fields(&[("serial_number", b"6924\n"), ("vbios_version", b"113-M3\n")]);
        assert_eq!(amd, ["Serial number=6924", "Firmware=113-M3"]);
        let information =
            b"Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-????-??\nVideo BIOS: \t 96.00.74\n";
        let nvidia = fields(&[(
            "proc/driver/nvidia/gpus/0000:84:00.0/information",
            information,
        )]);
        assert_eq!(nvidia, ["Model=NVIDIA H100", "Firmware=96.00.74"]);
    }

    #[test]
    fn a_device_that_reads_as_all_ones_has_no_fields() {
        assert_eq!(
            fields(&[("config", &[0xff; 4096]), ("vpd", &[0xff; 4096])]),
            [""; 0]
        );
    }
}
