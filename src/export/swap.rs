//! The calls by which a host says that the pages behind its registrations go, come back, or change.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rangemap::RangeSet;

use super::follow::Reason;
use super::revoke::Purpose;
use super::sites::site_key;
use super::table::TABLE;
use super::{Registration, Revocation};
use crate::{Error, Result, Unshareable, runtime};

impl Registration {
    /// Has every importer let go of the pages, and keeps the key. It waits for leases as
    /// [`revoke`](Self::revoke) does, and may be repeated after [`Error::StillLeased`].
    ///
    /// Once all the registrations of some chunks are suspended or revoked, unmapping those frees them.
    /// Until [`resume`](Self::resume), the key gives [`Error::Suspended`].
    pub fn suspend(&self, timeout: Duration) -> Result<()> {
        suspend_all([self], timeout)
    }

    /// Serves the pages that are behind the range now. Importers of VMM memory get them at the address
    /// that they had before.
    ///
    /// If the range has a hole, and is not [elastic](crate::RegisterOptions::elastic), the call fails
    /// and the key stays suspended.
    pub fn resume(&self) -> Result<()> {
        runtime::check()?;
        resume_all([self], runtime::config().peer_timeout)
    }

    /// Says that the VMM chunks under `len` bytes at `offset` have just been swapped, mapped or
    /// unmapped. After `Ok`, every importer has the new pages at its old address, under its leases too.
    ///
    /// The cost follows the number of those chunks, and the others stay in use. No peer may be using
    /// the changed ones meanwhile, as its work would fault. The call waits up to
    /// [`Config::peer_timeout`](crate::Config::peer_timeout). It may be repeated, also after
    /// [`Error::PeerFailed`], which names an importer that could not map the new pages under its leases.
    pub fn refresh(&self, offset: usize, len: usize) -> Result<()> {
        runtime::check()?;
        refresh_all([(self, offset, len)], runtime::config().peer_timeout)
    }
}

/// Suspends many registrations in one round, under one timeout. See [`Registration::suspend`].
pub fn suspend_all<'a>(
    registrations: impl IntoIterator<Item = &'a Registration>,
    timeout: Duration,
) -> Result<()> {
    Revocation::start_suspend(registrations, timeout)?.finish()
}

/// Resumes many registrations, or none of them. See [`Registration::resume`]. It waits only for
/// importers that still have some of the old pages.
pub fn resume_all<'a>(
    registrations: impl IntoIterator<Item = &'a Registration>,
    timeout: Duration,
) -> Result<()> {
    Revocation::start_resume(registrations, timeout)?.finish()
}

/// Announces many swaps, each a registration with an offset and a length, under one timeout. See
/// [`Registration::refresh`].
pub fn refresh_all<'a>(
    swaps: impl IntoIterator<Item = (&'a Registration, usize, usize)>,
    timeout: Duration,
) -> Result<()> {
    Revocation::start_refresh(swaps, timeout)?.finish()
}

impl<'a> Revocation<'a> {
    /// Begins a [`suspend_all`]. Never waits.
    pub fn start_suspend(
        registrations: impl IntoIterator<Item = &'a Registration>,
        timeout: Duration,
    ) -> Result<Self> {
        runtime::check()?;
        let registrations = Vec::from_iter(registrations);
        let serials = || registrations.iter().filter_map(|registration| registration.serial());
        let allocations = registrations.iter().filter_map(|it| it.allocation.as_ref());
        allocations.for_each(|allocation| allocation.follows_range.store(true, Relaxed));
        let mut table = TABLE.lock();
        table.suspend(serials());
        let spares = table.end_spares_under(serials());
        let ticket = |serial| table.live(serial).map_or(Some(serial), |record| record.suspension());
        let tickets = registrations.iter().map(|it| (*it, it.serial().and_then(ticket)));
        Ok(Self::of_tickets(&table, tickets.collect(), spares, timeout, Purpose::Tickets))
    }

    /// Begins a [`resume_all`]. Never waits for a peer.
    pub fn start_resume(
        registrations: impl IntoIterator<Item = &'a Registration>,
        timeout: Duration,
    ) -> Result<Self> {
        let whole = |registration: &'a Registration| (registration, registration.range());
        let parts = Vec::from_iter(registrations.into_iter().map(whole));
        look_at_all(&parts, Reason::Routine)?;
        for (registration, range) in parts.iter().filter(|(it, _)| !it.is_elastic()) {
            if let Some(ptr) =
                registration.allocation.as_ref().and_then(|it| it.first_hole(range.clone()))
            {
                return Err(Error::NotShareable { ptr, cause: Unshareable::Hole });
            }
        }
        TABLE.lock().resume(parts.iter().filter_map(|(registration, _)| registration.serial()));
        Ok(Self::after_news(&parts, timeout, Purpose::Tickets))
    }

    /// Begins a [`refresh_all`]. Never waits for a peer.
    pub fn start_refresh(
        swaps: impl IntoIterator<Item = (&'a Registration, usize, usize)>,
        timeout: Duration,
    ) -> Result<Self> {
        let part = |(registration, offset, len): (&'a Registration, usize, usize)| {
            let key = registration.key().slice(offset, len)?;
            Ok((registration, key.address..key.address + key.len))
        };
        let parts: Vec<_> = swaps.into_iter().map(part).collect::<Result<_>>()?;
        let purpose = Purpose::Refresh(Instant::now());
        look_at_all(&parts, Reason::Refresh).map(|()| Self::after_news(&parts, timeout, purpose))
    }

    fn after_news(
        parts: &[(&'a Registration, Range<u64>)],
        timeout: Duration,
        purpose: Purpose,
    ) -> Self {
        let mut table = TABLE.lock();
        let tickets = table.await_news(parts.iter().map(|(registration, _)| registration.serial()));
        let tickets = parts.iter().map(|(registration, _)| *registration).zip(tickets);
        Self::of_tickets(&table, tickets.collect(), Vec::new(), timeout, purpose)
    }
}

/// Looks at each chunk once, however many registrations have it.
fn look_at_all(parts: &[(&Registration, Range<u64>)], reason: Reason) -> Result<()> {
    runtime::check()?;
    let mut sites = hashbrown::HashMap::new();
    for (registration, range) in parts.iter().filter(|(_, range)| !range.is_empty()) {
        if let Some(allocation) = &registration.allocation {
            allocation.follows_range.store(true, Relaxed);
            let new = || (allocation, RangeSet::new());
            sites.entry(site_key(&allocation.layout)).or_insert_with(new).1.insert(range.clone());
        }
    }
    for (allocation, ranges) in sites.into_values() {
        for range in ranges {
            allocation.look_at(range, reason)?.unusable.map_or(Ok(()), Err)?;
        }
    }
    let table = TABLE.lock();
    let mut serials = parts.iter().filter_map(|(registration, _)| registration.serial());
    if serials.all(|serial| table.live(serial).is_some()) { Ok(()) } else { Err(Error::Revoked) }
}
