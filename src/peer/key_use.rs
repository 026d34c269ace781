//! One use of a registration by this process. Its revocation is answered when the last one ends.
//!
//! The exporter does not hear of a use. It clears the registration's row in the live table, and then
//! tells each importer that has a grant on the allocation. A use is recorded, and then reads the
//! row. So either it sees the end, or the message finds it.

use std::sync::Arc;

use hashbrown::hash_map::Entry;
use smallvec::SmallVec;

use super::link::{Link, LinkStatus};
use super::live::{Facts, LiveRow};
use super::message::{EndedKey, Request};
use super::secret;
use crate::key::Credential;
use crate::scheduler::Queue;
use crate::{Error, PeerId, Result, runtime};

/// Why a use is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Revoked,
    Suspended,
    PeerGone,
}

/// The uses of one registration.
#[derive(Default)]
pub struct Uses {
    pub ids: SmallVec<[u64; 2]>,
    ended: bool,
    /// That of the suspension which waits for them.
    pub ticket: Option<u64>,
}

pub struct KeyUse {
    link: Arc<Link>,
    pub id: u64,
    serial: u64,
    secret: [u64; 2],
    tag: u64,
}

/// A live registration, as its row describes it.
pub struct Registered {
    /// The id of its allocation.
    pub allocation: [u64; 2],
    pub address: u64,
    pub len: u64,
}

/// The fact that holds the length, and the bit of it that is set while the key is suspended.
const LEN: usize = 3;
const SUSPENDED: u64 = 1 << 63;

impl Registered {
    pub fn to_facts(&self) -> Facts {
        [self.allocation[0], self.allocation[1], self.address, self.len]
    }

    /// Marks the row of a registration of `len` bytes.
    pub fn set_suspended(row: &LiveRow, len: u64, suspended: bool) {
        row.set_fact(LEN, if suspended { len | SUSPENDED } else { len });
    }
}

impl KeyUse {
    pub(super) fn new(link: Arc<Link>, credential: &Credential) -> Self {
        let (id, serial) = (secret::new_serial(), credential.serial);
        link.state.lock().uses.entry(serial).or_default().ids.push(id);
        Self { link, id, serial, secret: credential.secret, tag: secret::tag(credential.secret) }
    }

    /// A use that needs no round trip: `None` unless the exporter's live table is mapped, and has
    /// the registration.
    pub fn if_live(credential: &Credential) -> Option<(Self, Registered)> {
        let link = Link::existing(credential.issuer).filter(|link| link.live.get().is_some())?;
        let key = Self::new(link, credential);
        let [low, high, address, len] = key.link.live.get()?.read(key.serial, key.tag)?;
        (len & SUSPENDED == 0)
            .then_some((key, Registered { allocation: [low, high], address, len }))
    }

    pub fn credential(&self) -> Credential {
        let Link { peer: issuer, location, .. } = *self.link;
        Credential { issuer, serial: self.serial, secret: self.secret, location }
    }

    /// Takes in whatever the exporter has sent up to now, and fails if that ends the use.
    pub fn catch_up(&self) -> Result<()> {
        self.link.pump(4096);
        self.end().map_or(Ok(()), |end| Err(end.error(self.link.peer)))
    }

    pub fn end(&self) -> Option<End> {
        let state = self.link.state.lock();
        if matches!(state.status, LinkStatus::Gone | LinkStatus::Dropped) {
            return Some(End::PeerGone);
        }
        let (has_ended, is_suspended) = match self.link.live.get() {
            Some(table) => (table.read(self.serial, self.tag))
                .map_or((true, false), |facts| (false, facts[LEN] & SUSPENDED != 0)),
            None => state.uses.get(&self.serial).map(|uses| (uses.ended, uses.ticket.is_some()))?,
        };
        has_ended.then_some(End::Revoked).or(is_suspended.then_some(End::Suspended))
    }

    /// Tells whether the exporter has died by now. Without its death flag that takes a system call, and
    /// the answer is the end of the grant.
    pub fn death_check(&self) -> Box<dyn Fn() -> bool + Send + Sync> {
        match self.link.death_flag.get().cloned() {
            Some(death_flag) => Box::new(move || death_flag.is_set()),
            None => Box::new(|| {
                super::notice_deaths();
                false
            }),
        }
    }
}

impl End {
    pub fn error(self, peer: PeerId) -> Error {
        match self {
            Self::Revoked => Error::Revoked,
            Self::Suspended => Error::Suspended,
            Self::PeerGone => Error::PeerGone { peer },
        }
    }
}

impl Drop for KeyUse {
    fn drop(&mut self) {
        // A thread that exit has overtaken has closed nothing; the end of the process will tell.
        if runtime::is_forked_child() || runtime::other_thread_is_exiting() {
            return;
        }
        let mut state = self.link.state.lock();
        let Entry::Occupied(mut uses) = state.uses.entry(self.serial) else { return };
        uses.get_mut().ids.retain(|id| *id != self.id);
        let last = uses.get().ids.is_empty().then(|| uses.remove());
        crate::os::tables::shrink_if_sparse(&mut state.uses);
        drop(state);
        if let Some(Uses { ended, ticket, .. }) = last.filter(|it| it.ended || it.ticket.is_some())
        {
            let awaited = ticket.into_iter().chain(ended.then_some(self.serial));
            self.link.socket.send(&Request::KeysReleased(awaited.collect()));
        }
    }
}

impl Link {
    /// Answers the end of registrations: at once for those that have no use here.
    pub(super) fn end_keys(&self, keys: &[EndedKey]) {
        let (mut unused, mut ids, mut successors) = (Vec::new(), Vec::new(), Vec::new());
        let mut state = self.state.lock();
        for &EndedKey { serial, successor } in keys {
            let Some(uses) = state.uses.get_mut(&serial) else {
                unused.push(serial);
                continue;
            };
            uses.ended = true;
            ids.extend_from_slice(&uses.ids);
            if let Some((serial, secret)) = successor {
                let (issuer, location) = (self.peer, self.location);
                let successor = Credential { issuer, serial, secret, location };
                successors.extend(uses.ids.iter().map(|id| (*id, successor)));
            }
        }
        drop(state);
        if let Some(cache) = super::IMPORTER.get().filter(|_| !ids.is_empty()) {
            let (peer, may_call_driver) = (self.peer, !successors.is_empty());
            let end_uses = move || {
                successors.iter().for_each(|(id, successor)| cache.keep_mapping(*id, successor));
                // Otherwise the releases that follow show that this process is awake.
                if cache.uses_ended(&ids, End::Revoked) {
                    Self::existing(peer).inspect(|link| link.socket.send(&Request::Held));
                }
            };
            if may_call_driver { Queue::Keep(peer).run(end_uses) } else { end_uses() }
        }
        if !unused.is_empty() {
            self.socket.send(&Request::KeysReleased(unused));
        }
    }
}
