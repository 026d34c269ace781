//! Keys that remember the layout of their array.

mod args;
mod handles;
mod subscript;
mod view;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use cuda_ipc_cache::{ArrayKey, Handle, Layout, RemoteKey};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple, PyType};

pub use self::args::{key_of, keys_of, shape_of, shares_of};
use self::handles::OriginArg;
use crate::args::{Arg, Size, bytes};
use crate::array::dtype::dtype_of;
use crate::errors::{Result, invalid};
use crate::records::key_record;
use crate::scripts::Script::Errors;

/// Names an array in a peer's GPU memory, and admits whoever holds it.
///
/// A key is a secret: send it only to processes that may read and write the memory. It pickles, and
/// needs no GPU until it is mapped.
#[pyclass(frozen, eq, mapping, name = "RemoteKey", module = "cuda_ipc_cache")]
pub struct Key(pub ArrayKey, Option<KeptShare>);

/// The share that a key came from, which it keeps alive.
pub type KeptShare = Arc<dyn Send + Sync>;

impl From<ArrayKey> for Key {
    #[inline]
    fn from(key: ArrayKey) -> Self {
        Self(key, None)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Key {
    /// The array at the start of `remote`. An empty one needs no key.
    #[inline]
    pub fn of(remote: Option<&RemoteKey>, layout: Layout) -> Result<Self> {
        Ok(ArrayKey::within(remote, 0, layout)?.into())
    }

    pub fn keeping(key: ArrayKey, share: KeptShare) -> Self {
        Self(key, Some(share))
    }

    /// Another key to this one's memory.
    fn derive(&self, key: ArrayKey) -> Self {
        Self(key, self.1.clone())
    }

    fn from_handle(handle: Handle, size: Size, origin: OriginArg) -> Result<Self> {
        Ok(ArrayKey::try_from(handles::key(handle, size, origin)?)?.into())
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        self.0.layout()
    }

    /// The core's key, unless the array is empty and so needs no mapping.
    #[inline]
    pub fn memory(&self) -> Option<&RemoteKey> {
        self.0.key().filter(|key| key.len() > 0)
    }

    pub fn for_transfer(&self) -> cuda_ipc_cache::Result<RemoteKey> {
        self.0.key().cloned().map_or_else(handles::empty, Ok)
    }

    /// A key for `layout`, whose span starts `start` bytes into this one's.
    fn part(&self, start: usize, layout: Layout) -> Result<Self> {
        let layout = layout.with_readonly(self.layout().is_readonly());
        Ok(self.derive(ArrayKey::within(self.0.key(), start as u64, layout)?))
    }
}

#[pymethods]
impl Key {
    #[new]
    fn new(data: &Bound<PyAny>) -> Result<Self> {
        Ok(ArrayKey::from_bytes(&bytes(data)?)?.into())
    }

    /// Parses what `to_bytes` wrote, or a key from Rust or C. Other bytes raise `InvalidKeyError`.
    #[staticmethod]
    fn from_bytes(data: &Bound<PyAny>) -> Result<Self> {
        Self::new(data)
    }

    /// The key as bytes. Rust and C read them as an array key, or with `layout=False` as a plain key.
    #[pyo3(signature = (*, layout=true))]
    fn to_bytes<'py>(&self, py: Python<'py>, layout: bool) -> Result<Bound<'py, PyBytes>> {
        let bytes = match self.0.key() {
            _ if layout => self.0.to_bytes(),
            Some(remote) => remote.to_bytes(),
            None => return Err(invalid("an empty array has no key apart from its layout").into()),
        };
        Ok(PyBytes::new(py, &bytes))
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        self.to_bytes(py, true)
    }

    fn __reduce__<'py>(
        this: &Bound<'py, Self>,
    ) -> Result<(Bound<'py, PyType>, (Bound<'py, PyBytes>,))> {
        Ok((this.get_type(), (this.get().__bytes__(this.py())?,)))
    }

    /// An unwatched key from the result of `cuIpcGetMemHandle`.
    #[staticmethod]
    #[pyo3(signature = (handle, size, origin=None))]
    fn from_legacy_handle(handle: &Bound<PyAny>, size: Size, origin: OriginArg) -> Result<Self> {
        Self::from_handle(Handle::Legacy(handles::opaque(handle)?), size, origin)
    }

    /// An unwatched key from each chunk's size, and its fd or fabric handle.
    #[staticmethod]
    #[pyo3(signature = (chunks, origin=None))]
    fn from_vmm_handles(chunks: Vec<(Size, Bound<PyAny>)>, origin: OriginArg) -> Result<Self> {
        let size = chunks.iter().fold(0, |sum, (size, _)| size.0.saturating_add(sum));
        let chunks = chunks.iter().map(|(size, it)| Ok((size.0 as u64, handles::shareable(it)?)));
        Self::from_handle(Handle::Vmm(chunks.collect::<Result<_>>()?), Size(size), origin)
    }

    /// An unwatched key from a pool's fd or fabric handle, and the result of
    /// `cuMemPoolExportPointer`.
    #[staticmethod]
    #[pyo3(signature = (pool, pointer, size, origin=None))]
    fn from_pool_handle(
        pool: &Bound<PyAny>,
        pointer: &Bound<PyAny>,
        size: Size,
        origin: OriginArg,
    ) -> Result<Self> {
        let (pool, pointer) = (handles::shareable(pool)?, handles::opaque(pointer)?);
        Self::from_handle(Handle::Pool { pool, pointer }, size, origin)
    }

    /// A key for `size` plain bytes at `offset`. It shares this key's mapping and its secret.
    fn slice(&self, offset: Size, size: Size) -> Result<Self> {
        self.part(offset.0, Layout::bytes(size.0)?)
    }

    /// A key that sees the same bytes as another array, whose first element is at `offset`.
    /// `strides` are in bytes, and C order by default. Without a shape, a dtype of the same size
    /// keeps the layout, and any other makes a contiguous array flat.
    #[pyo3(signature = (dtype, shape=None, strides=None, offset=None))]
    fn view(
        &self,
        dtype: &Bound<PyAny>,
        shape: Arg,
        strides: Arg,
        offset: Option<Size>,
    ) -> Result<Self> {
        let [shape, strides] = [shape, strides].map(|it| it.map(shape_of).transpose());
        let view = view::View { dtype: dtype_of(dtype)?, shape: shape?, strides: strides?, offset };
        let (start, layout) = view.within(self.layout())?;
        self.part(start, layout)
    }

    /// A key for the part that NumPy's basic indexing selects, such as `key[:, 512:]`.
    fn __getitem__(&self, index: &Bound<PyAny>) -> PyResult<Self> {
        self.0.index(&subscript::subscripts(index)?).map(|key| self.derive(key)).or_else(|error| {
            let exception = Errors.call(index.py(), "InvalidIndexError", (error.to_string(),))?;
            Err(PyErr::from_value(exception))
        })
    }

    /// A key for the same elements, whose axis `i` is this key's axis `axes[i]`.
    #[pyo3(signature = (*axes))]
    fn permute(&self, axes: &Bound<PyTuple>) -> Result<Self> {
        let axes = if axes.len() == 1 { axes.get_item(0)? } else { axes.clone().into_any() };
        Ok(self.derive(self.0.permute(&shape_of(&axes)?)?))
    }

    /// The name of the element type, such as `"bfloat16"`.
    #[getter]
    pub fn dtype(&self) -> &'static str {
        self.layout().dtype().name()
    }

    /// The size of each dimension.
    #[getter]
    pub fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout().shape())
    }

    /// The step of each dimension, in bytes.
    #[getter]
    pub fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout().strides())
    }

    /// The length of the range, from the array's lowest byte to its highest.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.layout().span()
    }

    /// Where the first element is in the range: 0, unless a stride is negative.
    #[getter]
    fn offset(&self) -> u64 {
        self.layout().offset()
    }

    /// Whether the exporter has offered it for reading only. This guards against mistakes, not against peers.
    #[getter]
    fn readonly(&self) -> bool {
        self.layout().is_readonly()
    }

    /// How the memory is shared, such as `"vmm-fd"`. `None` for an empty array, like the next three.
    #[getter]
    fn kind(&self) -> Option<&'static str> {
        self.0.key().map(|remote| remote.kind().name())
    }

    /// The id of the process that owns the memory.
    #[getter]
    fn exporter(&self) -> Option<String> {
        self.0.key().map(|remote| remote.exporter().to_string())
    }

    /// Identifies this key in events.
    #[getter]
    fn id<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.key().map(|remote| key_record(py, remote.id())).transpose()
    }

    /// Where the range starts in the exporter's address space.
    #[getter]
    fn remote_address(&self) -> Option<u64> {
        self.0.key().map(RemoteKey::remote_address)
    }

    /// Whether the exporter knows of this key's mappings and can take them back.
    #[getter]
    fn is_watched(&self) -> bool {
        self.0.key().is_none_or(RemoteKey::is_watched)
    }

    /// Whether each call that uses it first asks the exporter about its pages.
    #[getter]
    fn is_checked(&self) -> bool {
        self.0.key().is_some_and(RemoteKey::is_checked)
    }

    fn __hash__(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let place = self.0.key().map(|remote| (remote.id(), remote.remote_address()));
        (place, self.layout()).hash(&mut hasher);
        hasher.finish()
    }

    fn __repr__(&self) -> String {
        let place =
            |key: &RemoteKey| format!(" in {} memory of peer {}", key.kind(), key.exporter());
        format!("<RemoteKey {}{}>", self.layout(), self.0.key().map(place).unwrap_or_default())
    }
}
