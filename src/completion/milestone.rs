//! Waits for a point on one of the host's streams.

use std::time::{Duration, Instant};

use super::{PooledTracker, poller, release};
use crate::ctx::{AsStream, Context, RelaxedCapture, Stream};
use crate::driver::RawEvent;
use crate::monitor::wait::{Deadline, Wait};
use crate::{PeerId, Result, cleanup, driver, runtime};

/// The work that a stream had queued at some moment. An exporter waits for it before it sends a key,
/// so that importers find the bytes ready.
pub struct Milestone {
    tracker: PooledTracker,
    /// The tracker's.
    event: RawEvent,
}

impl Milestone {
    /// Marks what is now queued on `stream`. A default stream is that of `device`.
    pub fn after(stream: &impl AsStream, device: usize) -> Result<Self> {
        cleanup::enter()?;
        let tracker = PooledTracker::new(device);
        let mut submission = tracker.begin()?;
        release::mark(&mut submission, stream.as_stream())?;
        let event = submission.event().raw;
        drop(submission);
        Ok(Self { tracker, event })
    }

    /// Makes work queued on `stream` from now on wait for that work. The host does not wait. A
    /// default stream is that of the milestone's device.
    pub fn hold_back(&self, stream: &impl AsStream) -> Result<()> {
        runtime::check()?;
        self.tracker.hold_back(stream.as_stream())
    }

    pub(crate) fn event(&self) -> RawEvent {
        self.event
    }

    /// Waits for that work. After [`Error::Timeout`](crate::Error::Timeout) it may be called again.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        runtime::check()?;
        let _relaxed = RelaxedCapture::new()?;
        let mut waiting = None;
        while !driver::event_is_done(self.event)? {
            let (wait, start) = waiting.get_or_insert_with(|| {
                let deadline = Deadline::after(timeout);
                (Wait::new(&"waiting for a stream", PeerId::NONE, deadline), Instant::now())
            });
            wait.nap(start.elapsed() / 32)?;
        }
        Ok(())
    }
}

/// Has some thread call `callback` once the work now queued on `stream` is over, with whether it
/// succeeded. If the stream is idle, that is this thread. The callback must not block.
pub fn when_done(
    stream: Stream,
    device: usize,
    callback: impl FnOnce(bool) + Send + 'static,
) -> Result<()> {
    let context = Context::of(device)?;
    let _entered = context.enter()?;
    // First, since asking a capturing stream whether it is idle would fail its capture.
    if driver::stream_is_capturing(stream.raw())? {
        return Err(crate::Error::Capturing);
    }
    if driver::stream_is_done(stream.raw())? {
        callback(true);
        return Ok(());
    }
    let tracker = PooledTracker::new(device);
    let mut submission = tracker.begin()?;
    release::mark(&mut submission, stream)?;
    submission.resources.callback = Some(Box::new(callback));
    submission.commit();
    poller::hurry();
    Ok(())
}
