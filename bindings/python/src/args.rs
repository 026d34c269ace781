//! Arguments, in the forms in which people pass them.

use std::borrow::Cow;
use std::time::Duration;

use cuda_ipc_cache::{Config, PeerId, RemoteKey};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt};

use crate::errors::{Failure, Result, invalid};
use crate::interpreter::ForeignCall;
use crate::scripts::Script;

/// An optional argument of any type.
pub type Arg<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A size, an offset or an address.
#[derive(Clone, Copy)]
pub struct Size(pub usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        // A tensor's `__index__` gives up the GIL.
        let _foreign = (!object.is_exact_instance_of::<PyInt>()).then(ForeignCall::begin);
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
    device_for(asked, None)
}

/// Like [`device`], but a thread with no current device gets the one that holds the key's memory.
#[inline]
pub fn device_for(asked: Option<&Bound<PyAny>>, key: Option<&RemoteKey>) -> Result<usize> {
    Ok(match asked {
        None => match cuda_ipc_cache::current_device()? {
            Some(current) => current,
            None => key.map_or(Ok(None), RemoteKey::device)?.unwrap_or(0),
        },
        Some(number) if number.is_exact_instance_of::<PyInt>() => number.extract::<Size>()?.0,
        Some(other) => {
            let number = Script::Foreign.call(other.py(), "device_number", (other,))?;
            return device_for((!number.is_none()).then_some(&number), key);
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
