//! Keys that are mapped ahead of use, and released when nobody has them any more.

use std::sync::{Arc, LazyLock};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;

use super::RegionCache;
use super::hit::cache_key;
use super::store::{CacheKey, Cause, Choice, Closer};
use super::upkeep::STORE;
use crate::ctx::Context;
use crate::scheduler::Queue;
use crate::{PeerId, RemoteKey, Result, runtime};

/// How many working sets have each key.
static SETS_WITH: LazyLock<Mutex<HashMap<CacheKey, usize>>> = LazyLock::new(Mutex::default);

/// The keys that one user of a cache expects to need, such as an agent of a data mover.
///
/// Each key is mapped in the background for each device, so no call waits for a peer. A key that
/// cannot be mapped is left for its first use to report. The set holds no lease: eviction,
/// revocation and an exporter's death close its mappings as usual.
///
/// A key's mappings close once no set of that cache has it, the leased ones with their last lease.
/// Unlike [`RegionCache::release_peer`], that leaves alone what other users have of the same peer.
pub struct WorkingSet(Arc<Shared>);

struct Shared {
    cache: RegionCache,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each key, and how often it has been added.
    keys: HashMap<CacheKey, (RemoteKey, usize)>,
    devices: Vec<usize>,
    /// Keys to map, with their device. An exporter is listed for as long as it has a job.
    queues: HashMap<PeerId, Vec<(RemoteKey, usize)>>,
}

impl WorkingSet {
    /// A set with no keys and no devices.
    pub fn new(cache: &RegionCache) -> Self {
        Self(Arc::new(Shared { cache: cache.clone(), state: Mutex::default() }))
    }

    /// Starts to map every key for `device`, now and as keys are added. No other GPU is touched.
    pub fn add_device(&self, device: usize) -> Result<()> {
        runtime::check()?;
        Context::check_ordinal(device)?;
        let State { keys, devices, queues } = &mut *self.0.state.lock();
        if !devices.contains(&device) {
            devices.push(device);
            keys.values().for_each(|(key, _)| self.queue(queues, key, device));
        }
        Ok(())
    }

    /// Starts to map `key`. It stays until it has been removed as often as it was added.
    pub fn add(&self, key: &RemoteKey) -> Result<()> {
        runtime::check()?;
        let State { keys, devices, queues } = &mut *self.0.state.lock();
        let identity = self.0.identity(key);
        let (_, times) = keys.entry(identity).or_insert_with(|| {
            *SETS_WITH.lock().entry(identity).or_default() += 1;
            devices.iter().for_each(|&device| self.queue(queues, key, device));
            (key.clone(), 0)
        });
        *times += 1;
        Ok(())
    }

    /// Undoes one [`add`](Self::add), if there was one. The closing is done in the background.
    pub fn remove(&self, key: &RemoteKey) {
        if runtime::is_forked_child() {
            return;
        }
        if let Entry::Occupied(mut entry) = self.0.state.lock().keys.entry(self.0.identity(key)) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                self.0.release(entry.remove_entry().0, 1);
            }
        }
    }

    fn queue(
        &self,
        queues: &mut HashMap<PeerId, Vec<(RemoteKey, usize)>>,
        key: &RemoteKey,
        device: usize,
    ) {
        let exporter = key.exporter();
        let queue = queues.entry(exporter).or_insert_with(|| {
            let shared = self.0.clone();
            Queue::Prefetch(exporter).run(move || shared.fetch(exporter));
            Vec::new()
        });
        queue.push((key.clone(), device));
    }
}

impl Shared {
    /// The same for every slice of a key, and for no other cache.
    fn identity(&self, key: &RemoteKey) -> CacheKey {
        cache_key(&self.cache.index, key, 0)
    }

    fn fetch(&self, exporter: PeerId) {
        let has = |key: &RemoteKey| self.state.lock().keys.contains_key(&self.identity(key));
        while let Some(mut batch) = self.next_batch(exporter) {
            batch.sort_by_key(|(_, device)| *device);
            for same_device in batch.chunk_by(|a, b| a.1 == b.1) {
                let mut begun = Vec::new();
                let keys = same_device.iter().map(|(key, _)| key).filter(|key| has(key));
                let keys = keys.inspect(|key| begun.push(*key));
                if let Err(error) = self.cache.prefetch(keys, same_device[0].1) {
                    log::debug!("a key was not mapped ahead of its use: {error}");
                }
                // A key that was removed during its load had no entry to close then.
                begun
                    .iter()
                    .filter(|key| !has(key))
                    .for_each(|key| self.release(self.identity(key), 0));
            }
        }
    }

    fn next_batch(&self, exporter: PeerId) -> Option<Vec<(RemoteKey, usize)>> {
        let queues = &mut self.state.lock().queues;
        let batch = queues.remove(&exporter).filter(|batch| !batch.is_empty())?;
        queues.insert(exporter, Vec::new());
        Some(batch)
    }

    /// Counts `leaving` fewer sets with the key, and retires its entries if that leaves none.
    fn release(&self, key: CacheKey, leaving: usize) {
        let cache_id = self.cache.index.id;
        // Held throughout, so that a set that adds the key meanwhile keeps what it maps.
        let mut sets_with = SETS_WITH.lock();
        match sets_with.get_mut(&key) {
            Some(sets) if *sets > leaving => *sets -= leaving,
            _ => {
                sets_with.remove(&key);
                STORE.retire(Choice::Key { cache_id, key }, Cause::Released, Closer::Background);
            }
        }
    }
}

impl Drop for WorkingSet {
    fn drop(&mut self) {
        if !runtime::is_forked_child() {
            self.0.state.lock().keys.drain().for_each(|(key, _)| self.0.release(key, 1));
        }
    }
}

impl std::fmt::Debug for WorkingSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WorkingSet").finish_non_exhaustive()
    }
}
