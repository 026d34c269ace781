//! Makes the arrays of an opened share.

use std::sync::Arc;

use cuda_ipc_cache::{ArrayKey, DType, Layout, Opened, OpenedRange, PeerId};
use hashbrown::HashMap;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::note::Entry;
use super::token::Form;
use super::unpack::with_autograd;
use crate::array::Library;
use crate::array::dlpack::View;
use crate::errors::Result;
use crate::key::Key;
use crate::memory::{Mapping, OpenShare, Source};
use crate::scripts::Script::Nests;
use crate::{args, wait};

pub struct Wrapper<'py> {
    py: Python<'py>,
    share: Arc<OpenShare>,
    /// The device that the caller has asked for.
    device: Option<usize>,
    /// How many arrays each range has, up to 255.
    array_counts: Vec<u8>,
    /// For the ranges that have several: flat arrays over them, all with one storage.
    flat_arrays: HashMap<(u32, Library, DType), Bound<'py, PyAny>>,
}

impl<'py> Wrapper<'py> {
    pub fn wrap_all(
        py: Python<'py>,
        (opened, sender): (Opened, Option<PeerId>),
        device: Option<usize>,
        entries: &[Entry],
    ) -> Result<Vec<Bound<'py, PyAny>>> {
        let mut array_counts = vec![0u8; opened.ranges().len()];
        for entry in entries.iter().filter(|entry| entry.layout.span() > 0) {
            array_counts[entry.range as usize] =
                array_counts[entry.range as usize].saturating_add(1);
        }
        let share = OpenShare::new(py, opened, sender)?;
        let mut wrapper = Self { py, share, device, array_counts, flat_arrays: HashMap::new() };
        let mut arrays = Vec::with_capacity(entries.len());
        for entry in entries {
            arrays.push(with_autograd(wrapper.wrap(entry)?, entry.form)?);
        }
        Ok(arrays)
    }

    fn wrap(&mut self, entry: &Entry) -> Result<Bound<'py, PyAny>> {
        let library = match entry.form {
            Form::Torch { .. } => Some(Library::Torch),
            Form::Cupy => Some(Library::Cupy),
            Form::Mapping | Form::NumPy => None,
        };
        let (layout, range) = (&entry.layout, self.share.get().range(entry.range as usize));
        let Some(range) = range.filter(|_| layout.span() > 0) else {
            let device = self.device.or(range.map(|range| range.device));
            return self.empty(library, entry, device);
        };
        let Some(library) = library else { return self.mapping(entry, range) };
        let size = layout.dtype().size() as i64;
        let is_regular = |stride: &i64| *stride >= 0 && stride & (size - 1) == 0;
        if self.array_counts[entry.range as usize] > 1 || !layout.strides().iter().all(is_regular) {
            return self.view(library, entry);
        }
        let marked = range.is_read_only.then(|| layout.clone().with_readonly(true));
        let layout = marked.as_ref().unwrap_or(layout);
        let view = View { first: range.ptr + entry.offset, layout, device: range.device };
        Ok(library.wrap(self.py, view, self.share.clone())?)
    }

    /// One of several views of a storage.
    fn view(&mut self, library: Library, entry: &Entry) -> Result<Bound<'py, PyAny>> {
        let (py, layout) = (self.py, &entry.layout);
        let (shape, first) = (PyTuple::new(py, layout.shape())?, entry.offset + layout.offset());
        if library == Library::Cupy {
            let whole = self.flat_array(entry.range, library, DType::UInt8)?;
            let fields = (whole, layout.dtype().name(), shape, layout.strides(), first);
            return Ok(Nests.call(py, "cupy_view", fields)?);
        }
        let size = layout.dtype().size() as i64;
        let strides = PyTuple::new(py, layout.strides().iter().map(|stride| stride / size))?;
        let whole = self.flat_array(entry.range, library, layout.dtype())?;
        let view =
            whole.call_method1(intern!(py, "as_strided"), (shape, strides, first / size as u64))?;
        // With a version counter of its own, as parameters that lie in one flat buffer have.
        Ok(view.getattr(intern!(py, "data"))?)
    }

    fn flat_array(
        &mut self,
        number: u32,
        library: Library,
        dtype: DType,
    ) -> Result<Bound<'py, PyAny>> {
        if let Some(whole) = self.flat_arrays.get(&(number, library, dtype)) {
            return Ok(whole.clone());
        }
        let range = self.share.get().range(number as usize).unwrap_or_default();
        let whole = if dtype == DType::UInt8 {
            let layout = &Layout::bytes(range.len)?.with_readonly(range.is_read_only);
            let view = View { first: range.ptr, layout, device: range.device };
            library.wrap(self.py, view, self.share.clone())?
        } else {
            let bytes = self.flat_array(number, library, DType::UInt8)?;
            Nests.call(self.py, "tensor_of_dtype", (bytes, dtype.name()))?
        };
        self.flat_arrays.insert((number, library, dtype), whole.clone());
        Ok(whole)
    }

    fn mapping(&self, entry: &Entry, range: OpenedRange) -> Result<Bound<'py, PyAny>> {
        let key = self.share.get().key(entry.range as usize);
        let key = Key::from(ArrayKey::within(key.as_ref(), entry.offset, entry.layout.clone())?);
        let source = Source::Share(self.share.clone(), range.ptr + entry.offset);
        Ok(Mapping::new(&Bound::new(self.py, key)?, source, range.device, None)?.into_any())
    }

    /// An empty array. With no `device`, it is on the GPU with the sender's ordinal, if there is one.
    fn empty(
        &self,
        library: Option<Library>,
        Entry { offset: ordinal, layout, .. }: &Entry,
        device: Option<usize>,
    ) -> Result<Bound<'py, PyAny>> {
        let count =
            || wait::without_gil(self.py, cuda_ipc_cache::driver_info).map(|it| it.devices.len());
        let device = match device {
            Some(device) => device,
            None if *ordinal == 0 || *ordinal < count()? as u64 => *ordinal as usize,
            None => args::device(None)?,
        };
        let Some(library) = library else {
            let key = Bound::new(self.py, Key::of(None, layout.clone())?)?;
            return Ok(Mapping::new(&key, Source::Nothing, device, None)?.into_any());
        };
        Ok(library.wrap(self.py, View { first: 0, layout, device }, ())?)
    }
}
