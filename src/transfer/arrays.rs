//! Copies of whole arrays, from any layout to any other.

use std::borrow::Borrow;

use hashbrown::HashMap;

use super::pattern::{Axis, Label, Pair, Pattern};
use super::spare::ARRAY_BYTES;
use super::{Op, Transfer, engine, spare};
use crate::driver::RawStream;
use crate::{ArrayKey, Error, Layout, LocalArray, RegionCache, Result, ctx, runtime};

impl Transfer {
    /// Prepares a copy between each key's array and its local one, which puts each element in its
    /// place whatever the strides. Its host time and memory do not grow with the arrays' sizes.
    ///
    /// The two must have one dtype and shape, unless one is [plain bytes](Layout::bytes), which
    /// stands for the other's elements in C order. [`Error::InvalidArray`] names a pair that does not.
    ///
    /// ```
    /// use cuda_ipc_cache::*;
    /// # let mut config = Config::default();
    /// # config.driver = unsafe { DriverSource::linked(cuda_ipc_cache_sim::resolve) };
    /// # init(config)?;
    /// # let (theirs, mine) = (SharedBuffer::new(0, 6)?, SharedBuffer::new(0, 4)?);
    /// # theirs.write(0, b"abcdef")?;
    ///
    /// let matrix = ArrayKey::new(theirs.key(), Layout::new(DType::Int8, &[2, 3])?)?;
    /// let columns = matrix.index(&[(..).into(), (1..).into()])?; // matrix[:, 1:]
    /// let local = LocalArray::new(mine.ptr(), Layout::new(DType::Int8, &[2, 2])?)?;
    /// let (cache, pairs) = (RegionCache::global()?, [(&columns, &local)]);
    /// // SAFETY: `mine` outlives the wait.
    /// let transfer = unsafe { Transfer::prepare_arrays(cache, Op::Read, 0, pairs)? };
    /// transfer.post(Post::now())?;
    /// transfer.wait(std::time::Duration::from_secs(10))?;
    /// # let mut bytes = [0; 4];
    /// # mine.read(0, &mut bytes)?;
    /// # assert_eq!(&bytes, b"bcef");
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Safety
    /// As for [`Transfer::prepare`], of the elements of each local array.
    pub unsafe fn prepare_arrays<'a>(
        cache: &RegionCache,
        op: Op,
        device: usize,
        pairs: impl IntoIterator<Item = (&'a ArrayKey, &'a LocalArray)>,
    ) -> Result<Self> {
        runtime::check()?;
        let pairs = pairs.into_iter();
        let mut plan =
            spare::take(op, pairs.size_hint().1.map(|count| count.saturating_mul(ARRAY_BYTES)));
        for (index, (key, local)) in pairs.enumerate() {
            op.check_array(index, key)?;
            let refuse = |why: &str| refusal(index, key.layout(), local.layout(), why);
            let found = pattern_of(op, local.layout(), key.layout()).map_err(refuse)?;
            let Some(((first, pattern), remote)) = found.zip(key.key()) else { continue };
            let span = local.layout().span();
            plan.locals.find(local.start(), span, device)?.map_err(|why| refuse(&why))?;
            let (key, base) = plan.add_key((cache, device), remote)?;
            let first = first.plus(Pair::of(op, local.start(), base));
            let label = Label { key, item: index as u32 };
            plan.destinations.add(first.dst.wrapping_sub(op.order(0, base).0), &pattern)?;
            match pattern.axes.is_empty() {
                true => plan.add_block(first, pattern.row_len, label)?,
                false => {
                    let pattern = plan.add_pattern(pattern)?;
                    plan.add_descriptor(first, pattern, label)?;
                }
            }
        }
        plan.finish_arrays((cache, device), None)?;
        Self::of(cache, device, plan)
    }

    /// Like [`Transfer::prepare_arrays`], with each key paired to the local array of its name, as
    /// in two state dicts. A name that only one side has, or that one has twice, is an error.
    ///
    /// # Safety
    /// As for [`Transfer::prepare_arrays`].
    pub unsafe fn prepare_named(
        cache: &RegionCache,
        op: Op,
        device: usize,
        keys: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<ArrayKey>)>,
        locals: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<LocalArray>)>,
    ) -> Result<Self> {
        let (keys, locals) = (Vec::from_iter(keys), Vec::from_iter(locals));
        let refuse = |index, name: &str, why: &str| {
            Err(Error::InvalidArray { index, name: name.into(), reason: why.into() })
        };
        let mut unpaired = HashMap::with_capacity(keys.len());
        for (index, (name, _)) in keys.iter().enumerate() {
            if unpaired.insert(name.as_ref(), index).is_some() {
                return refuse(index, name.as_ref(), "two keys have this name");
            }
        }
        let mut pairs = Vec::new();
        pairs.try_reserve(locals.len()).map_err(Error::no_memory)?;
        for (index, (name, local)) in locals.iter().enumerate() {
            let Some(at) = unpaired.remove(name.as_ref()) else {
                return refuse(index, name.as_ref(), "there is no key for this local array");
            };
            pairs.push((keys[at].1.borrow(), local.borrow()));
        }
        if let Some((name, index)) = unpaired.into_iter().min_by_key(|(_, index)| *index) {
            return refuse(index, name, "there is no local array for this key");
        }
        // SAFETY: the caller's promise.
        unsafe { Self::prepare_arrays(cache, op, device, pairs) }
            .map_err(|error| error.with_array_name(|index| locals[index].0.as_ref().into()))
    }
}

impl LocalArray {
    /// Copies the elements to the host in C order, and returns when that is done. It waits for no
    /// stream. `into` has room for exactly all of them.
    ///
    /// # Safety
    /// The elements are memory that `device` can read, for the whole call.
    pub unsafe fn read(&self, device: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and `staged` keeps the buffer while the copies may run.
        self.staged(Op::Write, device, into.len(), |buffer, first, pattern, stream| unsafe {
            engine::copy_unbatched(first, pattern, stream).and(ctx::synchronize(stream))?;
            into.copy_from_slice(buffer);
            Ok(())
        })
    }

    /// The reverse of [`LocalArray::read`]. It changes no byte between the elements.
    ///
    /// # Safety
    /// The elements are memory of the caller's that `device` can write, for the whole call.
    pub unsafe fn write(&self, device: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and `staged` keeps the buffer while the copies may run.
        self.staged(Op::Read, device, bytes.len(), |buffer, first, pattern, stream| unsafe {
            buffer.copy_from_slice(bytes);
            engine::copy_unbatched(first, pattern, stream).and(ctx::synchronize(stream))
        })
    }

    /// Runs `copy` with a host buffer of `len` bytes, which takes the place of the remote side.
    fn staged(
        &self,
        op: Op,
        device: usize,
        len: usize,
        mut copy: impl FnMut(&mut [u8], Pair, &Pattern, RawStream) -> Result<()>,
    ) -> Result<()> {
        let found = pattern_of(op, self.layout(), &Layout::bytes(len)?).map_err(|why| {
            Error::InvalidArgument(format!("cannot copy {len} bytes for {}: {why}", self.layout()))
        })?;
        let Some((first, pattern)) = found else { return Ok(()) };
        engine::check_count(engine::count_copies(&pattern))?;
        ctx::staged(device, len, len, |_, buffer, stream| {
            let first = first.plus(Pair::of(op, self.start(), buffer.as_mut_ptr() as u64));
            copy(buffer, first, &pattern, stream)
        })
    }
}

pub(super) const OVERLAPPING: &str =
    "elements of the destination may share memory, as those of a broadcast array do";

/// Whether the destination may be written, and is of the source's dtype.
#[inline]
pub(super) fn check_elements(op: Op, local: &Layout, remote: &Layout) -> Result<(), &'static str> {
    if op.order(local, remote).0.is_readonly() {
        Err("the destination is read-only")
    } else if local.dtype() != remote.dtype() {
        Err("the dtypes differ, and nothing is converted")
    } else {
        Ok(())
    }
}

/// The pattern, and how far its first row is into each span. `None` if there are no elements.
#[inline]
fn pattern_of(
    op: Op,
    local: &Layout,
    remote: &Layout,
) -> Result<Option<(Pair, Pattern)>, &'static str> {
    if local.dtype() != remote.dtype() || local.shape() != remote.shape() {
        if local.is_bytes() {
            return pattern_of(op, &as_elements(local, remote)?, remote);
        } else if remote.is_bytes() {
            return pattern_of(op, local, &as_elements(remote, local)?);
        }
    }
    check_elements(op, local, remote)?;
    if local.shape() != remote.shape() {
        return Err("the shapes differ");
    } else if local.span() == 0 {
        return Ok(None);
    }
    let pattern = Pattern::new(local.dtype().size(), Axis::all(op, local, remote));
    let pattern = pattern.ok_or(OVERLAPPING)?;
    Ok(Some((Pair::of(op, local.offset(), remote.offset()).plus(pattern.shift), pattern)))
}

/// Plain `bytes`, seen as the elements of `other` in C order.
fn as_elements(bytes: &Layout, other: &Layout) -> Result<Layout, &'static str> {
    let layout = Layout::new(other.dtype(), other.shape()).ok();
    let layout = layout.filter(|layout| layout.span() == bytes.span());
    Ok(layout.ok_or("the sizes differ")?.with_readonly(bytes.is_readonly()))
}

#[cold]
pub(super) fn refusal(index: usize, remote: &Layout, local: &Layout, why: &str) -> Error {
    invalid_array(index, format!("its key is {remote} and its local array is {local}: {why}"))
}

pub(super) fn invalid_array(index: usize, reason: String) -> Error {
    Error::InvalidArray { index, name: index.to_string().into(), reason: reason.into() }
}
