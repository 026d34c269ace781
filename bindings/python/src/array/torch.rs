//! PyTorch's tensors, in and out. `Tensor.__dlpack__` and `torch.from_dlpack` are written in Python
//! and cost many times what the rest of a call does, so neither is used.

use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use super::dlpack::{self, Description, ExchangeApi, View};
use crate::errors::{Result, invalid};
use crate::scripts::Script::Foreign;

/// What we use of the module `torch`.
pub struct Torch {
    tensor_class: Py<PyType>,
    parameter_class: Py<PyAny>,
    exchange: Option<&'static ExchangeApi>,
    from_capsule: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    /// Imports PyTorch, if the program has not.
    pub fn import(py: Python) -> PyResult<&'static Self> {
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let class = torch.getattr("Tensor")?.cast_into::<PyType>()?;
            Ok(Self {
                exchange: ExchangeApi::of(&class),
                tensor_class: class.unbind(),
                from_capsule: torch.getattr("_C")?.getattr("_from_dlpack")?.unbind(),
                parameter_class: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
            })
        })
    }

    /// Whether `object` is a tensor. Before the first [`Torch::import`], it is always false.
    #[inline]
    pub fn is_known_tensor(object: &Bound<PyAny>) -> bool {
        // By its real type, since `isinstance` believes a proxy's `__class__`.
        let is_tensor = |it: &Self| match it.is_parameter(object) {
            Some(_) => Ok(true),
            None => object.get_type().is_subclass(it.tensor_class.bind(object.py())),
        };
        TORCH.get(object.py()).is_some_and(|torch| is_tensor(torch).unwrap_or(false))
    }

    /// Whether a tensor is a `Parameter`; `None` if it is of some other subclass.
    #[inline]
    pub fn is_parameter(&self, tensor: &Bound<PyAny>) -> Option<bool> {
        let class = tensor.get_type_ptr().cast();
        let is_parameter = class == self.parameter_class.as_ptr();
        (is_parameter || class == self.tensor_class.as_ptr()).then_some(is_parameter)
    }

    /// Describes a tensor, and gives its storage, which [`KeptArrays`](super::KeptArrays) can keep.
    #[inline]
    pub fn describe<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
    ) -> Result<(Description, Bound<'py, PyAny>)> {
        let py = tensor.py();
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let description = match self.exchange.filter(|_| Self::is_known_tensor(tensor)) {
            // SAFETY: it is a tensor.
            Some(exchange) => unsafe { exchange.describe(tensor) }?,
            None => {
                let (capsule, dtype): (Bound<PyAny>, Option<String>) =
                    Foreign.call(py, "tensor_capsule", (tensor,))?.extract()?;
                let (mut description, _managed) = dlpack::consume(&capsule)?;
                if let Some(name) = dtype {
                    description.layout = description.layout.with_dtype(name.parse()?)?;
                }
                description
            }
        };
        let is_complex = description.layout.dtype().is_complex();
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || is_complex && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
        {
            let reason = "the tensor is a conjugate or negated view, so its memory does not hold \
                          its values; call resolve_conj() and resolve_neg() first";
            return Err(invalid(reason).into());
        }
        let (layout, count) =
            (&description.layout, |it: Bound<PyAny>| it.extract::<i64>().map(|it| it as u64));
        let offset = count(tensor.call_method0(intern!(py, "storage_offset"))?)?;
        let size = count(storage.call_method0(intern!(py, "nbytes"))?)?;
        if layout.span() > size.saturating_sub(offset.saturating_mul(layout.dtype().size() as u64))
        {
            let reason = format!(
                "the tensor is {layout}, but its storage has only {size} bytes; the storage has been \
                 freed, or a resize has failed"
            );
            return Err(invalid(reason).into());
        }
        Ok((description, storage))
    }

    /// A tensor over `view`, which holds `keep`.
    pub fn wrap<'py>(
        &self,
        py: Python<'py>,
        view: View,
        keep: impl Send + 'static,
    ) -> PyResult<Bound<'py, PyAny>> {
        if view.layout.strides().iter().any(|stride| *stride < 0) {
            return Err(PyBufferError::new_err("PyTorch has no negative strides"));
        }
        // Every release reads the unversioned form, but that cannot say "read-only".
        let capsule = dlpack::capsule(py, view, view.layout.is_readonly(), keep)?;
        self.from_capsule.bind(py).call1((capsule,))
    }
}
