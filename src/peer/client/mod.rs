//! The listening side of a link: reads a client's packets, and sends the replies.

mod departure;
mod requests;
mod shares;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;

use self::shares::ShareRing;
use super::health::Health;
use super::mailbox::Senders;
use super::message::{self, Answer, MAX_REVOKED, Refusal, Reply};
use super::reactor::{Reactor, Watcher};
use super::socket::{Credentials, Received, Socket};
use super::{SHARES, secret};
use crate::driver::OsHandle;
use crate::monitor::alarm;
use crate::os::fd::Fd;
use crate::{Error, Handle, Peer, PeerId, Result};

/// Packets read from one client before the others have their turn.
const TURN: usize = 32;
/// Unsent replies at which a client that does not read is no longer listened to.
const MAX_BACKLOG: usize = 256;

/// What an importer that has shown a secret wants.
#[derive(Clone, Copy)]
pub enum GrantRequest {
    Grant { serial: u64 },
    Chunks { call: u64, start: u64, end: u64 },
    Confirm { call: u64 },
    Release,
}

/// A process that has connected to this one.
pub struct Client {
    pub(super) socket: Socket,
    pub(super) senders: Senders,
    credentials: Credentials,
    /// Set when it first shows a secret.
    id: OnceLock<PeerId>,
    /// The grants on allocations that it holds.
    pub grants: AtomicUsize,
    /// Whether it has ever had a grant or the live table.
    pub has_imported: AtomicBool,
    /// Its requests that wait for a thread.
    pub jobs: AtomicUsize,
    /// The answers that it has asked for over its backlog, since it last made room for any.
    asked_while_behind: AtomicUsize,
    surveying: AtomicBool,
    pub health: Mutex<Health>,
    /// Held from reading a packet until it has taken effect.
    reading: Mutex<()>,
    /// Likewise for a message of the ring. It is taken after `reading`.
    share_ring: Mutex<ShareRing>,
}

impl Client {
    pub(super) fn new(fd: Fd, reactor: &'static Reactor) -> Self {
        Self {
            credentials: Credentials::of(&fd),
            socket: Socket::new(fd, reactor, MAX_BACKLOG),
            senders: Senders::default(),
            id: OnceLock::new(),
            grants: AtomicUsize::new(0),
            has_imported: AtomicBool::new(false),
            jobs: AtomicUsize::new(0),
            asked_while_behind: AtomicUsize::new(0),
            surveying: AtomicBool::new(false),
            health: Mutex::default(),
            reading: Mutex::new(()),
            share_ring: Mutex::default(),
        }
    }

    pub fn token(&self) -> u64 {
        self.socket.token
    }

    pub fn peer(&self) -> Peer {
        Peer { id: self.id.get().copied().unwrap_or(PeerId::NONE), pid: self.credentials.pid }
    }

    /// Answers a request on the grant of `serial`. If fds cannot be sent now, it says to ask again.
    pub fn answer(&self, grant: u64, serial: u64, answer: Answer, with: Option<&Handle<OsHandle>>) {
        if !self.try_answer(grant, serial, answer, with) {
            self.refuse(grant, serial, Refusal::Busy);
        }
    }

    /// False if the answer has fds, and the importer has yet to read too many earlier ones.
    pub fn try_answer(
        &self,
        grant: u64,
        serial: u64,
        answer: Answer,
        with: Option<&Handle<OsHandle>>,
    ) -> bool {
        let proof = secret::issuer_proof(secret::own_secret(serial));
        let (handle, fds) = with.map(Handle::to_wire).unzip();
        let reply = Reply::Answer { grant, proof, answer, handle };
        match fds.filter(|fds| !fds.is_empty()) {
            Some(fds) => return self.socket.send_with_fds(&reply, &fds),
            None => self.socket.send(&reply),
        }
        true
    }

    pub fn refuse(&self, grant: u64, serial: u64, refusal: Refusal) {
        self.answer(grant, serial, Answer::Refused(refusal), None);
    }

    pub fn fail(&self, grant: u64, serial: u64, error: &Error) {
        self.refuse(grant, serial, Refusal::Failed(message::shorten(&error.to_string())));
    }

    /// Sends a list that it must answer, in as many replies as that takes.
    pub fn ask<T: Clone>(&self, list: &[T], reply: impl Fn(Vec<T>) -> Reply) {
        self.health.lock().asked();
        self.tell(list, reply);
    }

    /// Like [`Client::ask`], with no answer due.
    pub fn tell<T: Clone>(&self, list: &[T], reply: impl Fn(Vec<T>) -> Reply) {
        list.chunks(MAX_REVOKED).for_each(|some| self.send(&reply(some.to_vec())));
    }

    pub fn send(&self, reply: &Reply) {
        self.socket.send(reply);
    }

    /// Fails while its watchdog says that it is stuck.
    pub fn check_not_hung(&self) -> Result<()> {
        self.health
            .lock()
            .hang
            .clone()
            .map_or(Ok(()), |report| Err(alarm::hung(self.peer().id, report)))
    }

    /// Takes in all the requests that have arrived by now. Any thread may call it.
    pub(super) fn catch_up(self: &Arc<Self>, buffer: &mut [u8]) {
        self.read_share_ring();
        // Each has at least a byte, so this bound leaves none, and a busy client cannot keep the thread.
        if !self.pump(TURN, buffer) {
            let unread = rustix::io::ioctl_fionread(&self.socket.fd);
            self.pump(unread.map_or(usize::MAX, |bytes| bytes as usize), buffer);
        }
    }

    /// Takes in up to `limit` of the packets that have arrived, and says whether that was all.
    fn pump(self: &Arc<Self>, limit: usize, buffer: &mut [u8]) -> bool {
        let _reading = self.reading.lock();
        (0..limit).any(|_| match self.socket.receive(buffer) {
            Received::Nothing => true,
            // Closing would look like death to one that holds a grant, so it is only ignored.
            Received::Packet(len) if self.serve(&buffer[..len]) || self.id.get().is_some() => false,
            Received::Packet(_) | Received::Closed => {
                self.close();
                true
            }
        })
    }
}

impl Watcher for Client {
    fn ready(self: Arc<Self>, flags: EventFlags, buffer: &mut [u8]) {
        if flags.contains(EventFlags::OUT) {
            self.asked_while_behind.store(0, Ordering::Relaxed);
            self.socket.flush();
        }
        if !flags.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR) {
            return;
        }
        self.pump(TURN, buffer);
        SHARES.get().inspect(|shares| shares.settle());
    }
}
