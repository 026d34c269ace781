//! Watching and disturbing one process's driver, from inside it or outside.

pub(crate) mod resources;
pub(crate) mod state;
mod text;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::resources::Resources;
use self::state::{ANY, ControlState, LOG_CALLS, RUNNING, Rule, flag};
use crate::Error;
use crate::api::symbols::SYMBOLS;
use crate::link::Link;
use crate::machine::shared::Shared;
use crate::sys::{self, Sparse};

/// One recorded driver call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// The exported name, such as `cuIpcOpenMemHandle_v2`.
    pub symbol: &'static str,
    /// The result code; `None` until the call returns.
    pub result: Option<i32>,
}

/// The controls of one process.
///
/// A `symbol` is an exported name such as `cuMemAlloc_v2`, or `"*"` for every call. Methods panic
/// on any other, so that a misspelt name cannot make a test pass.
#[derive(Clone)]
pub struct Controls {
    shared: Arc<Shared>,
    name: String,
    storage: Storage,
}

#[derive(Clone)]
enum Storage {
    Named(usize),
    /// Nobody outside can address a process that has no name.
    Private(Arc<Sparse<ControlState>>),
}

fn rule_index(symbol: &str) -> Option<usize> {
    if symbol == "*" { Some(ANY) } else { SYMBOLS.iter().position(|known| known.name == symbol) }
}

#[track_caller]
fn expect_index(symbol: &str) -> usize {
    rule_index(symbol).unwrap_or_else(|| {
        panic!("the simulator exports no `{symbol}`; give the name with its `_v2`, if any")
    })
}

impl Controls {
    /// The controls of the calling process.
    ///
    /// # Panics
    /// If the environment names a machine or setting that cannot be used.
    pub fn current() -> Self {
        Link::expect().controls.clone()
    }

    pub(crate) fn named(shared: Arc<Shared>, name: &str) -> Result<Self, Error> {
        Ok(Self { storage: Storage::Named(shared.name_index(name)?), shared, name: name.into() })
    }

    pub(crate) fn private(shared: Arc<Shared>) -> Result<Self, Error> {
        let state = Sparse::private().map_err(Error::at(&shared.dir))?;
        let name = format!("pid {} ({:08x})", std::process::id(), sys::random() as u32);
        Ok(Self { storage: Storage::Private(Arc::new(state)), shared, name })
    }

    pub(crate) fn state(&self) -> &ControlState {
        match &self.storage {
            Storage::Named(index) => &self.shared.state.controls[*index],
            Storage::Private(state) => state,
        }
    }

    /// The name that the process has in violations.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn rule(&self, symbol: &str) -> &Rule {
        &self.state().rules[expect_index(symbol)]
    }

    fn armed(&self, symbol: &str) -> &Rule {
        self.state().set(flag::RULES, true);
        self.rule(symbol)
    }

    /// Starts or stops counting and logging calls.
    pub fn record(&self, on: bool) {
        self.state().set(flag::RECORD, on);
    }

    /// How many recorded calls of `symbol` have begun.
    pub fn count(&self, symbol: &str) -> u64 {
        let counts = &self.state().counts;
        match expect_index(symbol) {
            ANY => counts.iter().map(|count| count.load(SeqCst)).sum(),
            index => counts[index].load(SeqCst),
        }
    }

    /// The latest 65,536 recorded calls, in the order in which they began.
    pub fn calls(&self) -> Vec<Call> {
        let state = self.state();
        let next = state.log_next.load(SeqCst);
        let first = state.log_first.load(SeqCst).max(next.saturating_sub(LOG_CALLS));
        let read = |number| {
            let entry = state.log[(number % LOG_CALLS) as usize].load(SeqCst);
            let symbol = SYMBOLS.get((entry as usize >> 16).checked_sub(1)?)?.name;
            Some(Call {
                symbol,
                result: (entry as u16 != RUNNING).then_some((entry as u16).into()),
            })
        };
        (first..next).filter_map(read).collect()
    }

    /// Forgets the calls recorded so far.
    pub fn clear_calls(&self) {
        let state = self.state();
        state.counts.iter().for_each(|count| count.store(0, SeqCst));
        state.log_first.store(state.log_next.load(SeqCst), SeqCst);
    }

    /// Makes the `n`th next call of `symbol` (1 is the next) do nothing and return `code`.
    pub fn fail_nth(&self, symbol: &str, n: u64, code: i32) {
        self.fail(symbol, n, code, false);
    }

    /// As [`Self::fail_nth`], and every call of `symbol` after that one too.
    pub fn fail_from(&self, symbol: &str, n: u64, code: i32) {
        self.fail(symbol, n, code, true);
    }

    fn fail(&self, symbol: &str, n: u64, code: i32, repeats: bool) {
        let rule = self.armed(symbol);
        rule.fail_code.store(code, SeqCst);
        rule.fail_repeats.store(repeats.into(), SeqCst);
        rule.fail_in.0.store(n, SeqCst);
    }

    /// Whether the call that [`Self::fail_nth`] chose has yet to come.
    pub fn failure_is_pending(&self, symbol: &str) -> bool {
        self.rule(symbol).fail_in.0.load(SeqCst) != 0
    }

    /// Fails each call of these symbols with the given probability.
    pub fn fail_randomly(&self, symbols: &[&str], probability: f64, code: i32, seed: u64) {
        self.state().random_state.store(sys::mix(seed), SeqCst);
        for rule in symbols.iter().map(|symbol| self.armed(symbol)) {
            rule.random_code.store(code, SeqCst);
            rule.random_chance.store((probability * 2f64.powi(32)) as u64, SeqCst);
        }
    }

    /// Cancels every failure, counted or random.
    pub fn clear_failures(&self) {
        for rule in &self.state().rules {
            rule.fail_in.0.store(0, SeqCst);
            rule.random_chance.store(0, SeqCst);
        }
    }

    /// Makes each call of `symbol` sleep first.
    pub fn delay(&self, symbol: &str, delay: Duration) {
        self.armed(symbol)
            .delay_nanos
            .store(delay.as_nanos().try_into().unwrap_or(u64::MAX), SeqCst);
    }

    /// Makes each call of `symbol` wait, before it has any effect, for [`Self::release`].
    pub fn hang(&self, symbol: &str) {
        self.armed(symbol).hang.store(1, SeqCst);
    }

    /// Ends a [`Self::hang`].
    pub fn release(&self, symbol: &str) {
        let hang = &self.rule(symbol).hang;
        hang.store(0, SeqCst);
        sys::wake_all(hang);
    }

    /// How many threads are in the [`Self::hang`] of `symbol`.
    pub fn hung_threads(&self, symbol: &str) -> u32 {
        self.rule(symbol).hung_threads.load(SeqCst)
    }

    /// Makes every call give 4 from now on, as after the driver's exit handler.
    pub fn shut_down(&self) {
        self.state().set(flag::SHUT_DOWN, true);
    }

    /// Shuts down just before the `n`th next call (1 is the next).
    pub fn shut_down_at(&self, n: u64) {
        self.state().set(flag::RULES, true);
        self.state().shut_down_in.0.store(n, SeqCst);
    }

    /// Whether either control has shut the driver down.
    pub fn is_shut_down(&self) -> bool {
        self.state().has(flag::SHUT_DOWN)
    }

    /// Poisons the process as a GPU fault does: memory, stream and event calls give `code`.
    pub fn sticky_error(&self, code: i32) {
        self.state().sticky.store(code, SeqCst);
        self.state().set(flag::STICKY, true);
    }

    /// Makes [`resolve`](crate::resolve) and `cuGetProcAddress_v2` find no `symbol`.
    pub fn hide(&self, symbol: &str) {
        self.rule(symbol).hidden.store(1, SeqCst);
    }

    /// Makes a `cuInit` that has not yet succeeded give 100.
    pub fn no_device(&self, on: bool) {
        self.state().set(flag::NO_DEVICE, on);
    }

    /// Keeps all stream work that has not begun, event records included, in its queue.
    pub fn pause_streams(&self) {
        self.state().set(flag::PAUSED, true);
    }

    /// Ends [`Self::pause_streams`].
    pub fn resume_streams(&self) {
        self.state().set(flag::PAUSED, false);
    }

    /// Validates copies and launches without running them, so that on an idle stream they are
    /// complete when the call returns.
    pub fn no_bytes(&self, on: bool) {
        self.state().set(flag::NO_BYTES, on);
    }

    /// Turns every control off, which also undoes a shutdown or sticky error that one caused.
    pub fn reset(&self) {
        let state = self.state();
        self.clear_failures();
        state.shut_down_in.0.store(0, SeqCst);
        for rule in &state.rules {
            rule.hidden.store(0, SeqCst);
            rule.delay_nanos.store(0, SeqCst);
            if rule.hang.swap(0, SeqCst) != 0 {
                sys::wake_all(&rule.hang);
            }
        }
        state.set(u32::MAX, false);
    }

    /// What the process has of the driver's, or had when it ended.
    pub fn resources(&self) -> Resources {
        self.state().resources.read()
    }

    /// This process's part of [`Machine::violations`](crate::Machine::violations).
    pub fn violations(&self) -> Vec<String> {
        let prefix = format!("{}: ", self.name);
        self.shared
            .state
            .violations
            .lines()
            .into_iter()
            .filter(|line| line.starts_with(&prefix))
            .collect()
    }
}
