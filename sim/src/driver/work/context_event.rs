//! Events that a whole context records or waits for.
//!
//! Each goes through a hidden stream of the context: one that follows every other stream, and one
//! that every other stream follows.

use std::sync::atomic::Ordering::Release;

use super::event;
use super::queue::Op;
use super::stream::{Implicit, Stream, StreamRef};
use crate::abi::{INVALID_HANDLE, NOT_SUPPORTED, Outcome, STREAM_CAPTURE_UNSUPPORTED, require};
use crate::api::lookup::since;
use crate::driver::Driver;

fn hidden_stream_ref(driver: &'static Driver, context: u64, which: Implicit) -> Outcome<StreamRef> {
    require(driver.config.driver_version >= since("cuCtxRecordEvent"), NOT_SUPPORTED)?;
    let context = driver.context_or_current(context)?;
    driver.find_stream_ref(driver.streams.implicit(context, which)?)
}

pub fn record(driver: &'static Driver, context: u64, handle: u64) -> Outcome {
    let stream_ref = hidden_stream_ref(driver, context, Implicit::ContextRecords)?;
    if !driver.event(handle)?.owner.is(stream_ref.context) {
        return Err(driver.misuse(INVALID_HANDLE, "recorded an event in another context"));
    }
    driver.captures.check_context_wait(driver, stream_ref.context.id())?;
    for end in driver.streams_of(stream_ref.context).map(Stream::end) {
        if !end.is_reached(driver) {
            stream_ref.submit(Op::After(end))?;
        }
    }
    event::record(driver, handle, stream_ref.stream.handle())
}

pub fn wait(driver: &'static Driver, context: u64, handle: u64) -> Outcome {
    let stream_ref = hidden_stream_ref(driver, context, Implicit::ContextWaits)?;
    driver.captures.check_context_wait(driver, stream_ref.context.id())?;
    if let Some(origin) = driver.event(handle)?.capture() {
        let cause = "making a context wait for a captured event";
        driver.captures.break_one(driver, origin, STREAM_CAPTURE_UNSUPPORTED, cause)?;
    }
    event::wait_in_stream(driver, stream_ref.stream.handle(), handle, 0)?;
    // The points are all in one stream, so the later is the greater.
    stream_ref.context.barrier.fetch_max(stream_ref.stream.end().0, Release);
    Ok(())
}
