//! Letting go of memory once the host's stream is done with it.

use std::sync::Arc;

use super::{PooledTracker, Resources, Submission};
use crate::ctx::{AsStream, Context, Current, Stream};
use crate::{Error, Mapping, Result, SharedBuffer, driver, runtime};

impl Mapping {
    /// Ends the lease once the work now queued on `stream` is done. Does not wait for that.
    ///
    /// A stream that is capturing a graph has no such time, so the lease then lasts until exit, and a
    /// warning says so. [`Mapping::try_release_after`] hands it back instead.
    pub fn release_after(self, stream: &impl AsStream) {
        let device = self.device();
        if let Err((mapping, error)) = self.try_release_after(stream) {
            release_slowly(mapping, device, stream.as_stream(), error);
        }
    }

    /// Like [`Mapping::release_after`], but on an error the caller keeps the lease.
    pub fn try_release_after(self, stream: &impl AsStream) -> Result<(), (Self, Error)> {
        let device = self.device();
        keep_until(self, device, stream.as_stream(), |resources, mapping| {
            resources.leases.push(mapping)
        })
    }
}

impl SharedBuffer {
    /// Drops the buffer once the work now queued on `stream` is done, like
    /// [`Mapping::release_after`].
    pub fn release_after(self, stream: &impl AsStream) {
        drop_after(self.device(), stream.as_stream(), self);
    }
}

/// Drops `memory` once the work now queued on `stream` is done.
pub fn drop_after(device: usize, stream: Stream, memory: impl Send + Sync + 'static) {
    let store =
        |resources: &mut Resources, memory| resources.guard = Some(Arc::new(Box::new(memory)));
    if let Err((memory, error)) = keep_until(memory, device, stream, store) {
        release_slowly(memory, device, stream, error);
    }
}

fn keep_until<T>(
    memory: T,
    device: usize,
    stream: Stream,
    store: impl FnOnce(&mut Resources, T),
) -> Result<(), (T, Error)> {
    // No driver call can be relied on any more, and the driver is about to unmap everything.
    if !runtime::may_call_driver() {
        std::mem::forget(memory);
        return Ok(());
    }
    let tracker = PooledTracker::new(device);
    let mut submission = match tracker.begin().and_then(|mut it| mark(&mut it, stream).map(|()| it))
    {
        Ok(marked) => marked,
        Err(error) => return Err((memory, error)),
    };
    store(&mut submission.resources, memory);
    submission.commit();
    Ok(())
}

/// Records the tracker's event after the work now queued on `stream`.
pub fn mark(submission: &mut Submission, stream: Stream) -> Result<()> {
    let (event, context) = (submission.event().raw, submission.event().context.raw);
    let _current = Current::new(context)?;
    if stream.context()? == context {
        return driver::event_record(event, stream.raw());
    }
    let own = submission.stream()?;
    submission.event().order(stream, own)?;
    driver::event_record(event, own)
}

/// With no event to ask, `memory` is dropped only if the stream can be waited for.
#[cold]
fn release_slowly<T>(memory: T, device: usize, stream: Stream, error: Error) {
    let waited = match error {
        Error::Capturing => Err(error),
        _ => Context::of(device).and_then(|context| {
            let _entered = context.enter()?;
            stream.context().and_then(|_| driver::stream_synchronize(stream.raw()))
        }),
    };
    match waited {
        Ok(()) => drop(memory),
        Err(Error::Driver { code, .. }) if code.ends_the_context() => drop(memory),
        Err(error) => {
            if runtime::may_call_driver() {
                log::warn!(
                    "memory stays in use until exit, since its stream cannot be followed: {error}"
                );
            }
            std::mem::forget(memory);
        }
    }
}
