//! The address space: handing out device addresses and putting memory behind them.

use std::collections::HashMap;

use super::table::{Access, FINE_TABLES, Facts, PAGES, REGIONS, kind};
use crate::abi::{OUT_OF_MEMORY, Outcome};
use crate::driver::Driver;
use crate::extents::Extents;
use crate::machine::layout::PAGE;
use crate::machine::store::Hold;

/// Allocations up to this size share a block.
pub const SMALL: u64 = PAGE / 2;

pub struct Space {
    pages: Extents,
    regions: Extents,
    fine_tables: Extents,
    last_buffer_id: u64,
    windows: HashMap<u64, Window>,
}

/// A whole block at some device address, shared by the allocations inside it.
struct Window {
    block: Hold,
    fine_table: Option<u32>,
    users: usize,
}

/// An allocation or import that is visible through a window.
#[derive(Clone, Copy)]
pub struct Placement {
    pub window: u64,
    pub region: u32,
    pub address: u64,
    pub size: u64,
}

fn extents(start: u64, end: u64) -> Extents {
    let mut extents = Extents::default();
    extents.give(start, end - start);
    extents
}

impl Space {
    pub fn new() -> Self {
        Self {
            pages: extents(0, PAGES),
            regions: extents(1, REGIONS.into()),
            fine_tables: extents(0, FINE_TABLES.into()),
            last_buffer_id: 0,
            windows: HashMap::new(),
        }
    }

    pub fn reserve(&mut self, driver: &Driver, size: u64, alignment: u64) -> Outcome<u64> {
        let (pages, slack) = (size.div_ceil(PAGE), alignment.max(PAGE) / PAGE - 1);
        let first = self.pages.take(pages + slack).ok_or(OUT_OF_MEMORY)?;
        if first + pages + slack > driver.table.pages {
            self.pages.give(first, pages + slack);
            return Err(OUT_OF_MEMORY);
        }
        let address = (driver.table.base + first * PAGE).next_multiple_of(alignment.max(PAGE));
        let skipped = (address - driver.table.base) / PAGE - first;
        self.pages.give(first, skipped);
        self.pages.give(first + skipped + pages, slack - skipped);
        Ok(address)
    }

    pub fn unreserve(&mut self, driver: &Driver, address: u64, size: u64) {
        self.pages.give((address - driver.table.base) / PAGE, size.div_ceil(PAGE));
    }

    /// Makes a region under a new buffer id.
    pub fn add_region(&mut self, driver: &Driver, facts: Facts, access: Access) -> Outcome<u32> {
        let index = self.regions.take(1).ok_or(OUT_OF_MEMORY)? as u32;
        self.last_buffer_id += 1;
        driver
            .table
            .region(index)
            .publish(&Facts { buffer_id: self.last_buffer_id, ..facts }, access);
        if facts.kind < kind::HOST {
            driver.table.set(facts.start, facts.size, index);
        }
        Ok(index)
    }

    /// Ends a region, and tells whether it was idle. If not, `verb` begins the report of the misuse.
    pub fn remove_region(&mut self, driver: &Driver, index: u32, verb: &str) -> bool {
        let region = driver.table.region(index);
        let Facts { start, size, kind, .. } = region.facts.load();
        if kind < kind::HOST {
            driver.table.set(start, size, 0);
        }
        let busy = region.withdraw();
        match busy {
            // The work keeps the region's count, so the region is not used again.
            true => driver.link.violation(format_args!(
                "{verb} {start:#x} under a queued or running copy or kernel"
            )),
            false => self.regions.give(index.into(), 1),
        }
        !busy
    }

    /// Opens a window, which the first [`Self::unplace`] that leaves it empty closes.
    pub fn open_window(&mut self, driver: &Driver, block: Hold, divided: bool) -> Outcome<u64> {
        let size = block.description().size;
        let address = self.reserve(driver, size, PAGE)?;
        let fine_table = divided
            .then(|| self.fine_tables.take(1).map(|index| index as u32).ok_or(OUT_OF_MEMORY))
            .transpose();
        let fine_table = fine_table.inspect_err(|_| self.unreserve(driver, address, size))?;
        driver.table.divide(address, fine_table);
        self.windows.insert(address, Window { block, fine_table, users: 0 });
        Ok(address)
    }

    pub fn block(&self, window: u64) -> &Hold {
        &self.windows[&window].block
    }

    /// Shows `facts.size` bytes at `offset` in a window.
    pub fn place(
        &mut self,
        driver: &Driver,
        window: u64,
        offset: u64,
        facts: Facts,
        access: Access,
    ) -> Outcome<Placement> {
        let (block, address, size) = (self.block(window), window + offset, facts.size);
        let facts = Facts {
            start: address,
            bytes: block.bytes() + offset,
            range_start: address,
            range_size: size,
            block_start: window,
            block_size: block.description().size,
            block_id: block.reference.0,
            ..facts
        };
        let region = self.add_region(driver, facts, access)?;
        self.windows.entry(window).and_modify(|window| window.users += 1);
        Ok(Placement { window, region, address, size })
    }

    /// Tells whether that closed the window.
    pub fn unplace(&mut self, driver: &Driver, placement: Placement, verb: &str) -> bool {
        self.remove_region(driver, placement.region, verb);
        let window =
            self.windows.get_mut(&placement.window).expect("a placement keeps its window open");
        window.users -= 1;
        if window.users > 0 {
            return false;
        }
        let (size, fine_table) = (window.block.description().size, window.fine_table);
        if let Some(index) = fine_table {
            driver.table.divide(placement.window, None);
            self.fine_tables.give(index.into(), 1);
        }
        self.windows.remove(&placement.window);
        self.unreserve(driver, placement.window, size);
        true
    }
}
