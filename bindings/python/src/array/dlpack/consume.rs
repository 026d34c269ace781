//! Reads the tensors that producers hand over.

use cuda_ipc_cache::{DType, Layout};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

use super::abi::{
    CPU, CUDA, CUDA_HOST, CUDA_MANAGED, Deleter, IS_COPIED, PLAIN, Plain, READ_ONLY, Tensor,
    VERSION, VERSIONED, Versioned,
};
use crate::errors::{Result, invalid};
use crate::gil_queue;

/// Where a producer's array is.
pub struct Description {
    /// The address of the first element.
    pub first: u64,
    pub layout: Layout,
    /// `None` for host memory.
    pub device: Option<usize>,
}

/// A producer's tensor, which goes back to it when any thread drops this.
pub struct ManagedTensor {
    address: usize,
    deleter: Option<Deleter>,
}

impl Drop for ManagedTensor {
    fn drop(&mut self) {
        let Self { address, deleter: Some(deleter) } = *self else { return };
        // SAFETY: the tensor is ours to delete, once. Some deleters need the GIL.
        gil_queue::send(move |_| unsafe { deleter(address as _) });
    }
}

/// Takes the tensor out of a capsule.
pub fn consume(capsule: &Bound<PyAny>) -> Result<(Description, ManagedTensor)> {
    let not_capsule = || invalid("__dlpack__ did not return an unused DLPack capsule");
    let capsule = capsule.cast::<PyCapsule>().map_err(|_| not_capsule())?;
    let names =
        [VERSIONED, PLAIN].into_iter().find(|[name, _]| capsule.is_valid_checked(Some(name)));
    let names = names.ok_or_else(not_capsule)?;
    let address = capsule.pointer_checked(Some(names[0]))?.as_ptr();
    // SAFETY: the capsule's name says which struct it holds. The new name, which is static, makes
    // that struct ours.
    unsafe {
        ffi::PyCapsule_SetName(capsule.as_ptr(), names[1].as_ptr());
        if names == VERSIONED {
            return adopt(address.cast());
        }
        let plain = &*address.cast::<Plain>();
        let managed = ManagedTensor { address: address as usize, deleter: plain.deleter };
        Ok((Description::of(&plain.tensor, false)?, managed))
    }
}

/// # Safety
/// `versioned` points at a tensor of any version, which the caller owns and gives up.
pub unsafe fn adopt(versioned: *mut Versioned) -> Result<(Description, ManagedTensor)> {
    // SAFETY: the caller's promise. Every version has the same fields up to the deleter.
    let (deleter, major) = unsafe { ((*versioned).deleter, (*versioned).version[0]) };
    let managed = ManagedTensor { address: versioned as usize, deleter };
    if major != VERSION[0] {
        return Err(invalid(format!("DLPack {major}.x is not supported, only 1.x")).into());
    }
    // SAFETY: it is of our version.
    let Versioned { flags, tensor, .. } = unsafe { &*versioned };
    if flags & IS_COPIED != 0 {
        return Err(invalid("the array's library gave a copy of it, not its memory").into());
    }
    // SAFETY: `managed` keeps the shape and strides.
    Ok((unsafe { Description::of(tensor, flags & READ_ONLY != 0) }?, managed))
}

impl Description {
    /// # Safety
    /// `shape` and `strides` are null, or point at one number for each dimension.
    pub(super) unsafe fn of(tensor: &Tensor, readonly: bool) -> cuda_ipc_cache::Result<Self> {
        let device = match tensor.device_type {
            CUDA | CUDA_MANAGED => Some(tensor.device as usize),
            CPU | CUDA_HOST => None,
            other => return Err(invalid(format!("DLPack device type {other} is not CUDA"))),
        };
        let dtype = DType::from_dlpack(tensor.dtype)?;
        let count = tensor.dimensions as usize;
        if count > Layout::MAX_DIMENSIONS || (count > 0 && tensor.shape.is_null()) {
            return Err(invalid("the DLPack tensor has no shape, or over 64 dimensions"));
        }
        // Wrapping, because CuPy divides a negative stride by the item size as if it were unsigned.
        let read = |numbers: *const i64, scale| -> SmallVec<[i64; 5]> {
            let mut scaled = SmallVec::new();
            // SAFETY: the caller's promise.
            (0..count).for_each(|i| scaled.push(unsafe { *numbers.add(i) }.wrapping_mul(scale)));
            scaled
        };
        let shape = read(tensor.shape, 1);
        let layout = match tensor.strides.is_null() {
            true => Layout::new(dtype, &shape)?,
            false => {
                Layout::with_strides(dtype, &shape, &read(tensor.strides, dtype.size() as i64))?
            }
        };
        let layout = layout.with_readonly(readonly);
        Ok(Self { first: tensor.data.wrapping_add(tensor.byte_offset), layout, device })
    }
}
