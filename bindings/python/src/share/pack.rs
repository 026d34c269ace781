//! Walks the nest that is to be shared.

use cuda_ipc_cache::{Layout, Shared};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use super::gather::Arrays;
use super::note::{MAX_DEPTH, MAX_ITEMS, check_limit};
use super::token::{Form, Token};
use crate::array::{ArrayClass, Torch};
use crate::errors::{Result, invalid};
use crate::scripts::Script::Nests;

pub struct Packer<'py> {
    pub arrays: Arrays<'py>,
    pub nest: Vec<u8>,
    items: usize,
    /// After an error, the subscripts that lead to its cause, the innermost first.
    path: Vec<String>,
}

/// Where a value stands.
#[derive(Clone, Copy)]
struct Place {
    depth: usize,
    is_key: bool,
}

impl<'py> Packer<'py> {
    pub fn pack(nest: &Bound<'py, PyAny>, arrays: Arrays<'py>) -> Result<Self> {
        let mut packer = Self { arrays, nest: Vec::new(), items: 0, path: Vec::new() };
        let Err(error) = packer.add(nest, Place { depth: 0, is_key: false }) else {
            return Ok(packer);
        };
        let error = PyErr::from(error);
        if (1..=MAX_DEPTH).contains(&packer.path.len()) {
            let note = format!("at {}", String::from_iter(packer.path.drain(..).rev()));
            error.value(nest.py()).call_method1("add_note", (note,))?;
        }
        Err(error.into())
    }

    #[inline]
    fn put(&mut self, token: Token, place: Place) -> Result<()> {
        self.items += 1;
        check_limit("items in a nest", self.items, MAX_ITEMS)?;
        let len = self.nest.len() + token.payload().len();
        check_limit("bytes in a serialised share", len, Shared::MAX_LEN)?;
        if place.is_key && !token.is_hashable() {
            let reason = "a key in a share is None, a number, a string, bytes or a tuple of those";
            return Err(PyTypeError::new_err(reason).into());
        }
        token.write_to(&mut self.nest);
        Ok(())
    }

    fn add(&mut self, value: &Bound<'py, PyAny>, place: Place) -> Result<()> {
        check_limit("levels in a nest, which may contain itself", place.depth, MAX_DEPTH)?;
        let token = if let Ok(text) = value.cast::<PyString>() {
            Token::Str(text.to_str()?)
        } else if Torch::is_known_tensor(value) {
            return self.add_array(value, place);
        } else if value.is_none() {
            Token::None
        } else if let Ok(truth) = value.cast_exact::<PyBool>() {
            Token::Bool(truth.is_true())
        } else if value.is_instance_of::<PyInt>() {
            let token = value.extract().map(Token::Int);
            let token = token.or_else(|_| value.extract().map(Token::Unsigned));
            token.map_err(|_| invalid("an integer in a share has at most 64 bits"))?
        } else if let Ok(number) = value.cast::<PyFloat>() {
            Token::Float(number.value())
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            Token::Bytes(bytes.as_bytes())
        } else if let Ok(list) = value.cast::<PyList>() {
            return self.add_items(Token::List, &list.to_tuple(), place);
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            return self.add_items(Token::Tuple, tuple, place);
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            return self.add_pairs(Token::Dict, &dict.keys(), &dict.values(), place);
        } else {
            return self.add_other(value, place);
        };
        self.put(token, place)
    }

    fn add_other(&mut self, value: &Bound<'py, PyAny>, place: Place) -> Result<()> {
        if ArrayClass::known(value).is_some_and(|class| class.library.is_some()) {
            return self.add_array(value, place);
        }
        let (kind, parts): (Bound<PyString>, Bound<PyAny>) =
            Nests.call(value.py(), "classify", (value,))?.extract()?;
        match kind.to_str()? {
            "scalar" => self.add(&parts, Place { depth: place.depth + 1, ..place }),
            "array" => self.add_array(value, place),
            "numpy" => self.add_host_array(Form::NumPy, &parts, place),
            kind => {
                let (keys, values, metadata): (_, _, Option<Bound<PyAny>>) = parts.extract()?;
                let token = match (kind, &metadata) {
                    (_, Some(_)) => Token::StateDict,
                    ("ordered", None) => Token::OrderedDict,
                    _ => Token::Dict,
                };
                self.add_pairs(token, &keys, &values, place)?;
                let inside = Place { depth: place.depth + 1, ..place };
                let added = metadata.map_or(Ok(()), |metadata| self.add(&metadata, inside));
                added.inspect_err(|_| self.path.push("._metadata".into()))
            }
        }
    }

    fn add_items(
        &mut self,
        token: fn(usize) -> Token<'static>,
        items: &Bound<'py, PyTuple>,
        place: Place,
    ) -> Result<()> {
        self.put(token(items.len()), place)?;
        self.arrays.reserve(items.len());
        let inside = Place { depth: place.depth + 1, ..place };
        items.iter().enumerate().try_for_each(|(index, item)| {
            self.add(&item, inside).inspect_err(|_| self.path.push(format!("[{index}]")))
        })
    }

    /// The lists are this call's own, so no other thread changes them.
    fn add_pairs(
        &mut self,
        token: fn(usize) -> Token<'static>,
        keys: &Bound<'py, PyList>,
        values: &Bound<'py, PyList>,
        place: Place,
    ) -> Result<()> {
        self.put(token(keys.len().min(values.len())), place)?;
        self.arrays.reserve(keys.len());
        let depth = place.depth + 1;
        keys.iter().zip(values).try_for_each(|(key, value)| {
            self.add(&key, Place { depth, is_key: true })
                .and_then(|()| self.add(&value, Place { depth, is_key: false }))
                .inspect_err(|_| self.path.push(format!("[{key:?}]")))
        })
    }

    fn add_array(&mut self, array: &Bound<'py, PyAny>, place: Place) -> Result<()> {
        let (py, form) = (array.py(), self.arrays.form_of(array)?);
        let error = match self.arrays.add(array, form) {
            Ok(Some(index)) => return self.put(Token::Array(index), place),
            Ok(None) => None,
            Err(error) => Some(error),
        };
        if let Form::Torch { .. } = form {
            // It says better than PyTorch what is wrong with a sparse tensor, and the like.
            Nests.call(py, "check_tensor", (array,))?;
            if array.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
                return self.add_host_array(form, array, place);
            }
        }
        Err(error.unwrap_or_else(|| invalid("the array is on no GPU").into()))
    }

    fn add_host_array(
        &mut self,
        form: Form,
        array: &Bound<'py, PyAny>,
        place: Place,
    ) -> Result<()> {
        let py = array.py();
        let len = array.getattr(intern!(py, "nbytes"))?.extract()?;
        check_limit("bytes of host memory in a share", len, Shared::MAX_LEN)?;
        let (dtype, shape, elements): (String, Vec<i64>, Bound<PyBytes>) =
            Nests.call(py, "copy_from_host", (array,))?.extract()?;
        let mut data = Vec::new();
        Layout::new(dtype.parse()?, &shape)?.write_to(&mut data);
        data.extend_from_slice(elements.as_bytes());
        super::token::split_host_array(form, &data)
            .map_err(|_| invalid(format!("a host array of {dtype} cannot be shared")))?;
        self.put(Token::HostArray(form, &data), place)
    }
}
