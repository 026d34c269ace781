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
    /// In the order of the keys. The wait starts with the last, so that it sleeps once and not for each.
    loads: Vec<Pending>,
    index: Arc<CacheIndex>,
    device: usize,
    /// With the position of its key.
    first_error: Option<(usize, Error)>,
}

struct Pending {
    position: usize,
    key: RemoteKey,
    load: Arc<Load>,
}

impl Prefetch {
    fn start(&mut self, position: usize, key: &RemoteKey, routes: &mut NewRoutes) {
        match miss::start_with(&self.index, key, self.device, false, routes) {
            Ok(Started::Mapped(lease)) => upkeep::end(&lease, Closer::Background),
            Ok(Started::Loading(load)) => {
                self.loads.push(Pending { position, key: key.clone(), load })
            }
            Err(error) => self.fail(position, error),
        }
    }

    fn fail(&mut self, position: usize, error: Error) {
        if self.first_error.as_ref().is_none_or(|(first, _)| position < *first) {
            self.first_error = Some((position, error));
        }
    }

    /// Waits until every key has been tried, and then returns the first error.
    ///
    /// If that takes longer than `timeout`, it returns `Ok(false)`, and may be called again.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        runtime::check_not_forked()?;
        let deadline = Deadline::after(timeout);
        while let Some(Pending { key, load, .. }) = self.loads.last() {
            let waited = STORE.await_load(key.exporter(), load, deadline);
            let outcome = match load.outcome() {
                Some(outcome) => outcome.clone(),
                None if deadline.has_passed() => return Ok(false),
                None => return waited.map(|()| false),
            };
            let Some(Pending { position, key, .. }) = self.loads.pop() else { break };
            match outcome {
                // The load may have been refused before a resumption that the caller knows of.
                Err(Error::Suspended) if load::is_live(&key) => {
                    self.start(position, &key, &mut NewRoutes::default())
                }
                Err(error) => self.fail(position, error),
                Ok(()) => {}
            }
        }
        self.first_error.clone().map_or(Ok(true), |(_, error)| Err(error))
    }

    /// The error for a caller that has given up after `timeout`: it names the exporter that the wait
    /// is for.
    pub fn timed_out(&self, timeout: Duration) -> Error {
        let error = Error::Timeout { what: "a mapping", after: timeout };
        error.blaming(self.loads.last().map_or(crate::PeerId::NONE, |it| it.key.exporter()))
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
        let mut prefetch = Prefetch { loads: Vec::new(), index, device, first_error: None };
        let mut routes = NewRoutes::default();
        for (position, key) in
            keys.into_iter().enumerate().filter(|(_, key)| !self.contains(key, device))
        {
            prefetch.start(position, key, &mut routes);
        }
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
