//! Chooses what does the copying.

use std::sync::Arc;

use super::kernel::Kernel;
use super::plan::Plan;
use crate::Result;
use crate::ctx::Context;

/// The driver takes about 4.5 µs for each copy, in a batch too. A launch takes as long as three.
pub(super) const MIN_COPIES: u64 = 8;
/// A 2D copy has three quarters of the kernel's bandwidth.
const MIN_STRIDED_BYTES: u64 = 16 << 20;

/// What does the copying.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CopyMethod {
    /// The faster of the two for the shape, as measured on a GPU: the kernels from 8 copies of the
    /// driver's, or from 16 MiB of strided rows. Loading them makes the first such transfer slow.
    #[default]
    Auto,
    /// The driver's own copies: `cuMemcpyBatchAsync` for blocks, or single copies on drivers before
    /// 12.8, and 2D copies for strided arrays.
    Batch,
    /// The library's kernels, which take any number of blocks and strided arrays in a launch.
    Kernel,
}

impl CopyMethod {
    /// The kernel, if this method asks for it and it can do the plan's copies.
    #[inline(always)]
    pub(super) fn kernel_for(self, plan: &mut Plan, device: usize) -> Result<Option<Arc<Kernel>>> {
        let is_few_blocks =
            plan.strided.list.is_empty() && (plan.block_count() as u64) < MIN_COPIES;
        let is_wanted = match self {
            Self::Auto => !is_few_blocks && kernel_wins(plan),
            Self::Batch => false,
            Self::Kernel => true,
        };
        if !is_wanted || !plan.locals.kernel_reaches(device)? {
            return Ok(None);
        }
        Ok(Kernel::of(&Context::of(device)?))
    }
}

fn kernel_wins(plan: &Plan) -> bool {
    let (mut copies, mut bytes) = (plan.block_count() as u64, 0u64);
    for (_, pattern) in plan.strided.iter().take(MIN_COPIES as usize) {
        copies = copies.saturating_add(super::engine::count_copies(pattern));
        bytes = bytes.saturating_add(pattern.rows().saturating_mul(pattern.row_len));
    }
    copies >= MIN_COPIES || bytes >= MIN_STRIDED_BYTES
}
