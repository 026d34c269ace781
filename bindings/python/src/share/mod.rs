//! Hands nests of arrays over to other processes.
//!
//! [`pack`] and [`gather`] reduce a nest to ranges and a [`note`], which the core carries. [`wrap`]
//! and [`unpack`] make the nest again.

mod by_address;
mod copy;
mod gather;
mod note;
mod pack;
mod token;
mod unpack;
mod wrap;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cuda_ipc_cache::{ArrayKey, Error, SerialisedCopy};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};

pub use self::copy::PickledCopy;
use self::gather::Arrays;
use self::note::{Entry, Note};
use self::pack::Packer;
use self::unpack::unpack;
use self::wrap::Wrapper;
use crate::errors::Result;
use crate::interpreter::ForeignCall;
use crate::key::Key;
use crate::stream::{Handle, Stream};
use crate::{args, gil_queue, start, wait};

/// Arrays on their way to another process: the result of `share`. It pickles.
///
/// Like a key, it is a secret: send it only to processes that may read and write the memory.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct Shared {
    /// Keys keep it too. Dropping it never blocks.
    core: Arc<cuda_ipc_cache::Shared>,
    is_sender: bool,
    /// Parsed on first use, since the sender seldom needs it.
    note: OnceLock<Note>,
}

/// Hands an array, or a nest of dicts, lists and tuples of them, over to other processes.
///
/// The memory stays alive until the receivers are done with it. They wait for the work now queued on
/// the arrays, and on `stream`; this call does not. With `readonly`, they may only read.
#[pyfunction]
#[pyo3(signature = (nest, /, *, stream=None, readonly=false))]
pub fn share(
    py: Python,
    nest: &Bound<PyAny>,
    stream: Option<&Bound<PyAny>>,
    readonly: bool,
) -> Result<Shared> {
    start::ready(py)?;
    let stream = stream.map_or(Ok(Some(Handle::LEGACY)), Stream::handle_of)?;
    let _foreign = ForeignCall::begin();
    // After an error, the arrays are let go of before the call returns.
    gil_queue::run_after(py, || {
        let packer = Packer::pack(nest, Arrays::new(stream, readonly))?;
        Ok(Shared::of(packer.arrays.share(py, &packer.nest)?, true))
    })
}

/// Has importers close every mapping of this process's memory that no live registration or share
/// needs, and lets go of the arrays of all that have ended. Call it before emptying an allocator's
/// cache. It waits up to `timeout` seconds, by default the `peer_timeout` setting.
#[pyfunction]
#[pyo3(signature = (timeout=None))]
pub fn reclaim(py: Python, timeout: Option<f64>) -> Result<()> {
    start::ready(py)?;
    let timeout = start::peer_timeout(py, timeout)?;
    wait::revocation(py, || cuda_ipc_cache::start_reclaim(timeout))?;
    let Some(done) = gil_queue::after_queued_jobs().map(Mutex::new) else { return Ok(()) };
    wait::interruptibly(py, Duration::MAX, |slice| Ok(done.lock().recv_timeout(slice).ok()))
        .map(drop)
}

/// Gives up on the serialised copies of this process's shares that have stayed unopened for `age`
/// seconds or more, and returns their number.
#[pyfunction]
#[pyo3(signature = (age=0.0))]
pub fn cancel_unopened(py: Python, age: f64) -> Result<usize> {
    let age = args::timeout(Some(age))?;
    Ok(wait::without_gil(py, || cuda_ipc_cache::cancel_unopened(age))?)
}

impl Shared {
    fn of(core: cuda_ipc_cache::Shared, is_sender: bool) -> Self {
        Self { core: Arc::new(core), is_sender, note: OnceLock::new() }
    }

    fn serialise<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyBytes>, SerialisedCopy)> {
        start::ready(py)?;
        let core = self.core.clone();
        let (bytes, copy) = match self.is_sender {
            true => wait::without_gil(py, || core.serialise())?,
            // It may have to wait for the sender.
            false => wait::on_helper_thread(py, move || core.serialise())?,
        };
        Ok((PyBytes::new(py, &bytes), copy))
    }

    fn note(&self) -> Result<&Note> {
        if let Some(note) = self.note.get() {
            return Ok(note);
        }
        let note = Note::of(&self.core)?;
        Ok(self.note.get_or_init(|| note))
    }
}

#[pymethods]
impl Shared {
    #[new]
    fn new(data: &Bound<PyAny>) -> Result<Self> {
        // `copy.copy` passes on what `__reduce__` gave.
        let copied = data.cast_exact::<PickledCopy>().ok();
        let data = copied.map_or(data, |it| it.get().data.bind(data.py()).as_any());
        let shared = Self::of(cuda_ipc_cache::Shared::from_bytes(&args::bytes(data)?)?, false);
        shared.note()?;
        Ok(shared)
    }

    /// Parses what `to_bytes` wrote, or a share from Rust or C. Other bytes raise `InvalidKeyError`
    /// or `LimitError`. It runs no pickle, contacts nobody and needs no GPU.
    #[staticmethod]
    fn from_bytes(data: &Bound<PyAny>) -> Result<Self> {
        Self::new(data)
    }

    /// A new serialised copy. It keeps the memory alive until it is opened, dropped or cancelled.
    fn to_bytes<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        self.serialise(py).map(|(bytes, _)| bytes)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        self.to_bytes(py)
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> Result<(Bound<'py, PyType>, (PickledCopy,))> {
        let (bytes, copy) = this.get().serialise(this.py())?;
        Ok((this.get_type(), (PickledCopy::new(bytes, copy)?,)))
    }

    /// The sender's nest, with arrays of the same libraries over the same memory.
    ///
    /// They are on the GPU that holds the memory, unless `device` names another. It waits up to
    /// `timeout` seconds for the sender, and for the work that it had queued on the arrays.
    #[pyo3(signature = (device=None, timeout=None))]
    fn open<'py>(
        &self,
        py: Python<'py>,
        device: Option<&Bound<PyAny>>,
        timeout: Option<f64>,
    ) -> Result<Bound<'py, PyAny>> {
        start::ready(py)?;
        let device = device.map(|device| args::device(Some(device))).transpose()?;
        let (note, timeout) = (self.note()?, args::timeout(timeout)?);
        let opening = Mutex::new(self.core.start_open(device)?);
        let opened = wait::interruptibly(py, timeout, |slice| opening.lock().wait(slice))?;
        let opened = opened.ok_or_else(|| opening.into_inner().timed_out(timeout))?;
        let _foreign = ForeignCall::begin();
        unpack(
            py,
            &mut note.nest(),
            &Wrapper::wrap_all(py, (opened, self.core.sender()), device, &note.arrays)?,
        )
    }

    /// The same nest with a `RemoteKey` for each array, to copy from or to. It waits like `open`.
    /// The share lasts as long as this object or any of the keys.
    #[getter]
    fn keys<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        start::ready(py)?;
        let note = self.note()?;
        let keys = wait::interruptibly(py, Duration::MAX, |slice| match self.core.keys(slice) {
            Err(Error::Timeout { after, .. } | Error::NoAnswer { after, .. }) if after == slice => {
                Ok(None)
            }
            outcome => outcome.map(Some),
        })?;
        let keys = keys.unwrap_or_default();
        let leaf = |Entry { range, offset, layout, .. }: &Entry| {
            let key = match keys.get(*range as usize).filter(|_| layout.span() > 0) {
                Some(key) => ArrayKey::within(key.as_ref(), *offset, layout.clone()),
                None => ArrayKey::within(None, 0, layout.clone()),
            };
            Ok(Bound::new(py, Key::keeping(key?, self.core.clone()))?.into_any())
        };
        unpack(py, &mut note.nest(), &note.arrays.iter().map(leaf).collect::<Result<Vec<_>>>()?)
    }

    /// Gives up on unopened copies: on all of them in the sender, and on its own in a receiver.
    fn cancel(&self, py: Python) {
        wait::without_gil(py, || self.core.cancel());
    }

    fn __repr__(&self) -> Result<String> {
        let (arrays, bytes) = (self.note()?.arrays.len(), self.core.range_lens());
        let bytes = bytes.fold(0, usize::saturating_add);
        let sender = self.core.sender().map(|peer| format!(" from peer {peer}"));
        Ok(format!("<Shared {arrays} arrays in {bytes} bytes{}>", sender.unwrap_or_default()))
    }
}
