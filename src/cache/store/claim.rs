//! Decides who opens an import, after closing the older ones that the driver would confuse it with.
//!
//! Those may belong to another copy of the library. A store first records the import that it is
//! about to open, and then asks the other copies; so of two that race, at least one sees the other.

use std::time::Duration;

use super::entry::LIVE;
use super::imports::{DriverIdentity, ImportId, ImportRef};
use super::records::List;
use super::{Cause, Closer, Granted, Retirement, State, Store};
use crate::sync::{Deadline, Wait};
use crate::{Error, KeyId, PeerId, Result};

/// How long a new mapping waits for the leases on one that it replaces. That covers the leases whose
/// GPU work has ended, but which the polling thread has yet to release.
const GRACE: Duration = Duration::from_millis(50);
/// The pause before the other copies are asked again.
const ASK_AGAIN: Duration = Duration::from_micros(200);

pub enum ImportTurn<M: 'static, G: Granted> {
    Open(ImportRef<M, G>),
    /// The caller is the one to open it. If this is dropped unfilled, a waiter takes over.
    Mine(ImportRef<M, G>),
}

/// What keeps an import from being opened, mildest first. Copies of the library exchange the numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    None = 0,
    /// An import that is opening or closing.
    Changing = 1,
    /// An import that a lease keeps open.
    Leased = 2,
    /// An import of a later allocation at that address, so the wanted one has been freed.
    Newer = 3,
}

impl<M, G: Granted> State<M, G> {
    /// Retires or evicts the entries of the imports in the way of `id`. Returns the worst obstacle,
    /// and the import that makes it.
    fn clear_the_way(
        &mut self,
        id: &ImportId,
        identity: &DriverIdentity,
        revoked: &mut Vec<KeyId>,
    ) -> Option<(Obstacle, ImportId)> {
        let (mut done, in_the_way) = (Retirement::default(), self.imports.in_the_way(id, identity));
        // Two allocations of one exporter are in each other's way only if one has been freed.
        let excludes =
            |old: &ImportId| old.exporter == id.exporter && old.allocation != id.allocation;
        let is_newer = |old: &&ImportId| {
            let birth = self.imports.all[*old].identity.map_or(0, |old| old.birth);
            excludes(old) && identity.birth != 0 && birth > identity.birth
        };
        if let Some(newer) = in_the_way.iter().find(is_newer) {
            return Some((Obstacle::Newer, *newer));
        }
        // An import of another exporter with the same handle may well be the same live memory.
        let obstacles = in_the_way
            .into_iter()
            .map(|old| (self.empty_import(&old, excludes(&old), &mut done), old));
        let worst = obstacles.max_by_key(|(obstacle, _)| *obstacle);
        revoked.append(&mut done.keys);
        worst
    }

    /// Retires the entries of an import whose memory was `freed`, and otherwise evicts them.
    fn empty_import(&mut self, id: &ImportId, freed: bool, done: &mut Retirement) -> Obstacle {
        let import = self.imports.all.get_mut(id).expect("imports go only after the unlock");
        import.stale |= freed;
        let mut leased = import.is_held_up;
        for entry in Vec::from_iter(self.records.list(List::OfImport, import.entries)) {
            leased |= match entry.has(LIVE) {
                true if freed => self.retire(&[entry], Cause::Revoked, done),
                true => !self.try_evict(entry),
                false => {
                    // Its last lease may have ended unnoticed.
                    self.finish_if_idle(entry);
                    self.records.get(entry).is_some()
                }
            };
        }
        if leased { Obstacle::Leased } else { Obstacle::Changing }
    }

    /// The obstacle that an import makes, if it exists but cannot be shared.
    fn obstacle_at(&self, id: &ImportId) -> Option<(Obstacle, ImportId)> {
        let is_held_up = self.imports.all.get(id)?.is_held_up;
        Some((if is_held_up { Obstacle::Leased } else { Obstacle::Changing }, *id))
    }
}

impl<M, G: Granted> Store<M, G> {
    /// A reference that keeps an import open, if it is open now.
    pub fn pin(&'static self, id: ImportId) -> Option<ImportRef<M, G>> {
        self.state.lock().imports.share(self, id)
    }

    /// Like [`Store::pin`], or else makes the caller the import's opener once all that is in its way
    /// is really closed. The keys of entries that this finds stale go to `revoked`.
    pub fn claim(
        &'static self,
        id: ImportId,
        identity: Option<DriverIdentity>,
        revoked: &mut Vec<KeyId>,
    ) -> Result<ImportTurn<M, G>> {
        let (mut endless, mut grace) = (None, None);
        loop {
            let mut state = self.state.lock();
            if let Some(import) = state.imports.share(self, id) {
                return Ok(ImportTurn::Open(import));
            }
            let found = state.obstacle_at(&id);
            let found = found.or_else(|| state.clear_the_way(&id, &identity?, revoked));
            if !state.retired.is_empty() {
                self.unlock(state, Closer::Caller);
                continue;
            }
            let (obstacle, own) = match found {
                Some((obstacle, old)) => (obstacle, Some((state, old))),
                None => {
                    let import = state.imports.begin(self, id, identity);
                    drop(state);
                    match identity.map(|identity| (self.hooks.ask_other_copies)(&id, &identity)) {
                        None | Some(Obstacle::None) => return Ok(ImportTurn::Mine(import)),
                        // The import is dropped, since the other copy may be waiting for it in turn.
                        Some(obstacle) => (obstacle, None),
                    }
                }
            };
            let wait = match obstacle {
                Obstacle::Newer => return Err(Error::Revoked),
                Obstacle::Leased => {
                    grace.get_or_insert_with(|| wait_for(&id, Deadline::after(GRACE)))
                }
                _ => endless.get_or_insert_with(|| wait_for(&id, Deadline::NEVER)),
            };
            let waited = match own {
                Some((mut state, old)) => {
                    let old = state.imports.all.get_mut(&old).expect("the lock has been held");
                    let waited = wait.on(&old.changed.get_or_insert_default().clone(), &mut state);
                    self.unlock(state, Closer::Caller);
                    waited
                }
                None => wait.nap(ASK_AGAIN),
            };
            waited.map_err(|error| match error {
                Error::Timeout { .. } => Error::StaleOverlap,
                other => other,
            })?;
        }
    }

    /// Starts to close what is in the way of an import that another copy of the library wants to
    /// open. Does not wait. The keys of entries that this finds stale go to `revoked`.
    pub fn make_way(
        &self,
        id: &ImportId,
        identity: &DriverIdentity,
        revoked: &mut Vec<KeyId>,
    ) -> Obstacle {
        let mut state = self.state.lock();
        // The copies share an import with the same id. But a bare handle with no entry may by now
        // stand for other memory.
        let is_unsure = id.exporter == PeerId::NONE
            && state.imports.all.get(id).is_some_and(|import| import.entries.is_none());
        let found = state.obstacle_at(id).filter(|_| is_unsure);
        let found = found.or_else(|| state.clear_the_way(id, identity, revoked));
        self.unlock(state, Closer::Background);
        found.map_or(Obstacle::None, |(obstacle, _)| obstacle)
    }

    /// For an import that the driver lets live beside its predecessors, and whose exporter cannot
    /// revoke them: those that it overlaps close now, or with their last lease.
    pub fn displace(&self, new: &ImportRef<M, G>, base: u64, len: u64) {
        let (mut state, exporter) = (self.state.lock(), new.id.exporter);
        while let Some((&at, &(end, old))) =
            state.imports.displaceable.range((exporter, 0)..(exporter, base + len)).next_back()
            && end > base
        {
            state.imports.displaceable.remove(&at);
            let first = state.imports.all[&old].entries;
            let entries = Vec::from_iter(state.records.list(List::OfImport, first));
            state.retire(&entries, Cause::Released, &mut Retirement::default());
        }
        state.imports.displaceable.insert((exporter, base), (base + len, new.id));
        state.imports.of(new).displaceable_at = Some(base);
        self.unlock(state, Closer::Caller);
    }
}

fn wait_for(id: &ImportId, deadline: Deadline) -> Wait {
    Wait::new(&"waiting for an open or a close", id.exporter, deadline)
}
