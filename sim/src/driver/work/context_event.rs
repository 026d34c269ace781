//! Events that a whole context records or waits for.
//!
//! Each goes through a hidden stream of the context: one that follows every other stream, and one
//! that every other stream follows.

use std::sync::atomic::Ordering::Release;

use super::event;
use super::queue::Op;
use super::stream::{Implicit, Lane, Stream};
use crate::abi::{INVALID_HANDLE, NOT_SUPPORTED, Outcome, STREAM_CAPTURE_UNSUPPORTED, require};
use crate::api::lookup::since;
use crate::driver::Driver;

fn hidden_lane(driver: &'static Driver, context: u64, which: Implicit) -> Outcome<Lane> {
    require(driver.config.driver_version >= since("cuCtxRecordEvent"), NOT_SUPPORTED)?;
    let context = driver.context_or_current(context)?;
    driver.find_lane(driver.streams.implicit(context, which)?)
}

pub fn record(driver: &'static Driver, context: u64, handle: u64) -> Outcome {
    let lane = hidden_lane(driver, context, Implicit::ContextRecords)?;
    if !driver.event(handle)?.owner.is(lane.context) {
        return Err(driver.misuse(INVALID_HANDLE, "recorded an event in another context"));
    }
    driver.captures.check_context_wait(driver, lane.context.id())?;
    for end in driver.streams_of(lane.context).map(Stream::end) {
        if !end.is_reached(driver) {
            lane.submit(Op::After(end))?;
        }
    }
    event::record(driver, handle, lane.stream.handle())
}

pub fn wait(driver: &'static Driver, context: u64, handle: u64) -> Outcome {
    let lane = hidden_lane(driver, context, Implicit::ContextWaits)?;
    driver.captures.check_context_wait(driver, lane.context.id())?;
    if let Some(origin) = driver.event(handle)?.capture() {
        let cause = "making a context wait for a captured event";
        driver.captures.break_one(driver, origin, STREAM_CAPTURE_UNSUPPORTED, cause)?;
    }
    event::wait_in_stream(driver, lane.stream.handle(), handle, 0)?;
    // The places are all in one stream, so the later is the greater.
    lane.context.barrier.fetch_max(lane.stream.end().0, Release);
    Ok(())
}
