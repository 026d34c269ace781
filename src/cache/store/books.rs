//! One cache's entries, totals and statistics.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::entry::{Account, Name};
use super::imports::{ImportId, Pin};
use super::index::Index;
use super::load::Load;
use super::{Counts, Granted, State, Store};
use crate::{Error, KeyId, Kind, Limits, PeerId};

/// With this many ledgers, those of peers that have no entry are folded into the totals.
const MIN_LEDGERS: usize = 512;

/// The part of a cache that is read with no lock.
pub struct Shelf {
    pub(super) index: Index,
    pub id: u64,
    pub limits: Limits,
}

/// The rest of an entry.
pub struct Record<M: 'static, G: Granted> {
    pub name: Name,
    pub key: KeyId,
    pub kind: Kind,
    pub shelf: u64,
    pub import: Pin<M, G>,
    pub bytes: u64,
    pub grant: Option<G>,
    pub place: Place,
    /// Whether it may stay with no lease.
    pub keep_idle: bool,
    /// Passes of idle expiry since it was last used.
    pub idle_passes: u8,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// At this position among those that eviction looks at.
    Ring(usize),
    /// Found leased, and set aside until its last lease ends, so that eviction does not look again.
    Parked,
    /// No longer live; goes when its last lease ends.
    Draining,
}

pub struct Books {
    pub shelf: Arc<Shelf>,
    pub live: HashMap<Name, u32>,
    pub ring: Vec<u32>,
    /// Counts draining entries too.
    pub regions: usize,
    pub bytes: u64,
    /// The entries on each import, so that its bytes count once.
    pub imports: HashMap<ImportId, usize>,
    pub ledgers: HashMap<(PeerId, Kind), Ledger>,
    fold_at: usize,
    pub loads: HashMap<Name, Arc<Load>>,
    /// Why loads in the background failed, until someone asks.
    pub failures: HashMap<Name, Error>,
    pub expiry_is_due: bool,
    /// The cache has been dropped; these books go with its last entry.
    pub dropped: bool,
    /// Where eviction starts to look.
    pub dice: u64,
}

pub struct Ledger {
    /// Outlives the entries that point to it: a ledger is folded only when it has none.
    pub account: Arc<Account>,
    pub entries: HashSet<u32>,
    pub counts: Counts,
}

impl Books {
    pub fn ledger(&mut self, exporter: PeerId, kind: Kind) -> &mut Ledger {
        if self.ledgers.len() >= self.fold_at && !self.ledgers.contains_key(&(exporter, kind)) {
            self.fold();
        }
        self.ledgers.entry((exporter, kind)).or_insert_with(|| Ledger {
            account: Arc::new(Account::new(exporter)),
            entries: HashSet::new(),
            counts: Counts::default(),
        })
    }

    fn fold(&mut self) {
        let unused = self.ledgers.extract_if(|_, ledger| ledger.entries.is_empty());
        let unused: Vec<_> = unused.collect();
        self.fold_at = MIN_LEDGERS.max(2 * self.ledgers.len() + 2 * Kind::ALL.len());
        for ((_, kind), Ledger { account, counts: old, .. }) in unused {
            self.ledger(PeerId::NONE, kind).counts +=
                Counts { hits: old.hits + account.hits(), ..old };
        }
    }

    pub fn is_over_limit(&self) -> bool {
        self.regions > self.shelf.limits.max_regions || self.bytes > self.shelf.limits.max_bytes
    }
}

impl<M, G: Granted> State<M, G> {
    /// The record of an entry that is in use, and its cache's books.
    pub(super) fn open_books(&mut self, number: u32) -> Option<(&mut Record<M, G>, &mut Books)> {
        let record = self.entries[number as usize].1.as_mut()?;
        let books = self.books.get_mut(&record.shelf)?;
        Some((record, books))
    }
}

impl<M, G: Granted> Store<M, G> {
    /// `id` is never used twice.
    pub fn add_shelf(&self, id: u64, limits: Limits) -> Arc<Shelf> {
        let shelf = Arc::new(Shelf { index: Index::new(), id, limits });
        let books = Books {
            shelf: shelf.clone(),
            live: HashMap::new(),
            ring: Vec::new(),
            regions: 0,
            bytes: 0,
            imports: HashMap::new(),
            ledgers: HashMap::new(),
            fold_at: MIN_LEDGERS,
            loads: HashMap::new(),
            failures: HashMap::new(),
            expiry_is_due: false,
            dropped: false,
            dice: id,
        };
        self.state.lock().books.insert(id, books);
        shelf
    }

    /// The statistics of one cache or of all, or only those of one exporter.
    pub fn counts(&self, shelf: Option<u64>, only: Option<PeerId>) -> Vec<(PeerId, Kind, Counts)> {
        let state = self.state.lock();
        let is_leased = self.lanes.snapshot();
        let books =
            state.books.values().filter(|books| shelf.is_none_or(|id| id == books.shelf.id));
        let ledgers = books.flat_map(|books| &books.ledgers);
        let counts = |(&(exporter, kind), ledger): (&(PeerId, Kind), &Ledger)| {
            let mut counts = ledger.counts;
            counts.hits += ledger.account.hits();
            let (mut mapped, mut leased) = (HashSet::new(), HashSet::new());
            for (entry, record) in ledger.entries.iter().map(|n| &state.entries[*n as usize]) {
                let Some(Record { import, bytes, .. }) = record else { continue };
                counts.regions += 1;
                counts.bytes += if mapped.insert(import.id) { *bytes } else { 0 };
                if is_leased(entry) {
                    counts.leased_regions += 1;
                    counts.leased_bytes += if leased.insert(import.id) { *bytes } else { 0 };
                }
            }
            (exporter, kind, counts)
        };
        ledgers.filter(|((id, _), _)| only.is_none_or(|only| only == *id)).map(counts).collect()
    }

    /// The registration behind an entry that the caller has leased.
    pub fn key_of(&self, lease: &super::Lease) -> Option<KeyId> {
        let state = self.state.lock();
        state.entries[lease.entry.number() as usize].1.as_ref().map(|record| record.key)
    }
}
