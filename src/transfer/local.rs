//! Checks the local side of blocks, at one driver query for each allocation.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cache::MappedRange;
use crate::ctx::{Context, Current};
use crate::driver::PointerRange;
use crate::error::push;
use crate::{DriverCode, Error, Result, driver, export};

/// The local memory that a transfer has been found to use.
#[derive(Debug, Default)]
pub struct Locals {
    /// Most transfers have one allocation, and then the map stays empty.
    first: Option<Extent>,
    /// By start.
    others: BTreeMap<u64, Extent>,
    /// The last VMM reservation that was met.
    reservation: Range<u64>,
    /// The start of each VMM chunk in use, and of its reservation. A `SharedBuffer`'s are left out.
    chunks: Vec<(u64, u64)>,
    /// The reservations that are mappings of a peer's memory.
    pub mappings: Vec<MappedRange>,
    kernel_reaches: Option<bool>,
}

/// An allocation, or VMM chunks side by side: a range that one copy may span.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    start: u64,
    end: u64,
    /// The base of the allocation or the VMM reservation.
    owner: u64,
    /// Whether it is made of [`Locals::chunks`].
    is_chunked: bool,
}

impl Extent {
    /// `None` for VMM memory, and for an address that is not CUDA's.
    #[inline(always)]
    pub fn of_plain(found: &PointerRange) -> Option<Self> {
        (found.has_context || found.in_pool).then(|| Self::of_whole(found))
    }

    #[inline(always)]
    fn of_whole(&PointerRange { base, len, .. }: &PointerRange) -> Self {
        Self { start: base, end: base + len, owner: base, is_chunked: false }
    }

    /// `len` is not zero.
    #[inline(always)]
    pub fn holds(&self, ptr: u64, len: u64) -> bool {
        (self.start..self.end).contains(&ptr) && len <= self.end - ptr
    }
}

impl Locals {
    #[inline]
    pub fn clear(&mut self) {
        (self.first, self.reservation, self.kernel_reaches) = (None, 0..0, None);
        if !self.others.is_empty() {
            self.others.clear();
        }
        self.chunks.clear();
        if !self.mappings.is_empty() {
            self.mappings.clear();
        }
    }

    /// Fails if an engine has dropped the pages since, as it does to sleep. The driver would take such an
    /// address for host memory. One query for each chunk.
    #[inline]
    pub fn check_still_mapped(&self) -> Result<()> {
        for &(ptr, _) in &self.chunks {
            if driver::buffer_id(ptr)? == 0 {
                return Err(Error::LocalUnmapped { ptr });
            }
        }
        Ok(())
    }

    /// Asks now all that [`Locals::reuse`] hands on. Such memory stays mapped or sleeps as a whole, so
    /// one chunk stands for each reservation from now on.
    pub fn prepare_for_reuse(&mut self, device: usize) -> Result<()> {
        self.kernel_reaches(device)?;
        self.chunks.sort_unstable();
        self.chunks.dedup_by_key(|(_, reservation)| *reservation);
        Ok(())
    }

    /// Takes what a post needs from memory that has been checked before.
    pub fn reuse(&mut self, checked: &Self) {
        self.kernel_reaches = checked.kernel_reaches;
        self.chunks.clone_from(&checked.chunks);
        self.mappings.clone_from(&checked.mappings);
    }

    /// Whether it has any of these addresses.
    #[inline(always)]
    pub fn overlaps(&self, range: Range<u64>) -> bool {
        let overlaps = |extent: &Extent| extent.start < range.end && range.start < extent.end;
        let last_other = || self.others.range(..range.end).next_back().map(|(_, extent)| extent);
        self.first.as_ref().is_some_and(overlaps)
            || (!self.others.is_empty() && last_other().is_some_and(overlaps))
    }

    /// Whether kernels on `device` can read and write all of it.
    pub fn kernel_reaches(&mut self, device: usize) -> Result<bool> {
        if let Some(known) = self.kernel_reaches {
            return Ok(known);
        }
        let context = Context::of(device)?;
        let _entered = context.enter()?;
        // Each chunk has its own access rights.
        let whole = self.first.iter().chain(self.others.values()).filter(|it| !it.is_chunked);
        let mut starts =
            whole.map(|it| it.start).chain(self.chunks.iter().map(|(start, _)| *start));
        let reaches = starts.all(|start| driver::kernels_reach(start).unwrap_or(false));
        Ok(*self.kernel_reaches.insert(reaches))
    }

    /// The extent that holds `len` bytes at `ptr`, or why there is none.
    #[inline(always)]
    pub fn find(
        &mut self,
        ptr: u64,
        len: u64,
        device: usize,
    ) -> Result<Result<Range<u64>, String>> {
        if self.first.is_none() {
            let found = driver::pointer_range(ptr)?;
            if let Some(extent) = Extent::of_plain(&found).filter(|it| it.holds(ptr, len)) {
                self.first = Some(extent);
                return Ok(Ok(extent.start..extent.end));
            }
            self.add(&found, ptr, device)?;
        }
        self.search(ptr, len, device)
    }

    #[inline(never)]
    fn search(&mut self, ptr: u64, len: u64, device: usize) -> Result<Result<Range<u64>, String>> {
        let Some(mut extent) = self.around(ptr, device)? else {
            return Ok(Err(not_cuda(ptr)));
        };
        while len > extent.end - ptr {
            match self.around(extent.end, device)? {
                Some(next) if next.owner == extent.owner => extent.end = next.end,
                _ => return Ok(Err(overrun(ptr, len, extent.end))),
            }
        }
        Ok(Ok(extent.start..extent.end))
    }

    #[inline]
    fn around(&mut self, ptr: u64, device: usize) -> Result<Option<Extent>> {
        let holds = |extent: &Extent| extent.holds(ptr, 1);
        if self.first.is_some() {
            let before = || self.others.range(..=ptr).next_back().map(|(_, extent)| *extent);
            if let Some(known) = self.first.filter(holds).or_else(|| before().filter(holds)) {
                return Ok(Some(known));
            }
            if self.reservation.contains(&ptr) {
                return self.add_chunk(ptr, self.reservation.start, device);
            }
        }
        self.add(&driver::pointer_range(ptr)?, ptr, device)
    }

    /// Adds what the driver has `found` around `ptr`.
    pub fn add(&mut self, found: &PointerRange, ptr: u64, device: usize) -> Result<Option<Extent>> {
        let extent = Extent::of_whole(found);
        let is_vmm = found.len != 0 && Extent::of_plain(found).is_none();
        if is_vmm && !export::is_in_vmm_buffer(found.base) {
            self.reservation = extent.start..extent.end;
            return self.add_chunk(ptr, found.base, device);
        }
        match self.first {
            _ if !extent.holds(ptr, 1) => return Ok(None),
            None => self.first = Some(extent),
            Some(_) => _ = self.others.insert(extent.start, extent),
        }
        Ok(Some(extent))
    }

    /// Of VMM memory the first query gives only the reservation, which may have holes.
    #[inline(never)]
    fn add_chunk(&mut self, ptr: u64, owner: u64, device: usize) -> Result<Option<Extent>> {
        // The driver finds only the chunks that the current context can use.
        let _current = Current::new(Context::of(device)?.raw)?;
        let (start, len) = match driver::address_range(ptr) {
            Err(error) if error.driver_code() == Some(DriverCode::NOT_FOUND) => return Ok(None),
            found => found?,
        };
        let mut extent = Extent { start, end: start + len, owner, is_chunked: true };
        self.others.extend(self.first.take().map(|first| (first.start, first)));
        if self.others.range(self.reservation.clone()).next().is_none() {
            self.mappings.extend(MappedRange::at(owner));
        }
        push(&mut self.chunks, (start, owner))?;
        // Joined to its neighbours, so that blocks all over a segment soon need no search.
        if let Some((_, &before)) = self.others.range(..start).next_back()
            && (before.end, before.owner) == (start, owner)
        {
            self.others.remove(&before.start);
            extent.start = before.start;
        }
        if let Some(&after) = self.others.get(&extent.end).filter(|after| after.owner == owner) {
            self.others.remove(&after.start);
            extent.end = after.end;
        }
        self.first = Some(extent);
        Ok(Some(extent))
    }
}

#[cold]
fn not_cuda(ptr: u64) -> String {
    format!(
        "{ptr:#x} is neither device memory nor pinned host memory; it may have been freed, and \
         ordinary host memory must be pinned first"
    )
}

#[cold]
fn overrun(ptr: u64, len: u64, end: u64) -> String {
    format!("{len} bytes at {ptr:#x} run past the end of the local allocation, at {end:#x}")
}
