//! Reservations, and the chunks that are mapped into them.

use super::Chunk;
use crate::abi::{AccessDesc, INVALID_VALUE, Location, NOT_SUPPORTED, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::driver::costs::Cost;
use crate::driver::memory::table::{self, Access, Facts};
use crate::driver::memory::{Shareable, grant};
use crate::machine::layout::PAGE;

pub fn reserve(
    driver: &Driver,
    out: Ptr<u64>,
    size: u64,
    alignment: u64,
    _hint: u64,
    flags: u64,
) -> Outcome {
    require(
        size != 0
            && size.is_multiple_of(PAGE)
            && alignment.count_ones() <= 1
            && flags == 0
            && !out.is_null(),
        INVALID_VALUE,
    )?;
    let mut memory = driver.memory();
    let address = memory.space.reserve(driver, size, alignment)?;
    memory.vmm.reservations.insert(address, size);
    driver.resources().reservations.add(1);
    driver.resources().reserved_bytes.add(size);
    out.set(address)
}

pub fn free_addresses(driver: &Driver, address: u64, size: u64) -> Outcome {
    let mut memory = driver.memory();
    if memory.vmm.reservations.get(&address) != Some(&size)
        || memory.vmm.chunks.range(address..address + size).next().is_some()
    {
        let what = format!(
            "freed {size} addresses at {address:#x}, which are not one whole, unmapped reservation"
        );
        return Err(driver.misuse(INVALID_VALUE, what));
    }
    memory.vmm.reservations.remove(&address);
    memory.space.unreserve(driver, address, size);
    driver.resources().reservations.sub(1);
    driver.resources().reserved_bytes.sub(size);
    Ok(())
}

pub fn map(
    driver: &Driver,
    address: u64,
    size: u64,
    offset: u64,
    handle: u64,
    flags: u64,
) -> Outcome {
    let mut guard = driver.memory();
    let memory = &mut *guard;
    require(
        size != 0 && size.is_multiple_of(PAGE) && address.is_multiple_of(PAGE) && flags == 0,
        INVALID_VALUE,
    )?;
    let (range_start, range_size) = memory.vmm.reservation_at(address).ok_or(INVALID_VALUE)?;
    require(
        address.saturating_add(size) <= range_start + range_size
            && driver.table.is_vacant(address, size),
        INVALID_VALUE,
    )?;
    let Shareable { hold, ordinal, dies_with } = &memory.vmm.physical(driver, handle)?.block;
    let block = hold.description();
    require(offset == 0 && size == block.size, NOT_SUPPORTED)?;
    let facts = Facts {
        kind: table::kind::VMM,
        start: address,
        size,
        bytes: hold.bytes(),
        range_start,
        range_size,
        dies_with: *dies_with,
        ordinal: *ordinal as u64,
        handle_types: block.handle_types,
        rdma: block.rdma,
        is_import: (!hold.is_own()).into(),
        block_start: address,
        block_size: size,
        block_id: hold.reference.0,
        ..Facts::default()
    };
    let region = memory.space.add_region(driver, facts, Access::default())?;
    memory.vmm.chunks.insert(address, Chunk { start: address, size, handle, region });
    memory.vmm.update(handle, |physical| physical.mappings += 1);
    driver.resources().vmm_mappings.add(1);
    drop(guard);
    driver.spend(Cost::Map(size));
    Ok(())
}

pub fn unmap(driver: &Driver, address: u64, size: u64) -> Outcome {
    let mut memory = driver.memory();
    let Some(chunks) = memory.vmm.chunks_of(address, size) else {
        let what = format!(
            "unmapped {size} bytes at {address:#x}, which are not whole mappings, or were unmapped \
             already"
        );
        let code = driver.misuse(INVALID_VALUE, what);
        // A real driver lets it pass if nothing at all is mapped there.
        let is_hole = size != 0
            && (address | size).is_multiple_of(PAGE)
            && memory
                .vmm
                .reservation_at(address)
                .is_some_and(|(start, len)| size <= start + len - address)
            && driver.table.is_vacant(address, size);
        return require(is_hole, code);
    };
    for chunk in chunks {
        memory.space.remove_region(driver, chunk.region, "unmapped");
        memory.vmm.chunks.remove(&chunk.start);
        memory.vmm.update(chunk.handle, |physical| physical.mappings -= 1);
        driver.resources().vmm_mappings.sub(1);
    }
    drop(memory);
    driver.spend(Cost::Unmap(size));
    Ok(())
}

pub fn set_access(
    driver: &Driver,
    address: u64,
    size: u64,
    grants: Ptr<AccessDesc>,
    count: usize,
) -> Outcome {
    let (grants, memory) = (grants.slice(count)?, driver.memory());
    let change = |chunk: Chunk| {
        let (region, gpu) = (
            driver.table.region(chunk.region),
            memory.vmm.handles[&chunk.handle].block.hold.description().gpu,
        );
        Ok((region, grant(driver, region.access(), gpu, grants)?))
    };
    let changes = memory.vmm.chunks_of(address, size).ok_or(INVALID_VALUE)?.into_iter().map(change);
    changes
        .collect::<Outcome<Vec<_>>>()?
        .into_iter()
        .for_each(|(region, access)| region.set_access(access));
    drop(memory);
    driver.spend(Cost::SetAccess(size));
    Ok(())
}

pub fn access(driver: &Driver, out: Ptr<u64>, location: Ptr<Location>, address: u64) -> Outcome {
    let gpu = driver.gpu_at(location.get()?)?;
    let (region, _) = driver
        .locate(address)
        .filter(|(_, facts)| facts.kind == table::kind::VMM)
        .ok_or(INVALID_VALUE)?;
    out.set(region.access().flags(gpu).into())
}
