//! Starts a prepared transfer, and waits for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cuda_ipc_cache::ErrorKind::Timeout;
use cuda_ipc_cache::Post;
use pyo3::prelude::*;

use super::prepare::{Options, Request};
use super::prepared::Prepared;
use crate::args::{self, Arg};
use crate::errors::Result;
use crate::ipc_event::IpcEvent;
use crate::mailbox::Notifier;
use crate::stream::Handle;
use crate::wait;

/// The optional arguments of `post`.
#[derive(Default)]
pub struct Extras<'a> {
    pub after: Option<&'a IpcEvent>,
    pub notify: Option<(&'a Notifier, &'a [u8])>,
    pub tag: Option<u64>,
    /// The transfer has been made by this same call.
    pub is_new: bool,
}

/// Prepares a transfer of whole arrays, posts it and waits for it.
pub fn copy(
    keys: &Bound<PyAny>,
    local: &Bound<PyAny>,
    options: Options,
    timeout: Option<f64>,
) -> Result<()> {
    let (py, timeout) = (keys.py(), args::timeout(timeout)?);
    let start = (timeout != Duration::MAX).then(Instant::now);
    let left = || start.map_or(timeout, |start| timeout.saturating_sub(start.elapsed()));
    let mut request = Request::new(py, options)?;
    request.timeout = timeout;
    let prepared = Arc::new(request.arrays(keys, local)?);
    let extras = Extras { is_new: true, ..Extras::default() };
    let outcome = prepared.post(py, None, extras, left()).and_then(|()| prepared.wait(py, left()));
    wait::drop_without_gil(prepared);
    outcome
}

impl Prepared {
    /// `timeout` is for mapping keys again, and for checking their pages.
    pub fn post(
        self: &Arc<Self>,
        py: Python,
        stream: Arg,
        extras: Extras,
        timeout: Duration,
    ) -> Result<()> {
        let start = self.order.start(py, stream, extras.is_new)?;
        let post = |slice| {
            let stream = start.stream.map(Handle::stream);
            let mut post = stream.as_ref().map_or(Post::now(), Post::after).check_within(slice);
            post = post.after_milestones(&start.milestones);
            post = extras.after.map_or(post, |event| post.after_event(event.event()));
            post = extras.notify.map_or(post, |(to, bytes)| post.notify(&to.0, bytes));
            self.transfer.post(extras.tag.map_or(post, |tag| post.event(tag)))
        };
        self.is_posted.store(true, Relaxed);
        let check = || {
            let prepared = self.clone();
            move |left| prepared.transfer.check_pages(left)
        };
        let post_if_mapped = |slice| match self.transfer.missing_keys() {
            missing if missing.is_empty() || matches!(self.transfer.poll(), Ok(false)) => {
                post(slice).map(|()| None)
            }
            missing => Ok(Some(missing)),
        };
        let posted =
            wait::with_page_check(py, timeout, post_if_mapped, check).and_then(|missing| {
                let Some(missing) = missing else { return Ok(()) };
                let start = Instant::now();
                wait::prefetch(py, (&self.cache, self.order.device), &missing, timeout)
                    .inspect_err(|_| self.is_posted.store(false, Relaxed))?;
                wait::with_page_check(py, timeout.saturating_sub(start.elapsed()), post, check)
            });
        if posted.is_err() {
            self.order.failed(start);
            // A wait must not take the timeout of a check for its own.
            if self.transfer.poll().is_err_and(|error| error.kind() == Timeout) {
                self.is_posted.store(false, Relaxed);
            }
        }
        posted
    }

    pub fn is_posted(&self) -> bool {
        self.is_posted.load(Relaxed)
    }

    pub fn wait(&self, py: Python, timeout: Duration) -> Result<()> {
        wait::until_done(py, timeout, |slice| self.transfer.wait(slice))
    }
}
