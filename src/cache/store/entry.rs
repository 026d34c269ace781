//! The part of a cache entry that a hit reads.
//!
//! Entries are never freed, only reused, so a reader may follow a stale pointer to one. It takes a
//! lease first and checks what the entry is afterwards; an entry is not reused while it is leased.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use crate::PeerId;
use crate::sync::{AtomicPtr, AtomicU32, AtomicU64, SHARDS};

/// May be leased.
pub const LIVE: u32 = 1;
pub const UNWATCHED: u32 = 2;
/// Whoever ends the last lease must tell the store.
pub const REPORT_IDLE: u32 = 4;
/// Hit since eviction last passed it.
pub const REFERENCED: u32 = 8;
/// Hit since idle expiry last passed it.
pub const TOUCHED: u32 = 16;
pub const REVOKED: u32 = 32;
pub const PEER_GONE: u32 = 64;
/// A lease has ended with GPU work queued on unknown streams, and has marked that work.
pub const BUSY: u32 = 128;

/// The flags of the key that it was loaded by start at this bit.
pub const KEY_FLAGS_SHIFT: u32 = 8;
pub const SUSPENDED: u32 = 1 << 11;
/// Its import has holes or old pages.
pub const INCOMPLETE: u32 = 1 << 12;

const DEVICE_SHIFT: u32 = 16;
const MAX_DEVICE: usize = (1 << 16) - 1;
/// The bits of an entry's state that a [`CacheKey`] must match.
const MATCHED: u32 = LIVE | UNWATCHED | u32::MAX << DEVICE_SHIFT;

/// What a cache finds an entry by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheKey {
    /// As good as random. The first word differs between caches, and both between registrations.
    secret: [u64; 2],
    pub exporter: PeerId,
    /// The [`MATCHED`] bits of a live entry with this key.
    state: u32,
}

impl CacheKey {
    #[inline(always)]
    pub fn new(
        cache_id: u64,
        exporter: PeerId,
        mut secret: [u64; 2],
        device: usize,
        watched: bool,
    ) -> Self {
        secret[0] ^= cache_id;
        if !watched {
            // Such a secret is a hash of the buffer id and the range, which the ranks of one program
            // have in common. The host may choose their ids, so these need mixing.
            secret[0] ^= mix(mix(exporter.0[0]) ^ exporter.0[1]);
        }
        Self { secret, exporter, state: if watched { LIVE } else { LIVE | UNWATCHED } }.on(device)
    }

    /// The same key for another device.
    #[inline(always)]
    pub fn on(self, device: usize) -> Self {
        let device = (device.min(MAX_DEVICE) as u32) << DEVICE_SHIFT;
        Self { state: self.state & (LIVE | UNWATCHED) | device, ..self }
    }

    #[inline(always)]
    pub fn hash(&self) -> u64 {
        hash(self.secret[0], self.state)
    }

    pub fn device(&self) -> usize {
        (self.state >> DEVICE_SHIFT) as usize
    }

    pub fn is_watched(&self) -> bool {
        self.state & UNWATCHED == 0
    }
}

/// Spreads every bit of `word` over the result.
#[inline(always)]
fn mix(word: u64) -> u64 {
    let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

#[inline(always)]
fn hash(secret: u64, state: u32) -> u64 {
    secret ^ (u64::from(state >> DEVICE_SHIFT) * 0x9e37_79b9)
}

/// The hits of one cache on one exporter's memory of one kind.
pub struct HitCounter {
    pub exporter: PeerId,
    pub(super) liveness: OnceLock<Liveness>,
    hits: [Padded; SHARDS],
}

/// Tells whether an exporter has died.
pub type Liveness = Box<dyn Fn() -> bool + Send + Sync>;

#[repr(align(64))]
struct Padded(AtomicU64);

impl HitCounter {
    pub fn new(exporter: PeerId) -> Self {
        let hits = std::array::from_fn(|_| Padded(AtomicU64::new(0)));
        Self { exporter, liveness: OnceLock::new(), hits }
    }

    #[inline]
    pub fn is_dead(&self) -> bool {
        self.liveness.get().is_some_and(|is_dead| is_dead())
    }

    /// Not an atomic add, which would cost as much as the lease does. Only two threads that share a
    /// shard can lose a count.
    #[inline(always)]
    fn count_hit(&self, shard: usize) {
        let hits = &self.hits[shard % SHARDS].0;
        hits.store(hits.load(Relaxed) + 1, Relaxed);
    }

    pub fn hits(&self) -> u64 {
        self.hits.iter().map(|hits| hits.0.load(Relaxed)).sum()
    }
}

/// The exporter's range that an entry covers, and where it is mapped here.
#[derive(Clone, Copy)]
pub struct View {
    pub address: u64,
    pub len: u64,
    pub ptr: u64,
}

/// One cache line. All zeros make an unused entry.
#[repr(C, align(64))]
pub struct Entry {
    /// The flags, and above them the device.
    state: AtomicU32,
    /// One more than the index of its record, or 0 if it is unused. Only for the lock's holder.
    record: std::sync::atomic::AtomicU32,
    secret: [AtomicU64; 2],
    pub(super) hit_counter: AtomicPtr<HitCounter>,
    address: AtomicU64,
    len: AtomicU64,
    /// In an unused entry, the address of the next unused one.
    ptr: AtomicU64,
    /// The leases for which a shard had no room.
    pub(super) overflow: AtomicU64,
}

impl Entry {
    pub fn device(&self) -> usize {
        (self.state.load(Relaxed) >> DEVICE_SHIFT) as usize
    }

    /// The hash of its [`CacheKey`].
    pub(super) fn hash(&self) -> u64 {
        hash(self.secret[0].load(Relaxed), self.state.load(Relaxed))
    }

    pub(super) fn record_index(&self) -> Option<usize> {
        (self.record.load(Relaxed) as usize).checked_sub(1)
    }

    pub(super) fn set_record_index(&self, index: Option<usize>) {
        self.record.store(index.map_or(0, |index| index as u32 + 1), Relaxed);
    }

    pub(super) fn set_next_unused(&self, next: Option<&'static Self>) {
        let address = next.map_or(0, |next| ptr::from_ref(next).expose_provenance());
        self.ptr.store(address as u64, Relaxed);
    }

    /// # Safety
    /// The entry has not been published since [`Entry::set_next_unused`].
    pub(super) unsafe fn next_unused(&self) -> Option<&'static Self> {
        // SAFETY: by the caller's promise, the word is 0 or the address of a `&'static Entry`.
        unsafe { ptr::with_exposed_provenance::<Self>(self.ptr.load(Relaxed) as usize).as_ref() }
    }

    /// Makes an unused entry live, with [`REPORT_IDLE`]. `counter` must outlive every lease on it.
    pub(super) fn publish(&self, key: &CacheKey, (view, flags): (View, u32), counter: &HitCounter) {
        self.secret[0].store(key.secret[0], Relaxed);
        self.secret[1].store(key.secret[1], Relaxed);
        self.hit_counter.store(ptr::from_ref(counter).cast_mut(), Relaxed);
        self.address.store(view.address, Relaxed);
        self.len.store(view.len, Relaxed);
        self.ptr.store(view.ptr, Relaxed);
        self.state.store(key.state | flags | REPORT_IDLE, Release);
    }

    /// A guess, made without a lease. It spares a search from leasing each entry that it passes.
    #[inline(always)]
    pub fn may_be(&self, key: &CacheKey) -> bool {
        self.secret[0].load(Relaxed) == key.secret[0]
            && self.state.load(Relaxed) & MATCHED == key.state
    }

    /// Like [`Entry::may_be`], for any device and any cache.
    #[inline(always)]
    pub fn may_be_of_same_registration(&self, key: &CacheKey) -> bool {
        self.secret[1].load(Relaxed) == key.secret[1] && self.state.load(Relaxed) & LIVE != 0
    }

    /// Whether this entry is live and has this key. If so, counts the hit.
    ///
    /// # Safety
    /// The caller has taken a lease on this entry.
    #[inline(always)]
    pub(super) unsafe fn confirm(&self, key: &CacheKey, shard: usize) -> bool {
        let state = self.state.load(SeqCst);
        if state & MATCHED != key.state
            || self.secret[0].load(Relaxed) != key.secret[0]
            || self.secret[1].load(Relaxed) != key.secret[1]
        {
            return false;
        }
        // SAFETY: the entry was live after the lease was taken, so its counter outlives the lease.
        let counter = unsafe { &*self.hit_counter.load(Relaxed) };
        if counter.exporter != key.exporter {
            return false;
        }
        // Written only when clear, so that threads which hit one entry do not fight over its line.
        if state & (REFERENCED | TOUCHED) != REFERENCED | TOUCHED {
            self.state.fetch_or(REFERENCED | TOUCHED, Relaxed);
        }
        counter.count_hit(shard);
        true
    }

    /// Does not change while the caller holds a lease.
    #[inline(always)]
    pub fn view(&self) -> View {
        View {
            address: self.address.load(Relaxed),
            len: self.len.load(Relaxed),
            ptr: self.ptr.load(Relaxed),
        }
    }

    #[inline(always)]
    pub fn has(&self, flags: u32) -> bool {
        self.state.load(SeqCst) & flags != 0
    }

    #[inline(always)]
    pub fn key_flags(&self) -> u8 {
        (self.state.load(Relaxed) >> KEY_FLAGS_SHIFT) as u8 & 7
    }

    pub fn set(&self, flags: u32) {
        self.state.fetch_or(flags, SeqCst);
    }

    /// Says whether any of `flags` was set.
    pub(super) fn clear(&self, flags: u32) -> bool {
        self.has(flags) && self.state.fetch_and(!flags, SeqCst) & flags != 0
    }
}
