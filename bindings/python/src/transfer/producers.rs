//! Finds the streams that may have work on a transfer's local arrays.

use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::args;
use crate::array::{Array, Library, Producer};
use crate::current::{self, Streams};
use crate::errors::Result;
use crate::gil_queue::{self, Owner};
use crate::stream::{DeviceStream, Handle};

#[derive(Default)]
pub struct Producers {
    /// The devices of the arrays, in their order, each once.
    devices: SmallVec<[usize; 2]>,
    /// The libraries of the arrays, with each of their devices.
    libraries: SmallVec<[(Library, usize); 2]>,
    /// The arrays of other libraries, which tell of their streams only when they are taken.
    others: Vec<Owner>,
    /// The streams that those told of, if they were taken for a transfer.
    pending: Streams,
    /// They belong to `LocalPages`, so each new transfer must ask `others` again.
    pub were_taken_earlier: bool,
}

fn add_once<T: PartialEq>(all: &mut SmallVec<[T; 2]>, item: T) {
    if !all.contains(&item) {
        all.push(item);
    }
}

impl Producers {
    #[inline]
    pub fn add(&mut self, object: &Bound<PyAny>, array: &Array) {
        array.device.into_iter().for_each(|device| add_once(&mut self.devices, device));
        match (array.producer, array.device) {
            (Producer::Known(library), Some(device)) => {
                add_once(&mut self.libraries, (library, device))
            }
            (Producer::Other(pending), _) => {
                self.others.push(Owner::new(object));
                pending.into_iter().for_each(|stream| add_once(&mut self.pending, stream));
            }
            _ => {}
        }
    }

    /// The device that the caller has named, or else the first array's, or else the current one.
    pub fn copying_device(&self, named: Option<&Bound<PyAny>>) -> Result<usize> {
        match self.devices.first().filter(|_| named.is_none()) {
            Some(device) => Ok(*device),
            None => args::device(named),
        }
    }

    /// Takes the arrays of other libraries again, so that they have `stream` follow their work or tell
    /// of their own streams.
    #[inline]
    pub fn ask_others(&self, py: Python, stream: Handle, found: &mut Streams) -> Result<()> {
        for other in &self.others {
            let take = || Array::take(other.get().bind(py), Some(stream)).map(|it| it.producer);
            if let Producer::Other(Some(pending)) = gil_queue::run_after(py, take)? {
                add_once(found, pending);
            }
        }
        Ok(())
    }

    /// Adds the streams that the arrays told of when they were taken, and their libraries' current ones.
    pub fn add_own_streams(&self, py: Python, found: &mut Streams) -> Result<()> {
        self.pending.iter().for_each(|stream| add_once(found, *stream));
        for &(library, device) in &self.libraries {
            add_once(found, DeviceStream { handle: library.current_stream(py, device)?, device });
        }
        Ok(())
    }

    /// Adds the current side streams of the arrays' devices and of the one that copies. Pinned host
    /// memory, pointers and mappings have no library, yet work on them goes on those streams too.
    #[inline]
    pub fn add_side_streams(&self, py: Python, copying: usize, found: &mut Streams) -> Result<()> {
        for device in self.other_devices(copying).chain([copying]) {
            current::side_streams(py, device)?.into_iter().for_each(|it| add_once(found, it));
        }
        Ok(())
    }

    /// The devices of the arrays, but for the one that copies.
    #[inline]
    pub fn other_devices(&self, copying: usize) -> impl Iterator<Item = usize> {
        self.devices.iter().copied().filter(move |device| *device != copying)
    }
}
