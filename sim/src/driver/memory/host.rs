//! Host memory that the driver knows: pinned, registered or managed.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use super::table::{Access, Facts, kind};
use crate::abi::{
    HOST_MEMORY_ALREADY_REGISTERED, HOST_MEMORY_NOT_REGISTERED, INVALID_VALUE, OUT_OF_MEMORY,
    Outcome, Ptr, require,
};
use crate::driver::Driver;
use crate::sys::Map;

#[derive(Default)]
pub struct HostRanges(RwLock<BTreeMap<u64, Range>>);

struct Range {
    end: u64,
    region: u32,
    origin: Origin,
    /// Registered memory is its caller's.
    memory: Option<Map>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Pinned,
    Registered,
    Managed,
}

impl HostRanges {
    /// The region of the last range that overlaps `start..end`.
    pub fn find(&self, start: u64, end: u64) -> Option<u32> {
        let ranges = self.0.read().unwrap_or_else(PoisonError::into_inner);
        ranges
            .range(..end)
            .next_back()
            .filter(|(_, range)| range.end > start)
            .map(|(_, range)| range.region)
    }
}

impl Driver {
    fn add_host_range(
        &self,
        start: u64,
        size: u64,
        origin: Origin,
        memory: Option<Map>,
    ) -> Outcome {
        let (context, end) = (self.current()?, start.checked_add(size).ok_or(INVALID_VALUE)?);
        let space = &mut self.memory().space;
        require(self.host.find(start, end).is_none(), HOST_MEMORY_ALREADY_REGISTERED)?;
        let facts = Facts {
            kind: if origin == Origin::Managed { kind::MANAGED } else { kind::HOST },
            start,
            size,
            bytes: start,
            range_start: start,
            range_size: size,
            context: context.handle(),
            ordinal: context.ordinal() as u64,
            block_start: start,
            block_size: size,
            block_id: start,
            ..Facts::default()
        };
        let region = space.add_region(self, facts, Access::ALL)?;
        self.host
            .0
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(start, Range { end, region, origin, memory });
        self.resources().host_allocations.add(1);
        Ok(())
    }

    pub(super) fn remove_host_range(&self, start: u64, origin: Origin) -> Outcome {
        let space = &mut self.memory().space;
        let mut ranges = self.host.0.write().unwrap_or_else(PoisonError::into_inner);
        let is_known = ranges.get(&start).is_some_and(|range| range.origin == origin);
        let range = is_known.then(|| ranges.remove(&start)).flatten().ok_or(INVALID_VALUE)?;
        if !space.remove_region(self, range.region, "freed") {
            // A running copy must not crash the test that is about to report it.
            std::mem::forget(range.memory);
        }
        self.resources().host_allocations.sub(1);
        Ok(())
    }
}

fn allocate(driver: &Driver, out: Ptr<u64>, size: u64, origin: Origin) -> Outcome {
    require(size != 0 && !out.is_null(), INVALID_VALUE)?;
    let memory = Map::private(size as usize).or(Err(OUT_OF_MEMORY))?;
    let address = memory.address();
    driver.add_host_range(address, size, origin, Some(memory))?;
    out.set(address)
}

pub fn allocate_pinned(driver: &Driver, out: Ptr<u64>, size: u64) -> Outcome {
    allocate(driver, out, size, Origin::Pinned)
}

pub fn allocate_with_flags(driver: &Driver, out: Ptr<u64>, size: u64, flags: u32) -> Outcome {
    require(flags < 8, INVALID_VALUE)?;
    allocate_pinned(driver, out, size)
}

pub fn allocate_managed(driver: &Driver, out: Ptr<u64>, size: u64, flags: u32) -> Outcome {
    require(matches!(flags, 1 | 2), INVALID_VALUE)?;
    allocate(driver, out, size, Origin::Managed)
}

pub fn free_pinned(driver: &Driver, address: u64) -> Outcome {
    if address == 0 { Ok(()) } else { driver.remove_host_range(address, Origin::Pinned) }
}

pub fn register(driver: &Driver, address: u64, size: u64, flags: u32) -> Outcome {
    require(
        address != 0 && size != 0 && flags < 16 && driver.table.find(address).is_none(),
        INVALID_VALUE,
    )?;
    driver.add_host_range(address, size, Origin::Registered, None)
}

pub fn unregister(driver: &Driver, address: u64) -> Outcome {
    driver.remove_host_range(address, Origin::Registered).or(Err(HOST_MEMORY_NOT_REGISTERED))
}

pub fn device_pointer(driver: &Driver, out: Ptr<u64>, address: u64, flags: u32) -> Outcome {
    require(
        flags == 0 && driver.facts(address).is_some_and(|facts| facts.kind == kind::HOST),
        INVALID_VALUE,
    )?;
    out.set(address)
}
