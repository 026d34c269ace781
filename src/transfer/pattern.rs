//! Reduces two layouts to the fewest and longest rows that copy one to the other.

use std::ops::Range;

use smallvec::SmallVec;

use super::Op;
use crate::{Layout, Result};

/// An address, or a distance, on each side of a copy. A negative distance wraps around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, zerocopy::Immutable, zerocopy::IntoBytes)]
#[repr(C)]
pub struct Pair {
    pub dst: u64,
    pub src: u64,
}

impl Pair {
    #[inline(always)]
    pub fn of(op: Op, local: u64, remote: u64) -> Self {
        let (dst, src) = op.order(local, remote);
        Self { dst, src }
    }

    #[inline(always)]
    pub const fn both(distance: u64) -> Self {
        Self { dst: distance, src: distance }
    }

    /// `count` strides further on.
    #[inline(always)]
    pub fn step(self, count: u64, stride: Self) -> Self {
        Self {
            dst: self.dst.wrapping_add(count.wrapping_mul(stride.dst)),
            src: self.src.wrapping_add(count.wrapping_mul(stride.src)),
        }
    }

    #[inline(always)]
    pub fn plus(self, distance: Self) -> Self {
        self.step(1, distance)
    }

    /// Gives `visit` each place that the axes lead to from here.
    pub fn for_each_step(
        self,
        axes: &[Axis],
        visit: &mut impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        let Some((outer, inner)) = axes.split_last() else { return visit(self) };
        (0..outer.size).try_for_each(|it| self.step(it, outer.stride).for_each_step(inner, visit))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub size: u64,
    pub stride: Pair,
}

impl Axis {
    /// The axes of two layouts of one rank, with the sizes of the local one.
    #[inline]
    pub fn all(
        op: Op,
        local: &Layout,
        remote: &Layout,
    ) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator {
        let strides = local.strides().iter().zip(remote.strides());
        local.shape().iter().zip(strides).map(move |(size, (local, remote))| Self {
            size: *size as u64,
            stride: Pair::of(op, *local as u64, *remote as u64),
        })
    }
}

/// The shape of a strided copy: rows of one length, repeated along some axes, in each of some pages.
#[derive(Clone)]
pub struct Pattern {
    /// From the first element on each side to the start of the first row.
    pub shift: Pair,
    pub row_len: u64,
    /// By rising stride in the destination, which is positive. No size is 1.
    pub axes: SmallVec<[Axis; 3]>,
    /// Its part of [`Descriptors::pages`]. Empty if it is copied once, with no offset.
    pub pages: Range<usize>,
    /// The bitwise or of the row length and of every stride and page offset.
    pub alignment_bits: u64,
}

impl Pattern {
    /// The axes are those of an array that has elements, and whose span fits an `i64`. Gives `None`
    /// if elements of the destination may share bytes.
    #[inline]
    pub fn new(element_len: usize, axes: impl DoubleEndedIterator<Item = Axis>) -> Option<Self> {
        let (mut shift, mut sorted) = (Pair::default(), SmallVec::<[Axis; 6]>::new());
        for Axis { size, mut stride } in axes.rev().filter(|axis| axis.size > 1) {
            if (stride.dst as i64) < 0 {
                shift = shift.step(size - 1, stride);
                stride = Pair::default().step(u64::MAX, stride);
            }
            sorted.push(Axis { size, stride });
        }
        sorted.sort_unstable_by_key(|axis| axis.stride.dst);

        let (mut row_len, mut axes) = (element_len as u64, SmallVec::<[Axis; 3]>::new());
        let mut covered = row_len;
        for &axis in &sorted {
            if axis.stride.dst < covered {
                return None;
            }
            covered += axis.stride.dst * (axis.size - 1);
            match axes.last_mut() {
                None if axis.stride == Pair::both(row_len) => row_len *= axis.size,
                Some(last) if axis.stride == Pair::default().step(last.size, last.stride) => {
                    last.size *= axis.size;
                }
                _ => axes.push(axis),
            }
        }
        let alignment_bits =
            axes.iter().fold(row_len, |all, it| all | it.stride.dst | it.stride.src);
        Some(Self { shift, row_len, axes, pages: 0..0, alignment_bits })
    }

    pub fn of_one_row(row_len: u64) -> Self {
        let (shift, axes) = Default::default();
        Self { shift, row_len, axes, pages: 0..0, alignment_bits: row_len }
    }

    /// The rows of all its pages.
    #[inline]
    pub fn rows(&self) -> u64 {
        let pages = self.pages.len().max(1) as u64;
        self.axes.iter().fold(pages, |rows, axis| rows.saturating_mul(axis.size))
    }
}

/// Where a copy comes from.
#[derive(Clone, Copy, Default)]
pub struct Label {
    /// The index of its key.
    pub key: u32,
    /// The caller's number for its array, or for the first of its blocks.
    pub item: u32,
}

/// One strided copy.
#[derive(Clone, Copy)]
pub struct Descriptor {
    /// Where its first row starts, before any page's offset.
    pub first: Pair,
    pub label: Label,
    /// Which of [`Descriptors::patterns`].
    pub pattern: u32,
    /// Copies that differ in this number run one after the other, and the blocks run with those of 0.
    pub stages_after: u32,
}

/// The strided copies of a plan. The layers of a paged cache share one pattern and its pages.
#[derive(Default)]
pub struct Descriptors {
    /// In the order of their stages.
    pub list: Vec<Descriptor>,
    pub patterns: Vec<Pattern>,
    /// The offset of each page on both sides.
    pub pages: Vec<Pair>,
}

impl Descriptors {
    pub const NONE: &Self = &Self { list: Vec::new(), patterns: Vec::new(), pages: Vec::new() };

    #[inline]
    pub fn clear(&mut self) {
        self.list.clear();
        self.patterns.clear();
        self.pages.clear();
    }

    /// The start and the pattern of each.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Pair, &Pattern)> {
        self.list.iter().map(|it| (it.first, &self.patterns[it.pattern as usize]))
    }

    /// The descriptors of each stage, in the order in which they run.
    #[inline]
    pub fn stages(&self) -> impl Iterator<Item = &[Descriptor]> {
        self.list.chunk_by(|a, b| a.stages_after == b.stages_after)
    }

    /// The offsets at which a pattern is copied.
    #[inline]
    pub fn pages_of(&self, pattern: &Pattern) -> &[Pair] {
        match &self.pages[pattern.pages.clone()] {
            [] => &[Pair { dst: 0, src: 0 }],
            pages => pages,
        }
    }

    /// The bytes of host memory that it holds.
    #[inline]
    pub fn capacity_bytes(&self) -> usize {
        self.list.capacity() * size_of::<Descriptor>()
            + self.patterns.capacity() * size_of::<Pattern>()
            + self.pages.capacity() * size_of::<Pair>()
    }
}
