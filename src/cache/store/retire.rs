//! Retires entries: bars new leases at once, and removes each entry when its last lease ends.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use smallvec::SmallVec;

use super::close::Busy;
use super::entry::{BUSY, CacheKey, Entry, LIVE, PEER_GONE, REVOKED, SUSPENDED};
use super::records::{List, Position, Record};
use super::{CloseQueue, Closer, Granted, Retired, State, Store, remove_and_shrink};
use crate::sync::SHARD_WIDTH;
use crate::{KeyId, PeerId};

/// Why an entry is retired.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Cause {
    Revoked,
    Suspended,
    PeerGone,
    /// The host asked for it.
    Released,
}

/// Which entries to retire.
pub enum Choice<'a> {
    Grants(&'a [u64]),
    Peer {
        cache_id: u64,
        peer: PeerId,
    },
    /// One key's entries and loads, for every device.
    Key {
        cache_id: u64,
        key: CacheKey,
    },
    /// A device that has been reset.
    Device(usize),
    /// A cache that is being dropped.
    Cache(u64),
    /// Teardown.
    Everything,
}

/// What retiring did.
#[derive(Default)]
pub struct Retirement {
    /// The keys of the entries that were found revoked, or without their exporter, for the first time.
    pub keys: Vec<KeyId>,
    /// Entries that had no lease, and are closed or about to be.
    pub idle: usize,
}

impl<M, G: Granted> State<M, G> {
    /// Retires entries that are in use. Says whether a lease holds any of them back.
    pub(super) fn retire(
        &mut self,
        entries: &[&'static Entry],
        cause: Cause,
        done: &mut Retirement,
    ) -> bool {
        entries.iter().for_each(|entry| self.bar_new_leases(entry, cause, done));
        let snapshot = (entries.len() > SHARD_WIDTH).then(|| self.leases.snapshot());
        let mut any_is_leased = false;
        for &entry in entries {
            if snapshot.as_ref().map_or_else(|| self.leases.is_leased(entry), |has| has(entry)) {
                any_is_leased = true;
                self.to_recheck.push(entry);
            } else if self.records.get(entry).is_some() {
                self.remove(entry);
                done.idle += 1;
            }
        }
        any_is_leased
    }

    fn bar_new_leases(&mut self, entry: &Entry, cause: Cause, done: &mut Retirement) {
        let (record, cache) = self.record_and_cache(entry);
        // Also for an entry that the host has released: its leaseholders must hear all the same.
        if cause != Cause::Released && !entry.has(REVOKED | PEER_GONE) {
            done.keys.push(record.key);
            let counts = &mut cache.peer_stats(record.cache_key.exporter, record.kind).counts;
            counts.revocations += u64::from(cause != Cause::Suspended);
        }
        if record.position != Position::Draining {
            entry.clear(LIVE);
            self.take_off_ring(entry, Position::Draining);
            self.remove_from_index(entry);
        }
        match cause {
            Cause::Revoked => entry.set(REVOKED),
            Cause::Suspended => entry.set(SUSPENDED),
            Cause::PeerGone => {
                entry.set(PEER_GONE);
                self.imports.note_dead_exporter(&self.records[entry].import.id);
            }
            Cause::Released => {}
        }
    }

    pub(super) fn remove_from_index(&mut self, entry: &Entry) {
        let (_, cache) = self.record_and_cache(entry);
        cache.live -= 1;
        cache.index.table.remove(entry, cache.live);
    }

    /// Frees an entry that was made not live, and was then seen to have no lease.
    pub(super) fn remove(&mut self, entry: &'static Entry) {
        let Self { records, caches, imports, .. } = self;
        let Record { cache_key, kind, cache_id, bytes, .. } = records[entry];
        let cache = caches.get_mut(&cache_id).expect("a cache outlives its entries");
        let import = imports.of(&records[entry].import);
        records.unlink(
            List::OfPeer,
            &mut cache.peer_stats(cache_key.exporter, kind).entries,
            entry,
        );
        records.unlink(List::OfImport, &mut import.entries, entry);
        cache.regions -= 1;
        cache.bytes -= if import.leave_cache(cache_id) { bytes } else { 0 };
        let Record { import: reference, grant, .. } = records.remove(entry);
        let busy = entry.has(BUSY).then(|| Busy { until: Instant::now(), is_put_off: false });
        let import = match busy {
            Some(_) => Some(reference),
            None => import.release_unless_last(reference),
        };
        if cache.is_finished() {
            remove_and_shrink(caches, &cache_id);
        }
        if let Some(grant) = &grant {
            remove_and_shrink(&mut self.by_grant, &grant.id());
        }
        self.retired.push(Retired { import, grant, device: cache_key.device(), busy });
    }

    /// If an entry that is off the ring has no lease any more, removes it or puts it back.
    pub(super) fn finish_if_idle(&mut self, entry: &'static Entry) {
        let Some(&Record { position, cache_id, keep_idle, .. }) = self.records.get(entry) else {
            return;
        };
        match position {
            Position::Ring(_) => {}
            _ if self.leases.is_leased(entry) => {}
            Position::Draining => self.remove(entry),
            Position::SetAside if !keep_idle => _ = self.try_evict(entry),
            Position::SetAside => {
                self.put_on_ring(entry);
                self.meet_limits(cache_id);
            }
        }
    }

    fn choose(&mut self, choice: &Choice) -> SmallVec<[&'static Entry; 4]> {
        match *choice {
            Choice::Grants(ids) => {
                ids.iter().filter_map(|id| self.by_grant.get(id)).copied().collect()
            }
            Choice::Peer { cache_id, peer } => {
                let loads = self.caches.get_mut(&cache_id).into_iter().flat_map(|c| &mut c.loads);
                loads.for_each(|(key, load)| load.unwanted |= key.exporter == peer);
                self.entries_of(cache_id, Some(peer)).into()
            }
            Choice::Key { cache_id, key } => {
                let Some(cache) = self.caches.get_mut(&cache_id) else { return SmallVec::new() };
                let keys: SmallVec<[_; 4]> = cache.devices.iter().map(|it| key.on(*it)).collect();
                for key in &keys {
                    cache.loads.entry(*key).and_modify(|load| load.unwanted = true);
                }
                let index = &self.caches[&cache_id].index;
                keys.iter().filter_map(|key| self.live_entry(index, key)).collect()
            }
            Choice::Device(device) => {
                let on_device = self.records.iter().filter(|it| it.cache_key.device() == device);
                on_device.map(|record| record.entry).collect()
            }
            Choice::Cache(cache_id) => {
                let Some(cache) = self.caches.get_mut(&cache_id) else { return SmallVec::new() };
                cache.dropped = true;
                if cache.is_finished() {
                    remove_and_shrink(&mut self.caches, &cache_id);
                }
                self.entries_of(cache_id, None).into()
            }
            Choice::Everything => {
                self.closed = true;
                // Last first, so that no record has to move into a gap.
                self.records.iter().rev().map(|record| record.entry).collect()
            }
        }
    }
}

impl<M, G: Granted> Store<M, G> {
    pub fn retire(&self, choice: Choice, cause: Cause, closer: Closer) -> Retirement {
        let mut state = self.state.lock();
        let mut done = Retirement::default();
        let chosen = state.choose(&choice);
        state.retire(&chosen, cause, &mut done);
        // A host that asks for the closes waits for GPU work too. But a reset is found by a `map`.
        let may_drain = !matches!(choice, Choice::Device(_));
        let close_here = |queue: CloseQueue| may_drain || queue.is_plain();
        self.unlock_and_close(state, |queue| closer == Closer::Caller && close_here(queue));
        done
    }

    /// Follows a [`Lease::end`](super::Lease::end) that returned `entry`. By now that may stand for
    /// another key, or be unused.
    pub fn lease_ended(&self, entry: &'static Entry, closer: Closer) {
        // Of several leases that end together, at least the last sees no other.
        fence(Ordering::SeqCst);
        if self.leases.is_leased(entry) {
            return;
        }
        let mut state = self.state.lock();
        // A leaseholder does not wait for a close that a revocation or a death has asked for.
        let is_draining =
            state.records.get(entry).is_some_and(|record| record.position == Position::Draining);
        state.finish_if_idle(entry);
        self.unlock(state, if is_draining { Closer::Background } else { closer });
    }

    /// Finishes those of `entries` whose last lease ended unnoticed.
    pub fn recheck(&self, entries: Vec<&'static Entry>) {
        let mut state = self.state.lock();
        entries.into_iter().for_each(|entry| state.finish_if_idle(entry));
        self.unlock(state, Closer::Background);
    }
}
