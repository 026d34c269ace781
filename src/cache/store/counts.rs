//! The figures that a cache keeps.

use std::time::Duration;

/// What a cache holds now, and what it has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Entries, leased or idle. An entry is one registration, mapped for one device.
    pub regions: u64,
    /// The bytes of the allocations under them, each counted once.
    pub bytes: u64,
    /// The entries that have a lease.
    pub leased_regions: u64,
    /// The bytes of the allocations under those.
    pub leased_bytes: u64,
    /// Maps that found their entry. Above 128 threads, a few may go uncounted.
    pub hits: u64,
    /// Maps that had to make their entry, or failed to.
    pub misses: u64,
    /// The misses that opened an allocation. The others shared one that was open.
    pub opens: u64,
    /// Idle entries closed for a limit, for their age, for the driver's sake, or by `trim`.
    pub evictions: u64,
    /// Entries that their exporter took back, freed or died with.
    pub revocations: u64,
    /// The time that the opens took.
    pub open_time: Duration,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.regions += other.regions;
        self.bytes += other.bytes;
        self.leased_regions += other.leased_regions;
        self.leased_bytes += other.leased_bytes;
        self.hits += other.hits;
        self.misses += other.misses;
        self.opens += other.opens;
        self.evictions += other.evictions;
        self.revocations += other.revocations;
        self.open_time += other.open_time;
    }
}
