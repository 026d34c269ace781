//! Waits for importers to let go.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Registration;
use super::allocation::Allocation;
use super::end::Mappings;
use super::sites::overlapping;
use super::table::{CHANGED, Record, TABLE, Table};
use crate::monitor::wait::{Deadline, Wait};
use crate::peer::Client;
use crate::{Error, Holders, PeerId, Result, runtime};

/// Revokes many registrations in one round, under one timeout. See [`Registration::revoke`].
///
/// After [`Error::StillLeased`], [`Holders::positions`] says which of them are still in use.
pub fn revoke_all<'a>(
    registrations: impl IntoIterator<Item = &'a Registration>,
    timeout: Duration,
) -> Result<()> {
    Revocation::start(registrations, timeout)?.finish()
}

/// A [`revoke_all`] or another wait for importers that has begun, for callers that must wait in slices, as an interpreter that
/// checks for signals does. Dropping it ends the wait, and not the revocation.
#[must_use]
pub struct Revocation<'a> {
    registrations: Waits<'a>,
    /// The serials that have not been seen to complete.
    pending: Vec<u64>,
    asked: Vec<Asked>,
    start: Instant,
    timeout: Duration,
    purpose: Purpose,
}

/// Registrations, each with the record that must go.
type Waits<'a> = SmallVec<[(&'a Registration, Option<u64>); 1]>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Revoke,
    /// A suspension or a resumption.
    Tickets,
    /// A refresh that began at this time.
    Refresh(Instant),
    /// A drop, with this much patience.
    Drop(Duration),
    /// Also waits for owners to be dropped.
    Reclaim,
}

/// An importer that is waited for, and its counts at the start.
struct Asked {
    client: Arc<Client>,
    packets: u64,
    leases_reported: u64,
}

impl<'a> Revocation<'a> {
    /// Bars new mappings and tells the importers. Never waits.
    pub fn start(
        registrations: impl IntoIterator<Item = &'a Registration>,
        timeout: Duration,
    ) -> Result<Self> {
        runtime::check_not_forked()?;
        let registrations = registrations.into_iter().collect();
        Ok(Self::of(registrations, timeout, Purpose::Revoke))
    }

    /// Like [`Revocation::start`], for a destructor: no event follows a timeout, and drops in a row
    /// share one wait for an importer that keeps its leases.
    pub fn start_drop(registration: &'a Registration, timeout: Duration) -> Result<Self> {
        runtime::check_not_forked()?;
        Ok(Self::of([registration].into(), timeout, Purpose::Drop(timeout)))
    }

    /// For a drop or a close, after which nobody listens for the event.
    pub(super) fn end_quietly(
        registration: &'a Registration,
        mappings: Mappings,
        patience: Duration,
    ) -> Result<()> {
        let mut table = TABLE.lock();
        table.end(registration.serial(), mappings);
        if registration.serial().is_none_or(|serial| !table.records.contains_key(&serial)) {
            return Ok(());
        }
        let revocation =
            Self::of_ended(&table, [registration].into(), patience, Purpose::Drop(patience));
        drop(table);
        revocation.finish()
    }

    /// Of the memory that overlaps `range`, ends the automatic registrations that no share needs, and
    /// waits for all that have ended.
    pub(crate) fn of_unneeded(range: Range<u64>, timeout: Duration) -> Self {
        let mut table = TABLE.lock();
        let sites = overlapping(&table.sites, range.clone());
        let unneeded = sites.filter_map(|site| site.automatic.as_ref().filter(|it| it.shares == 0));
        let unneeded = Vec::from_iter(unneeded.map(|it| it.key.credential.serial));
        table.end(unneeded, Mappings::Close);
        let is_within = |serial: &&u64| {
            let Record { address, len, .. } = table.records[*serial];
            address < range.end && range.start < address + len
        };
        let pending = table.ending.iter().filter(is_within).copied().collect();
        Self::waiting_for(&table, pending, timeout, Purpose::Reclaim)
    }

    /// Waits for each registration's ticket, and for `others`.
    pub(super) fn of_tickets(
        table: &Table,
        registrations: Waits<'a>,
        mut others: Vec<u64>,
        timeout: Duration,
        purpose: Purpose,
    ) -> Self {
        others.extend(registrations.iter().filter_map(|(_, ticket)| *ticket));
        others.retain(|serial| table.records.contains_key(serial));
        Self { registrations, ..Self::waiting_for(table, others, timeout, purpose) }
    }

    fn of(
        registrations: SmallVec<[&'a Registration; 1]>,
        timeout: Duration,
        purpose: Purpose,
    ) -> Self {
        let mut table = TABLE.lock();
        table.end(registrations.iter().filter_map(|it| it.serial()), Mappings::Close);
        Self::of_ended(&table, registrations, timeout, purpose)
    }

    fn of_ended(
        table: &Table,
        registrations: SmallVec<[&'a Registration; 1]>,
        timeout: Duration,
        purpose: Purpose,
    ) -> Self {
        let serials = registrations.iter().filter_map(|registration| registration.serial());
        let pending = serials.filter(|serial| table.records.contains_key(serial)).collect();
        let mut revocation = Self::waiting_for(table, pending, timeout, purpose);
        // Time that others have spent on a silent importer counts, but a repeat waits in full.
        if !registrations.iter().any(|registration| registration.timed_out.load(Relaxed)) {
            let spent = revocation.asked.iter().map(|asked| asked.client.health.lock().silent_for);
            revocation.timeout = timeout.saturating_sub(spent.max().unwrap_or_default());
        }
        revocation.registrations = registrations.iter().map(|it| (*it, it.serial())).collect();
        revocation
    }

    fn waiting_for(table: &Table, pending: Vec<u64>, timeout: Duration, purpose: Purpose) -> Self {
        let asked = holders(table, &pending).map(|client| {
            let health = client.health.lock();
            Asked {
                client: client.clone(),
                packets: health.packets,
                leases_reported: health.leases_reported_before,
            }
        });
        let (asked, registrations) = (asked.collect(), SmallVec::new());
        Self { registrations, pending, asked, start: Instant::now(), timeout, purpose }
    }

    /// Waits for at most `slice`. `Ok(true)` and errors are the outcome of the revocation, and
    /// `Ok(false)` means that there is none yet.
    pub fn wait(&mut self, slice: Duration) -> Result<bool> {
        runtime::check_not_forked()?;
        if !self.wait_for_holders(slice)? {
            return Ok(false);
        }
        let mut registrations = self.registrations.iter().map(|(registration, _)| registration);
        if let Purpose::Refresh(start) = self.purpose {
            let mut allocations = registrations.clone().filter_map(|it| it.allocation.as_ref());
            let since =
                |it: &Arc<Allocation>| it.failed_remap.lock().clone().filter(|it| it.0 >= start);
            allocations.find_map(since).map_or(Ok(()), |failed| Err(failed.1))?;
        }
        match self.purpose {
            Purpose::Drop(_) | Purpose::Reclaim => Ok(true),
            _ if registrations.any(|it| it.portable.load(Relaxed)) => Err(Error::Unverified),
            _ => Ok(true),
        }
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        self.wait(Duration::MAX).map(drop)
    }

    fn wait_for_holders(&mut self, slice: Duration) -> Result<bool> {
        if self.pending.is_empty() && self.purpose != Purpose::Reclaim {
            return Ok(true);
        }
        let whole = Deadline::since(self.start, self.timeout);
        let is_last = whole.remaining() <= slice;
        let deadline = if is_last { whole } else { Deadline::after(slice) };
        let peer = if let [only] = &self.asked[..] { only.client.peer().id } else { PeerId::NONE };
        let wait = Wait::new(&"waiting for importers to let go", peer, deadline);
        let mut table = TABLE.lock();
        let error = loop {
            while self.pending.pop_if(|serial| !table.records.contains_key(serial)).is_some() {}
            let owners = if self.purpose == Purpose::Reclaim { table.owners_dropping } else { 0 };
            if self.pending.is_empty() && owners == 0 {
                return Ok(true);
            }
            match self.check_holders(&table).and_then(|()| wait.on(&CHANGED, &mut table)) {
                Ok(()) => {}
                Err(Error::Timeout { .. }) if !is_last => return Ok(false),
                Err(Error::Timeout { what, after }) => break self.time_out(&table, what, after),
                Err(error) => break error,
            }
        };
        for (registration, _) in
            self.registrations.iter().filter(|_| self.purpose == Purpose::Revoke)
        {
            if let Some(record) = registration.serial().and_then(|it| table.records.get_mut(&it)) {
                record.announce = true;
                registration.timed_out.store(true, Relaxed);
            }
        }
        Err(error)
    }

    /// Fails if there is no use in waiting for one of them.
    fn check_holders(&self, table: &Table) -> Result<()> {
        for Asked { client, leases_reported, .. } in &self.asked {
            let holds = || holders(table, &self.pending).any(|holder| Arc::ptr_eq(holder, client));
            client.check_not_hung().or_else(|hang| if holds() { Err(hang) } else { Ok(()) })?;
            // Drops in a row share one wait for an importer that keeps its leases.
            let health = client.health.lock();
            if matches!(self.purpose, Purpose::Drop(patience) if health.has_outlasted(patience))
                && health.leases_reported != *leases_reported
            {
                return Err(Error::Timeout { what: "importers to let go", after: Duration::ZERO });
            }
        }
        Ok(())
    }

    fn time_out(&self, table: &Table, what: &'static str, after: Duration) -> Error {
        for Asked { client, packets, .. } in &self.asked {
            client.health.lock().note_silence(*packets, after);
        }
        let mut peers = Vec::new();
        for client in holders(table, &self.pending) {
            if let Purpose::Drop(patience) = self.purpose {
                client.health.lock().give_up(patience);
            }
            peers.push(client.peer());
        }
        // With no holder, it is this process's own export or destructor that has not finished.
        if peers.is_empty() {
            return Error::Timeout { what, after };
        }
        peers.sort();
        let is_held =
            |serial: &Option<u64>| serial.is_some_and(|it| table.records.contains_key(&it));
        let positions =
            (0..).zip(&self.registrations).filter(|(_, (_, it))| is_held(it)).map(|(at, _)| at);
        let is_single = self.registrations.len() == 1;
        Error::StillLeased {
            holders: Holders { peers: peers.into(), positions: positions.collect(), is_single },
        }
    }
}

/// Each client that any of these ended registrations waits for, once.
fn holders<'a>(
    table: &'a Table,
    serials: &[u64],
) -> impl Iterator<Item = &'a Arc<Client>> + use<'a> {
    let records = serials.iter().filter_map(|serial| table.records.get(serial));
    let awaited = records.flat_map(|record| &record.awaited);
    hashbrown::HashSet::<&u64>::from_iter(awaited)
        .into_iter()
        .map(|token| &table.holdings[token].client)
}
