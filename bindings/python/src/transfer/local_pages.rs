//! The local side of a paged cache, taken once for many transfers.

use std::sync::Arc;

use cuda_ipc_cache::PageAxes;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::locals::Locals;
use super::pairs::{dict, items};
use super::producers::Producers;
use crate::array::KeptArrays;
use crate::errors::Result;
use crate::{start, wait};

/// The layers of a paged cache, checked once for any number of calls of `Transfer.pages`.
///
/// `layers` is a list of arrays, or a dict of them by name. Page numbers are indices along `axis`.
/// If the two sides may have unlike block sizes, `token_axis` is that of the tokens in a page. It
/// keeps the arrays alive.
#[pyclass(frozen, module = "cuda_ipc_cache")]
pub struct LocalPages {
    /// Only `drop` takes it.
    checked: Option<Arc<Checked>>,
    /// A copy of the list or dict, in the order of the checked layers.
    pub(super) layers: Py<PyAny>,
    /// The ordinal of the GPU that does the copying.
    #[pyo3(get)]
    pub(super) device: usize,
    pub(super) producers: Arc<Producers>,
}

pub struct Checked {
    pub pages: cuda_ipc_cache::LocalPages,
    _keep: KeptArrays,
}

#[pymethods]
impl LocalPages {
    #[new]
    #[pyo3(signature = (layers, *, axis, token_axis=None, device=None))]
    fn new(
        layers: &Bound<PyAny>,
        axis: i64,
        token_axis: Option<i64>,
        device: Option<&Bound<PyAny>>,
    ) -> Result<Self> {
        let py = layers.py();
        start::ready(py)?;
        let named = dict(layers)?;
        let objects = match &named {
            Some(named) => named.values().iter().collect(),
            None => items(layers).unwrap_or_else(|| vec![layers.clone()]),
        };
        let mut all = Locals::default();
        objects.iter().try_for_each(|object| all.add(object, None))?;
        let Locals { arrays, keep, mut producers } = all;
        producers.were_taken_earlier = true;
        let device = producers.copying_device(device)?;
        let axes = PageAxes { pages: axis, tokens: token_axis };
        let pages = wait::without_gil(py, || cuda_ipc_cache::LocalPages::new(device, arrays, axes));
        let pages = pages.map_err(|error| {
            error.with_array_name(|index| {
                match named.as_ref().map(|it| it.keys().get_item(index)) {
                    Some(Ok(name)) => format!("[{name:?}]"),
                    _ => format!("[{index}]"),
                }
            })
        })?;
        let layers = match named {
            Some(named) => named.into_any().unbind(),
            None => PyList::new(py, objects)?.into_any().unbind(),
        };
        let checked = Some(Arc::new(Checked { pages, _keep: keep }));
        Ok(Self { checked, layers, device, producers: Arc::new(producers) })
    }
}

impl LocalPages {
    pub(super) fn checked(&self) -> &Arc<Checked> {
        self.checked.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for LocalPages {
    fn drop(&mut self) {
        wait::drop_without_gil((self.checked.take(), std::mem::take(&mut self.producers)));
    }
}
