//! The importer's side: caches of mappings, and leases on them.

mod addresses;
mod closing;
mod current;
mod hit;
mod load;
mod mapping;
mod miss;
mod open;
mod origin;
mod other_copies;
mod own_range;
mod peer_range;
mod polled;
mod prefetch;
mod reach;
mod stats;
mod store;
mod upkeep;
mod working_set;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

pub(crate) use current::{MappedRange, join_touched, make_current};
pub use mapping::Mapping;
use miss::Started;
pub(crate) use origin::{import_at, leased_keys};
pub use prefetch::Prefetch;
pub use stats::{PeerCounts, Released, Stats};
pub(crate) use store::Closer;
pub use store::Counts;
use store::{CacheIndex, Cause, Choice};
use upkeep::STORE;
pub use working_set::WorkingSet;

use crate::{Limits, PeerId, RemoteKey, Result, cleanup, peer, runtime};

/// Maps peers' memory, and keeps the mappings for the next use.
///
/// A hit makes no driver call, system call or allocation, takes no lock, and never waits for a miss.
/// Idle mappings close by themselves when their exporter revokes them or dies. Past the [`Limits`],
/// those not used lately are evicted. An entry takes up to about 2 KiB of host memory, of which 64 bytes
/// stay for the next one.
///
/// Clones are the same cache. Separate caches have their own limits and statistics, but an
/// allocation is opened only once in a process. Dropping the last clone closes the idle mappings.
#[derive(Clone)]
pub struct RegionCache {
    index: Arc<CacheIndex>,
    _open: Arc<Open>,
}

static GLOBAL: OnceLock<RegionCache> = OnceLock::new();

/// Shared by the clones of a cache, but not by the work that it has started.
struct Open(u64);

impl Drop for Open {
    fn drop(&mut self) {
        if !runtime::is_forked_child() {
            STORE.retire(Choice::Cache(self.0), Cause::Released, Closer::Caller);
        }
    }
}

impl RegionCache {
    /// The process's own cache, with the limits of its [`Config`](crate::Config).
    #[inline]
    pub fn global() -> Result<&'static Self> {
        cleanup::enter()?;
        Ok(GLOBAL.get_or_init(|| Self::new(runtime::config().limits)))
    }

    /// A new, empty cache.
    pub fn with_limits(limits: Limits) -> Result<Self> {
        cleanup::enter().map(|()| Self::new(limits))
    }

    /// A clone that costs nothing for the global cache, whose counts all threads would contend for.
    #[inline]
    pub(crate) fn retain(&self) -> Cow<'static, Self> {
        let global = GLOBAL.get().filter(|global| Arc::ptr_eq(&global.index, &self.index));
        global.map_or_else(|| Cow::Owned(self.clone()), Cow::Borrowed)
    }

    fn new(limits: Limits) -> Self {
        let id = peer::new_serial();
        Self { index: STORE.add_cache(id, limits), _open: Arc::new(Open(id)) }
    }

    /// Leases the key's range, mapped for the GPU that this process knows as `device`.
    ///
    /// A key to an allocation that is open already costs no round trip. Otherwise a miss asks the
    /// exporter and opens the allocation, once however many threads miss. It fails if the exporter
    /// stays silent for [`Config::peer_timeout`](crate::Config::peer_timeout).
    #[inline(always)]
    pub fn map(&self, key: &RemoteKey, device: usize) -> Result<Mapping> {
        Mapping::new_checked(self.find_or_load(key, device)?, key, std::time::Duration::MAX)
    }

    /// A map whose caller checks the pages that it touches.
    #[inline(always)]
    pub(crate) fn lease(&self, key: &RemoteKey, device: usize) -> Result<Mapping> {
        Mapping::new(self.find_or_load(key, device)?, key)
    }

    #[inline(always)]
    fn find_or_load(&self, key: &RemoteKey, device: usize) -> Result<store::Lease> {
        match self.hit(key, device) {
            Some(lease) => Ok(lease),
            None => miss::wait_for(&self.index, key, device),
        }
    }

    /// Like [`RegionCache::map`], but never blocks. On a miss it starts the work in the background
    /// and returns `None`; after [`Event::MapDone`](crate::Event::MapDone), the same call gives the
    /// mapping or the error.
    #[inline]
    pub fn try_map(&self, key: &RemoteKey, device: usize) -> Result<Option<Mapping>> {
        match self.try_lease(key, device)? {
            Some(mapping) if mapping.needs_check() => polled::check(mapping, key.id()),
            other => Ok(other),
        }
    }

    #[inline]
    pub(crate) fn try_lease(&self, key: &RemoteKey, device: usize) -> Result<Option<Mapping>> {
        let lease = match self.hit(key, device) {
            Some(lease) => Some(lease),
            None => match miss::start(&self.index, key, device, true)? {
                Started::Mapped(lease) => Some(lease),
                Started::Loading(_) => None,
            },
        };
        lease.map(|lease| Mapping::new(lease, key)).transpose()
    }

    /// Like [`RegionCache::try_map`], but starts nothing: `None` unless this is a hit whose pages need no
    /// check.
    #[inline]
    pub fn map_if_ready(&self, key: &RemoteKey, device: usize) -> Result<Option<Mapping>> {
        let cached = if key.is_checked() { None } else { self.map_if_cached(key, device) };
        match cached.transpose()? {
            Some(mapping) if mapping.needs_check() => {
                mapping.release_in_background();
                Ok(None)
            }
            ready => Ok(ready),
        }
    }

    /// A hit, or `None` with nothing started. Its pages are not checked.
    #[inline(always)]
    pub(crate) fn map_if_cached(&self, key: &RemoteKey, device: usize) -> Option<Result<Mapping>> {
        self.hit(key, device).map(|lease| Mapping::new(lease, key))
    }

    /// Whether a [`map`](RegionCache::map) is likely to be a hit. Takes no lease, and counts nothing.
    #[inline]
    pub fn contains(&self, key: &RemoteKey, device: usize) -> bool {
        hit::is_likely(&self.index, key, device)
    }

    /// See [`hit::last_address`].
    #[inline(always)]
    pub(crate) fn last_address(&self, key: &RemoteKey, device: usize) -> Option<u64> {
        hit::last_address(&self.index, key, device)
    }

    #[inline(always)]
    fn hit(&self, key: &RemoteKey, device: usize) -> Option<store::Lease> {
        hit::lease(&self.index, key, device)
    }

    /// Closes one exporter's idle mappings now, and its leased ones with their last lease. Its keys
    /// stay good.
    pub fn release_peer(&self, peer: PeerId) -> Result<Released> {
        runtime::check_not_forked()?;
        let choice = Choice::Peer { cache_id: self.index.id, peer };
        let closed = STORE.retire(choice, Cause::Released, Closer::Caller).idle;
        Ok(Released::new(closed, &Stats::of(Some(self.index.id), Some(peer))))
    }

    /// Closes every idle mapping.
    pub fn trim(&self) -> Result<Released> {
        runtime::check_not_forked()?;
        let closed = STORE.trim(self.index.id);
        Ok(Released::new(closed, &self.stats()?))
    }

    /// What the cache holds now, and what it has done. Takes time in proportion to its entries, and
    /// holds up no hit.
    pub fn stats(&self) -> Result<Stats> {
        runtime::check_not_forked().map(|()| Stats::of(Some(self.index.id), None))
    }
}

impl std::fmt::Debug for RegionCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RegionCache").field("limits", &self.index.limits).finish_non_exhaustive()
    }
}
