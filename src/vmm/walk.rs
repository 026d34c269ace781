//! Finds the chunks under a range of this process's memory.

use std::ops::Range;

use smallvec::SmallVec;
use zerocopy::{Immutable, IntoBytes};

use super::Chunk;
use crate::ctx::{Context, Current};
use crate::driver::{self, PointerInfo, RawContext, RawPool};
use crate::handle::MAX_CHUNKS;
use crate::{DriverCode, Error, Result, Unshareable};

/// Where one chunk is mapped.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Span {
    pub base: u64,
    pub len: u64,
    pub buffer_id: u64,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.base + self.len
    }

    /// Whether the same memory is still at its address.
    pub fn is_current(&self) -> Result<bool> {
        Ok(driver::buffer_id(self.base)? == self.buffer_id)
    }
}

/// The base and length of the chunk at `ptr`, which the driver tells only to a context with access.
fn chunk_bounds(ptr: u64, device: usize) -> Result<(u64, u64)> {
    match driver::address_range(ptr) {
        Err(Error::Driver { code: DriverCode::NOT_FOUND, .. }) => ask_other_contexts(ptr, device),
        found => found,
    }
}

/// The chunk's own `device` asks last: it may have no context yet, and no access to an import.
#[cold]
fn ask_other_contexts(ptr: u64, device: usize) -> Result<(u64, u64)> {
    let ask = |context: &Context| {
        Current::new(context.raw).and_then(|_current| driver::address_range(ptr))
    };
    let mut known = (0..driver::device_count()?).filter_map(Context::known);
    match known.find_map(|context| ask(&context).ok()) {
        Some(bounds) => Ok(bounds),
        None => ask(&*Context::of(device)?),
    }
}

/// The chunk that is mapped at `ptr` and its handle types, if there is one. Needs a context.
pub fn chunk_at(ptr: u64) -> Result<Option<(Span, u32)>> {
    let info = driver::pointer_info(ptr)?;
    match is_vmm(ptr, &info)?.then(|| chunk_bounds(ptr, info.device)).transpose() {
        // Its owner has just unmapped it.
        Err(Error::Driver { code: DriverCode::NOT_FOUND, .. }) => Ok(None),
        found => Ok(found?
            .map(|(base, len)| (Span { base, len, buffer_id: info.buffer_id }, info.handle_types))),
    }
}

/// Where the chunks that lie side by side from the start of `range` end, or the first of them that reaches
/// its end. Needs a context.
pub fn end_of_chunks(range: &Range<u64>) -> Result<u64> {
    let mut at = range.start;
    while at < range.end
        && let Some((chunk, _)) = chunk_at(at)?
    {
        at = chunk.end();
    }
    Ok(at)
}

/// Whether device memory that is not managed is VMM memory.
#[inline]
pub fn is_vmm(ptr: u64, info: &PointerInfo) -> Result<bool> {
    if !info.is_cuda || info.is_legacy_capable || info.pool != RawPool::default() {
        return Ok(false);
    }
    if info.context == RawContext::default() || info.handle_types != 0 {
        return Ok(true);
    }
    // Some drivers deny that ordinary memory is legacy-capable. Only VMM memory has a chunk.
    match driver::chunk_retain(ptr).map(Chunk) {
        Ok(_chunk) => Ok(true),
        Err(Error::Driver { code: DriverCode::INVALID_VALUE, .. }) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The chunks from `ptr` on, and the handle types that all of them have. `wanted` is told where those
/// found so far end, and says where they must.
pub fn walk(
    ptr: u64,
    mut wanted: impl FnMut(u64) -> u64,
    first: &PointerInfo,
) -> Result<(SmallVec<[Span; 2]>, u32)> {
    let _current = Current::any(first.device)?;
    let (base, len) = chunk_bounds(ptr, first.device)?;
    let mut span = Span { base, len, buffer_id: first.buffer_id };
    let (mut spans, mut handle_types) = (SmallVec::from_elem(span, 1), first.handle_types);
    while let len = wanted(span.base + span.len) - ptr
        && span.base + span.len - ptr < len
    {
        Error::check_limit("VMM chunks", spans.len() + 1, MAX_CHUNKS)?;
        let at = span.base + span.len;
        let Some((next, types)) = chunk_at(at)? else {
            return Err(if at < first.base + first.len {
                Error::NotShareable { ptr: at, cause: Unshareable::Hole }
            } else {
                Error::OutOfRange { offset: 0, len, available: at - ptr }
            });
        };
        (span, handle_types) = (next, handle_types & types);
        spans.push(span);
    }
    Ok((spans, handle_types))
}
