//! The process's own allocations, ordinary or from a pool.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;

use super::space::{Placement, SMALL};
use super::table::{self, Access, Facts, GRANULE};
use super::{Memory, Parent, new_block};
use crate::abi::{INVALID_VALUE, OUT_OF_MEMORY, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::driver::work::queue::Op;
use crate::extents::Extents;
use crate::machine::layout::{Description, PAGE, Reference, kind};
use crate::machine::store::Hold;

#[derive(Default)]
pub struct Heaps {
    allocations: HashMap<u64, Allocation>,
    /// Room in blocks that small allocations share, by [`granule`].
    room: HashMap<Parent, Extents>,
    /// By pool and size, a block that was freed while an importer had it.
    freed_early: HashMap<(Parent, u64), Reference>,
    /// For each address that has been exported, a record that names the latest allocation there.
    aliases: HashMap<u64, Hold>,
}

struct Allocation {
    placement: Placement,
    parent: Parent,
    /// Made at the first export.
    share: Option<Hold>,
}

/// Numbers granules with a gap between pages, so that room never merges across blocks.
fn granule(address: u64) -> u64 {
    (address / PAGE * 2 * PAGE + address % PAGE) / GRANULE
}

fn granule_address(granule: u64) -> u64 {
    granule * GRANULE / (2 * PAGE) * PAGE + granule * GRANULE % PAGE
}

impl Heaps {
    pub(super) fn of(&self, parent: Parent) -> Vec<Placement> {
        self.allocations
            .values()
            .filter(|allocation| allocation.parent == parent)
            .map(|allocation| allocation.placement)
            .collect()
    }

    pub(super) fn parent(&self, address: u64) -> Option<Parent> {
        self.allocations.get(&address).map(|allocation| allocation.parent)
    }

    /// A pool reuses what its exporter freed, whoever still maps it.
    fn block(
        &mut self,
        driver: &'static Driver,
        parent: Parent,
        gpu: usize,
        size: u64,
    ) -> Outcome<Hold> {
        let size = size.checked_next_multiple_of(PAGE).ok_or(OUT_OF_MEMORY)?;
        let recycled =
            self.freed_early.remove(&(parent, size)).and_then(|block| driver.store.hold(block));
        recycled.map_or_else(
            || new_block(driver, Description { gpu: gpu as u64, size, ..Description::default() }),
            Ok,
        )
    }
}

impl Memory {
    pub(super) fn allocate(
        &mut self,
        driver: &'static Driver,
        parent: Parent,
        gpu: usize,
        facts: Facts,
        access: Access,
    ) -> Outcome<u64> {
        let (is_small, granules) = (facts.size <= SMALL, facts.size.div_ceil(GRANULE));
        let shared =
            is_small.then(|| self.heaps.room.entry(parent).or_default().take(granules)).flatten();
        let address = match shared {
            Some(granule) => granule_address(granule),
            None => {
                let block = self.heaps.block(driver, parent, gpu, facts.size)?;
                let window = self.space.open_window(driver, block, is_small)?;
                if is_small {
                    self.heaps
                        .room
                        .entry(parent)
                        .or_default()
                        .give(granule(window) + granules, table::GRANULES - granules);
                }
                window
            }
        };
        let placement =
            self.space.place(driver, address - address % PAGE, address % PAGE, facts, access)?;
        self.heaps.allocations.insert(address, Allocation { placement, parent, share: None });
        driver.resources().allocations.add(1);
        // The handle of an earlier allocation here opens this one, even if it is never exported.
        if self.heaps.aliases.contains_key(&address)
            && let Some(pool) = self.pools.shared_as(parent)
        {
            self.share(driver, address, pool)?;
        }
        Ok(address)
    }

    /// The records by which other processes import the allocation at `address`: one that stays with
    /// the address, and the allocation's own.
    pub(super) fn share(
        &mut self,
        driver: &'static Driver,
        address: u64,
        pool: u64,
    ) -> Outcome<[Reference; 2]> {
        let allocation = self.heaps.allocations.get_mut(&address).ok_or(INVALID_VALUE)?;
        let Placement { window, size, .. } = allocation.placement;
        let block = self.space.block(window);
        let (gpu, block, offset) = (block.description().gpu, block.reference.0, address - window);
        let description = Description {
            kind: kind::SHARE,
            gpu,
            size,
            offset,
            address,
            block,
            pool,
            ..Description::default()
        };
        let share = allocation.share.take().map_or_else(|| driver.store.create(description), Ok)?;
        let share = allocation.share.insert(share).reference;
        let create =
            || driver.store.create(Description { kind: kind::ALIAS, ..Description::default() });
        let alias = self.heaps.aliases.remove(&address).map_or_else(create, Ok)?;
        alias.record().target.store(share.0, SeqCst);
        Ok([self.heaps.aliases.entry(address).or_insert(alias).reference, share])
    }

    /// Tells whether there was such an allocation.
    pub(super) fn free_own(&mut self, driver: &Driver, address: u64, verb: &str) -> bool {
        let Some(Allocation { placement, parent, share }) = self.heaps.allocations.remove(&address)
        else {
            return false;
        };
        let block = self.space.block(placement.window);
        let (block, block_size) = (block.reference, block.description().size);
        let is_early = share.is_some_and(|share| share.withdraw());
        if is_early {
            driver
                .link
                .early_free(format_args!("{verb} {address:#x} while an importer had it open"));
        }
        let emptied = self.space.unplace(driver, placement, verb);
        if placement.size <= SMALL {
            let room = self.heaps.room.entry(parent).or_default();
            room.give(granule(address), placement.size.div_ceil(GRANULE));
            if emptied {
                room.remove(granule(placement.window));
            }
        }
        if let Parent::Pool(pool) = parent {
            if is_early && emptied && driver.config.pool_reuses_mapped_memory {
                self.heaps.freed_early.insert((parent, block_size), block);
            }
            if self.pools.remove_member(pool, placement.region) {
                self.heaps.room.remove(&parent);
            }
        }
        driver.resources().allocations.sub(1);
        true
    }

    fn is_freeable(&self, address: u64) -> bool {
        self.heaps.parent(address).is_some()
            || matches!(self.imports.parent(address), Some(Parent::Pool(_)))
    }
}

fn bad_free(driver: &Driver, address: u64) -> i32 {
    driver.misuse(
        INVALID_VALUE,
        format_args!(
            "freed {address:#x}, which is no allocation or pool pointer, or was freed already"
        ),
    )
}

impl Driver {
    /// Frees an allocation or imported pool pointer, provided that it still has this buffer id.
    pub(in crate::driver) fn free_buffer(&self, address: u64, buffer_id: u64) -> Outcome {
        let mut memory = self.memory();
        if self.facts(address).is_none_or(|facts| facts.buffer_id != buffer_id)
            || !memory.is_freeable(address)
        {
            return Err(bad_free(self, address));
        }
        if !memory.free_own(self, address, "freed") {
            memory.close_import(self, address, "freed");
        }
        Ok(())
    }
}

pub fn allocate(driver: &'static Driver, out: Ptr<u64>, size: u64) -> Outcome {
    let context = driver.current()?;
    require(size != 0 && !out.is_null(), INVALID_VALUE)?;
    let facts = Facts {
        kind: table::kind::LEGACY,
        size,
        context: context.handle(),
        ordinal: context.ordinal() as u64,
        rdma: 1,
        ..Facts::default()
    };
    out.set(driver.memory().allocate(
        driver,
        Parent::Context(context.handle()),
        context.gpu(),
        facts,
        Access::ALL,
    )?)
}

pub fn free(driver: &Driver, address: u64) -> Outcome {
    driver.current_if_needed()?;
    match driver.facts(address) {
        None if address == 0 => Ok(()),
        None => Err(bad_free(driver, address)),
        Some(facts) if facts.kind == table::kind::MANAGED => {
            driver.remove_host_range(address, super::host::Origin::Managed)
        }
        Some(facts) => {
            if facts.kind == table::kind::LEGACY {
                driver.wait_to_free(driver.context(facts.context)?);
            }
            driver.free_buffer(address, facts.buffer_id)
        }
    }
}

pub fn free_async(driver: &'static Driver, address: u64, stream: u64) -> Outcome {
    let stream_ref = driver.stream_ref(stream)?;
    // A capture can free only what it allocated, and the simulator allocates nothing in one.
    require(!stream_ref.is_capturing(), INVALID_VALUE)?;
    if address == 0 {
        return Ok(());
    }
    let facts = driver.facts(address).filter(|_| driver.memory().is_freeable(address));
    let buffer_id = facts.ok_or_else(|| bad_free(driver, address))?.buffer_id;
    if stream_ref.is_idle() {
        driver.free_buffer(address, buffer_id)
    } else {
        stream_ref.submit(Op::Free { address, buffer_id }).map(drop)
    }
}
