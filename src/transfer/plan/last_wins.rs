//! Where the destinations of blocks overlap, keeps only the last block's part.

use rangemap::RangeSet;

use super::Plan;
use crate::error::push;
use crate::transfer::{Op, overlap};
use crate::{Error, Result};

impl Plan {
    /// Trims the blocks until no two destinations overlap.
    pub(super) fn trim_overwritten(&mut self) -> Result<()> {
        self.place_destinations()?;
        let lens = self.lens[..self.count].iter().copied();
        let dsts = self.op.order(&self.local, &self.remote).0[..self.count].iter().copied();
        let any = match self.op == Op::Write && self.used.len() > 1 {
            false => overlap::any(dsts.zip(lens))?,
            true => {
                let shifts =
                    self.labels[..self.count].iter().map(|it| self.shifts[it.key as usize]);
                overlap::any(
                    dsts.zip(shifts).map(|(dst, shift)| dst.wrapping_add(shift)).zip(lens),
                )?
            }
        };
        if any { self.trim() } else { Ok(()) }
    }

    #[cold]
    fn trim(&mut self) -> Result<()> {
        let dsts = self.op.order(&self.local, &self.remote).0;
        let mut blocks = Vec::new();
        blocks.try_reserve_exact(self.count).map_err(Error::no_memory)?;
        blocks.extend((0..self.count).map(|row| {
            (
                dsts[row].wrapping_add(self.shifts[self.labels[row].key as usize]),
                self.lens[row],
                row,
            )
        }));
        // The row, offset and length of each part that stays, of the blocks that overlap others.
        let mut parts = Vec::new();
        for group in overlap::groups(&mut blocks, |it| (it.0, it.1)).filter(|it| it.len() > 1) {
            group.sort_unstable_by_key(|(_, _, row)| std::cmp::Reverse(*row));
            let mut written = RangeSet::new();
            for &mut (start, len, row) in group {
                let (range, before) = (start..start + len, parts.len());
                for gap in written.gaps(&range) {
                    push(&mut parts, (row, gap.start - start, gap.end - gap.start))?;
                }
                written.extend((parts.len() > before).then_some(range));
                self.lens[row] = 0;
            }
        }
        self.reserve(self.count + parts.len())?;
        for (row, offset, len) in parts {
            let (local, remote) = (self.local[row] + offset, self.remote[row] + offset);
            self.set_row(self.count, (local, remote, len), self.labels[row]);
            self.count += 1;
        }
        self.drop_empty_rows();
        Ok(())
    }
}
