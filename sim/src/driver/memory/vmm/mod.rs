//! Virtual memory management: its tables, and the calls on physical handles.

mod mapping;

use std::collections::{BTreeMap, HashMap};

pub use self::mapping::{access, free_addresses, map, reserve, set_access, unmap};
use super::{Shareable, export_shareable, import_shareable, new_block};
use crate::abi::{AllocationProp, INVALID_VALUE, Location, Outcome, Ptr, require};
use crate::driver::Driver;
use crate::machine::layout::{Description, PAGE, kind};

const PINNED: u32 = 1;
const HANDLE_BASE: u64 = 0x4000_0000_0000;

#[derive(Default)]
pub struct Vmm {
    handles: HashMap<u64, Physical>,
    handles_made: u64,
    /// Sizes by address.
    reservations: BTreeMap<u64, u64>,
    chunks: BTreeMap<u64, Chunk>,
}

struct Physical {
    block: Shareable,
    references: u64,
    mappings: u64,
}

#[derive(Clone, Copy)]
struct Chunk {
    start: u64,
    size: u64,
    handle: u64,
    region: u32,
}

impl Vmm {
    fn add(&mut self, driver: &Driver, block: Shareable) -> u64 {
        self.handles_made += 1;
        let handle = HANDLE_BASE + self.handles_made * 16;
        self.handles.insert(handle, Physical { block, references: 1, mappings: 0 });
        driver.resources().vmm_handles.add(1);
        handle
    }

    fn physical(&mut self, driver: &Driver, handle: u64) -> Outcome<&mut Physical> {
        let physical = self.handles.get_mut(&handle).filter(|physical| physical.references > 0);
        physical.ok_or_else(|| {
            driver.misuse(
                INVALID_VALUE,
                format_args!("used {handle:#x}, which is no VMM handle, or was released already"),
            )
        })
    }

    /// Changes a handle's counts, and lets its memory go when both are zero.
    fn update(&mut self, handle: u64, change: impl FnOnce(&mut Physical)) {
        if let Some(physical) = self.handles.get_mut(&handle) {
            change(physical);
            if physical.references == 0 && physical.mappings == 0 {
                self.handles.remove(&handle);
            }
        }
    }

    /// The start and size of the reservation that holds `address`.
    pub(super) fn reservation_at(&self, address: u64) -> Option<(u64, u64)> {
        let (&start, &size) = self.reservations.range(..=address).next_back()?;
        (address - start < size).then_some((start, size))
    }

    /// The chunks that make up exactly this range.
    fn chunks_of(&self, address: u64, size: u64) -> Option<Vec<Chunk>> {
        let end = address.checked_add(size)?;
        let chunks: Vec<Chunk> = self.chunks.range(address..end).map(|(_, &chunk)| chunk).collect();
        let reached = chunks
            .iter()
            .try_fold(address, |next, chunk| (chunk.start == next).then_some(next + chunk.size))?;
        (size != 0 && reached == end).then_some(chunks)
    }
}

fn gpu_of(driver: &Driver, properties: &AllocationProp) -> Outcome<usize> {
    require(properties.kind == PINNED, INVALID_VALUE)?;
    driver.gpu_at(properties.location)
}

pub fn granularity(
    driver: &Driver,
    out: Ptr<u64>,
    properties: Ptr<AllocationProp>,
    option: u32,
) -> Outcome {
    let properties = properties.get()?;
    if (properties.kind, properties.location.kind) != (0, 0) {
        gpu_of(driver, &properties)?;
    }
    require(option <= 1, INVALID_VALUE)?;
    out.set(PAGE)
}

pub fn create(
    driver: &'static Driver,
    out: Ptr<u64>,
    size: u64,
    properties: Ptr<AllocationProp>,
    flags: u64,
) -> Outcome {
    let properties = properties.get()?;
    let gpu = gpu_of(driver, &properties)? as u64;
    require(size != 0 && size.is_multiple_of(PAGE) && flags == 0 && !out.is_null(), INVALID_VALUE)?;
    driver.check_handle_types(properties.handle_types)?;
    let (handle_types, rdma) = (properties.handle_types.into(), properties.rdma.into());
    let hold =
        new_block(driver, Description { gpu, size, handle_types, rdma, ..Description::default() })?;
    out.set(
        driver.memory().vmm.add(
            driver,
            Shareable { hold, ordinal: properties.location.id as usize, dies_with: 0 },
        ),
    )
}

pub fn release(driver: &Driver, handle: u64) -> Outcome {
    let vmm = &mut driver.memory().vmm;
    vmm.physical(driver, handle)?;
    vmm.update(handle, |physical| physical.references -= 1);
    driver.resources().vmm_handles.sub(1);
    Ok(())
}

pub fn retain(driver: &Driver, out: Ptr<u64>, address: u64) -> Outcome {
    let vmm = &mut driver.memory().vmm;
    let handle = driver
        .facts(address)
        .and_then(|facts| vmm.chunks.get(&facts.start))
        .ok_or(INVALID_VALUE)?
        .handle;
    out.set(handle)?;
    vmm.update(handle, |physical| physical.references += 1);
    driver.resources().vmm_handles.add(1);
    Ok(())
}

pub fn properties(driver: &Driver, out: Ptr<AllocationProp>, handle: u64) -> Outcome {
    let vmm = &mut driver.memory().vmm;
    let block = &vmm.physical(driver, handle)?.block;
    let description = block.hold.description();
    out.set(AllocationProp {
        kind: PINNED,
        handle_types: description.handle_types as u32,
        location: Location { kind: Location::DEVICE, id: block.ordinal as i32 },
        win32: 0,
        compression: 0,
        rdma: description.rdma as u8,
        reserved: [0; 6],
    })
}

pub fn export(driver: &Driver, out: Ptr<u8>, handle: u64, handle_type: u32, flags: u64) -> Outcome {
    export_shareable(
        &driver.memory().vmm.physical(driver, handle)?.block.hold,
        out,
        handle_type,
        flags,
    )
}

pub fn import(
    driver: &'static Driver,
    out: Ptr<u64>,
    shareable: Ptr<u8>,
    handle_type: u32,
) -> Outcome {
    out.check()?;
    let block = import_shareable(driver, shareable, handle_type, kind::BLOCK)?;
    out.set(driver.memory().vmm.add(driver, block))
}
