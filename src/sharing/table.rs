//! This process's shares. No driver call is made under the lock.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::lifetime::{ENDING, LIVE, Lifetime, MAX_COPIES};
use crate::export::{self, Loan, Owner};
use crate::peer::{self, LiveRow, SHARE_COUNTS, ShareRequest, ShareSender};
use crate::scheduler::Queue;
use crate::sync::{AtomicBool, LazyLock, Mutex, remove_and_shrink};
use crate::{Error, Result, runtime};

/// The facts in a share's row: its [phase](super::lifetime), and the streams whose work it waits for.
pub const PHASE: usize = 0;
pub const BUSY_STREAMS: usize = 1;
/// In place of that number, once the work of any of them has failed.
pub const FAILED: u64 = u64::MAX;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(|| {
    peer::share_with(&Shares);
    Mutex::new(Table::default())
});
/// Whether `Table::ending` may have any, so that most runs of requests take no lock for it.
static ANY_ENDING: LazyLock<AtomicBool> = LazyLock::new(|| AtomicBool::new(false));
/// Held by the one thread that is deciding on shares. It is taken before any other lock.
static DECIDING: LazyLock<Mutex<()>> = LazyLock::new(|| Mutex::new(()));
/// The rounds of decisions that a thread makes before it goes back to its own work.
const ROUNDS: usize = 4;
/// Waking threads to drop an owner costs more than the rest of a small share. So where a drop only
/// returns blocks to a caching allocator, owners are gathered for this long, up to this many bytes.
const GATHER: (Duration, u64) = (Duration::from_millis(5), 16 << 20);

#[derive(Default)]
struct Table {
    /// By serial.
    shares: HashMap<u64, Share>,
    /// Those that have been marked as ending, and that no thread has taken on yet.
    ending: Vec<u64>,
    copies_made: u64,
    warning_is_due: bool,
    /// The owners of shares that have ended, and the bytes of those.
    gathered: (Vec<Owner>, u64),
}

pub struct Share {
    row: LiveRow,
    loans: Vec<Loan>,
    owner: Owner,
    bytes: u64,
    lifetime: Lifetime,
    work_failed: bool,
    keys_were_used: bool,
    was_warned_of: bool,
    pub allocator_caches: bool,
}

impl Share {
    pub fn new(row: LiveRow, loans: Vec<Loan>, owner: Owner, bytes: u64) -> Self {
        let (lifetime, work_failed, keys_were_used, was_warned_of) = Default::default();
        Self {
            row,
            loans,
            owner,
            bytes,
            lifetime,
            work_failed,
            keys_were_used,
            was_warned_of,
            allocator_caches: false,
        }
    }

    fn set_busy_streams(&mut self, count: u64) {
        self.lifetime.busy_streams = count;
        self.row.set_fact(BUSY_STREAMS, if self.work_failed { FAILED } else { count });
    }
}

impl Table {
    /// Changes a share, if it has not ended. [`settle`] must follow.
    fn change(&mut self, serial: u64, change: impl FnOnce(&mut Share)) {
        let Some(share) = self.shares.get_mut(&serial) else { return };
        let before = share.lifetime.unopened() as u64;
        change(share);
        let after = share.lifetime.unopened() as u64;
        if after != before {
            let mut counts = SHARE_COUNTS.lock();
            counts.unopened = counts.unopened + after - before;
        }
        if share.lifetime.begin_ending() {
            share.row.set_fact(PHASE, ENDING);
            self.ending.push(serial);
            ANY_ENDING.store(true, SeqCst);
        }
        if after > before && !std::mem::replace(&mut self.warning_is_due, true) {
            Queue::Log.run_after(runtime::config().hang_soft, warn_of_old_copies);
        }
    }

    /// Puts off the drop of an owner, if there is room. See [`GATHER`].
    fn gather(&mut self, owner: &Owner, bytes: u64) {
        let (owners, total) = &mut self.gathered;
        if total.saturating_add(bytes) > GATHER.1 {
            return;
        }
        if owners.is_empty() {
            Queue::Quick.run_after(GATHER.0, || TABLE.lock().drop_gathered());
        }
        owners.push(owner.clone());
        *total += bytes;
    }

    fn drop_gathered(&mut self) {
        for owner in std::mem::take(&mut self.gathered).0 {
            export::take_back(Vec::new(), false, owner);
        }
    }

    fn change_all(&mut self, change: impl Fn(&mut Share)) {
        for serial in Vec::from_iter(self.shares.keys().copied()) {
            self.change(serial, &change);
        }
    }
}

pub fn add(serial: u64, share: Share) {
    let mut table = TABLE.lock();
    let mut counts = SHARE_COUNTS.lock();
    (counts.live, counts.bytes) = (counts.live + 1, counts.bytes + share.bytes);
    table.shares.insert(serial, share);
}

/// Notes that a share waits for one more stream. No copy of it has been made yet.
pub fn stream_is_busy(serial: u64) {
    TABLE.lock().change(serial, |share| share.set_busy_streams(share.lifetime.busy_streams + 1));
}

/// Notes that the work of one of a share's streams is over.
pub fn stream_is_done(serial: u64, succeeded: bool) {
    TABLE.lock().change(serial, |share| {
        share.work_failed |= !succeeded;
        share.set_busy_streams(share.lifetime.busy_streams - 1);
    });
    settle_later();
}

/// Numbers a new copy of a share that its sender still has.
pub fn new_copy(serial: u64) -> Result<u64> {
    let mut table = TABLE.lock();
    let unopened = table.shares.get(&serial).ok_or(Error::Revoked)?.lifetime.unopened();
    Error::check_limit("unopened copies of a share", unopened + 1, MAX_COPIES)?;
    table.copies_made += 1;
    let copy = table.copies_made;
    table.change(serial, |share| share.lifetime.add_copy(copy, Instant::now()));
    Ok(copy)
}

pub fn cancel(serial: u64) {
    TABLE.lock().change(serial, |share| share.lifetime.cancel(|_| true));
}

pub fn cancel_copy(serial: u64, copy: u64) {
    TABLE.lock().change(serial, |share| share.lifetime.remove_copy(copy));
    settle_later();
}

pub fn is_unopened(serial: u64, copy: u64) -> bool {
    TABLE.lock().shares.get(&serial).is_some_and(|share| share.lifetime.has_copy(copy))
}

pub fn sender_is_done(serial: u64) {
    TABLE.lock().change(serial, |share| share.lifetime.sender_is_done());
    settle();
}

/// Cancels the serialised copies of this process's shares that have stayed unopened for at least
/// `age`, and returns their number. A share that nothing else keeps then ends.
pub fn cancel_unopened(age: Duration) -> Result<usize> {
    runtime::check_not_forked()?;
    if !runtime::has_started() {
        return Ok(0);
    }
    // A copy whose opening is still unread is not cancelled, and so not counted.
    peer::catch_up_with_importers();
    let mut table = TABLE.lock();
    let before = SHARE_COUNTS.lock().unopened;
    table.change_all(|share| share.lifetime.cancel(|made| made.elapsed() >= age));
    let cancelled = before - SHARE_COUNTS.lock().unopened;
    drop(table);
    settle();
    Ok(cancelled as usize)
}

/// Decides on the shares that are marked as ending. What it reads meanwhile may mark more.
fn settle() {
    for _ in 0..ROUNDS {
        if !ANY_ENDING.load(SeqCst) {
            return;
        }
        decide();
    }
    settle_later();
}

fn settle_later() {
    if ANY_ENDING.load(SeqCst) {
        Queue::Quick.run(settle);
    }
}

fn decide() {
    let _deciding = DECIDING.lock();
    ANY_ENDING.store(false, SeqCst);
    let ending = std::mem::take(&mut TABLE.lock().ending);
    if ending.is_empty() {
        return;
    }
    peer::catch_up_with_importers();
    let mut table = TABLE.lock();
    for serial in ending {
        let Some(share) = table.shares.get_mut(&serial) else { continue };
        if !share.lifetime.decide() {
            share.row.set_fact(PHASE, LIVE);
        } else if let Some(share) = remove_and_shrink(&mut table.shares, &serial) {
            let Share { row, loans, owner, bytes, keys_were_used, allocator_caches, .. } = share;
            drop(row);
            if allocator_caches {
                table.gather(&owner, bytes);
            }
            export::take_back(loans, keys_were_used, owner);
            let mut counts = SHARE_COUNTS.lock();
            (counts.live, counts.bytes) = (counts.live - 1, counts.bytes - bytes);
        }
    }
}

/// Ends the shares that receivers have let go of by now, also those that another thread is ending.
pub fn catch_up() {
    peer::catch_up_with_importers();
    decide();
    TABLE.lock().drop_gathered();
    settle_later();
}

fn warn_of_old_copies() {
    let (mut table, age) = (TABLE.lock(), runtime::config().hang_soft);
    let (mut shares, mut bytes, mut next) = (0, 0, None::<Duration>);
    for share in table.shares.values_mut().filter(|share| !share.was_warned_of) {
        let Some(oldest) = share.lifetime.copy_times().min() else { continue };
        match age.checked_sub(oldest.elapsed()) {
            Some(left) => next = Some(next.map_or(left, |next| next.min(left))),
            None => (shares, bytes, share.was_warned_of) = (shares + 1, bytes + share.bytes, true),
        }
    }
    table.warning_is_due = next.is_some();
    drop(table);
    next.inspect(|next| Queue::Log.run_after((*next).max(age / 4), warn_of_old_copies));
    if shares > 0 && runtime::is_running() {
        log::warn!(
            "{shares} shares of {bytes} bytes in all have a serialised copy that nobody has opened for \
             {age:?}; their memory stays in use until it is opened, or cancel_unopened is called"
        );
    }
}

struct Shares;

impl ShareSender for Shares {
    fn request(&self, client: u64, serial: u64, request: ShareRequest) {
        TABLE.lock().change(serial, |Share { lifetime, keys_were_used, .. }| match request {
            ShareRequest::Hold { copy } => lifetime.hold(client, copy),
            ShareRequest::Copy { copy } => lifetime.add_copy(copy, Instant::now()),
            ShareRequest::Discard { copy } => lifetime.remove_copy(copy),
            ShareRequest::UseKeys => *keys_were_used = true,
            ShareRequest::Release => lifetime.release(client, 1),
        });
    }

    fn departed(&self, client: u64) {
        TABLE.lock().change_all(|share| {
            // It may have given a key away, and died before its word of that had left.
            share.keys_were_used |= share.lifetime.is_held_by(client);
            share.lifetime.release(client, u64::MAX);
        });
    }

    fn settle(&self) {
        settle();
    }
}
