//! Streams: creating and finding them, and their order against the legacy stream.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use super::queue::{Op, Point, Queue};
use crate::abi::{
    INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, NOT_READY, Outcome, Ptr, require,
};
use crate::controls::state::flag;
use crate::driver::Driver;
use crate::driver::context::{Context, Owner};
use crate::driver::slab::Slab;
use crate::sys::{self, locked};

pub const LEGACY: u64 = 1;
pub const PER_THREAD: u64 = 2;
pub const NON_BLOCKING: u32 = 1;
/// Priorities are remembered, and change nothing. The least is zero.
pub const GREATEST_PRIORITY: i32 = -5;

#[derive(Default)]
pub struct Stream {
    pub queue: Queue,
    pub owner: Owner,
    /// The stream whose capture this one is part of, or zero.
    pub capture: AtomicU64,
    handle: AtomicU64,
    pub priority: AtomicI32,
    is_blocking: AtomicBool,
    /// Made by the caller and not yet destroyed, so counted as a resource.
    is_counted: AtomicBool,
}

pub struct Streams {
    pub slab: Slab<Stream>,
    /// By context id.
    implicit: Mutex<HashMap<(u64, Implicit), u64>>,
}

/// The streams that a context makes for itself when they are first needed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Implicit {
    Legacy,
    OfThread(u64),
    ContextRecords,
    ContextWaits,
}

/// A live stream, with its context and driver: all that is needed to give it work.
#[derive(Clone, Copy)]
pub struct StreamRef {
    pub driver: &'static Driver,
    pub stream: &'static Stream,
    pub context: &'static Context,
}

impl Streams {
    pub fn new() -> Self {
        Self { slab: Slab::new(0x20), implicit: Mutex::default() }
    }

    fn add(&self, context: &Context, is_blocking: bool, is_counted: bool) -> Outcome<u64> {
        self.slab.insert(|handle, stream| {
            stream.owner.set(context);
            stream.capture.store(0, Relaxed);
            stream.handle.store(handle, Relaxed);
            stream.priority.store(0, Relaxed);
            stream.is_blocking.store(is_blocking, Relaxed);
            stream.is_counted.store(is_counted, Relaxed);
        })
    }

    pub(super) fn implicit(&self, context: &Context, which: Implicit) -> Outcome<u64> {
        let (mut made, key) = (locked(&self.implicit), (context.id(), which));
        let is_blocking = matches!(which, Implicit::Legacy | Implicit::OfThread(_));
        let handle = made
            .get(&key)
            .map_or_else(|| self.add(context, is_blocking, false), |&handle| Ok(handle))?;
        made.insert(key, handle);
        if which == Implicit::Legacy {
            context.legacy_stream.store(handle, Release);
        }
        Ok(handle)
    }
}

impl Stream {
    pub fn handle(&self) -> u64 {
        self.handle.load(Relaxed)
    }

    pub fn is_blocking(&self) -> bool {
        self.is_blocking.load(Relaxed)
    }

    pub(super) fn end(&self) -> Point {
        self.queue.end(self.handle())
    }
}

impl Driver {
    /// Finds a stream, whatever its capture's state.
    #[inline(always)]
    pub(super) fn find_stream_ref(&'static self, handle: u64) -> Outcome<StreamRef> {
        let handle = if handle <= PER_THREAD { self.default_stream(handle)? } else { handle };
        let stream = self.streams.slab.get(handle).ok_or_else(|| bad_stream(self, handle))?;
        Ok(StreamRef { driver: self, stream, context: stream.owner.get(self)? })
    }

    #[inline(never)]
    fn default_stream(&self, handle: u64) -> Outcome<u64> {
        let context = self.current()?;
        match context.legacy_stream.load(Acquire) {
            _ if handle == PER_THREAD => {
                self.streams.implicit(context, Implicit::OfThread(sys::thread_id()))
            }
            0 => self.streams.implicit(context, Implicit::Legacy),
            legacy => Ok(legacy),
        }
    }

    #[inline(always)]
    pub(in crate::driver) fn stream_ref(&'static self, handle: u64) -> Outcome<StreamRef> {
        let stream_ref = self.find_stream_ref(handle)?;
        self.captures.check_stream(&stream_ref)?;
        Ok(stream_ref)
    }

    pub(super) fn streams_of<'a>(
        &'a self,
        context: &'a Context,
    ) -> impl Iterator<Item = &'a Stream> {
        self.streams.slab.all().filter(|stream| stream.owner.is(context))
    }

    /// Waits for all the work of a context.
    pub(in crate::driver) fn drain(&self, context: &Context) -> Outcome {
        let ends: Vec<Point> = self.streams_of(context).map(Stream::end).collect();
        ends.into_iter().try_for_each(|end| end.wait(self))
    }

    /// Paused work is not waited for, so that a test can show what a free does to queued work.
    pub(in crate::driver) fn wait_to_free(&self, context: &Context) {
        if self.config.frees_wait && !self.controls.has(flag::PAUSED) {
            // A fault in that work is the next call's to report.
            _ = self.drain(context);
        }
    }

    /// The caller's streams keep their handles, so that using one reports the reset.
    pub(in crate::driver) fn drop_streams(&self, context: &Context) {
        let counted = self
            .streams_of(context)
            .filter(|stream| stream.is_counted.swap(false, Relaxed))
            .count();
        self.resources().streams.sub(counted as u64);
        context.legacy_stream.store(0, Release);
        for (_, handle) in
            locked(&self.streams.implicit).extract_if(|&(id, _), _| id == context.id())
        {
            self.streams.slab.retire(handle).inspect(|stream| stream.queue.close(self, handle));
        }
    }
}

#[cold]
fn bad_stream(driver: &Driver, handle: u64) -> i32 {
    driver.misuse(
        INVALID_HANDLE,
        format_args!("used {handle:#x}, which is no stream, or was destroyed already"),
    )
}

impl StreamRef {
    #[inline(always)]
    pub fn is_blocking(self) -> bool {
        self.stream.is_blocking()
    }

    pub fn is_legacy(self) -> bool {
        self.stream.handle() == self.context.legacy_stream.load(Relaxed)
    }

    #[inline(always)]
    pub fn is_capturing(self) -> bool {
        self.stream.capture.load(Relaxed) != 0
    }

    /// Whether new work could be done by the caller without overtaking anything.
    #[inline(always)]
    pub fn is_idle(self) -> bool {
        self.stream.queue.is_empty()
            && !self.driver.controls.has(flag::PAUSED)
            && (!self.may_have_to_wait() && self.barrier().0 == 0 || self.waits().is_empty())
    }

    #[inline(always)]
    fn barrier(self) -> Point {
        Point(self.context.barrier.load(Acquire))
    }

    /// The unfinished work of other streams that new work would wait for.
    #[inline(never)]
    fn waits(&self) -> Vec<Point> {
        let mut waits = self.implicit_waits();
        waits.extend(Some(self.barrier()).filter(|barrier| !barrier.is_reached(self.driver)));
        waits
    }

    #[inline(always)]
    fn may_have_to_wait(self) -> bool {
        self.is_blocking() && self.context.blocking_work.load(Acquire) != 0
    }

    /// The legacy stream waits for every blocking stream, and each of those for it.
    fn implicit_waits(&self) -> Vec<Point> {
        let busy = |stream: &&Stream| {
            stream.is_blocking()
                && !stream.queue.is_empty()
                && stream.handle() != self.stream.handle()
        };
        match self.may_have_to_wait() {
            false => Vec::new(),
            true if self.is_legacy() => {
                self.driver.streams_of(self.context).filter(busy).map(Stream::end).collect()
            }
            true => self
                .driver
                .streams
                .slab
                .get(self.context.legacy_stream.load(Acquire))
                .filter(busy)
                .map(Stream::end)
                .into_iter()
                .collect(),
        }
    }

    /// Queues work and returns the place after it. A capture only counts it.
    pub fn submit(self, op: Op) -> Outcome<Point> {
        if self.is_capturing() {
            if let Op::Run(_) = op {
                self.capture(None);
            }
            return Ok(Point::default());
        }
        for point in self.waits() {
            self.stream.queue.push(self, Op::After(point))?;
        }
        self.stream.queue.push(self, op)
    }

    /// Waits for everything that new work would wait for.
    pub fn drain(self) -> Outcome {
        self.driver.captures.refuse(self, "waited for")?;
        self.waits().into_iter().try_for_each(|point| point.wait(self.driver))?;
        self.stream.end().wait(self.driver)
    }
}

pub fn create(driver: &Driver, out: Ptr<u64>, flags: u32) -> Outcome {
    create_with_priority(driver, out, flags, 0)
}

pub fn create_with_priority(driver: &Driver, out: Ptr<u64>, flags: u32, priority: i32) -> Outcome {
    let context = driver.current()?;
    require(flags <= NON_BLOCKING && !out.is_null(), INVALID_VALUE)?;
    let handle = driver.streams.add(context, flags != NON_BLOCKING, true)?;
    let stream = driver.streams.slab.get(handle).ok_or(INVALID_HANDLE)?;
    stream.priority.store(priority.clamp(GREATEST_PRIORITY, 0), Relaxed);
    driver.resources().streams.add(1);
    out.set(handle)
}

pub fn destroy(driver: &Driver, handle: u64) -> Outcome {
    let stream = driver.streams.slab.retire(handle).ok_or_else(|| bad_stream(driver, handle))?;
    let survived_reset = stream.is_counted.swap(false, Relaxed);
    driver.resources().streams.sub(survived_reset.into());
    driver.captures.remove(driver, handle);
    stream.queue.close(driver, handle);
    require(survived_reset, INVALID_CONTEXT)
}

pub fn synchronize(driver: &'static Driver, handle: u64) -> Outcome {
    driver.stream_ref(handle)?.drain()
}

pub fn query(driver: &'static Driver, handle: u64) -> Outcome {
    let stream_ref = driver.stream_ref(handle)?;
    driver.captures.refuse(stream_ref, "queried")?;
    require(
        stream_ref.stream.queue.is_empty()
            && (!stream_ref.is_legacy() || !stream_ref.may_have_to_wait()),
        NOT_READY,
    )?;
    driver.health()
}
