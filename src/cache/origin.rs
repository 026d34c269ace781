//! Tells whose memory a mapped pointer is, so that it can be passed on under its owner's key.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::peer_range::PeerRange;
use super::upkeep::STORE;
use crate::ctx::GpuId;
use crate::key::KeyFlags;
use crate::{RemoteKey, Result};

/// By their start.
static IMPORTS: Mutex<BTreeMap<u64, Extent>> = Mutex::new(BTreeMap::new());
/// Their number, so that a process that only exports takes no lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// One mapping of the driver's.
struct Extent {
    end: u64,
    /// If it is of VMM memory.
    range: Weak<PeerRange>,
    /// More than one if several copies of the library have exported the allocation.
    imports: usize,
}

pub fn add_import(ptr: u64, len: u64, range: Weak<PeerRange>) {
    let mut all = IMPORTS.lock();
    let imports = all.get(&ptr).map_or(0, |extent| extent.imports) + 1;
    all.insert(ptr, Extent { end: ptr + len, range, imports });
    COUNT.store(all.len(), Relaxed);
}

pub fn remove_import(ptr: u64) {
    let mut all = IMPORTS.lock();
    if let Entry::Occupied(extent) = all.entry(ptr).and_modify(|extent| extent.imports -= 1)
        && extent.get().imports == 0
    {
        extent.remove();
    }
    COUNT.store(all.len(), Relaxed);
}

/// The start of the import that holds `ptr`, if that is another process's memory.
#[inline]
pub fn import_at(ptr: u64) -> Option<u64> {
    let imports = (COUNT.load(Relaxed) > 0).then(|| IMPORTS.lock())?;
    imports.range(..=ptr).next_back().filter(|(_, it)| ptr < it.end).map(|(start, _)| *start)
}

/// The imported VMM range that starts at `ptr`.
pub fn peer_range_at(ptr: u64) -> Option<Weak<PeerRange>> {
    let imports = (COUNT.load(Relaxed) > 0).then(|| IMPORTS.lock())?;
    imports.get(&ptr).map(|extent| extent.range.clone())
}

/// The watched keys that have a lease and a living exporter, each with where it is mapped.
pub fn leased_keys() -> Result<Vec<(u64, RemoteKey)>> {
    let leased = STORE.leased(|entry, kind, key_use| {
        (entry.view(), entry.key_flags(), entry.device(), kind, key_use.credential())
    });
    let key = |(view, flags, device, kind, credential): (super::store::View, _, _, _, _)| {
        let (address, len, gpu, flags) =
            (view.address, view.len, GpuId::of(device)?, KeyFlags::from_bits_retain(flags));
        Ok((
            view.ptr,
            RemoteKey { flags, ..RemoteKey::watched(credential, (address, len), kind, gpu) },
        ))
    };
    leased.into_iter().map(key).collect()
}
