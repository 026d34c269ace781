//! One process's slot in the machine: the records and storage that it makes, holds and reclaims.
//!
//! Only a record's own slot reclaims it. A new process inherits what the last one in its slot left
//! behind, and reclaims that as the importers let go.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::layout::{
    Description, GROUP_RECORDS, PAGE, Record, Reference, SEGMENT_PAGES, SEGMENTS, SLOTS, kind,
};
use super::shared::{ALIVE_BYTES, CLAIM_BYTES, KnownLiveness, Shared};
use crate::abi::{OUT_OF_MEMORY, Outcome, require};
use crate::extents::Extents;
use crate::sys::{self, Map, locked};

pub struct Store {
    pub shared: Arc<Shared>,
    pub process: u64,
    slot: usize,
    storage: Map,
    /// How many segments `storage` covers.
    segments: usize,
    locks: File,
    inventory: Mutex<Inventory>,
}

#[derive(Default)]
struct Inventory {
    /// The number of [`Hold`]s on each record.
    holds: HashMap<Reference, usize>,
    free_records: Vec<usize>,
    free_pages: Extents,
    /// Records of this slot that only others still hold.
    retired: VecDeque<Reference>,
}

/// Keeps a record, and a block's memory, from being reclaimed while this process lives.
pub struct Hold {
    pub(super) store: &'static Store,
    pub reference: Reference,
}

impl Store {
    pub fn join(shared: Arc<Shared>, address_space: u64) -> io::Result<Self> {
        let segments = SEGMENTS.min((address_space / PAGE / SEGMENT_PAGES).max(1) as usize);
        let (locks, storage) = (shared.reopen("locks")?, shared.map_storage(segments)?);
        let slot = (0..SLOTS)
            .find(|&slot| sys::lock_byte(&locks, CLAIM_BYTES + slot as u64, true))
            .ok_or_else(|| {
                io::Error::other(format!("{SLOTS} processes are using the machine already"))
            })?;
        shared.state.slots_used.fetch_max(slot as u64 + 1, SeqCst);
        let previous = shared.state.slots[slot].process.load(SeqCst);
        let process = previous.max(slot as u64) + SLOTS as u64;
        shared.state.slots[slot].process.store(process, SeqCst);
        let store =
            Self { shared, process, slot, storage, segments, locks, inventory: Mutex::default() };
        if previous != 0 {
            store.inherit();
        }
        match sys::lock_byte(&store.locks, ALIVE_BYTES + slot as u64, true) {
            true => Ok(store),
            false => Err(io::Error::last_os_error()),
        }
    }

    /// Rebuilds the inventory from the shared state alone, so a death in here loses nothing.
    fn inherit(&self) {
        let (shared, inventory) = (&self.shared, &mut *locked(&self.inventory));
        for reference in shared.records(|_| true) {
            self.set_bit(reference, false);
        }
        let (mut kept_pages, mut known) = (HashSet::new(), KnownLiveness::default());
        let mut charged = [0; crate::MAX_GPUS];
        for reference in shared.records(|claim| claim == self.claim()) {
            if !shared.is_in_use(reference) || self.end(reference, &mut known) {
                inventory.free_records.push(reference.index());
                continue;
            }
            inventory.retired.push_back(reference);
            let block = shared.record(reference).description.load();
            if block.kind == kind::BLOCK {
                kept_pages.extend(block.offset / PAGE..(block.offset + block.size) / PAGE);
                charged[block.gpu as usize] += block.size;
            }
        }
        for (total, bytes) in shared.state.slots[self.slot].charged.iter().zip(charged) {
            total.store(bytes, SeqCst);
        }
        for (segment, claim) in (0..)
            .zip(&shared.state.segments)
            .filter(|(_, claim)| claim.load(SeqCst) == self.claim())
        {
            let pages = segment * SEGMENT_PAGES..(segment + 1) * SEGMENT_PAGES;
            if pages.clone().any(|page| kept_pages.contains(&page)) {
                for page in pages.filter(|page| !kept_pages.contains(page)) {
                    self.storage.discard(page * PAGE, PAGE);
                    inventory.free_pages.give(page, 1);
                }
            } else {
                self.storage.discard(pages.start * PAGE, SEGMENT_PAGES * PAGE);
                claim.store(0, SeqCst);
            }
        }
    }

    /// Closes a forked child's copy of the locks, with which a dead parent would still seem alive.
    pub fn forget_in_child(&self) {
        // SAFETY: the store is never dropped, and a forked child never uses it.
        unsafe { libc::close(self.locks.as_raw_fd()) };
    }

    /// What marks a segment or a group of records as this slot's.
    fn claim(&self) -> u32 {
        self.slot as u32 + 1
    }

    fn set_bit(&self, reference: Reference, held: bool) {
        let (word, bit) =
            (&self.shared.record(reference).holders[self.slot / 64], 1 << (self.slot % 64));
        if held {
            word.fetch_or(bit, SeqCst);
        } else if word.load(SeqCst) & bit != 0 {
            // Reading first keeps a scan of every record from dirtying every page.
            word.fetch_and(!bit, SeqCst);
        }
    }

    /// Ends a record's generation unless it is pinned.
    fn end(&self, reference: Reference, known: &mut KnownLiveness) -> bool {
        let state = &self.shared.record(reference).state;
        let seen = state.load(SeqCst);
        !self.shared.is_pinned(reference, known)
            && state.compare_exchange(seen, next_generation(seen), SeqCst, SeqCst).is_ok()
    }

    fn reclaim(&self, inventory: &mut Inventory, reference: Reference) {
        if !self.shared.is_in_use(reference) {
            return;
        }
        if !self.end(reference, &mut KnownLiveness::default()) {
            return inventory.retired.push_back(reference);
        }
        inventory.free_records.push(reference.index());
        let block = self.shared.record(reference).description.load();
        if block.kind == kind::BLOCK {
            self.storage.discard(block.offset, block.size);
            inventory.free_pages.give(block.offset / PAGE, block.size / PAGE);
            self.shared.state.slots[self.slot].charged[block.gpu as usize]
                .fetch_sub(block.size, SeqCst);
        }
    }

    fn take_record(&self, inventory: &mut Inventory) -> Outcome<usize> {
        // Two tries for each new record keep the retired list from outgrowing what is pinned.
        for _ in 0..2 {
            if let Some(reference) = inventory.retired.pop_front() {
                self.reclaim(inventory, reference);
            }
        }
        if inventory.free_records.is_empty() {
            let take = |claim: &std::sync::atomic::AtomicU32| {
                claim.compare_exchange(0, self.claim(), SeqCst, SeqCst).is_ok()
            };
            let group = self.shared.state.groups.iter().position(take).ok_or(OUT_OF_MEMORY)?;
            inventory.free_records.extend(group * GROUP_RECORDS..(group + 1) * GROUP_RECORDS);
        }
        inventory.free_records.pop().ok_or(OUT_OF_MEMORY)
    }

    fn take_pages(&self, inventory: &mut Inventory, pages: u64) -> Outcome<u64> {
        let (claims, run) = (&self.shared.state.segments, pages.div_ceil(SEGMENT_PAGES) as usize);
        let mut starts = 0..(self.segments + 1).saturating_sub(run);
        loop {
            if let Some(page) = inventory.free_pages.take(pages) {
                return Ok(page);
            }
            let is_free = |&start: &usize| {
                claims[start..start + run].iter().all(|claim| claim.load(SeqCst) == 0)
            };
            let start = starts.find(is_free).ok_or(OUT_OF_MEMORY)?;
            for (segment, claim) in claims.iter().enumerate().skip(start).take(run) {
                if claim.compare_exchange(0, self.claim(), SeqCst, SeqCst).is_ok() {
                    inventory.free_pages.give(segment as u64 * SEGMENT_PAGES, SEGMENT_PAGES);
                }
            }
        }
    }

    /// Makes a record. A block, whose size is a multiple of [`PAGE`], gets storage.
    pub fn create(&'static self, description: Description) -> Outcome<Hold> {
        let inventory = &mut *locked(&self.inventory);
        let mut description =
            Description { creator: self.process, pid: std::process::id().into(), ..description };
        let index = self.take_record(inventory)?;
        if description.kind == kind::BLOCK {
            let page = self
                .take_pages(inventory, description.size / PAGE)
                .inspect_err(|_| inventory.free_records.push(index))?;
            description.offset = page * PAGE;
            self.shared.state.slots[self.slot].charged[description.gpu as usize]
                .fetch_add(description.size, SeqCst);
        }
        let record = &self.shared.state.records[index];
        record.description.store(&description);
        record.holders.iter().for_each(|word| word.store(0, SeqCst));
        for word in [&record.has_had_fd, &record.withdrawn, &record.recorded, &record.completed] {
            word.store(0, SeqCst);
        }
        let state = next_generation(record.state.load(SeqCst));
        let reference = Reference::new(index, state);
        self.set_bit(reference, true);
        record.state.store(state, SeqCst);
        inventory.holds.insert(reference, 1);
        Ok(Hold { store: self, reference })
    }

    /// Refuses `size` more bytes on a GPU that has `capacity` in all.
    pub fn check_room(&self, gpu: usize, size: u64, capacity: u64) -> Outcome {
        let room = capacity.checked_sub(size).ok_or(OUT_OF_MEMORY)?;
        let slots = &self.shared.state.slots[..self.shared.state.slots_used.load(SeqCst) as usize];
        let at_most: u64 = slots.iter().map(|slot| slot.charged[gpu].load(SeqCst)).sum();
        require(at_most <= room || self.shared.memory_in_use()[gpu] <= room, OUT_OF_MEMORY)
    }

    /// Holds a record, unless it has been reclaimed.
    pub fn hold(&'static self, reference: Reference) -> Option<Hold> {
        let mut inventory = locked(&self.inventory);
        if !inventory.holds.contains_key(&reference) {
            // The bit may stand for a later generation that this process holds.
            if !self.shared.is_in_use(reference) {
                return None;
            }
            self.set_bit(reference, true);
            if !self.count_new_holder(reference) {
                self.set_bit(reference, false);
                return None;
            }
        }
        *inventory.holds.entry(reference).or_default() += 1;
        Some(Hold { store: self, reference })
    }

    /// Makes a concurrent [`Self::end`] fail. False if the record has ended already.
    pub(super) fn count_new_holder(&self, reference: Reference) -> bool {
        let count = |state: u64| {
            reference
                .matches(state)
                .then(|| state >> 32 << 32 | u64::from((state as u32).wrapping_add(1)))
        };
        self.shared.record(reference).state.fetch_update(SeqCst, SeqCst, count).is_ok()
    }
}

fn next_generation(state: u64) -> u64 {
    (state >> 32 << 32).wrapping_add(1 << 32)
}

impl Hold {
    pub fn record(&self) -> &'static Record {
        self.store.shared.record(self.reference)
    }

    pub fn description(&self) -> Description {
        self.record().description.load()
    }

    /// Where the CPU finds a block's bytes.
    pub fn bytes(&self) -> u64 {
        self.store.storage.address() + self.description().offset
    }

    pub fn is_own(&self) -> bool {
        self.description().creator == self.store.process
    }

    pub fn is_withdrawn(&self) -> bool {
        self.record().withdrawn.load(SeqCst) != 0
    }

    /// Bars new imports, and tells whether another process still has one.
    pub fn withdraw(&self) -> bool {
        self.record().withdrawn.store(1, SeqCst);
        self.store.shared.has_holder(
            self.reference,
            Some(self.store.slot),
            &mut KnownLiveness::default(),
        )
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        *locked(&self.store.inventory).holds.entry(self.reference).or_default() += 1;
        Self { ..*self }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (store, inventory) = (self.store, &mut *locked(&self.store.inventory));
        let count = inventory.holds.entry(self.reference).or_insert(1);
        *count -= 1;
        if *count == 0 {
            inventory.holds.remove(&self.reference);
            store.set_bit(self.reference, false);
            if self.is_own() {
                store.reclaim(inventory, self.reference);
            }
        }
    }
}
