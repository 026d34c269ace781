//! Keys that are mapped ahead of use, and released when nobody has them any more.

use std::sync::LazyLock;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;

use super::RegionCache;
use super::hit::cache_key;
use super::store::{CacheKey, Cause, Choice, Closer};
use super::upkeep::STORE;
use crate::ctx::Context;
use crate::{RemoteKey, Result, runtime};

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
pub struct WorkingSet {
    cache: RegionCache,
    /// Loads begin under this lock, so that a removal finds each load or entry of its key.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each key, and how often it has been added.
    keys: HashMap<CacheKey, (RemoteKey, usize)>,
    devices: Vec<usize>,
}

impl WorkingSet {
    /// A set with no keys and no devices.
    pub fn new(cache: &RegionCache) -> Self {
        Self { cache: cache.clone(), state: Mutex::default() }
    }

    /// Starts to map every key for `device`, now and as keys are added. No other GPU is touched.
    pub fn add_device(&self, device: usize) -> Result<()> {
        runtime::check()?;
        Context::check_ordinal(device)?;
        let State { keys, devices } = &mut *self.state.lock();
        if !devices.contains(&device) {
            devices.push(device);
            drop(self.cache.start_prefetch(keys.values().map(|(key, _)| key), device));
        }
        Ok(())
    }

    /// Starts to map `key`. It stays until it has been removed as often as it was added.
    pub fn add(&self, key: &RemoteKey) -> Result<()> {
        runtime::check()?;
        let State { keys, devices } = &mut *self.state.lock();
        let identity = self.identity(key);
        let (_, times) = keys.entry(identity).or_insert_with(|| {
            *SETS_WITH.lock().entry(identity).or_default() += 1;
            devices.iter().for_each(|&device| drop(self.cache.start_prefetch([key], device)));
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
        if let Entry::Occupied(mut entry) = self.state.lock().keys.entry(self.identity(key)) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                self.release(entry.remove_entry().0);
            }
        }
    }

    /// The same for every slice of a key, and for no other cache.
    fn identity(&self, key: &RemoteKey) -> CacheKey {
        cache_key(&self.cache.index, key, 0)
    }

    /// Counts one set fewer with the key, and retires its entries if that leaves none.
    fn release(&self, key: CacheKey) {
        let cache_id = self.cache.index.id;
        // Held throughout, so that a set that adds the key meanwhile keeps what it maps.
        let mut sets_with = SETS_WITH.lock();
        match sets_with.get_mut(&key) {
            Some(sets) if *sets > 1 => *sets -= 1,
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
            self.state.lock().keys.drain().for_each(|(key, _)| self.release(key));
        }
    }
}

impl std::fmt::Debug for WorkingSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WorkingSet").finish_non_exhaustive()
    }
}
