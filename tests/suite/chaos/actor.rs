//! One thread's random operations, and what it makes of their outcomes.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use cuda_ipc_cache::{
    Error, ErrorKind, Events, Kind, Limits, Mapping, RegionCache, Result, SharedBuffer,
};
use fastrand::Rng;
use testkit::{Held, Memory, cache, hold, open_fds, pattern};

use super::board::{Board, LEN, OFFERS, Offer, SLOTS_PER_THREAD, Tally};
use super::copies::Copies;
use super::offers::Offers;
use super::pages::Pages;
use super::shares::Shares;
use super::{DEVICES, Plan, THREADS, allocator};

/// The threads of one process.
pub struct Threads {
    threads: Vec<JoinHandle<()>>,
    fds_at_start: usize,
}

pub struct Actor {
    pub plan: Plan,
    pub board: &'static Board,
    pub rng: Rng,
    /// Among all the threads of all processes.
    pub number: usize,
    pub life: u64,
    pub device: usize,
    /// A second cache, which holds next to nothing.
    tight: RegionCache,
    /// Leases that it keeps across operations.
    leases: Vec<(Offer, Mapping)>,
    pub offers: Offers,
    pub copies: Copies,
    pub shares: Shares,
    pub pages: Pages,
    forked: Option<libc::pid_t>,
}

pub fn start((plan, board, seat, seed): (Plan, String, usize, u64)) -> Held<Threads> {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));
    testkit::repeat_when_out_of_memory();
    // The simulator's fork handler then runs first, so a killed parent's child cannot be seen to
    // hold the GPU after it has closed the sockets.
    testkit::symbol("cuInit");
    let (board, mut rng) = (Board::open(board.as_ref()), Rng::with_seed(seed));
    let limits = Limits {
        max_regions: rng.usize(..4),
        max_bytes: rng.choice([0, 4 << 20, u64::MAX]).unwrap(),
        ..Limits::default()
    };
    let tight = RegionCache::with_limits(limits).unwrap();
    Events::global().unwrap();
    cache().map(SharedBuffer::new(0, 1).unwrap().key(), 0).map(drop).unwrap();
    allocator::start(&mut rng);
    let (fds_at_start, life) = (open_fds(), board.lives[seat].load(SeqCst));
    let spawn = |thread| {
        let (number, device) = (seat * THREADS + thread, thread % DEVICES);
        let (rng, tight, copies) = (rng.fork(), tight.clone(), Copies::new(device));
        let (leases, offers, shares, pages, forked) = Default::default();
        let actor = Actor {
            plan,
            board,
            rng,
            number,
            life,
            device,
            tight,
            leases,
            offers,
            copies,
            shares,
            pages,
            forked,
        };
        std::thread::spawn(move || actor.act())
    };
    hold(Threads { threads: (0..THREADS).map(spawn).collect(), fds_at_start })
}

/// Waits for the threads, and gives the number of fds that the process had before it met any peer.
pub fn join(threads: Held<Threads>) -> usize {
    let Threads { threads, fds_at_start } = threads.take();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    fds_at_start
}

/// Reads as a kernel of the host's would, past the library.
pub fn bytes_at(ptr: u64, len: usize, device: usize) -> Vec<u8> {
    Memory::at(ptr, len, device).read(0, len)
}

impl Actor {
    fn act(mut self) {
        (0..OFFERS).for_each(|slot| self.renew(slot));
        while !self.board.stop.load(Relaxed) {
            if self.step().is_some() {
                self.board.operations[self.number].fetch_add(1, Relaxed);
            }
        }
        self.drop_leases();
        self.finish_shares();
        self.finish_pages();
        self.finish_copies();
        self.withdraw_all();
        self.reap();
    }

    /// `None` if there was no key to work on.
    fn step(&mut self) -> Option<()> {
        match self.rng.u32(..10_000) {
            0..2 => self.fork(),
            2..4 => _ = self.cache().trim().unwrap(),
            4..10 => {
                let peer = self.pick()?.keys[0].exporter();
                self.cache().release_peer(peer).unwrap();
            }
            10..30 => self.look_around(),
            30..130 => {
                let slot = self.rng.usize(..OFFERS);
                self.renew(slot);
            }
            130..180 => self.prefetch(),
            180..330 => self.transfer()?,
            330..480 => self.release_after()?,
            480..800 => self.try_map()?,
            800..2000 if !self.leases.is_empty() => {
                let (offer, mapping) = self.leases.remove(0);
                self.check(&offer, &mapping);
            }
            2000..3500 => self.step_with_shares()?,
            3500..4700 => self.step_with_pages()?,
            _ => {
                let offer = self.pick()?;
                if let Some(mapping) = self.map(&offer) {
                    self.check(&offer, &mapping);
                    if self.leases.len() < 3 && self.rng.u8(..8) == 0 {
                        self.leases.push((offer, mapping));
                    }
                }
            }
        }
        Some(())
    }

    pub fn cache(&mut self) -> RegionCache {
        if self.rng.u8(..32) == 0 { self.tight.clone() } else { cache().clone() }
    }

    /// Anyone's offer, this process's own and withdrawn ones included.
    pub fn pick(&mut self) -> Option<Offer> {
        let thread = self.rng.usize(..self.plan.processes * THREADS);
        let slot = thread * SLOTS_PER_THREAD + self.rng.usize(..OFFERS);
        // Nothing keeps a host from freeing its own memory under its own threads.
        self.board.read(slot).filter(|it| !it.automatic || it.seat() != self.number / THREADS)
    }

    pub fn map(&mut self, offer: &Offer) -> Option<Mapping> {
        let mapped = self.cache().map(&offer.keys[self.rng.usize(..2)], self.device);
        self.tolerate(mapped, std::slice::from_ref(offer))
    }

    fn try_map(&mut self) -> Option<()> {
        let offer = self.pick()?;
        let mapped = self.cache().try_map(&offer.keys[0], self.device);
        if let Some(Some(mapping)) = self.tolerate(mapped, std::slice::from_ref(&offer)) {
            self.check(&offer, &mapping);
        }
        Some(())
    }

    fn prefetch(&mut self) {
        let offers = Vec::from_iter((0..6).filter_map(|_| self.pick()));
        let keys = offers.iter().flat_map(|offer| &offer.keys).map(|key| &key.0);
        let fetched = self.cache().prefetch(keys, self.device);
        self.tolerate(fetched, &offers);
    }

    fn look_around(&mut self) {
        while Events::global().unwrap().next(Duration::ZERO).unwrap().is_some() {}
        let total = self.cache().stats().unwrap().total;
        assert!(total.leased_regions <= total.regions && total.opens <= total.misses, "{total:?}");
        self.tolerate(cuda_ipc_cache::collect(), &[]);
    }

    pub fn drop_leases(&mut self) {
        for (offer, mapping) in std::mem::take(&mut self.leases) {
            self.check(&offer, &mapping);
        }
    }

    fn check(&self, offer: &Offer, mapping: &Mapping) {
        self.check_bytes(offer, &bytes_at(mapping.ptr(), LEN, self.device));
        self.tolerate(mapping.check(), std::slice::from_ref(offer));
    }

    pub fn check_bytes(&self, offer: &Offer, bytes: &[u8]) {
        let is_right = bytes == pattern(offer.seed, LEN);
        // A VMM mapping keeps its pages. Other memory that is freed with no revocation is undefined.
        let is_vmm = matches!(offer.keys[0].kind(), Kind::VmmFd | Kind::VmmFabric);
        let is_undefined = offer.automatic && !is_vmm && self.board.is_withdrawn(offer);
        assert!(is_right || is_undefined, "wrong bytes behind {offer:?}: {bytes:?}");
        self.board.count(Tally::Checks);
    }

    /// Fails the run on an error that nothing which has happened to `offers` explains.
    #[track_caller]
    pub fn tolerate<T>(&self, result: Result<T>, offers: &[Offer]) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let board = self.board;
        // Midway through a free, the driver refuses the handle but still shows the allocation.
        let met_a_free = |offer: &Offer| {
            let open = match offer.keys[0].kind() {
                Kind::Legacy => "cuIpcOpenMemHandle_v2",
                Kind::PoolFd | Kind::PoolFabric => "cuMemPoolImportPointer",
                Kind::VmmFd | Kind::VmmFabric => return false,
            };
            let is_its_open = matches!(error, Error::Driver { call, .. } if call == open);
            is_its_open && offer.automatic && board.is_withdrawn(offer)
        };
        board.count(match error.kind() {
            ErrorKind::Revoked if offers.iter().any(|it| board.is_withdrawn(it)) => Tally::Revoked,
            ErrorKind::PeerGone if offers.iter().any(|it| board.is_orphaned(it)) => Tally::PeerGone,
            ErrorKind::StaleOverlap if self.plan.frees_unrevoked => return None,
            ErrorKind::Driver if offers.iter().any(met_a_free) => return None,
            ErrorKind::OutOfMemory => Tally::Faults,
            ErrorKind::PeerFailed if error.to_string().contains("OUT_OF_MEMORY") => Tally::Faults,
            _ => panic!("{error:?}, for {offers:?}"),
        });
        None
    }

    fn fork(&mut self) {
        self.reap();
        let (offer, cache) = (self.pick(), self.cache());
        let lifetime = Duration::from_millis(self.rng.u64(..20));
        // SAFETY: the child takes no lock but the allocator's, which `fork` hands over.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let mapped = offer.map(|offer| cache.map(&offer.keys[0], self.device));
            assert!(matches!(mapped, None | Some(Err(Error::Forked))), "{mapped:?}");
            drop((std::mem::take(&mut self.leases), std::mem::take(&mut self.offers)));
            drop((std::mem::take(&mut self.shares), std::mem::take(&mut self.pages)));
            self.copies.abandon();
            std::thread::sleep(lifetime);
            std::process::exit(0);
        }
        assert!(pid > 0, "fork failed");
        self.forked = Some(pid);
        self.board.count(Tally::Forks);
    }

    fn reap(&mut self) {
        let (Some(pid), mut status) = (self.forked.take(), -1) else { return };
        // SAFETY: the pid is that of this thread's child.
        unsafe { libc::waitpid(pid, &mut status, 0) };
        assert_eq!(status, 0, "a forked child failed");
    }
}
