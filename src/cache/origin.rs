//! Tells whose memory a mapped pointer is, so that it can be passed on under its owner's key.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::peer_range::PeerRange;
use super::upkeep::STORE;
use crate::ctx::GpuId;
use crate::key::KeyFlags;
use crate::{RemoteKey, Result};

/// The end of each import, by its start, and its range if it is of VMM memory.
static IMPORTS: Mutex<BTreeMap<u64, (u64, Weak<PeerRange>)>> = Mutex::new(BTreeMap::new());
/// Their number, so that a process that only exports takes no lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

pub fn add_import(ptr: u64, len: u64, range: Weak<PeerRange>) {
    let mut imports = IMPORTS.lock();
    imports.insert(ptr, (ptr + len, range));
    COUNT.store(imports.len(), Relaxed);
}

pub fn remove_import(ptr: u64) {
    let mut imports = IMPORTS.lock();
    imports.remove(&ptr);
    COUNT.store(imports.len(), Relaxed);
}

/// The start of the import that holds `ptr`, if that is another process's memory.
#[inline]
pub fn import_at(ptr: u64) -> Option<u64> {
    let imports = (COUNT.load(Relaxed) > 0).then(|| IMPORTS.lock())?;
    imports.range(..=ptr).next_back().filter(|(_, (end, _))| ptr < *end).map(|(start, _)| *start)
}

/// The imported VMM range that starts at `ptr`.
pub fn peer_range_at(ptr: u64) -> Option<Weak<PeerRange>> {
    let imports = (COUNT.load(Relaxed) > 0).then(|| IMPORTS.lock())?;
    imports.get(&ptr).map(|(_, range)| range.clone())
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
