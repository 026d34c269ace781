//! The link's packets, written by hand, for tests of what a process of theirs makes of bad ones.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use cuda_ipc_cache::RemoteKey;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use siphasher::sip128::SipHasher13;

use super::steps::PATIENTLY;
use crate::forged::SECRET;

/// Where a request for a grant has its proof, and where a reply has.
pub const ASK_PROOF: std::ops::Range<usize> = 33..49;
pub const REPLY_PROOF: std::ops::Range<usize> = 9..25;
/// Where both have the grant's number.
pub const GRANT: std::ops::Range<usize> = 1..9;

/// The tag of a request, and of a reply.
const STATUS: u8 = 7;
const KEYS_ENDED: u8 = 6;

/// The request of one who holds `key`.
pub fn ask(key: &RemoteKey, grant: u64) -> Vec<u8> {
    let secret = key.to_bytes()[SECRET].try_into().unwrap();
    let proof = SipHasher13::new_with_key(&secret).hash(&1u64.to_le_bytes());
    borsh::to_vec(&(0u8, grant, [7u64; 2], key.id().serial, [proof.h1, proof.h2], false)).unwrap()
}

/// The request of one who knows all but the secret.
pub fn ask_without_secret(key: &RemoteKey, grant: u64) -> Vec<u8> {
    let mut packet = ask(key, grant);
    packet[ASK_PROOF].fill(0);
    packet
}

pub fn fetch(grant: u64) -> Vec<u8> {
    borsh::to_vec(&(1u8, grant + 1000, grant, 0u64, u64::MAX)).unwrap()
}

pub fn release(grant: u64) -> Vec<u8> {
    borsh::to_vec(&(3u8, grant)).unwrap()
}

pub fn keys_ended(serials: impl Iterator<Item = u64>) -> Vec<u8> {
    borsh::to_vec(&(KEYS_ENDED, Vec::from_iter(serials.map(|serial| (serial, None::<u8>)))))
        .unwrap()
}

#[derive(Debug, PartialEq)]
pub enum Meaning {
    Welcome,
    Granted,
    WrongSecret,
    Full,
    Other,
}

pub struct Packet {
    pub bytes: Vec<u8>,
    pub fds: usize,
}

impl Packet {
    pub fn meaning(&self) -> Meaning {
        match (self.bytes[0], self.bytes.get(REPLY_PROOF.end..).unwrap_or_default()) {
            (0, _) => Meaning::Welcome,
            (1, [0, ..]) => Meaning::Granted,
            (1, [2, 1, 0]) => Meaning::WrongSecret,
            (1, [2, 3, 0]) => Meaning::Full,
            _ => Meaning::Other,
        }
    }
}

pub struct RawSocket(OwnedFd);

fn socket_for(key: &RemoteKey) -> (OwnedFd, SocketAddrUnix) {
    let name = format!("cuda-ipc-cache.{}", key.exporter());
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
    (socket.unwrap(), SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
}

impl RawSocket {
    /// Connects to the exporter of `key`.
    pub fn connect(key: &RemoteKey) -> Self {
        let (socket, address) = socket_for(key);
        net::connect(&socket, &address).unwrap();
        Self(socket)
    }

    /// Listens where the dead exporter of `key` did.
    pub fn take_the_name_of(key: &RemoteKey) -> Self {
        let (socket, address) = socket_for(key);
        net::bind(&socket, &address).and_then(|()| net::listen(&socket, 8)).unwrap();
        Self(socket)
    }

    /// Passes over the surveys of other tests, which connect to every name.
    pub fn accept(&self) -> Self {
        loop {
            assert!(self.is_ready(PollFlags::IN, PATIENTLY), "nobody connects");
            let link = Self(net::accept_with(&self.0, SocketFlags::CLOEXEC).unwrap());
            assert!(link.is_ready(PollFlags::IN, PATIENTLY), "no packet comes");
            let mut tag = [STATUS];
            let _ = net::recv(&link.0, &mut tag, RecvFlags::PEEK);
            if tag != [STATUS] {
                return link;
            }
        }
    }

    pub fn is_ready(&self, flags: PollFlags, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).unwrap();
        poll(&mut [PollFd::new(&self.0, flags)], Some(&timeout)).unwrap() == 1
    }

    /// False if there is no room, or the other end has closed.
    pub fn try_send(&self, bytes: &[u8], fds: &[BorrowedFd]) -> bool {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, flags).is_ok()
    }

    pub fn send(&self, bytes: &[u8]) {
        assert!(self.is_ready(PollFlags::OUT, PATIENTLY) && self.try_send(bytes, &[]));
    }

    /// `None` once the other end has closed.
    pub fn receive(&self) -> Option<Packet> {
        assert!(self.is_ready(PollFlags::IN, PATIENTLY), "no packet comes");
        let mut bytes = vec![0; 4096];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC).ok()?.bytes;
        let count = |message| match message {
            RecvAncillaryMessage::ScmRights(fds) => fds.count(),
            _ => 0,
        };
        bytes.truncate(len);
        (len > 0).then(|| Packet { bytes, fds: control.drain().map(count).sum() })
    }

    pub fn call(&self, request: &[u8]) -> Packet {
        self.send(request);
        self.receive().expect("an answer")
    }
}
