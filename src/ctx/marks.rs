//! Follows all the work on a device, for memory that was used on streams that nobody named.
//!
//! A *mark* is an event that stands for all the work queued in a context. Recording one fails every
//! graph capture in that context, and waiting for one fails none. So the thread that drops the memory
//! records the mark, and library threads only wait. Each drop records the same event again, unless a
//! thread is waiting for it.
//!
//! While a capture is known to be under way the mark is put off, until the next drop after its end.
//! A library thread makes it only if none comes. Drivers before 12.5 have no marks, and there a
//! library thread synchronises the context, as late as it can.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::captures::Captures;
use super::{AsStream, Context, Current, GpuEvent, RelaxedCapture, Stream};
use crate::cleanup::{self, Teardown};
use crate::scheduler::Queue;
use crate::{DriverCode, Error, Result, driver, runtime};

/// The pause between two looks at a capture.
const WATCH: Duration = Duration::from_millis(20);
/// The pause between two looks at a mark grows from the first of these to the second.
const POLL: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(5)];

#[derive(Default)]
struct Marks {
    device: usize,
    /// Whoever waits for it holds a clone.
    latest: Option<Arc<GpuEvent>>,
    /// Memory has been dropped that `latest` does not cover.
    is_behind: bool,
    /// The work on all memory that was dropped before this moment is done.
    done_until: Option<Instant>,
    captures: Captures,
    /// [`watch`] is due to run.
    is_watched: bool,
}

static DEVICES: LazyLock<Mutex<BTreeMap<usize, &'static Mutex<Marks>>>> = LazyLock::new(|| {
    cleanup::join(&AllMarks);
    Mutex::default()
});

fn of(device: usize) -> MutexGuard<'static, Marks> {
    let new = || &*Box::leak(Box::new(Mutex::new(Marks { device, ..Marks::default() })));
    let marks = *DEVICES.lock().entry(device).or_insert_with(new);
    marks.lock()
}

/// After teardown the library keeps no event.
fn can_mark() -> bool {
    driver::has_context_record() && !runtime::is_shut_down()
}

/// The work of a context that has failed or been reset is over.
fn is_over(outcome: Result<bool>) -> bool {
    outcome.unwrap_or_else(|error| error.driver_code().is_some_and(|code| code.ends_the_context()))
}

impl Marks {
    /// Whether a library thread may make a call that would fail a capture.
    fn is_quiet(&mut self) -> Result<bool> {
        let context = Context::of(self.device)?;
        let _current = Current::new(context.raw)?;
        Ok(self.captures.are_over())
    }

    fn record(&mut self) {
        let mut record = || {
            let context = Context::of(self.device)?;
            let _current = Current::new(context.raw)?;
            if self.captures.any() {
                return Ok(false);
            }
            let event = match &self.latest {
                Some(it) if Arc::strong_count(it) == 1 && it.context.id == context.id => it,
                _ => self.latest.insert(Arc::new(GpuEvent::new(&context, false)?)),
            };
            driver::context_record(context.raw, event.raw).map(|()| true)
        };
        let recorded = record().inspect_err(|error| self.note_refusal(error));
        self.is_behind = !is_over(recorded);
    }

    fn note_refusal(&mut self, error: &Error) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let is_capture = error.driver_code() == Some(DriverCode::STREAM_CAPTURE_UNSUPPORTED);
        if is_capture && !HAS_WARNED.swap(true, Relaxed) {
            log::warn!(
                "a graph capture on GPU {} has failed, since shared memory was dropped that any \
                 stream may still use; call protect_capture once a capture has begun",
                self.device
            );
        }
        log::debug!("cannot yet follow the work on GPU {}: {error}", self.device);
        self.captures.note_one();
    }

    fn start_watching(&mut self) {
        if !std::mem::replace(&mut self.is_watched, true) {
            let device = self.device;
            Queue::Captures(device).run_after(WATCH, move || watch(device));
        }
    }
}

/// Once the captures are over, makes the mark that they put off.
fn watch(device: usize) {
    if !runtime::may_call_driver() {
        return;
    }
    let mut marks = of(device);
    let is_quiet = is_over(marks.is_quiet());
    if is_quiet && marks.is_behind && can_mark() {
        marks.record();
    }
    marks.is_watched = false;
    if !is_quiet || (marks.is_behind && can_mark()) {
        marks.start_watching();
    }
}

/// If `stream` is capturing a graph on `device`, keeps `release_after_all_work`, on any thread, from
/// failing that capture. Call it once the capture has begun, where the stream may be given work.
///
/// Only a stream made with `CU_STREAM_NON_BLOCKING` needs this, since CUDA reveals the other captures.
pub fn protect_capture(stream: &impl AsStream, device: usize) -> Result<()> {
    protect(stream.as_stream(), device, false)
}

/// Like [`protect_capture`], for a stream that is never destroyed. It also protects the captures that
/// closely follow on that stream.
pub fn protect_captures_on(stream: Stream<'static>, device: usize) -> Result<()> {
    protect(stream, device, true)
}

fn protect(stream: Stream, device: usize, lasts: bool) -> Result<()> {
    cleanup::enter()?;
    if stream.raw().is_default() || !driver::stream_is_capturing(stream.raw())? {
        return Ok(());
    }
    Context::check_ordinal(device)?;
    let mut marks = of(device);
    marks.captures.watch(stream.raw(), device, lasts).map(|()| marks.start_watching())
}

/// While it lives, `release_after_all_work` acts as if a graph capture were under way on its device.
///
/// Make one before a capture begins, and drop it after [`protect_capture`]. That leaves no moment in
/// which another thread could fail the capture.
#[derive(Debug)]
#[must_use]
pub struct ExpectedCapture(usize);

impl ExpectedCapture {
    /// Waits only for a mark that another thread is making.
    pub fn new(device: usize) -> Result<Self> {
        cleanup::enter()?;
        Context::check_ordinal(device)?;
        of(device).captures.expected += 1;
        Ok(Self(device))
    }
}

impl Drop for ExpectedCapture {
    fn drop(&mut self) {
        if !runtime::is_forked_child() {
            of(self.0).captures.expected -= 1;
        }
    }
}

/// Marks the work now queued on `device`, for memory that this thread is dropping. Does not wait.
pub fn mark_all_work(device: usize) {
    if !runtime::may_call_driver() {
        return;
    }
    let mut marks = of(device);
    marks.is_behind = true;
    if can_mark() {
        marks.record();
        if marks.is_behind {
            marks.start_watching();
        }
    }
}

fn is_done(mark: &GpuEvent) -> bool {
    mark.context.was_reset()
        || is_over(RelaxedCapture::new().and_then(|_relaxed| driver::event_is_done(mark.raw)))
}

/// Whether all the work that has been marked on `device` is done. Does not wait.
pub fn marked_work_is_done(device: usize) -> bool {
    let marks = of(device);
    !marks.is_behind && marks.latest.as_deref().is_none_or(is_done)
}

/// Waits for the work that was marked on `device` before `since`. If it returns false, that work may
/// still run: the process is exiting, or the wait would have to `outlast_captures`, which only a
/// library thread can. The host's thread may be the one that is capturing.
pub fn await_marked_work(device: usize, since: Instant, outlast_captures: bool) -> bool {
    // Exit does not wait for the host's own work.
    while runtime::may_call_driver() {
        let (mut marks, start) = (of(device), Instant::now());
        if marks.done_until.is_some_and(|done| done > since) {
            return true;
        }
        let is_done = if !marks.is_behind {
            let latest = marks.latest.clone();
            drop(marks);
            latest.is_none_or(|mark| await_mark(&mark))
        } else if !can_mark() && is_over(marks.is_quiet()) {
            drop(marks);
            is_over(synchronize(device).inspect_err(|error| of(device).note_refusal(error)))
        } else {
            drop(marks);
            false
        };
        if is_done {
            of(device).done_until = Some(start);
            return true;
        }
        if !outlast_captures {
            break;
        }
        std::thread::sleep(WATCH);
    }
    false
}

/// Polls, since `cuEventSynchronize` spins and could not be left at exit.
fn await_mark(mark: &GpuEvent) -> bool {
    let mut pause = POLL[0];
    while runtime::may_call_driver() {
        if is_done(mark) {
            return true;
        }
        std::thread::sleep(pause);
        pause = POLL[1].min(pause + pause / 4);
    }
    false
}

fn synchronize(device: usize) -> Result<bool> {
    let context = Context::of(device)?;
    let _entered = context.enter()?;
    driver::context_synchronize().map(|()| true)
}

struct AllMarks;

impl Teardown for AllMarks {
    fn forget(&self, device: Option<usize>) {
        let all: Vec<_> = DEVICES.lock().values().copied().collect();
        for mut marks in all.into_iter().map(Mutex::lock) {
            let event = marks.latest.take_if(|it| device.is_none() || it.context.was_reset());
            marks.is_behind |= event.is_some_and(|it| !is_done(&it));
        }
    }
}
