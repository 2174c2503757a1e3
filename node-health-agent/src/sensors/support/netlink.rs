//! Netlink sockets, and the framing of their messages.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
};

use libc::{SOL_NETLINK, c_int};
use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, bind,
    netlink::SocketAddrNetlink, recv, send, socket_with, sockopt,
};
use tokio::io::{Interest, unix::AsyncFd};

use super::classic::{self, Step};

pub const HEADER: usize = 16;

/// The kernel fills at most 32 KiB at a time, unless one message needs more.
const DATAGRAM_BYTES: usize = 64 * 1024;

/// A subscriber's receive buffer. When it is full, the kernel drops messages and gives ENOBUFS.
const BACKLOG_BYTES: usize = 2 * 1024 * 1024;

pub struct Socket(OwnedFd);

pub struct Datagram {
    pub bytes: Vec<u8>,
    /// The id of the namespace that it came from, if not our own.
    pub namespace: Option<i32>,
}

impl Socket {
    /// `None` is rtnetlink.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let socket = socket_with(family, SocketType::RAW, flags, protocol)?;
        bind(&socket, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Subscribes to a multicast group.
    pub fn join(&self, group: u32) -> io::Result<()> {
        sockopt::set_socket_recv_buffer_size_force(self, BACKLOG_BYTES)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(self, BACKLOG_BYTES))?;
        set_option(self, SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP, &group)
    }

    /// Has the kernel drop each message for which this program returns 0.
    pub fn filter(socket: impl AsFd, steps: &[Step]) -> io::Result<()> {
        classic::with_program(steps, |it| {
            set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, it)
        })
    }

    /// Needs `CAP_NET_BROADCAST`.
    pub fn listen_to_all_namespaces(&self) -> io::Result<()> {
        set_option(self, SOL_NETLINK, libc::NETLINK_LISTEN_ALL_NSID, &1_u32)
    }

    /// Sends a request and returns the payload of each reply. It blocks, perhaps for minutes.
    pub fn request(&self, kind: u16, dump: bool, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut request = NetlinkBuffer::new([&[0; HEADER], payload].concat());
        request.set_length((HEADER + payload.len()) as u32);
        request.set_message_type(kind);
        request.set_flags(NLM_F_REQUEST | if dump { NLM_F_DUMP } else { 0 });

        send(self, &request.into_inner(), SendFlags::empty())?;
        let mut replies = Vec::new();
        loop {
            for (kind, payload) in messages(&self.receive(0)?.bytes) {
                if kind == NLMSG_DONE || kind == NLMSG_ERROR {
                    return match number(payload).map_or(0, u32::cast_signed) {
                        0 => Ok(replies),
                        code => Err(io::Error::from_raw_os_error(code.wrapping_neg())),
                    };
                }
                replies.push(payload.to_vec());
                if !dump {
                    return Ok(replies);
                }
            }
        }
    }

    pub fn into_listener(self) -> io::Result<Listener> {
        // SAFETY: the socket owns its descriptor, and never swaps it.
        let socket =
            unsafe { AsyncFd::register_with_interest(self, Interest::READABLE | Interest::ERROR) };
        Ok(Listener(socket?))
    }

    /// Calls `recvmsg` through libc, since rustix does not pass on netlink's control messages.
    fn receive(&self, flags: c_int) -> io::Result<Datagram> {
        #[repr(C)]
        struct Control {
            header: libc::cmsghdr,
            namespace: i32,
        }
        let mut bytes = Vec::<u8>::with_capacity(DATAGRAM_BYTES);
        let mut buffer = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: DATAGRAM_BYTES,
        };
        // SAFETY: these are C structs of integers and pointers, for which all zeros is a valid value.
        let (mut header, mut control, mut sender): (libc::msghdr, Control, libc::sockaddr_nl) =
            unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (&raw mut buffer, 1);
        header.msg_name = (&raw mut sender).cast();
        header.msg_namelen = size_of_val(&sender) as _;
        header.msg_control = (&raw mut control).cast();
        header.msg_controllen = size_of::<Control>() as _;
        // SAFETY: each pointer in `header` is to a live buffer of the length given beside it.
        let received = unsafe { libc::recvmsg(self.0.as_raw_fd(), &raw mut header, flags) };
        let received = usize::try_from(received).map_err(|_| io::Error::last_os_error())?;
        if header.msg_flags & libc::MSG_TRUNC != 0 {
            return Err(io::Error::from_raw_os_error(libc::ENOBUFS));
        }
        // Another process could forge a message, so any datagram but the kernel's stays empty.
        if sender.nl_pid == 0 {
            // SAFETY: the kernel has written this many bytes, within the capacity.
            unsafe { bytes.set_len(received) };
        }
        let foreign = control.header.cmsg_type == libc::NETLINK_LISTEN_ALL_NSID;
        let namespace = foreign.then_some(control.namespace);
        Ok(Datagram { bytes, namespace })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// `setsockopt`, for the options that rustix lacks.
pub fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of::<T>() as _);
    // SAFETY: `value` points to `size` bytes that outlive the call, and the kernel only reads them.
    match unsafe { libc::setsockopt(fd, level, name, std::ptr::from_ref(value).cast(), size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub struct Listener(AsyncFd<Socket>);

impl Listener {
    /// The next datagram, or `None` if the kernel has had to drop some. Cancel-safe.
    pub async fn next(&self) -> io::Result<Option<Datagram>> {
        let interest = Interest::READABLE | Interest::ERROR;
        let receive = |socket: &Socket| socket.receive(libc::MSG_DONTWAIT);
        match self.0.async_io(interest, receive).await {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(None),
            result => result.map(Some),
        }
    }

    /// A datagram that is waiting, even if the runtime has not yet been told of it.
    pub fn waiting(&self) -> Option<Datagram> {
        // Mostly none is, and a verdict waits for this, so look before making a buffer.
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        recv(self.0.get_ref(), &mut [0u8; 0], flags).ok()?;
        self.0.get_ref().receive(libc::MSG_DONTWAIT).ok()
    }
}

/// The type and payload of each message, up to the first that is malformed.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let header = NetlinkBuffer::new_checked(bytes).ok()?;
        let length = header.length() as usize;
        let message = (header.message_type(), bytes.get(HEADER..length)?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The type and value of each attribute, up to the first that is malformed. Values are left
/// unparsed, so an attribute that a newer kernel has changed cannot spoil the whole message.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    let attributes = NlasIterator::new(bytes).map_while(Result::ok);
    attributes.filter_map(|attribute| {
        let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
        Some((kind, attribute.into_inner().get(4..length)?))
    })
}

/// The value of the first attribute of this type.
pub fn find(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(own, value)| (own == kind).then_some(value))
}

/// Appends an attribute to a request.
pub fn put_attribute(request: &mut Vec<u8>, kind: u16, value: &[u8]) {
    request.extend((4 + value.len() as u16).to_ne_bytes());
    request.extend(kind.to_ne_bytes());
    request.extend(value);
    request.resize(request.len().next_multiple_of(4), 0);
}

pub fn number(value: &[u8]) -> Option<u32> {
    value.first_chunk().copied().map(u32::from_ne_bytes)
}
