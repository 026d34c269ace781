//! Puts arrays whose destinations may overlap in stages, which are copied one after the other.
//!
//! Two arrays that interleave, such as the left and right columns of a matrix, share no byte although
//! their spans overlap. Taken modulo the stride of a row, they lie side by side. Where no stride shows
//! that, the arrays are assumed to overlap, which costs one more launch and changes no byte.

use std::ops::Range;

use super::Plan;
use crate::Result;
use crate::error::push;
use crate::transfer::pattern::{Descriptor, Pair, Pattern};
use crate::transfer::{Op, overlap};

/// How many strides are tried, one within the other.
const MAX_DEPTH: u32 = 8;

/// The destination of each array, by the index of its key.
#[derive(Default)]
pub struct Destinations {
    list: Vec<Destination>,
    /// The size and the stride of their axes.
    axes: Vec<(u64, u64)>,
    /// By key index: how many arrays are copied after this one, of those that it may overlap.
    followers: Vec<u32>,
}

struct Destination {
    start: u64,
    len: u64,
    key: u32,
    /// Its part of [`Destinations::axes`].
    axes: Range<usize>,
}

impl Destinations {
    /// The next key's array writes no more than the rows of `pattern`, from `start` on. That is a local
    /// address, or an offset in the key's range.
    #[inline]
    pub fn add(&mut self, start: u64, pattern: &Pattern) -> Result<()> {
        let (key, first_axis) = (self.list.len() as u32, self.axes.len());
        let mut len = pattern.row_len;
        for axis in &pattern.axes {
            len += axis.stride.dst * (axis.size - 1);
            push(&mut self.axes, (axis.size, axis.stride.dst))?;
        }
        push(&mut self.list, Destination { start, len, key, axes: first_axis..self.axes.len() })?;
        push(&mut self.followers, 0)
    }

    #[inline]
    pub fn clear(&mut self) {
        self.list.clear();
        self.axes.clear();
        self.followers.clear();
    }

    /// About how many bytes of host memory it holds.
    #[inline]
    pub fn capacity_bytes(&self) -> usize {
        2 * size_of::<Destination>() * self.list.capacity()
    }
}

/// Counts the followers of each array. Says whether any has one.
fn count_followers(
    list: &mut [Destination],
    axes: &mut [(u64, u64)],
    followers: &mut [u32],
    depth: u32,
) -> bool {
    let mut any = false;
    for group in overlap::groups(list, |it| (it.start, it.len)).filter(|it| it.len() > 1) {
        if depth < MAX_DEPTH && fold(group, axes) {
            any |= count_followers(group, axes, followers, depth + 1);
        } else {
            group.sort_unstable_by_key(|it| std::cmp::Reverse(it.key));
            group.iter().zip(0..).for_each(|(it, count)| followers[it.key as usize] = count);
            any = true;
        }
    }
    any
}

/// Takes a sorted group modulo a stride within which each of them fits, if there is one. Arrays that
/// overlap still do so afterwards.
fn fold(group: &mut [Destination], axes: &mut [(u64, u64)]) -> bool {
    let base = group[0].start;
    let folded = |it: &Destination, axes: &[(u64, u64)], period: u64| {
        let gone = axes[it.axes.clone()].iter().filter(|(_, stride)| stride % period == 0);
        let reach: u64 = gone.map(|(size, stride)| stride * (size - 1)).sum();
        ((it.start - base) % period, it.len - reach)
    };
    let fits = |period: &u64| {
        group.iter().map(|it| folded(it, axes, *period)).all(|(start, len)| start + len <= *period)
    };
    // An axis that has been folded has a size of 1.
    let strides = |it: &Destination| {
        axes[it.axes.clone()].iter().rev().filter(|(size, _)| *size > 1).map(|(_, stride)| *stride)
    };
    let strided = group.iter().find(|it| strides(it).next().is_some());
    let Some(period) = strided.and_then(|it| strides(it).find(fits)) else { return false };
    for it in group {
        (it.start, it.len) = folded(it, axes, period);
        let gone = axes[it.axes.clone()].iter_mut().filter(|(_, stride)| stride % period == 0);
        gone.for_each(|(size, _)| *size = 1);
    }
    true
}

impl Plan {
    /// Has each array copied before the later ones that may overwrite it.
    pub(super) fn order_arrays(&mut self) -> Result<()> {
        if self.destinations.list.len() < 2 {
            return Ok(());
        }
        self.place_destinations()?;
        let Destinations { list, axes, followers } = &mut self.destinations;
        if self.op == Op::Write {
            for Destination { start, key, .. } in list.iter_mut() {
                *start += self.bounds[*key as usize].base.wrapping_add(self.shifts[*key as usize]);
            }
        }
        if !count_followers(list, axes, followers, 0) {
            return Ok(());
        }
        // Blocks are copied in the last stage, so an earlier one becomes a strided copy of one row.
        for row in 0..self.count {
            let label = self.labels[row];
            if self.destinations.followers[label.key as usize] > 0 {
                let len = std::mem::take(&mut self.lens[row]);
                let pattern = self.add_pattern(Pattern::of_one_row(len))?;
                let first = Pair::of(self.op, self.local[row], self.remote[row]);
                self.add_descriptor(first, pattern, label)?;
            }
        }
        self.drop_empty_rows();
        for Descriptor { label, stages_after, .. } in &mut self.strided.list {
            *stages_after = self.destinations.followers[label.key as usize];
        }
        self.strided.list.sort_unstable_by_key(|it| std::cmp::Reverse(it.stages_after));
        Ok(())
    }
}
