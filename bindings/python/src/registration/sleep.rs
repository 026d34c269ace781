//! The calls by which an exporter says that its pages go, come back, or change.

use std::time::Duration;

use cuda_ipc_cache::Revocation;
use pyo3::prelude::*;

use super::Registration;
use crate::args::Size;
use crate::errors::Result;
use crate::scripts::Script::Foreign;
use crate::{start, wait};

/// The core's registrations, each with its position in the caller's list. Empty arrays have none.
type Live<'a> = Vec<(usize, &'a cuda_ipc_cache::Registration)>;

fn announce<'r>(
    py: Python,
    registrations: impl ExactSizeIterator<Item = &'r Registration>,
    timeout: Option<f64>,
    begin: impl for<'a> FnOnce(Live<'a>, Duration) -> cuda_ipc_cache::Result<Revocation<'a>> + Send,
) -> Result<()> {
    let (len, timeout) = (registrations.len(), start::peer_timeout(py, timeout)?);
    let kept = registrations.map(Registration::live).collect::<Result<Vec<_>>>()?;
    let live = kept.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_deref()?)));
    let positions = Vec::from_iter(live.clone().map(|(at, _)| at));
    let outcome = wait::revocation(py, || begin(live.collect(), timeout));
    // Another thread may have closed one meanwhile.
    wait::drop_without_gil(kept);
    outcome.map_err(|failure| failure.in_list(len, &positions))
}

pub fn suspend(py: Python, all: &[&Registration], timeout: Option<f64>) -> Result<()> {
    announce(py, all.iter().copied(), timeout, |live, timeout| {
        Revocation::start_suspend(live.into_iter().map(|(_, it)| it), timeout)
    })
}

pub fn resume(py: Python, all: &[&Registration], timeout: Option<f64>) -> Result<()> {
    announce(py, all.iter().copied(), timeout, |live, timeout| {
        Revocation::start_resume(live.into_iter().map(|(_, it)| it), timeout)
    })
}

/// Each swap is a registration, an offset and a size.
pub fn refresh(
    py: Python,
    swaps: &[(&Registration, usize, usize)],
    timeout: Option<f64>,
) -> Result<()> {
    announce(py, swaps.iter().map(|swap| swap.0), timeout, |live, timeout| {
        let swaps = live.into_iter().map(|(at, it)| (it, swaps[at].1, swaps[at].2));
        Revocation::start_refresh(swaps, timeout)
    })
}

fn registrations_of<'py>(items: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, Registration>>> {
    Foreign.call(items.py(), "items", (items,))?.extract()
}

/// Suspends many registrations in one round, under one timeout.
#[pyfunction]
#[pyo3(signature = (registrations, timeout=None))]
pub fn suspend_all(py: Python, registrations: &Bound<PyAny>, timeout: Option<f64>) -> Result<()> {
    suspend(py, &Vec::from_iter(registrations_of(registrations)?.iter().map(Bound::get)), timeout)
}

/// Resumes many registrations, or none of them.
#[pyfunction]
#[pyo3(signature = (registrations, timeout=None))]
pub fn resume_all(py: Python, registrations: &Bound<PyAny>, timeout: Option<f64>) -> Result<()> {
    resume(py, &Vec::from_iter(registrations_of(registrations)?.iter().map(Bound::get)), timeout)
}

/// Announces many swaps under one timeout. Each is `(registration, offset, size)`.
#[pyfunction]
#[pyo3(signature = (swaps, timeout=None))]
pub fn refresh_all(py: Python, swaps: &Bound<PyAny>, timeout: Option<f64>) -> Result<()> {
    let swaps: Vec<(Bound<Registration>, Size, Size)> =
        Foreign.call(py, "items", (swaps,))?.extract()?;
    let swaps = swaps.iter().map(|(it, offset, size)| (it.get(), offset.0, size.0));
    refresh(py, &Vec::from_iter(swaps), timeout)
}
