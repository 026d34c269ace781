//! The state of every cache in the process: entries, their leases, and the imports under them.
//!
//! A hit takes no lock. All else happens under one lock, which is never held across a driver call or
//! a wait: what must be closed is collected in [`State::retired`], and dropped after the unlock.
//!
//! This module knows nothing of CUDA or sockets. It holds the caller's open memory `M` and grants
//! `G`, and closes them by dropping them.

mod cache;
mod claim;
mod close;
mod counts;
mod entry;
mod evict;
mod imports;
mod index;
mod lease;
mod load;
mod pages;
mod records;
mod retire;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use smallvec::SmallVec;

pub use cache::CacheIndex;
use cache::CacheState;
pub use claim::{ImportTurn, Obstacle};
use close::Retired;
pub use close::{CloseQueue, Closer};
pub use counts::Counts;
pub use entry::{
    BUSY, CacheKey, Entry, INCOMPLETE, KEY_FLAGS_SHIFT, Liveness, PEER_GONE, REVOKED, SUSPENDED,
    View,
};
use imports::Imports;
pub use imports::{DriverIdentity, ImportId, ImportRef};
pub use lease::{Lease, LeaseCounts};
pub use load::{Found, Load, Loaded, Loader};
use records::Records;
pub use retire::{Cause, Choice, Retirement};

use crate::sync::{Mutex, MutexGuard, remove_and_shrink};

/// What the store needs to know of a grant. Dropping one must not block or call the driver.
pub trait Granted: Send + 'static {
    fn id(&self) -> u64;
    /// Says so before [`Store::retire`] is called for the grant. An entry that is being loaded
    /// meanwhile is therefore either refused or retired.
    fn ended(&self) -> Option<Cause>;
    fn liveness(&self) -> Liveness;
}

/// What the store asks of the rest of the process. It calls these with its lock released.
pub struct Hooks {
    /// Have some thread call [`Store::close_queued`] for this queue.
    pub close_queued: Box<dyn Fn(CloseQueue) + Send + Sync>,
    /// Have some thread call [`Store::expire`] in a quarter of the cache's idle time.
    pub expire: Box<dyn Fn(Arc<CacheIndex>) + Send + Sync>,
    /// Have some thread call [`Store::recheck`], once the leases that are ending now have ended.
    pub recheck: Box<dyn Fn(Vec<&'static Entry>) + Send + Sync>,
    /// Wait for the work that was marked on a device before some moment. False if it may still run.
    /// Unless the last argument is true, it gives up when it meets a graph capture.
    pub drain: fn(usize, Instant, bool) -> bool,
    /// Call [`Store::make_way`] in each other copy of the library, and return the worst answer.
    pub ask_other_copies: Box<AskOtherCopies>,
}

type AskOtherCopies = dyn Fn(&ImportId, &DriverIdentity) -> Obstacle + Send + Sync;

pub struct Store<M: 'static, G: Granted> {
    leases: &'static LeaseCounts,
    state: Mutex<State<M, G>>,
    hooks: Hooks,
}

struct State<M: 'static, G: Granted> {
    leases: &'static LeaseCounts,
    records: Records<M, G>,
    by_grant: HashMap<u64, &'static Entry>,
    caches: HashMap<u64, CacheState>,
    imports: Imports<M>,
    /// The id of each device's context at its last miss.
    contexts: HashMap<usize, u64>,
    /// Teardown has begun, and no entry may be added.
    closed: bool,
    close_queues: BTreeMap<CloseQueue, VecDeque<Retired<M, G>>>,
    /// The queue of each close that a thread has taken and not yet finished.
    closing: Vec<CloseQueue>,

    // The operation that holds the lock fills these, and `unlock` empties them.
    retired: SmallVec<[Retired<M, G>; 1]>,
    to_expire: Vec<Arc<CacheIndex>>,
    /// Entries found leased just after `REPORT_IDLE` was set. A lease that was ending at that
    /// moment may not have seen the flag.
    to_recheck: Vec<&'static Entry>,
}

type Locked<'a, M, G> = MutexGuard<'a, State<M, G>>;

/// The entry on which [`hit`] is likely to succeed.
#[inline(always)]
pub fn search(index: &CacheIndex, key: &CacheKey) -> Option<&'static Entry> {
    index.table.find(key, Entry::may_be)
}

/// Leases `entry`, which may be any. If it is not the key's, the caller must end the lease in the error.
#[inline(always)]
pub fn hit(
    leases: &'static LeaseCounts,
    shard: usize,
    entry: &'static Entry,
    key: &CacheKey,
) -> Result<Lease, Lease> {
    let lease = leases.lease(shard, entry);
    // SAFETY: the lease has just been taken.
    if unsafe { entry.confirm(key, shard) } { Ok(lease) } else { Err(lease) }
}

impl<M, G: Granted> Store<M, G> {
    pub fn new(leases: &'static LeaseCounts, hooks: Hooks) -> Self {
        let state = State {
            leases,
            records: Records::default(),
            by_grant: HashMap::new(),
            caches: HashMap::new(),
            imports: Imports::default(),
            contexts: HashMap::new(),
            closed: false,
            close_queues: BTreeMap::new(),
            closing: Vec::new(),
            retired: SmallVec::new(),
            to_expire: Vec::new(),
            to_recheck: Vec::new(),
        };
        Self { leases, state: Mutex::new(state), hooks }
    }
}
