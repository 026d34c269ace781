//! Legacy handles, on both sides of each disagreement.

use cuda_ipc_cache_sim::{Controls, Machine};

use crate::cuda::*;
use crate::story::{Process, Wire, eventually, expect, machine, pair, role, solo};

fn export_one(wire: Wire) {
    enter(0);
    wire.send(export(filled(4 * MIB, 7)));
    wire.outlive();
}

#[test]
fn bytes_cross_processes_both_ways_and_opens_are_counted() {
    let exporter = |wire: Wire| {
        enter(0);
        let address = filled(4 * MIB, 7);
        assert_eq!(export(address + 100), export(address));
        assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0u64, export(address), 1)), 201);
        wire.send(export(address));
        wire.meet();
        assert_eq!(byte_at(address + 3 * MIB), 9);
        ok!(cuMemFree_v2(address));
    };
    let importer = |wire: Wire| {
        enter(1);
        let handle = wire.receive();
        assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0u64, Opaque::default(), 1)), 1);
        let address = open(handle);
        assert_eq!(open(handle), address);
        ok!(cuIpcCloseMemHandle(address));
        assert_eq!(byte_at(address), 7);
        ok!(cuMemsetD8_v2(address + 3 * MIB, 9, 1));
        ok!(cuIpcCloseMemHandle(address));
        assert_eq!(code!(cuIpcCloseMemHandle(address)), 1);
        wire.meet();
    };
    let machine = pair("", exporter, importer);
    expect(&machine, &["closed already"]);
    assert!(machine.early_frees().is_empty());
}

#[test]
fn one_close_can_unmap_for_every_opener() {
    let machine = pair("one_close_unmaps_all", export_one, |wire| {
        enter(0);
        let handle = wire.receive();
        let address = open(handle);
        ok!(cuIpcCloseMemHandle(open(handle)));
        assert_eq!(code!(cuMemcpyDtoH_v2(&mut 0u8, address, 1)), 1);
    });
    expect(&machine, &["not mapped"]);
}

#[test]
fn closing_needs_the_opening_context_and_a_reset_drops_the_mapping() {
    let machine = pair("", export_one, |wire| {
        let context = enter(0);
        let address = open(wire.receive());
        enter(1);
        assert_eq!(code!(cuIpcCloseMemHandle(address)), 201);
        ok!(cuCtxSetCurrent(context));
        let (stream, mut ids) = (get!(cuStreamCreate(1)), [0u64; 2]);
        ok!(cuCtxGetId(context, &mut ids[0]));
        ok!(cuDevicePrimaryCtxReset_v2(0));
        assert_eq!(code!(cuIpcCloseMemHandle(address)), 709);
        assert_eq!(code!(cuStreamDestroy_v2(stream)), 201);
        let resources = Controls::current().resources();
        assert_eq!((resources.legacy_mappings, resources.streams), (0, 0));
        assert_eq!(
            (&resources.active_contexts[..2], &resources.primary_retains[..2]),
            (&[0, 1][..], &[1, 1][..])
        );
        assert_eq!(enter(0), context);
        ok!(cuCtxGetId(context, &mut ids[1]));
        assert_ne!(ids[0], ids[1]);
    });
    expect(&machine, &["wrong context"]);
}

#[test]
fn small_neighbours_share_a_block_but_not_a_handle_or_a_bound() {
    let exporter = |wire: Wire| {
        enter(0);
        [1, 2].into_iter().for_each(|byte| wire.send(export(filled(4096, byte))));
        wire.outlive();
    };
    let machine = pair("", exporter, |wire| {
        enter(0);
        let (first, second) = (open(wire.receive()), open(wire.receive()));
        assert_eq!((second - first, Machine::current().memory_in_use()), (4096, 2 * MIB));
        assert_eq!(code!(cuMemcpyDtoH_v2(&mut [0u8; 2], first + 4095, 2)), 1);
        ok!(cuIpcCloseMemHandle(first));
        assert_eq!(byte_at(second), 2);
    });
    expect(&machine, &["past the end"]);
}

/// The importer opens an allocation, which the exporter then replaces at the same address.
fn replaced(config: &str, check: impl FnOnce(u64, Opaque, Opaque)) {
    let exporter = |wire: Wire| {
        enter(0);
        let address = filled(2 * MIB, 1);
        let buffer_id = attribute(7, address);
        wire.send(export(address));
        wire.meet();
        ok!(cuMemFree_v2(address));
        assert_eq!(filled(2 * MIB, 2), address);
        assert_ne!(attribute(7, address), buffer_id);
        wire.send(export(address));
        wire.outlive();
    };
    let machine = pair(config, exporter, |wire| {
        enter(0);
        let old = wire.receive();
        let address = open(old);
        wire.meet();
        let new = wire.receive();
        assert_eq!((byte_at(address), Machine::current().memory_in_use()), (1, 4 * MIB));
        check(address, old, new);
    });
    expect(&machine, &[]);
    assert_eq!(machine.early_frees().len(), 1);
}

#[test]
fn stale_overlap_is_refused_until_it_is_closed() {
    replaced("", |address, old, new| {
        assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0u64, new, 1)), 208);
        ok!(cuIpcCloseMemHandle(address));
        assert_eq!(Machine::current().memory_in_use(), 2 * MIB);
        assert_ne!(old, new);
        assert_eq!([old, new].map(|handle| byte_at(open(handle))), [2, 2]);
    });
}

#[test]
fn stale_overlap_can_open_beside_the_old_memory() {
    replaced("stale_overlap_opens", |_, old, new| {
        assert_eq!([new, old].map(|handle| byte_at(open(handle))), [2, 1]);
    });
}

#[test]
fn stale_overlap_can_give_the_old_memory() {
    replaced("stale_open_gives_old_memory", |_, _, new| assert_eq!(byte_at(open(new)), 1));
}

#[test]
fn an_old_handle_can_open_the_new_memory() {
    replaced("identical_handles", |address, old, new| {
        assert_eq!(old, new);
        ok!(cuIpcCloseMemHandle(address));
        assert_eq!(byte_at(open(old)), 2);
    });
}

#[test]
fn a_mapping_outlives_its_exporter_and_pins_the_memory() {
    let exporter = |wire: Wire| {
        enter(0);
        filled(2 * MIB, 1);
        wire.send(export(filled(4 * MIB, 7)));
        wire.meet();
    };
    pair("", exporter, |wire| {
        enter(0);
        let handle = wire.receive();
        let address = open(handle);
        wire.meet();
        eventually(|| Machine::current().memory_in_use() == 4 * MIB);
        assert_eq!(byte_at(address), 7);
        ok!(cuIpcCloseMemHandle(address));
        assert_eq!(Machine::current().memory_in_use(), 0);
        assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0u64, handle, 1)), 400);
    });
}

#[test]
fn opening_depends_on_peers_and_visibility() {
    role("exporter", export_one);
    role("importer", |wire| {
        enter(0);
        let (handle, mut uuid) = (wire.receive(), [0u8; 16]);
        ok!(cuDeviceGetUuid_v2(&mut uuid, 0));
        let (gpu, expected) = (receive_number(&wire), receive_number(&wire));
        assert_eq!(uuid, Machine::current().gpu_uuid(gpu));
        assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0u64, handle, 1)), expected as i32);
    });
    let machine = machine("non_peers=0-3");
    let (_exporter, from_exporter) = Process::start(&machine, "exporter");
    let handle = from_exporter.receive();
    for (visible, config, gpu, code) in [
        ("2,0", "", 2, 0),
        ("3,0", "", 3, 217),
        ("3,0", "non_peer_open_gives_101", 3, 101),
        ("1", "", 1, 0),
        ("1", "hidden_gpu_opens=false", 1, 101),
    ] {
        let (ours, theirs) = Wire::pair();
        let importer = Process::spawn(
            Process::command(&machine, "importer", theirs)
                .env("CUDA_VISIBLE_DEVICES", visible)
                .env("CUDA_SIM_CONFIG", config),
        );
        [handle, Opaque([gpu; 16]), Opaque([code; 16])]
            .into_iter()
            .for_each(|message| ours.send(message));
        importer.finish();
    }
}

fn receive_number(wire: &Wire) -> usize {
    wire.receive().0[0] as usize
}

#[test]
fn pointer_queries_tell_the_kinds_apart() {
    solo("legacy_capable_reads_false", || {
        let context = enter(0);
        let ordinary = filled(1000, 0);
        assert_eq!(
            [1, 9, 10, 11, 12].map(|which| attribute(which, ordinary + 999)),
            [context, 0, 0, ordinary, 1000]
        );
        export(ordinary);
        let (pinned, managed) = (get!(cuMemAllocHost_v2(100)), get!(cuMemAllocManaged(100, 1)));
        assert_eq!(
            [pinned, managed].map(|address| (attribute(2, address), attribute(8, address))),
            [(1, 0), (2, 1)]
        );
        for unshareable in [pinned, managed, get!(cuMemAllocAsync(100, 0))] {
            assert_eq!(code!(cuIpcGetMemHandle(&mut Opaque::default(), unshareable)), 1);
        }
        ok!(cuMemFree_v2(ordinary));
        assert_eq!(code!(cuPointerGetAttribute(&mut 0u64, 7, ordinary)), 1);
        assert_eq!(code!(cuMemGetAddressRange_v2(0, 0, ordinary)), 500);
        let (mut id, mut ordinal) = (9u64, 9i32);
        ok!(cuPointerGetAttributes(
            2,
            &[7u32, 9],
            &[(&raw mut id).addr(), (&raw mut ordinal).addr()],
            ordinary
        ));
        assert_eq!((id, ordinal), (0, -2));
    });
}
