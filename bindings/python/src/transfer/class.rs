//! The class `Transfer`.

#![allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]

use std::sync::Arc;
use std::time::Duration;

use cuda_ipc_cache::{CopyMethod, PageAxes};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::blocks::Blocks;
use super::column::Column;
use super::local_pages::LocalPages;
use super::post::Extras;
use super::prepare::{METHODS, Options, Request};
use super::prepared::Prepared;
use crate::args::{self, Arg, Size};
use crate::cache::RegionCache;
use crate::errors::{Result, closed, invalid};
use crate::gil_queue::Owner;
use crate::ipc_event::IpcEvent;
use crate::mailbox::Notifier;
use crate::scripts::Script::Callbacks;
use crate::stream::DeviceStream;
use crate::wait;

/// A `"read"` or a `"write"` of blocks, checked once and posted any number of times.
///
/// `keys` and `local` are one of each, or lists or dicts of them, nested alike. Each key's whole array
/// is copied, and each element is put in its place whatever the strides.
///
/// With `lengths`, blocks of bytes are copied. Offsets and lengths are each an integer or an array of
/// them, and with `None` for `local`, the local offsets are device pointers. The local arrays stay
/// alive until the transfer has been closed or dropped and its copies are over.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct Transfer {
    prepared: Mutex<Option<Arc<Prepared>>>,
    /// The ordinal of the GPU that does the copying.
    #[pyo3(get)]
    device: usize,
    method: CopyMethod,
}

impl Transfer {
    fn of(prepared: Prepared) -> Self {
        let (device, method) = (prepared.order.device, prepared.transfer.method());
        Self { prepared: Mutex::new(Some(Arc::new(prepared))), device, method }
    }

    fn prepared(&self) -> Result<Arc<Prepared>> {
        Ok(self.prepared.lock().clone().ok_or_else(|| closed("transfer"))?)
    }

    /// For calls about the last post, which must not report the success of an earlier one.
    fn posted(&self) -> Result<Arc<Prepared>> {
        let prepared = self.prepared()?;
        let unposted = || invalid("the transfer has not been posted, or its last post failed");
        Ok(prepared.is_posted().then_some(prepared).ok_or_else(unposted)?)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.close();
    }
}

#[pymethods]
impl Transfer {
    #[new]
    #[pyo3(signature = (
        op, keys, local, *, local_offsets=None, remote_offsets=None, lengths=None, key_indices=None,
        device=None, stream=None, method="auto", cache=None
    ))]
    fn new(
        op: &str,
        keys: &Bound<PyAny>,
        local: &Bound<PyAny>,
        local_offsets: Arg,
        remote_offsets: Arg,
        lengths: Arg,
        key_indices: Arg,
        device: Arg,
        stream: Arg,
        method: &str,
        cache: Option<&Bound<RegionCache>>,
    ) -> Result<Self> {
        let cache = cache.map(Bound::get);
        let request = Request::new(keys.py(), Options { op, device, stream, method, cache })?;
        if lengths.is_none() {
            return match local_offsets.or(remote_offsets).or(key_indices) {
                Some(_) => Err(invalid("offsets and key indices need lengths").into()),
                None => request.arrays(keys, local).map(Self::of),
            };
        }
        let blocks = Blocks::Listed([
            Column::new("key_indices", key_indices)?,
            Column::new("local_offsets", local_offsets)?,
            Column::new("remote_offsets", remote_offsets)?,
            Column::new("lengths", lengths)?,
        ]);
        request.blocks(keys, local, blocks, key_indices.is_some()).map(Self::of)
    }

    /// `count` blocks of `length` bytes at fixed distances, which are `length` by default. With
    /// arrays in place of integers, each item describes one such run.
    #[staticmethod]
    #[pyo3(signature = (
        op, keys, local, *, length, count, local_stride=None, remote_stride=None, local_offset=None,
        remote_offset=None, key_index=None, device=None, stream=None, method="auto", cache=None
    ))]
    fn strided(
        op: &str,
        keys: &Bound<PyAny>,
        local: &Bound<PyAny>,
        length: &Bound<PyAny>,
        count: &Bound<PyAny>,
        local_stride: Arg,
        remote_stride: Arg,
        local_offset: Arg,
        remote_offset: Arg,
        key_index: Arg,
        device: Arg,
        stream: Arg,
        method: &str,
        cache: Option<&Bound<RegionCache>>,
    ) -> Result<Self> {
        let blocks = Blocks::Strided([
            Column::new("key_index", key_index)?,
            Column::new("local_offset", local_offset)?,
            Column::new("remote_offset", remote_offset)?,
            Column::new("length", Some(length))?,
            Column::new("count", Some(count))?,
            Column::new("local_stride", Some(local_stride.unwrap_or(length)))?,
            Column::new("remote_stride", Some(remote_stride.unwrap_or(length)))?,
        ]);
        let cache = cache.map(Bound::get);
        let request = Request::new(keys.py(), Options { op, device, stream, method, cache })?;
        request.blocks(keys, local, blocks, key_index.is_some()).map(Self::of)
    }

    /// The same pages in each layer of a paged cache. A layer is one key and its local array.
    ///
    /// Page numbers are indices along `axis`, and each element is put in its place whatever the
    /// strides. With `token_axis`, the sides may have unlike block sizes. `LocalPages` take both
    /// axes, and check the local side once for many transfers. In arrays of plain bytes, a page is
    /// `page_size` bytes.
    #[staticmethod]
    #[pyo3(signature = (
        op, keys, local, *, local_pages, remote_pages, axis=None, token_axis=None, page_size=None,
        device=None, stream=None, method="auto", cache=None
    ))]
    fn pages(
        op: &str,
        keys: &Bound<PyAny>,
        local: &Bound<PyAny>,
        local_pages: &Bound<PyAny>,
        remote_pages: &Bound<PyAny>,
        axis: Option<i64>,
        token_axis: Option<i64>,
        page_size: Option<Size>,
        device: Arg,
        stream: Arg,
        method: &str,
        cache: Option<&Bound<RegionCache>>,
    ) -> Result<Self> {
        let cache = cache.map(Bound::get);
        let request = Request::new(keys.py(), Options { op, device, stream, method, cache })?;
        let ours = || Column::numbers("local_pages", local_pages);
        let theirs = || Column::numbers("remote_pages", remote_pages);
        let prepared = match (local.cast_exact::<LocalPages>().ok(), axis, token_axis, page_size) {
            (Some(local), None, None, None) => {
                request.prepared_pages(keys, local.get(), [&ours()?, &theirs()?])
            }
            (None, Some(pages), tokens, None) => {
                request.pages(keys, local, PageAxes { pages, tokens }, [&ours()?, &theirs()?])
            }
            (None, None, None, Some(Size(size))) => {
                let ours = Column::new("local_pages", Some(local_pages))?;
                let theirs = Column::new("remote_pages", Some(remote_pages))?;
                request.sized_pages(keys, local, size as u64, [ours, theirs])
            }
            _ => {
                Err(invalid("say what a page is with one of axis=, LocalPages and page_size=")
                    .into())
            }
        };
        prepared.map(Self::of)
    }

    /// What does the copying: `"batch"` or `"kernel"`.
    #[getter]
    fn method(&self) -> &'static str {
        METHODS.iter().find(|(_, method)| *method == self.method).map_or("auto", |(name, _)| name)
    }

    /// Queues the copies after the work now on `stream`, and after the latest record of the event
    /// `after`. Returns the transfer. The default stream is the one that the transfer was made with, or
    /// else the legacy default stream and the current ones.
    ///
    /// On success, `notify=(notifier, data)` sends the data. With a `tag`, the end is also reported
    /// as the event `TransferDone`.
    #[pyo3(signature = (stream=None, *, after=None, notify=None, tag=None))]
    fn post<'py>(
        this: Bound<'py, Self>,
        stream: Arg,
        after: Option<&Bound<IpcEvent>>,
        notify: Option<(Bound<Notifier>, Bound<PyAny>)>,
        tag: Option<Size>,
    ) -> Result<Bound<'py, Self>> {
        let data = notify.as_ref().map(|(_, data)| args::bytes(data)).transpose()?;
        let notify = notify.as_ref().map(|(notifier, _)| notifier.get()).zip(data.as_deref());
        if tag.is_some() {
            cuda_ipc_cache::Events::global()?;
        }
        let extras = Extras {
            after: after.map(Bound::get),
            notify,
            tag: tag.map(|it| it.0 as u64),
            is_new: false,
        };
        this.get().prepared()?.post(this.py(), stream, extras, Duration::MAX)?;
        Ok(this)
    }

    /// Whether the last post is over. Raises its error if it failed.
    fn poll(&self, py: Python) -> Result<bool> {
        let prepared = self.posted()?;
        Ok(wait::without_gil(py, move || prepared.transfer.poll())?)
    }

    /// Waits for the last post. After `TimeoutError` or Ctrl-C it is still in flight.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> Result<()> {
        self.posted()?.wait(py, args::timeout(timeout)?)
    }

    /// Makes work queued on `stream` from now on wait for the last post. The default is as for
    /// `post`. The host does not wait.
    #[pyo3(signature = (stream=None))]
    fn hold_back(&self, py: Python, stream: Arg) -> Result<()> {
        let prepared = self.posted()?;
        let streams = prepared.order.followers(py, stream)?;
        let hold_back = move |it: DeviceStream| prepared.transfer.hold_back(&it.handle.stream());
        Ok(wait::without_gil(py, move || streams.into_iter().try_for_each(hold_back))?)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Callbacks.call(this.py(), "completion", (this.getattr("_poll_or_call")?,))
    }

    /// Like `poll`. If it returns false, some thread calls `callback` when that may have changed.
    fn _poll_or_call(&self, py: Python, callback: &Bound<PyAny>) -> Result<bool> {
        let (prepared, callback) = (self.posted()?, Owner::new(callback));
        Ok(wait::without_gil(py, move || prepared.poll_or_call(callback))?)
    }

    /// Lets go of the local arrays, once any copies in flight are over. It does not wait for them.
    fn close(&self) {
        let prepared = self.prepared.lock().take();
        if let Some(prepared) = prepared {
            wait::drop_without_gil(prepared);
        }
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    /// Waits for the last post, unless an exception is on its way, and closes the transfer.
    #[pyo3(signature = (class, _value, _traceback, /))]
    fn __exit__(
        &self,
        class: &Bound<PyAny>,
        _value: &Bound<PyAny>,
        _traceback: &Bound<PyAny>,
    ) -> Result<()> {
        let must_wait = class.is_none() && self.posted().is_ok();
        let waited = if must_wait { self.wait(class.py(), None) } else { Ok(()) };
        self.close();
        waited
    }
}
