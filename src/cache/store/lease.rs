//! Lease counts, kept per thread so that threads using one entry share no written cache line.
//!
//! A reader counts its lease, then reads the entry's state. The store changes the state, then reads
//! the counts. All four steps are `SeqCst`, so at least one of the two sees the other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use hashbrown::HashSet;

use super::entry::{Account, Entry, REPORT_IDLE};
use crate::sync::{AtomicU64, AtomicUsize, LANE_WIDTH, LANES};

/// A counter holds an entry's address above this many bits of count.
const COUNT_BITS: u32 = 22;
const COUNT: u64 = (1 << COUNT_BITS) - 1;

pub struct Lanes {
    taken: AtomicUsize,
    lanes: [Lane; LANES],
}

/// An entry has one possible counter in each lane, chosen by its address.
#[repr(align(128))]
struct Lane([AtomicU64; LANE_WIDTH]);

/// Keeps an entry from closing. It may move to another thread, and must be ended by hand.
#[must_use]
pub struct Lease {
    pub entry: &'static Entry,
    counter: &'static AtomicU64,
}

#[inline(always)]
fn tag(entry: &Entry) -> u64 {
    (std::ptr::from_ref(entry) as u64 / 64) << COUNT_BITS
}

impl Lanes {
    pub const fn new() -> Self {
        let lanes = [const { Lane([const { AtomicU64::new(0) }; LANE_WIDTH]) }; LANES];
        Self { taken: AtomicUsize::new(0), lanes }
    }

    /// A lane for a thread that has none.
    pub fn take(&self) -> usize {
        self.taken.fetch_add(1, SeqCst) % LANES
    }

    fn in_use(&self) -> usize {
        self.taken.load(SeqCst).min(LANES)
    }

    #[inline(always)]
    fn counter(&self, lane: usize, entry: &Entry) -> &AtomicU64 {
        &self.lanes[lane % LANES].0[(tag(entry) >> COUNT_BITS) as usize % LANE_WIDTH]
    }

    /// Counts a lease, whatever state the entry is in. `lane` is from [`Lanes::take`].
    #[inline(always)]
    pub fn lease(&'static self, lane: usize, entry: &'static Entry) -> Lease {
        let counter = self.counter(lane, entry);
        let old = counter.load(Relaxed);
        let count = old & COUNT;
        let usable = count == 0 || (old - count == tag(entry) && count < COUNT);
        if usable && counter.compare_exchange(old, tag(entry) + count + 1, SeqCst, Relaxed).is_ok()
        {
            return Lease { entry, counter };
        }
        entry.overflow.fetch_add(1, SeqCst);
        Lease { entry, counter: &entry.overflow }
    }

    pub fn is_leased(&self, entry: &Entry) -> bool {
        entry.overflow.load(SeqCst) != 0
            || (0..self.in_use()).any(|lane| {
                let value = self.counter(lane, entry).load(SeqCst);
                value & !COUNT == tag(entry) && value & COUNT != 0
            })
    }

    /// [`Lanes::is_leased`] for many entries, at one pass over the lanes.
    pub fn snapshot(&self) -> impl Fn(&Entry) -> bool + use<> {
        let values = self.lanes[..self.in_use()].iter().flat_map(|lane| &lane.0);
        let values = values.map(|counter| counter.load(SeqCst)).filter(|value| value & COUNT != 0);
        let tags: HashSet<u64> = values.map(|value| value & !COUNT).collect();
        move |entry| entry.overflow.load(SeqCst) != 0 || tags.contains(&tag(entry))
    }
}

impl Lease {
    /// Only for a lease that the store has given out, and that has not ended.
    #[inline]
    pub fn account(&self) -> &Account {
        // SAFETY: such a lease was taken on a live entry, which keeps its account until it ends.
        unsafe { &*self.entry.account.load(Relaxed) }
    }

    /// Ends the lease. Returns the entry if the store has asked to hear of that.
    ///
    /// Takes a reference so that a `Drop` can call it; it must be called once only.
    #[inline(always)]
    pub fn end(&self) -> Option<&'static Entry> {
        self.counter.fetch_sub(1, SeqCst);
        self.entry.has(REPORT_IDLE).then_some(self.entry)
    }
}
