//! Stream arguments, and waiting for a stream.

use std::ffi::c_void;
use std::time::Duration;

use cuda_ipc_cache::{Error, Milestone};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::errors::{Result, invalid};
use crate::gil_queue::Owner;
use crate::scripts::Script;
use crate::wait;

/// DLPack's own number for "do not synchronise".
pub const NO_STREAM: i64 = -1;

/// A `CUstream`. The legacy default stream is always 1, since both protocols forbid 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(pub usize);

impl Handle {
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    pub fn new(raw: usize) -> Self {
        Self(raw.max(1))
    }

    pub fn stream(self) -> cuda_ipc_cache::Stream<'static> {
        // SAFETY: like every CUDA binding for Python, we trust the caller that the number is a stream.
        // A handle that is kept past the call is kept with its object, in a `Stream`.
        unsafe { cuda_ipc_cache::Stream::from_raw(self.0 as *mut c_void) }
    }
}

/// A stream argument, with the object that keeps the stream alive.
pub struct Stream {
    /// `None` for [`NO_STREAM`].
    pub handle: Option<Handle>,
    _owner: Option<Owner>,
}

impl Stream {
    /// For a stream that is used during this call only.
    pub fn handle_of(object: &Bound<PyAny>) -> Result<Option<Handle>> {
        let number: i64 = match object.is_exact_instance_of::<PyInt>() {
            true => object.extract()?,
            false => Script::Foreign.call(object.py(), "stream_number", (object,))?.extract()?,
        };
        match number {
            NO_STREAM => Ok(None),
            0..=2 | 4096.. => Ok(Some(Handle::new(number as usize))),
            _ => Err(invalid(format!("{number} is not the handle of a stream")).into()),
        }
    }

    /// Like [`Stream::handle_of`], for calls that mean nothing without a stream.
    pub fn required(object: Option<&Bound<PyAny>>) -> Result<Handle> {
        let handle = object.map_or(Ok(Some(Handle::LEGACY)), Self::handle_of)?;
        Ok(handle.ok_or_else(|| invalid("this call needs a stream, not NO_STREAM"))?)
    }

    pub fn keep(object: &Bound<PyAny>) -> Result<Self> {
        let _owner = (!object.is_exact_instance_of::<PyInt>()).then(|| Owner::new(object));
        Ok(Self { handle: Self::handle_of(object)?, _owner })
    }
}

/// A stream, and its device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceStream {
    pub handle: Handle,
    pub device: usize,
}

impl DeviceStream {
    pub fn milestone(self) -> cuda_ipc_cache::Result<Milestone> {
        Milestone::after(&self.handle.stream(), self.device)
    }

    /// Waits for the work that the stream has queued.
    pub fn wait(self, py: Python) -> Result<()> {
        // Most streams are idle, and then the GIL is given up only once.
        let pending = wait::without_gil(py, || {
            let milestone = self.milestone()?;
            match milestone.wait(Duration::ZERO) {
                Err(Error::Timeout { .. }) => Ok(Some(milestone)),
                outcome => outcome.map(|()| None),
            }
        })?;
        pending.map_or(Ok(()), |it| wait::until_done(py, Duration::MAX, |slice| it.wait(slice)))
    }

    /// Makes `follower` wait for that work. The host does not wait.
    pub fn hold_back(self, py: Python, follower: Handle) -> Result<()> {
        Ok(wait::without_gil(py, || self.milestone()?.hold_back(&follower.stream()))?)
    }
}
