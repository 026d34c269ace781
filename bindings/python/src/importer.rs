//! The importer's side: the Python methods of `RegionCache`.

use std::collections::BTreeMap;
use std::time::Duration;

use cuda_ipc_cache::{Counts, Released, RemoteKey};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::args::Arg;
use crate::cache::RegionCache;
use crate::errors::{Failure, Result, invalid};
use crate::key::{key_of, keys_of};
use crate::memory::{Mapping, Source};
use crate::scripts::Script::Records;
use crate::stream::{Handle, Stream};
use crate::transfer::{self, Options};
use crate::{args, records, start, wait};

type Cache = cuda_ipc_cache::RegionCache;

#[inline]
fn promise(stream: Arg) -> Result<Option<Stream>> {
    let promised = stream.map(Stream::keep).transpose()?;
    if promised.as_ref().is_some_and(|stream| stream.handle == Some(Handle::PER_THREAD)) {
        let reason = "any thread may end a lease, so it cannot follow the per-thread stream";
        return Err(invalid(reason).into());
    }
    Ok(promised)
}

/// A miss, or a hit whose pages need a check.
#[cold]
fn map_slowly(py: Python, cache: &Cache, key: &RemoteKey, device: usize) -> Result<Source> {
    if !cache.contains(key, device) {
        wait::prefetch(py, (cache, device), [key], Duration::MAX)?;
    }
    let check = || {
        let (cache, key) = (cache.clone(), key.clone());
        move |left| cache.map_within(&key, device, left).map(drop)
    };
    let map = |slice| cache.map_within(key, device, slice);
    wait::with_page_check(py, Duration::MAX, map, check).map(Source::Lease)
}

#[pymethods]
impl RegionCache {
    #[new]
    #[pyo3(signature = (**limits))]
    fn new(py: Python, limits: Option<&Bound<PyDict>>) -> Result<Self> {
        const NAMES: [&str; 3] = ["max_regions", "max_bytes", "unwatched_idle"];
        for (name, _) in limits.into_iter().flatten() {
            if !NAMES.contains(&name.extract()?) {
                let reason = format!("a cache takes {}, not {name:?}", NAMES.join(", "));
                return Err(PyTypeError::new_err(reason).into());
            }
        }
        let mut config = start::ready(py)?.clone();
        args::configure(&mut config, limits)?;
        Ok(Self(Some(Cache::with_limits(config.limits)?)))
    }

    /// Leases the key's array, mapped for `device`: by default the thread's current one, and in a
    /// thread with none the GPU that holds the memory.
    ///
    /// `stream` promises that all work on the array goes on that stream, so that closing the
    /// mapping need not wait for the others.
    #[pyo3(signature = (key, device=None, *, stream=None))]
    fn map<'py>(
        &self,
        key: &Bound<'py, PyAny>,
        device: Arg,
        stream: Arg,
    ) -> Result<Bound<'py, Mapping>> {
        let (key, cache) = (key_of(key)?, self.get(key.py())?);
        let (device, promised) = (args::device_for(device, key.get().memory())?, promise(stream)?);
        let source = match key.get().memory() {
            None => Source::Nothing,
            Some(remote) => match cache.map_if_ready(remote, device)? {
                Some(lease) => Source::Lease(lease),
                None => map_slowly(key.py(), cache, remote, device)?,
            },
        };
        Ok(Mapping::new(key, source, device, promised)?)
    }

    /// Like `map`, but never blocks. A miss, or a checked key, starts the work and returns `None`;
    /// after the event `MapDone`, the same call gives the mapping or raises.
    #[pyo3(signature = (key, device=None, *, stream=None))]
    fn try_map<'py>(
        &self,
        key: &Bound<'py, PyAny>,
        device: Arg,
        stream: Arg,
    ) -> Result<Option<Bound<'py, Mapping>>> {
        let (key, cache) = (key_of(key)?, self.get(key.py())?);
        let (device, promised) = (args::device_for(device, key.get().memory())?, promise(stream)?);
        let source = match key.get().memory() {
            None => Some(Source::Nothing),
            Some(remote) => cache.try_map(remote, device)?.map(Source::Lease),
        };
        Ok(source.map(|source| Mapping::new(key, source, device, promised)).transpose()?)
    }

    /// Maps many keys ahead of their first use. It tries them all, then raises the first error.
    #[pyo3(signature = (keys, device=None))]
    fn prefetch(&self, py: Python, keys: &Bound<PyAny>, device: Arg) -> Result<()> {
        let (keys, cache) = (keys_of(keys)?, self.get(py)?);
        let named = device.map(|device| args::device(Some(device))).transpose()?;
        let mut by_device = BTreeMap::<usize, Vec<&RemoteKey>>::new();
        for key in keys.iter().filter_map(|key| key.get().memory()) {
            let device = named.map_or_else(|| args::device_for(None, Some(key)), Ok)?;
            by_device.entry(device).or_default().push(key);
        }
        let mut outcome = Ok(());
        for (device, keys) in by_device {
            match wait::prefetch(py, (cache, device), keys, Duration::MAX) {
                Err(interrupt @ Failure::Python(_)) => return Err(interrupt),
                next => outcome = outcome.and(next),
            }
        }
        outcome
    }

    /// Copies a key's whole array to a local one, or each of a list or dict, and waits for that.
    #[pyo3(signature = (keys, local, *, device=None, stream=None, timeout=None))]
    fn read(
        &self,
        keys: &Bound<PyAny>,
        local: &Bound<PyAny>,
        device: Arg,
        stream: Arg,
        timeout: Option<f64>,
    ) -> Result<()> {
        let options = Options { op: "read", device, stream, method: "auto", cache: Some(self) };
        transfer::copy(keys, local, options, timeout)
    }

    /// Copies a local array to a key's whole array, or each of a list or dict, and waits for that.
    #[pyo3(signature = (keys, local, *, device=None, stream=None, timeout=None))]
    fn write(
        &self,
        keys: &Bound<PyAny>,
        local: &Bound<PyAny>,
        device: Arg,
        stream: Arg,
        timeout: Option<f64>,
    ) -> Result<()> {
        let options = Options { op: "write", device, stream, method: "auto", cache: Some(self) };
        transfer::copy(keys, local, options, timeout)
    }

    /// Closes one exporter's idle mappings now, and its leased ones with their last lease.
    fn release_peer<'py>(&self, py: Python<'py>, peer: &str) -> Result<Bound<'py, PyAny>> {
        let (cache, peer) = (self.get(py)?.clone(), args::peer(peer)?);
        released(py, wait::on_helper_thread(py, move || cache.release_peer(peer))?)
    }

    /// Closes every idle mapping.
    fn trim<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let cache = self.get(py)?.clone();
        released(py, wait::on_helper_thread(py, move || cache.trim())?)
    }

    /// What the cache holds now, and what it has done.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let cache = self.get(py)?;
        let stats = wait::without_gil(py, || cache.stats())?;
        let peers = records::list(&stats.peers, |row| {
            let fields = (row.exporter.to_string(), row.kind.name(), counts(py, &row.counts)?);
            Records.call(py, "PeerCounts", fields)
        })?;
        Ok(Records.call(
            py,
            "Stats",
            (counts(py, &stats.total)?, peers, records::share_counts(py, stats.shares)?),
        )?)
    }
}

fn released(py: Python, it: Released) -> Result<Bound<PyAny>> {
    Ok(Records.call(py, "Released", (it.closed, it.leased_regions, it.leased_bytes))?)
}

fn counts<'py>(py: Python<'py>, counts: &Counts) -> PyResult<Bound<'py, PyAny>> {
    let fields = (
        counts.regions,
        counts.bytes,
        counts.leased_regions,
        counts.leased_bytes,
        counts.hits,
        counts.misses,
        counts.opens,
        counts.evictions,
        counts.revocations,
        counts.open_time.as_secs_f64(),
    );
    Records.call(py, "Counts", fields)
}
