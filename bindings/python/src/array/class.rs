//! What an array's class says of it. Finding out runs Python code, so the answers are remembered.

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::dlpack::ExchangeApi;
use super::library::Library;
use crate::scripts::Script::Foreign;

/// Programs use a few classes of array. Any more are looked up each time.
const MAX_KNOWN: usize = 16;

/// Locked only with the GIL held.
static KNOWN: Mutex<Vec<(Py<PyType>, ArrayClass)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub struct ArrayClass {
    pub library: Option<Library>,
    pub is_immutable: bool,
    pub exchange: Option<&'static ExchangeApi>,
}

impl ArrayClass {
    /// `None` unless [`ArrayClass::of`] has met the class before.
    pub fn known(array: &Bound<PyAny>) -> Option<Self> {
        let class = array.get_type_ptr().cast();
        KNOWN.lock().iter().find(|(known, _)| known.as_ptr() == class).map(|(_, found)| *found)
    }

    /// It imports no library.
    pub fn of(array: &Bound<PyAny>) -> PyResult<Self> {
        if let Some(known) = Self::known(array) {
            return Ok(known);
        }
        let (py, class) = (array.py(), array.get_type());
        let name = Foreign.call(py, "library_name", (array,))?;
        let name: Option<&str> = name.extract()?;
        let library = match name {
            Some("torch") => Some(Library::Torch),
            Some("cupy") => Some(Library::Cupy),
            _ => None,
        };
        let is_immutable = name == Some("jax");
        let found = Self { library, is_immutable, exchange: ExchangeApi::of(&class) };
        // A proxy claims the class of whatever it stands for.
        let is_proxy = !array.getattr(intern!(py, "__class__"))?.is(&class);
        let mut known = KNOWN.lock();
        if !is_proxy && known.len() < MAX_KNOWN {
            known.push((class.unbind(), found));
        }
        Ok(found)
    }
}
