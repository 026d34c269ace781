//! Finds the chunks that a transfer uses, without a step for each row.

use std::ops::Range;

use smallvec::SmallVec;

use super::pattern::{Axis, Descriptors, Pair};
use crate::cache::{MappedRange, join_touched, make_current};
use crate::error::push;
use crate::monitor::wait::Deadline;
use crate::{Mapping, Result, vmm};

/// The addresses that a transfer uses on each side, in order.
#[derive(Clone)]
pub struct Touched {
    pub remote: Vec<Range<u64>>,
    pub local: Vec<Range<u64>>,
    /// The peers' ranges in which the local side lies.
    pub mappings: Vec<MappedRange>,
}

impl Touched {
    /// Has them all show the pages that their exporters have now. `leases` are the remote side's.
    pub fn make_current(&self, leases: &[Mapping], deadline: Deadline) -> Result<()> {
        self.mappings.iter().try_for_each(|it| it.make_current(&self.local, deadline))?;
        make_current(leases, &self.remote, deadline)
    }
}

/// Ranges of addresses, in order, that overlap those chunks and no others.
pub fn of(
    blocks: impl Iterator<Item = Range<u64>>,
    strided: &Descriptors,
    side: impl Fn(Pair) -> u64,
    device: usize,
) -> Result<Vec<Range<u64>>> {
    let (granule, mut touched) = (vmm::granule(device)?, Vec::new());
    blocks.into_iter().try_for_each(|block| add(&mut touched, block, granule))?;
    for (first, pattern) in strided.iter() {
        // An axis whose steps skip no chunk only widens the row.
        let (mut before, mut len, mut wide) = (0, pattern.row_len, SmallVec::<[Axis; 3]>::new());
        for axis in &pattern.axes {
            let stride = side(axis.stride) as i64;
            if stride.unsigned_abs() >= len + granule {
                wide.push(*axis);
                continue;
            }
            let reach = stride.unsigned_abs() * (axis.size - 1);
            (before, len) = (before + if stride < 0 { reach } else { 0 }, len + reach);
        }
        for page in strided.pages_of(pattern) {
            first.plus(*page).for_each_step(&wide, &mut |at| {
                let start = side(at) - before;
                add(&mut touched, start..start + len, granule)
            })?;
        }
    }
    join_touched(&mut touched, granule);
    Ok(touched)
}

fn add(touched: &mut Vec<Range<u64>>, range: Range<u64>, granule: u64) -> Result<()> {
    match touched.last_mut() {
        Some(last) if (last.start..last.end + granule).contains(&range.start) => {
            last.end = last.end.max(range.end)
        }
        _ => push(touched, range)?,
    }
    Ok(())
}
