//! A link whose socket and ring hold two requests each. Each packet wakes a thread of the exporter's.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;

use super::SHARES;
use super::key_use::Uses;
use super::live::{self, LiveTable};
use super::message::{EndedKey, Request, ShareMessage};
use crate::PeerId;
use crate::key::{Credential, Location};
use crate::link::spawn;
use crate::sync::{LazyLock, Mutex};

const ROOM: usize = 2;

static LINKS: LazyLock<std::sync::Mutex<Vec<Arc<Link>>>> = LazyLock::new(Default::default);

/// Each importer knows the exporter by another id, which is how it finds its own link.
pub struct Link {
    pub peer: PeerId,
    pub location: Location,
    pub socket: Socket,
    pub live: std::sync::OnceLock<LiveTable>,
    pub share_ring: std::sync::OnceLock<Ring>,
    pub state: Mutex<State>,
    pub death_flag: std::sync::OnceLock<Arc<DeathFlag>>,
    /// In the exporter: the ended registrations that this importer has let go of. Held while reading.
    released: Mutex<Vec<u64>>,
}

#[derive(Default)]
pub struct State {
    pub uses: HashMap<u64, Uses>,
    pub status: LinkStatus,
}

#[derive(Default, PartialEq)]
pub enum LinkStatus {
    #[default]
    Proven,
    Dropped,
    Gone,
}

pub struct DeathFlag;

impl DeathFlag {
    pub fn is_set(&self) -> bool {
        false
    }
}

pub struct Socket {
    peer: PeerId,
    packets: Mutex<Packets>,
}

#[derive(Default)]
struct Packets {
    in_kernel: VecDeque<Request>,
    /// Still in the importer, and lost if that dies.
    backlog: VecDeque<Request>,
}

impl Socket {
    pub fn send(&self, request: &Request) {
        let mut packets = self.packets.lock();
        let has_room = packets.backlog.is_empty() && packets.in_kernel.len() < ROOM;
        if has_room { &mut packets.in_kernel } else { &mut packets.backlog }
            .push_back(request.clone());
        drop(packets);
        let link = Link::existing(self.peer).unwrap();
        spawn(move || {
            while {
                link.read();
                SHARES.get().inspect(|shares| shares.settle());
                link.socket.flush()
            } {}
        });
    }

    /// Says whether the exporter has more to read.
    fn flush(&self) -> bool {
        let Packets { in_kernel, backlog } = &mut *self.packets.lock();
        in_kernel.extend(backlog.drain(..backlog.len().min(ROOM - in_kernel.len())));
        !in_kernel.is_empty()
    }

    pub fn backlog(&self) -> usize {
        self.packets.lock().backlog.len()
    }
}

#[derive(Default)]
pub struct Ring(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    written: VecDeque<ShareMessage>,
    reserved: usize,
    is_polled: bool,
}

impl Ring {
    pub fn try_reserve(&self) -> bool {
        let mut slots = self.0.lock();
        let has_room = slots.written.len() + slots.reserved < ROOM;
        slots.reserved += usize::from(has_room);
        has_room
    }

    pub fn write(&self, message: &ShareMessage) -> bool {
        let mut slots = self.0.lock();
        slots.reserved -= 1;
        slots.written.push_back(*message);
        !std::mem::replace(&mut slots.is_polled, true)
    }
}

impl Link {
    /// Makes an importer that has the live table, and gets its ring at any time. Returns `credential` as that importer has it.
    pub fn connect(credential: Credential) -> Credential {
        let mut links = LINKS.lock().unwrap();
        let peer = PeerId([0, links.len() as u64]);
        links.push(Arc::new(Self {
            peer,
            location: Location,
            socket: Socket { peer, packets: Mutex::default() },
            live: live::own_fd().and_then(LiveTable::watch).unwrap().into(),
            share_ring: Default::default(),
            state: Mutex::default(),
            death_flag: Default::default(),
            released: Mutex::default(),
        }));
        drop(links);
        spawn(move || _ = Self::existing(peer).unwrap().share_ring.set(Ring::default()));
        Credential { issuer: peer, ..credential }
    }

    pub fn existing(peer: PeerId) -> Option<Arc<Self>> {
        LINKS.lock().unwrap().get(peer.0[1] as usize).cloned()
    }

    pub fn pump(&self, _: usize) {}

    /// In the exporter: takes in all that has reached the kernel.
    fn read(&self) {
        let mut released = self.released.lock();
        for request in std::iter::from_fn(|| self.socket.packets.lock().in_kernel.pop_front()) {
            match request {
                Request::Share(message) => {
                    self.read_ring();
                    self.serve(message);
                }
                Request::WakeForShares => {
                    let link = Self::existing(self.peer).unwrap();
                    spawn(move || link.poll());
                }
                Request::KeysReleased(serials) => released.extend(serials),
                Request::Held => {}
            }
        }
    }

    fn serve(&self, ShareMessage { serial, request, .. }: ShareMessage) {
        SHARES.get().unwrap().request(self.peer.0[1], serial, request);
    }

    /// The caller holds `released`.
    fn read_ring(&self) {
        let next = || self.share_ring.get()?.0.lock().written.pop_front();
        std::iter::from_fn(next).for_each(|message| self.serve(message));
    }

    fn poll(&self) {
        let reading = self.released.lock();
        self.share_ring.get().unwrap().0.lock().is_polled = false;
        self.read_ring();
        drop(reading);
        SHARES.get().unwrap().settle();
    }

    /// In the exporter: takes in all that has reached the ring or the kernel.
    fn catch_up(&self) {
        let reading = self.released.lock();
        self.read_ring();
        drop(reading);
        self.read();
    }

    /// Kills the importer, whose values the caller must forget.
    pub fn kill(&self) {
        self.socket.packets.lock().backlog.clear();
        self.catch_up();
        SHARES.get().unwrap().departed(self.peer.0[1]);
        SHARES.get().unwrap().settle();
    }

    /// In the exporter: tells the importer of a registration's end, and waits for its answer.
    pub fn revoke(self: Arc<Self>, serial: u64) {
        let importer = self.clone();
        spawn(move || importer.end_keys(&[EndedKey { serial, successor: None }]));
        while !self.released.lock().contains(&serial) {
            shuttle::thread::yield_now();
        }
    }
}

pub fn catch_up_with_importers() {
    let links = LINKS.lock().unwrap().clone();
    links.iter().for_each(|link| link.catch_up());
}
