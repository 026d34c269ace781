//! Pools and pool pointers.

use std::os::fd::AsRawFd;

use cuda_ipc_cache_sim::Controls;

use crate::cuda::*;
use crate::story::{Wire, eventually, expect, pair, solo};

fn share_pool(wire: &Wire) -> u64 {
    enter(0);
    let pool = get!(cuMemPoolCreate(&PoolProperties::new(POSIX_FD, 0)));
    wire.send_fd(owned(get!(cuMemPoolExportToShareableHandle(pool, POSIX_FD, 0))));
    pool
}

fn share_pointer(wire: &Wire, pool: u64, byte: i32) -> u64 {
    let (address, mut handle) =
        (get!(cuMemAllocFromPoolAsync(4 * MIB, pool, 0)), Opaque::default());
    ok!(cuMemsetD8_v2(address, byte, 1));
    ok!(cuMemPoolExportPointer(&mut handle, address));
    wire.send(handle);
    address
}

#[test]
fn pool_imports_are_counted_and_pointer_imports_are_not() {
    let exporter = |wire: Wire| {
        share_pointer(&wire, share_pool(&wire), 4);
        wire.outlive();
    };
    let machine = pair("", exporter, |wire| {
        enter(1);
        let (fd, pointer) = (wire.receive_fd(), wire.receive());
        let [pool, again] =
            [(); 2].map(|()| get!(cuMemPoolImportFromShareableHandle(fd.as_raw_fd(), POSIX_FD, 0)));
        assert_eq!((pool, Controls::current().resources().imported_pools), (again, 2));
        assert_eq!(code!(cuMemAllocFromPoolAsync(&mut 0u64, 1, pool, 0)), 1);
        assert_eq!(
            code!(cuMemPoolImportPointer(
                &mut 0u64,
                get!(cuMemPoolCreate(&PoolProperties::new(POSIX_FD, 0))),
                &pointer
            )),
            1
        );
        let [address, again] = [(); 2].map(|()| get!(cuMemPoolImportPointer(pool, &pointer)));
        assert_eq!((again, attribute(17, address)), (address, pool));
        assert_eq!(code!(cuMemcpyDtoH_v2(&mut 0u8, address, 1)), 1);
        ok!(cuMemPoolSetAccess(pool, &Access::read_write(1), 1));
        assert_eq!([(); 2].map(|()| code!(cuMemPoolDestroy(pool))), [0, 0]);
        assert_eq!(byte_at(address), 4);
        assert_eq!([(); 2].map(|()| code!(cuMemFree_v2(address))), [0, 1]);
    });
    expect(&machine, &["no such access", "freed already"]);
    let left = machine.process("importer").resources();
    assert_eq!((left.imported_pools, left.imported_pool_pointers), (0, 0));
}

#[test]
fn a_pointer_that_its_exporter_freed_first_aliases_the_next_allocation() {
    let exporter = |wire: Wire| {
        let pool = share_pool(&wire);
        let address = share_pointer(&wire, pool, 1);
        wire.meet();
        ok!(cuMemFreeAsync(address, 0));
        share_pointer(&wire, pool, 2);
        wire.outlive();
    };
    let machine = pair("", exporter, |wire| {
        enter(0);
        let pool =
            get!(cuMemPoolImportFromShareableHandle(wire.receive_fd().as_raw_fd(), POSIX_FD, 0));
        let address = get!(cuMemPoolImportPointer(pool, &wire.receive()));
        wire.meet();
        wire.receive();
        assert_eq!(byte_at(address), 2);
    });
    assert_eq!(machine.early_frees().len(), 1);
}

#[test]
fn the_default_pool_cannot_be_shared_and_frees_in_stream_order() {
    let machine = solo("", || {
        enter(0);
        let (pool, stream) = (get!(cuDeviceGetDefaultMemPool(0)), get!(cuStreamCreate(1)));
        assert_eq!(code!(cuMemPoolExportToShareableHandle(&mut 0u64, pool, POSIX_FD, 0)), 1);
        assert_eq!(code!(cuMemPoolDestroy(pool)), 1);
        let (address, controls) = (get!(cuMemAllocAsync(100, stream)), Controls::current());
        controls.pause_streams();
        ok!(cuMemsetD8Async(address, 1, 100, stream));
        ok!(cuMemFreeAsync(address, stream));
        assert_eq!(controls.resources().allocations, 1);
        controls.resume_streams();
        ok!(cuStreamSynchronize(stream));
        assert_eq!(controls.resources().allocations, 0);
    });
    expect(&machine, &[]);
}

#[test]
fn a_pointer_is_exported_only_after_its_pool() {
    let machine = solo("", || {
        enter(0);
        let (pool, mut handle) =
            (get!(cuMemPoolCreate(&PoolProperties::new(POSIX_FD, 0))), Opaque::default());
        let address = get!(cuMemAllocFromPoolAsync(MIB, pool, 0));
        assert_eq!(code!(cuMemPoolExportPointer(&mut handle, address)), 1);
        let _fd = owned(get!(cuMemPoolExportToShareableHandle(pool, POSIX_FD, 0)));
        ok!(cuMemPoolExportPointer(&mut handle, address));
    });
    expect(&machine, &[]);
}

#[test]
fn a_destroy_during_another_pool_call_is_misuse() {
    let machine = solo("", || {
        enter(0);
        let [first, second] =
            [(); 2].map(|()| get!(cuMemPoolCreate(&PoolProperties::new(POSIX_FD, 0))));
        let (controls, export) = (Controls::current(), "cuMemPoolExportToShareableHandle");
        controls.hang(export);
        let exporting = std::thread::spawn(move || {
            owned(get!(cuMemPoolExportToShareableHandle(first, POSIX_FD, 0)));
        });
        eventually(|| controls.hung_threads(export) == 1);
        ok!(cuMemPoolDestroy(second));
        controls.release(export);
        exporting.join().unwrap();
    });
    expect(&machine, &["during another thread's pool call"]);
}

#[test]
fn a_pool_counts_what_is_in_use_and_remembers_its_settings() {
    solo("", || {
        enter(0);
        let pool = get!(cuDeviceGetDefaultMemPool(0));
        let read = |attribute: u32| {
            let mut value = 0u64;
            ok!(cuMemPoolGetAttribute(pool, attribute, &mut value));
            value
        };
        let [large, _small] = [3 * MIB, 512].map(|size| get!(cuMemAllocAsync(size, 0)));
        ok!(cuMemFree_v2(large));
        assert_eq!([5, 6, 7, 8].map(read), [2 * MIB, 4 * MIB, 512, 3 * MIB + 512]);
        assert_eq!(code!(cuMemPoolSetAttribute(pool, 8, &1u64)), 1);
        for (attribute, value) in [(2, 0u64), (4, 77), (8, 0)] {
            ok!(cuMemPoolSetAttribute(pool, attribute, &value));
        }
        assert_eq!([1, 2, 4, 8].map(read), [1, 0, 77, 512]);
    });
}
