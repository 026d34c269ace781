//! Copies and fills.

use std::sync::Arc;

use super::graph::Replay;
use super::queue::Op;
use super::span::{RegionPins, Span};
use super::stream::{LEGACY, StreamRef};
use crate::abi::{INVALID_VALUE, Outcome, require};
use crate::driver::Driver;
use crate::driver::costs::Cost;
use crate::driver::memory::table::Access;

/// Which sides of a copy the call declares to be device memory.
pub const INFERRED: u8 = 0;
pub const TO_DEVICE: u8 = 1;
pub const FROM_DEVICE: u8 = 2;
pub const ON_DEVICE: u8 = TO_DEVICE | FROM_DEVICE;

/// A stream, and the access that its copies need.
#[derive(Clone, Copy)]
pub struct Engine {
    pub stream_ref: StreamRef,
    pub read: Access,
    pub write: Access,
}

/// Validated copies, as CPU addresses.
#[derive(Default)]
pub struct Plan {
    pieces: Vec<Piece>,
    pins: RegionPins,
    /// Copies of pageable sources, which the caller may reuse once the call returns.
    staged: Vec<Vec<u8>>,
    writes_pageable: bool,
    /// What was asked for, if the stream is being captured.
    replays: Vec<Replay>,
}

struct Piece {
    to: u64,
    from: Source,
    len: usize,
}

enum Source {
    At(u64),
    /// Repeated from the first byte on.
    Pattern([u8; 4]),
}

impl Engine {
    /// Both the current device and the stream's need access.
    #[inline(always)]
    pub fn new(driver: &'static Driver, stream: u64) -> Outcome<Self> {
        let (current, stream_ref) = (driver.current_if_needed()?, driver.stream_ref(stream)?);
        let gpus = 1 << current.unwrap_or(stream_ref.context).gpu() | 1 << stream_ref.context.gpu();
        Ok(Self { stream_ref, read: Access::read(gpus), write: Access::write(gpus) })
    }

    /// Whether valid copies are complete as soon as they are asked for.
    #[inline(always)]
    pub fn is_instant(self) -> bool {
        !self.stream_ref.driver.moves_bytes() && self.stream_ref.is_idle()
    }

    fn span(self, address: u64, len: u64, need: Access, must_be_known: bool) -> Outcome<Span> {
        let span = self.stream_ref.driver.span(address, len, need)?;
        if must_be_known && span.region.is_none() {
            return Err(self.stream_ref.driver.misuse(
                INVALID_VALUE,
                format_args!("passed the host address {address:#x} as device memory"),
            ));
        }
        Ok(span)
    }

    /// Validates a copy, and hands each contiguous stretch of it to `visit`.
    pub fn walk(
        self,
        to: u64,
        from: u64,
        len: u64,
        sides: u8,
        mut visit: impl FnMut(&Span, &Span, u64),
    ) -> Outcome {
        let mut done = 0;
        while done < len {
            let to = self.span(to + done, len - done, self.write, sides & TO_DEVICE != 0)?;
            let from = self.span(from + done, len - done, self.read, sides & FROM_DEVICE != 0)?;
            visit(&to, &from, to.len.min(from.len));
            done += to.len.min(from.len);
        }
        Ok(())
    }
}

impl Plan {
    pub fn add(&mut self, engine: Engine, to: u64, from: u64, len: u64, sides: u8) -> Outcome {
        if engine.stream_ref.is_capturing() {
            let replay = move |plan: &mut Self, stream_ref| {
                plan.add(Engine { stream_ref, ..engine }, to, from, len, sides)
            };
            self.replays.push(Arc::new(replay));
        }
        engine.walk(to, from, len, sides, |to, from, len| {
            self.pins.add_span(to);
            self.pins.add_span(from);
            self.writes_pageable |= to.region.is_none();
            if !engine.stream_ref.driver.moves_bytes() {
                return;
            }
            let (mut source, len) = (from.bytes, len as usize);
            if from.region.is_none() {
                // SAFETY: the caller of the copy vouches for its pageable source during the call.
                let staged =
                    unsafe { std::slice::from_raw_parts(source as *const u8, len) }.to_vec();
                source = staged.as_ptr() as u64;
                self.staged.push(staged);
            }
            self.pieces.push(Piece { to: to.bytes, from: Source::At(source), len });
        })
    }

    fn fill<T: Into<u32>>(engine: Engine, to: u64, value: T, count: u64) -> Outcome<Self> {
        let (value, width) = (value.into().to_le_bytes(), size_of::<T>());
        let pattern = std::array::from_fn(|index| value[index % width]);
        let len = count.checked_mul(width as u64).ok_or(INVALID_VALUE)?;
        require(to.is_multiple_of(width as u64), INVALID_VALUE)?;
        let mut plan = Self::default();
        plan.add_fill(engine, to, pattern, len).map(|()| plan)
    }

    fn add_fill(&mut self, engine: Engine, to: u64, pattern: [u8; 4], len: u64) -> Outcome {
        if engine.stream_ref.is_capturing() {
            let replay = move |plan: &mut Self, stream_ref| {
                plan.add_fill(Engine { stream_ref, ..engine }, to, pattern, len)
            };
            self.replays.push(Arc::new(replay));
        }
        engine.walk(to, to, len, ON_DEVICE, |to, _, len| {
            self.pins.add_span(to);
            self.pieces.extend(engine.stream_ref.driver.moves_bytes().then_some(Piece {
                to: to.bytes,
                from: Source::Pattern(pattern),
                len: len as usize,
            }));
        })
    }

    /// Runs last piece first: a batch promises no order, and code that relies on one should fail.
    fn run(self, driver: &Driver) -> Outcome {
        self.pins.check(driver)?;
        for &Piece { to, ref from, len } in self.pieces.iter().rev() {
            // SAFETY: each side is in the machine's storage, which is never unmapped; or pinned;
            // or staged in this plan; or pageable, with its owner waiting in the call.
            unsafe {
                match *from {
                    Source::At(from) => std::ptr::copy(from as *const u8, to as *mut u8, len),
                    Source::Pattern(pattern) if pattern == [pattern[0]; 4] => {
                        std::ptr::write_bytes(to as *mut u8, pattern[0], len)
                    }
                    Source::Pattern(pattern) => {
                        (0..len).for_each(|at| (to as *mut u8).add(at).write(pattern[at % 4]))
                    }
                }
            }
        }
        Ok(())
    }

    pub fn run_in_call(self, stream_ref: StreamRef) -> Outcome {
        stream_ref.drain()?;
        self.run(stream_ref.driver).inspect_err(|&code| stream_ref.driver.fault(code))
    }

    pub fn submit(self, stream_ref: StreamRef) -> Outcome {
        if stream_ref.is_capturing() {
            stream_ref.capture(Some(self.replays));
            return Ok(());
        }
        if self.writes_pageable {
            return self.run_in_call(stream_ref);
        }
        stream_ref.submit(Op::Run(Box::new(move || self.run(stream_ref.driver)))).map(drop)
    }
}

#[inline(never)]
fn queue_checked(engine: Engine, to: u64, from: u64, len: u64, sides: u8) -> Outcome {
    if len == 0 || engine.is_instant() {
        return engine.walk(to, from, len, sides, |_, _, _| ());
    }
    let mut plan = Plan::default();
    plan.add(engine, to, from, len, sides)?;
    plan.submit(engine.stream_ref)
}

#[inline(always)]
pub fn queue<const SIDES: u8>(
    driver: &'static Driver,
    to: u64,
    from: u64,
    len: u64,
    stream: u64,
) -> Outcome {
    driver.spend(Cost::Copy);
    let engine = Engine::new(driver, stream)?;
    let permits = |address, need| {
        driver.table.find(address).is_some_and(|region| region.permits(address, len, need))
    };
    if engine.is_instant() && permits(to, engine.write) && permits(from, engine.read) {
        return Ok(());
    }
    queue_checked(engine, to, from, len, SIDES)
}

pub fn now<const SIDES: u8>(driver: &'static Driver, to: u64, from: u64, len: u64) -> Outcome {
    let (engine, mut plan) = (Engine::new(driver, LEGACY)?, Plan::default());
    plan.add(engine, to, from, len, SIDES)?;
    plan.run_in_call(engine.stream_ref)
}

/// A copy between device addresses does not wait for the host, despite its name.
pub fn on_legacy_stream(driver: &'static Driver, to: u64, from: u64, len: u64) -> Outcome {
    queue::<ON_DEVICE>(driver, to, from, len, LEGACY)
}

pub fn between_contexts(
    driver: &'static Driver,
    to: u64,
    to_context: u64,
    from: u64,
    from_context: u64,
    len: u64,
    stream: u64,
) -> Outcome {
    let gpu = |context| driver.context(context).map(|context| 1 << context.gpu());
    let engine = Engine {
        stream_ref: driver.stream_ref(stream)?,
        read: Access::read(gpu(from_context)?),
        write: Access::write(gpu(to_context)?),
    };
    queue_checked(engine, to, from, len, ON_DEVICE)
}

pub fn fill<T: Into<u32>>(
    driver: &'static Driver,
    to: u64,
    value: T,
    count: u64,
    stream: u64,
) -> Outcome {
    let engine = Engine::new(driver, stream)?;
    let plan = Plan::fill(engine, to, value, count)?;
    if engine.is_instant() { Ok(()) } else { plan.submit(engine.stream_ref) }
}

pub fn fill_now<T: Into<u32>>(driver: &'static Driver, to: u64, value: T, count: u64) -> Outcome {
    let engine = Engine::new(driver, LEGACY)?;
    Plan::fill(engine, to, value, count)?.run_in_call(engine.stream_ref)
}
