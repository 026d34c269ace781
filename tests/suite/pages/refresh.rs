//! An elastic cache swaps, adds and unmaps chunks, and says so.

use cuda_ipc_cache::{Kind, RegisterOptions, collect, refresh_all};
use testkit::{Memory, Process, Test, World, cache, eventually, tests};

use super::steps::*;

const OUT_OF_MEMORY: i32 = 2;

pub fn tests() -> Vec<Test> {
    tests![
        a_lease_shows_the_new_chunk_once_refresh_returns: VMM,
        a_refresh_costs_calls_for_its_own_chunks_only,
        an_elastic_range_grows_and_shrinks: VMM,
        another_gpu_of_the_exporters_own_reaches_the_new_chunk,
        a_chunk_that_is_swapped_on_its_way_is_fetched_again: VMM,
        chunks_may_be_split_and_joined,
        a_sweep_between_the_swap_and_the_refresh_ends_nothing,
        an_import_follows_after_the_key_that_opened_it_has_ended,
        a_chunk_that_cannot_be_mapped_now_is_mapped_at_its_next_use,
        a_refresh_fails_if_a_lease_cannot_have_the_new_chunk,
        a_refresh_waits_for_a_call_that_is_mapping_the_new_chunk,
        threads_that_register_at_once_share_one_record_of_the_chunks,
        a_new_registration_does_not_follow_because_an_old_one_did,
        a_refresh_names_a_stopped_importer_and_bad_bounds,
    ]
}

fn range(exporter: &Process, kind: Kind, chunks: usize) -> Range {
    exporter.run((kind, chunks), |(kind, chunks)| Range::new(kind, chunks, RegisterOptions::new()))
}

fn swap_and_tell(exporter: &Process, range: &Range, chunk: usize, stamp: u8) {
    exporter.run((range.clone(), chunk, stamp), |(range, chunk, stamp)| {
        range.swap(chunk, stamp);
        range.refresh(chunk);
    });
}

fn stamps(importer: &Process, ptr: u64, count: usize) -> Vec<u8> {
    importer
        .run((ptr, count), |(ptr, count)| (0..count).map(|chunk| stamp_at(ptr, chunk)).collect())
}

fn a_lease_shows_the_new_chunk_once_refresh_returns(kind: Kind) {
    let world = World::new();
    let [exporter, importer, latecomer] = ["e", "importer", "late"].map(|name| world.spawn(name));
    let range = range(&exporter, kind, 3);
    let (lease, ptr) = importer.map_all(&range);

    swap_and_tell(&exporter, &range, 1, 2);
    assert_eq!(stamps(&importer, ptr, 3), [1, 2, 1]);
    swap_and_tell(&exporter, &range, 0, 3);

    assert_eq!(stamps(&importer, ptr, 3), [3, 2, 1]);
    assert!(!importer.run(lease, |lease| lease.get().needs_check()));
    assert_eq!(stamps(&latecomer, latecomer.map_all(&range).1, 3), [3, 2, 1]);
}

fn a_refresh_costs_calls_for_its_own_chunks_only() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (machine, range) = (world.machine(), range(&exporter, Kind::VmmFd, 200));
    importer.map_all(&range);
    let before = machine.memory_in_use();
    [&exporter, &importer].iter().for_each(|it| it.controls().record(true));

    swap_and_tell(&exporter, &range, 77, 2);

    let count = |symbol| importer.controls().count(symbol);
    assert_eq!(["cuMemUnmap", "cuMemMap", "cuMemSetAccess"].map(count), [1; 3]);
    assert_eq!(exporter.controls().count("cuMemExportToShareableHandle"), 1);
    assert_eq!(machine.memory_in_use(), before);
}

fn an_elastic_range_grows_and_shrinks(kind: Kind) {
    let world = World::new();
    let [exporter, importer, latecomer] = ["e", "importer", "late"].map(|name| world.spawn(name));
    let range = exporter.run(kind, |kind| {
        let memory = Memory::reserve(kind, 0, 64 * CHUNK);
        [0, 40].into_iter().for_each(|chunk| back(memory, chunk, 1));
        Range::of(memory, RegisterOptions::new().elastic())
    });
    let (lease, ptr) = importer.map_all(&range);
    let copies = [Way::Once, Way::Transfer, Way::Queue];
    let read = |process: &Process, chunk| copies.map(|way| process.stamp(way, &range, chunk));
    assert_eq!(read(&importer, 40), [1; 3].map(Ok));
    assert_eq!(read(&importer, 63), ["Suspended"; 3].map(failure));

    exporter.run(range.clone(), |range| {
        back(range.memory, 63, 4);
        [0, 40].into_iter().for_each(|chunk| range.memory.unmap(chunk * CHUNK, CHUNK));
        let registration = range.registration.get();
        refresh_all([0, 40, 63].map(|chunk| (&*registration, chunk * CHUNK, CHUNK)), PATIENTLY)
            .unwrap();
    });

    assert_eq!(importer.run(ptr, |ptr| stamp_at(ptr, 63)), 4);
    assert_eq!(importer.run(lease, |it| kind_of(it.get().read(0, &mut [0]))), failure("Suspended"));
    for process in [&importer, &latecomer, &exporter] {
        assert_eq!(read(process, 63), [4; 3].map(Ok));
        assert_eq!(read(process, 40), ["Suspended"; 3].map(failure));
    }
}

fn another_gpu_of_the_exporters_own_reaches_the_new_chunk() {
    let world = World::new();
    world.need_gpus(2);
    world.spawn("exporter").run((), |()| {
        let options = [RegisterOptions::new(), RegisterOptions::new().checked()];
        let ranges = options.map(|options| Range::new(Kind::VmmFd, 2, options));
        let leases = ranges.each_ref().map(|range| cache().map(&range.key, 1).unwrap());
        ranges.iter().for_each(|range| range.swap(1, 2));
        ranges[0].refresh(1);
        leases[1].check_pages(CHUNK + 8, 1, PATIENTLY).unwrap();
        for lease in leases {
            let on_other = Memory { ptr: lease.ptr(), device: 1, ..ranges[0].memory };
            assert_eq!(on_other.read(CHUNK, 1), [2]);
        }
    });
}

fn a_chunk_that_is_swapped_on_its_way_is_fetched_again(kind: Kind) {
    const IMPORT: &str = "cuMemImportFromShareableHandle";
    let world = World::new();
    let (exporter, importer) = world.pair();
    let checked = |kind| Range::new(kind, 3, RegisterOptions::new().checked());
    let range = exporter.run(kind, checked);
    importer.controls().hang(IMPORT);
    let mapping = importer.start(range.key.clone(), |key| cache().map(&key, 0).map(drop).unwrap());
    eventually("it has the old handle", || importer.controls().hung_threads(IMPORT) == 1);

    exporter.run(range.clone(), |range| range.swap(1, 2));
    importer.controls().release(IMPORT);
    mapping.wait();
    assert_eq!(importer.stamp(Way::Map, &range, 1), Ok(2));
}

fn chunks_may_be_split_and_joined() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = exporter.run((), |()| {
        Range::of(Memory::of_chunks(Kind::VmmFd, 0, &[2 * CHUNK; 3]), RegisterOptions::new())
    });
    let (_lease, ptr) = importer.map_all(&range);

    exporter.run(range, |range| {
        range.drop_pages();
        [(0, 1), (1, 2), (3, 2), (5, 1)]
            .into_iter()
            .for_each(|(at, len)| range.memory.map_chunk(at * CHUNK, len * CHUNK));
        (0..6).for_each(|chunk| range.memory.write(chunk * CHUNK, &[chunk as u8 + 10]));
        // The new chunks tie the rest to this one.
        range.refresh(3);
    });

    assert_eq!(stamps(&importer, ptr, 6), [10, 11, 12, 13, 14, 15]);
}

fn a_sweep_between_the_swap_and_the_refresh_ends_nothing() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd, 3);
    let (lease, ptr) = importer.map_all(&range);

    exporter.run(range.clone(), |range| range.swap(1, 2));
    eventually("the sweep has seen it", || importer.run(lease, |it| it.get().needs_check()));
    assert_eq!(stamps(&importer, ptr, 3), [1, 1, 1], "a lease holds until the exporter tells");
    exporter.run(range, |range| (assert_eq!(collect().unwrap(), 0), range.refresh(1)).1);

    assert_eq!(stamps(&importer, ptr, 3), [1, 2, 1]);
}

fn an_import_follows_after_the_key_that_opened_it_has_ended() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let first = range(&exporter, Kind::VmmFd, 2);
    let second = exporter.run(first.memory, |memory| Range::of(memory, RegisterOptions::new()));
    importer.address(&first);
    let (_lease, ptr) = importer.map_all(&second);

    exporter.release(first.registration);
    swap_and_tell(&exporter, &second, 0, 2);

    assert_eq!(stamps(&importer, ptr, 2), [2, 1]);
    assert_eq!(importer.run((), |()| cache().stats().unwrap().total.opens), 1);
}

fn a_refresh_names_a_stopped_importer_and_bad_bounds() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd, 2);
    let (_lease, ptr) = importer.map_all(&range);
    let refresh = |offset: usize| {
        exporter.run((range.registration, offset), |(it, offset)| {
            refresh_all([(&*it.get(), offset, CHUNK)], BRIEFLY).unwrap_err().to_string()
        })
    };

    importer.stop();
    exporter.run(range.clone(), |range| range.swap(1, 2));
    assert!(refresh(CHUNK).contains(&importer.pid().to_string()));
    assert!(refresh(CHUNK + 1).contains("do not fit"));
    importer.signal(libc::SIGCONT);
    exporter.run(range.clone(), |range| range.refresh(1));

    assert_eq!(stamps(&importer, ptr, 2), [1, 2]);
}

fn a_chunk_that_cannot_be_mapped_now_is_mapped_at_its_next_use() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd, 2);
    let address = importer.address(&range);

    importer.controls().fail_from("cuMemMap", 1, OUT_OF_MEMORY);
    swap_and_tell(&exporter, &range, 1, 2);
    assert_eq!(importer.stamp(Way::Once, &range, 1), failure("OutOfMemory"));
    assert_eq!(importer.stamp(Way::Once, &range, 0), Ok(1));
    importer.controls().clear_failures();

    assert_eq!((importer.stamp(Way::Once, &range, 1), importer.address(&range)), (Ok(2), address));
}

fn a_refresh_fails_if_a_lease_cannot_have_the_new_chunk() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd, 2);
    let (_lease, ptr) = importer.map_all(&range);

    importer.controls().fail_from("cuMemMap", 1, OUT_OF_MEMORY);
    let error = exporter.run(range.clone(), |range| {
        range.swap(1, 2);
        range.registration.get().refresh(CHUNK, CHUNK).unwrap_err().to_string()
    });
    assert!(error.contains("new pages") && error.contains("OUT_OF_MEMORY"), "{error}");
    importer.controls().clear_failures();
    exporter.run(range, |range| range.refresh(1));

    assert_eq!(stamps(&importer, ptr, 2), [1, 2]);
}

fn a_refresh_waits_for_a_call_that_is_mapping_the_new_chunk() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = exporter.run((), |()| Range::new(Kind::VmmFd, 1, RegisterOptions::new().checked()));
    let (_lease, ptr) = importer.map_all(&range);
    exporter.run(range.clone(), |range| range.swap(0, 2));
    importer.controls().hang("cuMemMap");
    let mapping = importer.start(range.key.clone(), |key| cache().map(&key, 0).map(drop).unwrap());
    eventually("the old chunk is gone", || importer.controls().hung_threads("cuMemMap") == 1);

    let early = exporter.run(range.clone(), |range| {
        kind_of(refresh_all([(&*range.registration.get(), 0, CHUNK)], BRIEFLY))
    });
    assert!(early.is_err(), "the lease has no pages yet");
    importer.controls().release("cuMemMap");
    exporter.run(range, |range| range.refresh(0));

    assert_eq!(stamps(&importer, ptr, 1), [2]);
    mapping.wait();
}

fn threads_that_register_at_once_share_one_record_of_the_chunks() {
    // The first registration of a process makes this call between its two looks at the table.
    const BETWEEN: &str = "cuDeviceGetUuid_v2";
    let world = World::new();
    let (exporter, importer) = world.pair();
    let memory = exporter.run((), |()| {
        let memory = Memory::reserve(Kind::VmmFd, 0, CHUNK);
        back(memory, 0, 1);
        memory
    });
    exporter.controls().hang(BETWEEN);
    let racing =
        [(); 2].map(|()| exporter.start(memory, |it| Range::of(it, RegisterOptions::new())));
    eventually("both are registering", || exporter.controls().hung_threads(BETWEEN) == 2);
    exporter.controls().release(BETWEEN);
    let ranges = racing.map(|range| range.wait());
    let (_lease, ptr) = importer.map_all(&ranges[0]);

    importer.controls().record(true);

    for (range, stamp) in ranges.iter().zip(2..) {
        swap_and_tell(&exporter, range, 0, stamp);
        assert_eq!(stamps(&importer, ptr, 1), [stamp]);
        assert_eq!(exporter.run((), |()| collect().unwrap()), 0);
        importer.map_all(range);
    }
    // A second record would find each swap again.
    assert_eq!(importer.controls().count("cuMemMap"), 2);
}

fn a_new_registration_does_not_follow_because_an_old_one_did() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = exporter.run((), |()| {
        let old = Range::new(Kind::VmmFd, 1, RegisterOptions::new().checked());
        drop(old.registration.take());
        let new = Range::of(old.memory, RegisterOptions::new());
        new.swap(0, 2);
        new
    });
    assert_eq!(importer.fails_to_map(&range.key).0, "Revoked");
}
