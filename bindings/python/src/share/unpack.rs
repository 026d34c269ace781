//! Builds a nest again, around arrays or keys.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use super::token::{Form, Reader, Token, split_host_array};
use crate::errors::Result;
use crate::scripts::Script::Nests;

/// `nest` is that of a checked [`Note`](super::note::Note), with a leaf for each of its arrays.
pub fn unpack<'py>(
    py: Python<'py>,
    nest: &mut Reader,
    leaves: &[Bound<'py, PyAny>],
) -> Result<Bound<'py, PyAny>> {
    let token = nest.next()?;
    let mut next = || unpack(py, nest, leaves);
    Ok(match token {
        Token::Array(index) => leaves[index].clone(),
        Token::Str(text) => PyString::new(py, text).into_any(),
        Token::None => py.None().into_bound(py),
        Token::Bool(value) => value.into_bound_py_any(py)?,
        Token::Int(value) => value.into_bound_py_any(py)?,
        Token::Unsigned(value) => value.into_bound_py_any(py)?,
        Token::Float(value) => value.into_bound_py_any(py)?,
        Token::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
        Token::List(len) | Token::Tuple(len) => {
            let items = (0..len).map(|_| next()).collect::<Result<Vec<_>>>()?;
            match token {
                Token::List(_) => PyList::new(py, items)?.into_any(),
                _ => PyTuple::new(py, items)?.into_any(),
            }
        }
        Token::Dict(len) | Token::OrderedDict(len) | Token::StateDict(len) => {
            let dict = match token {
                Token::Dict(_) => PyDict::new(py).into_any(),
                _ => Nests.call(py, "OrderedDict", ())?,
            };
            for _ in 0..len {
                dict.set_item(next()?, next()?)?;
            }
            if let Token::StateDict(_) = token {
                dict.setattr("_metadata", next()?)?;
            }
            dict
        }
        Token::HostArray(form, data) => {
            let (layout, elements) = split_host_array(form, data)?;
            let maker = if form == Form::NumPy { "numpy_array" } else { "host_tensor" };
            let fields = (layout.dtype().name(), layout.shape(), PyBytes::new(py, elements));
            with_autograd(Nests.call(py, maker, fields)?, form)?
        }
    })
}

/// Gives a tensor the class and the need of gradients that the sender's had.
#[inline]
pub fn with_autograd(array: Bound<PyAny>, form: Form) -> PyResult<Bound<PyAny>> {
    match form {
        Form::Torch { is_parameter, requires_grad } if is_parameter || requires_grad => {
            Nests.call(array.py(), "with_autograd", (&array, is_parameter, requires_grad))
        }
        _ => Ok(array),
    }
}
