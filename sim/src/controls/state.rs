//! One process's controls and counters, as they lie in the machine's shared state.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use super::resources::Counters;
use crate::sys::{self, Atomics};

/// The bits of [`ControlState::flags`].
pub mod flag {
    pub const RECORD: u32 = 1;
    /// Some [`Rule`](super::Rule) has been set.
    pub const RULES: u32 = 2;
    pub const SHUT_DOWN: u32 = 4;
    pub const STICKY: u32 = 8;
    /// Any of these takes every call off the fast path.
    pub const INTERCEPT: u32 = RECORD | RULES | SHUT_DOWN | STICKY;
    pub const NO_DEVICE: u32 = 16;
    pub const PAUSED: u32 = 32;
    pub const NO_BYTES: u32 = 64;
}

/// The index of the rule that applies to every symbol.
pub const ANY: usize = 255;
pub const LOG_CALLS: u64 = 65536;
/// The result in the log of a call that has not returned.
pub const RUNNING: u16 = u16::MAX;

#[repr(C, align(64))]
pub struct ControlState {
    pub flags: AtomicU32,
    pub sticky: AtomicI32,
    pub shut_down_in: Countdown,
    pub random_state: AtomicU64,
    pub rules: [Rule; ANY + 1],
    pub counts: [AtomicU64; ANY],
    pub resources: Counters,
    pub log_first: AtomicU64,
    pub log_next: AtomicU64,
    /// A ring of symbol indices plus one, each above a 16-bit result.
    pub log: [AtomicU32; LOG_CALLS as usize],
}

// SAFETY: every field is made of atomic integers.
unsafe impl Atomics for ControlState {}

#[repr(C)]
pub struct Rule {
    pub fail_in: Countdown,
    pub fail_code: AtomicI32,
    pub fail_repeats: AtomicU32,
    /// The chance of a random failure, out of 2³².
    pub random_chance: AtomicU64,
    pub random_code: AtomicI32,
    pub hidden: AtomicU32,
    pub delay_nanos: AtomicU64,
    pub hang: AtomicU32,
    pub hung_threads: AtomicU32,
}

/// Calls left until something happens; zero when it is not armed.
#[repr(C)]
pub struct Countdown(pub AtomicU64);

impl Countdown {
    /// Counts a call, and tells whether it is the one; with `repeat`, so are all later calls.
    pub fn tick(&self, repeat: bool) -> bool {
        let step = |left: u64| (left > u64::from(repeat)).then(|| left - 1);
        matches!(self.0.fetch_update(SeqCst, SeqCst, step), Ok(1) | Err(1))
    }
}

impl ControlState {
    #[inline]
    pub fn has(&self, flags: u32) -> bool {
        self.flags.load(std::sync::atomic::Ordering::Relaxed) & flags != 0
    }

    pub fn set(&self, flags: u32, on: bool) {
        match on {
            true => self.flags.fetch_or(flags, SeqCst),
            false => self.flags.fetch_and(!flags, SeqCst),
        };
        sys::wake_all(&self.flags);
    }

    /// Counts and logs a call as it begins, and returns the step that logs its result.
    pub fn log_call(&self, symbol: usize) -> impl FnOnce(i32) {
        self.counts[symbol].fetch_add(1, SeqCst);
        let entry = &self.log[(self.log_next.fetch_add(1, SeqCst) % LOG_CALLS) as usize];
        let pack = move |result: u16| (symbol as u32 + 1) << 16 | u32::from(result);
        entry.store(pack(RUNNING), SeqCst);
        move |result| {
            // After a long hang the ring may have given the entry to another call.
            let _ = entry.compare_exchange(pack(RUNNING), pack(result as u16), SeqCst, SeqCst);
        }
    }

    /// The code with which `rule` fails this call, if it does.
    pub fn failure(&self, rule: &Rule) -> Option<i32> {
        if rule.fail_in.tick(rule.fail_repeats.load(SeqCst) != 0) {
            return Some(rule.fail_code.load(SeqCst));
        }
        let chance = rule.random_chance.load(SeqCst);
        (chance != 0 && sys::mix(self.random_state.fetch_add(1, SeqCst)) >> 32 < chance)
            .then(|| rule.random_code.load(SeqCst))
    }
}
