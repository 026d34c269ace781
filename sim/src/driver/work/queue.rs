//! A stream's queue, and the thread that works through it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Condvar, Mutex, PoisonError};

use super::stream::StreamRef;
use crate::abi::{OPERATING_SYSTEM, Outcome};
use crate::controls::state::flag;
use crate::driver::Driver;
use crate::driver::slab::{self, INDEX_BITS};
use crate::sys::{self, locked};

pub enum Op {
    /// Only holds a place in the queue.
    Mark,
    After(Point),
    Free {
        address: u64,
        buffer_id: u64,
    },
    /// Skipped once the driver or the context is dead. An error poisons the process.
    Run(Box<dyn FnOnce() -> Outcome + Send>),
    /// Always runs, and is told of a fault.
    Report(Box<dyn FnOnce(Outcome) + Send>),
}

/// A place in a stream: a count of operations, above the stream's index. Zero is always reached.
#[derive(Clone, Copy, Default)]
pub struct Point(pub u64);

/// The counts carry on when a stream's slot is reused, so an old [`Point`] stays reached.
#[derive(Default)]
pub struct Queue {
    submitted: AtomicU64,
    completed: AtomicU64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ops: VecDeque<Op>,
    has_thread: bool,
    is_closing: bool,
}

impl Point {
    fn split(self, driver: &Driver) -> Option<(&Queue, u64)> {
        (self.0 != 0).then(|| {
            (
                &driver.streams.slab.at(self.0 as usize % (1 << INDEX_BITS)).queue,
                self.0 >> INDEX_BITS,
            )
        })
    }

    #[inline]
    pub fn is_reached(self, driver: &Driver) -> bool {
        self.split(driver).is_none_or(|(queue, count)| queue.completed.load(Acquire) >= count)
    }

    pub fn wait(self, driver: &Driver) -> Outcome {
        if let Some((queue, count)) = self.split(driver) {
            drop(
                queue
                    .changed
                    .wait_while(locked(&queue.state), |_| queue.completed.load(Acquire) < count),
            );
        }
        driver.health()
    }
}

impl Queue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.completed.load(Acquire) == self.submitted.load(Acquire)
    }

    /// The place after everything submitted so far.
    pub fn end(&self, handle: u64) -> Point {
        if self.is_empty() {
            Point::default()
        } else {
            Point(self.submitted.load(Acquire) << INDEX_BITS | slab::index_of(handle) as u64)
        }
    }

    pub(super) fn push(&'static self, stream_ref: StreamRef, op: Op) -> Outcome<Point> {
        let mut state = locked(&self.state);
        if !state.has_thread {
            let thread = std::thread::Builder::new().name("cuda-sim-stream".into());
            thread.spawn(move || self.serve(stream_ref)).or(Err(OPERATING_SYSTEM))?;
            state.has_thread = true;
        }
        stream_ref.context.blocking_work.fetch_add(stream_ref.is_blocking().into(), Relaxed);
        self.submitted.fetch_add(1, Release);
        state.ops.push_back(op);
        self.changed.notify_all();
        Ok(self.end(stream_ref.stream.handle()))
    }

    /// Lets the queue run dry, and then gives the stream's slot back.
    pub(super) fn close(&self, driver: &Driver, handle: u64) {
        let mut state = locked(&self.state);
        state.is_closing = state.has_thread;
        match state.has_thread {
            true => self.changed.notify_all(),
            false => driver.streams.slab.recycle(handle),
        }
    }

    fn serve(&self, stream_ref: StreamRef) {
        // Signals are for the host's threads.
        sys::block_signals();
        let driver = stream_ref.driver;
        loop {
            let wait = self
                .changed
                .wait_while(locked(&self.state), |state| state.ops.is_empty() && !state.is_closing);
            let mut state = wait.unwrap_or_else(PoisonError::into_inner);
            let Some(op) = state.ops.pop_front() else {
                *state = State::default();
                return driver.streams.slab.recycle(stream_ref.stream.handle());
            };
            drop(state);
            sys::wait_until(&driver.controls.flags, |flags| {
                flags & flag::PAUSED == 0 || flags & flag::SHUT_DOWN != 0
            });
            run(stream_ref, op);
            stream_ref.context.blocking_work.fetch_sub(stream_ref.is_blocking().into(), Release);
            let _state = locked(&self.state);
            self.completed.fetch_add(1, Release);
            self.changed.notify_all();
        }
    }
}

fn run(stream_ref: StreamRef, op: Op) {
    let driver = stream_ref.driver;
    match (op, driver.health().and_then(|()| stream_ref.stream.owner.get(driver).map(drop))) {
        (Op::Report(report), health) => report(health),
        (Op::Mark, _) | (_, Err(_)) => {}
        // A fault reaches later work through the driver's health, and a bad free as a violation.
        (Op::After(point), _) => _ = point.wait(driver),
        (Op::Free { address, buffer_id }, _) => _ = driver.free_buffer(address, buffer_id),
        (Op::Run(work), _) => work().unwrap_or_else(|code| driver.fault(code)),
    }
}
