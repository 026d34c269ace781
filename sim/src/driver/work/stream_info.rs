//! Questions about a stream. None is affected by a capture.

use std::sync::atomic::Ordering::Relaxed;

use super::stream::{GREATEST_PRIORITY, NON_BLOCKING};
use crate::abi::{Outcome, Ptr};
use crate::driver::Driver;

pub fn context(driver: &'static Driver, handle: u64, out: Ptr<u64>) -> Outcome {
    out.set(driver.find_stream_ref(handle)?.context.handle())
}

/// No context is a green one.
pub fn contexts(driver: &'static Driver, handle: u64, out: Ptr<u64>, green: Ptr<u64>) -> Outcome {
    out.set_unless_null(driver.find_stream_ref(handle)?.context.handle());
    green.set_unless_null(0);
    Ok(())
}

pub fn device(driver: &'static Driver, handle: u64, out: Ptr<i32>) -> Outcome {
    out.set(driver.find_stream_ref(handle)?.context.ordinal() as i32)
}

pub fn flags(driver: &'static Driver, handle: u64, out: Ptr<u32>) -> Outcome {
    out.set(if driver.find_stream_ref(handle)?.is_blocking() { 0 } else { NON_BLOCKING })
}

pub fn id(driver: &'static Driver, handle: u64, out: Ptr<u64>) -> Outcome {
    out.set(driver.find_stream_ref(handle)?.stream.handle())
}

pub fn priority(driver: &'static Driver, handle: u64, out: Ptr<i32>) -> Outcome {
    out.set(driver.find_stream_ref(handle)?.stream.priority.load(Relaxed))
}

pub fn priority_range(driver: &Driver, least: Ptr<i32>, greatest: Ptr<i32>) -> Outcome {
    driver.current()?;
    least.set_unless_null(0);
    greatest.set_unless_null(GREATEST_PRIORITY);
    Ok(())
}
