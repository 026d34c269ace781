//! Small messages between processes.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cuda_ipc_cache::{Error, Notification, PeerAddress};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use pyo3::{ffi, intern};

use crate::errors::{Result, closed};
use crate::interpreter::ForeignCall;
use crate::scripts::Script::Records;
use crate::{args, start, wait};

/// Receives small messages from peers, in the order in which each process sent them.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct Mailbox(Mutex<Option<Arc<cuda_ipc_cache::Mailbox>>>);

impl Mailbox {
    fn open(&self) -> cuda_ipc_cache::Result<Arc<cuda_ipc_cache::Mailbox>> {
        self.0.lock().clone().ok_or_else(|| closed("mailbox"))
    }
}

#[pymethods]
impl Mailbox {
    #[new]
    fn new(py: Python) -> Result<Self> {
        start::ready(py)?;
        Ok(Self(Mutex::new(Some(Arc::new(wait::without_gil(py, cuda_ipc_cache::Mailbox::new)?)))))
    }

    /// What a peer's `Notifier` needs to send here. Like a key, it is a secret.
    #[getter]
    fn address<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.open()?.address().to_bytes()))
    }

    /// The oldest notification, or `None` if none comes within `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn receive<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> Result<Option<Bound<'py, PyAny>>> {
        let (mailbox, timeout) = (self.open()?, args::timeout(timeout)?);
        // A call that cannot block keeps the GIL.
        let mut note = mailbox.receive(Duration::ZERO)?;
        if note.is_none() && !timeout.is_zero() {
            drop(mailbox);
            // Hold it for a slice at a time, so that another thread's `close` ends the wait.
            note = wait::interruptibly(py, timeout, |slice| self.open()?.receive(slice))?;
        }
        Ok(note.map(|note| to_record(py, &note)).transpose()?)
    }

    /// An fd that is readable while a notification waits, for `select` or `loop.add_reader`.
    fn fileno(&self) -> Result<i32> {
        Ok(self.open()?.as_fd().as_raw_fd())
    }

    /// Drops what is unread, and refuses any more.
    fn close(&self) {
        self.0.lock().take();
    }

    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    #[pyo3(signature = (_class, _value, _traceback, /))]
    fn __exit__(&self, _class: &Bound<PyAny>, _value: &Bound<PyAny>, _traceback: &Bound<PyAny>) {
        self.close();
    }
}

/// Fills in a `Notification` as its `__init__` would, which takes longer than the message does.
fn to_record<'py>(py: Python<'py>, note: &Notification) -> PyResult<Bound<'py, PyAny>> {
    static CLASS: OnceLock<Py<PyAny>> = OnceLock::new();
    if CLASS.get().is_none() {
        let _ = CLASS.set(Records.get(py, "Notification")?.unbind());
    }
    let class = CLASS.get().expect("it has just been set").bind(py);
    // An allocation may start the collector.
    let _foreign = ForeignCall::begin();
    let record = class.call_method1(intern!(py, "__new__"), (class,))?;
    let set = |name: &Bound<PyString>, value: &Bound<PyAny>| {
        // SAFETY: all three are live objects, and the GIL is held.
        match unsafe {
            ffi::PyObject_GenericSetAttr(record.as_ptr(), name.as_ptr(), value.as_ptr())
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(py)),
        }
    };
    set(intern!(py, "peer"), &PyString::new(py, &note.from.to_string()))?;
    set(intern!(py, "data"), &PyBytes::new(py, &note.bytes))?;
    Ok(record)
}

/// Sends small messages to the mailbox at `address`.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct Notifier(pub cuda_ipc_cache::Notifier);

#[pymethods]
impl Notifier {
    #[classattr]
    const MAX_SIZE: usize = cuda_ipc_cache::Notifier::MAX_LEN;

    #[new]
    fn new(py: Python, address: &Bound<PyAny>) -> Result<Self> {
        let address = PeerAddress::from_bytes(&args::bytes(address)?)?;
        start::ready(py)?;
        wait::on_helper_thread(py, move || cuda_ipc_cache::Notifier::connect(&address)).map(Self)
    }

    /// Sends a message. If the mailbox is behind, waits up to `timeout` seconds, by default the
    /// `peer_timeout` setting, and then raises `BusyError`.
    #[pyo3(signature = (data, timeout=None))]
    fn send(&self, py: Python, data: &Bound<PyAny>, timeout: Option<f64>) -> Result<()> {
        let (data, timeout) = (args::bytes(data)?, start::peer_timeout(py, timeout)?);
        match self.0.send(&data, Duration::ZERO) {
            Err(Error::QueueFull { .. }) => {
                wait::until_done(py, timeout, |slice| self.0.send(&data, slice))
            }
            outcome => Ok(outcome?),
        }
    }
}
