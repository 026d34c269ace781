//! Starts the processes, disturbs and kills them, and looks for leaks at the end.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use cuda_ipc_cache::{DriverCode, cancel_unopened, reclaim};
use fastrand::Rng;
use testkit::{Ending, Held, PATIENCE, Process, World, cache, eventually, open_fds};

use super::actor::{self, Threads};
use super::board::{Board, Tally};
use super::{Plan, THREADS, allocator};

/// Calls that fail at random. Those that give something back are left out: their failure is a leak.
const FAULTY: [&str; 23] = [
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2",
    "cuMemGetAddressRange_v2",
    "cuPointerGetAttributes",
    "cuMemCreate",
    "cuMemAlloc_v2",
    "cuMemRetainAllocationHandle",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuMemAddressReserve",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemPoolExportToShareableHandle",
    "cuMemPoolExportPointer",
    "cuMemPoolImportFromShareableHandle",
    "cuMemPoolImportPointer",
    "cuMemPoolSetAccess",
    "cuStreamCreate",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventQuery",
    "cuMemcpyBatchAsync_v2",
    "cuLaunchKernel",
];

struct Run<'a> {
    world: &'a World,
    plan: Plan,
    board: &'static Board,
    rng: Rng,
    /// Each thread's count of operations, and when that last changed.
    progress: Vec<(u64, Instant)>,
}

pub fn run(world: &World, plan: Plan) {
    let (start, board) = (Instant::now(), Board::open(&world.dir().join("board")));
    println!("{plan:?}");
    let progress = vec![(0, start); plan.processes * THREADS];
    let mut run = Run { world, plan, board, rng: Rng::with_seed(plan.seed), progress };
    let mut seats: Vec<_> = (0..plan.processes).map(|seat| run.seat(seat)).collect();

    let stretch = (plan.operations / (plan.kills + 1)).max(1);
    for kill in 0..plan.kills {
        let due = kill * stretch + run.rng.u64(stretch / 2..=stretch + stretch / 2);
        run.go_on_until(&seats, |run| run.operations() >= due);
        let seat = run.rng.usize(..seats.len());
        board.lives[seat].fetch_add(1, SeqCst);
        let ending = without_lost_copies(seats[seat].0.kill());
        let was_well = ending.status.signal() == Some(libc::SIGKILL) && ending.stderr.is_empty();
        assert!(was_well, "{}: {}", ending.status, ending.stderr);
        run.check_driver();
        seats[seat] = run.seat(seat);
    }
    let is_due = |tally| plan.kills > 0 || !matches!(tally, Tally::PeerGone);
    let has_done_all = || Tally::ALL.iter().copied().all(|it| !is_due(it) || board.total(it) > 0);
    run.go_on_until(&seats, |run| {
        assert!(run.operations() < 100_000 + 10 * plan.operations || has_done_all());
        run.operations() >= plan.operations && has_done_all()
    });

    board.stop.store(true, SeqCst);
    run.check_for_leaks(&seats);
    let tallies = Tally::ALL.iter().map(|tally| format!("{tally:?} {}", board.total(*tally)));
    let tallies = Vec::from_iter(tallies).join(", ");
    let (operations, time) = (run.operations(), start.elapsed());
    println!("{operations} operations and {} kills in {time:.1?}: {tallies}", plan.kills);
}

/// A copy of a share that died with its holder is rightly warned of.
fn without_lost_copies(mut ending: Ending) -> Ending {
    let is_other = |line: &str| !line.contains("nobody has opened");
    ending.stderr = ending.stderr.lines().filter(|line| is_other(line)).collect();
    ending.logs.retain(|line| is_other(line));
    ending
}

impl Run<'_> {
    fn seat(&mut self, seat: usize) -> (Process, Held<Threads>) {
        let mut spawn = self.world.process(&format!("seat {seat}")).set("PEER_TIMEOUT", "50s");
        if self.rng.u8(..8) == 0 {
            spawn = spawn.set("MAX_REGIONS", self.rng.usize(..32).to_string());
        }
        let process = spawn.spawn();
        process.controls().clear_failures();
        let board = self.world.dir().join("board").to_str().unwrap().to_owned();
        let threads = process.run((self.plan, board, seat, self.rng.u64(..)), actor::start);
        let chance = self.rng.choice([0.002, 0.01, 0.05]).unwrap();
        let code = DriverCode::OUT_OF_MEMORY.0;
        process.controls().fail_randomly(&FAULTY, chance, code, self.rng.u64(..));
        (process, threads)
    }

    fn operations(&self) -> u64 {
        self.board.operations.iter().map(|count| count.load(Relaxed)).sum()
    }

    fn go_on_until(&mut self, seats: &[(Process, Held<Threads>)], done: impl Fn(&Self) -> bool) {
        // A generator of its own, since the number of rounds depends on the machine.
        let mut rng = self.rng.fork();
        while !done(self) {
            // Work that stays queued for a while meets more revocations and evictions.
            let held_up = seats.get(rng.usize(..4 * seats.len())).map(|seat| seat.0.controls());
            held_up.inspect(|controls| controls.pause_streams());
            std::thread::sleep(Duration::from_micros(rng.u64(500..4000)));
            held_up.inspect(|controls| controls.resume_streams());
            for (process, _) in seats {
                assert!(!process.has_ended(), "{}", process.wait().stderr);
            }
            for (thread, (count, since)) in self.progress.iter_mut().enumerate() {
                let now = self.board.operations[thread].load(Relaxed);
                if std::mem::replace(count, now) != now {
                    *since = Instant::now();
                }
                assert!(since.elapsed() < PATIENCE, "thread {thread} hangs");
            }
        }
    }

    fn check_driver(&self) {
        assert_eq!(self.world.machine().violations(), [""; 0]);
        if !self.plan.frees_unrevoked {
            self.world.assert_no_early_free();
        }
    }

    /// Only the copies that were lost in a kill have to be cancelled.
    fn check_blocks_come_back(&self, processes: &[&Process]) {
        // The one that it took, the one that it made, and the one that was in its slot.
        let lost = 3 * self.board.with_copies.load(SeqCst);
        let unopened = |it: &&Process| it.run((), |()| cache().stats().unwrap().shares.unopened);
        eventually("every other copy is given up", || {
            processes.iter().map(unopened).sum::<u64>() <= lost
        });
        for process in processes {
            process.run((), |()| cancel_unopened(Duration::ZERO).map(drop).unwrap());
        }
        for process in processes {
            eventually("every block is free", || process.run((), allocator::blocks_in_use) == 0);
            process.run((), |()| {
                eventually("no share is left", || cache().stats().unwrap().shares.live == 0);
                reclaim(PATIENCE / 2).unwrap();
                allocator::empty_cache();
            });
        }
    }

    /// Every exporter takes back what it has offered, and no importer is asked to close anything.
    fn check_for_leaks(&self, seats: &[(Process, Held<Threads>)]) {
        let finishing = Vec::from_iter(seats.iter().map(|(it, held)| it.start(*held, actor::join)));
        let fds_at_start = Vec::from_iter(finishing.into_iter().map(|pending| pending.wait()));
        seats.iter().for_each(|(process, _)| process.controls().clear_failures());
        self.check_blocks_come_back(&Vec::from_iter(seats.iter().map(|(process, _)| process)));
        for ((process, _), fds) in seats.iter().zip(fds_at_start) {
            process.eventually_maps_nothing();
            eventually("all that was mapped or allocated is given back", || {
                let has = process.controls().resources();
                has.vmm_mappings + has.imported_pool_pointers + has.allocations == 0
            });
            let links = 2 * (seats.len() - 1);
            eventually("only the links to living peers are left", || {
                process.run((), |()| open_fds()) <= fds + links
            });
        }
        eventually("no memory is in use", || self.world.machine().memory_in_use() == 0);
        self.check_driver();
        for (process, _) in seats {
            without_lost_copies(process.return_from_main(0)).assert_silent(0);
        }
    }
}
