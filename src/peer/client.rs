//! The listening side of a link: checks who is asking, and passes their requests up.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::health::Health;
use super::mailbox::Senders;
use super::message::{
    self, Answer, MAX_REVOKED, Part, Refusal, Reply, Request, ShareRequest, Subject,
};
use super::reactor::{Reactor, Watcher};
use super::secret::{self, Proof};
use super::socket::{self, Credentials, Received, Socket};
use super::{EXPORTER, SHARES};
use super::{listener, live};
use crate::driver::OsHandle;
use crate::monitor::alarm;
use crate::os::fd::Fd;
use crate::scheduler::Queue;
use crate::{Error, Handle, Peer, PeerId, Result, runtime};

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

    /// Takes in all the packets that have arrived by now. Any thread may call it.
    pub(super) fn catch_up(self: &Arc<Self>, buffer: &mut [u8]) {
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

    /// False if the packet breaks the protocol.
    fn serve(self: &Arc<Self>, packet: &[u8]) -> bool {
        let pass_on = |grant, request| match (EXPORTER.get(), request) {
            (Some(exporter), _) => exporter.request(self, grant, request),
            (None, GrantRequest::Grant { serial }) => self.refuse(grant, serial, Refusal::Revoked),
            (None, _) => {}
        };
        let Ok(request) = borsh::from_slice(packet) else { return false };
        self.health.lock().heard(matches!(request, Request::Held));
        match request {
            Request::Ask { .. }
            | Request::Fetch { .. }
            | Request::Confirm { .. }
            | Request::Check { .. }
                if self.asks_without_reading() => {}
            Request::Ask { grant, from, serial, proof, subject } => {
                match self.authenticate(grant, from, serial, proof) {
                    Ok(()) if subject == Subject::Mailbox => self.senders.open(self, grant, serial),
                    Ok(()) => {
                        let table = live::own_fd().filter(|_| subject != Subject::Registration);
                        self.has_imported.fetch_or(table.is_some(), Ordering::SeqCst);
                        let sent =
                            table.is_some_and(|fd| self.socket.send_with_fds(&Reply::Table, &[fd]));
                        match subject {
                            Subject::Table if sent => {
                                self.answer(grant, serial, Answer::Done, None)
                            }
                            Subject::Table => self.refuse(grant, serial, Refusal::Busy),
                            _ => pass_on(grant, GrantRequest::Grant { serial }),
                        }
                    }
                    Err(refusal) => {
                        let (proof, answer) = (Proof::default(), Answer::Refused(refusal));
                        self.socket.send(&Reply::Answer { grant, proof, answer, handle: None });
                    }
                }
            }
            Request::Status if self.credentials.is_same_user => self.report_status(),
            Request::Status => return false,
            Request::Share { serial, proof, request } => {
                // Only a member's end is noticed, so only a member may hold a share.
                let may_ask =
                    self.id.get().is_some() || matches!(request, ShareRequest::Discard { .. });
                if may_ask && self.check(serial, proof).is_ok() {
                    SHARES.get().inspect(|shares| shares.request(self.token(), serial, request));
                }
            }
            // An importer that was refused still lets go of the grant that it asked for.
            _ if self.id.get().is_none() => {}
            Request::Fetch { call, part: Part { grant, start, end } } => {
                pass_on(grant, GrantRequest::Chunks { call, start, end })
            }
            Request::Confirm { call, grant } => pass_on(grant, GrantRequest::Confirm { call }),
            Request::Check { call, parts } => {
                EXPORTER.get().inspect(|exporter| exporter.check(self, call, parts));
            }
            Request::RemapFailed { grant, reason } => {
                let reason = message::shorten(&reason);
                EXPORTER.get().inspect(|exporter| exporter.remap_failed(self, grant, &reason));
            }
            Request::Release { grant } if self.senders.close(self, grant) => {}
            Request::Release { grant } => pass_on(grant, GrantRequest::Release),
            Request::Held => _ = EXPORTER.get().inspect(|exporter| exporter.client_is_stuck()),
            Request::KeysReleased(serials) => {
                EXPORTER.get().inspect(|exporter| exporter.keys_released(self, &serials));
            }
            Request::Wake { grant } => self.senders.wake(grant),
            Request::Hang(report) => {
                let mut health = self.health.lock();
                if alarm::peer_reported(
                    self.peer().id,
                    &mut health.hang,
                    report,
                    super::announce_hang,
                ) {
                    drop(health);
                    EXPORTER.get().inspect(|exporter| exporter.client_is_stuck());
                }
            }
        }
        true
    }

    /// [`Client::catch_up`] reads whatever the backlog, so this bounds it. The library's own window keeps an
    /// importer within the limit.
    fn asks_without_reading(&self) -> bool {
        self.socket.backlog() >= MAX_BACKLOG
            && self.asked_while_behind.fetch_add(1, Ordering::Relaxed) >= MAX_BACKLOG
    }

    /// Returns the secret of `serial`, if this client may use it and has shown it.
    fn check(&self, serial: u64, proof: Proof) -> Result<[u64; 2], Refusal> {
        let secret = secret::own_secret(serial);
        if !self.credentials.is_same_user && !runtime::config().allow_other_users {
            return Err(Refusal::User);
        }
        if !secret::matches(proof, secret::bearer_proof(secret)) {
            return Err(Refusal::Secret);
        }
        Ok(secret)
    }

    fn authenticate(
        self: &Arc<Self>,
        grant: u64,
        from: PeerId,
        serial: u64,
        proof: Proof,
    ) -> Result<(), Refusal> {
        let secret = self.check(serial, proof)?;
        if self.id.get().is_none() {
            if !listener::promote(self) {
                return Err(Refusal::Full);
            }
            let _ = self.id.set(from);
            self.peer().remember();
            let welcome = Reply::Welcome { grant, proof: secret::issuer_proof(secret) };
            let death_flag = self.socket.reactor.death_flag.get();
            if !death_flag
                .is_some_and(|death_flag| self.socket.send_with_fds(&welcome, &[death_flag]))
            {
                self.socket.send(&welcome);
            }
        }
        Ok(())
    }

    fn report_status(self: &Arc<Self>) {
        if Queue::Quick.backlog() < 16 && !self.surveying.swap(true, Ordering::Relaxed) {
            let client = self.clone();
            Queue::Quick.run(move || client.socket.send(&Reply::Status(super::status::answer())));
        }
    }

    /// Stops watching. The socket closes when the last job that refers to it is done.
    pub(super) fn close(self: &Arc<Self>) {
        listener::remove(self);
        let Socket { fd, token, reactor, .. } = &self.socket;
        if !reactor.forget(fd, *token) || self.id.get().is_none() {
            return;
        }
        self.senders.close_all(self);
        // A dying process closes its sockets before it has let go of the GPU.
        let holds_memory = self.grants.load(Ordering::Relaxed) > 0;
        let Some(pidfd) = holds_memory.then(|| self.pidfd()).flatten() else {
            return self.depart();
        };
        let departure =
            Arc::new(Departure { pidfd, token: super::new_serial(), client: self.clone() });
        if reactor.watch(&departure.pidfd, departure.token, departure.clone()).is_err() {
            return self.depart();
        }
        // `exec` closes the socket and drops the mappings too, but the process lives on.
        let departure = Arc::downgrade(&departure);
        Queue::Quick.run_after(runtime::config().peer_timeout, move || {
            departure.upgrade().inspect(|departure| departure.finish());
        });
    }

    fn depart(&self) {
        EXPORTER.get().inspect(|exporter| exporter.departed(self));
        SHARES.get().inspect(|shares| shares.departed(self.token()));
        if self.has_imported.load(Ordering::Relaxed) {
            crate::events::emit(crate::Event::ImporterGone { peer: self.peer().id });
        }
    }

    /// `None` if the process is already gone, or the kernel cannot name it here.
    fn pidfd(&self) -> Option<Fd> {
        const SO_PEERPIDFD: i32 = 77;
        let open = || match socket::option(&self.socket.fd, SO_PEERPIDFD, -1i32) {
            // SAFETY: the kernel has just made this fd for us.
            Ok(number) => Ok(unsafe { OwnedFd::from_raw_fd(number) }),
            // Before Linux 6.5. Should the pid have been reused, that only lengthens the wait.
            Err(rustix::io::Errno::NOPROTOOPT) => {
                let pid = self.credentials.pid.and_then(|pid| Pid::from_raw(pid as i32));
                pidfd_open(pid.ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty())
            }
            Err(errno) => Err(errno),
        };
        Fd::new(open).ok()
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

/// A client whose socket has closed, and whose process has yet to end.
struct Departure {
    pidfd: Fd,
    token: u64,
    client: Arc<Client>,
}

impl Departure {
    fn finish(&self) {
        if self.client.socket.reactor.forget(&self.pidfd, self.token) {
            self.client.depart();
            SHARES.get().inspect(|shares| shares.settle());
        }
    }
}

impl Watcher for Departure {
    fn ready(self: Arc<Self>, _: EventFlags, _: &mut [u8]) {
        self.finish();
    }
}
