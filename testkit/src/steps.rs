//! The steps that most stories are made of.

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{
    Kind, Mailbox, Mapping, Notifier, PeerAddress, RegionCache, Registration, ShareOptions,
    SharedBuffer,
};

use crate::{Held, Key, Memory, PATIENTLY, Process, eventually, hold};

/// The global cache, inside a process.
pub fn cache() -> &'static RegionCache {
    RegionCache::global().unwrap()
}

/// [`Registration::portable_key`], inside a process.
pub fn portable_key(
    registration: &Registration,
) -> cuda_ipc_cache::Result<cuda_ipc_cache::RemoteKey> {
    // SAFETY: each test decides when the memory is freed.
    unsafe { registration.portable_key() }
}

/// A notifier for the address that [`Process::open_mailbox`] gave, inside a process.
#[track_caller]
pub fn connect(address: &[u8]) -> Notifier {
    Notifier::connect(&PeerAddress::from_bytes(address).unwrap()).unwrap()
}

/// Bytes that differ with the seed, and do not repeat with the offset.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (word, i) in bytes.chunks_exact_mut(8).zip(1u64..) {
        let mixed = (i ^ seed.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        word.copy_from_slice(&(mixed ^ mixed >> 32).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// The number of fds that the calling process has open.
pub fn open_fds() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The call in which an import of this kind gets its memory.
pub const fn open_call(kind: Kind) -> &'static str {
    match kind {
        Kind::Legacy => "cuIpcOpenMemHandle_v2",
        Kind::VmmFd | Kind::VmmFabric => "cuMemMap",
        Kind::PoolFd | Kind::PoolFabric => "cuMemPoolImportPointer",
    }
}

/// The call that ends an import of this kind.
pub fn close_call(kind: Kind) -> &'static str {
    match kind {
        Kind::Legacy => "cuIpcCloseMemHandle",
        Kind::VmmFd | Kind::VmmFabric => "cuMemUnmap",
        Kind::PoolFd | Kind::PoolFabric => "cuMemFree_v2",
    }
}

/// Memory that an exporter has filled with a pattern and registered.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Shared {
    /// Its key.
    pub key: Key,
    /// The seed of its pattern.
    pub seed: u64,
    /// The allocation, in the exporter.
    pub memory: Memory,
    /// The registration, in the exporter.
    pub registration: Held<Registration>,
}

impl Shared {
    /// Fills `memory` and registers its first `len` bytes, inside the exporter.
    pub fn new(memory: Memory, len: usize) -> Self {
        use std::hash::BuildHasher;
        let seed = std::hash::RandomState::new().hash_one(0);
        memory.write(0, &pattern(seed, len));
        // SAFETY: each test decides when the memory is freed.
        let registration = unsafe { cuda_ipc_cache::register(memory.ptr, len) }.unwrap();
        Self { key: registration.key().into(), seed, memory, registration: hold(registration) }
    }

    /// Checks that `mapping` shows the pattern, inside the importer.
    #[track_caller]
    pub fn check(&self, mapping: &Mapping) {
        let mut bytes = vec![0; mapping.len()];
        mapping.read(0, &mut bytes).unwrap();
        assert!(bytes == pattern(self.seed, self.key.len()), "wrong bytes behind {:?}", self.key);
    }
}

impl Process {
    /// Allocates, fills and registers memory on device 0.
    #[track_caller]
    pub fn share(&self, kind: Kind, len: usize) -> Shared {
        self.run((kind, len), |(kind, len)| Shared::new(Memory::new(kind, 0, len), len))
    }

    /// Registers `count` ranges of 4 KiB on device 0, each in an allocation of its own. The bytes are
    /// not set, and the memory is never freed.
    pub fn register_many(&self, kind: Kind, count: usize) -> (Vec<Key>, Held<Vec<Registration>>) {
        self.run((kind, count), |(kind, count)| {
            // SAFETY: the memory is never freed.
            let one = |_| unsafe { cuda_ipc_cache::register(Memory::new(kind, 0, 4096).ptr, 4096) };
            let registrations: Vec<_> = (0..count).map(one).map(Result::unwrap).collect();
            (registrations.iter().map(|made| made.key().into()).collect(), hold(registrations))
        })
    }

    /// Maps on device 0, checks the bytes, and leaves the mapping idle.
    #[track_caller]
    pub fn read(&self, shared: &Shared) {
        self.release(self.lease(shared));
    }

    /// Maps on device 0, checks the bytes, and keeps the lease.
    #[track_caller]
    pub fn lease(&self, shared: &Shared) -> Held<Mapping> {
        self.run(shared.clone(), |shared| {
            let mapping = cache().map(&shared.key, 0).unwrap();
            shared.check(&mapping);
            hold(mapping)
        })
    }

    /// Gives the bytes of a share of a new buffer, and keeps nothing.
    #[track_caller]
    pub fn send_buffer(&self, len: usize) -> Vec<u8> {
        self.run(len, |len| {
            let buffer = SharedBuffer::new(0, len).unwrap();
            let ranges = [(buffer.ptr(), len)];
            // SAFETY: the buffer owns the range.
            let shared = unsafe { cuda_ipc_cache::share(&ranges, ShareOptions::new(), buffer) };
            shared.unwrap().to_bytes().unwrap()
        })
    }

    /// Opens a mailbox, and gives the bytes of its address too.
    #[track_caller]
    pub fn open_mailbox(&self) -> (Vec<u8>, Held<Mailbox>) {
        self.run((), |()| {
            let mailbox = Mailbox::new().unwrap();
            (mailbox.address().to_bytes().to_vec(), hold(mailbox))
        })
    }

    /// Drops a value that this process holds.
    #[track_caller]
    pub fn release<T: Send + Sync + 'static>(&self, held: Held<T>) {
        self.run(held, |held| drop(held.take()));
    }

    /// The name of the `ErrorKind` with which a map on device 0 fails, and the message.
    #[track_caller]
    pub fn fails_to_map(&self, key: &Key) -> (String, String) {
        self.run(key.clone(), |key| {
            let error = cache().map(&key, 0).unwrap_err();
            (format!("{:?}", error.kind()), error.to_string())
        })
    }

    /// Revokes, which must succeed, and then frees.
    #[track_caller]
    pub fn revoke_and_free(&self, shared: &Shared) {
        self.run(shared.clone(), |shared| {
            shared.registration.take().revoke(PATIENTLY).unwrap();
            shared.memory.free();
        });
    }

    /// Waits until the process has no entry. On the simulator it makes no call meanwhile, and must
    /// end with no import open and no VMM memory of its own.
    #[track_caller]
    pub fn eventually_maps_nothing(&self) {
        if let Some(controls) = &self.controls {
            eventually("every import is closed", || {
                let has = controls.resources();
                has.legacy_mappings + has.reservations + has.vmm_handles + has.imported_pools == 0
            });
        }
        eventually("the cache is empty", || {
            self.run((), |()| cache().stats().unwrap().total.regions) == 0
        });
    }
}
