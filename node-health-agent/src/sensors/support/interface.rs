//! Asks the kernel about one interface through ioctls, which cost far less than a netlink message.

use std::{
    ffi::OsString,
    io,
    os::{fd::AsRawFd, unix::ffi::OsStringExt},
};

use node_health_api::text;

use super::netlink::Socket;

const ETHTOOL_GDRVINFO: u32 = 3;

/// It returns a number that the driver has stored, so it never reaches the firmware.
const ETHTOOL_GMSGLVL: u32 = 7;

pub struct Interface<'a> {
    socket: &'a Socket,
    /// It holds the interface's name.
    request: libc::ifreq,
}

impl<'a> Interface<'a> {
    /// `None` if there is no such interface any more.
    pub fn at(index: u32, socket: &'a Socket) -> Option<Self> {
        // SAFETY: `ifreq` is a C struct of integers and pointers, for which all zeros is a valid value.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_ifindex = index.cast_signed();
        let request = ioctl(socket, libc::SIOCGIFNAME, request).ok()?;
        Some(Self { socket, request })
    }

    pub fn name(&self) -> OsString {
        let bytes = self
            .request
            .ifr_name
            .iter()
            .map(|byte| byte.to_ne_bytes()[0]);
        OsString::from_vec(bytes.take_while(|byte| *byte != 0).collect())
    }

    /// For a flag such as `IFF_UP`.
    pub fn has_flag(&self, flag: libc::c_int) -> bool {
        let answer = ioctl(self.socket, libc::SIOCGIFFLAGS, self.request);
        answer.is_ok_and(|answer| {
            // SAFETY: on success the kernel has set this member of the union.
            libc::c_int::from(unsafe { answer.ifr_ifru.ifru_flags }) & flag != 0
        })
    }

    /// The version that `ethtool -i` shows, unless the driver has none.
    pub fn firmware(&self) -> Option<String> {
        // `ethtool_drvinfo` has 196 bytes: the command, the driver's name and version, and then this.
        let mut info = [0_u32; 49];
        info[0] = ETHTOOL_GDRVINFO;
        let mut request = self.request;
        request.ifr_ifru.ifru_data = info.as_mut_ptr().cast();
        ioctl(self.socket, libc::SIOCETHTOOL, request).ok()?;
        let version = text::from_kernel(&bytemuck::cast_slice(&info)[68..100]);
        Some(version).filter(|it| !it.is_empty() && it != "N/A")
    }

    /// Whether it shows carrier while its driver has detached the device. Only ethtool shows that.
    pub fn is_detached(&self) -> bool {
        // The command, and room for its answer.
        let mut value = [ETHTOOL_GMSGLVL, 0];
        let mut request = self.request;
        request.ifr_ifru.ifru_data = value.as_mut_ptr().cast();
        let is_gone = |error: io::Error| error.raw_os_error() == Some(libc::ENODEV);
        // Without carrier a NIC may be suspended, and ethtool would wake it. ENODEV also means that
        // the name has just gone, so the flags are read again.
        self.has_flag(libc::IFF_RUNNING)
            && ioctl(self.socket, libc::SIOCETHTOOL, request).is_err_and(is_gone)
            && self.has_flag(libc::IFF_RUNNING)
    }
}

fn ioctl(
    socket: &Socket,
    command: libc::c_ulong,
    mut request: libc::ifreq,
) -> io::Result<libc::ifreq> {
    // SAFETY: each command of this file takes one `ifreq`. The only pointer that is put in one is to
    // a buffer that outlives the call, of the size that its ethtool command writes.
    match unsafe { libc::ioctl(socket.as_raw_fd(), command as _, &raw mut request) } {
        0 => Ok(request),
        _ => Err(io::Error::last_os_error()),
    }
}
