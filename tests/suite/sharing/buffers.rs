//! `SharedBuffer`.

use cuda_ipc_cache::{Error, ErrorKind, Kind, SharedBuffer};
use testkit::{Held, Key, MIB, Process, Test, World, cache, eventually, hold, pattern, tests};

use super::steps::*;

/// No multiple of any granularity.
const LEN: usize = 2 * MIB + 3;

pub fn tests() -> Vec<Test> {
    tests![
        a_buffer_is_read_and_written_by_both_sides: Kind::ALL,
        a_dropped_buffer_is_freed_after_its_last_lease: Kind::ALL,
        a_buffer_that_cannot_be_made_is_a_typed_error: Kind::ALL,
        each_kind_is_made_or_refused_whatever_the_driver_has,
        the_default_buffer_has_an_fd_and_a_fabric_handle_and_allows_rdma,
        without_fabric_the_default_buffer_has_only_an_fd,
        without_vmm_the_default_buffer_is_legacy_memory,
    ]
}

/// A buffer of `kind`, or else of the default kind, that holds the pattern of seed 1.
fn share_buffer(exporter: &Process, kind: Option<Kind>) -> (Key, Held<SharedBuffer>) {
    exporter.run(kind, |kind| {
        let buffer = match kind {
            Some(kind) => SharedBuffer::with_kind(kind, 0, LEN).unwrap(),
            None => SharedBuffer::new(0, LEN).unwrap(),
        };
        buffer.write(0, &pattern(1, LEN)).unwrap();
        (buffer.key().into(), hold(buffer))
    })
}

#[track_caller]
fn read(importer: &Process, key: &Key) {
    importer.run(key.clone(), |key| assert!(bytes_behind(&key) == pattern(1, LEN)));
}

/// Unlike a test for each kind, this one is not skipped if asking for a kind crashes a real driver.
fn each_kind_is_made_or_refused_whatever_the_driver_has() {
    let world = World::with(&"fabric=not_permitted".parse().unwrap());
    for kind in Kind::ALL {
        world.spawn(kind.name()).run(kind, |kind| match SharedBuffer::with_kind(kind, 0, 1) {
            Ok(buffer) => assert_eq!(buffer.key().kind(), kind),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}"),
        });
    }
}

fn a_buffer_is_read_and_written_by_both_sides(kind: Kind) {
    on_each_side(&["legacy_capable_reads_false"], |world| {
        let (exporter, importer) = world.pair();
        let (key, buffer) = share_buffer(&exporter, Some(kind));
        assert_eq!((key.kind(), key.len()), (kind, LEN));
        read(&importer, &key);
        importer.run(key, |key| cache().map(&key, 0).unwrap().write(LEN - 3, b"end").unwrap());

        exporter.run(buffer, |buffer| {
            let (buffer, mut end) = (buffer.take(), [0; 3]);
            buffer.read(LEN - 3, &mut end).unwrap();
            assert_eq!(&end, b"end");
            assert_eq!(buffer.read(LEN - 2, &mut end).unwrap_err().kind(), ErrorKind::OutOfRange);
            assert_eq!(buffer.write(LEN - 2, &end).unwrap_err().kind(), ErrorKind::OutOfRange);
        });
        importer.eventually_maps_nothing();
        world.assert_no_early_free();
    });
}

fn a_dropped_buffer_is_freed_after_its_last_lease(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let (key, buffer) = share_buffer(&exporter, Some(kind));
    let lease = importer.run(key, |key| hold(cache().map(&key, 0).unwrap()));
    let held = exporter.controls().resources();

    exporter.release(buffer);
    assert_eq!(exporter.controls().resources(), held);
    importer.run(lease, |lease| assert!(bytes_of(&lease.take()) == pattern(1, LEN)));
    eventually("the exporter has freed it all", || {
        let has = without_contexts(exporter.controls().resources());
        has == Default::default() && world.machine().memory_in_use() == 0
    });
    world.assert_no_early_free();
}

fn a_buffer_that_cannot_be_made_is_a_typed_error(kind: Kind) {
    let world = World::new();
    world.spawn("exporter").run(kind, |kind| {
        let refusal = |len| SharedBuffer::with_kind(kind, 0, len).unwrap_err().kind();
        assert_eq!(refusal(0), ErrorKind::InvalidArgument);
        let in_pool = matches!(kind, Kind::PoolFd | Kind::PoolFabric);
        let too_large = if in_pool { ErrorKind::Unsupported } else { ErrorKind::OutOfMemory };
        assert_eq!(refusal(1 << 40), too_large);
        assert_eq!(refusal(usize::MAX), ErrorKind::Limit);
        assert_eq!(SharedBuffer::with_kind(kind, 0, 1).unwrap().len(), 1);
    });
}

fn the_default_buffer_has_an_fd_and_a_fabric_handle_and_allows_rdma() {
    const IS_RDMA_CAPABLE: i32 = 15;
    let world = simulated("");
    let (exporter, importer) = world.pair();
    let (key, buffer) = share_buffer(&exporter, None);
    let portable = exporter.run(buffer, |buffer| {
        assert_eq!(pointer_attribute(IS_RDMA_CAPABLE, buffer.get().ptr()), 1);
        Key(testkit::portable_key(buffer.get().registration()).unwrap())
    });
    assert_eq!((key.kind(), portable.kind()), (Kind::VmmFd, Kind::VmmFabric));
    read(&importer, &key);
    read(&importer, &portable);
}

fn without_fabric_the_default_buffer_has_only_an_fd() {
    for (setting, cure) in [
        ("fabric=absent", "use an fd kind"),
        ("fabric=not_permitted", "IMEX channel"),
        ("driver_version=12020", "CUDA 12.3"),
    ] {
        let world = simulated(setting);
        let (exporter, importer) = world.pair();
        exporter.controls().record(true);
        let (key, buffer) = share_buffer(&exporter, None);
        assert_eq!(key.kind(), Kind::VmmFd);
        read(&importer, &key);

        exporter.run((buffer, cure.to_string()), |(buffer, cure)| {
            let portable = testkit::portable_key(buffer.get().registration());
            assert!(matches!(portable, Err(Error::Unsupported { .. })));
            for kind in [Kind::VmmFabric, Kind::PoolFabric] {
                let error = SharedBuffer::with_kind(kind, 0, LEN).unwrap_err();
                assert!(matches!(error, Error::Unsupported { kind: named, .. } if named == kind));
                assert!(error.to_string().contains(&cure), "{error}");
            }
        });
        assert_eq!(exporter.controls().count("cuMemPoolCreate"), 0, "a real driver may then crash");
    }
}

fn without_vmm_the_default_buffer_is_legacy_memory() {
    const NO_SUCH_ATTRIBUTE: i32 = 1;
    let world = simulated("");
    let (exporter, importer) = world.pair();
    exporter.controls().fail_from("cuDeviceGetAttribute", 1, NO_SUCH_ATTRIBUTE);
    let (key, _) = share_buffer(&exporter, None);
    assert_eq!(key.kind(), Kind::Legacy);
    read(&importer, &key);
}
