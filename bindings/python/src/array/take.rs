//! Takes other libraries' arrays, by the fastest protocol that each has.

use cuda_ipc_cache::Layout;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::class::ArrayClass;
use super::dlpack::{self, Description};
use super::interface;
use super::kept::KeepAlive;
use super::library::Library;
use super::storages::Storages;
use super::torch::Torch;
use crate::args::{self, Size};
use crate::current::{self, Streams};
use crate::errors::{Result, invalid};
use crate::gil_queue::{self, Owner};
use crate::interpreter::ForeignCall;
use crate::scripts::Script::Foreign;
use crate::stream::{DeviceStream, Handle, NO_STREAM};

/// An array that the program has passed in, or a range of bytes at a pointer.
pub struct Array {
    /// The start of the layout's span.
    pub ptr: u64,
    pub layout: Layout,
    /// `None` for host memory, and for a bare pointer.
    pub device: Option<usize>,
    /// `None` for a bare pointer.
    pub keep: Option<KeepAlive>,
    pub producer: Producer,
}

/// Who knows of the work that is queued on an array.
#[derive(Clone, Copy)]
pub enum Producer {
    /// Nobody: it is a pointer, a mapping, a buffer, or an array that never changes.
    Unknown,
    /// Its work is on this library's current stream.
    Known(Library),
    /// The array, when it is taken. This is its stream, if the one given to [`Array::take`] does not
    /// follow that.
    Other(Option<DeviceStream>),
}

impl Array {
    pub fn at(Size(ptr): Size, Size(len): Size) -> Result<Self> {
        let (layout, producer) = (Layout::bytes(len)?, Producer::Unknown);
        Ok(Self { ptr: ptr as u64, layout, device: None, keep: None, producer })
    }

    /// Takes an array for use on `stream`. With no stream, the caller has said that there is no work
    /// to wait for. For a tensor of PyTorch's, it runs no Python code and makes no driver call.
    pub fn take(object: &Bound<PyAny>, stream: Option<Handle>) -> Result<Self> {
        let (py, _foreign) = (object.py(), ForeignCall::begin());
        match Library::of(object)? {
            Some(library @ Library::Torch) => {
                let (description, storage) = Torch::import(py)?.describe(object)?;
                let mut kept = Storages::default();
                kept.keep(storage, description.device.is_none())?;
                Self::new(description, KeepAlive::Storage(kept), Producer::Known(library))
            }
            Some(library @ Library::Cupy) => {
                // Only its memory is kept, since the array may itself refer to what keeps it.
                let memory = Owner::new(&object.getattr(intern!(py, "data"))?);
                let (keep, producer) = (Some(KeepAlive::other(memory)), Producer::Known(library));
                gil_queue::run_after(py, || {
                    let Self { ptr, layout, device, .. } = Self::by_protocol(object, None)?;
                    Ok(Self { ptr, layout, device, keep, producer })
                })
            }
            None => {
                let mut array = Self::by_protocol(object, stream)?;
                if ArrayClass::of(object)?.is_immutable {
                    array.layout = array.layout.with_readonly(true);
                    // It never changes, so it need not be asked again once `stream` follows it.
                    if stream.is_some() && matches!(array.producer, Producer::Other(None)) {
                        array.producer = Producer::Unknown;
                    }
                }
                Ok(array)
            }
        }
    }

    /// The streams, besides the one given to [`Array::take`], that may have work on it.
    pub fn streams(&self, py: Python) -> PyResult<Streams> {
        let mut streams = Streams::new();
        match (self.producer, self.device.filter(|_| self.layout.span() > 0)) {
            (_, None) => {}
            (Producer::Known(library), Some(device)) => {
                streams.push(DeviceStream { handle: library.current_stream(py, device)?, device })
            }
            // PyTorch or CuPy may have wrapped it.
            (_, Some(device)) => streams = current::side_streams(py, device)?,
        }
        if let Producer::Other(pending) = self.producer {
            streams.extend(pending);
        }
        Ok(streams)
    }

    fn new(description: Description, keep: KeepAlive, producer: Producer) -> Result<Self> {
        let Description { first, layout, device } = description;
        let ptr =
            first.checked_sub(layout.offset()).filter(|p| p.checked_add(layout.span()).is_some());
        let ptr =
            ptr.ok_or_else(|| invalid("the array's strides lead out of the address space"))?;
        Ok(Self { ptr, layout, device, keep: Some(keep), producer })
    }

    /// By DLPack's C interface; or by `__dlpack__`, which itself orders `stream`; or else by
    /// `__cuda_array_interface__`.
    fn by_protocol(object: &Bound<PyAny>, stream: Option<Handle>) -> Result<Self> {
        let (py, owner) = (object.py(), Owner::new(object));
        let (description, keep, own) = match ArrayClass::of(object)?.exchange {
            Some(exchange) => {
                // SAFETY: the table is that of its type.
                let (description, managed) = unsafe { exchange.take(object) }?;
                let device = description.device.filter(|_| stream.is_some());
                let own = device.map(|device| exchange.current_stream(py, device)).transpose()?;
                (description, KeepAlive::other((managed, owner)), own)
            }
            None => {
                let number = stream.map_or(NO_STREAM, |stream| stream.0 as i64);
                let offer = Foreign.call(py, "export", (object, number))?;
                if let Ok(fields) = offer.cast::<PyTuple>() {
                    let (description, own) = interface::read(fields)?;
                    (description, KeepAlive::other(owner), own)
                } else {
                    let (description, managed) = dlpack::consume(&offer)?;
                    (description, KeepAlive::other((managed, owner)), None)
                }
            }
        };
        let own = own.filter(|own| stream.is_some_and(|ours| ours != *own));
        let pending = own.filter(|_| description.layout.span() > 0).map(|handle| {
            // The array interface names a stream for pinned host memory too.
            let device = description.device.map_or_else(|| args::device(None), Ok);
            device.map(|device| DeviceStream { handle, device })
        });
        Self::new(description, keep, Producer::Other(pending.transpose()?))
    }
}
