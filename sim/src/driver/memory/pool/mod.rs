//! Memory pools, and allocating from them.

mod attributes;
mod sharing;

use std::collections::{HashMap, HashSet};

use self::attributes::Attributes;
pub use self::sharing::{SharingCall, export, export_pointer, import, import_pointer};
use super::table::{self, Access, Facts};
use super::{Memory, Parent, grant};
use crate::abi::{
    AccessDesc, INVALID_DEVICE, INVALID_VALUE, Location, NOT_SUPPORTED, Outcome, PoolProps, Ptr,
    require,
};
use crate::driver::Driver;
use crate::machine::layout::{Description, Reference, kind};
use crate::machine::store::Hold;

const PINNED: u32 = 1;
const READ_WRITE: u32 = 3;
const HANDLE_BASE: u64 = 0x5000_0000_0000;

#[derive(Default)]
pub struct Pools {
    pools: HashMap<u64, Pool>,
    pools_made: u64,
    imported: HashMap<Reference, u64>,
    /// By device ordinal.
    defaults: Vec<u64>,
    currents: Vec<u64>,
}

#[derive(Default)]
struct Pool {
    gpu: usize,
    ordinal: usize,
    /// A default pool has none.
    record: Option<Hold>,
    is_imported: bool,
    is_exported: bool,
    dies_with: u64,
    access: Access,
    /// How often it has been made or imported, less its destroys. At zero it stays only for its members.
    references: u64,
    /// The regions of its allocations or imported pointers.
    members: HashSet<u32>,
    attributes: Attributes,
}

impl Pool {
    fn on(gpu: usize, ordinal: usize, record: Option<Hold>) -> Self {
        Self {
            gpu,
            ordinal,
            record,
            access: Access::default().with_flags(gpu, READ_WRITE),
            references: 1,
            ..Self::default()
        }
    }

    fn facts(&self, handle: u64) -> Facts {
        let handle_types =
            self.record.as_ref().map_or(0, |record| record.description().handle_types);
        Facts {
            kind: table::kind::POOL,
            pool: handle,
            ordinal: self.ordinal as u64,
            handle_types,
            dies_with: self.dies_with,
            ..Facts::default()
        }
    }

    /// The record of a pool that this process made with a handle type.
    fn exportable(&self) -> Outcome<&Hold> {
        self.record
            .as_ref()
            .filter(|record| !self.is_imported && record.description().handle_types != 0)
            .ok_or(INVALID_VALUE)
    }
}

impl Pools {
    pub fn new(gpus: &[usize]) -> Self {
        let mut pools = Self::default();
        pools.defaults = gpus
            .iter()
            .enumerate()
            .map(|(ordinal, &gpu)| pools.add(Pool::on(gpu, ordinal, None)))
            .collect();
        pools.currents = pools.defaults.clone();
        pools
    }

    fn add(&mut self, pool: Pool) -> u64 {
        self.pools_made += 1;
        let handle = HANDLE_BASE + self.pools_made * 16;
        self.pools.insert(handle, pool);
        handle
    }

    fn get(&mut self, driver: &Driver, handle: u64) -> Outcome<&mut Pool> {
        let pool = self.pools.get_mut(&handle).filter(|pool| pool.references > 0);
        pool.ok_or_else(|| {
            driver.misuse(
                INVALID_VALUE,
                format_args!("used {handle:#x}, which is no pool, or was destroyed already"),
            )
        })
    }

    fn remove_if_unused(&mut self, handle: u64) -> bool {
        let is_unused = self
            .pools
            .get(&handle)
            .is_some_and(|pool| pool.references == 0 && pool.members.is_empty());
        is_unused && self.pools.remove(&handle).is_some()
    }

    /// The [`Description::pool`] of what `parent` allocates, if that can be exported.
    pub(super) fn shared_as(&self, parent: Parent) -> Option<u64> {
        match parent {
            Parent::Context(_) => Some(0),
            Parent::Pool(handle) => Some(self.pools.get(&handle)?.exportable().ok()?.reference.0),
        }
    }

    /// Tells whether the pool has gone with it, as a destroyed one does with its last member.
    pub fn remove_member(&mut self, handle: u64, region: u32) -> bool {
        self.pools.entry(handle).and_modify(|pool| {
            pool.members.remove(&region);
            pool.attributes.count_free(region);
        });
        self.remove_if_unused(handle)
    }
}

pub fn create(driver: &'static Driver, out: Ptr<u64>, properties: Ptr<PoolProps>) -> Outcome {
    let PoolProps { kind, handle_types, location } = properties.get()?;
    require(kind == PINNED && !out.is_null(), INVALID_VALUE)?;
    let gpu = driver.gpu_at(location)?;
    driver.check_handle_types(handle_types)?;
    let record = driver.store.create(Description {
        kind: kind::POOL,
        gpu: gpu as u64,
        handle_types: handle_types.into(),
        ..Description::default()
    })?;
    driver.resources().pools.add(1);
    out.set(driver.memory().pools.add(Pool::on(gpu, location.id as usize, Some(record))))
}

pub fn destroy(driver: &Driver, handle: u64) -> Outcome {
    let pools = &mut driver.memory().pools;
    let pool = pools.get(driver, handle)?;
    let (record, ordinal) = (pool.record.as_ref().ok_or(INVALID_VALUE)?.reference, pool.ordinal);
    pool.references -= 1;
    if pool.is_imported { &driver.resources().imported_pools } else { &driver.resources().pools }
        .sub(1);
    if pool.is_imported && pool.references == 0 {
        pools.imported.remove(&record);
    }
    if pools.currents[ordinal] == handle {
        pools.currents[ordinal] = pools.defaults[ordinal];
    }
    pools.remove_if_unused(handle);
    Ok(())
}

pub fn default_of_device(driver: &Driver, out: Ptr<u64>, device: i32) -> Outcome {
    out.set(*driver.memory().pools.defaults.get(device as usize).ok_or(INVALID_DEVICE)?)
}

pub fn current_of_device(driver: &Driver, out: Ptr<u64>, device: i32) -> Outcome {
    out.set(*driver.memory().pools.currents.get(device as usize).ok_or(INVALID_DEVICE)?)
}

pub fn set_current_of_device(driver: &Driver, device: i32, handle: u64) -> Outcome {
    let (gpu, pools) = (driver.gpu(device)?, &mut driver.memory().pools);
    let pool = pools.get(driver, handle)?;
    require(pool.gpu == gpu && !pool.is_imported, INVALID_VALUE)?;
    pools.currents[device as usize] = handle;
    Ok(())
}

pub fn set_access(driver: &Driver, handle: u64, grants: Ptr<AccessDesc>, count: usize) -> Outcome {
    let pools = &mut driver.memory().pools;
    let pool = pools.get(driver, handle)?;
    let access = grant(driver, pool.access, pool.gpu as u64, grants.slice(count)?)?;
    require(access.flags(pool.gpu) == READ_WRITE, INVALID_DEVICE)?;
    if std::mem::replace(&mut pool.access, access).0 != access.0 {
        pool.members.iter().for_each(|&region| driver.table.region(region).set_access(access));
    }
    Ok(())
}

pub fn access(driver: &Driver, out: Ptr<u32>, handle: u64, location: Ptr<Location>) -> Outcome {
    let gpu = driver.gpu_at(location.get()?)?;
    out.set(driver.memory().pools.get(driver, handle)?.access.flags(gpu))
}

pub fn attribute(driver: &Driver, handle: u64, attribute: u32, out: Ptr<u8>) -> Outcome {
    driver.memory().pools.get(driver, handle)?.attributes.get(attribute, out)
}

pub fn set_attribute(driver: &Driver, handle: u64, attribute: u32, value: Ptr<u8>) -> Outcome {
    driver.memory().pools.get(driver, handle)?.attributes.set(attribute, value)
}

pub fn trim(driver: &Driver, handle: u64, _keep: u64) -> Outcome {
    driver.memory().pools.get(driver, handle).map(drop)
}

impl Memory {
    fn add_member(&mut self, driver: &Driver, handle: u64, address: u64) -> Outcome<u64> {
        self.pools.get(driver, handle)?.members.insert(driver.table.index_at(address).unwrap_or(0));
        Ok(address)
    }
}

pub fn allocate(
    driver: &'static Driver,
    out: Ptr<u64>,
    size: u64,
    handle: u64,
    stream: u64,
) -> Outcome {
    require(!driver.stream_ref(stream)?.is_capturing(), NOT_SUPPORTED)?;
    let mut memory = driver.memory();
    let pool = memory.pools.get(driver, handle)?;
    require(!pool.is_imported && !out.is_null(), INVALID_VALUE)?;
    if size == 0 {
        return out.set(0);
    }
    let (gpu, facts, access) = (pool.gpu, Facts { size, ..pool.facts(handle) }, pool.access);
    let address = memory.allocate(driver, Parent::Pool(handle), gpu, facts, access)?;
    let region = driver.table.index_at(address).unwrap_or(0);
    memory.pools.get(driver, handle)?.attributes.count_allocation(region, size);
    out.set(memory.add_member(driver, handle, address)?)
}

pub fn allocate_from_current(
    driver: &'static Driver,
    out: Ptr<u64>,
    size: u64,
    stream: u64,
) -> Outcome {
    let ordinal = driver.stream_ref(stream)?.context.ordinal();
    let pool = driver.memory().pools.currents[ordinal];
    allocate(driver, out, size, pool, stream)
}
