//! Arguments, in the forms in which people pass them.

use std::borrow::Cow;
use std::ffi::c_void;
use std::time::Duration;

use cuda_ipc_cache::{Config, PeerId};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt};

use crate::courier::Owner;
use crate::errors::{Failure, Result, invalid};
use crate::host::Script;

/// DLPack's own number for "do not synchronise".
pub const NO_STREAM: i64 = -1;

/// A size, an offset or an address.
#[derive(Clone, Copy)]
pub struct Size(pub usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        object.extract().map(Self).map_err(|error: PyErr| {
            if !error.is_instance_of::<PyOverflowError>(object.py()) {
                return error;
            }
            Failure::from(invalid(format!("{} is not between 0 and 2**64 - 1", *object))).into()
        })
    }
}

/// The ordinal that was asked for, or else the thread's current device, or else 0.
#[inline]
pub fn device(asked: Option<&Bound<PyAny>>) -> Result<usize> {
    Ok(match asked {
        None => cuda_ipc_cache::current_device()?.unwrap_or(0),
        Some(number) if number.is_exact_instance_of::<PyInt>() => number.extract::<Size>()?.0,
        Some(other) => {
            let number = Script::Foreign.call(other.py(), "device_number", (other,))?;
            return device((!number.is_none()).then_some(&number));
        }
    })
}

/// Seconds, where `None` means no limit.
pub fn timeout(seconds: Option<f64>) -> Result<Duration> {
    match seconds.unwrap_or(f64::INFINITY) {
        seconds @ 0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        other => Err(invalid(format!("a timeout is 0 or more seconds, not {other}")).into()),
    }
}

/// Seconds, where `None` means the setting of that name.
pub fn peer_timeout(py: Python, seconds: Option<f64>) -> Result<Duration> {
    match seconds {
        None => Ok(crate::process::ready(py)?.peer_timeout),
        seconds => timeout(seconds),
    }
}

/// The contents of any bytes-like object.
#[inline]
pub fn bytes<'a>(object: &'a Bound<PyAny>) -> PyResult<Cow<'a, [u8]>> {
    if let Ok(bytes) = object.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    let copy = Script::Foreign.call(object.py(), "as_bytes", (object,))?;
    Ok(copy.cast::<PyBytes>()?.as_bytes().to_vec().into())
}

pub fn peer(text: &str) -> Result<PeerId> {
    let id = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
    let id = id.ok_or_else(|| invalid(format!("a peer id is 32 hex digits, not {text:?}")))?;
    Ok(PeerId::from_bytes(id.to_be_bytes()))
}

/// Applies keyword arguments to `config`.
pub fn configure(config: &mut Config, settings: Option<&Bound<PyDict>>) -> Result<()> {
    for (name, value) in settings.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
        let text = Script::Foreign.call(name.py(), "setting_text", (&name, value))?;
        config.set(name.extract()?, text.extract()?)?;
    }
    Ok(())
}

/// A `CUstream`. The legacy default stream is always 1, since both protocols forbid 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(pub usize);

impl Handle {
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    pub fn stream(self) -> cuda_ipc_cache::Stream<'static> {
        // SAFETY: like every CUDA binding for Python, we take the caller's word for the number. A
        // handle that is kept past the call is kept with its object, in a `Stream`.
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
    pub const LEGACY: Self = Self { handle: Some(Handle::LEGACY), _owner: None };

    /// For a stream that is used during this call only.
    pub fn handle_of(object: &Bound<PyAny>) -> Result<Option<Handle>> {
        let number: i64 = match object.is_exact_instance_of::<PyInt>() {
            true => object.extract()?,
            false => Script::Foreign.call(object.py(), "stream_number", (object,))?.extract()?,
        };
        match number {
            NO_STREAM => Ok(None),
            0..=2 | 4096.. => Ok(Some(Handle(number.max(1) as usize))),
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
