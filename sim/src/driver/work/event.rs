//! Events, within a process and between processes.

use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::queue::{Op, Point};
use super::stream::StreamRef;
use super::timing::Stamp;
use crate::abi::{
    CAPTURED_EVENT, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, MAP_FAILED, NOT_READY,
    NOT_SUPPORTED, OPERATING_SYSTEM, Opaque, Outcome, Ptr, require,
};
use crate::driver::Driver;
use crate::driver::context::{Context, Owner};
use crate::machine::layout::{Description, kind};
use crate::machine::store::Hold;
use crate::sys::{self, locked};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

#[derive(Default)]
pub struct Event {
    pub(super) owner: Owner,
    pub(super) stamp: Stamp,
    is_timed: AtomicBool,
    /// The [`Point`] of the latest record.
    point: AtomicU64,
    /// The capture that the latest record was part of, or zero.
    capture: AtomicU64,
    is_shared: AtomicBool,
    shared: Mutex<Option<Hold>>,
}

/// One record of an interprocess event.
struct SharedRecord {
    event: Hold,
    number: u32,
}

impl SharedRecord {
    fn is_reached(&self) -> bool {
        self.event.record().completed.load(SeqCst) >= self.number
    }

    /// Has no bound if the recording process is dead, as on a real driver.
    fn wait(&self) {
        sys::wait_until(&self.event.record().completed, |completed| completed >= self.number);
    }

    fn complete(&self) {
        self.event.record().completed.fetch_max(self.number, SeqCst);
        sys::wake_all(&self.event.record().completed);
    }
}

impl Event {
    /// The stream that began the capture which the latest record was part of.
    pub(super) fn capture(&self) -> Option<u64> {
        Some(self.capture.load(Relaxed)).filter(|&origin| origin != 0)
    }

    /// The latest record, if this is an interprocess event.
    #[inline(always)]
    fn shared_record(&self, driver: &Driver) -> Option<SharedRecord> {
        if self.is_shared.load(Relaxed) { self.read_shared_record(driver) } else { None }
    }

    #[cold]
    fn read_shared_record(&self, driver: &Driver) -> Option<SharedRecord> {
        let event = locked(&self.shared).clone()?;
        if event.is_withdrawn() {
            driver.link.violation("used an IPC event that its exporter had destroyed");
        }
        Some(SharedRecord { number: event.record().recorded.load(SeqCst), event })
    }

    #[inline(always)]
    fn point(&self, driver: &Driver) -> Outcome<Point> {
        match self.capture.load(Relaxed) {
            0 => Ok(Point(self.point.load(Acquire))),
            origin => driver
                .captures
                .break_one(driver, origin, CAPTURED_EVENT, "querying a captured event")
                .and(Err(CAPTURED_EVENT)),
        }
    }

    fn end(&self, driver: &Driver) {
        if let Some(event) = locked(&self.shared).take().filter(Hold::is_own) {
            event.withdraw();
        }
        self.owner.clear();
        driver.resources().events.sub(1);
    }
}

#[cold]
fn bad_event(driver: &Driver, handle: u64) -> i32 {
    driver.misuse(
        INVALID_HANDLE,
        format_args!("used {handle:#x}, which is no event, or was destroyed already"),
    )
}

impl Driver {
    #[inline(always)]
    pub(super) fn event(&self, handle: u64) -> Outcome<&Event> {
        let event = self.events.get(handle).ok_or_else(|| bad_event(self, handle))?;
        event.owner.get(self).map(|_| event)
    }

    fn add_event(&self, context: &Context, shared: Option<Hold>, is_timed: bool) -> Outcome<u64> {
        let handle = self.events.insert(|_, event| {
            event.owner.set(context);
            event.stamp.clear();
            event.is_timed.store(is_timed, Relaxed);
            event.point.store(0, Relaxed);
            event.capture.store(0, Relaxed);
            event.is_shared.store(shared.is_some(), Relaxed);
            *locked(&event.shared) = shared;
        })?;
        self.resources().events.add(1);
        Ok(handle)
    }

    pub(in crate::driver) fn drop_events(&self, context: &Context) {
        self.events.all().filter(|event| event.owner.is(context)).for_each(|event| event.end(self));
    }
}

/// A real driver keeps interprocess events in `/dev/shm`, so both sides need the same one.
fn shared_memory_dir() -> u64 {
    std::fs::metadata("/dev/shm").map_or(0, |dir| sys::mix(dir.dev()) ^ dir.ino())
}

pub fn create(driver: &'static Driver, out: Ptr<u64>, flags: u32) -> Outcome {
    let (context, is_shared) = (driver.current()?, flags & INTERPROCESS != 0);
    require(
        flags < 8 && (!is_shared || flags & DISABLE_TIMING != 0) && !out.is_null(),
        INVALID_VALUE,
    )?;
    let shared = is_shared.then(|| {
        let address = shared_memory_dir();
        driver.store.create(Description { kind: kind::EVENT, address, ..Description::default() })
    });
    out.set(driver.add_event(context, shared.transpose()?, flags & DISABLE_TIMING == 0)?)
}

pub fn destroy(driver: &Driver, handle: u64) -> Outcome {
    let event = driver.events.retire(handle).ok_or_else(|| bad_event(driver, handle))?;
    let outcome = event.owner.get(driver).map(|_| event.end(driver));
    driver.events.recycle(handle);
    outcome
}

pub fn record(driver: &'static Driver, handle: u64, stream: u64) -> Outcome {
    let (event, stream_ref) = (driver.event(handle)?, driver.stream_ref(stream)?);
    if !event.owner.is(stream_ref.context) {
        return Err(
            driver.misuse(INVALID_HANDLE, "recorded an event in a stream of another context")
        );
    }
    event.capture.store(stream_ref.stream.capture.load(Relaxed), Relaxed);
    if event.is_timed.load(Relaxed) {
        event.stamp.record(stream_ref)?;
    }
    if stream_ref.is_idle() && !event.is_shared.load(Relaxed) {
        event.point.store(0, Release);
        return Ok(());
    }
    record_slowly(event, &stream_ref)
}

/// The one flag asks for an event node in a graph.
pub fn record_with_flags(driver: &'static Driver, handle: u64, stream: u64, flags: u32) -> Outcome {
    require(flags <= 1, INVALID_VALUE)?;
    require(flags == 0, NOT_SUPPORTED)?;
    record(driver, handle, stream)
}

#[inline(never)]
fn record_slowly(event: &Event, stream_ref: &StreamRef) -> Outcome {
    let Some(mut record) =
        event.shared_record(stream_ref.driver).filter(|_| !stream_ref.is_capturing())
    else {
        event.point.store(stream_ref.submit(Op::Mark)?.0, Release);
        return Ok(());
    };
    record.number = record.event.record().recorded.fetch_add(1, SeqCst) + 1;
    if !stream_ref.is_idle() {
        return stream_ref.run(move || record.complete());
    }
    record.complete();
    Ok(())
}

pub fn query(driver: &Driver, handle: u64) -> Outcome {
    let event = driver.event(handle)?;
    let is_reached = event.point(driver)?.is_reached(driver)
        && event.shared_record(driver).is_none_or(|record| record.is_reached());
    require(is_reached, NOT_READY)?;
    // The work before the event may have faulted since this call began.
    driver.health()
}

pub fn synchronize(driver: &Driver, handle: u64) -> Outcome {
    let event = driver.event(handle)?;
    let point = event.point(driver)?;
    event.shared_record(driver).inspect(SharedRecord::wait);
    point.wait(driver)
}

pub fn wait_in_stream(driver: &'static Driver, stream: u64, handle: u64, flags: u32) -> Outcome {
    let (event, stream_ref) = (driver.event(handle)?, driver.stream_ref(stream)?);
    require(flags <= 1, INVALID_VALUE)?;
    let origin = event.capture.load(Relaxed);
    if origin != 0 {
        // The stream joins the event's capture.
        require(
            !stream_ref.is_legacy() && driver.captures.validity(origin).is_some(),
            CAPTURED_EVENT,
        )?;
        stream_ref.stream.capture.store(origin, Relaxed);
        return Ok(());
    }
    match (event.shared_record(driver), event.point(driver)?) {
        (Some(record), _) if !record.is_reached() => stream_ref.run(move || record.wait()),
        (_, point) if !point.is_reached(driver) => stream_ref.submit(Op::After(point)).map(drop),
        _ => Ok(()),
    }
}

pub fn export(driver: &Driver, out: Ptr<Opaque>, handle: u64) -> Outcome {
    driver.current()?;
    let shared = locked(&driver.event(handle)?.shared);
    out.set(shared.as_ref().filter(|event| event.is_own()).ok_or(INVALID_HANDLE)?.to_opaque())
}

pub fn open(driver: &'static Driver, out: Ptr<u64>, handle: Opaque) -> Outcome {
    let context = driver.current()?;
    let event = driver
        .store
        .hold_opaque(handle)
        .map_err(|code| if code == INVALID_VALUE { MAP_FAILED } else { code })?;
    require(event.description().kind == kind::EVENT && !out.is_null(), INVALID_VALUE)?;
    require(!event.is_own(), INVALID_CONTEXT)?;
    require(!event.is_withdrawn(), INVALID_HANDLE)?;
    require(event.description().address == shared_memory_dir(), OPERATING_SYSTEM)?;
    out.set(driver.add_event(context, Some(event), false)?)
}
