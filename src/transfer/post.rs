//! Puts copies on a stream, in order with the host's work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::engine;
use super::kernel::Kernel;
use super::plan::Work;
use crate::completion::Submission;
use crate::ctx::{AsStream, Current, RelaxedCapture, Stream};
use crate::driver;
use crate::monitor::wait::{Deadline, Wait};
use crate::{Events, IpcEvent, Mapping, Milestone, Notifier, PeerId, Result};

/// When a transfer starts, and who hears of its end.
#[derive(Clone, Copy)]
#[must_use]
pub struct Post<'a> {
    stream: Option<Stream<'a>>,
    milestones: &'a [Milestone],
    event: Option<&'a IpcEvent>,
    note: Option<(&'a Notifier, &'a [u8])>,
    tag: Option<u64>,
    check_within: Option<Duration>,
}

impl<'a> Post<'a> {
    /// Starts after the work now queued on `stream`, and does not hold that stream up.
    pub fn after(stream: &'a impl AsStream) -> Self {
        Self { stream: Some(stream.as_stream()), ..Self::now() }
    }

    /// Starts at once: the caller knows that the source is ready and the destination is free.
    pub const fn now() -> Self {
        Self {
            stream: None,
            milestones: &[],
            event: None,
            note: None,
            tag: None,
            check_within: None,
        }
    }

    /// Also waits for the work of these milestones, which may be of any streams and devices.
    pub fn after_milestones(self, milestones: &'a [Milestone]) -> Self {
        Self { milestones, ..self }
    }

    /// Also waits for the latest record of `event`, such as the exporter's producer. If that process
    /// dies before its GPU reaches the record, the driver never ends this wait.
    pub fn after_event(self, event: &'a IpcEvent) -> Self {
        Self { event: Some(event), ..self }
    }

    /// Sends `bytes` once the transfer has succeeded. If the mailbox has no room for them, the post
    /// fails with [`Error::QueueFull`](crate::Error::QueueFull), and nothing is copied.
    pub fn notify(self, notifier: &'a Notifier, bytes: &'a [u8]) -> Self {
        Self { note: Some((notifier, bytes)), ..self }
    }

    /// Reports the end as [`Event::TransferDone`](crate::Event::TransferDone) with this tag.
    pub fn event(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Limits the post's wait for exporters, which check their pages or map an evicted key again. After
    /// [`ErrorKind::Timeout`](crate::ErrorKind) nothing has been copied. Without it, only a silent
    /// exporter ends that wait.
    pub fn check_within(self, timeout: Duration) -> Self {
        Self { check_within: Some(timeout), ..self }
    }

    pub(super) fn deadline(&self) -> Deadline {
        self.check_within.map_or(Deadline::NEVER, Deadline::after)
    }

    /// Queues `work` for a submission that holds its leases. An error means that nothing was queued.
    /// Otherwise `commit_watched` or `spin_until_done` must follow, and its outcome has any later error.
    ///
    /// # Safety
    /// The local ranges stay valid until the tracker completes, and `kernel` can reach them.
    #[inline(always)]
    pub(super) unsafe fn submit(
        &self,
        submission: &mut Submission,
        work: Work,
        kernel: Option<&Arc<Kernel>>,
    ) -> Result<()> {
        if let Some((notifier, bytes)) = self.note {
            submission.resources.note = Some(notifier.reserve(bytes.len(), Duration::ZERO)?);
            bytes.clone_into(&mut submission.resources.note_bytes);
        }
        if self.tag.is_some() {
            // Events are kept only once the queue exists.
            Events::global()?;
            submission.resources.tag = self.tag;
        }
        let kernel = kernel.filter(|kernel| kernel.context.id == submission.event().context.id);
        if kernel.is_none() && !work.strided.list.is_empty() {
            engine::check_count(engine::count_strided(work.strided))?;
        }
        let stream = submission.stream()?;
        let _current = Current::new(submission.event().context.raw)?;
        if let Some(leader) = self.stream {
            submission.event().order(leader, stream)?;
        }
        for milestone in self.milestones {
            driver::stream_wait(stream, milestone.event())?;
        }
        if let Some(event) = self.event {
            // The driver never ends a wait for a record that a dead process had yet to reach.
            submission.resources.leases.iter().try_for_each(Mapping::check_exporter_lives)?;
            driver::stream_wait(stream, event.event()?.raw)?;
        }
        // SAFETY: the tracker holds the remote ranges, the table and the kernel; the rest is the
        // caller's promise.
        let queued = unsafe {
            match kernel {
                Some(kernel) => RelaxedCapture::new().and_then(|_relaxed| {
                    kernel.launch(work, &mut submission.resources.kernel, stream)
                }),
                None => engine::copy(work, stream),
            }
        };
        submission.mark(stream, queued);
        Ok(())
    }
}

/// Polls until there is an outcome: without a pause at first, since most copies take microseconds.
#[inline(always)]
pub fn wait_for(timeout: Duration, poll: impl Fn() -> Result<bool>) -> Result<()> {
    #[inline(never)]
    fn slowly(timeout: Duration, poll: &dyn Fn() -> Result<bool>) -> Result<()> {
        const BUSY: Duration = Duration::from_millis(2);
        let wait = Wait::new(&"waiting for a transfer", PeerId::NONE, Deadline::after(timeout));
        let start = Instant::now();
        loop {
            let waited = start.elapsed();
            wait.nap(if waited < BUSY { Duration::ZERO } else { (waited / 64).min(BUSY) })?;
            if poll()? {
                return Ok(());
            }
        }
    }
    if poll()? { Ok(()) } else { slowly(timeout, &poll) }
}
