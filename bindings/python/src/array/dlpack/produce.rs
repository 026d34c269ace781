//! Makes capsules.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null, null_mut};

use cuda_ipc_cache::Layout;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

use super::abi::{CUDA, Deleter, PLAIN, Plain, READ_ONLY, Tensor, VERSION, VERSIONED, Versioned};

/// An array in GPU memory, as a consumer is to see it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// The address of the first element.
    pub first: u64,
    pub layout: &'a Layout,
    pub device: usize,
}

/// What a consumer holds. Its first field is the struct that the consumer sees.
#[repr(C)]
struct Export<M, K> {
    managed: M,
    /// The shape, then the strides.
    numbers: SmallVec<[i64; 8]>,
    _keep: K,
}

/// Makes a capsule that holds `keep`. Any thread may drop that, with or without the GIL.
pub fn capsule<'py, K: Send + 'static>(
    py: Python<'py>,
    View { first, layout, device }: View,
    versioned: bool,
    keep: K,
) -> PyResult<Bound<'py, PyCapsule>> {
    let size = layout.dtype().size() as i64;
    if layout.strides().iter().any(|stride| stride % size != 0) {
        let reason = "DLPack cannot express strides that are not whole elements";
        return Err(PyBufferError::new_err(reason));
    }
    if layout.is_readonly() && !versioned {
        return Err(PyBufferError::new_err(
            "the memory is read-only, which DLPack before 1.0 cannot say; upgrade the consumer",
        ));
    }
    let strides = layout.strides().iter().map(|stride| stride / size);
    let mut numbers = SmallVec::from_slice(layout.shape());
    strides.for_each(|stride| numbers.push(stride));
    let tensor = Tensor {
        data: first,
        device_type: CUDA,
        device: device as i32,
        dimensions: layout.shape().len() as i32,
        dtype: layout.dtype().to_dlpack(),
        shape: null(),
        strides: null(),
        byte_offset: 0,
    };
    let (context, flags) = (null_mut(), if layout.is_readonly() { READ_ONLY } else { 0 });
    if versioned {
        let deleter = Some(delete::<Versioned, K> as Deleter);
        let managed = Versioned { version: VERSION, context, deleter, flags, tensor };
        wrap(py, Export { managed, numbers, _keep: keep }, |it| &mut it.tensor, VERSIONED[0])
    } else {
        let managed = Plain { tensor, context, deleter: Some(delete::<Plain, K>) };
        wrap(py, Export { managed, numbers, _keep: keep }, |it| &mut it.tensor, PLAIN[0])
    }
}

fn wrap<'py, M, K>(
    py: Python<'py>,
    export: Export<M, K>,
    tensor: fn(&mut M) -> &mut Tensor,
    name: &'static CStr,
) -> PyResult<Bound<'py, PyCapsule>> {
    let export = Box::leak(Box::new(export));
    // Only now have the numbers stopped moving.
    let (tensor, (shape, strides)) =
        (tensor(&mut export.managed), export.numbers.split_at(export.numbers.len() / 2));
    (tensor.shape, tensor.strides) = (shape.as_ptr(), strides.as_ptr());
    let export = NonNull::from(export).cast();
    // SAFETY: the export lives until `delete`, which the consumer or else `discard` calls. If no
    // capsule could be made, neither will.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, export, name, Some(discard::<M, K>))
            .inspect_err(|_| delete::<M, K>(export.as_ptr()))
    }
}

/// # Safety
/// `export` is from [`wrap`], and is not used again.
unsafe extern "C" fn delete<M, K>(export: *mut c_void) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(export.cast::<Export<M, K>>()) });
}

/// # Safety
/// The capsule is from [`wrap`], and is being destroyed.
unsafe extern "C" fn discard<M, K>(capsule: *mut ffi::PyObject) {
    for [unused, _] in [PLAIN, VERSIONED] {
        // SAFETY: while it has its first name, no consumer has taken the export.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, unused.as_ptr()) != 0 {
                delete::<M, K>(ffi::PyCapsule_GetPointer(capsule, unused.as_ptr()));
            }
        }
    }
}
