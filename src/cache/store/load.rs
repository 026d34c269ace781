//! A miss. One thread loads each entry; the others wait for it, and share its error.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::books::{Place, Record, Shelf};
use super::entry::{Entry, Name, View};
use super::imports::Pin;
use super::{Cause, Closer, Granted, Lease, State, Store};
use crate::sync::{Deadline, Wait};
use crate::{Error, KeyId, Kind, Result};

/// Entries are made this many at a time, side by side, so that they spread over a lane's counters.
const SLAB: usize = 64;
/// Errors of background loads that nobody has asked for yet.
const MAX_FAILURES: usize = 1 << 16;

#[derive(Default)]
pub struct Load {
    outcome: OnceLock<Result<()>>,
    /// Set if someone polls for this load, and does not wait.
    polled: OnceLock<()>,
    /// Set if its exporter has been released meanwhile, so that the entry must not stay idle.
    pub(super) unwanted: OnceLock<()>,
}

pub enum Found<M: 'static, G: Granted> {
    Live(Lease),
    /// The caller is the one to load it.
    Mine(Loader<M, G>),
    Loading(Arc<Load>),
}

/// The right and the duty to load one entry.
pub struct Loader<M: 'static, G: Granted> {
    store: &'static Store<M, G>,
    shelf: u64,
    name: Name,
    kind: Kind,
    load: Arc<Load>,
}

/// What a load has made.
pub struct Arrival<M: 'static, G: Granted> {
    pub key: KeyId,
    pub view: View,
    /// The length of the whole import.
    pub bytes: u64,
    pub keep_idle: bool,
    /// How long the driver took, if this load opened the import.
    pub open_time: Option<Duration>,
    // In this order, so that a refused entry's exporter hears only after the close.
    pub import: Pin<M, G>,
    pub grant: Option<G>,
}

impl<M, G: Granted> Store<M, G> {
    /// Looks under the lock. With `polling`, an earlier load's error is returned, once, and a load
    /// that is found or begun keeps its error for the next such call.
    pub fn find(
        &'static self,
        lane: usize,
        shelf: &Shelf,
        (name, kind): (&Name, Kind),
        polling: bool,
    ) -> Result<Found<M, G>> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let books = state.books.get_mut(&shelf.id).filter(|books| !state.closed && !books.dropped);
        let books = books.ok_or(Error::ShutDown)?;
        if let Some(&number) = books.live.get(name) {
            let lease = self.lanes.lease(lane, state.entries[number as usize].0);
            books.ledger(name.exporter, kind).account.count_hit(lane);
            return Ok(Found::Live(lease));
        }
        if let Some(error) = books.failures.remove(name).filter(|_| polling) {
            return Err(error);
        }
        let mine = !books.loads.contains_key(name);
        let load = books.loads.entry(*name).or_default().clone();
        if polling {
            let _ = load.polled.set(());
        }
        if !mine {
            return Ok(Found::Loading(load));
        }
        books.ledger(name.exporter, kind).counts.misses += 1;
        Ok(Found::Mine(Loader { store: self, shelf: shelf.id, name: *name, kind, load }))
    }

    /// Waits for another thread's load. Its own waits have deadlines, and its calls are watched.
    pub fn await_load(&self, name: &Name, load: &Load) -> Result<()> {
        let wait = Wait::new(&"waiting for another thread's map", name.exporter, Deadline::NEVER);
        let mut state = self.state.lock();
        loop {
            match load.outcome.get() {
                Some(outcome) => return outcome.clone(),
                None => wait.on(&self.changed, &mut state)?,
            }
        }
    }

    /// Ends a background load's lease. An entry that the limits would close at once is left for the
    /// poller to pick up; then it is returned, for a later [`Store::lease_ended`].
    pub fn leave(&self, lease: Lease) -> Option<&'static Entry> {
        let mut state = self.state.lock();
        let entry = lease.end()?;
        if state.open_books(entry.number()).is_some_and(|(r, _)| r.place == Place::Parked) {
            return Some(entry);
        }
        drop(state);
        self.lease_ended(entry, Closer::Caller);
        None
    }
}

impl<M, G: Granted> Loader<M, G> {
    /// Adds the entry and leases it, or passes the error on to the waiters. Also says whether
    /// anyone is polling for the outcome.
    pub fn finish(self, lane: usize, loaded: Result<Arrival<M, G>>) -> (Result<Lease>, bool) {
        let mut state = self.store.state.lock();
        let refusal = loaded.as_ref().ok().and_then(|arrival| self.refusal(&state, arrival));
        let result = match (loaded, refusal) {
            (Ok(arrival), None) => Ok(self.add(&mut state, lane, arrival)),
            (Ok(Arrival { import, grant, .. }), Some(error)) => {
                state.retired.push(super::Retired { parts: Some((import, grant)), busy: None });
                Err(error)
            }
            (Err(error), _) => Err(error),
        };
        self.conclude(&mut state, result.as_ref().map(drop).map_err(Error::clone));
        let polled = self.load.polled.get().is_some();
        self.store.finish(state, Closer::Caller);
        (result, polled)
    }

    fn refusal(&self, state: &State<M, G>, arrival: &Arrival<M, G>) -> Option<Error> {
        if state.closed || state.books.get(&self.shelf).is_none_or(|books| books.dropped) {
            return Some(Error::ShutDown);
        }
        match arrival.grant.as_ref().and_then(G::ended) {
            Some(Cause::PeerGone) => Some(Error::PeerGone { peer: self.name.exporter }),
            Some(_) => Some(Error::Revoked),
            None => state.imports.is_stale(&arrival.import.id).then_some(Error::Revoked),
        }
    }

    fn add(&self, state: &mut State<M, G>, lane: usize, arrival: Arrival<M, G>) -> Lease {
        let Arrival { key, view, bytes, keep_idle, open_time, import, grant } = arrival;
        let (name, kind, shelf) = (self.name, self.kind, self.shelf);
        let keep_idle = keep_idle && self.load.unwanted.get().is_none();
        let entry = state.unused_entry();
        let (number, lease) = (entry.number(), state.lanes.lease(lane, entry));
        state.imports.attach(&import.id, number);
        if let Some(grant) = &grant {
            state.by_grant.insert(grant.id(), number);
        }
        if let Some(books) = state.books.get_mut(&shelf) {
            let ledger = books.ledger(name.exporter, kind);
            ledger.entries.insert(number);
            if let Some(grant) = &grant {
                ledger.account.liveness.get_or_init(|| grant.liveness());
            }
            ledger.counts.opens += u64::from(open_time.is_some());
            ledger.counts.open_time += open_time.unwrap_or_default();
            entry.publish(&name, view, &ledger.account);
            let others = books.live.iter().map(|(name, n)| (name, state.entries[*n as usize].0));
            books.shelf.index.insert(&name, entry, others);
            books.live.insert(name, number);
            books.regions += 1;
            let users = books.imports.entry(import.id).or_default();
            books.bytes += if *users == 0 { bytes } else { 0 };
            *users += 1;
        }
        let place = Place::Parked;
        state.entries[number as usize].1 = Some(Record {
            name,
            key,
            kind,
            shelf,
            import,
            bytes,
            grant,
            place,
            keep_idle,
            idle_passes: 0,
        });
        state.meet_limits(shelf);
        let fits = state.books.get(&shelf).is_some_and(|books| !books.is_over_limit());
        if keep_idle && fits {
            state.put_on_ring(number);
        }
        lease
    }

    fn conclude(&self, state: &mut State<M, G>, outcome: Result<()>) {
        if let Some(books) = state.books.get_mut(&self.shelf) {
            books.loads.remove(&self.name);
            if let (Err(error), Some(())) = (&outcome, self.load.polled.get()) {
                if books.failures.len() >= MAX_FAILURES {
                    // Those who still care start their loads again, and meet the errors anew.
                    books.failures.clear();
                }
                books.failures.insert(self.name, error.clone());
            }
        }
        let _ = self.load.outcome.set(outcome);
        self.store.changed.notify_all();
    }
}

impl<M, G: Granted> Drop for Loader<M, G> {
    /// A loader that gives up hands the job on: its waiters look again.
    fn drop(&mut self) {
        if self.load.outcome.get().is_none() {
            self.conclude(&mut self.store.state.lock(), Ok(()));
        }
    }
}

impl<M, G: Granted> State<M, G> {
    fn unused_entry(&mut self) -> &'static Entry {
        loop {
            if let Some(number) = self.unused.pop() {
                return self.entries[number as usize].0;
            }
            let numbers = self.entries.len() as u32..(self.entries.len() + SLAB) as u32;
            let slab = Vec::from_iter(numbers.clone().map(Entry::new)).leak();
            self.entries.extend(slab.iter().map(|entry| (entry, None)));
            self.unused.extend(numbers.rev());
        }
    }
}
