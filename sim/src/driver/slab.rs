//! Objects that a handle finds without a lock. Their memory is never freed, only reused, so a
//! stale handle is an error and not a crash.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock};

use crate::abi::{OUT_OF_MEMORY, Outcome};
use crate::sys::locked;

const CHUNK: usize = 64;
const CHUNKS: usize = 4096;
/// Indices fit in this many bits.
pub const INDEX_BITS: u32 = (CHUNK * CHUNKS).ilog2();

/// A handle is a serial number, an index and the slab's tag, from the top down.
pub struct Slab<T> {
    chunks: Box<[Chunk<T>]>,
    spare: Mutex<Spare>,
    tag: u64,
}

type Chunk<T> = OnceLock<Box<[Entry<T>]>>;

/// Aligned so that threads with objects of their own share no cache line.
#[derive(Default)]
#[repr(align(64))]
struct Entry<T> {
    handle: AtomicU64,
    value: T,
}

#[derive(Default)]
struct Spare {
    indices: Vec<usize>,
    used: usize,
    serial: u64,
}

pub fn index_of(handle: u64) -> usize {
    (handle >> 8) as usize % (CHUNK * CHUNKS)
}

impl<T: Default> Slab<T> {
    pub fn new(tag: u64) -> Self {
        Self {
            chunks: (0..CHUNKS).map(|_| OnceLock::new()).collect(),
            spare: Mutex::default(),
            tag,
        }
    }

    /// Lets `prepare` set up an object, which may have been used before, and returns its handle.
    pub fn insert(&self, prepare: impl FnOnce(u64, &T)) -> Outcome<u64> {
        let mut spare = locked(&self.spare);
        let index = spare.indices.pop().unwrap_or(spare.used);
        let chunk = self.chunks.get(index / CHUNK).ok_or(OUT_OF_MEMORY)?;
        spare.used = spare.used.max(index + 1);
        spare.serial += 1;
        let handle = (spare.serial << INDEX_BITS | index as u64) << 8 | self.tag;
        drop(spare);
        let entry =
            &chunk.get_or_init(|| (0..CHUNK).map(|_| Entry::default()).collect())[index % CHUNK];
        prepare(handle, &entry.value);
        entry.handle.store(handle, Release);
        Ok(handle)
    }

    #[inline]
    fn entry(&self, index: usize) -> Option<&Entry<T>> {
        self.chunks.get(index / CHUNK)?.get()?.get(index % CHUNK)
    }

    #[inline]
    pub fn get(&self, handle: u64) -> Option<&T> {
        let entry = self.entry(index_of(handle))?;
        (handle != 0 && entry.handle.load(Acquire) == handle).then_some(&entry.value)
    }

    /// The object at an index that has been handed out, whether or not it still has a handle.
    #[inline]
    pub fn at(&self, index: usize) -> &T {
        &self.entry(index).expect("the index came from a handle").value
    }

    /// Every object that has been handed out, with or without a handle now.
    pub fn all(&self) -> impl Iterator<Item = &T> {
        let used = locked(&self.spare).used;
        (0..used).filter_map(|index| self.entry(index)).map(|entry| &entry.value)
    }

    /// Invalidates a handle; the object stays out of use until [`Self::recycle`].
    pub fn retire(&self, handle: u64) -> Option<&T> {
        let entry = self.entry(index_of(handle)).filter(|_| handle != 0)?;
        entry.handle.compare_exchange(handle, 0, Acquire, Relaxed).ok().map(|_| &entry.value)
    }

    pub fn recycle(&self, handle: u64) {
        locked(&self.spare).indices.push(index_of(handle));
    }
}
