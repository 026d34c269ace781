//! Virtual memory management: chunks of physical memory, mapped side by side.

mod range;
mod walk;

use std::ops::Range;
use std::sync::OnceLock;

pub use range::AddressRange;
pub use walk::{Span, chunk_at, end_of_chunks, is_vmm, walk};

use crate::Result;
use crate::ctx::{self, Context};
use crate::driver::{self, ChunkProperties, OsHandle, RawChunk};

/// One reference to a chunk.
struct Chunk(RawChunk);

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: this value is one create, retain or import.
        ctx::release("a VMM handle", || unsafe { driver::chunk_release(self.0) });
    }
}

/// Exports the chunk that is mapped at `ptr`.
pub fn export(ptr: u64, fabric: bool) -> Result<OsHandle> {
    let chunk = Chunk(driver::chunk_retain(ptr)?);
    driver::chunk_export(chunk.0, fabric)
}

/// Fails if the driver does not make chunks with these handle types.
pub fn try_chunk(context: &Context, handle_types: u32) -> Result<()> {
    let _relaxed = ctx::RelaxedCapture::new()?;
    let properties = ChunkProperties::new(context.device, handle_types, false);
    let len = driver::granularity(&properties, false)?;
    driver::chunk_create(len, &properties).map(|chunk| drop(Chunk(chunk)))
}

/// Gives a device access to the chunks of this process's own that are now in `range`.
pub fn give_own_access(mut range: Range<u64>, context: &Context) -> Result<()> {
    let granule = granule(context.ordinal)?;
    while !range.is_empty() {
        let len = end_of_chunks(&range)? - range.start;
        if len > 0 {
            driver::set_access(range.start, len, context.device, false)?;
        }
        range.start += len.max(granule);
    }
    Ok(())
}

/// The size that every chunk's size and address are multiples of.
pub fn granule(device: usize) -> Result<u64> {
    static KNOWN: OnceLock<u64> = OnceLock::new();
    if let Some(known) = KNOWN.get() {
        return Ok(*known);
    }
    let properties = ChunkProperties::new(driver::device(device)?, 0, false);
    let found = driver::granularity(&properties, false)?.max(1) as u64;
    Ok(*KNOWN.get_or_init(|| found))
}

/// Addresses that are set aside. Whoever maps chunks there unmaps them before it is dropped.
pub struct Reservation {
    pub ptr: u64,
    pub len: u64,
}

impl Reservation {
    pub fn new(len: u64) -> Result<Self> {
        Ok(Self { ptr: driver::address_reserve(len)?, len })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this value owns the reservation, and nothing is mapped in it.
        ctx::release("a VMM reservation", || unsafe { driver::address_free(self.ptr, self.len) });
    }
}
