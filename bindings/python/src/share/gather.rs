//! Takes the arrays of a nest, and finds the ranges that hold them: one for each storage.

use cuda_ipc_cache::{Layout, ShareOptions, Shared};
use hashbrown::HashMap;
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::by_address::ByAddress;
use super::note::{Entry, NO_RANGE, Writer, check_limit};
use super::token::Form;
use crate::array::{KeptArrays, Library, Producer, Torch};
use crate::errors::{Result, invalid};
use crate::memory::take_array;
use crate::scripts::Script::Nests;
use crate::stream::{DeviceStream, Handle};
use crate::{current, wait};

/// The part of one storage that the nest's arrays use.
struct Range {
    start: u64,
    end: u64,
    device: Option<u32>,
    /// The size of the widest of PyTorch's elements, and its address modulo that. Elements count from
    /// the start of a storage, so the range must start at such an address too.
    widest: (u8, u8),
    /// Whether all its arrays are.
    is_read_only: bool,
}

#[derive(Default)]
pub struct Arrays<'py> {
    /// The stream that the caller has named; `None` if there is nothing to wait for.
    stream: Option<Handle>,
    /// Until [`Arrays::share`], the offset of each array with elements is its address.
    note: Writer,
    readonly: bool,
    ranges: Vec<Range>,
    /// By address, the entry of each array and the range of each storage.
    known: ByAddress<u32>,
    /// Keeps those addresses from being used again.
    objects: Vec<Bound<'py, PyAny>>,
    /// The libraries and devices whose streams are in `streams`.
    producers: SmallVec<[(Option<Library>, usize); 2]>,
    streams: SmallVec<[DeviceStream; 2]>,
    kept: KeptArrays,
}

impl<'py> Arrays<'py> {
    pub fn new(stream: Option<Handle>, readonly: bool) -> Self {
        Self { stream, readonly, ..Self::default() }
    }

    /// Makes room for a container's arrays, if it has only those.
    pub fn reserve(&mut self, count: usize) {
        if self.note.array_count() == 0 {
            let count = count.min(1 << 17);
            self.note.reserve(count);
            self.ranges.reserve(count);
            self.objects.reserve(count);
            self.kept.storages.reserve(count);
            self.known.reserve(2 * count);
        }
    }

    pub fn form_of(&self, array: &Bound<PyAny>) -> Result<Form> {
        let py = array.py();
        match Library::of(array)? {
            None => return Ok(Form::Mapping),
            Some(Library::Cupy) => return Ok(Form::Cupy),
            Some(Library::Torch) => {}
        }
        let is_parameter = match Torch::import(py)?.is_parameter(array) {
            Some(known) => known,
            None => Nests.call(py, "subclass_is_parameter", (array,))?.extract()?,
        };
        let requires_grad = array.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        if requires_grad && !array.getattr(intern!(py, "is_leaf"))?.is_truthy()? {
            let reason = "the tensor is the result of an operation that autograd follows, and \
                          gradients do not cross processes; call detach() first";
            return Err(invalid(reason).into());
        }
        Ok(Form::Torch { is_parameter, requires_grad })
    }

    /// Returns the array's position, or `None` for a tensor in host memory.
    pub fn add(&mut self, array: &Bound<'py, PyAny>, form: Form) -> Result<Option<usize>> {
        if let Some(index) = self.known.get(&(array.as_ptr() as usize)) {
            return Ok(Some(*index as usize));
        }
        let (py, index) = (array.py(), self.note.array_count());
        check_limit("arrays in a share", index + 1, Shared::MAX_RANGES)?;
        let (library, storage, ptr, layout, device) = if let Form::Torch { .. } = form {
            let (it, storage) = Torch::import(py)?.describe(array)?;
            if it.device.is_none() {
                return Ok(None);
            }
            (Some(Library::Torch), Some(storage), it.first, it.layout, it.device)
        } else {
            let library = (form == Form::Cupy).then_some(Library::Cupy);
            let it = take_array(array, self.stream.filter(|_| library.is_none()))?;
            self.kept.add(it.keep);
            if let Producer::Other(Some(stream)) = it.producer {
                self.wait_for(stream);
            }
            let storage = library.map(|_| array.getattr("data")?.getattr("mem")).transpose()?;
            (library, storage, it.ptr, it.layout, it.device)
        };
        let layout = if self.readonly { layout.with_readonly(true) } else { layout };
        let (range, offset) = if layout.span() == 0 {
            (NO_RANGE, device.unwrap_or(0) as u64)
        } else {
            device.map_or(Ok(()), |device| self.wait_for_library(py, library, device))?;
            (self.place(form, storage, (ptr, &layout), device)?, ptr)
        };
        self.note.add(&Entry { form, range, offset, layout });
        self.known.insert(array.as_ptr() as usize, index as u32);
        self.objects.push(array.clone());
        Ok(Some(index))
    }

    /// Widens the storage's range to hold an array, and returns its number.
    fn place(
        &mut self,
        form: Form,
        storage: Option<Bound<'py, PyAny>>,
        (start, layout): (u64, &Layout),
        device: Option<usize>,
    ) -> Result<u32> {
        let (is_torch, next) = (matches!(form, Form::Torch { .. }), self.ranges.len() as u32);
        let size = if is_torch { layout.dtype().size() as u64 } else { 1 };
        let (end, widest) = (start + layout.span(), (size as u8, (start & (size - 1)) as u8));
        let find = |it: &Bound<PyAny>| *self.known.entry(it.as_ptr() as usize).or_insert(next);
        let number = storage.as_ref().map_or(next, find);
        if let Some(range) = self.ranges.get_mut(number as usize) {
            (range.start, range.end) = (range.start.min(start), range.end.max(end));
            range.widest = range.widest.max(widest);
            range.is_read_only &= layout.is_readonly();
            return Ok(number);
        }
        let (device, is_read_only) = (device.map(|it| it as u32), layout.is_readonly());
        self.ranges.push(Range { start, end, device, widest, is_read_only });
        match storage {
            Some(storage) if is_torch => self.kept.storages.keep(storage, false)?,
            other => self.objects.extend(other),
        }
        Ok(number)
    }

    fn wait_for_library(
        &mut self,
        py: Python,
        library: Option<Library>,
        device: usize,
    ) -> Result<()> {
        if self.producers.contains(&(library, device)) {
            return Ok(());
        }
        self.producers.push((library, device));
        if let Some(named) = self.stream {
            match library.map(|library| library.current_stream(py, device)).transpose()? {
                Some(handle) => self.wait_for(DeviceStream { handle, device }),
                // Either library may have wrapped it.
                None => {
                    current::side_streams(py, device)?.into_iter().for_each(|it| self.wait_for(it))
                }
            }
            self.wait_for(DeviceStream { handle: named, device });
        }
        Ok(())
    }

    fn wait_for(&mut self, stream: DeviceStream) {
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
    }

    /// Hands the arrays to the core, with the bytes of the nest around them.
    pub fn share(self, py: Python, nest: &[u8]) -> Result<Shared> {
        let Self { note, readonly, ranges, producers, streams, kept, .. } = self;
        let aligned = |&Range { start, end, widest: (size, remainder), .. }: &Range| {
            let start = start - (start.wrapping_sub(remainder.into()) & u64::from(size - 1));
            (start, (end - start) as usize)
        };
        let (spans, mut by_device) = (Vec::from_iter(ranges.iter().map(aligned)), HashMap::new());
        let correct = |range, offset: u64| match spans.get(range as usize) {
            Some((start, _)) => (range, offset - start),
            // An empty array, whose offset is its device.
            None => {
                let find = || ranges.iter().position(|it| it.device == Some(offset as u32));
                let found = *by_device.entry(offset).or_insert_with(find);
                (found.map_or(NO_RANGE, |at| at as u32), offset)
            }
        };
        let note = note.finish(correct, nest);
        let read_only_ranges = ranges.into_iter().map(|range| range.is_read_only).collect();
        Ok(wait::without_gil(py, move || {
            let marked: SmallVec<[_; 2]> =
                streams.iter().map(|it| (it.handle.stream(), it.device)).collect();
            let mut options = ShareOptions::new().note(note).checked();
            options = if readonly {
                options.read_only()
            } else {
                options.read_only_ranges(read_only_ranges)
            };
            for (stream, device) in &marked {
                options = options.after(stream, *device);
            }
            if producers.iter().all(|(library, _)| library.is_some()) {
                options = options.assume_caching_allocator();
            }
            // SAFETY: the owner keeps every storage and array.
            unsafe { cuda_ipc_cache::share(&spans, options, kept) }
        })?)
    }
}
