//! How an array's elements lie in a range of bytes.
//!
//! ```
//! use cuda_ipc_cache::{DType, Layout};
//!
//! let matrix = Layout::new(DType::BFloat16, &[8192, 1024])?;
//! let (start, columns) = matrix.index(&[(..).into(), (512..).into()])?; // matrix[:, 512:]
//! assert_eq!((start, columns.shape(), columns.strides()), (1024, &[8192, 512][..], &[2048, 2][..]));
//! # Ok::<(), cuda_ipc_cache::Error>(())
//! ```

mod array_key;
mod dtype;
mod index;
mod local_array;
mod wire;

use std::fmt;

pub use array_key::ArrayKey;
pub use dtype::{DLDataType, DType};
pub use index::Subscript;
pub use local_array::LocalArray;
use smallvec::SmallVec;

use crate::{Error, Result};

/// The shape, then the strides.
type Numbers = SmallVec<[i64; 10]>;

/// A dtype, a shape and strides, and whether the elements may be written.
///
/// Every element lies within [`Layout::span`] bytes. Up to five dimensions need no allocation.
#[derive(PartialEq, Eq, Hash)]
pub struct Layout {
    numbers: Numbers,
    offset: u64,
    span: u64,
    dtype: DType,
    readonly: bool,
}

impl Layout {
    /// The most dimensions, as in NumPy.
    pub const MAX_DIMENSIONS: usize = 64;

    /// Elements in C order, with no gap.
    #[inline]
    pub fn new(dtype: DType, shape: &[i64]) -> Result<Self> {
        let mut numbers = Self::numbers(shape, shape)?;
        let mut len = dtype.size() as i64;
        for stride in numbers[shape.len()..].iter_mut().rev() {
            let next = len.checked_mul((*stride).max(1));
            (*stride, len) = (len, next.ok_or_else(|| refuse(shape, "is too large"))?);
        }
        Self::checked(dtype, numbers)
    }

    /// `strides` are in bytes, and may be negative or 0.
    #[inline]
    pub fn with_strides(dtype: DType, shape: &[i64], strides: &[i64]) -> Result<Self> {
        Self::checked(dtype, Self::numbers(shape, strides)?)
    }

    /// Plain bytes, which a copy pairs with a contiguous array of any dtype and shape.
    #[inline]
    pub fn bytes(len: usize) -> Result<Self> {
        let count = i64::try_from(len)
            .map_err(|_| Error::InvalidArgument(format!("{len} bytes is too many")))?;
        let numbers = Numbers::from_slice(&[count, 1]);
        Ok(Self { numbers, offset: 0, span: len as u64, dtype: DType::UInt8, readonly: false })
    }

    #[inline]
    fn numbers(shape: &[i64], strides: &[i64]) -> Result<Numbers> {
        if shape.len() != strides.len() {
            return Err(refuse(shape, "does not have one size for each stride"));
        }
        let mut numbers = Numbers::from_elem(0, 2 * shape.len());
        let (own_shape, own_strides) = numbers.split_at_mut(shape.len());
        for axis in 0..shape.len() {
            (own_shape[axis], own_strides[axis]) = (shape[axis], strides[axis]);
        }
        Ok(numbers)
    }

    /// Establishes that the span, and the bytes of all the elements together, each fit an `i64`.
    #[inline]
    fn checked(dtype: DType, numbers: Numbers) -> Result<Self> {
        let (shape, strides) = numbers.split_at(numbers.len() / 2);
        if shape.len() > Self::MAX_DIMENSIONS || shape.iter().any(|count| *count < 0) {
            return Err(refuse(shape, "has a negative size, or over 64 dimensions"));
        }
        let size = dtype.size() as i64;
        let total = shape.iter().try_fold(size, |len, count| len.checked_mul(*count.max(&1)));
        total.ok_or_else(|| refuse(shape, "is too large"))?;
        let (offset, span) = extent(size, shape, strides)
            .ok_or_else(|| refuse(shape, "is too large with these strides"))?;
        Ok(Self { numbers, offset, span, dtype, readonly: false })
    }

    /// The same layout, with elements that this library refuses to write, or does not.
    #[inline]
    #[must_use]
    pub fn with_readonly(self, readonly: bool) -> Self {
        Self { readonly, ..self }
    }

    /// The same shape and strides, with elements of another type.
    pub fn with_dtype(&self, dtype: DType) -> Result<Self> {
        Ok(Self::checked(dtype, self.numbers.clone())?.with_readonly(self.readonly))
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    #[inline]
    pub fn shape(&self) -> &[i64] {
        &self.numbers[..self.numbers.len() / 2]
    }

    /// The step of each dimension, in bytes.
    #[inline]
    pub fn strides(&self) -> &[i64] {
        &self.numbers[self.numbers.len() / 2..]
    }

    /// Where the first element is in the span: 0, unless a stride is negative.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The bytes from the lowest of any element to the highest. 0 if there is no element.
    #[inline]
    pub fn span(&self) -> u64 {
        self.span
    }

    /// The bytes of all the elements together.
    #[inline]
    pub fn element_bytes(&self) -> u64 {
        self.shape().iter().product::<i64>() as u64 * self.dtype.size() as u64
    }

    /// Whether this library refuses to write the elements.
    #[inline]
    pub fn is_readonly(&self) -> bool {
        self.readonly
    }

    /// Whether it is one dimension of `uint8` with no gap, as from [`Layout::bytes`].
    #[inline]
    pub fn is_bytes(&self) -> bool {
        self.dtype == DType::UInt8 && self.numbers[..] == [self.span as i64, 1]
    }

    /// Whether the elements are in C order, with no gap.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.is_tiled_by(self.steps().rev())
    }

    /// Whether each byte of the span belongs to one element, in whatever order.
    pub fn is_dense(&self) -> bool {
        let mut steps: SmallVec<[_; 5]> = self.steps().map(|(n, step)| (n, step.abs())).collect();
        steps.sort_by_key(|(_, stride)| *stride);
        self.is_tiled_by(steps.into_iter())
    }

    /// The sizes and strides of the dimensions that have more than one element.
    #[inline]
    fn steps(&self) -> impl DoubleEndedIterator<Item = (i64, i64)> {
        let all = self.shape().iter().copied().zip(self.strides().iter().copied());
        all.filter(|(count, _)| *count > 1 && self.span > 0)
    }

    /// Whether each stride is the length of all that the dimensions before it cover.
    #[inline]
    fn is_tiled_by(&self, mut steps: impl Iterator<Item = (i64, i64)>) -> bool {
        let cover = |len, (count, stride)| (stride == len).then(|| len * count);
        steps.try_fold(self.dtype.size() as i64, cover).is_some()
    }
}

impl Clone for Layout {
    /// `SmallVec`'s own `clone` goes element by element.
    #[inline]
    fn clone(&self) -> Self {
        Self { numbers: Numbers::from_slice(&self.numbers), ..*self }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        if !self.is_contiguous() {
            write!(f, " with strides {:?}", self.strides())?;
        }
        f.write_str(if self.readonly { " (read-only)" } else { "" })
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cold]
fn refuse(shape: &[i64], why: &str) -> Error {
    Error::InvalidArgument(format!("the shape {shape:?} {why}"))
}

/// The offset and the span, unless they overflow.
#[inline]
fn extent(size: i64, shape: &[i64], strides: &[i64]) -> Option<(u64, u64)> {
    if shape.contains(&0) {
        return Some((0, 0));
    }
    let (mut offset, mut span) = (0, size);
    for (count, stride) in shape.iter().zip(strides) {
        let reach = stride.checked_mul(count - 1)?.checked_abs()?;
        span = span.checked_add(reach)?;
        offset += if *stride < 0 { reach } else { 0 };
    }
    Some((offset as u64, span as u64))
}
