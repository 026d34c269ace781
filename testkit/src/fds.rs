//! Passes fds over a Unix socket, as a host does that carries its own handles.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};

/// The most that the kernel passes in one message.
const MAX_FDS: usize = 253;

/// Sends `bytes`, of which there is at least one, with the fds beside them.
pub fn send(socket: impl AsFd, bytes: &[u8], fds: &[impl AsFd]) {
    let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::empty()).unwrap();
}

/// Fills `bytes`, and gives the fds that came with them.
pub fn receive(socket: impl AsFd, bytes: &mut [u8]) -> Vec<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
    net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags).unwrap();
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(fds)) => fds.collect(),
        _ => Vec::new(),
    }
}

/// Sends one fd, and closes it here.
pub fn send_one(socket: impl AsFd, fd: OwnedFd) {
    send(socket, &[0], &[fd]);
}

/// Takes what [`send_one`] sent.
pub fn receive_one(socket: impl AsFd) -> OwnedFd {
    receive(socket, &mut [0]).pop().expect("an fd comes")
}
