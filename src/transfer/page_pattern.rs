//! Reduces two paged layouts and their lists of pages to one pattern and its offsets.

use std::fmt::Display;

use hashbrown::HashSet;

use super::arrays::{OVERLAPPING, check_elements};
use super::blocks::page_number;
use super::pattern::{Axis, Pair, Pattern};
use super::plan::Plan;
use super::{Op, overlap};
use crate::{Error, Layout, MAX_BLOCKS, PageAxes, Result};

/// One side's listed pages, as a sequence of tokens.
struct Side<'a, I> {
    pages: &'a [I],
    page_stride: u64,
    /// In a page.
    tokens: u64,
    token_stride: u64,
}

impl<'a, I: Copy + TryInto<u64> + Display> Side<'a, I> {
    fn new(name: &str, layout: &Layout, axes: PageAxes, pages: &'a [I]) -> Result<Self, String> {
        let (page_axis, token_axis) = axes.positions(layout)?;
        let axis = |axis: usize| (layout.shape()[axis] as u64, layout.strides()[axis] as u64);
        let ((count, page_stride), (tokens, token_stride)) =
            (axis(page_axis), token_axis.map_or((1, 0), axis));
        match pages.iter().find(|page| page_number(**page) >= count) {
            Some(page) => {
                Err(format!("{name} page {page} is not among the {count} that there are"))
            }
            None => Ok(Self { pages, page_stride, tokens, token_stride }),
        }
    }

    fn all_tokens(&self) -> u64 {
        self.tokens.saturating_mul(self.pages.len() as u64)
    }

    /// Calls `set` with the offset of each run of `run` tokens, which divides a page's.
    fn place(&self, run: u64, offsets: &mut [Pair], set: impl Fn(&mut Pair, u64)) {
        for (page, runs) in self.pages.iter().zip(offsets.chunks_mut((self.tokens / run) as usize))
        {
            let mut offset = page_number(*page).wrapping_mul(self.page_stride);
            for pair in runs {
                set(pair, offset);
                offset = offset.wrapping_add(run.wrapping_mul(self.token_stride));
            }
        }
    }
}

/// The copy between layers of two layouts.
pub struct Added {
    /// How far its first row is into each span.
    pub first: Pair,
    /// The index of its pattern.
    pub pattern: u32,
    /// All the pages of the destination, listed or not.
    pub whole_destination: Pattern,
}

/// Adds the pattern and the page offsets of two layouts to the plan, or says why they do not match.
/// `None` if they copy nothing.
pub fn add_pattern<I: Copy + TryInto<u64> + Display>(
    plan: &mut Plan,
    op: Op,
    (local, remote): (&Layout, &Layout),
    axes: PageAxes,
    pages: [&[I]; 2],
) -> Result<Result<Option<Added>, String>> {
    let Matched { ours, theirs, mut pattern, run, whole_destination } =
        match match_up(op, (local, remote), axes, pages) {
            Ok(Some(matched)) => matched,
            other => return Ok(other.map(|_| None)),
        };
    let count = (ours.all_tokens().min(theirs.all_tokens()) / run) as usize;
    let all = &mut plan.strided.pages;
    Error::check_limit("pages", all.len().saturating_add(count), MAX_BLOCKS)?;
    all.try_reserve(count).map_err(Error::no_memory)?;
    pattern.pages = all.len()..all.len() + count;
    all.resize(pattern.pages.end, Pair::default());
    let (offsets, (dst, src)) = (&mut all[pattern.pages.clone()], op.order(ours, theirs));
    dst.place(run, offsets, |pair, offset| pair.dst = offset);
    src.place(run, offsets, |pair, offset| pair.src = offset);
    pattern.alignment_bits |= offsets.iter().fold(0, |all, it| all | it.dst | it.src);
    if overlap::any(dst.pages.iter().map(|page| (page_number(*page), 1)))? {
        pattern.pages.end = pattern.pages.start + keep_last(offsets)?;
        all.truncate(pattern.pages.end);
    }
    let first = Pair::of(op, local.offset(), remote.offset()).plus(pattern.shift);
    Ok(Ok(Some(Added { first, pattern: plan.add_pattern(pattern)?, whole_destination })))
}

/// Moves the last offset of each destination to the front, and gives their number.
#[cold]
fn keep_last(offsets: &mut [Pair]) -> Result<usize> {
    let mut seen = HashSet::new();
    seen.try_reserve(offsets.len()).map_err(Error::no_memory)?;
    offsets.reverse();
    for at in 0..offsets.len() {
        if seen.insert(offsets[at].dst) {
            offsets[seen.len() - 1] = offsets[at];
        }
    }
    Ok(seen.len())
}

/// Two layouts whose pages can be copied.
struct Matched<'a, I> {
    ours: Side<'a, I>,
    theirs: Side<'a, I>,
    /// That of one run of tokens.
    pattern: Pattern,
    /// The tokens in a run.
    run: u64,
    whole_destination: Pattern,
}

fn match_up<'a, I: Copy + TryInto<u64> + Display>(
    op: Op,
    (local, remote): (&Layout, &Layout),
    axes: PageAxes,
    [local_pages, remote_pages]: [&'a [I]; 2],
) -> Result<Option<Matched<'a, I>>, String> {
    check_elements(op, local, remote)?;
    let (page_axis, token_axis) = axes.positions(local)?;
    let mut sizes = local.shape().iter().zip(remote.shape()).enumerate();
    if local.shape().len() != remote.shape().len()
        || sizes.any(|(axis, (a, b))| a != b && axis != page_axis && Some(axis) != token_axis)
    {
        return Err(
            "the shapes of a page differ; slice or permute one side to match, or name the \
                    token axis if the block sizes differ"
                .into(),
        );
    }
    let ours = Side::new("local", local, axes, local_pages)?;
    let theirs = Side::new("remote", remote, axes, remote_pages)?;
    // Each listed page is used, though the last of one side need not be full.
    let tokens = ours.all_tokens().min(theirs.all_tokens());
    if [&ours, &theirs].iter().any(|side| side.all_tokens() - tokens >= side.tokens.max(1)) {
        let of = |side: &Side<I>| token_axis.map(|_| format!(" of {} tokens", side.tokens));
        let [a, b] = [&ours, &theirs].map(|side| of(side).unwrap_or_default());
        let (local, remote) = (local_pages.len(), remote_pages.len());
        return Err(format!("there are {local} local pages{a} but {remote} remote ones{b}"));
    }
    if tokens == 0 || local.span() == 0 {
        return Ok(None);
    }
    let run = greatest_common_divisor(ours.tokens, theirs.tokens);
    let within_run = Axis::all(op, local, remote).enumerate().map(|(index, axis)| match index {
        _ if index == page_axis => Axis { size: 1, ..axis },
        _ if Some(index) == token_axis => Axis { size: run, ..axis },
        _ => axis,
    });
    let pattern = Pattern::new(local.dtype().size(), within_run);
    let dst = op.order(local, remote).0;
    let whole = Pattern::new(dst.dtype().size(), Axis::all(op, dst, dst));
    let (pattern, whole_destination) = pattern.zip(whole).ok_or(OVERLAPPING)?;
    Ok(Some(Matched { ours, theirs, pattern, run, whole_destination }))
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
