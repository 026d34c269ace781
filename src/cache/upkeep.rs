//! The process's one store, and the work on it that no caller asks for.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Duration;

use super::open::Opened;
use super::store::{Cause, Choice, Chores, Closer, Entry, Granted, Lanes, Lease, Liveness, Store};
use crate::os::worker::Workers;
use crate::peer::{End, Grant};
use crate::watchdog::monitor;
use crate::watchdog::wait::{Deadline, Wait};
use crate::{Event, KeyId, PeerId, Result, events, life};

pub static LANES: Lanes = Lanes::new();
/// Several, so that one close that never returns does not keep all other memory pinned.
pub static CLOSERS: Workers = Workers::new("cic-close", 4);
/// Thousands of times as long as a processor keeps a store from the others.
const SETTLED: Duration = Duration::from_millis(2);

pub static STORE: LazyLock<Store<Opened, Grant>> = LazyLock::new(|| {
    let close_doomed = Box::new(|| {
        match life::is(life::EXITING) {
            // What the exiting thread has no time for is left to the driver.
            true => STORE.close_doomed(monitor::exit_has_time),
            false => CLOSERS.run(|| STORE.close_doomed(|| !life::is(life::EXITING))),
        }
    });
    let expire = Box::new(|shelf: std::sync::Arc<super::Shelf>| {
        CLOSERS.run_after(shelf.limits.unwatched_idle / 4, move || STORE.expire(&shelf));
    });
    let look_again = Box::new(|entries| {
        // Exit leaves to the driver whatever it finds leased.
        let in_time = || !life::is(life::EXITING);
        if in_time() {
            CLOSERS.run_after(SETTLED, move || _ = in_time().then(|| STORE.look_again(entries)));
        }
    });
    Store::new(&LANES, Chores { close_doomed, expire, look_again, drain: crate::ctx::drain })
});

impl Granted for Grant {
    fn id(&self) -> u64 {
        self.id
    }

    fn ended(&self) -> Option<Cause> {
        self.end().map(cause)
    }

    fn liveness(&self) -> Liveness {
        self.death_check()
    }
}

fn cause(end: End) -> Cause {
    match end {
        End::Revoked => Cause::Revoked,
        End::PeerGone => Cause::PeerGone,
    }
}

#[inline(always)]
pub fn lane() -> usize {
    thread_local!(static LANE: Cell<usize> = const { Cell::new(usize::MAX) });
    #[cold]
    fn take() -> usize {
        LANE.set(LANES.take());
        LANE.get()
    }
    match LANE.get() {
        usize::MAX => take(),
        lane => lane,
    }
}

/// Ends a lease, once.
#[inline(always)]
pub fn end(lease: &Lease, closer: Closer) {
    #[cold]
    fn report(entry: &Entry, closer: Closer) {
        if !life::is(life::FORKED) {
            STORE.lease_ended(entry, closer);
        }
    }
    if let Some(entry) = lease.end() {
        report(entry, closer);
    }
}

/// Says whether any of the grants is still leased or being opened.
pub fn grants_ended(grants: &[u64], end: End) -> bool {
    let done = STORE.retire(Choice::Grants(grants), cause(end), Closer::Background);
    if end == End::Revoked {
        announce_revoked(done.keys);
    }
    done.idle < grants.len()
}

pub fn announce_revoked(mut keys: Vec<KeyId>) {
    keys.sort_unstable();
    keys.dedup();
    keys.into_iter().for_each(|key| events::emit(Event::Revoked { key }));
}

pub fn retire_device(device: usize) {
    STORE.retire(Choice::Device(device), Cause::Released, Closer::Caller);
}

pub fn retire_everything() {
    STORE.retire(Choice::Everything, Cause::Released, Closer::Background);
}

/// Closes what has been retired, and waits for the closes that other threads have begun.
pub fn finish_closing(deadline: Deadline) -> Result<()> {
    STORE.close_doomed(|| !deadline.has_passed());
    let wait = Wait::new(&"waiting for mappings to close", PeerId::NONE, deadline);
    while STORE.is_closing() {
        wait.nap(Duration::from_micros(200))?;
        STORE.close_doomed(|| !deadline.has_passed());
    }
    Ok(())
}
