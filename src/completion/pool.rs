//! The trackers and streams of each device that are free for reuse.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::{Resources, Tracker, spare};
use crate::cleanup::{self, Teardown};
use crate::ctx::{Context, GpuEvent, OwnedStream};
use crate::monitor::wait::Deadline;
use crate::{Result, runtime};

const MAX_FREE: usize = 1024;
/// Trackers share streams only while more than this many are in use.
const MAX_STREAMS: usize = 64;

#[derive(Default)]
struct DevicePool {
    free: Vec<Arc<Tracker>>,
    streams: Vec<Arc<OwnedStream>>,
}

static POOLS: LazyLock<Mutex<Vec<DevicePool>>> = LazyLock::new(|| {
    cleanup::join(&Completions);
    Mutex::default()
});

fn of(pools: &mut Vec<DevicePool>, device: usize) -> &mut DevicePool {
    if pools.len() <= device {
        pools.resize_with(device + 1, DevicePool::default);
    }
    &mut pools[device]
}

#[inline(always)]
pub fn take(device: usize) -> Arc<Tracker> {
    match spare::take() {
        Some(tracker) if tracker.device == device => tracker,
        other => take_from_pool(device, other),
    }
}

#[inline(never)]
fn take_from_pool(device: usize, unfit: Option<Arc<Tracker>>) -> Arc<Tracker> {
    unfit.into_iter().for_each(put_back);
    let free = POOLS.lock().get_mut(device).and_then(|pool| pool.free.pop());
    free.unwrap_or_else(|| Arc::new(Tracker::new(device)))
}

/// Gives a tracker its first event, or one in place of an event that has been taken or reset.
#[cold]
pub fn renew_event(device: usize, resources: &mut Resources) -> Result<()> {
    resources.stream = None;
    if resources.event.take().is_some() {
        forget(Some(device));
    }
    resources.event = Some(GpuEvent::new(&Context::of(device)?, false)?);
    Ok(())
}

/// Like [`put_back`], but this thread's next [`take`] finds the tracker without the pool's lock.
#[inline(always)]
pub fn keep_as_spare(tracker: Arc<Tracker>) {
    if let Some(second) = spare::keep(tracker) {
        put_back(second);
    }
    // Teardown has emptied the spares. One that is kept just as it does so is left to the driver.
    if runtime::is_shut_down() {
        spare::take().into_iter().for_each(put_back);
    }
}

#[inline(never)]
pub fn put_back(tracker: Arc<Tracker>) {
    spare::make_unknown(&tracker);
    let mut resources = tracker.resources.lock();
    resources.stream = None;
    // Its device may not even exist.
    if resources.event.is_none() {
        return;
    }
    drop(resources);
    let mut pools = POOLS.lock();
    let free = &mut of(&mut pools, tracker.device).free;
    // A tracker that is not kept is destroyed on return, after the unlock.
    if free.len() < MAX_FREE && !runtime::is_shut_down() {
        free.push(tracker);
    }
}

/// Whether another tracker has this stream too. The pool holds one reference.
#[inline(always)]
pub fn is_shared(stream: &Arc<OwnedStream>) -> bool {
    Arc::strong_count(stream) > 2
}

/// The context's stream that the fewest trackers have, unless a new one would be better.
fn least_used(context: &Context) -> Option<Arc<OwnedStream>> {
    let mut pools = POOLS.lock();
    let streams = &of(&mut pools, context.ordinal).streams;
    let ours = || streams.iter().filter(|stream| stream.context.id == context.id);
    if let Some(unused) = ours().find(|stream| Arc::strong_count(stream) == 1) {
        return Some(unused.clone());
    }
    let least = ours().min_by_key(|stream| Arc::strong_count(stream));
    least.filter(|_| ours().count() >= MAX_STREAMS).cloned()
}

#[cold]
pub fn stream(context: &Arc<Context>) -> Result<Arc<OwnedStream>> {
    if let Some(stream) = least_used(context) {
        if !is_shared(&stream) {
            return Ok(stream);
        }
        // Idle threads' spares keep their streams.
        spare::take_from_each(Some(context.ordinal), |spare| spare.stream.take());
        return Ok(least_used(context).unwrap_or(stream));
    }
    let stream = Arc::new(OwnedStream::new(context)?);
    let mut pools = POOLS.lock();
    if !runtime::is_shut_down() {
        of(&mut pools, context.ordinal).streams.push(stream.clone());
    }
    Ok(stream)
}

/// Destroys the free trackers and streams of one device, or of all.
fn forget(device: Option<usize>) {
    spare::take_from_each(device, |spare| (spare.stream.take(), spare.event.take()));
    let mut pools = POOLS.lock();
    let chosen = pools.iter_mut().enumerate().filter(|(i, _)| device.is_none_or(|d| d == *i));
    let emptied: Vec<_> = chosen.map(|(_, pool)| std::mem::take(pool)).collect();
    drop(pools);
    drop(emptied);
}

struct Completions;

impl Teardown for Completions {
    fn await_gpu(&self, deadline: Deadline) -> Result<()> {
        super::poller::complete_all(deadline)
    }

    fn forget(&self, device: Option<usize>) {
        forget(device);
    }
}
