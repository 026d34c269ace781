//! cudarc's copies and launches on shared memory.

use std::sync::Arc;

use cuda_ipc_cache::{Error, ErrorKind, Kind, SharedBuffer, Unshareable, register_slice};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use testkit::{Key, Memory, Test, World, cache, cu, hold, pattern, tests};

use super::steps::*;
use super::streams::{ADD_ONE, assert_one_was_added, assert_still_leased, open_gate, queue_gate};

const LEN: usize = 4096;
const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (2, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };

pub fn tests() -> Vec<Test> {
    tests![
        cudarc_copies_to_and_from_a_mapping: Kind::ALL,
        a_dropped_slice_keeps_its_lease_until_a_kernel_on_another_stream_is_done: Kind::ALL,
        cudarc_fills_a_buffer_that_a_peer_reads: Kind::ALL,
        a_slice_must_be_whole_aligned_elements,
        a_slice_must_be_on_its_streams_device,
        a_slice_of_the_default_pool_is_refused_with_the_cure,
        a_slice_of_a_shareable_pool_is_registered: [Kind::PoolFd, Kind::PoolFabric],
    ]
}

fn new_stream() -> Arc<CudaStream> {
    CudaContext::new(0).unwrap().new_stream().unwrap()
}

fn add_one(stream: &CudaStream) -> CudaFunction {
    stream.context().load_module(Ptx::from_src(ADD_ONE)).unwrap().load_function("add_one").unwrap()
}

fn cudarc_copies_to_and_from_a_mapping(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    importer.run(shared.clone(), |shared| {
        let stream = new_stream();
        let mut slice = cache().map(&shared.key, 0).unwrap().into_slice::<u8>(&stream).unwrap();
        let mut local = stream.alloc_zeros::<u8>(LEN).unwrap();
        stream.memcpy_dtod(&slice, &mut local).unwrap();
        let bytes = stream.clone_dtoh(&local).unwrap();
        stream.synchronize().unwrap();
        assert!(bytes == pattern(shared.seed, LEN));

        let bytes = plus_one(bytes);
        stream.memcpy_htod(&bytes, &mut slice).unwrap();
        drop(slice);
        stream.synchronize().unwrap();
        stream.context().check_err().unwrap();
    });
    assert_one_was_added(&exporter, &shared);
    importer.return_from_main(0).assert_silent(0);
}

fn a_dropped_slice_keeps_its_lease_until_a_kernel_on_another_stream_is_done(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let shared = exporter.share(kind, LEN);
    importer.run(shared.key.clone(), |key| {
        let stream = new_stream();
        let (other, kernel) = (stream.context().new_stream().unwrap(), add_one(&stream));
        let mut slice = cache().map(&key, 0).unwrap().into_slice::<u8>(&stream).unwrap();
        queue_gate(other.cu_stream() as usize);
        // SAFETY: the kernel takes a pointer and its length.
        unsafe { other.launch_builder(&kernel).arg(&mut slice).arg(&LEN).launch(GRID) }.unwrap();
        drop(slice);
        hold((other, kernel));
    });

    assert_still_leased(&exporter, &shared);
    open_gate(&importer);
    assert_one_was_added(&exporter, &shared);
    importer.eventually_maps_nothing();
}

fn cudarc_fills_a_buffer_that_a_peer_reads(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (key, slice) = exporter.run(kind, |kind| {
        let (stream, bytes) = (new_stream(), pattern(1, LEN));
        let (buffer, kernel) = (SharedBuffer::with_kind(kind, 0, LEN).unwrap(), add_one(&stream));
        let mut slice = buffer.into_slice::<u8>(&stream).unwrap();
        stream.memcpy_htod(&bytes, &mut slice.as_view_mut()).unwrap();
        // SAFETY: the kernel takes a pointer and its length.
        unsafe { stream.launch_builder(&kernel).arg(&mut slice).arg(&LEN).launch(GRID) }.unwrap();
        stream.synchronize().unwrap();
        (Key::from(slice.owner().key()), hold(slice))
    });
    importer.run(key, |key| assert!(bytes_behind(&key) == plus_one(pattern(1, LEN))));

    exporter.release(slice);
    importer.eventually_maps_nothing();
    world.assert_no_early_free();
}

fn a_slice_must_be_whole_aligned_elements() {
    let world = World::new();
    let (exporter, importer) = world.pair();
    importer.run(exporter.share(Kind::Legacy, LEN).key, |key| {
        let stream = new_stream();
        let words = |offset, len| {
            let mapping = cache().map(&key.slice(offset, len).unwrap(), 0).unwrap();
            mapping.into_slice::<u32>(&stream).map(|slice| slice.len()).map_err(|e| e.kind())
        };
        assert_eq!(words(2, 8), Err(ErrorKind::InvalidArgument));
        assert_eq!(words(4, 7), Err(ErrorKind::InvalidArgument));
        assert_eq!(totals(cache()).leased_regions, 0);
        assert_eq!(words(4, 8), Ok(2));
    });
}

fn a_slice_must_be_on_its_streams_device() {
    let world = World::new();
    world.need_gpus(2);
    world.spawn("host").run((), |()| {
        let error = SharedBuffer::new(1, LEN).unwrap().into_slice::<u8>(&new_stream()).err();
        assert!(error.unwrap().to_string().contains("for device 1, but the stream is on 0"));
    });
}

fn a_slice_of_the_default_pool_is_refused_with_the_cure() {
    World::new().spawn("exporter").run((), |()| {
        let slice = new_stream().alloc_zeros::<f32>(LEN).unwrap();
        // SAFETY: no peer gets a key.
        let error = unsafe { register_slice(&slice) }.unwrap_err();
        assert!(matches!(error, Error::NotShareable { cause: Unshareable::DefaultPool, .. }));
        assert!(error.to_string().contains("SharedBuffer"), "{error}");
    });
}

fn a_slice_of_a_shareable_pool_is_registered(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let (key, registration) = exporter.run(kind, |kind| {
        let (stream, words) = (new_stream(), [1u32, 2, 3, 4]);
        cu!(cuDeviceSetMemPool(0i32, Memory::pool(kind, 0)));
        let slice = stream.clone_htod(&words).unwrap();
        stream.synchronize().unwrap();
        // SAFETY: the registration keeps the slice.
        let mut registration = unsafe { register_slice(&slice.slice(1..3)) }.unwrap();
        registration.keep_alive(slice);
        (Key::from(registration.key()), hold(registration))
    });
    assert_eq!(key.kind(), kind);
    assert_eq!(importer.run(key, |key| bytes_behind(&key)), [2, 0, 0, 0, 3, 0, 0, 0]);

    exporter.release(registration);
    importer.eventually_maps_nothing();
    world.assert_no_early_free();
}
