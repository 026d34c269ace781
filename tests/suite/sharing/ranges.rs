//! Ranges inside allocations, and across VMM chunks.

use cuda_ipc_cache::{Error, Kind, Unshareable};
use testkit::{
    Key, MIB, Memory, Process, Test, World, cache, eventually, is_real, open_fds, pattern, tests,
};

use super::steps::*;

const CHUNK: usize = 2 * MIB;

pub fn tests() -> Vec<Test> {
    tests![
        two_tensors_in_one_allocation_share_one_open: Kind::ALL,
        slices_show_their_own_bytes_and_are_hits: Kind::ALL,
        small_neighbours_open_and_close_independently: BY_ADDRESS,
        a_range_across_unequal_chunks_is_one_pointer: VMM,
        a_hole_in_the_range_is_refused_at_register: VMM,
        more_chunks_than_the_fd_limit_map_without_root: VMM,
        only_the_shared_extent_of_a_huge_reservation_is_reserved: VMM,
    ]
}

fn two_tensors_in_one_allocation_share_one_open(kind: Kind) {
    on_each_side(&["one_close_unmaps_all", "legacy_capable_reads_false"], |world| {
        let (exporter, importer) = recorded_pair(world);
        let keys = exporter.run(kind, |kind| {
            let memory = Memory::new(kind, 0, 2 * MIB).fill(1);
            (key_to(memory, 0, 1000), key_to(memory, MIB + 8, 3000))
        });
        importer.run(keys, |(first, second)| {
            let bytes = pattern(1, 2 * MIB);
            let second = cache().map(&second, 0).unwrap();
            assert!(bytes_of(&second) == bytes[MIB + 8..][..3000]);
            assert!(bytes_behind(&first) == bytes[..1000]);

            assert_eq!(cache().trim().unwrap().closed, 1);
            assert!(bytes_of(&second) == bytes[MIB + 8..][..3000]);
        });
        assert_opens(&importer, kind, 1);
    });
}

fn slices_show_their_own_bytes_and_are_hits(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, 5000);
    let slice = Key(shared.key.slice(1000, 3000).unwrap());
    importer.run((shared.clone(), slice), |(shared, slice)| {
        let bytes = pattern(shared.seed, 5000);
        assert!(bytes_behind(&slice) == bytes[1000..4000]);
        assert!(bytes_behind(&shared.key) == bytes);
        assert!(bytes_behind(&shared.key.slice(5000, 0).unwrap()).is_empty());

        let inner = cache().map(&slice.slice(7, 3).unwrap(), 0).unwrap();
        inner.write(0, b"new").unwrap();
        assert!(matches!(inner.write(1, b"new"), Err(Error::OutOfRange { available: 3, .. })));
        assert!(matches!(inner.read(usize::MAX, &mut [0]), Err(Error::OutOfRange { .. })));
        let total = totals(cache());
        assert_eq!((total.regions, total.misses, total.hits), (1, 1, 3));
    });
    assert_eq!(exporter.run(shared.memory, |memory| memory.read(1007, 3)), b"new");
}

fn small_neighbours_open_and_close_independently(kind: Kind) {
    on_each_side(&["one_close_unmaps_all", "identical_handles"], |world| {
        let (exporter, importer) = world.pair();
        let (first, second) = (exporter.share(kind, 4096), exporter.share(kind, 4096));
        importer.read(&first);
        let lease = importer.lease(&second);
        exporter.revoke_and_free(&first);
        importer.run((second, lease), |(second, lease)| second.check(&lease.take()));
        world.assert_no_early_free();
    });
}

fn a_range_across_unequal_chunks_is_one_pointer(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let key = exporter.run(kind, |kind| {
        let memory = Memory::of_chunks(kind, 0, &[2 * MIB, 20 * MIB, 2 * MIB]).fill(1);
        key_to(memory, MIB + 1, 22 * MIB)
    });
    importer.run(key, |key| {
        assert!(bytes_behind(&key) == pattern(1, 24 * MIB)[MIB + 1..][..22 * MIB]);
    });
}

fn a_hole_in_the_range_is_refused_at_register(kind: Kind) {
    World::new().spawn("exporter").run(kind, |kind| {
        let memory = Memory::reserve(kind, 0, 3 * CHUNK);
        memory.map_chunk(0, CHUNK);
        memory.map_chunk(2 * CHUNK, CHUNK);
        let error = register(memory.ptr + 100, 2 * CHUNK).unwrap_err();
        let Error::NotShareable { ptr, cause: Unshareable::Hole } = error else {
            panic!("{error}")
        };
        assert_eq!(ptr, memory.ptr + CHUNK as u64);

        memory.map_chunk(CHUNK, CHUNK);
        register(memory.ptr + 100, 2 * CHUNK).unwrap();
    });
}

/// Root is exempt from the limit on fds in flight.
fn give_up_root_and_fds(process: &Process) {
    process.run((), |()| {
        const NOBODY: u32 = 65534;
        // Loaded first, because the new user may have no right to read it.
        testkit::symbol("cuInit");
        let limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
        // SAFETY: the only pointer is to a local.
        unsafe {
            assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
            if libc::geteuid() == 0 {
                assert_eq!((libc::setgid(NOBODY), libc::setuid(NOBODY)), (0, 0));
                // Gives the process its own /proc back.
                libc::prctl(libc::PR_SET_DUMPABLE, 1);
            }
        }
    });
}

fn more_chunks_than_the_fd_limit_map_without_root(kind: Kind) {
    const CHUNKS: usize = 4096;
    let world = World::new();
    let (exporter, importer) = world.pair();
    let both = [&exporter, &importer];
    both.into_iter().for_each(give_up_root_and_fds);
    // The link's own fds stay, so it is made first.
    importer.read(&exporter.share(Kind::Legacy, 1));
    let fds = || both.map(|process| process.run((), |()| open_fds()));
    let before = fds();

    let key = exporter.run(kind, |kind| {
        let memory = Memory::of_chunks(kind, 0, &[CHUNK; CHUNKS]);
        (0..CHUNKS).step_by(13).for_each(|chunk| memory.write(chunk * CHUNK, &chunk.to_le_bytes()));
        key_to(memory, 0, memory.len)
    });
    importer.run(key, |key| {
        for chunk in (0..CHUNKS).step_by(13) {
            assert_eq!(bytes_behind(&key.slice(chunk * CHUNK, 8).unwrap()), chunk.to_le_bytes());
        }
    });
    eventually("both have the fds that they began with", || {
        fds().into_iter().zip(before).all(|(now, before)| now <= before)
    });
}

fn only_the_shared_extent_of_a_huge_reservation_is_reserved(kind: Kind) {
    const IMPORTS: usize = 1000;
    let world = World::new();
    let (exporter, importer) = world.pair();
    let keys: Vec<Key> = exporter.run(kind, |kind| {
        let memory = Memory::reserve(kind, 0, 256 << 30);
        (0..IMPORTS).for_each(|i| memory.map_chunk(i * CHUNK, CHUNK));
        memory.write((IMPORTS - 1) * CHUNK + 64, b"the last");
        (0..IMPORTS).map(|i| key_to(memory, i * CHUNK + 64, 8)).collect()
    });
    importer.run(keys, |keys| {
        cache().prefetch(keys.iter().map(|key| &key.0), 0).unwrap();
        assert_eq!(totals(cache()).bytes, (IMPORTS * CHUNK) as u64);
        assert_eq!(bytes_behind(&keys[IMPORTS - 1]), b"the last");
    });
    if !is_real() {
        assert_eq!(importer.controls().resources().reserved_bytes, (IMPORTS * CHUNK) as u64);
    }
}
