//! Random lists of blocks, compared with copies between plain byte arrays.

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{Block, Kind, Op, Transfer};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use testkit::{Key, MIB, Memory, Process, Shared, Test, World, cache, pattern, tests};

use super::scene::{METHODS, complete, pinned, using};

/// The bytes of each allocation that take part.
const WINDOW: usize = 192 << 10;
/// Allocations on each side.
const AREAS: usize = 4;

pub fn tests() -> Vec<Test> {
    tests![batch_call_matches_the_model, single_copies_match_the_model, kernel_matches_the_model]
}

fn batch_call_matches_the_model() {
    check_random_lists(World::new(), 0, 1);
}

fn single_copies_match_the_model() {
    check_random_lists(World::simulated(&"driver_version=12020".parse().unwrap()), 0, 2);
}

fn kernel_matches_the_model() {
    check_random_lists(World::new(), 1, 3);
}

/// An area, and an offset in it.
type Place = (usize, usize);

#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
struct Move {
    to: Place,
    from: Place,
    len: usize,
}

/// How a block is placed. With no `jump` it continues the last one, on both sides.
#[derive(Clone, Debug)]
struct Step {
    jump: Option<((usize, isize), Place)>,
    len: usize,
}

fn step() -> impl Strategy<Value = Step> {
    let gap = prop_oneof![4 => Just(0), 4 => 0..40isize, 1 => -6000..0isize];
    let offset = prop_oneof![0..WINDOW, (0..WINDOW / 16).prop_map(|i| 16 * i)];
    let jump = proptest::option::weighted(0.6, ((0..AREAS, gap), (0..AREAS, offset)));
    let len = prop_oneof![12 => 0..70usize, 6 => 0..5000usize, 1 => 30_000..70_000usize];
    (jump, len).prop_map(|(jump, len)| Step { jump, len })
}

/// Destinations advance through each area, and now and then step back over earlier ones.
fn lay_out(steps: Vec<Step>) -> Vec<Move> {
    let (mut used, mut area, mut from) = ([0usize; AREAS], 0, (0, 0));
    let place = |Step { jump, len }| {
        if let Some(((next, gap), source)) = jump {
            (area, from) = (next, source);
            used[area] = WINDOW.min(used[area].saturating_add_signed(gap));
        }
        let len = len.min(WINDOW - used[area]).min(WINDOW - from.1);
        let placed = Move { to: (area, used[area]), from, len };
        used[area] += len;
        from.1 += len;
        placed
    };
    steps.into_iter().map(place).collect()
}

/// A window that lies across two chunks.
fn across_chunks() -> Memory {
    let memory = Memory::of_chunks(Kind::VmmFd, 0, &[2 * MIB; 2]);
    Memory { ptr: memory.ptr + 2 * MIB as u64 - 3001, len: WINDOW, ..memory }
}

fn refill(process: &Process, areas: [Memory; AREAS], seed: u64) -> Vec<Vec<u8>> {
    process.run((areas, seed), |(areas, seed)| {
        areas.iter().zip(seed..).for_each(|(area, seed)| _ = area.fill(seed));
    });
    (seed..).take(AREAS).map(|seed| pattern(seed, WINDOW)).collect()
}

fn contents(process: &Process, areas: [Memory; AREAS]) -> [Vec<u8>; AREAS] {
    process.run(areas, |areas| areas.map(|area| area.read(0, WINDOW)))
}

type Job = ([Memory; AREAS], [Key; AREAS], usize, bool, Vec<Move>);

fn transfer((locals, keys, method, is_read, moves): Job) {
    let block = |&Move { to, from, len }| {
        let (local, remote): (Place, Place) = if is_read { (to, from) } else { (from, to) };
        let (local_ptr, key_index) = (locals[local.0].ptr + local.1 as u64, remote.0 as u32);
        Block { local_ptr, remote_offset: remote.1 as u64, len: len as u64, key_index }
    };
    let op = if is_read { Op::Read } else { Op::Write };
    // SAFETY: the memory is never freed.
    let transfer = unsafe { Transfer::prepare(cache(), op, 0, &keys, moves.iter().map(block)) };
    complete(&using(METHODS[method], transfer.unwrap()));
}

fn check_random_lists(world: World, method: usize, seed: u64) {
    let (exporter, importer) = world.pair();
    let shared = exporter.run((), |()| {
        let of = |kind| Memory::new(kind, 0, WINDOW);
        [of(Kind::Legacy), of(Kind::Legacy), of(Kind::PoolFd), across_chunks()]
            .map(|memory| Shared::new(memory, WINDOW))
    });
    let (remotes, keys) = (shared.each_ref().map(|one| one.memory), shared.map(|one| one.key));
    let locals = importer.run((), |()| {
        let of = |kind| Memory::new(kind, 0, WINDOW);
        [of(Kind::Legacy), of(Kind::PoolFd), pinned(WINDOW), across_chunks()]
    });

    let lists = proptest::collection::vec(step(), 0..120).prop_map(lay_out);
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(any::<bool>(), lists), |(is_read, moves)| {
        let (mut local, mut remote) =
            (refill(&importer, locals, 10), refill(&exporter, remotes, 20));
        let (into, source) = if is_read { (&mut local, &remote) } else { (&mut remote, &local) };
        for Move { to, from, len } in moves.iter().copied() {
            into[to.0][to.1..][..len].copy_from_slice(&source[from.0][from.1..][..len]);
        }
        importer.run((locals, keys.clone(), method, is_read, moves), transfer);
        prop_assert!(local == contents(&importer, locals), "the local side differs");
        prop_assert!(remote == contents(&exporter, remotes), "the remote side differs");
        Ok(())
    });
    outcome.unwrap();
}
