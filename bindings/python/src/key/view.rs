//! Works out the array that `key.view` stands for.

use cuda_ipc_cache::{DType, Layout, Result};

use crate::args::Size;
use crate::errors::invalid;

/// The arguments of `key.view`.
pub struct View {
    pub dtype: DType,
    pub shape: Option<Vec<i64>>,
    pub strides: Option<Vec<i64>>,
    pub offset: Option<Size>,
}

impl View {
    /// Where the new array's span starts in that of `old`, and its layout.
    pub fn within(self, old: &Layout) -> Result<(usize, Layout)> {
        let Self { dtype, shape, strides, offset } = self;
        let size = dtype.size() as u64;
        let layout = match (shape, strides) {
            (Some(shape), Some(strides)) => Layout::with_strides(dtype, &shape, &strides),
            (Some(shape), None) => Layout::new(dtype, &shape),
            (None, strides) if strides.is_some() || offset.is_some() => {
                Err(invalid("strides and an offset need a shape"))
            }
            _ if dtype.size() == old.dtype().size() => old.with_dtype(dtype),
            _ if old.is_contiguous() && old.span().is_multiple_of(size) => {
                Layout::new(dtype, &[(old.span() / size) as i64])
            }
            _ => Err(invalid(format!("{old} is no whole array of {dtype}; give a shape"))),
        }?;
        let start = offset.map_or(Some(0), |first| first.0.checked_sub(layout.offset() as usize));
        Ok((start.ok_or_else(|| invalid("the strides lead before the key's start"))?, layout))
    }
}
