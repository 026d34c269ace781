//! Finds a key's entry with no lock.
//!
//! A key remembers where its entry was, which spares a large cache one of three reads from memory.
//! Entries are never freed, and each hit checks what it has found, so an old hint is only a wasted read.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use super::store::{self, CacheIndex, CacheKey, Closer, Entry, Lease};
use super::upkeep::{self, LEASES, shard};
use crate::{RemoteKey, runtime};

#[inline(always)]
pub fn cache_key(index: &CacheIndex, key: &RemoteKey, device: usize) -> CacheKey {
    CacheKey::new(index.id, key.credential.issuer, key.credential.secret, device, key.is_watched())
}

/// The entry that is likely to be the key's. `wanted` is its [`cache_key`].
#[inline(always)]
fn find(index: &CacheIndex, key: &RemoteKey, wanted: &CacheKey) -> Option<&'static Entry> {
    if !runtime::is_running() {
        return None;
    }
    // SAFETY: only this function writes a hint, and it writes a `&'static Entry`.
    let last = unsafe { key.hint.0.load(Acquire).cast::<Entry>().as_ref() };
    if let Some(entry) = last.filter(|entry| entry.may_be(wanted)) {
        return Some(entry);
    }
    let entry = store::search(index, wanted)?;
    // Threads that map one key for several devices would otherwise keep writing to it in turn.
    if !last.is_some_and(|last| last.may_be_of_same_registration(wanted)) {
        key.hint.0.store(ptr::from_ref(entry).cast_mut().cast(), Release);
    }
    Some(entry)
}

#[inline(always)]
pub fn is_likely(index: &CacheIndex, key: &RemoteKey, device: usize) -> bool {
    find(index, key, &cache_key(index, key, device)).is_some()
}

/// Where a cached key's range was mapped a moment ago. It takes no lease, so the address is only for
/// planning.
#[inline(always)]
pub fn last_address(index: &CacheIndex, key: &RemoteKey, device: usize) -> Option<u64> {
    let wanted = cache_key(index, key, device);
    let entry = find(index, key, &wanted)?;
    // The entry may be reused meanwhile. Then either it is no longer the key's, or its address has changed.
    let view = entry.view();
    fence(Acquire);
    let is_own = entry.may_be(&wanted) && entry.may_be_of_same_registration(&wanted);
    fence(Acquire);
    let offset = key.address.wrapping_sub(view.address);
    let fits = offset <= view.len && key.len <= view.len - offset;
    (is_own && fits && entry.view().ptr == view.ptr).then(|| view.ptr.wrapping_add(offset))
}

#[inline(always)]
pub fn lease(index: &CacheIndex, key: &RemoteKey, device: usize) -> Option<Lease> {
    let wanted = cache_key(index, key, device);
    let entry = find(index, key, &wanted)?;
    let unused = |lease| upkeep::end(&lease, Closer::Background);
    store::hit(&LEASES, shard(), entry, &wanted).map_err(unused).ok()
}
