//! The page table: which region a device address is in, read without a lock.
//!
//! An entry names a region, or, for a page that small allocations share, a finer table.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::machine::layout::PAGE;
use crate::sys::{Atomics, Map, Sparse, atomic_struct};

/// Far from where Linux puts anything, so that every process gets the same device addresses.
const PREFERRED_BASE: usize = 0x2000_0000_0000;
pub const PAGES: u64 = 8 << 20;
/// The alignment of small allocations.
pub const GRANULE: u64 = 512;
pub const GRANULES: u64 = PAGE / GRANULE;
pub const FINE_TABLES: u32 = 1 << 18;
pub const REGIONS: u32 = 1 << 22;
const FINE: u32 = 1 << 31;

/// The values of [`Facts::kind`].
pub mod kind {
    pub const LEGACY: u64 = 1;
    pub const VMM: u64 = 2;
    pub const POOL: u64 = 3;
    pub const HOST: u64 = 4;
    pub const MANAGED: u64 = 5;
}

atomic_struct! {
    /// What is known of one allocation, import or mapped chunk.
    Facts in AtomicFacts {
        /// Never reused; zero in a region that is not in use.
        buffer_id,
        kind,
        start,
        size,
        /// Where the CPU finds the first byte.
        bytes,
        /// The allocation or reservation, which no copy may leave.
        range_start,
        range_size,
        /// The process whose death makes this memory fault, or zero.
        dies_with,
        context,
        ordinal,
        pool,
        handle_types,
        rdma,
        is_import,
        sync_memops,
        block_start,
        block_size,
        block_id,
    }
}

/// Which GPUs may read, and above them which may write.
#[derive(Clone, Copy, Default)]
pub struct Access(pub u32);

impl Access {
    pub const ALL: Self = Self(u32::MAX);

    pub fn read(gpus: u32) -> Self {
        Self(gpus)
    }

    pub fn write(gpus: u32) -> Self {
        Self(gpus << 16)
    }

    /// The `CUmemAccess_flags` of one GPU.
    pub fn flags(self, gpu: usize) -> u32 {
        (self.0 >> gpu & 1) | (self.0 >> (gpu + 16) & 1) << 1
    }

    pub fn with_flags(self, gpu: usize, flags: u32) -> Self {
        Self(self.0 & !(0x1_0001 << gpu) | ((flags & 1) | (flags >> 1 & 1) << 16) << gpu)
    }
}

#[repr(C, align(64))]
pub struct Region {
    /// Zero in a region that is not in use, such as the one that empty entries name.
    end: AtomicU64,
    access: AtomicU32,
    /// The number of [`RegionPin`]s.
    busy: AtomicU32,
    pub facts: AtomicFacts,
}

/// Marks a region as used by queued or running work.
pub struct RegionPin {
    pub region: &'static Region,
    pub buffer_id: u64,
}

impl Region {
    #[inline]
    pub fn permits(&self, address: u64, len: u64, need: Access) -> bool {
        (address.saturating_add(len) <= self.end.load(Relaxed))
            & (self.access.load(Relaxed) & need.0 == need.0)
    }

    /// A consistent copy of the facts, if the region is in use and holds `address`.
    #[inline]
    pub fn facts_at(&self, address: u64) -> Option<Facts> {
        let id = self.facts.buffer_id.load(Acquire);
        let facts = self.facts.load();
        fence(Acquire);
        let unchanged = id != 0 && self.facts.buffer_id.load(Relaxed) == id;
        (unchanged && address.wrapping_sub(facts.start) < facts.size).then_some(facts)
    }

    pub fn access(&self) -> Access {
        Access(self.access.load(Relaxed))
    }

    pub fn set_access(&self, access: Access) {
        self.access.store(access.0, Relaxed);
    }

    pub fn publish(&self, facts: &Facts, access: Access) {
        self.facts.store(&Facts { buffer_id: 0, ..*facts });
        self.set_access(access);
        self.end.store(facts.start + facts.size, Relaxed);
        self.facts.buffer_id.store(facts.buffer_id, Release);
    }

    /// Takes the region out of use, and tells whether work still needs it.
    pub fn withdraw(&self) -> bool {
        self.facts.buffer_id.store(0, SeqCst);
        self.end.store(0, Relaxed);
        fence(Release);
        self.busy.load(SeqCst) != 0
    }

    pub fn pin(&'static self, buffer_id: u64) -> RegionPin {
        self.busy.fetch_add(1, SeqCst);
        RegionPin { region: self, buffer_id }
    }
}

impl RegionPin {
    pub fn is_mapped(&self) -> bool {
        self.region.facts.buffer_id.load(SeqCst) == self.buffer_id
    }
}

impl Drop for RegionPin {
    fn drop(&mut self) {
        self.region.busy.fetch_sub(1, SeqCst);
    }
}

#[repr(C)]
struct Entries {
    pages: [AtomicU32; PAGES as usize],
    fine: [[AtomicU32; GRANULES as usize]; FINE_TABLES as usize],
    regions: [Region; REGIONS as usize],
}

// SAFETY: every field is made of atomic integers.
unsafe impl Atomics for Entries {}

/// Writers hold the lock of the process's `Memory`.
pub struct Table {
    /// The first device address.
    pub base: u64,
    /// How many pages of device addresses there are.
    pub pages: u64,
    entries: Sparse<Entries>,
    _addresses: Map,
}

impl Table {
    pub fn new(address_space: u64) -> io::Result<Self> {
        let pages = PAGES.min(address_space / PAGE);
        let addresses = Map::inaccessible(PREFERRED_BASE, ((pages + 1) * PAGE) as usize)?;
        Ok(Self {
            base: addresses.address().next_multiple_of(PAGE),
            pages,
            entries: Sparse::private()?,
            _addresses: addresses,
        })
    }

    #[inline]
    fn page(&self, address: u64) -> Option<&AtomicU32> {
        let page = address.wrapping_sub(self.base) / PAGE;
        self.entries.pages.get(page as usize).filter(|_| page < self.pages)
    }

    #[inline]
    fn fine(&self, entry: u32) -> &[AtomicU32; GRANULES as usize] {
        &self.entries.fine[(entry % FINE_TABLES) as usize]
    }

    #[inline]
    pub fn region(&self, index: u32) -> &Region {
        &self.entries.regions[(index % REGIONS) as usize]
    }

    /// The region, perhaps an unused one, at a device address; `None` for a host address.
    #[inline]
    pub fn find(&self, address: u64) -> Option<&Region> {
        self.index_at(address).map(|index| self.region(index))
    }

    #[inline]
    pub fn index_at(&self, address: u64) -> Option<u32> {
        let mut entry = self.page(address)?.load(Acquire);
        if entry & FINE != 0 {
            entry = self.fine(entry)[(address % PAGE / GRANULE) as usize].load(Acquire);
        }
        Some(entry)
    }

    /// How many blocks, from the first on, lie in one region of whole pages and are permitted.
    /// It is a loop of its own so that it runs from registers.
    #[inline(never)]
    pub fn count_permitted(&self, addresses: &[u64], lens: &[u64], need: Access) -> usize {
        let (base, entries) = (self.base, &*self.entries);
        let is_permitted = |&(&address, &len): &(&u64, &u64)| {
            let page = entries.pages.get((address.wrapping_sub(base) / PAGE) as usize);
            page.and_then(|entry| entries.regions.get(entry.load(Acquire) as usize)).is_some_and(
                |region| {
                    // The address is far from wrapping, and so is the length after this test.
                    len.wrapping_sub(1) < PAGES * PAGE
                        && address + len <= region.end.load(Relaxed)
                        && region.access().0 & need.0 == need.0
                },
            )
        };
        addresses.iter().zip(lens).take_while(is_permitted).count()
    }

    /// The entries that cover a range, which is whole pages or lies in one finely divided page.
    fn entries(&self, start: u64, size: u64) -> &[AtomicU32] {
        let page = ((start - self.base) / PAGE) as usize;
        match self.entries.pages[page].load(Relaxed) {
            entry if entry & FINE != 0 => &self.fine(entry)[(start % PAGE / GRANULE) as usize..]
                [..size.div_ceil(GRANULE) as usize],
            _ => &self.entries.pages[page..][..size.div_ceil(PAGE) as usize],
        }
    }

    pub fn is_vacant(&self, start: u64, size: u64) -> bool {
        self.entries(start, size).iter().all(|entry| entry.load(Relaxed) == 0)
    }

    /// Points a range at a region, or with zero at none.
    pub fn set(&self, start: u64, size: u64, region: u32) {
        self.entries(start, size).iter().for_each(|entry| entry.store(region, Release));
    }

    /// Gives the page at `address` a finer table, or takes it away.
    pub fn divide(&self, address: u64, fine_table: Option<u32>) {
        if let Some(entry) = self.page(address) {
            entry.store(fine_table.map_or(0, |index| index | FINE), Release);
        }
    }
}
