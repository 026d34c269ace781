//! Host functions, and words in memory that a stream writes or waits on.

use std::time::Duration;

use super::copy::Engine;
use super::queue::Op;
use super::span::RegionPins;
use super::stream::StreamRef;
use crate::abi::{HostFn, INVALID_VALUE, Outcome, StreamCallback, require};
use crate::driver::Driver;
use crate::driver::memory::table::{Access, kind};

impl StreamRef {
    /// Queues work that cannot fault.
    pub(super) fn run(self, work: impl FnOnce() + Send + 'static) -> Outcome {
        let work = move || {
            work();
            Ok(())
        };
        self.submit(Op::Run(Box::new(work))).map(drop)
    }
}

pub fn host_function(driver: &'static Driver, stream: u64, function: HostFn, data: u64) -> Outcome {
    let function = function.ok_or(INVALID_VALUE)?;
    // SAFETY: the caller passed the function with the data that it takes.
    driver.stream_ref(stream)?.run(move || unsafe { function(data) })
}

pub fn callback(
    driver: &'static Driver,
    stream: u64,
    function: StreamCallback,
    data: u64,
    flags: u32,
) -> Outcome {
    let (stream_ref, function) =
        (driver.stream_ref(stream)?, function.filter(|_| flags == 0).ok_or(INVALID_VALUE)?);
    driver.captures.refuse(stream_ref, "given a callback")?;
    // SAFETY: the caller passed the function with the data that it takes.
    let report =
        move |health: Outcome| unsafe { function(stream, health.err().unwrap_or(0), data) };
    stream_ref.submit(Op::Report(Box::new(report))).map(drop)
}

/// The CPU address of an aligned `T`, and the pin that keeps it there.
fn word<T>(driver: &'static Driver, address: u64, need: Access) -> Outcome<(u64, RegionPins)> {
    require(address.is_multiple_of(size_of::<T>() as u64), INVALID_VALUE)?;
    let (span, mut pins) =
        (driver.span(address, size_of::<T>() as u64, need)?, RegionPins::default());
    require(span.region.is_some_and(|(_, facts)| facts.kind != kind::MANAGED), INVALID_VALUE)?;
    pins.add_span(&span);
    Ok((span.bytes, pins))
}

pub fn write_value<T: Send + 'static>(
    driver: &'static Driver,
    stream: u64,
    address: u64,
    value: T,
    flags: u32,
) -> Outcome {
    let engine = Engine::new(driver, stream)?;
    require(flags <= 1, INVALID_VALUE)?;
    let (bytes, pins) = word::<T>(driver, address, engine.write)?;
    let write = move || {
        pins.check(driver)?;
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        // SAFETY: the word is aligned, and pinned where it was found.
        unsafe { (bytes as *mut T).write_volatile(value) };
        Ok(())
    };
    engine.stream_ref.submit(Op::Run(Box::new(write))).map(drop)
}

pub fn wait_value<T: Into<u64> + 'static>(
    driver: &'static Driver,
    stream: u64,
    address: u64,
    value: T,
    flags: u32,
) -> Outcome {
    const FLUSH: u32 = 1 << 30;
    let engine = Engine::new(driver, stream)?;
    // Values are moved to the top of 64 bits, so that both widths wrap alike.
    let shift = 64 - 8 * size_of::<T>();
    let value = value.into() << shift;
    let is_met: fn(u64, u64) -> bool = match flags & !FLUSH {
        0 => |seen, value| seen.wrapping_sub(value) as i64 >= 0,
        1 => |seen, value| seen == value,
        2 => |seen, value| seen & value != 0,
        _ => return Err(INVALID_VALUE),
    };
    let (bytes, pins) = word::<T>(driver, address, engine.read)?;
    // SAFETY: the word is aligned, and pinned where it was found.
    let read = move || unsafe { (bytes as *const T).read_volatile() }.into() << shift;
    let wait = move || {
        // A plain store by any process may end the wait, so there is nothing to sleep on.
        while driver.health().is_ok() && pins.check(driver).map(|()| !is_met(read(), value))? {
            std::thread::sleep(Duration::from_micros(50));
        }
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        Ok(())
    };
    engine.stream_ref.submit(Op::Run(Box::new(wait))).map(drop)
}
