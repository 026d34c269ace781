//! Meets a miss: on the caller's thread, or in the background, where round trips overlap.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::hit::cache_key;
use super::load;
use super::open::Opened;
use super::store::{CacheIndex, Closer, Found, Lease, Load, Loaded, Loader};
use super::upkeep::{self, STORE, shard};
use crate::monitor::wait::Deadline;
use crate::peer::{Asked, KeyUse};
use crate::scheduler::Queue;
use crate::{Error, Event, Limits, PeerId, RemoteKey, Result, events, runtime};

/// Grants that one background queue has asked for and not yet opened.
const OVERLAP: usize = 12;
/// It asks for more, all in one packet, once only this many are left.
const ASK_AGAIN_AT: usize = 2;
/// How long a mapping that the limits do not allow waits for the caller that asked for it.
const PICK_UP: Duration = Duration::from_secs(1);

/// An exporter and a device.
type Route = (PeerId, usize);

/// The misses that wait for each exporter and device. A route is listed for as long as it has a job.
static WAITING: Mutex<BTreeMap<Route, VecDeque<Miss>>> = Mutex::new(BTreeMap::new());

/// An entry to load in the background.
struct Miss {
    loader: Loader<Opened, KeyUse>,
    key: RemoteKey,
    limits: Limits,
    start: Instant,
}

/// What a search has come to, without waiting.
pub enum Started {
    Mapped(Lease),
    Loading(Arc<Load>),
}

fn find(
    index: &CacheIndex,
    key: &RemoteKey,
    device: usize,
    polling: bool,
) -> Result<Found<Opened, KeyUse>> {
    runtime::check()?;
    let find = || STORE.find(shard(), index, (&cache_key(index, key, device), key.kind), polling);
    match find() {
        // An earlier load's error has been kept since before the key was resumed.
        Err(Error::Suspended) if load::is_live(key) => find(),
        found => found,
    }
}

/// Adds the entry, and tells whoever polls for it.
fn finish(
    loader: Loader<Opened, KeyUse>,
    (key, device): (&RemoteKey, usize),
    loaded: Result<Loaded<Opened, KeyUse>>,
) -> Result<Lease> {
    let (lease, polled) = loader.finish(shard(), loaded);
    if polled {
        events::emit(Event::MapDone { key: key.id(), device });
    }
    lease
}

/// Loads on this thread, or waits for the thread that is loading.
#[cold]
#[inline(never)]
pub fn wait_for(index: &CacheIndex, key: &RemoteKey, device: usize) -> Result<Lease> {
    let mut is_first = true;
    loop {
        match find(index, key, device, false)? {
            Found::Live(lease) => return Ok(lease),
            Found::Mine(loader) => {
                let loaded = load::from_open_allocation(key, device).map(Ok).unwrap_or_else(|| {
                    let asked = load::ask(key, Instant::now())?.inspect(Asked::send);
                    load::from_exporter(key, device, asked, &index.limits)
                });
                return finish(loader, (key, device), loaded);
            }
            Found::Loading(load) => {
                await_load(key, &load, Deadline::NEVER, std::mem::take(&mut is_first))?
            }
        }
    }
}

/// After `Ok` the caller looks again. The first load that a call meets may have been refused before a
/// resumption that the caller knows of, so that refusal does not count.
pub fn await_load(key: &RemoteKey, load: &Load, deadline: Deadline, is_first: bool) -> Result<()> {
    match STORE.await_load(key.exporter(), load, deadline) {
        Err(Error::Suspended) if is_first => Ok(()),
        outcome => outcome,
    }
}

/// Loads at once if that needs no open, and otherwise in the background. With `polling`, an event
/// reports the end, and the next such call gets any error.
#[cold]
#[inline(never)]
pub fn start(index: &CacheIndex, key: &RemoteKey, device: usize, polling: bool) -> Result<Started> {
    start_with(index, key, device, polling, &mut NewRoutes::default())
}

/// Routes whose jobs start when this is dropped, so that they find all of a call's misses waiting.
#[derive(Default)]
pub struct NewRoutes(Vec<Route>);

impl Drop for NewRoutes {
    fn drop(&mut self) {
        self.0
            .drain(..)
            .for_each(|route| Queue::Open(route.0, route.1).run(move || load_waiting(route)));
    }
}

pub fn start_with(
    index: &CacheIndex,
    key: &RemoteKey,
    device: usize,
    polling: bool,
    new: &mut NewRoutes,
) -> Result<Started> {
    let loader = match find(index, key, device, polling)? {
        Found::Live(lease) => return Ok(Started::Mapped(lease)),
        Found::Loading(load) => return Ok(Started::Loading(load)),
        Found::Mine(loader) => loader,
    };
    if let Some(loaded) = load::from_open_allocation(key, device) {
        return finish(loader, (key, device), Ok(loaded)).map(Started::Mapped);
    }
    let (load, route) = (loader.load(), (key.exporter(), device));
    let miss = Miss { loader, key: key.clone(), limits: index.limits, start: Instant::now() };
    let mut waiting = WAITING.lock();
    let has_job = waiting.contains_key(&route);
    waiting.entry(route).or_default().push_back(miss);
    drop(waiting);
    new.0.extend((!has_job).then_some(route));
    Ok(Started::Loading(load))
}

/// Adds an idle entry if that needs no open.
pub fn keep(index: &CacheIndex, key: &RemoteKey, device: usize) {
    let lease = match find(index, key, device, false) {
        Ok(Found::Live(lease)) => Some(lease),
        Ok(Found::Mine(loader)) => load::from_open_allocation(key, device)
            .and_then(|loaded| finish(loader, (key, device), Ok(loaded)).ok()),
        _ => None,
    };
    lease.inspect(|lease| upkeep::end(lease, Closer::Background));
}

fn load_waiting(route: Route) {
    let mut asked: VecDeque<(Miss, Result<Option<Asked>>)> = VecDeque::new();
    loop {
        if asked.len() <= ASK_AGAIN_AT {
            let Some(misses) = take_waiting(route, asked.len()) else { return };
            for miss in misses {
                match load::from_open_allocation(&miss.key, route.1) {
                    Some(loaded) => miss.finish(route.1, Ok(loaded)),
                    None => {
                        let grant = load::ask(&miss.key, miss.start);
                        asked.push_back((miss, grant));
                    }
                }
            }
            asked
                .iter()
                .rev()
                .find_map(|(_, it)| it.as_ref().ok()?.as_ref())
                .inspect(|it| it.send());
        }
        if let Some((miss, grant)) = asked.pop_front() {
            let loaded = grant
                .and_then(|grant| load::from_exporter(&miss.key, route.1, grant, &miss.limits));
            miss.finish(route.1, loaded);
        }
    }
}

/// As many misses as fit beside those under way. With none of either, it ends the route's job.
fn take_waiting(route: Route, under_way: usize) -> Option<Vec<Miss>> {
    let mut waiting = WAITING.lock();
    let misses = waiting.get_mut(&route)?;
    if misses.is_empty() && under_way == 0 {
        return waiting.remove(&route).and(None);
    }
    Some(misses.drain(..misses.len().min(OVERLAP - under_way)).collect())
}

impl Miss {
    fn finish(self, device: usize, loaded: Result<Loaded<Opened, KeyUse>>) {
        let (over_limit, polled) = self.loader.finish_idle(shard(), loaded);
        if let Some(entry) = over_limit {
            Queue::Quick.run_after(PICK_UP, || STORE.lease_ended(entry, Closer::Background));
        }
        if polled {
            events::emit(Event::MapDone { key: self.key.id(), device });
        }
    }
}
