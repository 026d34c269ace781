//! A miss. One thread loads each entry; the others wait for it, and share its error.

use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hashbrown::hash_map;

use super::cache::CacheIndex;
use super::entry::{CacheKey, Entry, INCOMPLETE, KEY_FLAGS_SHIFT, View};
use super::imports::ImportRef;
use super::records::{List, Position, Record};
use super::{Cause, Closer, Granted, Lease, Retired, Retirement, State, Store, remove_and_shrink};
use crate::sync::{Condvar, Deadline, Wait};
use crate::{Error, KeyId, Kind, PeerId, Result};

/// The most errors of background loads that are kept until someone asks.
const MAX_FAILURES: usize = 1 << 16;

/// A load in progress.
#[derive(Default)]
pub struct Loading {
    /// Made when a second thread finds the load.
    shared: Option<Arc<Load>>,
    /// Someone polls for the outcome, and does not wait.
    polled: bool,
    /// It has been released since it was last asked for, so the entry must not stay idle.
    pub unwanted: bool,
}

/// What the threads that wait for one load share.
#[derive(Default)]
pub struct Load {
    outcome: OnceLock<Result<()>>,
    ended: Condvar,
}

pub enum Found<M: 'static, G: Granted> {
    Live(Lease),
    /// The caller is the one to load it.
    Mine(Loader<M, G>),
    Loading(Arc<Load>),
}

/// Held by the one thread that loads an entry. If it is dropped unfinished, a waiter takes over.
pub struct Loader<M: 'static, G: Granted> {
    store: &'static Store<M, G>,
    cache_id: u64,
    key: CacheKey,
    kind: Kind,
}

/// What a load has made.
pub struct Loaded<M: 'static, G: Granted> {
    pub key: KeyId,
    pub view: View,
    pub key_flags: u8,
    /// The length of the whole import.
    pub bytes: u64,
    pub keep_idle: bool,
    /// How long the driver took, if this load opened the import.
    pub open_time: Option<Duration>,
    // In this order, so that a refused entry's exporter hears only after the close.
    pub import: ImportRef<M, G>,
    pub grant: Option<G>,
}

impl<M, G: Granted> Store<M, G> {
    /// Looks under the lock. With `polling`, an earlier load's error is returned, once, and a load
    /// that is found or begun keeps its error for the next such call.
    pub fn find(
        &'static self,
        shard: usize,
        index: &CacheIndex,
        (key, kind): (&CacheKey, Kind),
        polling: bool,
    ) -> Result<Found<M, G>> {
        let state = &mut *self.state.lock();
        if let Some(entry) = state.live_entry(index, key) {
            let lease = self.leases.lease(shard, entry);
            // SAFETY: the lease has just been taken.
            let is_hit = unsafe { entry.confirm(key, shard) };
            debug_assert!(is_hit, "under the lock, an entry in the index is live");
            return Ok(Found::Live(lease));
        }
        let cache = state.caches.get_mut(&index.id).filter(|cache| !state.closed && !cache.dropped);
        let cache = cache.ok_or(Error::ShutDown)?;
        if !cache.failures.is_empty()
            && let Some(error) = remove_and_shrink(&mut cache.failures, key).filter(|_| polling)
        {
            return Err(error);
        }
        match cache.loads.entry(*key) {
            hash_map::Entry::Occupied(load) => {
                let load = load.into_mut();
                load.polled |= polling;
                load.unwanted = false;
                Ok(Found::Loading(load.shared.get_or_insert_default().clone()))
            }
            hash_map::Entry::Vacant(load) => {
                load.insert(Loading { polled: polling, ..Loading::default() });
                cache.devices.insert(key.device());
                cache.peer_stats(key.exporter, kind).counts.misses += 1;
                Ok(Found::Mine(Loader { store: self, cache_id: index.id, key: *key, kind }))
            }
        }
    }

    /// Waits for another thread's load. That thread's waits have deadlines, and its driver calls
    /// are watched.
    pub fn await_load(&self, exporter: PeerId, load: &Load, deadline: Deadline) -> Result<()> {
        let wait = Wait::new(&"waiting for another thread's map", exporter, deadline);
        let mut state = self.state.lock();
        loop {
            match load.outcome.get() {
                Some(outcome) => return outcome.clone(),
                None => wait.on(&load.ended, &mut state)?,
            }
        }
    }
}

impl Loading {
    /// Whether it is unwanted, and nobody waits or polls to pick the entry up.
    fn is_abandoned(&self) -> bool {
        self.unwanted
            && !self.polled
            && self.shared.as_ref().is_none_or(|shared| Arc::strong_count(shared) == 1)
    }

    /// Wakes the waiters, under the store's lock. With no error they look for the entry again.
    fn end(&self, error: Option<&Error>) {
        if let Some(shared) = &self.shared {
            let _ = shared.outcome.set(error.cloned().map_or(Ok(()), Err));
            shared.ended.notify_all();
        }
    }
}

impl Load {
    /// `None` until it has ended.
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }
}

impl<M, G: Granted> Loader<M, G> {
    /// What other threads wait on.
    pub fn load(&self) -> Arc<Load> {
        let mut state = self.store.state.lock();
        let cache = state.caches.get_mut(&self.cache_id).expect("a cache outlives its loads");
        cache.loads.entry(self.key).or_default().shared.get_or_insert_default().clone()
    }

    /// Adds the entry and leases it, or passes the error on to the waiters. Also says whether
    /// anyone is polling for the outcome.
    pub fn finish(self, shard: usize, loaded: Result<Loaded<M, G>>) -> (Result<Lease>, bool) {
        self.finish_with(shard, loaded, |lease| lease)
    }

    /// Like [`Loader::finish`], for a load in the background: waiters find the entry idle. One that
    /// the limits would close at once is left for them to pick up, and is returned for a later
    /// [`Store::lease_ended`].
    pub fn finish_idle(
        self,
        shard: usize,
        loaded: Result<Loaded<M, G>>,
    ) -> (Option<&'static Entry>, bool) {
        let (entry, polled) = self.finish_with(shard, loaded, |lease| lease.end());
        (entry.ok().flatten(), polled)
    }

    fn finish_with<T>(
        self,
        shard: usize,
        loaded: Result<Loaded<M, G>>,
        take: impl FnOnce(Lease) -> T,
    ) -> (Result<T>, bool) {
        let this = ManuallyDrop::new(self);
        let mut state = this.store.state.lock();
        let loaded = loaded.and_then(|loaded| this.admit(&mut state, loaded));
        let load = this.remove_load(&mut state, loaded.as_ref().err());
        let taken = loaded.map(|loaded| {
            let lease = this.add(&mut state, shard, loaded, load.unwanted);
            let (entry, taken) = (lease.entry, take(lease));
            if load.is_abandoned() {
                state.retire(&[entry], Cause::Released, &mut Retirement::default());
            }
            taken
        });
        load.end(taken.as_ref().err());
        this.store.unlock(state, Closer::Caller);
        (taken, load.polled)
    }

    /// Retires what has been loaded if it has ceased to be valid meanwhile.
    fn admit(&self, state: &mut State<M, G>, loaded: Loaded<M, G>) -> Result<Loaded<M, G>> {
        let error = match loaded.grant.as_ref().and_then(G::ended) {
            _ if state.closed || state.caches[&self.cache_id].dropped => Error::ShutDown,
            Some(Cause::PeerGone) => Error::PeerGone { peer: self.key.exporter },
            Some(Cause::Suspended) => Error::Suspended,
            None if !state.imports.of(&loaded.import).stale => return Ok(loaded),
            _ => Error::Revoked,
        };
        let (import, grant, device) = (Some(loaded.import), loaded.grant, self.key.device());
        state.retired.push(Retired { import, grant, device, busy: None });
        Err(error)
    }

    fn remove_load(&self, state: &mut State<M, G>, error: Option<&Error>) -> Loading {
        let cache = state.caches.get_mut(&self.cache_id).expect("a cache outlives its loads");
        let load = remove_and_shrink(&mut cache.loads, &self.key).unwrap_or_default();
        if let Some(error) = error.filter(|_| load.polled) {
            if cache.failures.len() >= MAX_FAILURES {
                // Those who still care start their loads again, and meet the errors anew.
                cache.failures = Default::default();
            }
            cache.failures.insert(self.key, error.clone());
        }
        if cache.is_finished() {
            remove_and_shrink(&mut state.caches, &self.cache_id);
        }
        load
    }

    fn add(
        &self,
        state: &mut State<M, G>,
        shard: usize,
        loaded: Loaded<M, G>,
        unwanted: bool,
    ) -> Lease {
        let Loaded { key, view, key_flags, bytes, keep_idle, open_time, import: reference, grant } =
            loaded;
        let Self { key: cache_key, kind, cache_id, .. } = *self;
        let State { records, caches, imports, by_grant, leases, .. } = state;
        let cache = caches.get_mut(&cache_id).expect("`admit` has found it");
        let (entry, import) = (records.take_unused(), imports.of(&reference));
        let (lease, keep_idle) = (leases.lease(shard, entry), keep_idle && !unwanted);

        let stats = cache.peer_stats(cache_key.exporter, kind);
        stats.counts.opens += u64::from(open_time.is_some());
        stats.counts.open_time += open_time.unwrap_or_default();
        if let Some(grant) = &grant {
            by_grant.insert(grant.id(), entry);
            stats.hit_counter.liveness.get_or_init(|| grant.liveness());
        }
        records.add(Record {
            entry,
            cache_key,
            key,
            kind,
            cache_id,
            import: reference,
            bytes,
            grant,
            position: Position::SetAside,
            keep_idle,
            idle_passes: 0,
            links: Default::default(),
        });
        records.link(List::OfPeer, &mut stats.entries, entry);
        records.link(List::OfImport, &mut import.entries, entry);
        import.wake_waiters();
        let flags = u32::from(key_flags) << KEY_FLAGS_SHIFT
            | if import.incomplete { INCOMPLETE } else { 0 };
        entry.publish(&cache_key, (view, flags), &stats.hit_counter);

        cache.live += 1;
        cache.index.table.insert(entry, cache.live);
        cache.regions += 1;
        cache.bytes += if import.join_cache(cache_id) { bytes } else { 0 };
        let mut fits = !cache.is_over_limit();
        if !fits {
            state.meet_limits(cache_id);
            fits = !state.caches[&cache_id].is_over_limit();
        }
        if keep_idle && fits {
            state.put_on_ring(entry);
        }
        lease
    }
}

impl<M, G: Granted> Drop for Loader<M, G> {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        self.remove_load(&mut state, None).end(None);
    }
}
