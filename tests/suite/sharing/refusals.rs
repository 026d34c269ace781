//! Memory that cannot be shared, and keys that claim too much.

use cuda_ipc_cache::{Error, ErrorKind, Kind, Unshareable};
use testkit::{InContext, Key, MIB, Memory, Test, World, cache, cu, tests};

use super::steps::*;
use crate::forged::{ADDRESS, LENGTH, forge};

pub fn tests() -> Vec<Test> {
    tests![
        unshareable_memory_is_named_with_its_cure,
        freed_memory_is_refused: Kind::ALL,
        an_unleased_mapping_of_a_peers_memory_is_refused: BY_ADDRESS,
        a_range_must_be_inside_its_allocation: Kind::ALL,
        a_key_that_claims_more_than_was_registered_gives_no_pointer: Kind::ALL,
    ]
}

#[track_caller]
fn assert_refused(ptr: u64, cause: Unshareable, words: [&str; 2]) {
    // SAFETY: no peer gets a key.
    let by_key_for = unsafe { cuda_ipc_cache::key_for(ptr, 8) }.unwrap_err();
    for error in [register(ptr, 8).unwrap_err(), by_key_for] {
        let message = error.to_string();
        assert!(matches!(error, Error::NotShareable { cause: c, .. } if c == cause), "{message}");
        assert!(message.starts_with(&format!("{ptr:#x} ")), "{message}");
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
}

fn unshareable_memory_is_named_with_its_cure() {
    on_each_side(&["legacy_capable_reads_false"], |world| {
        world.spawn("exporter").run((), |()| {
            use Unshareable::*;
            let (_context, on_stack, mut ptr) = (InContext::of(0), [0u8; 8], 0u64);
            assert_refused(0, NotCuda, ["not CUDA memory", "cudaMalloc"]);
            assert_refused(on_stack.as_ptr() as u64, NotCuda, ["host memory", "SharedBuffer"]);

            cu!(cuMemHostAlloc(&mut ptr, MIB, 0u32));
            assert_refused(ptr, Host, ["pinned host memory", "SharedBuffer"]);

            cu!(cuMemAllocManaged(&mut ptr, MIB, 1u32));
            assert_refused(ptr, Managed, ["managed memory", "SharedBuffer"]);

            cu!(cuMemAllocAsync(&mut ptr, MIB, 0usize));
            cu!(cuStreamSynchronize(0usize));
            assert_refused(ptr, DefaultPool, ["default pool", "export handle type"]);

            let (properties, mut chunk) = (testkit::cuda::ChunkProperties::new(0, 0), 0u64);
            let ptr = Memory::reserve(Kind::VmmFd, 0, 2 * MIB).ptr;
            cu!(cuMemCreate(&mut chunk, 2 * MIB, &properties, 0u64));
            cu!(cuMemMap(ptr, 2 * MIB, 0usize, chunk, 0u64));
            assert_refused(ptr, VmmWithoutHandleType, ["VMM memory", "requestedHandleTypes"]);
        });
    });
}

fn freed_memory_is_refused(kind: Kind) {
    World::new().spawn("exporter").run(kind, |kind| {
        let memory = Memory::new(kind, 0, 2 * MIB);
        drop(register(memory.ptr, 8).unwrap());
        memory.free();
        assert_refused(memory.ptr, Unshareable::NotCuda, ["freed", "live device pointer"]);
    });
}

fn an_unleased_mapping_of_a_peers_memory_is_refused(kind: Kind) {
    let world = simulated("");
    let (exporter, importer) = world.pair();
    importer.run(exporter.share(kind, MIB).key, |key| {
        let ptr = cache().map(&key, 0).unwrap().ptr();
        assert_refused(ptr, Unshareable::Imported, ["another process", "key"]);
    });
}

fn a_range_must_be_inside_its_allocation(kind: Kind) {
    World::new().spawn("exporter").run(kind, |kind| {
        let [Memory { ptr, len, .. }, _neighbour] =
            [kind, Kind::Legacy].map(|kind| Memory::new(kind, 0, 2 * MIB));
        let refusal = |ptr, len| register(ptr, len).unwrap_err().kind();
        assert_eq!(refusal(ptr, 0), ErrorKind::InvalidArgument);
        assert_eq!(refusal(ptr, len + 1), ErrorKind::OutOfRange);
        assert_eq!(refusal(ptr + 1, len), ErrorKind::OutOfRange);
        assert_eq!(refusal(ptr + 1, usize::MAX), ErrorKind::OutOfRange);
        assert_eq!(register(ptr + len as u64 - 1, 1).unwrap().key().len(), 1);
    });
}

/// `key` with one word changed.
fn altered(key: &Key, field: std::ops::Range<usize>, change: impl Fn(u64) -> u64) -> Key {
    forge(key, |bytes| {
        let word = bytes[field].first_chunk_mut().unwrap();
        *word = change(u64::from_le_bytes(*word)).to_le_bytes();
    })
}

fn a_key_that_claims_more_than_was_registered_gives_no_pointer(kind: Kind) {
    let world = World::new();
    let (exporter, importer) = world.pair();
    let key = exporter.run(kind, |kind| key_to(Memory::new(kind, 0, MIB), 4096, 4096));
    let other = exporter.share(kind, MIB);
    let claims = [
        altered(&key, LENGTH, |len| len + 1),
        altered(&key, LENGTH, |_| 1 << 60),
        altered(&key, ADDRESS, |address| address - 1),
        altered(&key, ADDRESS, |address| address + 1),
        altered(&key, ADDRESS, |_| other.key.remote_address()),
    ];
    for claim in &claims {
        // A miss, and then a hit.
        (0..2).for_each(|_| assert_eq!(importer.fails_to_map(claim).0, "OutOfRange"));
        assert_eq!(importer.run((), |()| cache().trim().unwrap().closed), 1);
    }
    importer.eventually_maps_nothing();
}
