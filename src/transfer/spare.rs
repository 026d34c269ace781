//! Plans are reused, because the page faults of new columns would cost more than filling them.

use std::cell::Cell;

use parking_lot::Mutex;

use super::Op;
use super::plan::Plan;

#[allow(clippy::vec_box, reason = "a plan moves in and out by pointer")]
static SHARED: Mutex<Vec<Box<Plan>>> = Mutex::new(Vec::new());
const MAX_SHARED: usize = 64;
/// The most host memory that the shared plans hold together.
const MAX_SHARED_BYTES: usize = 64 << 20;

thread_local! {
    /// A small plan, which a thread takes with no lock.
    static PER_THREAD: Cell<Option<Box<Plan>>> = const { Cell::new(None) };
}
const SMALL_BYTES: usize = 64 << 10;

/// About what a plan needs for each block, and for each array with its key and pattern. The latter
/// allows for lists that double as they grow.
pub const BLOCK_BYTES: usize = 32;
pub const ARRAY_BYTES: usize = 1024;

/// A thread that is ending has no spare.
#[inline(always)]
fn swap_own(plan: Option<Box<Plan>>) -> Option<Box<Plan>> {
    PER_THREAD.try_with(|own| own.replace(plan)).ok().flatten()
}

fn is_small(plan: &Plan) -> bool {
    plan.capacity_bytes() <= SMALL_BYTES
}

/// An empty plan. A small transfer does not get a large one, which it would keep from other uses.
#[inline(always)]
pub fn take(op: Op, most_bytes: Option<usize>) -> Box<Plan> {
    #[inline(never)]
    fn from_shared(wants_small: bool) -> Box<Plan> {
        let shared = SHARED.lock().pop_if(|plan| !wants_small || is_small(plan));
        shared.or_else(|| swap_own(None)).unwrap_or_else(Plan::new)
    }
    let wants_small = matches!(most_bytes, Some(..=SMALL_BYTES));
    let own = if wants_small { swap_own(None) } else { None };
    let mut plan = own.unwrap_or_else(|| from_shared(wants_small));
    plan.op = op;
    plan
}

#[inline]
pub fn put_back(mut plan: Box<Plan>) {
    plan.clear();
    let left = if is_small(&plan) { swap_own(Some(plan)) } else { Some(plan) };
    let Some(plan) = left else { return };
    let mut shared = SHARED.lock();
    let bytes = shared.iter().chain([&plan]).map(|plan| plan.capacity_bytes());
    if shared.len() < MAX_SHARED && bytes.sum::<usize>() <= MAX_SHARED_BYTES {
        shared.push(plan);
    }
}
