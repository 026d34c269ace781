//! Finds memory that the host has freed without revoking it, and ends the mappings that were kept for
//! a next use which has not come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::allocation::Allocation;
use super::end::Mappings;
use super::follow::Reason;
use super::sites::{Site, overlapping};
use super::table::{TABLE, Table};
use crate::handle::Layout;
use crate::scheduler::Queue;
use crate::{Result, cleanup, runtime};

/// How often mapped memory is checked if the host has promised to keep it, and if it has not.
const SLOW: Duration = Duration::from_secs(1);
const QUICK: Duration = Duration::from_millis(40);
/// The allocations that a slow sweep looks at in a second, at about a hundredth of a core.
const LOOKS_PER_SLOW: usize = 32_768;
/// How long mappings are kept for an allocation's next use.
const KEEP: Duration = Duration::from_secs(1);
/// Old allocations that one new registration checks. The sweep finds any more.
const MAX_NEIGHBOURS: usize = 16;
/// A new allocation also starts a check once this many bytes have been exported since the last one,
/// or an eighth of what that found mapped. So freed memory that peers pin is bounded in bytes.
const CHECK_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Schedule {
    /// When the next sweep runs.
    due: Option<Instant>,
    /// Whether that is as soon as memory with no promise needs.
    is_quick: bool,
    last_full: Option<Instant>,
    /// The pause that keeps quick sweeps to a twentieth of a core.
    rest: Duration,
    exported_bytes: u64,
    mapped_bytes: u64,
    /// The number of sites at which a new one next checks those that nobody maps.
    collect_at: usize,
}

/// Revokes every registration whose memory has been freed or replaced, and returns their number. One
/// that is checked or elastic, or has been suspended or refreshed, follows its range instead.
///
/// The library does this by itself for the memory that peers map. Call it after freeing, to have them
/// let go at once. It does not wait for them.
pub fn collect() -> Result<usize> {
    cleanup::enter()?;
    let all = allocations(&TABLE.lock(), false, |_| true);
    revoke_freed(all, Reason::Collect)
}

fn allocations(
    table: &Table,
    only_mapped: bool,
    chosen: fn(&Site) -> bool,
) -> Vec<Arc<Allocation>> {
    let allocation = |site: &Site| chosen(site).then(|| site.allocation.clone());
    match only_mapped {
        true => table.grants.keys().filter_map(|key| allocation(table.sites.get(key)?)).collect(),
        false => table.sites.values().filter_map(allocation).collect(),
    }
}

/// Looks at all of them before it returns the first error, so that no allocation can hide the others.
fn revoke_freed(allocations: Vec<Arc<Allocation>>, reason: Reason) -> Result<usize> {
    let (mut ended, mut outcome) = (0, Ok(()));
    for allocation in allocations {
        outcome = outcome.and(allocation.look(reason).map(|finding| ended += finding.ended));
    }
    outcome.map(|()| ended)
}

fn slow_pause(table: &Table) -> Duration {
    SLOW * table.grants.len().div_ceil(LOOKS_PER_SLOW).max(1) as u32
}

/// The chosen sites that peers map. For many, this order is several times as fast as that of the grants.
fn mapped_by_address(table: &Table, chosen: fn(&Site) -> bool) -> impl Iterator<Item = &Site> {
    let sites = table.sites.iter();
    sites.filter(move |(key, site)| chosen(site) && table.grants.contains_key(*key)).map(|it| it.1)
}

/// Sees that a sweep is due, after a grant or a change that leaves memory with no promise.
pub fn keep_going(table: &mut Table, is_unpromised: bool) {
    if table.sweep.due.is_some() && (table.sweep.is_quick || !is_unpromised) {
        return;
    }
    table.sweep.is_quick = is_unpromised;
    let slow = slow_pause(table);
    let pause = if is_unpromised { table.sweep.rest.clamp(QUICK, slow) } else { slow };
    let due = Instant::now() + pause;
    if runtime::is_running() && table.sweep.due.is_none_or(|planned| planned > due) {
        table.sweep.due = Some(due);
        Queue::Sweep.run_after(pause, move || sweep(due));
    }
}

fn sweep(due: Instant) {
    let (mut table, start) = (TABLE.lock(), Instant::now());
    // An earlier one has taken its place.
    if table.sweep.due != Some(due) {
        return;
    }
    let is_full = table.sweep.last_full.is_none_or(|last| last.elapsed() >= slow_pause(&table));
    let spares = |table: &Table| {
        let automatic = table.sites.values().filter_map(|site| site.automatic.as_ref());
        Vec::from_iter(
            automatic.filter(|it| it.is_spare()).map(|it| (it.key.credential.serial, it.last_use)),
        )
    };
    let old = spares(&table).into_iter().filter(|(_, last_use)| last_use.elapsed() >= KEEP);
    table.end(old.map(|(serial, _)| serial), Mappings::Close);
    let chosen = mapped_by_address(&table, if is_full { |_| true } else { Site::is_unpromised });
    let chosen = chosen.map(|site| site.allocation.clone()).collect();
    if let Err(error) = MutexGuard::unlocked(&mut table, || revoke_freed(chosen, Reason::Routine)) {
        log::debug!("the sweep for freed memory has missed some: {error}");
    }
    if is_full {
        table.sweep.last_full = Some(start);
    }
    (table.sweep.due, table.sweep.rest) = (None, 20 * start.elapsed());
    let any_unpromised = mapped_by_address(&table, Site::is_unpromised).next().is_some();
    if !table.grants.is_empty() || !spares(&table).is_empty() {
        keep_going(&mut table, any_unpromised);
    }
}

/// Revokes the registrations whose memory `new` has taken the place of, and from time to time looks
/// for other freed memory. `new_bytes` is 0 if it was exported lately. It may unlock for a while.
pub fn make_way_for(table: &mut MutexGuard<Table>, new: &Layout, new_bytes: u64) -> Result<()> {
    let overlapped = overlapping(&table.sites, new.range()).take(MAX_NEIGHBOURS);
    let overlapped = Vec::from_iter(overlapped.map(|site| site.allocation.clone()));
    table.sweep.exported_bytes += new_bytes;
    if table.sweep.exported_bytes >= CHECK_BYTES.max(table.sweep.mapped_bytes / 8) {
        let mapped = allocations(table, true, |_| true);
        table.sweep.mapped_bytes = mapped.iter().map(|it| it.layout.len).sum();
        table.sweep.exported_bytes = 0;
        MutexGuard::unlocked(table, || revoke_freed(mapped, Reason::Routine))?;
    }
    // Memory that no peer maps and that nothing overlaps is found by no other check.
    if table.sites.len() >= table.sweep.collect_at.max(1024) {
        table.sweep.collect_at = usize::MAX;
        let unpromised = allocations(table, false, Site::is_unpromised);
        let collected = MutexGuard::unlocked(table, || revoke_freed(unpromised, Reason::Routine));
        table.sweep.collect_at = 2 * table.sites.len();
        collected?;
    }
    for old in overlapped {
        MutexGuard::unlocked(table, || old.look_at(new.range(), Reason::Routine))?;
    }
    Ok(())
}
