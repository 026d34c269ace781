//! Keys and shapes as arguments.

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};

use super::{KeptShare, Key};
use crate::scripts::Script::Foreign;

/// The shares that these keys keep alive.
pub fn shares_of(keys: &[Bound<Key>]) -> Vec<KeptShare> {
    let mut shares = Vec::new();
    for share in keys.iter().filter_map(|key| key.get().1.as_ref()) {
        if shares.last().is_none_or(|last| !Arc::ptr_eq(last, share)) {
            shares.push(share.clone());
        }
    }
    shares
}

/// One key, or any number.
pub fn keys_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, Key>>> {
    if let Ok(key) = object.cast::<Key>() {
        return Ok(vec![key.clone()]);
    }
    let items = Foreign.call(object.py(), "items", (object,))?;
    items.try_iter()?.map(|item| key_of(&item?).cloned()).collect()
}

#[inline]
pub fn key_of<'a, 'py>(object: &'a Bound<'py, PyAny>) -> PyResult<&'a Bound<'py, Key>> {
    object.cast_exact().or_else(|_| {
        Err(PyTypeError::new_err(format!(
            "expected a RemoteKey, not {}; use the key attribute of a registration or buffer, or \
             RemoteKey.from_bytes",
            object.get_type().name()?
        )))
    })
}

/// A size, or a sequence of them.
pub fn shape_of(object: &Bound<PyAny>) -> PyResult<Vec<i64>> {
    if let Ok(tuple) = object.cast::<PyTuple>()
        && tuple.iter().all(|item| item.is_exact_instance_of::<PyInt>())
    {
        return tuple.extract();
    }
    Foreign.call(object.py(), "shape", (object,))?.extract()
}
