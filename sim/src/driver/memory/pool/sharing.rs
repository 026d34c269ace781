//! Exporting and importing pools and their pointers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::Pool;
use crate::abi::{INVALID_VALUE, Opaque, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::driver::memory::{Parent, export_shareable, import_shareable};
use crate::machine::layout::kind;

const MAX_IMPORT: u64 = 4 << 30;

pub fn export(driver: &Driver, out: Ptr<u8>, handle: u64, handle_type: u32, flags: u64) -> Outcome {
    let pools = &mut driver.memory().pools;
    let pool = pools.get(driver, handle)?;
    export_shareable(pool.exportable()?, out, handle_type, flags)?;
    pool.is_exported = true;
    Ok(())
}

pub fn import(
    driver: &'static Driver,
    out: Ptr<u64>,
    shareable: Ptr<u8>,
    handle_type: u32,
    flags: u64,
) -> Outcome {
    require(flags == 0 && !out.is_null(), INVALID_VALUE)?;
    let pool = import_shareable(driver, shareable, handle_type, kind::POOL)?;
    let (record, gpu) = (pool.hold.reference, pool.hold.description().gpu as usize);
    let pools = &mut driver.memory().pools;
    let handle = pools.imported.get(&record).copied().unwrap_or_else(|| {
        pools.add(Pool {
            is_imported: true,
            dies_with: pool.dies_with,
            references: 0,
            ..Pool::on(gpu, pool.ordinal, Some(pool.hold))
        })
    });
    pools.imported.insert(record, handle);
    pools.pools.entry(handle).and_modify(|pool| pool.references += 1);
    driver.resources().imported_pools.add(1);
    out.set(handle)
}

pub fn export_pointer(driver: &'static Driver, out: Ptr<Opaque>, address: u64) -> Outcome {
    let mut memory = driver.memory();
    let Some(Parent::Pool(handle)) = memory.heaps.parent(address) else {
        return Err(INVALID_VALUE);
    };
    let pool = &memory.pools.pools[&handle];
    require(pool.is_exported, INVALID_VALUE)?;
    let pool = pool.exportable()?.reference;
    out.set(driver.store.join_handles(memory.share(driver, address, pool.0)?))
}

pub fn import_pointer(
    driver: &'static Driver,
    out: Ptr<u64>,
    handle: u64,
    pointer: Ptr<Opaque>,
) -> Outcome {
    out.check()?;
    let mut memory = driver.memory();
    let share = memory.imports.resolve(driver, handle, pointer.get()?).or(Err(INVALID_VALUE))?;
    let pool = memory.pools.get(driver, handle)?;
    let is_its_pool =
        pool.record.as_ref().is_some_and(|record| record.reference.0 == share.description().pool);
    require(pool.is_imported && is_its_pool, INVALID_VALUE)?;
    if share.description().size > MAX_IMPORT {
        let what = "imported a pool pointer of over 4 GiB, which overruns a real driver's stack";
        return Err(driver.misuse(INVALID_VALUE, what));
    }
    let (facts, access) = (pool.facts(handle), pool.access);
    // A repeat gives the same address and is not counted.
    let address = match memory
        .imports
        .find(handle, &share)
        .or_else(|| memory.imports.inherit(handle, &share))
    {
        Some(address) => address,
        None => memory.open_import(driver, share, Parent::Pool(handle), handle, facts, access)?,
    };
    out.set(memory.add_member(driver, handle, address)?)
}

/// Calls in progress: destroys in the upper half, imports and exports in the lower.
static SHARING_CALLS: AtomicU64 = AtomicU64::new(0);

/// A destroy, import or export in progress. A real driver has crashed when a destroy met another.
pub struct SharingCall(u64);

impl SharingCall {
    pub fn begin(driver: &Driver, name: &str) -> Self {
        let weight = if name == "cuMemPoolDestroy" { 1 << 32 } else { 1 };
        let others = SHARING_CALLS.fetch_add(weight, SeqCst);
        if others != 0 && (others + weight) >> 32 != 0 {
            driver.misuse(0, "destroyed a pool during another thread's pool call");
        }
        Self(weight)
    }
}

impl Drop for SharingCall {
    fn drop(&mut self) {
        SHARING_CALLS.fetch_sub(self.0, SeqCst);
    }
}
