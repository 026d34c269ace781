//! The ways to describe what a transfer copies.

use crate::{Error, Result};

/// The most blocks in one transfer. A prepared transfer takes 32 bytes for each.
pub const MAX_BLOCKS: usize = 1 << 24;

/// One contiguous copy between local memory and the range of one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    /// A device pointer, or a pointer to pinned host memory.
    pub local_ptr: u64,
    /// From the start of the key's range.
    pub remote_offset: u64,
    /// In bytes. A block of 0 bytes is skipped.
    pub len: u64,
    /// Which of the transfer's keys.
    pub key_index: u32,
}

/// Equal blocks at a fixed distance from each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Strided {
    /// The first block.
    pub first: Block,
    /// How many there are.
    pub count: u64,
    /// Bytes from the start of one block to the start of the next, here.
    pub local_stride: u64,
    /// The same, in the key's range.
    pub remote_stride: u64,
}

/// An address that overflows becomes the last one, which no range holds.
#[inline(always)]
fn step(base: u64, index: u64, stride: u64) -> u64 {
    base.saturating_add(index.saturating_mul(stride))
}

/// A negative number becomes one that no array has.
#[inline(always)]
pub fn page_number(page: impl TryInto<u64>) -> u64 {
    page.try_into().unwrap_or(u64::MAX)
}

impl Strided {
    /// The blocks of all these runs, in order, for [`Transfer::prepare`](crate::Transfer::prepare).
    pub fn blocks(runs: &[Self]) -> Result<impl Iterator<Item = Block>> {
        let count = runs.iter().fold(0u64, |sum, run| sum.saturating_add(run.count));
        Error::check_limit("blocks", count as usize, MAX_BLOCKS)?;
        Ok(runs.iter().flat_map(|&Self { first, count, local_stride, remote_stride }| {
            (0..count).map(move |i| Block {
                local_ptr: step(first.local_ptr, i, local_stride),
                remote_offset: step(first.remote_offset, i, remote_stride),
                ..first
            })
        }))
    }
}

/// The local memory of one layer of a paged cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Layer {
    /// Where its page 0 starts.
    pub ptr: u64,
    /// Its length in bytes.
    pub len: u64,
}

/// The same pages in each layer of a paged cache. Layer `i` goes with the transfer's key `i`.
#[derive(Clone, Copy, Debug)]
pub struct Pages<'a, I = u32> {
    /// The bytes in a page, on both sides.
    pub page_len: u64,
    /// The local side of each layer.
    pub layers: &'a [Layer],
    /// Page numbers within each local layer.
    pub local: &'a [I],
    /// For each of those, the page number within each key's range.
    pub remote: &'a [I],
}

impl<I: Copy + TryInto<u64> + std::fmt::Display> Pages<'_, I> {
    /// The blocks, layer by layer, for [`Transfer::prepare`](crate::Transfer::prepare).
    pub fn blocks(self) -> Result<impl Iterator<Item = Block>> {
        let Self { page_len, layers, local, remote } = self;
        if local.len() != remote.len() {
            let (local, remote) = (local.len(), remote.len());
            let reason = format!("there are {local} local pages but {remote} remote ones");
            return Err(Error::InvalidArgument(reason));
        }
        if page_len == 0 {
            return Err(Error::InvalidArgument("a page cannot be 0 bytes long".into()));
        }
        Error::check_limit("blocks", layers.len().saturating_mul(local.len()), MAX_BLOCKS)?;
        // Layers often share an allocation, so the driver could not tell that a page is past one.
        if let Some((layer, Layer { len, .. })) =
            layers.iter().enumerate().min_by_key(|(_, l)| l.len)
            && let pages = len / page_len
            && let Some(at) = local.iter().position(|page| page_number(*page) >= pages)
        {
            let reason =
                format!("local page {} is not among the {pages} of layer {layer}", local[at]);
            return Err(Error::InvalidBlock { index: layer * local.len() + at, reason });
        }
        Ok((0..).zip(layers).flat_map(move |(key_index, layer)| {
            local.iter().zip(remote).map(move |(local, remote)| Block {
                local_ptr: layer.ptr.saturating_add(page_number(*local).wrapping_mul(page_len)),
                remote_offset: step(0, page_number(*remote), page_len),
                len: page_len,
                key_index,
            })
        }))
    }
}
