//! The graph captures that the library knows of on one device.
//!
//! CUDA reveals a capture on any stream that synchronises with the default one. It tells of any other
//! only when asked about a stream that takes part in it.

use std::time::{Duration, Instant};

use super::{Context, GpuEvent, OwnedStream, Stream};
use crate::Result;
use crate::driver::{self, RawStream};

/// Captures come in runs, so a library thread risks failing one only when it has seen none for this long.
const QUIET: Duration = Duration::from_millis(200);

/// A stream of the host's that was seen capturing.
struct Watched {
    host: RawStream,
    /// Takes part in the capture, and is asked in place of a stream that the host may destroy.
    follower: Option<OwnedStream>,
}

#[derive(Default)]
pub struct Captures {
    watched: Vec<Watched>,
    last_seen: Option<Instant>,
    /// How many the host has said may begin at any moment.
    pub expected: usize,
}

fn is_capturing(stream: RawStream) -> bool {
    matches!(driver::stream_is_capturing(stream), Ok(true))
}

impl Watched {
    fn is_capturing(&self) -> bool {
        match &self.follower {
            Some(follower) => !follower.context.was_reset() && is_capturing(follower.raw),
            None => is_capturing(self.host),
        }
    }
}

/// A new stream in the capture of `host`. It adds nothing to the graph.
fn follow(host: RawStream, device: usize) -> Result<OwnedStream> {
    let context = Context::of(device)?;
    let (follower, event) = (OwnedStream::new(&context)?, GpuEvent::new(&context, false)?);
    let _entered = context.enter()?;
    // A capture can end only if each stream that it forked has joined it again.
    for (from, to) in [(host, follower.raw), (follower.raw, host)] {
        driver::event_record(event.raw, from)?;
        driver::stream_wait(to, event.raw)?;
    }
    Ok(follower)
}

impl Captures {
    /// Watches the capture on `host`, and its next ones too if the stream `lasts`.
    pub fn watch(&mut self, host: RawStream, device: usize, lasts: bool) -> Result<()> {
        let is_known = |it: &Watched| match lasts {
            true => it.follower.is_none(),
            false => it.is_capturing(),
        };
        if !self.watched.iter().any(|it| it.host.0 == host.0 && is_known(it)) {
            let follower = (!lasts).then(|| follow(host, device)).transpose()?;
            self.watched.push(Watched { host, follower });
        }
        self.note_one();
        Ok(())
    }

    /// Notes a sign of a capture, such as a call that the driver refused.
    pub fn note_one(&mut self) {
        self.last_seen = Some(Instant::now());
    }

    /// Whether one is under way. The device's context is current.
    pub fn any(&mut self) -> bool {
        self.watched.retain(|it| it.follower.is_none() || it.is_capturing());
        let any = self.expected > 0
            || self.watched.iter().any(Watched::is_capturing)
            || is_capturing(Stream::DEFAULT.raw());
        if any {
            self.note_one();
        }
        any
    }

    /// Whether none has been seen for a while. If so, it watches no stream any more. The device's
    /// context is current.
    pub fn are_over(&mut self) -> bool {
        let are_over = !self.any() && self.last_seen.is_none_or(|at| at.elapsed() >= QUIET);
        if are_over {
            self.watched.clear();
        }
        are_over
    }
}
