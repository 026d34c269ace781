//! Finds a destination that overlaps a source. That can happen only where the local side is the
//! keys' own memory: this process's, or a mapping of theirs.

use std::ops::Range;

use super::Plan;
use crate::error::push;
use crate::transfer::local::Locals;
use crate::transfer::pattern::Pair;
use crate::{Error, MAX_BLOCKS, Result};

/// The [items](crate::transfer::pattern::Label::item) of two copies.
#[derive(Clone, Copy)]
pub struct Conflict {
    pub writer: usize,
    /// The one whose source the writer's destination overlaps.
    pub reader: usize,
}

/// Takes a destination, a source and their item.
type Visit<'a> = &'a mut dyn FnMut(Range<u64>, Range<u64>, u32) -> Result<()>;

impl Plan {
    /// Whether some key is mapped within the local memory.
    #[inline(always)]
    pub(super) fn shares_memory_with(&self, locals: &Locals) -> bool {
        for (index, key) in &self.used {
            let base = self.bounds[*index as usize].base;
            if locals.overlaps(base..base + key.len) {
                return true;
            }
        }
        false
    }

    #[cold]
    pub(super) fn find_overwritten_source(&self) -> Result<Option<Conflict>> {
        let found = self.find_conflict(Self::visit_spans)?;
        if found.is_none() || self.strided.list.is_empty() {
            return Ok(found);
        }
        let rows = self.strided.iter().map(|(_, pattern)| pattern.rows());
        let rows = rows.fold(0, u64::saturating_add) as usize;
        Error::check_limit("rows in a copy between overlapping arrays", rows, MAX_BLOCKS)?;
        self.find_conflict(Self::visit_rows)
    }

    fn find_conflict(&self, strided: fn(&Self, Visit) -> Result<()>) -> Result<Option<Conflict>> {
        let visit_all = |visit: Visit| self.visit_blocks(visit).and_then(|()| strided(self, visit));
        let mut written = Vec::new();
        visit_all(&mut |dst, _, item| match dst.is_empty() {
            true => Ok(()),
            false => push(&mut written, (dst.start, dst.end, item)),
        })?;
        written.sort_unstable();
        // Without those that lie within another, the ends are in order too.
        written.dedup_by(|next, kept| next.1 <= kept.1);
        let mut found = None;
        visit_all(&mut |_, src, reader| {
            let first = written.get(written.partition_point(|(_, end, _)| *end <= src.start));
            if let Some(&(_, _, writer)) = first.filter(|(start, _, _)| *start < src.end) {
                found.get_or_insert(Conflict { writer: writer as usize, reader: reader as usize });
            }
            Ok(())
        })?;
        Ok(found)
    }

    fn visit_blocks(&self, visit: Visit) -> Result<()> {
        (0..self.count).try_for_each(|row| {
            let at = Pair::of(self.op, self.local[row], self.remote[row]);
            visit_row(visit, at, self.lens[row], self.labels[row].item)
        })
    }

    /// Each strided copy as a whole, with its gaps.
    fn visit_spans(&self, visit: Visit) -> Result<()> {
        for (descriptor, (first, pattern)) in self.strided.list.iter().zip(self.strided.iter()) {
            let span = |side: fn(Pair) -> u64| {
                let pages = self.strided.pages_of(pattern).iter().map(|it| side(*it) as i64);
                let (mut low, mut high) =
                    pages.fold((i64::MAX, i64::MIN), |(low, high), it| (low.min(it), high.max(it)));
                for axis in &pattern.axes {
                    let reach = side(axis.stride) as i64 * (axis.size - 1) as i64;
                    (low, high) = (low + reach.min(0), high + reach.max(0));
                }
                let [low, high] = [low, high].map(|it| side(first).wrapping_add_signed(it));
                low..high + pattern.row_len
            };
            visit(span(|it| it.dst), span(|it| it.src), descriptor.label.item)?;
        }
        Ok(())
    }

    fn visit_rows(&self, visit: Visit) -> Result<()> {
        for (descriptor, (first, pattern)) in self.strided.list.iter().zip(self.strided.iter()) {
            for page in self.strided.pages_of(pattern) {
                first.plus(*page).for_each_step(&pattern.axes, &mut |at| {
                    visit_row(visit, at, pattern.row_len, descriptor.label.item)
                })?;
            }
        }
        Ok(())
    }
}

/// A row that is copied to itself changes nothing, so it is only a source.
fn visit_row(visit: Visit, Pair { dst, src }: Pair, len: u64, item: u32) -> Result<()> {
    visit(if dst == src { 0..0 } else { dst..dst + len }, src..src + len, item)
}
