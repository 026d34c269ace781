//! Device memory. Changes take one short lock; copies and pointer queries read the page table.

pub mod heap;
pub mod host;
mod import;
pub mod legacy;
pub mod pointer;
pub mod pool;
mod space;
pub mod table;
pub mod vmm;

use self::heap::Heaps;
use self::import::Imports;
use self::pool::Pools;
use self::space::Space;
use self::table::Access;
use self::vmm::Vmm;
use super::Driver;
use super::context::Context;
use crate::abi::{
    AccessDesc, FABRIC, INVALID_DEVICE, INVALID_VALUE, OUT_OF_MEMORY, Outcome, POSIX_FD, Ptr,
    require,
};
use crate::machine::layout::{Description, PAGE, kind};
use crate::machine::store::Hold;

pub struct Memory {
    space: Space,
    heaps: Heaps,
    imports: Imports,
    vmm: Vmm,
    pools: Pools,
}

/// What an allocation or import belongs to, by handle.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Parent {
    Context(u64),
    Pool(u64),
}

impl Memory {
    pub fn new(gpus: &[usize]) -> Self {
        Self {
            space: Space::new(),
            heaps: Heaps::default(),
            imports: Imports::default(),
            vmm: Vmm::default(),
            pools: Pools::new(gpus),
        }
    }

    /// Ends a context's ordinary allocations and legacy imports; VMM and pool memory survive.
    pub fn drop_context(&mut self, driver: &Driver, context: &Context) {
        let parent = Parent::Context(context.handle());
        for placement in self.imports.of(parent) {
            self.close_import(driver, placement.address, "reset the context of");
        }
        for placement in self.heaps.of(parent) {
            self.free_own(driver, placement.address, "reset the context of");
        }
    }
}

/// Makes physical memory of at least `description.size` bytes.
fn new_block(driver: &'static Driver, description: Description) -> Outcome<Hold> {
    let size = description.size.checked_next_multiple_of(PAGE).ok_or(OUT_OF_MEMORY)?;
    driver.store.check_room(description.gpu as usize, size, driver.config.memory)?;
    driver.store.create(Description { kind: kind::BLOCK, size, ..description })
}

/// Applies access descriptors to memory that is on `gpu`.
fn grant(driver: &Driver, access: Access, gpu: u64, grants: &[AccessDesc]) -> Outcome<Access> {
    require(!grants.is_empty(), INVALID_VALUE)?;
    grants.iter().try_fold(access, |access, grant| {
        let user = driver.gpu_at(grant.location)?;
        require(matches!(grant.flags, 0 | 1 | 3), INVALID_VALUE)?;
        require(grant.flags == 0 || driver.config.are_peers(user, gpu as usize), INVALID_DEVICE)?;
        Ok(access.with_flags(user, grant.flags))
    })
}

/// Writes an fd or fabric handle for a VMM block or a pool.
fn export_shareable(hold: &Hold, out: Ptr<u8>, handle_type: u32, flags: u64) -> Outcome {
    out.check()?;
    require(
        flags == 0 && hold.description().handle_types & u64::from(handle_type) != 0,
        INVALID_VALUE,
    )?;
    match handle_type {
        POSIX_FD => out.cast().set(hold.to_fd()?),
        FABRIC => out.cast().set(hold.to_opaque()),
        _ => Err(INVALID_VALUE),
    }
}

/// An imported VMM block or pool.
struct Shareable {
    hold: Hold,
    ordinal: usize,
    /// See [`table::Facts::dies_with`].
    dies_with: u64,
}

/// `shareable` is the fd itself, or the address of a fabric handle.
fn import_shareable(
    driver: &'static Driver,
    shareable: Ptr<u8>,
    handle_type: u32,
    kind: u64,
) -> Outcome<Shareable> {
    driver.check_handle_types(handle_type)?;
    let hold = match handle_type {
        POSIX_FD => driver.store.hold_fd(shareable.address())?,
        FABRIC => driver.store.hold_opaque(shareable.cast().get()?)?,
        _ => return Err(INVALID_VALUE),
    };
    let description = hold.description();
    require(
        description.kind == kind && description.handle_types & u64::from(handle_type) != 0,
        INVALID_VALUE,
    )?;
    let is_visible = driver.ordinal(description.gpu as usize).is_some();
    require(is_visible || handle_type != FABRIC, INVALID_DEVICE)?;
    let faults_after_death = handle_type == FABRIC && driver.config.fabric_faults_after_death;
    Ok(Shareable {
        ordinal: driver.ordinal_of_import(description.gpu)?,
        dies_with: if faults_after_death { description.creator } else { 0 },
        hold,
    })
}
