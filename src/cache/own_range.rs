//! A VMM range of this process's own that it uses from another GPU. The addresses are the host's, so a
//! swap needs no new mapping; but the new chunks come without that GPU's access.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::store::ImportId;
use super::upkeep::STORE;
use crate::ctx::Context;
use crate::peer::{Grant, PageFollower, PageNews};
use crate::scheduler::Queue;
use crate::{Result, driver, vmm};

pub struct OwnRange {
    id: ImportId,
    base: u64,
    grant: Arc<Grant>,
    /// The GPUs that use it and do not hold it.
    others: Mutex<BTreeSet<usize>>,
}

impl OwnRange {
    pub fn new(id: ImportId, base: u64, grant: &Arc<Grant>) -> Arc<Self> {
        let range = Arc::new(Self { id, base, grant: grant.clone(), others: Mutex::default() });
        grant.follow(Arc::downgrade(&range) as _);
        range
    }

    /// Comes before that GPU is given access, so that no later swap is missed.
    pub fn add_device(&self, ordinal: usize) -> Result<()> {
        self.others.lock().extend(is_elsewhere(self.base, ordinal)?.then_some(ordinal));
        Ok(())
    }
}

fn is_elsewhere(ptr: u64, ordinal: usize) -> Result<bool> {
    driver::pointer_info(ptr).map(|info| !info.is_cuda || info.device != ordinal)
}

/// Gives a GPU access to the chunks at these addresses, unless it holds them.
pub fn renew_access(part: Range<u64>, ordinal: usize) -> Result<()> {
    if !is_elsewhere(part.start, ordinal)? {
        return Ok(());
    }
    let context = Context::of(ordinal)?;
    let _entered = context.enter()?;
    let first = vmm::chunk_at(part.start)?.map_or(part.start, |(chunk, _)| chunk.base);
    vmm::give_own_access(first..part.end, &context)
}

impl PageFollower for OwnRange {
    fn pages_changed(self: Arc<Self>, PageNews { unused, .. }: PageNews) {
        let others = self.others.lock().clone();
        if others.is_empty() {
            return;
        }
        // From now on the library's calls see to what they touch. A `refresh` also serves pointers.
        STORE.set_incomplete(&self.id, true);
        let Some(Range { start, end }) = unused else { return };
        Queue::Remap(self.id.exporter).run(move || {
            let renew = |ordinal| renew_access(self.base + start..self.base + end, ordinal);
            if let Err(error) = others.into_iter().try_for_each(renew)
                && STORE.users(&self.id).leases > 0
            {
                self.grant.report_failed_remap(&error);
            }
        });
    }
}
