//! One cache's entries, totals and statistics.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::entry::PEER_GONE;
use super::entry::{CacheKey, Entry, HitCounter};
use super::index::Index;
use super::load::Loading;
use super::records::{Link, List, Record};
use super::{Counts, Granted, Lease, State, Store};
use crate::{Error, KeyId, Kind, Limits, PeerId};

/// Past this many rows of statistics, those that have no entry are merged into one.
const MIN_PEER_ROWS: usize = 512;

/// The part of a cache that is read with no lock.
pub struct CacheIndex {
    pub(super) table: Index,
    pub id: u64,
    pub limits: Limits,
}

pub struct CacheState {
    pub index: Arc<CacheIndex>,
    /// The number of entries in the index.
    pub live: usize,
    /// The entries that eviction may choose.
    pub ring: Vec<&'static Entry>,
    /// Counts draining entries too.
    pub regions: usize,
    pub bytes: u64,
    pub peers: HashMap<(PeerId, Kind), PeerStats>,
    merge_peers_at: usize,
    pub loads: HashMap<CacheKey, Loading>,
    /// The devices for which a load has ever begun.
    pub devices: HashSet<usize>,
    /// Why loads in the background failed, until someone asks.
    pub failures: HashMap<CacheKey, Error>,
    pub expiry_is_scheduled: bool,
    /// The host has dropped the cache. This state goes with its last entry or load.
    pub dropped: bool,
    /// Picks where eviction starts to look.
    pub rng: u64,
}

pub struct PeerStats {
    /// Outlives the entries that point to it: a row is merged away only when it has none.
    pub hit_counter: Arc<HitCounter>,
    pub entries: Link,
    pub counts: Counts,
}

impl CacheState {
    pub fn peer_stats(&mut self, exporter: PeerId, kind: Kind) -> &mut PeerStats {
        if self.peers.len() >= self.merge_peers_at && !self.peers.contains_key(&(exporter, kind)) {
            self.merge_unused_peers();
        }
        self.peers.entry((exporter, kind)).or_insert_with(|| PeerStats {
            hit_counter: Arc::new(HitCounter::new(exporter)),
            entries: None,
            counts: Counts::default(),
        })
    }

    #[cold]
    fn merge_unused_peers(&mut self) {
        let unused = Vec::from_iter(self.peers.extract_if(|_, stats| stats.entries.is_none()));
        self.merge_peers_at = MIN_PEER_ROWS.max(2 * self.peers.len() + 2 * Kind::ALL.len());
        for ((_, kind), PeerStats { hit_counter, counts: old, .. }) in unused {
            self.peer_stats(PeerId::NONE, kind).counts +=
                Counts { hits: old.hits + hit_counter.hits(), ..old };
        }
    }

    pub fn is_over_limit(&self) -> bool {
        self.regions > self.index.limits.max_regions || self.bytes > self.index.limits.max_bytes
    }

    pub fn is_finished(&self) -> bool {
        self.dropped && self.regions == 0 && self.loads.is_empty()
    }
}

impl<M, G: Granted> State<M, G> {
    /// For an entry that is in use.
    pub(super) fn record_and_cache(
        &mut self,
        entry: &Entry,
    ) -> (&mut Record<M, G>, &mut CacheState) {
        let record = &mut self.records[entry];
        let cache = self.caches.get_mut(&record.cache_id).expect("a cache outlives its entries");
        (record, cache)
    }

    pub(super) fn live_entry(&self, index: &CacheIndex, key: &CacheKey) -> Link {
        index.table.find(key, |entry, key| self.records[entry].cache_key == *key)
    }

    /// The entries of one cache, or of its one exporter.
    pub(super) fn entries_of(&self, cache_id: u64, only: Option<PeerId>) -> Vec<&'static Entry> {
        let Some(CacheState { peers, .. }) = self.caches.get(&cache_id) else { return Vec::new() };
        let rows: Vec<_> = match only {
            Some(peer) => Kind::ALL.iter().filter_map(|kind| peers.get(&(peer, *kind))).collect(),
            None => peers.values().collect(),
        };
        rows.into_iter().flat_map(|row| self.records.list(List::OfPeer, row.entries)).collect()
    }
}

impl<M, G: Granted> Store<M, G> {
    /// `id` is never used twice.
    pub fn add_cache(&self, id: u64, limits: Limits) -> Arc<CacheIndex> {
        let index = Arc::new(CacheIndex { table: Index::new(), id, limits });
        let cache = CacheState {
            index: index.clone(),
            live: 0,
            ring: Vec::new(),
            regions: 0,
            bytes: 0,
            peers: HashMap::new(),
            merge_peers_at: MIN_PEER_ROWS,
            loads: HashMap::new(),
            devices: HashSet::new(),
            failures: HashMap::new(),
            expiry_is_scheduled: false,
            dropped: false,
            rng: id,
        };
        self.state.lock().caches.insert(id, cache);
        index
    }

    /// The statistics of one cache or of all, or only those of one exporter.
    pub fn counts(
        &self,
        cache_id: Option<u64>,
        only: Option<PeerId>,
    ) -> Vec<(PeerId, Kind, Counts)> {
        let state = self.state.lock();
        let is_leased = self.leases.snapshot();
        let caches =
            state.caches.values().filter(|cache| cache_id.is_none_or(|id| id == cache.index.id));
        let peers = caches.flat_map(|cache| &cache.peers);
        let counts = |(&(exporter, kind), stats): (&(PeerId, Kind), &PeerStats)| {
            let mut counts = stats.counts;
            counts.hits += stats.hit_counter.hits();
            let (mut mapped, mut leased) = (HashSet::new(), HashSet::new());
            for entry in state.records.list(List::OfPeer, stats.entries) {
                let Record { import, bytes, .. } = &state.records[entry];
                counts.regions += 1;
                counts.bytes += if mapped.insert(import.id) { *bytes } else { 0 };
                if is_leased(entry) {
                    counts.leased_regions += 1;
                    counts.leased_bytes += if leased.insert(import.id) { *bytes } else { 0 };
                }
            }
            (exporter, kind, counts)
        };
        peers.filter(|((id, _), _)| only.is_none_or(|only| only == *id)).map(counts).collect()
    }

    /// The cache, kind and device of the entry that has this grant.
    pub fn entry_of_grant(&self, id: u64) -> Option<(Arc<CacheIndex>, Kind, usize)> {
        let mut state = self.state.lock();
        let entry = *state.by_grant.get(&id)?;
        let (record, cache) = state.record_and_cache(entry);
        Some((cache.index.clone(), record.kind, record.cache_key.device()))
    }

    /// Describes each entry that has a lease, a grant and a living exporter.
    pub fn leased<T>(&self, describe: impl Fn(&Entry, Kind, &G) -> T) -> Vec<T> {
        let state = self.state.lock();
        let is_leased = self.leases.snapshot();
        let leased = state.records.iter().filter(|it| {
            is_leased(it.entry)
                && !it.entry.has(PEER_GONE)
                && it.grant.as_ref().is_some_and(|grant| !grant.liveness()())
        });
        let each = |it: &Record<M, G>| Some(describe(it.entry, it.kind, it.grant.as_ref()?));
        leased.filter_map(each).collect()
    }

    /// The registration behind an entry that the caller has leased.
    pub fn key_of(&self, lease: &Lease) -> Option<KeyId> {
        self.state.lock().records.get(lease.entry).map(|record| record.key)
    }

    /// Notes the context that a miss has found on `device`. Returns true if it had another before,
    /// which means that the host has reset the device.
    pub fn context_changed(&self, device: usize, id: u64) -> bool {
        self.state.lock().contexts.insert(device, id).is_some_and(|old| old != id)
    }
}
