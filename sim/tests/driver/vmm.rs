//! VMM handles, by fd and by fabric.

use cuda_ipc_cache_sim::{Controls, Machine};

use crate::cuda::*;
use crate::story::{Process, Wire, eventually, expect, machine, pair, role, solo};

const CHUNK: u64 = 2 * MIB;

fn create(handle_types: u32) -> u64 {
    get!(cuMemCreate(CHUNK, &ChunkProperties::new(handle_types, 0), 0))
}

fn open_fds() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn thousands_of_chunks_cross_by_fd_and_leave_no_fd_behind() {
    const CHUNKS: u64 = 4096;
    let exporter = |wire: Wire| {
        enter(0);
        let fds = open_fds();
        for index in 0..CHUNKS {
            let handle = create(POSIX_FD);
            wire.send_fd(owned(get!(cuMemExportToShareableHandle(handle, POSIX_FD, 0))));
            ok!(cuMemsetD8_v2(map(handle, CHUNK) + CHUNK - 1, index % 251, 1));
            wire.meet();
        }
        assert_eq!(open_fds(), fds);
    };
    let machine = pair("", exporter, |wire| {
        enter(0);
        let (fds, size) = (open_fds(), CHUNKS * CHUNK);
        let base = get!(cuMemAddressReserve(size, 0, 0, 0));
        for index in 0..CHUNKS {
            let handle = import_fd(wire.receive_fd());
            ok!(cuMemMap(base + index * CHUNK, CHUNK, 0, handle, 0));
            ok!(cuMemRelease(handle));
            wire.meet();
        }
        ok!(cuMemSetAccess(base, size, &Access::read_write(0), 1));
        assert_eq!(get!(cuMemcpyDtoH_v2(base + 1000 * CHUNK - 1, 2)), 999 % 251);
        assert_eq!(
            [11, 12, 18].map(|which| attribute(which, base + 5 * CHUNK)),
            [base, size, CHUNK]
        );
        assert_eq!(get!(cuMemGetAddressRange_v2(0, base + 5 * CHUNK + 1)), base + 5 * CHUNK);
        ok!(cuMemUnmap(base, size));
        ok!(cuMemAddressFree(base, size));
        assert_eq!(open_fds(), fds);
    });
    expect(&machine, &[]);
    let left = machine.process("importer").resources();
    assert_eq!(
        [left.vmm_mappings, left.vmm_handles, left.reservations, left.reserved_bytes],
        [0; 4]
    );
    assert_eq!(machine.process("exporter").resources().vmm_mappings, CHUNKS);
}

#[test]
fn an_open_fd_pins_memory_and_a_fabric_handle_does_not() {
    solo("", || {
        enter(0);
        let (handle, mut fabric) = (create(POSIX_FD | FABRIC), Opaque::default());
        let fd = owned(get!(cuMemExportToShareableHandle(handle, POSIX_FD, 0)));
        ok!(cuMemExportToShareableHandle(&mut fabric, handle, FABRIC, 0));
        let address = map(handle, CHUNK);
        ok!(cuMemsetD8_v2(address, 5, 1));
        ok!(cuMemUnmap(address, CHUNK));
        ok!(cuMemFree_v2(filled(CHUNK, 6)));
        assert_eq!(Machine::current().memory_in_use(), CHUNK);
        let address = map(import_fd(fd), CHUNK);
        assert_eq!(byte_at(address), 5);
        ok!(cuMemUnmap(address, CHUNK));
        assert_eq!(Machine::current().memory_in_use(), 0);
        assert_eq!(code!(cuMemImportFromShareableHandle(&mut 0u64, &fabric, FABRIC)), 400);
        assert_eq!(code!(cuMemImportFromShareableHandle(&mut 0u64, 0, POSIX_FD)), 999);
    });
}

#[test]
fn misuse_gets_the_drivers_codes() {
    let machine = solo("non_peers=0-1", || {
        enter(0);
        let (handle, base) = (
            get!(cuMemCreate(2 * CHUNK, &ChunkProperties::new(0, 0), 0)),
            get!(cuMemAddressReserve(3 * CHUNK, 0, 0, 0)),
        );
        assert_eq!(code!(cuMemCreate(&mut 0u64, MIB, &ChunkProperties::new(0, 0), 0)), 1);
        assert_eq!(code!(cuMemExportToShareableHandle(&mut 0u64, handle, POSIX_FD, 0)), 1);
        assert_eq!(code!(cuMemMap(base, CHUNK, CHUNK, handle, 0)), 801);
        ok!(cuMemMap(base, 2 * CHUNK, 0, handle, 0));
        assert_eq!(code!(cuMemMap(base + CHUNK, 2 * CHUNK, 0, handle, 0)), 1);
        assert_eq!(code!(cuMemSetAccess(base, 3 * CHUNK, &Access::read_write(0), 1)), 1);
        assert_eq!(code!(cuMemSetAccess(base, 2 * CHUNK, &Access::read_write(1), 1)), 101);
        ok!(cuMemSetAccess(base, 2 * CHUNK, &[1u32, 0, 1], 1));
        assert_eq!(byte_at(base), 0);
        assert_eq!(code!(cuMemsetD8_v2(base, 0, 1)), 1);
        assert_eq!(code!(cuMemUnmap(base, CHUNK)), 1);
        assert_eq!(code!(cuMemAddressFree(base, 3 * CHUNK)), 1);
        assert_eq!(get!(cuMemRetainAllocationHandle(base + CHUNK)), handle);
        assert_eq!(Controls::current().resources().vmm_handles, 2);
        assert_eq!([(); 3].map(|()| code!(cuMemRelease(handle))), [0, 0, 1]);
    });
    expect(
        &machine,
        &["no such access", "not whole mappings", "unmapped reservation", "released already"],
    );
}

#[test]
fn fabric_can_be_advertised_and_yet_refused() {
    solo("fabric=not_permitted", || {
        enter(0);
        assert_eq!(get!(cuDeviceGetAttribute(128, 0)), 1);
        assert_eq!(
            code!(cuMemCreate(&mut 0u64, CHUNK, &ChunkProperties::new(POSIX_FD | FABRIC, 0), 0)),
            800
        );
    });
}

#[test]
fn a_fabric_mapping_can_fault_once_its_exporter_is_dead() {
    let exporter = |wire: Wire| {
        enter(0);
        let (handle, mut fabric) = (create(FABRIC), Opaque::default());
        ok!(cuMemExportToShareableHandle(&mut fabric, handle, FABRIC, 0));
        ok!(cuMemsetD8_v2(map(handle, CHUNK), 3, 1));
        wire.send(fabric);
        wire.meet();
    };
    pair("fabric_faults_after_death", exporter, |wire| {
        enter(0);
        let address = map(get!(cuMemImportFromShareableHandle(&wire.receive(), FABRIC)), CHUNK);
        assert_eq!(byte_at(address), 3);
        wire.meet();
        eventually(|| code!(cuMemcpyDtoH_v2(&mut 0u8, address, 1)) == 700);
        assert_eq!(code!(cuMemUnmap(address, CHUNK)), 700);
    });
}

#[test]
fn a_copy_past_the_end_of_an_import_can_poison_the_process() {
    overrun_an_import(CHUNK);
}

#[test]
fn a_copy_from_an_import_into_unmapped_addresses_can_poison_the_process() {
    overrun_an_import(2 * CHUNK);
}

fn overrun_an_import(reserved: u64) {
    let exporter = |wire: Wire| {
        enter(0);
        let handle = create(POSIX_FD);
        wire.send_fd(owned(get!(cuMemExportToShareableHandle(handle, POSIX_FD, 0))));
        assert_eq!(code!(cuMemcpyDtoH_v2(&mut 0u64, map(handle, CHUNK) + CHUNK - 1, 2)), 1);
        ok!(cuCtxSynchronize());
        wire.outlive();
    };
    let machine = pair("import_overrun_faults", exporter, |wire| {
        enter(0);
        let handle = import_fd(wire.receive_fd());
        let base = get!(cuMemAddressReserve(reserved, 0, 0, 0));
        ok!(cuMemMap(base, CHUNK, 0, handle, 0));
        ok!(cuMemSetAccess(base, CHUNK, &Access::read_write(0), 1));
        assert_eq!(code!(cuMemcpyDtoH_v2(&mut 0u64, base + CHUNK - 1, 2)), 700);
        assert_eq!(code!(cuCtxSynchronize()), 700);
    });
    expect(&machine, &["accessed"; 2]);
}

#[test]
fn memory_of_a_hidden_gpu_imports_by_fd_but_not_by_fabric() {
    role("exporter", |wire| {
        enter(0);
        let (handle, mut fabric) = (create(POSIX_FD | FABRIC), Opaque::default());
        ok!(cuMemExportToShareableHandle(&mut fabric, handle, FABRIC, 0));
        wire.send_fd(owned(get!(cuMemExportToShareableHandle(handle, POSIX_FD, 0))));
        wire.send(fabric);
        wire.outlive();
    });
    role("importer", |wire| {
        enter(0);
        import_fd(wire.receive_fd());
        assert_eq!(code!(cuMemImportFromShareableHandle(&mut 0u64, &wire.receive(), FABRIC)), 101);
    });
    let machine = machine("");
    let (_exporter, wire) = Process::start(&machine, "exporter");
    Process::spawn(Process::command(&machine, "importer", wire).env("CUDA_VISIBLE_DEVICES", "1"))
        .finish();
}

/// Only a least time is asserted, which no load on the machine can break.
#[test]
fn with_reported_costs_mapping_calls_take_their_time_and_their_turn() {
    solo("reported_costs", || {
        enter(0);
        let size = 500 * CHUNK;
        let address = map(get!(cuMemCreate(size, &ChunkProperties::new(POSIX_FD, 0), 0)), size);
        let set_access = || ok!(cuMemSetAccess(address, size, &Access::read_write(0), 1));
        let start = std::time::Instant::now();
        std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(set_access)));
        assert!(start.elapsed().as_micros() >= 2 * 500 * 36);
    });
}
