//! The local arrays of a transfer, and what keeps them allocated.

use cuda_ipc_cache::LocalArray;
use pyo3::prelude::*;

use super::pairs::{Pairs, is_range};
use super::producers::Producers;
use crate::array::{Array, KeptArrays};
use crate::errors::Result;
use crate::memory::{Mapping, take_array};
use crate::stream::Handle;

#[derive(Default)]
pub struct Locals {
    pub arrays: Vec<LocalArray>,
    pub keep: KeptArrays,
    pub producers: Producers,
}

impl Locals {
    /// Takes the local side of each pair, for use on `stream`.
    pub fn of(pairs: &Pairs, stream: Option<Handle>) -> Result<Self> {
        let mut locals = Self::default();
        locals.arrays.reserve(pairs.locals.len());
        locals.keep.storages.reserve(pairs.locals.len());
        for (index, object) in pairs.locals.iter().enumerate() {
            match locals.arrays.last() {
                Some(last) if object.is(&pairs.locals[index - 1]) => {
                    locals.arrays.push(last.clone())
                }
                _ => locals.add(object, stream).map_err(|error| pairs.note_pair(error, index))?,
            }
        }
        Ok(locals)
    }

    /// Takes an array or `(pointer, size)`.
    pub fn add(&mut self, object: &Bound<PyAny>, stream: Option<Handle>) -> Result<()> {
        if let Ok(mapping) = object.cast_exact::<Mapping>() {
            mapping.as_super().get().check_mapped_pages(object.py())?;
        }
        let array = match is_range(object) {
            true => object.extract().map_err(Into::into).and_then(|(ptr, len)| Array::at(ptr, len)),
            false => take_array(object, stream),
        }?;
        self.producers.add(object, &array);
        let Array { ptr, layout, keep, .. } = array;
        self.keep.add(keep);
        self.arrays.push(LocalArray::new(ptr + layout.offset(), layout)?);
        Ok(())
    }
}
