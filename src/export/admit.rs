//! Turns located memory into an allocation that can be granted, doing that work once for each.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;
use parking_lot::MutexGuard;

use super::allocation::Allocation;
use super::locate::Located;
use super::sites::site_key;
use super::sweep;
use super::table::{TABLE, Table};
use crate::{Result, peer, runtime};

/// How many allocations are remembered after their last registration. This many fill 256 buckets.
const MAX_RECENT: usize = 224;

/// The allocations that were exported lately, by id, since a caching allocator hands out the same ones
/// again. They hold no GPU memory. One of many chunks is only listed, since it is large.
pub type Recent = HashMap<[u64; 2], Option<Arc<Allocation>>>;

/// Locks the table, with the allocation ready to be granted.
#[inline(always)]
pub fn admit(located: Located) -> Result<(MutexGuard<'static, Table>, Arc<Allocation>)> {
    let mut table = TABLE.lock();
    let allocation = match table.known(&located) {
        Some(allocation) => allocation,
        None => export(&mut table, located)?,
    };
    // Under the lock, so that teardown either sees the new registration or prevents it.
    runtime::check().map(|()| (table, allocation))
}

/// Unlocks for the driver's calls.
#[inline(never)]
fn export(table: &mut MutexGuard<Table>, located: Located) -> Result<Arc<Allocation>> {
    let layout = &located.layout;
    let new_bytes = if table.recent.contains_key(&layout.id) { 0 } else { layout.len };
    sweep::make_way_for(table, layout, new_bytes)?;
    let export = || peer::listen().and_then(|_| Allocation::new(&located, peer::new_serial()));
    let new = MutexGuard::unlocked(table, export)?;
    // Another thread may have been first, and all registrations must share one record of the chunks.
    if let Some(first) = table.known(&located) {
        return Ok(first);
    }
    if table.recent.len() == MAX_RECENT {
        table.recent.clear();
    }
    table.recent.insert(layout.id, (!located.spans.spilled()).then(|| new.clone()));
    Ok(new)
}

impl Table {
    #[inline(always)]
    fn known(&self, located: &Located) -> Option<Arc<Allocation>> {
        let of_site = self.sites.get(&site_key(&located.layout)).map(|site| &site.allocation);
        // Whether it follows its range is for the new registration to say.
        let is_as_new = |it: &&Arc<Allocation>| !it.follows_range.load(Relaxed);
        of_site.or_else(|| self.recent.get(&located.layout.id)?.as_ref().filter(is_as_new)).cloned()
    }
}
