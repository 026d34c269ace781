//! An imported VMM range, which follows its exporter's swaps of chunks at one address.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rangemap::RangeSet;

use super::addresses;
use super::closing::with_room;
use super::open::Source;
use super::store::ImportId;
use super::upkeep::{STORE, announce};
use crate::ctx::{self, Context, RelaxedCapture};
use crate::driver::OsHandle;
use crate::monitor::slot;
use crate::monitor::wait::{Deadline, Wait};
use crate::peer::{Chunks, Grant, PageFollower, PageNews};
use crate::scheduler::Queue;
use crate::vmm::{AddressRange, Reservation};
use crate::{DriverCode, Error, Event, Result, runtime};

/// How long old pages are left for the call that has found them, and how often a lease on them is
/// looked at after that.
const FIRST_LOOK: Duration = Duration::from_millis(20);
const NEXT_LOOK: Duration = Duration::from_millis(200);
/// How often one fetch asks again for handles that have become void.
const MAX_TRIES: usize = 8;

/// Its ranges are offsets from `ptr`.
pub struct PeerRange {
    pub id: ImportId,
    pub ptr: u64,
    pub len: u64,
    /// Missing for an unwatched key's, which nobody tells of changes.
    pub grant: Option<Arc<Grant>>,
    /// Whether a checked key has been used with it.
    pub has_checked_key: AtomicBool,
    /// `None` once it is closed. Its holder may wait for the exporter and the driver.
    memory: Mutex<Option<AddressRange>>,
    news: Mutex<News>,
}

#[derive(Default)]
struct News {
    /// Where the exporter has other chunks than are mapped here.
    stale: RangeSet<u64>,
    /// Whether a job will come to replace them.
    has_job: bool,
    /// The devices that have access.
    ordinals: BTreeSet<usize>,
}

impl PeerRange {
    /// `first` are the chunks of the key, or those that came with the grant.
    pub fn open(source: &Source, id: ImportId, first: &[(u64, OsHandle)]) -> Result<Arc<Self>> {
        let len = source.layout.len;
        let kept = addresses::swap(&id, None).filter(|kept| kept.len == len);
        let reservation = kept.map_or_else(|| with_room(|| Reservation::new(len)), Ok)?;
        let (ptr, grant) = (reservation.ptr, source.granted.map(|it| it.grant.clone()));
        let memory = Mutex::new(Some(AddressRange::new(reservation, source.layout.read_only)));
        let (has_checked_key, news) = Default::default();
        let range = Arc::new(Self { id, ptr, len, grant, has_checked_key, memory, news });
        range.fill(source, first).inspect_err(|_| range.close())?;
        Ok(range)
    }

    fn fill(self: &Arc<Self>, source: &Source, first: &[(u64, OsHandle)]) -> Result<()> {
        let mut memory = self.memory.lock();
        let memory = memory.as_mut().ok_or(Error::Revoked)?;
        let Some(granted) = source.granted else {
            let starts =
                first.iter().scan(0, |at, (len, _)| Some(std::mem::replace(at, *at + len)));
            return with_room(|| import(memory, starts.clone(), first));
        };
        let (mut rest, mut void) = (0..self.len, None);
        if granted.grant.follow(Arc::downgrade(self) as _) {
            match with_room(|| import(memory, granted.places.starts.iter().copied(), first)) {
                Err(error) if may_be_swapped(&error) => void = Some(error),
                imported => rest.start = imported.map(|()| granted.places.next)?,
            }
        }
        let fetched = with_room(|| fetch(memory, &granted.grant, None, &mut rest, Deadline::NEVER));
        if let (Err(Error::PeerFailed { peer, reason }), Some(void)) = (&fetched, void) {
            let reason = format!("{reason}, when asked for its chunks again after {void}");
            return Err(Error::PeerFailed { peer: *peer, reason });
        }
        fetched?;
        self.update_flag(memory);
        Ok(())
    }

    pub fn close(&self) {
        let memory = self.memory.lock().take();
        drop(addresses::swap(&self.id, memory.and_then(AddressRange::into_reservation)));
    }

    pub fn add_device(&self, context: &Context) -> Result<()> {
        self.lock(Deadline::NEVER)?.as_mut().ok_or(Error::Revoked)?.add_device(context.device)?;
        self.news.lock().ordinals.insert(context.ordinal);
        Ok(())
    }

    /// Waits for the GPU work of others who use the range. It would fault while the old pages are gone
    /// and the new ones are not yet there.
    fn wait_for_other_users(&self, own_leases: u64, deadline: Deadline) -> Result<()> {
        let (users, ordinals) = (STORE.users(&self.id), self.news.lock().ordinals.clone());
        if users.leases > own_leases {
            ordinals.iter().copied().for_each(ctx::mark_all_work);
        } else if !users.has_work {
            return Ok(());
        }
        ordinals.into_iter().try_for_each(|device| super::current::wait_for_work(device, deadline))
    }

    fn lock(&self, deadline: Deadline) -> Result<MutexGuard<'_, Option<AddressRange>>> {
        let (mut wait, mut patience) = (None, Duration::ZERO);
        loop {
            if let Some(memory) = self.memory.try_lock_for(patience) {
                return Ok(memory);
            }
            let new =
                || Wait::new(&"waiting for new pages to be mapped", self.id.exporter, deadline);
            patience = wait.get_or_insert_with(new).next_sleep()?;
        }
    }

    /// Puts the exporter's chunks under `parts`, as far as its news goes, for a caller that has
    /// `own_leases` on this range. Says whether the parts then have no hole.
    pub fn update(
        &self,
        parts: &[Range<u64>],
        own_leases: u64,
        deadline: Deadline,
    ) -> Result<bool> {
        let mut memory = self.lock(deadline)?;
        let memory = memory.as_mut().ok_or(Error::Revoked)?;
        let mut has_waited = false;
        for part in parts {
            with_room(|| {
                while let Some(stale) = self.first_stale(part) {
                    if memory.has_any_of(&stale) && !has_waited {
                        self.wait_for_other_users(own_leases, deadline)?;
                        has_waited = true;
                    }
                    self.replace(memory, stale, deadline)?;
                }
                Ok(())
            })?;
        }
        Ok(parts.iter().all(|part| memory.covers(part)))
    }

    /// All of the first stale run that overlaps `part`: only its bounds are known to lie between chunks.
    fn first_stale(&self, part: &Range<u64>) -> Option<Range<u64>> {
        self.news.lock().stale.overlapping(part).next().cloned()
    }

    /// Nothing may use the old chunks in `run`. What is not done stays stale.
    fn replace(
        &self,
        memory: &mut AddressRange,
        run: Range<u64>,
        deadline: Deadline,
    ) -> Result<()> {
        let (grant, mut rest) = (self.grant.as_ref().ok_or(Error::Revoked)?, run.clone());
        self.news.lock().stale.remove(run.clone());
        let fetched = slot::for_peer(self.id.exporter, || {
            let _relaxed = RelaxedCapture::new()?;
            // First, so that the old pages stay if the key has ended.
            let first = grant.fetch(run.clone()).wait(deadline)?;
            // SAFETY: the caller's promise.
            unsafe { memory.unmap(run.clone()) }?;
            let fetched = fetch(memory, grant, Some(first), &mut rest, deadline);
            memory.give_access(run.clone()).inspect_err(|_| rest = run)?;
            fetched
        });
        self.news.lock().stale.extend((!rest.is_empty()).then_some(rest));
        self.update_flag(memory);
        fetched
    }

    fn update_flag(&self, memory: &AddressRange) {
        // Under the lock, so that it cannot clear what newer news has set.
        let news = self.news.lock();
        STORE.set_incomplete(&self.id, !news.stale.is_empty() || !memory.is_full());
    }

    /// Replaces the stale chunks in `part`, if `may_go` agrees once the range is locked.
    fn replace_all(&self, part: Range<u64>, may_go: impl Fn() -> bool) -> Result<()> {
        let replace = || {
            let mut memory = self.memory.lock();
            while let Some(memory) = memory.as_mut().filter(|_| runtime::is_running())
                && let Some(stale) = self.first_stale(&part).filter(|_| may_go())
            {
                self.replace(memory, stale, Deadline::NEVER)?;
            }
            Ok(())
        };
        // Making room would close an idle range, and lose its address. It happens without the lock, since
        // the lease may end meanwhile.
        let is_leased = STORE.users(&self.id).leases > 0;
        let replaced = if is_leased { with_room(replace) } else { replace() };
        replaced.inspect_err(|error| {
            log::debug!("new pages are left for their next use to map: {error}")
        })
    }

    /// Replaces the stale chunks of a refresh. Without a lease, nothing can use them before a call of the
    /// library has tried again.
    fn refresh(&self, part: Range<u64>) {
        match (self.replace_all(part, || true), &self.grant) {
            (Err(Error::Revoked | Error::Suspended), _) => {}
            (Err(error), Some(grant)) if STORE.users(&self.id).leases > 0 => {
                grant.report_failed_remap(&error)
            }
            _ => {}
        }
    }

    /// Lets go of old pages that were swapped unannounced, once no lease can be using them.
    fn look(self: Arc<Self>, is_first: bool) {
        let may_go = || {
            let (users, ordinals) = (STORE.users(&self.id), self.news.lock().ordinals.clone());
            users.leases == 0
                && (!users.has_work || ordinals.into_iter().all(ctx::marked_work_is_done))
        };
        let _ = self.replace_all(0..self.len, may_go);
        let mut news = self.news.lock();
        news.has_job = !news.stale.is_empty() && runtime::is_running();
        if news.has_job {
            if is_first {
                announce(STORE.users(&self.id).leased_keys, |key| Event::PagesChanged { key });
            }
            self.look_after(NEXT_LOOK, false);
        }
    }

    fn look_after(self: &Arc<Self>, pause: Duration, is_first: bool) {
        let range = Arc::downgrade(self);
        Queue::Remap(self.id.exporter).run_after(pause, move || {
            range.upgrade().into_iter().for_each(|range| range.look(is_first));
        });
    }
}

impl PageFollower for PeerRange {
    fn pages_changed(self: Arc<Self>, PageNews { stale, unused, .. }: PageNews) {
        let mut news = self.news.lock();
        news.stale.extend(stale.into_iter().filter(|it| it.start < it.end && it.end <= self.len));
        if !news.stale.is_empty() {
            STORE.set_incomplete(&self.id, true);
            if !std::mem::replace(&mut news.has_job, true) {
                self.look_after(FIRST_LOOK, true);
            }
        }
        drop(news);
        // Even with nothing stale, since a call may be midway through replacing those chunks.
        if let Some(unused) = unused {
            Queue::Remap(self.id.exporter).run(move || self.refresh(unused));
        }
    }
}

/// Maps the chunks in `rest` a few at a time, since each holds an fd, and shortens it meanwhile. The
/// exporter prepares the next few while these are being mapped.
fn fetch(
    memory: &mut AddressRange,
    grant: &Grant,
    mut first: Option<Chunks>,
    rest: &mut Range<u64>,
    deadline: Deadline,
) -> Result<()> {
    let (mut tries, mut ahead) = (0..MAX_TRIES, None);
    while !rest.is_empty() {
        let wait = || ahead.unwrap_or_else(|| grant.fetch(rest.clone())).wait(deadline);
        let chunks = first.take().map_or_else(wait, Ok)?;
        ahead = (chunks.places.next < rest.end).then(|| grant.fetch(chunks.places.next..rest.end));
        match import(memory, chunks.places.starts.iter().copied(), &chunks.handles) {
            Err(error) if may_be_swapped(&error) && tries.next().is_some() => ahead = None,
            imported => rest.start = imported.map(|()| chunks.places.next)?,
        }
    }
    Ok(())
}

/// A fabric handle does not keep its chunk, so a swap or a death since the export voids it. Asking again
/// gives the new chunk, or the reason.
fn may_be_swapped(error: &Error) -> bool {
    matches!(error, Error::Driver { call: "cuMemImportFromShareableHandle", code } if *code == DriverCode::INVALID_HANDLE)
}

fn import(
    memory: &mut AddressRange,
    starts: impl Iterator<Item = u64>,
    chunks: &[(u64, OsHandle)],
) -> Result<()> {
    starts.zip(chunks).try_for_each(|(start, (len, it))| memory.import(it, start, *len))
}
