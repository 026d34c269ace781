//! Other processes' allocations, opened by legacy handle or as pool pointers.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;

use super::space::{Placement, SMALL};
use super::table::{Access, Facts};
use super::{Memory, Parent};
use crate::abi::{INVALID_HANDLE, INVALID_VALUE, Opaque, Outcome, require};
use crate::controls::resources::Counter;
use crate::driver::Driver;
use crate::machine::layout::{Description, Reference, kind};
use crate::machine::store::Hold;

/// A device ordinal for a legacy import, or a pool's handle, which is far larger.
pub type Scope = u64;

#[derive(Default)]
pub struct Imports {
    by_address: HashMap<u64, Import>,
    by_share: HashMap<(Scope, Reference), u64>,
    /// Imports by their exporter and their address there.
    by_origin: BTreeMap<(Scope, u64, u64), u64>,
    /// The window through which neighbours in one block are seen.
    windows: HashMap<(Parent, u64), u64>,
}

pub struct Import {
    pub opens: u64,
    pub(super) parent: Parent,
    pub(super) scope: Scope,
    placement: Placement,
    share: Hold,
}

impl Imports {
    pub(super) fn of(&self, parent: Parent) -> Vec<Placement> {
        self.by_address
            .values()
            .filter(|import| import.parent == parent)
            .map(|import| import.placement)
            .collect()
    }

    pub(super) fn parent(&self, address: u64) -> Option<Parent> {
        self.by_address.get(&address).map(|import| import.parent)
    }

    pub fn get_mut(&mut self, address: u64) -> Option<&mut Import> {
        self.by_address.get_mut(&address)
    }

    pub fn find(&self, scope: Scope, share: &Hold) -> Option<u64> {
        self.by_share.get(&(scope, share.reference)).copied()
    }

    /// What a handle opens: its allocation if that is open here, or else whatever lies at its address
    /// in the exporter now.
    pub fn resolve(&self, driver: &'static Driver, scope: Scope, handle: Opaque) -> Outcome<Hold> {
        let [alias, share] =
            driver.store.split_handle(handle)?.map(|half| driver.store.hold_opaque(half));
        let alias = alias?;
        require(alias.description().kind == kind::ALIAS, INVALID_VALUE)?;
        let latest = || {
            let target = Reference(alias.record().target.load(SeqCst));
            driver.store.hold(target).filter(|share| !share.is_withdrawn())
        };
        share
            .ok()
            .filter(|share| self.find(scope, share).is_some())
            .or_else(latest)
            .ok_or(INVALID_VALUE)
    }

    /// Hands the import of a freed allocation to `share`, if that has the same address and memory.
    pub fn inherit(&mut self, scope: Scope, share: &Hold) -> Option<u64> {
        let new = share.description();
        let address = *self.by_origin.get(&(scope, new.creator, new.address))?;
        let import = self.by_address.get_mut(&address)?;
        let old = import.share.description();
        ((old.block, old.offset, old.size) == (new.block, new.offset, new.size)).then(|| {
            self.by_share.remove(&(scope, import.share.reference));
            self.by_share.insert((scope, share.reference), address);
            import.share = share.clone();
            address
        })
    }

    /// An open legacy import that lay, in the exporter, where `share` lies.
    pub fn overlapping(&self, scope: Scope, share: &Description) -> Option<u64> {
        let before_end =
            (scope, share.creator, 0)..(scope, share.creator, share.address + share.size);
        let (&(_, _, start), address) = self.by_origin.range(before_end).next_back()?;
        (start + self.by_address[address].placement.size > share.address).then_some(*address)
    }
}

fn counter(driver: &Driver, parent: Parent) -> &Counter {
    match parent {
        Parent::Context(_) => &driver.resources().legacy_mappings,
        Parent::Pool(_) => &driver.resources().imported_pool_pointers,
    }
}

impl Memory {
    pub(super) fn open_import(
        &mut self,
        driver: &'static Driver,
        share: Hold,
        parent: Parent,
        scope: Scope,
        facts: Facts,
        access: Access,
    ) -> Outcome<u64> {
        let Description { block, offset, size, creator, address: origin, .. } = share.description();
        let is_small = size <= SMALL;
        let neighbours = self.imports.windows.get(&(parent, block)).copied();
        let window = match neighbours
            .filter(|window| is_small && driver.table.is_vacant(window + offset, size))
        {
            Some(window) => window,
            None => self.space.open_window(
                driver,
                driver.store.hold(Reference(block)).ok_or(INVALID_HANDLE)?,
                is_small,
            )?,
        };
        let placement = self.space.place(
            driver,
            window,
            offset,
            Facts { size, is_import: 1, ..facts },
            access,
        )?;
        let (imports, address) = (&mut self.imports, placement.address);
        if is_small {
            imports.windows.insert((parent, block), window);
        }
        imports.by_origin.insert((scope, creator, origin), address);
        imports.by_share.insert((scope, share.reference), address);
        imports.by_address.insert(address, Import { opens: 1, parent, placement, scope, share });
        counter(driver, parent).add(1);
        Ok(address)
    }

    pub(super) fn close_import(&mut self, driver: &Driver, address: u64, verb: &str) {
        let imports = &mut self.imports;
        let Some(Import { parent, placement, scope, share, .. }) =
            imports.by_address.remove(&address)
        else {
            return;
        };
        let Description { block, creator, address: origin, .. } = share.description();
        imports.by_share.remove(&(scope, share.reference));
        if imports.by_origin.get(&(scope, creator, origin)) == Some(&address) {
            imports.by_origin.remove(&(scope, creator, origin));
        }
        if self.space.unplace(driver, placement, verb)
            && imports.windows.get(&(parent, block)) == Some(&placement.window)
        {
            imports.windows.remove(&(parent, block));
        }
        if let Parent::Pool(pool) = parent {
            self.pools.remove_member(pool, placement.region);
        }
        counter(driver, parent).sub(1);
    }
}
