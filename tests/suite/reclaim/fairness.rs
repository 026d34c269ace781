//! One slow peer, one stuck call or one crowd holds up nobody else, and a timeout means what it says.

use std::time::Duration;

use cuda_ipc_cache::{Error, ErrorKind, Kind, RegisterOptions, Registration, revoke_all};
use testkit::cuda::Access;
use testkit::{Key, MIB, Memory, Shared, Test, World, cache, cu, eventually, hold, tests};

use super::raw_socket::{self as raw, RawSocket};
use super::steps::{BRIEFLY, LEN, PATIENTLY, Steps};

pub fn tests() -> Vec<Test> {
    tests![
        a_crowd_of_misses_repeats_hardly_any_export,
        maps_pending_on_a_stopped_peer_hold_up_no_other,
        hung_exports_hold_up_no_other_importer_and_no_other_gpu,
        requests_that_must_be_repeated_keep_their_turn,
        a_timeout_covers_the_whole_map_and_names_the_process,
        a_timeout_covers_the_drivers_part_of_a_map,
        drops_in_a_row_share_one_wait,
        revoke_all_says_which_registrations_are_held,
        an_exporter_cannot_end_another_exporters_keys,
    ]
}

fn a_crowd_of_misses_repeats_hardly_any_export() {
    const THREADS: usize = 192;
    const CHUNKS: usize = 100;
    const EXPORT: &str = "cuMemExportToShareableHandle";
    let world = World::new();
    world.machine();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").under(&["prlimit", "--nofile=256"]).spawn();
    let keys: Vec<Key> = exporter.run((), |()| {
        // One chunk stands behind all of each range, which keeps the simulator's tables small.
        let register = |_| {
            let (memory, mut chunk) = (Memory::reserve(Kind::VmmFd, 0, CHUNKS * 2 * MIB), 0u64);
            memory.map_chunk(0, 2 * MIB);
            cu!(cuMemRetainAllocationHandle(&mut chunk, memory.ptr));
            for at in 1..CHUNKS {
                cu!(cuMemMap(memory.ptr + (at * 2 * MIB) as u64, 2 * MIB, 0, chunk, 0));
            }
            cu!(cuMemSetAccess(memory.ptr, memory.len, &Access::read_write(0), 1));
            // SAFETY: the memory is never freed.
            let registration = unsafe { cuda_ipc_cache::register(memory.ptr, memory.len) };
            Box::leak(Box::new(registration.unwrap())).key().into()
        };
        (0..THREADS).map(register).collect()
    });
    exporter.controls().record(true);

    importer.run(keys, |keys| {
        std::thread::scope(|scope| {
            keys.iter().for_each(|key| _ = scope.spawn(|| drop(cache().map(key, 0).unwrap())))
        });
    });

    // An exporter closes the fds that an importer has left unread for 250 ms, and exports them again.
    // So each stall of a busy machine can repeat the up to 144 exports that are then on their way.
    let (exports, needed) = (exporter.controls().count(EXPORT) as usize, THREADS * CHUNKS);
    assert!((needed..=needed + 4 * 144).contains(&exports), "{exports} exports for {needed}");
}

fn maps_pending_on_a_stopped_peer_hold_up_no_other() {
    let world = World::new();
    let [stopped, healthy] = ["stopped", "healthy"].map(|name| world.spawn(name));
    let importer = world.process("importer").set("PEER_TIMEOUT", "inf").spawn();
    let (keys, _registrations) = stopped.register_many(Kind::Legacy, 100);
    let wanted = healthy.share(Kind::Legacy, LEN);

    stopped.stop();
    importer.run((keys.clone(), wanted), |(keys, wanted)| {
        assert!(keys.iter().all(|key| cache().try_map(key, 0).unwrap().is_none()));
        eventually("the other key is mapped", || {
            cache().try_map(&wanted.key, 0).unwrap().is_some()
        });
    });

    stopped.signal(libc::SIGCONT);
    importer.run(keys, |keys| cache().prefetch(keys.iter().map(|key| &**key), 0).unwrap());
}

fn hung_exports_hold_up_no_other_importer_and_no_other_gpu() {
    const EXPORT: &str = "cuMemExportToShareableHandle";
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importers = ["a", "b", "c", "d", "e"].map(|name| world.spawn(name));
    let (stuck, beside) = (exporter.share(Kind::VmmFd, LEN), exporter.share(Kind::Legacy, LEN));
    let elsewhere = exporter.run((), |()| Shared::new(Memory::new(Kind::Legacy, 1, LEN), LEN));

    exporter.controls().hang(EXPORT);
    let map = |shared: Shared| shared.check(&cache().map(&shared.key, 0).unwrap());
    let maps = Vec::from_iter(importers[..4].iter().map(|it| it.start(stuck.clone(), map)));
    eventually("four exports hang", || exporter.controls().hung_threads(EXPORT) == 4);
    importers[4].read(&beside);
    importers[0].read(&elsewhere);

    exporter.controls().release(EXPORT);
    maps.into_iter().for_each(|map| map.wait());
}

fn requests_that_must_be_repeated_keep_their_turn() {
    const EXPORT: &str = "cuMemExportToShareableHandle";
    let world = World::new();
    world.need_gpus(3);
    let (exporter, importer) = world.pair();
    exporter.controls().hang(EXPORT);
    // A link has room for 24 requests, so each GPU's first is out, and the last GPU's others wait.
    let prefetches = [(0, 12), (1, 11), (2, 12)].map(|(device, count): (usize, usize)| {
        let (memory, keys): (Vec<Memory>, Vec<Key>) =
            exporter.run((device, count), |(device, count)| {
                let one = |_| {
                    let memory = Memory::new(Kind::VmmFd, device, LEN);
                    let checked = RegisterOptions::new().checked();
                    // SAFETY: the range is never freed.
                    let made = unsafe { cuda_ipc_cache::register_with(memory.ptr, LEN, checked) };
                    (memory, Key::from(Box::leak(Box::new(made.unwrap())).key()))
                };
                (0..count).map(one).unzip()
            });
        let prefetch = importer.start((keys, device), |(keys, device)| {
            cache().prefetch(keys.iter().map(|key| &**key), device).unwrap();
        });
        eventually("its first export hangs", || {
            exporter.controls().hung_threads(EXPORT) as usize == device + 1
        });
        // The exporter will find this handle void, and have the importer ask again.
        exporter.run(memory[0], |first| {
            first.unmap(0, first.len);
            first.map_chunk(0, first.len);
        });
        prefetch
    });

    exporter.controls().release(EXPORT);

    prefetches.into_iter().for_each(|prefetch| prefetch.wait());
    assert_eq!(importer.figures().regions, 35);
}

fn a_timeout_covers_the_whole_map_and_names_the_process() {
    let world = World::new();
    let exporter = world.spawn("exporter");
    let importer = world.process("importer").set("PEER_TIMEOUT", "inf").spawn();
    let shared = exporter.share(Kind::VmmFd, LEN);

    exporter.stop();
    let texts = importer.run(shared.key.clone(), |key| {
        let errors = [
            cache().map_within(&key, 0, BRIEFLY).unwrap_err(),
            cache().prefetch_within([&*key], 0, BRIEFLY).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::Timeout));
        errors.map(|error| error.to_string())
    });
    for text in texts {
        let (who, why) =
            (format!("pid {} (suite", exporter.pid()), "within 20ms; it may be stopped");
        assert!(text.starts_with(&who) && text.contains(why), "{text}");
    }

    exporter.signal(libc::SIGCONT);
    importer.run(shared, |shared| {
        shared.check(&cache().map_within(&shared.key, 0, PATIENTLY).unwrap())
    });
    assert_eq!(importer.figures().misses, 1);
}

fn a_timeout_covers_the_drivers_part_of_a_map() {
    const OPEN: &str = "cuIpcOpenMemHandle_v2";
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(Kind::Legacy, LEN);

    importer.controls().hang(OPEN);
    let prefetch = importer.run(shared.key.clone(), |key| {
        let mut prefetch = cache().start_prefetch([&*key], 0);
        assert!(!prefetch.wait(BRIEFLY).unwrap());
        assert_eq!(cache().map_within(&key, 0, BRIEFLY).unwrap_err().kind(), ErrorKind::Timeout);
        hold(prefetch)
    });

    importer.controls().release(OPEN);
    importer.run(prefetch, |prefetch| assert!(prefetch.take().wait(PATIENTLY).unwrap()));
    importer.read(&shared);
}

/// A wait for even one drop in twenty would outlast the test's patience.
fn drops_in_a_row_share_one_wait() {
    let world = World::new();
    let exporter = world.process("exporter").set("PEER_TIMEOUT", "400ms").spawn();
    let importer = world.spawn("importer");
    let (keys, registrations) = exporter.register_many(Kind::Legacy, 3000);
    let idle = exporter.share(Kind::Legacy, LEN);
    importer.read(&idle);
    let leases = importer.run(keys, |keys| {
        hold(Vec::from_iter(keys.iter().map(|key| cache().map(key, 0).unwrap())))
    });

    exporter.run((registrations, idle), |(registrations, idle)| {
        drop(registrations.take());
        // The run of drops still waits for what has no lease.
        drop(idle.registration.take());
        idle.memory.free();
    });

    world.assert_no_early_free();
    importer.release(leases);
    importer.eventually_maps_nothing();
}

fn revoke_all_says_which_registrations_are_held() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (keys, registrations) = exporter.register_many(Kind::Legacy, 700);
    let _leases =
        importer.run(keys, |keys| hold([3, 650].map(|at| cache().map(&keys[at], 0).unwrap())));

    exporter.run(registrations, |registrations| {
        let all: &[Registration] = &registrations.get();
        let error = revoke_all(all, Duration::ZERO).unwrap_err();
        assert!(error.to_string().starts_with("registrations 3, 650 of the list are"), "{error}");
        assert!(matches!(error, Error::StillLeased { holders } if holders.positions() == [3, 650]));
    });
}

fn an_exporter_cannot_end_another_exporters_keys() {
    let world = World::new();
    let [honest, other, importer] = ["honest", "other", "importer"].map(|name| world.spawn(name));
    let (kept, bait) = (honest.share(Kind::Legacy, LEN), other.share(Kind::Legacy, LEN));
    let lease = importer.lease(&kept);
    other.kill();

    let listener = RawSocket::take_the_name_of(&bait.key);
    let map = importer.start(bait.key.clone(), |key| cache().map(&key, 0).is_err());
    let link = listener.accept();
    link.receive().unwrap();
    link.send(&raw::keys_ended((0..200).chain([kept.key.id().serial])));
    // This answers that packet, so it has been read.
    link.receive().unwrap();
    drop((link, listener));

    assert!(map.wait());
    assert_eq!(importer.status_of(lease), "Ok");
}
