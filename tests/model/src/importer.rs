//! One process's use of the store, in the order in which `RegionCache` makes the calls.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use shuttle::thread::{self, JoinHandle};

use crate::driver::{Driver, Grant, Key, Memory};
use crate::store::{
    self, CacheIndex, CacheKey, Cause, Choice, Closer, Counts, DriverIdentity, Found, Hooks,
    ImportId, ImportTurn, Lease, LeaseCounts, Loaded, Obstacle, View,
};
use crate::sync::{Deadline, await_late_stores, switch};
use crate::{Kind, Limits, PeerId, Result};

type Store = store::Store<Memory, Grant>;

#[derive(Clone)]
pub struct Importer {
    pub driver: Driver,
    pub store: &'static Store,
    pub index: Arc<CacheIndex>,
    leases: &'static LeaseCounts,
    last_found: Arc<Mutex<Option<&'static store::Entry>>>,
    /// The caches whose next pass of idle expiry the store has asked for.
    expiries: Arc<Mutex<Vec<Arc<CacheIndex>>>>,
    process: Process,
}

/// What the copies of the library share.
#[derive(Clone, Default)]
struct Process {
    driver: Driver,
    threads: Arc<Mutex<Vec<JoinHandle<()>>>>,
    stores: Arc<Mutex<Vec<&'static Store>>>,
}

pub struct Mapping<'a> {
    importer: &'a Importer,
    lease: Lease,
    ptr: u64,
}

/// Plays `story` under many schedules, each with a new cache, and checks what it leaves.
pub fn explore(max_regions: usize, story: fn(&Importer)) {
    crate::sync::explore(move || {
        let importer = Importer::new(Process::default(), max_regions);
        story(&importer);
        importer.finish();
    });
}

impl Importer {
    /// A copy of the library with one cache.
    fn new(process: Process, max_regions: usize) -> Self {
        let leases = Box::leak(Box::new(LeaseCounts::new()));
        let Process { threads, stores, .. } = process.clone();
        let own = stores.lock().unwrap().len();
        let all = stores.clone();
        let later = move |job: Box<dyn FnOnce(&Store) + Send>| {
            let store = all.lock().unwrap()[own];
            let worker = thread::spawn(move || job(store));
            threads.lock().unwrap().push(worker);
        };
        let soon = later.clone();
        let close_queued = Box::new(move |queue| {
            soon(Box::new(move |store| store.close_queued(|other| other == queue, || true)))
        });
        let recheck = Box::new(move |entries| {
            later(Box::new(|store| {
                await_late_stores();
                store.recheck(entries);
            }));
        });
        let expiries = Arc::<Mutex<Vec<_>>>::default();
        let due = expiries.clone();
        let expire = Box::new(move |index| due.lock().unwrap().push(index));
        let ask_other_copies = Box::new(move |id: &ImportId, identity: &DriverIdentity| {
            let mut others = stores.lock().unwrap().clone();
            others.remove(own);
            let answers = others.iter().map(|other| other.make_way(id, identity, &mut Vec::new()));
            answers.max().unwrap_or(Obstacle::None)
        });
        let hooks =
            Hooks { close_queued, expire, recheck, drain: |_, _, _| true, ask_other_copies };
        let store = &*Box::leak(Box::new(Store::new(leases, hooks)));
        process.stores.lock().unwrap().push(store);
        let index = store.add_cache(1, Limits { max_regions, max_bytes: u64::MAX });
        let (driver, last_found) = (process.driver.clone(), Arc::default());
        Self { driver, store, index, leases, last_found, expiries, process }
    }

    /// Another copy of the library in the same process. A thread uses only one copy.
    pub fn with_new_copy(&self) -> Self {
        Self::new(self.process.clone(), self.index.limits.max_regions)
    }

    /// Another cache of the same process.
    pub fn with_new_cache(&self) -> Self {
        let limits = Limits { ..self.index.limits };
        Self { index: self.store.add_cache(self.index.id + 1, limits), ..self.clone() }
    }

    pub fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static) {
        let importer = self.clone();
        let thread = thread::spawn(move || work(&importer));
        self.process.threads.lock().unwrap().push(thread);
    }

    /// Waits for every thread, the store's closers among them.
    pub fn join(&self) {
        let next = || self.process.threads.lock().unwrap().pop();
        while let Some(thread) = next() {
            thread.join().unwrap();
        }
    }

    fn finish(self) {
        self.join();
        let total = self.total();
        assert_eq!(total.leased_regions, 0);
        assert!(total.regions <= self.index.limits.max_regions as u64, "idle, and over the limit");
        let state = self.driver.state();
        let waits = state.grants.values().any(|key| state.end_of(*key).is_some());
        drop(state);
        assert!(!waits, "a grant that has ended is never given back");
        self.tear_down();
        self.join();
        self.assert_holds_nothing();
        assert_eq!(self.driver.state().violations, [""; 0]);
        for store in std::mem::take(&mut *self.process.stores.lock().unwrap()) {
            // SAFETY: the store is from `Box::leak`, and all its threads and imports have ended.
            drop(unsafe { Box::from_raw(std::ptr::from_ref(store).cast_mut()) });
        }
    }

    pub fn total(&self) -> Counts {
        let mut total = Counts::default();
        self.store.counts(Some(self.index.id), None).into_iter().for_each(|row| total += row.2);
        total
    }

    pub fn assert_holds_nothing(&self) {
        assert!(!self.store.is_closing(|_| true));
        let state = self.driver.state();
        let held = (state.open.len(), state.grants.len());
        drop(state);
        assert_eq!(held, (0, 0), "imports and grants are left");
    }

    pub fn revoke(&self, key: Key) {
        let grants = self.driver.revoke(key);
        self.store.retire(Choice::Grants(&grants), Cause::Revoked, Closer::Background);
    }

    pub fn kill(&self, exporter: PeerId) {
        let grants = self.driver.kill(exporter);
        self.store.retire(Choice::Grants(&grants), Cause::PeerGone, Closer::Background);
    }

    /// Lets a quarter of the idle time go by. Says whether the store had asked to hear of that.
    pub fn pass_time(&self) -> bool {
        let due = std::mem::take(&mut *self.expiries.lock().unwrap());
        due.iter().for_each(|index| self.store.expire(index));
        !due.is_empty()
    }

    pub fn tear_down(&self) {
        let stores = self.process.stores.lock().unwrap().clone();
        for store in stores {
            store.retire(Choice::Everything, Cause::Released, Closer::Background);
        }
    }

    pub fn trim(&self) {
        self.store.trim(self.index.id);
    }

    /// Maps, lets other threads run, and releases.
    pub fn touch(&self, key: Key) -> Result<()> {
        self.map(key).map(drop)
    }

    pub fn map(&self, key: Key) -> Result<Mapping<'_>> {
        let lease = match self.hit(key) {
            Ok(lease) => lease,
            Err(unused) => {
                unused.inspect(|lease| self.end(lease, Closer::Background));
                self.miss(key)?
            }
        };
        let ptr = lease.entry.view().ptr;
        self.driver.state().begin_lease(ptr, key);
        Ok(Mapping { importer: self, lease, ptr })
    }

    /// The entry that was found last, for whichever key, stands for a key's hint.
    fn hit(&self, key: Key) -> std::result::Result<Lease, Option<Lease>> {
        let (key, last) = (self.cache_key(key), *self.last_found.lock().unwrap());
        let entry = last.filter(|it| it.may_be(&key)).or_else(|| store::search(&self.index, &key));
        *self.last_found.lock().unwrap() = entry.or(last);
        store::hit(self.leases, self.shard(), entry.ok_or(None)?, &key).map_err(Some)
    }

    /// All the watched keys start at one slot of the index, and have one tag.
    fn cache_key(&self, key: Key) -> CacheKey {
        let secret = [key.serial << 16, key.serial];
        CacheKey::new(self.index.id, key.allocation.exporter, secret, 0, key.watched)
    }

    /// Whether the key is found with no lock.
    pub fn hits(&self, key: Key) -> bool {
        let found = self.hit(key);
        let lease = found.as_ref().map_or_else(Option::as_ref, Some);
        lease.inspect(|lease| self.end(lease, Closer::Caller));
        found.is_ok()
    }

    pub fn find(&self, key: Key) -> Result<Found<Memory, Grant>> {
        self.store.find(self.shard(), &self.index, (&self.cache_key(key), Kind::Legacy), false)
    }

    fn miss(&self, key: Key) -> Result<Lease> {
        loop {
            match self.find(key)? {
                Found::Live(lease) => return Ok(lease),
                Found::Mine(loader) => return loader.finish(self.shard(), self.load(key)).0,
                Found::Loading(load) => {
                    self.store.await_load(key.allocation.exporter, &load, Deadline::NEVER)?
                }
            }
        }
    }

    fn load(&self, key: Key) -> Result<Loaded<Memory, Grant>> {
        let grant = key.watched.then(|| self.driver.grant(key)).transpose()?;
        let crate::driver::Allocation { exporter, id, base, len } = key.allocation;
        let identity = DriverIdentity {
            owner: exporter,
            base,
            len,
            birth: id,
            pid: 1,
            handle: [base, exporter.0[1]],
        };
        let id = ImportId { exporter, allocation: [id, 0], scope: 1 };
        let import = match self.store.claim(id, Some(identity), &mut Vec::new())? {
            ImportTurn::Open(import) => import,
            ImportTurn::Mine(mut import) => {
                import.fill(self.driver.open(key.allocation)?);
                import
            }
        };
        let (key, view) = (key.serial, View { address: base, len, ptr: import.ptr });
        Ok(Loaded {
            key,
            view,
            key_flags: 0,
            bytes: len,
            keep_idle: true,
            open_time: None,
            import,
            grant,
        })
    }

    fn end(&self, lease: &Lease, closer: Closer) {
        if let Some(entry) = lease.end() {
            self.store.lease_ended(entry, closer);
        }
    }

    fn shard(&self) -> usize {
        shuttle::thread_local!(static SHARD: Cell<Option<usize>> = Cell::new(None));
        let shard = SHARD.with(Cell::get).unwrap_or_else(|| self.leases.take());
        SHARD.with(|known| known.set(Some(shard)));
        shard
    }
}

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        switch();
        self.importer.driver.state().end_lease(self.ptr);
        self.importer.end(&self.lease, Closer::Caller);
    }
}
