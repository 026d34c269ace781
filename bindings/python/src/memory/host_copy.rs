//! Copies between a mapping or buffer and the host, and the check of pages that comes before them.

use std::time::Duration;

use cuda_ipc_cache::{Error, ErrorKind, Layout, LocalArray, RegionCache};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::base::Memory;
use super::hold::Source;
use crate::errors::{Failure, Result, invalid};
use crate::stream::{DeviceStream, Handle, Stream};
use crate::{current, wait};

/// An offset and a length.
type Part = (usize, usize);

impl Memory {
    /// Waits for the work that a copy to or from the host must follow.
    pub(super) fn wait_for_work(&self, py: Python, named: Option<&Bound<PyAny>>) -> Result<()> {
        let (promised, device) = (self.with(|hold| hold.promise())?, self.device);
        if self.layout().span() == 0 {
            return Ok(());
        }
        let on_device = |handle| DeviceStream { handle, device };
        let streams = match named.map(Stream::handle_of).transpose()?.or(promised) {
            Some(only) => only.map(on_device).into_iter().collect(),
            None => {
                let mut streams = current::side_streams(py, device)?;
                streams.push(on_device(Handle::LEGACY));
                streams
            }
        };
        streams.into_iter().try_for_each(|stream| match stream.wait(py) {
            // Captured work does not run until the graph is launched.
            Err(Failure::Core(error)) if matches!(*error, Error::Capturing) => Ok(()),
            outcome => outcome,
        })
    }

    pub(super) fn copy_to_host<'py>(
        &self,
        py: Python<'py>,
        offset: usize,
        size: Option<usize>,
    ) -> Result<Bound<'py, PyBytes>> {
        let (strided, layout) = (self.strided(offset)?, self.layout());
        let whole = if strided.is_some() { layout.element_bytes() } else { layout.span() };
        let size = size.unwrap_or((whole as usize).saturating_sub(offset));
        let part = self.part(strided.is_some(), (offset, size))?;
        Ok(PyBytes::new_with(py, size, |bytes| {
            Ok(self.with_page_check(py, part, Duration::MAX, |source, slice| {
                match (source, &strided) {
                    (Source::Nothing, _) => Ok(()),
                    (Source::Lease(lease), None) => lease.read_within(offset, bytes, slice),
                    (Source::Buffer(buffer), None) => buffer.read(offset, bytes),
                    // SAFETY: `source` keeps the memory, and the range has been checked.
                    _ => unsafe {
                        self.checked_array(source, &strided, part, slice)?.read(self.device, bytes)
                    },
                }
            })?)
        })?)
    }

    pub(super) fn copy_from_host(&self, py: Python, data: &[u8], offset: usize) -> Result<()> {
        if self.layout().is_readonly() {
            return Err(Error::ReadOnly.into());
        }
        let strided = self.strided(offset)?;
        let part = self.part(strided.is_some(), (offset, data.len()))?;
        self.with_page_check(py, part, Duration::MAX, |source, slice| match (source, &strided) {
            (Source::Nothing, _) => Ok(()),
            (Source::Lease(lease), None) => lease.write_within(offset, data, slice),
            (Source::Buffer(buffer), None) => buffer.write(offset, data),
            // SAFETY: `source` keeps the memory, which is not read-only, and the range has been checked.
            _ => unsafe {
                self.checked_array(source, &strided, part, slice)?.write(self.device, data)
            },
        })
    }

    /// Makes a part show the pages that its exporter has now.
    pub(super) fn check_part(&self, py: Python, part: Part, timeout: Duration) -> Result<()> {
        let part = self.part(false, part)?;
        self.with_page_check(py, part, timeout, |source, slice| self.check(source, part, slice))
    }

    /// For a mapping that is the local side of a transfer. A hole is an error only for the copy that touches it.
    pub fn check_mapped_pages(&self, py: Python) -> Result<()> {
        if !self.key.get().memory().is_some_and(|key| key.is_checked()) {
            return Ok(());
        }
        match self.check_part(py, (0, self.layout().span() as usize), Duration::MAX) {
            Err(Failure::Core(error)) if error.kind() == ErrorKind::Suspended => Ok(()),
            outcome => outcome,
        }
    }

    fn with_page_check(
        &self,
        py: Python,
        part: Part,
        timeout: Duration,
        mut attempt: impl FnMut(&Source, Duration) -> cuda_ipc_cache::Result<()> + Send,
    ) -> Result<()> {
        let hold = self.hold()?;
        let slow_check = || {
            let (hold, key, device) = (hold.clone(), self.key.get().0.clone(), self.device);
            move |left| check(&hold.source, (&key, device), part, left)
        };
        let outcome =
            wait::with_page_check(py, timeout, |slice| attempt(&hold.source, slice), slow_check);
        super::base::drop_hold(Some(hold));
        outcome
    }

    fn check(&self, source: &Source, part: Part, timeout: Duration) -> cuda_ipc_cache::Result<()> {
        check(source, (&self.key.get().0, self.device), part, timeout)
    }

    fn checked_array(
        &self,
        source: &Source,
        strided: &Option<LocalArray>,
        part @ (offset, len): Part,
        timeout: Duration,
    ) -> cuda_ipc_cache::Result<LocalArray> {
        self.check(source, part, timeout)?;
        let bytes = || LocalArray::new(self.start + offset as u64, Layout::bytes(len)?);
        strided.clone().map_or_else(bytes, Ok)
    }

    /// The array, if it is not contiguous. Its bytes then have no order that an offset could follow.
    fn strided(&self, offset: usize) -> Result<Option<LocalArray>> {
        let layout = self.layout();
        if layout.is_contiguous() {
            return Ok(None);
        } else if offset > 0 {
            let reason =
                format!("{layout} takes no offset; index its key, or slice() it for bytes");
            return Err(invalid(reason).into());
        }
        Ok(Some(LocalArray::new(self.start + layout.offset(), layout.clone())?))
    }

    /// The bytes that a copy touches. It comes before any host memory is allocated for the copy.
    fn part(&self, is_strided: bool, (offset, len): Part) -> Result<Part> {
        let available = self.layout().span();
        self.with(|_| ())?;
        match offset.checked_add(len) {
            _ if is_strided => Ok((0, available as usize)),
            Some(end) if end as u64 <= available => Ok((offset, len)),
            _ => {
                Err(Error::OutOfRange { offset: offset as u64, len: len as u64, available }.into())
            }
        }
    }
}

fn check(
    source: &Source,
    (key, device): (&cuda_ipc_cache::ArrayKey, usize),
    (offset, len): Part,
    timeout: Duration,
) -> cuda_ipc_cache::Result<()> {
    match (source, key.key().filter(|key| key.is_checked())) {
        (Source::Lease(lease), _) => lease.ptr_for_copy(offset, len, timeout).map(drop),
        // A share does not follow its range, but its key tells when the pages have gone.
        (Source::Share(..), Some(key)) => {
            match RegionCache::global()?.map_within(&key.slice(offset, len)?, device, timeout) {
                Err(Error::PeerGone { .. }) => Ok(()),
                mapped => mapped.map(drop),
            }
        }
        _ => Ok(()),
    }
}
