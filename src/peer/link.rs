//! The connecting side of a link: reads an exporter's replies, and notices its death.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use hashbrown::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};
use rustix::event::epoll::EventFlags;

use super::death_flag::DeathFlag;
use super::grant::PageWatch;
use super::key_use::{End, Uses};
use super::live::LiveTable;
use super::message::{Answer, MAX_REPLY, Refusal, Reply};
use super::reactor::{Reactor, Watcher};
use super::ring::{Ring, Writer};
use super::secret::{self, Proof};
use super::socket::{Credentials, Received, Socket};
use super::window::Window;
use super::{IMPORTER, address, announce_hang};
use crate::driver::OsHandle;
use crate::key::Location;
use crate::monitor::alarm;
use crate::os::fd::Fd;
use crate::{Error, Event, Handle, Peer, PeerId, Result, events};

/// An answer, with the handles that came with it.
pub type Delivery = (Answer, Result<Option<Handle<OsHandle>>>);

/// One socket to an exporter, shared by every cache and notifier of the process.
pub struct Link {
    pub peer: PeerId,
    pub location: Location,
    pub socket: Socket,
    /// The exporter's table, once it has come.
    pub live: OnceLock<LiveTable>,
    /// Where to write requests about its shares, once it has sent a ring for them.
    pub share_ring: OnceLock<Writer>,
    pub state: Mutex<State>,
    pub death_flag: OnceLock<Arc<DeathFlag>>,
    /// Held from reading a packet until it has taken effect.
    reading: Mutex<()>,
}

#[derive(Default)]
pub struct State {
    /// The grants that this process holds or has asked for, and its other requests.
    pub calls: HashMap<u64, CallState>,
    /// By the serial of the registration.
    pub uses: HashMap<u64, Uses>,
    /// The suspended registrations that this process has used or asked for.
    pub suspended: HashSet<u64>,
    pub window: Window,
    pub status: LinkStatus,
    pub hang: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum LinkStatus {
    /// Nothing shows yet that the other end is the peer.
    #[default]
    Unproven,
    Proven,
    /// Closed while unproven, as a busy exporter does to strangers. Connect again.
    Dropped,
    Gone,
}

pub struct CallState {
    /// The registration or mailbox that it concerns.
    pub serial: u64,
    pub expected_proof: Proof,
    pub delivery: Option<Box<Delivery>>,
    pub answered: Arc<Condvar>,
    /// If the grant is on a mailbox, its ring, until the notifier takes that.
    pub ring: Option<Box<Result<Ring>>>,
    pub pages: PageWatch,
}

static LINKS: Mutex<BTreeMap<PeerId, Arc<Link>>> = Mutex::new(BTreeMap::new());

pub fn all() -> Vec<Arc<Link>> {
    LINKS.lock().values().cloned().collect()
}

/// Takes in, before it returns, the death of any exporter whose socket has closed.
pub fn notice_deaths() {
    Reactor::serve_hangups();
}

impl Link {
    pub fn existing(peer: PeerId) -> Option<Arc<Self>> {
        LINKS.lock().get(&peer).cloned()
    }

    /// The link to `peer`, made if need be. `None` if it cannot take a connection for the moment.
    pub fn to(peer: PeerId, location: Location) -> Result<Option<Arc<Self>>> {
        if let Some(link) = Self::existing(peer) {
            return Ok(Some(link));
        }
        // So that a survey finds importers too. One that may not write to `socket_dir` can still map.
        if let Err(error) = super::listen() {
            log::debug!("surveys will not find this process: {error}");
        }
        let reactor = Reactor::get()?;
        let Some(fd) = address::connect(peer, location)? else { return Ok(None) };
        Peer { id: peer, pid: Credentials::of(&fd).pid }.remember();
        let mut links = LINKS.lock();
        if let Some(link) = links.get(&peer) {
            return Ok(Some(link.clone()));
        }
        let link = Arc::new(Self {
            peer,
            location,
            live: OnceLock::new(),
            share_ring: OnceLock::new(),
            socket: Socket::new(fd, reactor, usize::MAX),
            state: Mutex::default(),
            death_flag: OnceLock::new(),
            reading: Mutex::new(()),
        });
        let Socket { fd, token, .. } = &link.socket;
        reactor.hangups.add(fd, *token, EventFlags::RDHUP)?;
        reactor.watch(fd, *token, link.clone())?;
        links.insert(peer, link.clone());
        Ok(Some(link))
    }

    /// Takes in up to `limit` of the packets that have arrived. Any thread may call it.
    pub fn pump(&self, limit: usize) {
        let _reading = self.reading.lock();
        let mut buffer = [0; MAX_REPLY];
        for _ in 0..limit {
            let mut fds = Vec::new();
            match self.socket.receive_with_fds(&mut buffer, &mut fds) {
                Received::Nothing => return,
                Received::Closed => return self.close(LinkStatus::Dropped),
                Received::Packet(len) if self.serve(&buffer[..len], fds) => {}
                // Another process holds the name, so its owner has died.
                Received::Packet(_) => return self.close(LinkStatus::Gone),
            }
        }
    }

    /// False if the other end shows that it is not the peer.
    fn serve(&self, packet: &[u8], fds: Vec<Fd>) -> bool {
        let mut state = self.state.lock();
        let proven = state.status == LinkStatus::Proven;
        match borsh::from_slice(packet) {
            Ok(Reply::Welcome { grant, proof }) if state.status == LinkStatus::Unproven => {
                if let Some(death_flag) = fds.first().and_then(DeathFlag::watch) {
                    let _ = self.death_flag.set(Arc::new(death_flag));
                }
                match state.calls.get(&grant) {
                    Some(asked) if secret::matches(asked.expected_proof, proof) => {}
                    Some(_) => return false,
                    // Its asker has given up. The next answer serves as well.
                    None => return true,
                }
                state.status = LinkStatus::Proven;
            }
            Ok(Reply::Answer { grant, proof, answer, handle }) => {
                use Refusal::{Busy, Full, Secret, User};
                let State { calls, window, suspended, .. } = &mut *state;
                let asked = calls.get_mut(&grant);
                let keeps_room = !fds.is_empty() || matches!(answer, Answer::Refused(Busy));
                window.answered(grant, asked.is_some() && keeps_room, &self.socket);
                let Some(asked) = asked else { return true };
                let genuine = secret::matches(asked.expected_proof, proof);
                if !genuine && !matches!(answer, Answer::Refused(Secret | User | Full)) {
                    return proven;
                }
                if matches!(answer, Answer::Refused(Refusal::Suspended)) {
                    suspended.insert(asked.serial);
                }
                // The kernel drops the fds that do not fit under the limit.
                let too_few = Error::Os { action: "receive fds", errno: libc::EMFILE };
                let handle = handle.map(|wire| Handle::from_wire(wire, fds).ok_or(too_few));
                asked.delivery = Some(Box::new((answer, handle.transpose())));
                asked.answered.notify_one();
                if genuine && state.status == LinkStatus::Unproven {
                    state.status = LinkStatus::Proven;
                }
            }
            Ok(Reply::Ring { grant }) => {
                if let Some(asked) = state.calls.get_mut(&grant) {
                    asked.ring = Some(Box::new(Ring::open(fds.first())));
                }
            }
            Ok(Reply::KeysEnded(keys)) => {
                self.forget_suspensions(state, &keys);
                self.end_keys(&keys);
            }
            Ok(Reply::KeysSuspended(keys)) => {
                drop(state);
                self.suspend_keys(&keys);
            }
            Ok(Reply::KeysResumed(serials)) => self.resume_keys(&mut state, &serials),
            Ok(Reply::Pages(news)) => self.pass_on(state, news),
            Ok(Reply::Tickets(tickets)) => self.answer_after_remaps(tickets),
            Ok(Reply::Table) if proven => {
                if let Some(table) = fds.first().and_then(LiveTable::watch) {
                    let _ = self.live.set(table);
                }
            }
            Ok(Reply::ShareRing) if proven => {
                if let Ok(ring) = Ring::open(fds.first()) {
                    let _ = self.share_ring.set(Writer::new(ring));
                }
            }
            Ok(Reply::Hang(report)) if proven => {
                alarm::peer_reported(self.peer, &mut state.hang, report, announce_hang);
            }
            Ok(_) => return true,
            Err(_) => return proven,
        }
        true
    }

    /// `if_unproven` is what to make of a link that never showed a proof.
    fn close(&self, if_unproven: LinkStatus) {
        let mut links = LINKS.lock();
        if links.get(&self.peer).is_some_and(|link| std::ptr::eq(&**link, self)) {
            links.remove(&self.peer);
        }
        drop(links);
        let mut state = self.state.lock();
        let was_proven = state.status == LinkStatus::Proven;
        state.status = match state.status {
            LinkStatus::Unproven => if_unproven,
            LinkStatus::Proven => LinkStatus::Gone,
            _ => return,
        };
        let uses = Vec::from_iter(state.uses.values().flat_map(|uses| &uses.ids).copied());
        let waiters = Vec::from_iter(state.calls.values().map(|asked| asked.answered.clone()));
        drop(state);
        if was_proven {
            if let Some(importer) = IMPORTER.get() {
                importer.forget_addresses(self.peer, None);
                importer.uses_ended(&uses, End::PeerGone);
            }
            events::emit(Event::PeerGone { peer: self.peer });
        }
        waiters.iter().for_each(|answered| _ = answered.notify_one());
        // Last, so that `notice_deaths` finds this link until its entries are retired.
        self.socket.reactor.forget(&self.socket.fd, self.socket.token);
    }
}

impl Watcher for Link {
    fn ready(self: Arc<Self>, flags: EventFlags, _: &mut [u8]) {
        if flags.contains(EventFlags::OUT) {
            self.socket.flush();
        }
        // A peer that has hung up sends no more, so all that is left can be read.
        self.pump(if flags.intersects(EventFlags::HUP | EventFlags::RDHUP) {
            usize::MAX
        } else {
            32
        });
    }
}
