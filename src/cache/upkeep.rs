//! The process's one store, and the work on it that no caller asks for.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Duration;

use super::open::Opened;
use super::store::{
    Cause, Choice, Closer, Entry, Granted, Hooks, Lease, LeaseCounts, Liveness, Store,
};
use super::{addresses, closing, other_copies};
use crate::cleanup::{self, Teardown};
use crate::ctx::GpuId;
use crate::key::Credential;
use crate::monitor::wait::Deadline;
use crate::peer::{self, End, EndedKey, KeyUse, MappingCache, SuspendedKey};
use crate::scheduler::Queue;
use crate::{Event, KeyId, PeerId, RemoteKey, Result, events, runtime};

pub static LEASES: LeaseCounts = LeaseCounts::new();
/// Thousands of times as long as a processor keeps a store from the others.
const STORE_DELAY: Duration = Duration::from_millis(2);

pub static STORE: LazyLock<Store<Opened, KeyUse>> = LazyLock::new(|| {
    cleanup::join(&Mappings);
    peer::import_with(&Mappings);
    other_copies::answer();
    peer::report_with(super::stats::report);
    let expire = Box::new(|index: std::sync::Arc<super::CacheIndex>| {
        Queue::Quick.run_after(index.limits.unwatched_idle / 4, move || STORE.expire(&index));
    });
    let recheck = Box::new(|entries| {
        // Exit leaves to the driver whatever it finds leased.
        let in_time = || !runtime::is_exiting();
        if in_time() {
            Queue::Quick
                .run_after(STORE_DELAY, move || _ = in_time().then(|| STORE.recheck(entries)));
        }
    });
    let (close_queued, ask_other_copies) = (Box::new(closing::start), Box::new(other_copies::ask));
    let drain = crate::ctx::await_marked_work;
    Store::new(&LEASES, Hooks { close_queued, expire, recheck, drain, ask_other_copies })
});

impl Granted for KeyUse {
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
        End::Suspended => Cause::Suspended,
        End::PeerGone => Cause::PeerGone,
    }
}

#[inline(always)]
pub fn shard() -> usize {
    thread_local!(static SHARD: Cell<usize> = const { Cell::new(usize::MAX) });
    #[cold]
    fn take() -> usize {
        SHARD.set(LEASES.take());
        SHARD.get()
    }
    match SHARD.get() {
        usize::MAX => take(),
        shard => shard,
    }
}

/// Ends a lease, once.
#[inline(always)]
pub fn end(lease: &Lease, closer: Closer) {
    #[cold]
    fn report(entry: &'static Entry, closer: Closer) {
        if !runtime::is_forked_child() {
            STORE.lease_ended(entry, closer);
        }
    }
    if let Some(entry) = lease.end() {
        report(entry, closer);
    }
}

impl MappingCache for Mappings {
    fn uses_ended(&self, ids: &[u64], end: End) -> bool {
        let done = STORE.retire(Choice::Grants(ids), cause(end), Closer::Background);
        match end {
            End::Revoked => announce_revoked(done.keys),
            End::Suspended => announce(done.keys, |key| Event::Suspended { key }),
            End::PeerGone => {}
        }
        done.idle < ids.len()
    }

    fn keep_mapping(&self, id: u64, successor: &Credential) {
        if let Some((index, kind, device)) = STORE.entry_of_grant(id) {
            let key = RemoteKey::watched(*successor, (0, 0), kind, GpuId::UNKNOWN);
            super::miss::keep(&index, &key, device);
        }
    }

    fn keep_address(&self, peer: PeerId, key: &SuspendedKey) {
        addresses::keep(peer, key);
    }

    fn forget_addresses(&self, peer: PeerId, keys: Option<&[EndedKey]>) {
        addresses::forget(peer, keys);
    }
}

pub fn announce_revoked(keys: Vec<KeyId>) {
    announce(keys, |key| Event::Revoked { key });
}

/// One event for each key, however many entries it has.
pub fn announce(mut keys: Vec<KeyId>, event: fn(KeyId) -> Event) {
    keys.sort_unstable();
    keys.dedup();
    keys.into_iter().map(event).for_each(events::emit);
}

pub fn retire_device(device: usize) {
    STORE.retire(Choice::Device(device), Cause::Released, Closer::Caller);
}

struct Mappings;

impl Teardown for Mappings {
    fn stop(&self) {
        STORE.retire(Choice::Everything, Cause::Released, Closer::Background);
    }

    fn close(&self, deadline: Deadline) -> Result<()> {
        addresses::free_all();
        closing::finish(|_| true, deadline)
    }

    fn forget(&self, device: Option<usize>) {
        device.into_iter().for_each(retire_device);
    }
}
