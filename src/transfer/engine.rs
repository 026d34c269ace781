//! Copies by the driver's own calls: blocks in batches, and strided copies as 2D copies or as rows.

use super::pattern::{Axis, Descriptor, Descriptors, Pair, Pattern};
use super::plan::{Copies, Work};
use crate::ctx::RelaxedCapture;
use crate::driver::{self, RawStream};
use crate::{Error, MAX_BLOCKS, Result};

/// Copies in one batch call. A batch of 51,828 has been seen to crash a driver.
pub const MAX_BATCH: usize = 4096;
/// The driver's limit on the distance between the rows of a 2D copy.
const MAX_PITCH: u64 = i32::MAX as u64;
/// Fewer rows cost less in a batch than in a 2D copy of their own.
const MIN_HEIGHT: u64 = 4;

/// # Safety
/// Every range stays valid until the stream has done the copies.
#[inline(always)]
pub unsafe fn copy(Work { blocks, strided, .. }: Work, stream: RawStream) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if !strided.list.is_empty() {
            copy_strided(strided, stream)?;
        }
        match blocks.lens {
            [len] => driver::copy(blocks.dsts[0], blocks.srcs[0], *len, stream),
            _ => copy_blocks(blocks, stream),
        }
    }
}

/// # Safety
/// Every range stays valid until the stream has done the copies.
pub unsafe fn copy_blocks(Copies { dsts, srcs, lens }: Copies, stream: RawStream) -> Result<()> {
    if lens.len() < 2 || !driver::has_batch_copy() {
        // SAFETY: the caller's promise.
        return (0..lens.len())
            .try_for_each(|i| unsafe { driver::copy(dsts[i], srcs[i], lens[i], stream) });
    }
    let _relaxed = RelaxedCapture::new()?;
    let batches = dsts.chunks(MAX_BATCH).zip(srcs.chunks(MAX_BATCH)).zip(lens.chunks(MAX_BATCH));
    for ((dsts, srcs), lens) in batches {
        // SAFETY: the caller's promise; the columns have one length.
        unsafe { driver::copy_batch(dsts, srcs, lens, stream) }?;
    }
    Ok(())
}

/// # Safety
/// Every row stays valid until the stream has done the copies.
unsafe fn copy_strided(descriptors: &Descriptors, stream: RawStream) -> Result<()> {
    let mut rows = Rows::default();
    for stage in descriptors.stages() {
        for Descriptor { first, pattern, .. } in stage {
            let pattern = &descriptors.patterns[*pattern as usize];
            let (pages, len) = (descriptors.pages_of(pattern), pattern.row_len);
            // SAFETY: the caller's promise.
            for_each_copy(*first, pattern, &mut |at, height| unsafe {
                let Some(height) = height else { return rows.add(at, pages, len, stream) };
                pages.iter().try_for_each(|page| copy_2d(at.plus(*page), len, height, stream))
            })?;
        }
        // SAFETY: the caller's promise.
        unsafe { rows.flush(stream) }?;
    }
    Ok(())
}

/// The rows that wait for the next batch call.
#[derive(Default)]
struct Rows {
    dsts: Vec<u64>,
    srcs: Vec<u64>,
    lens: Vec<u64>,
}

impl Rows {
    /// Adds the row at `at` of each page.
    ///
    /// # Safety
    /// Every row stays valid until the stream has done the copies.
    unsafe fn add(&mut self, at: Pair, pages: &[Pair], len: u64, stream: RawStream) -> Result<()> {
        if self.lens.capacity() == 0 {
            [self.dsts, self.srcs, self.lens] = [(); 3].map(|()| Vec::with_capacity(MAX_BATCH));
        }
        for pages in pages.chunks(MAX_BATCH) {
            if self.lens.len() + pages.len() > MAX_BATCH {
                // SAFETY: the caller's promise.
                unsafe { self.flush(stream) }?;
            }
            self.dsts.extend(pages.iter().map(|page| at.dst.wrapping_add(page.dst)));
            self.srcs.extend(pages.iter().map(|page| at.src.wrapping_add(page.src)));
            self.lens.resize(self.dsts.len(), len);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Rows::add`].
    unsafe fn flush(&mut self, stream: RawStream) -> Result<()> {
        let Self { dsts, srcs, lens } = self;
        // SAFETY: the caller's promise.
        unsafe { copy_blocks(Copies { dsts, srcs, lens }, stream) }?;
        [dsts, srcs, lens].into_iter().for_each(Vec::clear);
        Ok(())
    }
}

/// Copies one pattern with no batch call, so either side may be ordinary host memory.
///
/// # Safety
/// Every row stays valid until the stream has done the copies.
pub unsafe fn copy_unbatched(first: Pair, pattern: &Pattern, stream: RawStream) -> Result<()> {
    // SAFETY: the caller's promise.
    for_each_copy(first, pattern, &mut |at, height| unsafe {
        match height {
            Some(height) => copy_2d(at, pattern.row_len, height, stream),
            None => driver::copy(at.dst, at.src, pattern.row_len, stream),
        }
    })
}

/// How many 2D copies or rows the driver is given for a pattern.
#[inline]
pub fn count_copies(pattern: &Pattern) -> u64 {
    pattern.rows() / height_axis(pattern).map_or(1, |axis| pattern.axes[axis].size)
}

/// The sum of [`count_copies`] over the descriptors.
pub fn count_strided(descriptors: &Descriptors) -> u64 {
    descriptors.iter().fold(0, |sum, (_, pattern)| sum.saturating_add(count_copies(pattern)))
}

/// A reversed array has one row for each element, and could keep the driver busy for hours.
pub fn check_count(copies: u64) -> Result<()> {
    Error::check_limit("rows for the batch call", copies as usize, MAX_BLOCKS)
}

/// The longest axis that one 2D copy can cover.
#[inline]
fn height_axis(pattern: &Pattern) -> Option<usize> {
    let is_pitch = |stride| (pattern.row_len..=MAX_PITCH).contains(&stride);
    let fits =
        |it: &Axis| it.size >= MIN_HEIGHT && is_pitch(it.stride.dst) && is_pitch(it.stride.src);
    let fitting = pattern.axes.iter().enumerate().filter(|(_, axis)| fits(axis));
    fitting.max_by_key(|(_, axis)| axis.size).map(|(index, _)| index)
}

/// Gives `copy` the start of each 2D copy with its axis, or of each row with none.
fn for_each_copy(
    first: Pair,
    pattern: &Pattern,
    copy: &mut impl FnMut(Pair, Option<Axis>) -> Result<()>,
) -> Result<()> {
    let mut others = pattern.axes.clone();
    let height = height_axis(pattern).map(|axis| others.remove(axis));
    first.for_each_step(&others, &mut |at| copy(at, height))
}

/// # Safety
/// Every row stays valid until the stream has done the copy.
unsafe fn copy_2d(at: Pair, width: u64, Axis { size, stride }: Axis, on: RawStream) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { driver::copy_2d((at.dst, stride.dst), (at.src, stride.src), width, size, on) }
}
