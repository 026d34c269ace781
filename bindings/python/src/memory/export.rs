//! Makes other libraries' arrays of a mapping or buffer.

use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::base::Memory;
use super::hold::Hold;
use super::read_only::ReadOnlyRange;
use crate::array::Library;
use crate::array::dlpack::{self, View};
use crate::errors::Result;
use crate::scripts::Script::Foreign;
use crate::stream::Handle;
use crate::{args, captures, current};

impl Memory {
    pub(super) fn view(&self) -> View<'_> {
        let (layout, device) = (self.layout(), self.device);
        View { first: self.start + layout.offset(), layout, device }
    }

    /// What a new array must keep. `stream` is the one that its library will use, if that is known.
    #[inline]
    pub(super) fn hold_for_array(&self, py: Python, stream: Option<Handle>) -> Result<Arc<Hold>> {
        let hold = self.hold()?;
        captures::watch(py)?;
        hold.expose(stream);
        if let Some(key) = self.key.get().memory().filter(|_| self.layout().is_readonly()) {
            let range = || ReadOnlyRange::new(key.exporter(), self.start, self.layout().span());
            hold.read_only.get_or_init(|| range().map(Box::new));
        }
        // With `NO_STREAM`, the program has promised that its work ends before the lease does.
        if hold.promise() != Some(None) {
            captures::keep_for_graphs(&current::side_streams(py, self.device)?, &hold)?;
        }
        Ok(hold)
    }

    pub(super) fn wrap<'py>(&self, py: Python<'py>, library: Library) -> Result<Bound<'py, PyAny>> {
        let promise = self.with(|hold| hold.promise())?;
        let stream = promise.map(|_| library.current_stream(py, self.device)).transpose()?;
        Ok(library.wrap(py, self.view(), self.hold_for_array(py, stream)?)?)
    }

    /// For `cupy.asarray`, which would silently copy an array of another GPU's.
    pub(super) fn wrap_on_current_device<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let (ours, current) = (self.device, args::device(None)?);
        if ours != current {
            let reason = format!(
                "the memory is for GPU {ours}, so CuPy would copy it to the current GPU, {current}; \
                 use cupy.from_dlpack"
            );
            return Err(PyBufferError::new_err(reason).into());
        }
        self.wrap(py, Library::Cupy)
    }

    pub(super) fn capsule<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Handle>,
        versioned: bool,
    ) -> Result<Bound<'py, PyCapsule>> {
        let hold = self.hold_for_array(py, stream)?;
        // JAX asks for the form that has no read-only flag, but its arrays are immutable.
        if !versioned
            && self.layout().is_readonly()
            && Foreign.call(py, "jax_is_calling", ())?.extract()?
        {
            let layout = self.layout().clone().with_readonly(false);
            return Ok(dlpack::capsule(py, View { layout: &layout, ..self.view() }, false, hold)?);
        }
        Ok(dlpack::capsule(py, self.view(), versioned, hold)?)
    }
}
