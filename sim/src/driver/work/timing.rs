//! The time between two events. It is the host's, and says nothing about a GPU.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::stream::StreamRef;
use crate::abi::{INVALID_HANDLE, NOT_READY, Outcome, Ptr};
use crate::driver::Driver;
use crate::sys::locked;

/// When a stream reached an event's latest record.
#[derive(Default)]
pub struct Stamp(Mutex<Option<Arc<OnceLock<Instant>>>>);

impl Stamp {
    pub fn clear(&self) {
        *locked(&self.0) = None;
    }

    #[inline(never)]
    pub fn record(&self, stream_ref: StreamRef) -> Outcome {
        if stream_ref.is_capturing() {
            self.clear();
            return Ok(());
        }
        let time = locked(&self.0).insert(Arc::default()).clone();
        let take = move || _ = time.set(Instant::now());
        if !stream_ref.is_idle() {
            return stream_ref.run(take);
        }
        take();
        Ok(())
    }
}

pub fn elapsed(driver: &Driver, out: Ptr<f32>, start: u64, end: u64) -> Outcome {
    let record = |handle| locked(&driver.event(handle)?.stamp.0).clone().ok_or(INVALID_HANDLE);
    let (start, end) = (record(start)?, record(end)?);
    let (&start, &end) = start.get().zip(end.get()).ok_or(NOT_READY)?;
    out.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}
