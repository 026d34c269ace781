//! Maps that are under way in the background, and waits for them that can be resumed.

use std::sync::Arc;
use std::time::Duration;

use super::miss::{self, NewRoutes, Started};
use super::store::{CacheIndex, Closer, Load};
use super::upkeep::{self, STORE};
use super::{Mapping, RegionCache, load};
use crate::monitor::wait::Deadline;
use crate::{Error, RemoteKey, Result, runtime};

/// Keys that are being mapped in the background. Dropping it ends the wait, and not the work.
#[must_use]
pub struct Prefetch {
    /// The last key first.
    loads: Vec<(RemoteKey, Arc<Load>)>,
    index: Arc<CacheIndex>,
    device: usize,
    outcome: Result<()>,
}

impl Prefetch {
    fn start(&mut self, key: &RemoteKey, routes: &mut NewRoutes) {
        match miss::start_with(&self.index, key, self.device, false, routes) {
            Ok(Started::Mapped(lease)) => upkeep::end(&lease, Closer::Background),
            Ok(Started::Loading(load)) => self.loads.push((key.clone(), load)),
            Err(error) => self.note(Err(error)),
        }
    }

    /// Keeps the first error.
    fn note(&mut self, outcome: Result<()>) {
        if self.outcome.is_ok() {
            self.outcome = outcome;
        }
    }

    /// Waits until every key has been tried, and then returns the first error.
    ///
    /// If that takes longer than `timeout`, it returns `Ok(false)`, and may be called again.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        runtime::check_not_forked()?;
        let deadline = Deadline::after(timeout);
        while let Some((key, load)) = self.loads.last() {
            let waited = STORE.await_load(key.exporter(), load, deadline);
            let outcome = match load.outcome() {
                Some(outcome) => outcome.clone(),
                None if deadline.has_passed() => return Ok(false),
                None => return waited.map(|()| false),
            };
            let Some((key, _)) = self.loads.pop() else { break };
            match outcome {
                // The load may have been refused before a resumption that the caller knows of.
                Err(Error::Suspended) if load::is_live(&key) => {
                    self.start(&key, &mut NewRoutes::default())
                }
                outcome => self.note(outcome),
            }
        }
        self.outcome.clone().map(|()| true)
    }

    /// The error for a caller that has given up after `timeout`: it names the exporter that the wait
    /// is for.
    pub fn timed_out(&self, timeout: Duration) -> Error {
        let error = Error::Timeout { what: "a mapping", after: timeout };
        error.blaming(self.loads.last().map_or(crate::PeerId::NONE, |(key, _)| key.exporter()))
    }
}

impl RegionCache {
    /// Starts to map many keys, with the round trips overlapped and each exporter on its own.
    pub fn start_prefetch<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a RemoteKey>,
        device: usize,
    ) -> Prefetch {
        let index = self.index.clone();
        let mut prefetch = Prefetch { loads: Vec::new(), index, device, outcome: Ok(()) };
        let mut routes = NewRoutes::default();
        for key in keys.into_iter().filter(|key| !self.contains(key, device)) {
            prefetch.start(key, &mut routes);
        }
        prefetch.loads.reverse();
        prefetch
    }

    /// Maps many keys ahead of their first use. It tries them all, and then returns the first error.
    pub fn prefetch<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a RemoteKey>,
        device: usize,
    ) -> Result<()> {
        self.prefetch_within(keys, device, Duration::MAX)
    }

    /// Like [`RegionCache::prefetch`], with one timeout for the whole call. The work goes on after it.
    pub fn prefetch_within<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a RemoteKey>,
        device: usize,
        timeout: Duration,
    ) -> Result<()> {
        let mut prefetch = self.start_prefetch(keys, device);
        if prefetch.wait(timeout)? { Ok(()) } else { Err(prefetch.timed_out(timeout)) }
    }

    /// Like [`RegionCache::map`], with one timeout for the whole call, the driver's part included.
    /// The work goes on after it, and the same call picks it up.
    #[inline(always)]
    pub fn map_within(&self, key: &RemoteKey, device: usize, timeout: Duration) -> Result<Mapping> {
        match self.hit(key, device) {
            Some(lease) => Mapping::new_checked(lease, key, timeout),
            None => {
                let deadline = Deadline::after(timeout);
                self.lease_within(key, device, deadline)?.checked(deadline.remaining())
            }
        }
    }

    #[cold]
    pub(crate) fn lease_within(
        &self,
        key: &RemoteKey,
        device: usize,
        deadline: Deadline,
    ) -> Result<Mapping> {
        let mut is_first = true;
        loop {
            match miss::start(&self.index, key, device, false)? {
                Started::Mapped(lease) => return Mapping::new(lease, key),
                Started::Loading(load) => {
                    miss::await_load(key, &load, deadline, std::mem::take(&mut is_first))
                        .map_err(|error| error.blaming(key.exporter()))?
                }
            }
        }
    }
}
