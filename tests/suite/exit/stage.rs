//! A process that holds one of everything, as exporter and as importer, and the partner that outlives
//! it.

use std::sync::Arc;

use cuda_ipc_cache::watchdog::Progress;
use cuda_ipc_cache::{
    Block, CopyMethod, IpcEvent, Limits, Mailbox, Mapping, Notifier, Op, PeerAddress, Post,
    RegionCache, Registration, RemoteKey, Result, SharedBuffer, Stream, Transfer,
};
use testkit::sim::{self, Controls, Resources};
use testkit::{Held, Key, MIB, PATIENCE, Process, Shared, Spawn, World, cache, eventually, hold};

pub const METHODS: [CopyMethod; 2] = [CopyMethod::Batch, CopyMethod::Kernel];

/// Every sort of value that has something to give back when it is dropped.
pub struct Handles {
    pub transfers: Vec<Transfer>,
    /// One of each kind.
    pub leases: Vec<Mapping>,
    /// Has an idle mapping of each kind.
    pub cache: RegionCache,
    pub registrations: Vec<Registration>,
    /// One of each kind, which the partner has mapped.
    pub buffers: Vec<Arc<SharedBuffer>>,
    pub event: IpcEvent,
    pub notifier: Notifier,
    _mailbox: Mailbox,
    _progress: Progress,
}

impl Handles {
    fn new(idle: &[Shared], leased: &[Shared], mailbox: &[u8]) -> Result<Self> {
        let own_cache = RegionCache::with_limits(Limits::default())?;
        own_cache.prefetch(idle.iter().map(|shared| &*shared.key), 0)?;
        let leases = leased.iter().map(|shared| cache().map(&shared.key, 0));
        let leases = leases.collect::<Result<Vec<_>>>()?;
        let (mut buffers, mut registrations, mut transfers) = (vec![], vec![], vec![]);
        for shared in leased {
            let buffer = SharedBuffer::with_kind(shared.key.kind(), 0, MIB)?;
            // SAFETY: the field is dropped before the buffers.
            registrations.push(unsafe { cuda_ipc_cache::register(buffer.ptr(), 4096) }?);
            buffers.push(Arc::new(buffer));
        }
        for method in METHODS {
            let transfer = prepare(Op::Read, &leased[0].key, &buffers[0], method)?;
            transfer.post(Post::now())?;
            transfer.wait(PATIENCE)?;
            transfers.push(transfer);
        }
        own_cache.map(&idle[0].key, 0)?.release_after(&Stream::DEFAULT);
        eventually("the lease ends", || own_cache.stats().unwrap().total.leased_regions == 0);
        let progress = Progress::new("steps")?;
        progress.pause();
        Ok(Self {
            transfers,
            leases,
            cache: own_cache,
            registrations,
            buffers,
            event: IpcEvent::new(0)?,
            notifier: Notifier::connect(&PeerAddress::from_bytes(mailbox)?)?,
            _mailbox: Mailbox::new()?,
            _progress: progress,
        })
    }
}

/// A transfer of bytes 0 to 64 and 128 to 192, which keeps `local` alive.
pub fn prepare(
    op: Op,
    key: &RemoteKey,
    local: &Arc<SharedBuffer>,
    method: CopyMethod,
) -> Result<Transfer> {
    let block =
        |at| Block { local_ptr: local.ptr() + at, remote_offset: at, len: 64, key_index: 0 };
    let cache = RegionCache::global()?;
    // SAFETY: the transfer gets `local` as its guard before it is posted.
    let mut transfer = unsafe { Transfer::prepare(cache, op, 0, &[key], [0, 128].map(block)) }?;
    transfer.keep_alive(local.clone());
    let chosen = transfer.set_method(method)?;
    assert!(chosen == method || !cuda_ipc_cache::is_initialized(), "{method:?} is not available");
    Ok(transfer)
}

pub struct Stage {
    pub partner: Process,
    /// The partner's memory, one of each kind in each list.
    pub idle: Vec<Shared>,
    pub leased: Vec<Shared>,
    pub mailbox: Held<Mailbox>,
    pub address: Vec<u8>,
    pub world: World,
}

impl Stage {
    pub fn new() -> Self {
        Self::on(World::new())
    }

    pub fn simulated() -> Self {
        Self::on(World::simulated(&sim::Config::default()))
    }

    pub fn on(world: World) -> Self {
        let partner = world.spawn("partner");
        let each_kind = || world.kinds().into_iter().map(|kind| partner.share(kind, MIB)).collect();
        let (idle, leased) = (each_kind(), each_kind());
        let (address, mailbox) = partner.open_mailbox();
        Self { partner, idle, leased, mailbox, address, world }
    }

    /// A process whose teardown a loaded machine does not cut short.
    pub fn process(&self, name: &str) -> Spawn<'_> {
        self.world.process(name).set("EXIT_TIMEOUT", "50s")
    }

    /// Spawns a process and gives it its [`Handles`].
    pub fn subject(&self, name: &str) -> (Process, Held<Handles>) {
        let subject = self.process(name).spawn();
        let handles = self.equip(&subject);
        (subject, handles)
    }

    /// Gives `subject` its [`Handles`], and on the simulator records its calls from then on.
    pub fn equip(&self, subject: &Process) -> Held<Handles> {
        let offer = (self.idle.clone(), self.leased.clone(), self.address.clone());
        let (keys, handles) = subject.run(offer, |(idle, leased, address)| {
            let handles = Handles::new(&idle, &leased, &address).unwrap();
            (Vec::from_iter(handles.buffers.iter().map(|b| Key::from(b.key()))), hold(handles))
        });
        self.partner.run(keys, |keys| cache().prefetch(keys.iter().map(|key| &**key), 0).unwrap());
        on_simulator(subject, |driver| driver.record(true));
        handles
    }

    /// Waits until the partner maps nothing, though it still has memory of its own.
    #[track_caller]
    pub fn await_partner_lets_go(&self) {
        on_simulator(&self.partner, |driver| {
            eventually("the partner has closed its imports", || {
                let has = driver.resources();
                (has.legacy_mappings, has.imported_pools, has.reservations) == (0, 0, 4)
            });
        });
        eventually("the partner's cache is empty", || {
            self.partner.run((), |()| cache().stats().unwrap().total.regions) == 0
        });
    }

    /// Checks that the partner gets all its memory back and lets go of everyone else's.
    #[track_caller]
    pub fn finish(self) {
        self.idle
            .iter()
            .chain(&self.leased)
            .for_each(|memory| self.partner.revoke_and_free(memory));
        self.partner.eventually_maps_nothing();
        if !testkit::is_real() {
            eventually("all GPU memory is free", || self.world.machine().memory_in_use() == 0);
        }
        self.partner.return_from_main(0).assert_silent(0);
    }
}

/// For the checks that a real driver cannot make, in a test that runs on both.
pub fn on_simulator(process: &Process, check: impl FnOnce(&Controls)) {
    if !testkit::is_real() {
        check(process.controls());
    }
}

/// The recorded calls that gave this code. The sweep for freed memory runs by the clock, so its
/// queries are left out.
pub fn calls_that_gave(driver: &Controls, code: i32) -> Vec<&'static str> {
    let calls = driver.calls().into_iter().filter(|call| call.result == Some(code));
    calls.map(|call| call.symbol).filter(|name| !name.starts_with("cuPointerGet")).collect()
}

/// Checks that a subject which kept its [`Handles`] closed its idle mappings once, and no other.
#[track_caller]
pub fn assert_only_idle_mappings_closed(driver: &Controls) {
    let done = calls_that_gave(driver, 0);
    let count = |name| done.iter().filter(|call| **call == name).count();
    let closes = ["cuIpcCloseMemHandle", "cuMemUnmap", "cuMemAddressFree", "cuMemFree_v2"];
    assert_eq!(closes.map(count), [1, 2, 2, 2], "{done:?}");
    let left = driver.resources();
    assert_eq!((left.legacy_mappings, left.imported_pool_pointers), (1, 2), "{left:?}");
    assert_eq!((left.vmm_mappings, left.allocations), (4, 3), "{left:?}");
}

#[track_caller]
pub fn assert_no_import_left(driver: &Controls) {
    let Resources { legacy_mappings, imported_pools, imported_pool_pointers, .. } =
        driver.resources();
    assert_eq!([legacy_mappings, imported_pools, imported_pool_pointers], [0; 3]);
    // The two VMM buffers of its own may be waiting for the partner.
    assert!(driver.resources().reservations <= 2, "{:?}", driver.resources());
}

/// Calls C's `exit` on a new thread of the process.
pub fn exit_from_a_thread(process: &Process, status: i32) {
    // SAFETY: no other thread of the process calls `exit`.
    process.start::<_, ()>(status, |status| unsafe { libc::exit(status) });
}

/// Waits until `process` has logged a line with all these words, and returns it.
#[track_caller]
pub fn await_log(process: &Process, words: &[&str]) -> String {
    let mut found = None;
    eventually(&format!("a log line has {words:?}"), || {
        found = process.logs().into_iter().find(|line| words.iter().all(|w| line.contains(w)));
        found.is_some()
    });
    found.unwrap()
}

/// The name of the error's kind, or "Ok".
pub fn outcome<T>(result: Result<T>) -> String {
    result.map_or_else(|error| format!("{:?}", error.kind()), |_| "Ok".into())
}
