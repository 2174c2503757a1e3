//! A packet socket that gets the LLDP frames of chosen links, and nothing else.
//!
//! It is registered for LLDP's Ethernet type alone, so the kernel does not run its filter for other traffic.

use std::{io, os::fd::OwnedFd, sync::Arc, thread};

use libc::{BPF_ABS, BPF_H, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SOL_PACKET};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, eth, recvfrom, socket_with};
use tokio::io::{Interest, unix::AsyncFd};

use crate::sensors::support::netlink::{Socket, set_option};

/// No bridge forwards frames to this address, so they are from the other end of the cable.
const NEAREST_BRIDGE: [u8; 6] = [0x01, 0x80, 0xc2, 0, 0, 0x0e];

const ETHERNET_HEADER: usize = 14;
const MAX_FRAME: usize = 1518;

/// It has a frame of a bond's member show that member's index.
const PACKET_ORIGDEV: libc::c_int = 9;

/// The fields are dropped in this order, so the second holds the socket last.
pub struct Frames {
    socket: AsyncFd<Arc<OwnedFd>>,
    _closer: Closer,
}

/// Closing a packet socket waits for the network stack, which the engine's thread must not.
struct Closer(Option<Arc<OwnedFd>>);

impl Drop for Closer {
    fn drop(&mut self) {
        let socket = self.0.take();
        let _ = thread::Builder::new().spawn(move || drop(socket));
    }
}

impl Frames {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(
            AddressFamily::PACKET,
            SocketType::RAW,
            flags,
            Some(eth::LLDP),
        )?;
        set_option(&socket, SOL_PACKET, PACKET_ORIGDEV, &1_u32)?;
        let socket = Arc::new(socket);
        let _closer = Closer(Some(Arc::clone(&socket)));
        // SAFETY: the `Arc` keeps the descriptor open for as long as the `AsyncFd` lives.
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?;
        let frames = Self { socket, _closer };
        frames.accept(&[])?;
        Ok(frames)
    }

    /// Has the kernel drop the frames of all other interfaces.
    pub fn accept(&self, indexes: &[u32]) -> io::Result<()> {
        let [a, b, c, d, e, f] = NEAREST_BRIDGE;
        let (equals, give) = (BPF_JMP | BPF_JEQ | BPF_K, BPF_RET | BPF_K);
        let mut steps = vec![
            (BPF_LD | BPF_W | BPF_ABS, 0, 0),
            (equals, u32::from_be_bytes([a, b, c, d]), 3),
            (BPF_LD | BPF_H | BPF_ABS, 4, 0),
            (equals, u32::from_be_bytes([0, 0, e, f]), 1),
            (BPF_JMP | libc::BPF_JA, 1, 0),
            (give, 0, 0),
            (
                BPF_LD | BPF_W | BPF_ABS,
                (libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX).cast_unsigned(),
                0,
            ),
        ];
        steps.extend(
            indexes
                .iter()
                .flat_map(|index| [(equals, *index, 1), (give, MAX_FRAME as u32, 0)]),
        );
        steps.push((give, 0, 0));
        Socket::filter(self.socket.get_ref(), &steps)
    }

    /// Has these NICs let LLDP's address through. The closure may block, so run it on another thread.
    pub fn join(&self, indexes: Vec<u32>) -> impl FnOnce() + use<> {
        let (socket, [a, b, c, d, e, f]) = (Arc::clone(self.socket.get_ref()), NEAREST_BRIDGE);
        move || {
            for index in indexes {
                let request = libc::packet_mreq {
                    mr_ifindex: index.cast_signed(),
                    mr_type: libc::PACKET_MR_MULTICAST as u16,
                    mr_alen: NEAREST_BRIDGE.len() as u16,
                    mr_address: [a, b, c, d, e, f, 0, 0],
                };
                // It fails for a link that has gone, or is not Ethernet.
                let _ = set_option(&socket, SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &request);
            }
        }
    }

    /// The index of the link, and what follows the Ethernet header. Cancel-safe.
    pub async fn next(&self) -> io::Result<(u32, Vec<u8>)> {
        let receive = |socket: &Arc<OwnedFd>| {
            let mut frame = [0; MAX_FRAME];
            let (length, _, from) = recvfrom(socket, &mut frame[..], RecvFlags::empty())?;
            let from = from.ok_or(io::ErrorKind::InvalidData)?;
            // SAFETY: a packet socket gives a `sockaddr_ll`, whose index lies in the part that it always fills.
            let index = unsafe { (*from.as_ptr().cast::<libc::sockaddr_ll>()).sll_ifindex };
            let payload = frame.get(ETHERNET_HEADER..length).unwrap_or_default();
            Ok((index.cast_unsigned(), payload.to_vec()))
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }
}
