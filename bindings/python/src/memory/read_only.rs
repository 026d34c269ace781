//! Remembers which of its peers' bytes this process has wrapped for reading only. PyTorch's and CuPy's
//! arrays lose that flag, so it is found again by address when one of them is passed to us.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_ipc_cache::PeerId;
use parking_lot::Mutex;

/// The end of each range, by the bit length of its size, its start and a serial number. The first keeps
/// a search short when a few ranges are far longer than the rest.
static RANGES: Mutex<BTreeMap<Place, u64>> = Mutex::new(BTreeMap::new());
/// A bit for each bit length in `RANGES`, so that most processes never take its lock.
static SIZES: AtomicU64 = AtomicU64::new(0);

type Place = (u32, u64, u64);

/// While it lives, its bytes are read-only.
pub struct ReadOnlyRange(Place);

impl ReadOnlyRange {
    /// `None` for this process's own memory, whose first array is at the same address and is writable.
    pub fn new(exporter: PeerId, start: u64, len: u64) -> Option<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        if cuda_ipc_cache::own_id().is_ok_and(|own| own == exporter) {
            return None;
        }
        let place = (len.checked_ilog2()?, start, MADE.fetch_add(1, Relaxed));
        let mut ranges = RANGES.lock();
        ranges.insert(place, start + len);
        SIZES.fetch_or(1 << place.0, Relaxed);
        Some(Self(place))
    }
}

impl Drop for ReadOnlyRange {
    fn drop(&mut self) {
        // A forked child may have inherited the lock.
        if !cuda_ipc_cache::is_initialized() {
            return;
        }
        let (mut ranges, size) = (RANGES.lock(), self.0.0);
        ranges.remove(&self.0);
        if ranges.range((size, 0, 0)..(size + 1, 0, 0)).next().is_none() {
            SIZES.fetch_and(!(1 << size), Relaxed);
        }
    }
}

#[inline]
pub fn is_read_only(ptr: u64) -> bool {
    let sizes = SIZES.load(Relaxed);
    if sizes == 0 || !cuda_ipc_cache::is_initialized() {
        return false;
    }
    let ranges = RANGES.lock();
    (0..63).filter(|size| sizes >> size & 1 == 1).any(|size| {
        let near = (size, ptr.saturating_sub(2 << size), 0)..=(size, ptr, u64::MAX);
        ranges.range(near).any(|(_, end)| ptr < *end)
    })
}
