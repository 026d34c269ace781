//! The ways to block. None holds the GIL, and all but the first end on Ctrl-C.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use cuda_ipc_cache::{Error, ErrorKind, Prefetch, RegionCache, RemoteKey, Revocation};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors::Result;
use crate::{gil_queue, signal_mask};

/// How soon a wait notices a signal.
const SLICE: Duration = Duration::from_millis(50);

/// For driver calls, which nothing can interrupt, and for waits with a short bound of their own.
#[inline]
pub fn without_gil<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> T {
    gil_queue::run_after(py, || py.detach(work))
}

/// Drops, in a destructor, what may block or hold an [`Owner`](gil_queue::Owner).
pub fn drop_without_gil(value: impl Send) {
    if crate::interpreter::is_exiting() {
        return std::mem::forget(value);
    }
    Python::attach(|py| without_gil(py, || drop(value)));
}

/// Repeats a short wait until it gives something or `timeout` has passed, and looks for Ctrl-C in between.
pub fn interruptibly<T: Send>(
    py: Python,
    timeout: Duration,
    attempt: impl Fn(Duration) -> cuda_ipc_cache::Result<Option<T>> + Sync,
) -> Result<Option<T>> {
    let (start, mut left) = (Instant::now(), timeout);
    loop {
        let found = without_gil(py, || attempt(left.min(SLICE)))?;
        if found.is_some() || left <= SLICE {
            return Ok(found);
        }
        py.check_signals()?;
        left = timeout.saturating_sub(start.elapsed());
    }
}

/// Like [`interruptibly`], for a wait that reports its timeout as an error.
pub fn until_done(
    py: Python,
    timeout: Duration,
    attempt: impl Fn(Duration) -> cuda_ipc_cache::Result<()> + Sync,
) -> Result<()> {
    let last = Mutex::new(Ok(()));
    let done = interruptibly(py, timeout, |slice| {
        *last.lock() = Err(match attempt(slice) {
            Err(Error::Timeout { what, .. }) => Error::Timeout { what, after: timeout },
            Err(full @ Error::QueueFull { .. }) => full,
            outcome => return outcome.map(Some),
        });
        Ok(None)
    })?;
    Ok(done.map_or(last.into_inner(), Ok)?)
}

/// Runs a call that may first check a peer's pages, and that does nothing if the check times out.
///
/// A check that times out starts again from nothing. So a slow one is made once on a helper thread, by
/// the function that `check` returns, and the call is then repeated with a longer limit.
#[inline]
pub fn with_page_check<T: Send, C>(
    py: Python,
    mut timeout: Duration,
    mut attempt: impl FnMut(Duration) -> cuda_ipc_cache::Result<T> + Send,
    check: impl Fn() -> C,
) -> Result<T>
where
    C: FnOnce(Duration) -> cuda_ipc_cache::Result<()> + Send + 'static,
{
    let mut slice = SLICE;
    loop {
        match without_gil(py, || attempt(slice.min(timeout))) {
            Err(error) if error.kind() == ErrorKind::Timeout && slice < timeout => {}
            outcome => return Ok(outcome?),
        }
        let (start, left, check) = (Instant::now(), timeout - slice, check());
        py.check_signals()?;
        on_helper_thread(py, move || check(left))?;
        (timeout, slice) = (left.saturating_sub(start.elapsed()), slice.saturating_mul(2));
    }
}

/// Maps the keys that are not in the cache.
pub fn prefetch<'a>(
    py: Python,
    (cache, device): (&RegionCache, usize),
    keys: impl IntoIterator<Item = &'a RemoteKey> + Send,
    timeout: Duration,
) -> Result<()> {
    let prefetch: Mutex<Prefetch> = without_gil(py, || cache.start_prefetch(keys, device)).into();
    let done = interruptibly(py, timeout, |slice| Ok(prefetch.lock().wait(slice)?.then_some(())))?;
    Ok(done.ok_or_else(|| prefetch.into_inner().timed_out(timeout))?)
}

/// Starts a revocation, and waits for its outcome.
pub fn revocation<'a>(
    py: Python,
    start: impl FnOnce() -> cuda_ipc_cache::Result<Revocation<'a>> + Send,
) -> Result<()> {
    let revocation = Mutex::new(without_gil(py, start)?);
    interruptibly(py, Duration::MAX, |slice| Ok(revocation.lock().wait(slice)?.then_some(())))
        .map(drop)
}

/// For a rare call that cannot be resumed. After Ctrl-C it goes on, and its result is dropped.
pub fn on_helper_thread<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> cuda_ipc_cache::Result<T> + Send + 'static,
) -> Result<T> {
    let (finish, mut finished) = mpsc::sync_channel(1);
    let thread = std::thread::Builder::new().name("cic-wait".into());
    let run = move || {
        signal_mask::block_all();
        let _ = finish.send(work());
    };
    thread.spawn(run).map_err(PyErr::from)?;
    let outcome = loop {
        let finished = &mut finished;
        match py.detach(move || finished.recv_timeout(SLICE)) {
            Ok(outcome) => break outcome,
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => return Err(PyRuntimeError::new_err("cuda-ipc-cache has panicked").into()),
        }
    };
    Ok(outcome?)
}
