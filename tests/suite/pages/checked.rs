//! An engine swaps its pages unannounced, under a checked registration.

use cuda_ipc_cache::{
    ArrayKey, Block, Event, Kind, Layout, LocalArray, LocalPages, Op, PageAxes, Post,
    RegisterOptions, ShareOptions, Shared, Transfer, share,
};
use testkit::{Key, Memory, Process, Test, World, cache, eventually, hold, tests};

use super::steps::*;

pub fn tests() -> Vec<Test> {
    tests![
        each_call_after_a_swap_uses_the_new_pages: VMM,
        each_call_during_sleep_fails_and_the_memory_returns,
        a_lease_keeps_its_pages_until_it_is_used_again,
        a_mapping_on_the_local_side_follows_a_swap,
        old_pages_stay_until_the_work_on_them_is_done,
        a_post_asks_once_and_only_about_what_it_touches,
        a_strided_copy_checks_each_chunk_that_it_reaches,
        a_timeout_covers_the_check,
        a_shares_keys_never_write_to_old_pages,
        only_vmm_memory_is_checked,
    ]
}

fn range(exporter: &Process, kind: Kind, chunks: usize) -> Range {
    exporter.run((kind, chunks), |(kind, chunks)| {
        Range::new(kind, chunks, RegisterOptions::new().checked())
    })
}

fn swap(exporter: &Process, range: &Range, chunk: usize, stamp: u8) {
    exporter.run((range.clone(), chunk, stamp), |(range, chunk, stamp)| range.swap(chunk, stamp));
}

fn each_call_after_a_swap_uses_the_new_pages(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, kind, 1);
    let address = importer.address(&range);

    for (way, stamp) in WAYS.into_iter().zip(2..) {
        swap(&exporter, &range, 0, stamp);
        assert_eq!(importer.stamp(way, &range, 0), Ok(stamp), "{way:?}");
        swap(&exporter, &range, 0, stamp);
        assert_eq!(importer.set_stamp(way, &range, 0, 99), Ok(99), "{way:?}");
        assert_eq!(exporter.run(range.clone(), |range| range.own_stamp(0)), 99, "{way:?}");
    }

    assert_eq!(importer.address(&range), address);
}

fn each_call_during_sleep_fails_and_the_memory_returns() {
    let world = World::new();
    let [exporter, idle, busy, latecomer] =
        ["e", "idle", "busy", "late"].map(|name| world.spawn(name));
    let (machine, range) = (world.machine(), range(&exporter, Kind::VmmFd, 8));
    let addresses = [&idle, &busy].map(|importer| importer.address(&range));
    let before = machine.memory_in_use();

    exporter.run(range.clone(), |range| range.drop_pages());
    for (process, way) in [&busy, &latecomer].into_iter().flat_map(|it| WAYS.map(|way| (it, way))) {
        assert_eq!(process.stamp(way, &range, 3), failure("Suspended"), "{way:?}");
    }
    // Those calls have allocated a little of their own.
    eventually("the pages are free", || machine.memory_in_use() <= before - 6 * CHUNK as u64);
    exporter.run(range.clone(), |range| range.back_all(2));

    for process in [&idle, &busy, &latecomer] {
        assert_eq!(process.stamp(Way::Once, &range, 3), Ok(2));
    }
    assert_eq!([&idle, &busy].map(|importer| importer.address(&range)), addresses);
}

fn a_lease_keeps_its_pages_until_it_is_used_again() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd, 2);
    importer.listen();
    let (lease, ptr) = importer.map_all(&range);

    swap(&exporter, &range, 1, 2);

    importer.run((range, lease, ptr), |(range, lease, ptr)| {
        assert!(matches!(next_event(), Event::PagesChanged { key } if key == range.key.id()));
        assert_eq!(stamp_at(ptr, 1), 1);
        let mut stamp = [0];
        lease.get().read(CHUNK, &mut stamp).unwrap();
        assert_eq!((stamp, stamp_at(ptr, 1)), ([2], 2));
    });
}

fn a_mapping_on_the_local_side_follows_a_swap() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (range, target) = (range(&exporter, Kind::VmmFd, 2), exporter.share(Kind::Legacy, 1));
    let (_lease, ptr) = importer.map_all(&range);
    let transfers = importer.run((target.key.clone(), ptr), |(key, ptr)| {
        let array = ArrayKey::new(&key, Layout::bytes(1).unwrap()).unwrap();
        let layer = LocalArray::new(ptr, Layout::bytes(2 * CHUNK).unwrap()).unwrap();
        let layers = LocalPages::new(0, vec![layer], PageAxes::default()).unwrap();
        let block = Block { local_ptr: ptr + CHUNK as u64, remote_offset: 0, len: 1, key_index: 0 };
        // SAFETY: the lease never ends.
        let prepared = unsafe {
            [
                Transfer::prepare(cache(), Op::Write, 0, &[key], [block]),
                Transfer::prepare_pages(cache(), Op::Write, &[array], &layers, &[CHUNK], &[0]),
            ]
        };
        hold(prepared.map(Result::unwrap))
    });
    let write = |way: usize| {
        let outcome = importer.run(
            (transfers, way, target.key.clone(), ptr),
            |(transfers, way, key, ptr)| {
                kind_of(match transfers.get().get(way) {
                    Some(transfer) => post(transfer),
                    // SAFETY: as above.
                    None => unsafe {
                        cache().write(&key, 0, ptr + CHUNK as u64, Post::now(), PATIENTLY)
                    },
                })
            },
        );
        outcome.map(|()| exporter.run(target.memory, |memory| memory.read(0, 1)[0]))
    };

    for (way, stamp) in (0..3).zip(2..) {
        swap(&exporter, &range, 1, stamp);
        assert_eq!(write(way), Ok(stamp), "way {way}");
    }
    exporter.run(range, |range| range.drop_pages());
    assert_eq!(write(0), failure("Suspended"));
}

fn old_pages_stay_until_the_work_on_them_is_done() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd, 1);
    let (local, transfer) = importer.run(range.clone(), |range| {
        let local = Memory::new(Kind::Legacy, 0, 1);
        (local, hold(prepare(Op::Read, &range.key, local, 0).unwrap()))
    });
    importer.controls().pause_streams();
    importer.run(transfer, |it| it.get().post(Post::now()).unwrap());

    swap(&exporter, &range, 0, 2);
    let map = importer
        .run(range.key.clone(), |key| kind_of(cache().map_within(&key, 0, 10 * BRIEFLY)).map(drop));
    assert_eq!(map, failure("Timeout"));
    importer.controls().resume_streams();

    importer.run(transfer, |it| it.get().wait(PATIENTLY).unwrap());
    assert_eq!(importer.run(local, |local| local.read(0, 1)), [1]);
    assert_eq!(importer.stamp(Way::Map, &range, 0), Ok(2));
}

fn a_post_asks_once_and_only_about_what_it_touches() {
    const IDENTIFY: &str = "cuPointerGetAttributes";
    let world = World::new();
    let (exporter, importer) = world.pair();
    let keys = Vec::from_iter((0..10).map(|_| range(&exporter, Kind::VmmFd, 20).key));
    let transfer = importer.run(keys, |keys: Vec<Key>| {
        let local = Memory::new(Kind::Legacy, 0, 10);
        let block = |at| Block {
            local_ptr: local.ptr + at,
            remote_offset: at * CHUNK as u64,
            len: 1,
            key_index: at as u32,
        };
        // SAFETY: local memory is never freed.
        hold(unsafe { Transfer::prepare(cache(), Op::Read, 0, &keys, (0..10).map(block)) }.unwrap())
    });

    exporter.controls().record(true);
    // Now and then the sweep adds its own queries.
    eventually("a post costs one query for each chunk", || {
        exporter.controls().clear_calls();
        importer.run(transfer, |it| post(&it.get()).unwrap());
        exporter.controls().count(IDENTIFY) == 10
    });
}

fn a_strided_copy_checks_each_chunk_that_it_reaches() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let range = range(&exporter, Kind::VmmFd, 7);
    importer.address(&range);

    exporter.run(range.clone(), |range| {
        [0, 3, 6].into_iter().for_each(|chunk| range.swap(chunk, chunk as u8 + 10));
        [1, 5].into_iter().for_each(|chunk| range.memory.unmap(chunk * CHUNK, CHUNK));
    });

    let read = |step: i64| {
        importer.run((range.key.clone(), step), |(key, step)| {
            let (byte, memory) =
                (Layout::bytes(1).unwrap().dtype(), Memory::new(Kind::Legacy, 0, 3));
            let every = Layout::with_strides(byte, &[3], &[step * CHUNK as i64]).unwrap();
            let key = ArrayKey::within(Some(&key), 0, every).unwrap();
            let local = LocalArray::new(memory.ptr, Layout::new(byte, &[3]).unwrap()).unwrap();
            // SAFETY: local memory is never freed.
            let transfer =
                unsafe { Transfer::prepare_arrays(cache(), Op::Read, 0, [(&key, &local)]) };
            kind_of(post(&transfer.unwrap())).map(|()| memory.read(0, 3))
        })
    };
    assert_eq!(read(-3), Ok(vec![16, 13, 10]));
    assert_eq!(read(1), failure("Suspended"));
}

fn a_timeout_covers_the_check() {
    let world = World::new();
    let (exporter, importer) =
        (world.spawn("exporter"), world.process("importer").set("PEER_TIMEOUT", "inf").spawn());
    let range = range(&exporter, Kind::VmmFd, 1);
    importer.address(&range);

    exporter.stop();
    importer.run(range.clone(), |range| {
        let (key, local) = (range.key_to(0), Memory::new(Kind::Legacy, 0, 1));
        let transfer = prepare(Op::Read, &key, local, 0).unwrap();
        // SAFETY: local memory is never freed.
        let read = unsafe { cache().read(&key, 0, local.ptr, Post::now(), BRIEFLY) };
        let (map, post) = (
            cache().map_within(&key, 0, BRIEFLY),
            transfer.post(Post::now().check_within(BRIEFLY)),
        );
        assert_eq!([read, map.map(drop), post].map(kind_of), ["Timeout"; 3].map(failure));
        cache().trim().unwrap();
        let maps_again = transfer.post(Post::now().check_within(BRIEFLY));
        assert_eq!(kind_of(maps_again), failure("Timeout"));
    });
    exporter.signal(libc::SIGCONT);

    assert_eq!(importer.stamp(Way::Once, &range, 0), Ok(1));
}

fn a_shares_keys_never_write_to_old_pages() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (memory, bytes) = exporter.run((), |()| {
        let memory = Memory::new(Kind::VmmFd, 0, CHUNK);
        // SAFETY: the addresses stay reserved.
        let shared = unsafe { share(&[(memory.ptr, 1)], ShareOptions::new().checked(), ()) };
        (memory, shared.unwrap().to_bytes().unwrap())
    });
    let lease = importer.run(bytes, |bytes| {
        let shared = Shared::from_bytes(&bytes).unwrap();
        let key = shared.keys(PATIENTLY).unwrap().remove(0).unwrap();
        hold((cache().map(&key, 0).unwrap(), shared))
    });

    exporter.run(memory, |memory| (memory.unmap(0, CHUNK), back(memory, 0, 2)).1);

    for _ in 0..2 {
        assert_eq!(
            importer.run(lease, |it| kind_of(it.get().0.write(0, &[9]))),
            failure("Revoked")
        );
    }
}

fn only_vmm_memory_is_checked() {
    let world = World::new();
    let checked = world.spawn("exporter").run((), |()| {
        let options = RegisterOptions::new().checked().elastic();
        [Kind::Legacy, Kind::VmmFd]
            .map(|kind| Range::of(Memory::new(kind, 0, CHUNK), options).key.is_checked())
    });
    assert_eq!(checked, [false, true]);
}
