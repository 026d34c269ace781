//! Turns a plan's copies into what the kernels read. `kernel/copy_strided.cu` has the other side.

use smallvec::SmallVec;
use zerocopy::{Immutable, IntoBytes};

use super::pattern::{Axis, Descriptor, Descriptors, Pair};
use super::plan::Copies;
use crate::error::push;
use crate::{Error, MAX_BLOCKS, Result};

/// The axes of one descriptor, besides its rows and pages.
const AXES: usize = 3;
const MAX_WORD: u64 = 16;
const MAX_WORDS: u64 = i32::MAX as u64;
/// The words that a thread block copies at a time.
pub const TILE: u64 = 1024;
/// One warp copies each block, so longer blocks go to the strided kernel, which shares them out.
const MAX_BLOCK_LEN: u64 = 32 << 10;

/// The kernel's `Descriptor`.
#[derive(Clone, Copy, Immutable, IntoBytes)]
#[repr(C)]
pub struct KernelDescriptor {
    first: Pair,
    strides: [Pair; AXES],
    first_page: u32,
    page_count: u32,
    words: u32,
    word_size: u32,
    row_words: u32,
    sizes: [u32; AXES],
}

/// The work of both kernels, but for the blocks that they take from the plan as they are.
#[derive(Default)]
pub struct Table {
    pub descriptors: Vec<KernelDescriptor>,
    /// Where each descriptor's words begin, in the sequence of its launch. Each is a multiple of [`TILE`].
    pub starts: Vec<u64>,
    /// One for each stage. The long blocks are part of the last.
    pub launches: Vec<Launch>,
    /// Destinations, sources and lengths. Used only if some of the plan's blocks are long.
    short_blocks: [Vec<u64>; 3],
    has_long_blocks: bool,
}

/// Descriptors that one launch of the strided kernel copies.
#[derive(Clone, Copy, Default)]
pub struct Launch {
    pub count: u64,
    /// The length of the sequence of their words.
    pub words: u64,
}

/// A strided copy, or a part of one.
#[derive(Clone, Copy)]
struct Part<'a> {
    first: Pair,
    row_len: u64,
    axes: &'a [Axis],
    first_page: usize,
    page_count: usize,
    word_size: u64,
}

/// The widest word that divides every number of which `bits` is the bitwise or.
fn word_size(bits: u64) -> u64 {
    1 << (bits | MAX_WORD).trailing_zeros()
}

impl Table {
    pub const NONE: &Self = &Self {
        descriptors: Vec::new(),
        starts: Vec::new(),
        launches: Vec::new(),
        short_blocks: [Vec::new(), Vec::new(), Vec::new()],
        has_long_blocks: false,
    };

    /// The bytes of host memory that it holds.
    #[inline]
    pub fn capacity_bytes(&self) -> usize {
        (size_of::<KernelDescriptor>() + 8) * self.starts.capacity()
            + 24 * self.short_blocks[0].capacity()
    }

    /// Replaces what it holds.
    pub fn fill(&mut self, blocks: Copies, strided: &Descriptors) -> Result<()> {
        self.descriptors.clear();
        self.starts.clear();
        self.launches.clear();
        self.descriptors.try_reserve(strided.list.len()).map_err(Error::no_memory)?;
        self.starts.try_reserve(strided.list.len()).map_err(Error::no_memory)?;
        for stage in strided.stages() {
            push(&mut self.launches, Launch::default())?;
            for &Descriptor { first, pattern, .. } in stage {
                let pattern = &strided.patterns[pattern as usize];
                self.add(Part {
                    first,
                    row_len: pattern.row_len,
                    axes: &pattern.axes,
                    first_page: pattern.pages.start,
                    page_count: pattern.pages.len(),
                    word_size: word_size(pattern.alignment_bits | first.dst | first.src),
                })?;
            }
        }
        if strided.list.last().is_none_or(|last| last.stages_after > 0) {
            push(&mut self.launches, Launch::default())?;
        }
        self.has_long_blocks =
            blocks.lens.iter().fold(0, |all, len| all | (len - 1)) >= MAX_BLOCK_LEN;
        if self.has_long_blocks { self.split_off_long(blocks) } else { Ok(()) }
    }

    /// The blocks that no descriptor covers.
    pub fn blocks<'a>(&'a self, all: Copies<'a>) -> Copies<'a> {
        let [dsts, srcs, lens] = &self.short_blocks;
        if self.has_long_blocks { Copies { dsts, srcs, lens } } else { all }
    }

    fn split_off_long(&mut self, Copies { dsts, srcs, lens }: Copies) -> Result<()> {
        let mut short = std::mem::take(&mut self.short_blocks);
        short.iter_mut().for_each(Vec::clear);
        let mut add_short = |at: Pair, len| match len {
            0 => Ok(()),
            _ => short.iter_mut().zip([at.dst, at.src, len]).try_for_each(|(c, n)| push(c, n)),
        };
        for ((&dst, &src), &len) in dsts.iter().zip(srcs).zip(lens) {
            let start = Pair { dst, src };
            if len <= MAX_BLOCK_LEN {
                add_short(start, len)?;
                continue;
            }
            // The few bytes before the first whole word and after the last remain blocks.
            let word_size = word_size(dst ^ src);
            let head = dst.wrapping_neg() % word_size;
            let (first, tail) = (start.plus(Pair::both(head)), (len - head) % word_size);
            let row_len = len - head - tail;
            add_short(start, head)?;
            self.add(Part { first, row_len, axes: &[], first_page: 0, page_count: 0, word_size })?;
            add_short(first.plus(Pair::both(row_len)), tail)?;
        }
        self.short_blocks = short;
        Ok(())
    }

    #[inline]
    fn add(&mut self, part: Part) -> Result<()> {
        let row_words = part.row_len >> part.word_size.trailing_zeros();
        let words = row_words.saturating_mul(part.page_count.max(1) as u64);
        let words = part.axes.iter().fold(words, |words, axis| words.saturating_mul(axis.size));
        if part.axes.len() > AXES || words > MAX_WORDS {
            return self.split(part);
        }
        let (mut strides, mut sizes) = ([Pair::default(); AXES], [1; AXES]);
        for (index, axis) in part.axes.iter().enumerate() {
            (strides[index], sizes[index]) = (axis.stride, axis.size as u32);
        }
        let descriptor = KernelDescriptor {
            first: part.first,
            strides,
            first_page: part.first_page as u32,
            page_count: part.page_count as u32,
            words: words as u32,
            word_size: part.word_size as u32,
            row_words: row_words as u32,
            sizes,
        };
        Error::check_limit("strided copies", self.starts.len() + 1, MAX_BLOCKS)?;
        push(&mut self.descriptors, descriptor)?;
        let launch = self.launches.last_mut().expect("`fill` has begun a launch");
        push(&mut self.starts, launch.words)?;
        (launch.count, launch.words) =
            (launch.count + 1, launch.words + words.next_multiple_of(TILE));
        Ok(())
    }

    /// Adds the two halves of a part that has too many axes or words for one descriptor.
    #[cold]
    fn split(&mut self, part: Part) -> Result<()> {
        let Part { first, row_len, axes, first_page, page_count, word_size } = part;
        if let Some((index, &Axis { size, stride })) =
            axes.iter().enumerate().min_by_key(|(_, axis)| axis.size)
        {
            [(0, size / 2), (size / 2, size - size / 2)].into_iter().try_for_each(|(from, size)| {
                let mut axes = SmallVec::<[Axis; 8]>::from_slice(axes);
                axes[index].size = size;
                axes.retain(|axis| axis.size > 1);
                self.add(Part { first: first.step(from, stride), axes: &axes, ..part })
            })
        } else if page_count > 1 {
            let half = page_count / 2;
            self.add(Part { page_count: half, ..part })?;
            self.add(Part { first_page: first_page + half, page_count: page_count - half, ..part })
        } else {
            let half = row_len / word_size / 2 * word_size;
            self.add(Part { row_len: half, ..part })?;
            self.add(Part { first: first.plus(Pair::both(half)), row_len: row_len - half, ..part })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Arrays this large do not fit the simulator, so the descriptors themselves are checked.
    #[test]
    fn copy_of_too_many_words_is_split_with_no_gap_or_overlap() {
        const ROW: u64 = (5 << 30) + 1;
        let axes = [Axis { size: 3, stride: Pair { dst: ROW, src: 2 * ROW } }];
        let (first, mut table) = (Pair { dst: 0, src: 1 }, Table::default());
        let part =
            Part { first, row_len: ROW, axes: &axes, first_page: 7, page_count: 3, word_size: 1 };
        table.launches.push(Launch::default());
        table.add(part).unwrap();
        for page in 7..10 {
            let mut next = 0;
            for it in table.descriptors.iter().filter(|it| it.first_page == page) {
                assert_eq!((it.page_count, it.sizes, it.words), (1, [1; AXES], it.row_words));
                assert_eq!(it.first, Pair { dst: next, src: 1 + next + next / ROW * ROW });
                assert!(u64::from(it.words) <= MAX_WORDS);
                next += u64::from(it.words);
            }
            assert_eq!(next, 3 * ROW);
        }
    }
}
