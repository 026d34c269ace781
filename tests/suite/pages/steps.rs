//! An engine's range of chunks, each of which begins with a stamp, and the ways to use it.

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{
    Block, CopyQueue, Event, Events, Kind, Mapping, Op, Post, RegisterOptions, Registration,
    RemoteKey, Result, Transfer, register_with,
};
pub use testkit::{BRIEFLY, PATIENTLY, VMM};
use testkit::{Held, Key, MIB, Memory, Process, cache, hold};

pub const CHUNK: usize = 2 * MIB;

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Range {
    pub key: Key,
    pub memory: Memory,
    pub registration: Held<Registration>,
}

impl Range {
    /// Inside the exporter. Each chunk is stamped with 1.
    pub fn new(kind: Kind, chunks: usize, options: RegisterOptions) -> Self {
        let memory = Memory::reserve(kind, 0, chunks * CHUNK);
        (0..chunks).for_each(|chunk| back(memory, chunk, 1));
        Self::of(memory, options)
    }

    pub fn of(memory: Memory, options: RegisterOptions) -> Self {
        // SAFETY: each test decides when the pages go.
        let registration = unsafe { register_with(memory.ptr, memory.len, options) }.unwrap();
        Self { key: registration.key().into(), memory, registration: hold(registration) }
    }

    pub fn drop_pages(&self) {
        self.memory.unmap(0, self.memory.len);
    }

    pub fn back_all(&self, stamp: u8) {
        (0..self.memory.len / CHUNK).for_each(|chunk| back(self.memory, chunk, stamp));
    }

    pub fn swap(&self, chunk: usize, stamp: u8) {
        self.memory.unmap(chunk * CHUNK, CHUNK);
        back(self.memory, chunk, stamp);
    }

    pub fn sleep(&self) {
        self.registration.get().suspend(PATIENTLY).unwrap();
        self.drop_pages();
    }

    pub fn wake(&self, stamp: u8) {
        self.back_all(stamp);
        self.registration.get().resume().unwrap();
    }

    pub fn refresh(&self, chunk: usize) {
        self.registration.get().refresh(chunk * CHUNK, CHUNK).unwrap();
    }

    pub fn own_stamp(&self, chunk: usize) -> u8 {
        self.memory.read(chunk * CHUNK, 1)[0]
    }

    /// Inside the importer, the key to one stamp.
    pub fn key_to(&self, chunk: usize) -> RemoteKey {
        self.key.slice(chunk * CHUNK, 1).unwrap()
    }
}

pub fn back(memory: Memory, chunk: usize, stamp: u8) {
    memory.map_chunk(chunk * CHUNK, CHUNK);
    memory.write(chunk * CHUNK, &[stamp]);
}

/// As a kernel or a captured graph would read it, with no call of the library's.
pub fn stamp_at(ptr: u64, chunk: usize) -> u8 {
    Memory::at(ptr, 0, 0).read(chunk * CHUNK, 1)[0]
}

/// The calls that use a key.
#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
pub enum Way {
    Map,
    TryMap,
    Once,
    Transfer,
    Queue,
}

pub const WAYS: [Way; 5] = [Way::Map, Way::TryMap, Way::Once, Way::Transfer, Way::Queue];

pub fn prepare(op: Op, key: &RemoteKey, local: Memory, chunk: usize) -> Result<Transfer> {
    let block =
        Block { local_ptr: local.ptr, remote_offset: (chunk * CHUNK) as u64, len: 1, key_index: 0 };
    // SAFETY: local memory is never freed, and a test that unmaps it has nothing in flight.
    unsafe { Transfer::prepare(cache(), op, 0, &[key], [block]) }
}

pub fn post(transfer: &Transfer) -> Result<()> {
    transfer.post(Post::now()).and_then(|()| transfer.wait(PATIENTLY))
}

impl Way {
    /// Reads a chunk's stamp, or writes `stamp` there.
    fn copy(self, op: Op, range: &Range, chunk: usize, stamp: u8) -> Result<u8> {
        let (key, local) = (range.key_to(chunk), Memory::new(Kind::Legacy, 0, 1));
        local.write(0, &[stamp]);
        let through = |mapping: Mapping| match op {
            Op::Read => Ok(stamp_at(mapping.ptr(), 0)),
            Op::Write => mapping.write(0, &[stamp]).map(|()| stamp),
        };
        match self {
            Self::Map => return through(cache().map(&key, 0)?),
            Self::TryMap => loop {
                match cache().try_map(&key, 0)? {
                    Some(mapping) => return through(mapping),
                    None => std::thread::yield_now(),
                }
            },
            // SAFETY: local memory is never freed.
            Self::Once => unsafe {
                match op {
                    Op::Read => cache().read(&key, 0, local.ptr, Post::now(), PATIENTLY)?,
                    Op::Write => cache().write(&key, 0, local.ptr, Post::now(), PATIENTLY)?,
                }
            },
            Self::Transfer => post(&prepare(op, &range.key, local, chunk)?)?,
            Self::Queue => {
                let (mut queue, at) = (CopyQueue::new(cache())?, (chunk * CHUNK) as u64);
                // SAFETY: as above.
                unsafe { queue.push(op, 0, local.ptr, &range.key, at..at + 1, 0) }?;
                while queue.poll()?.map(|done| done.result).transpose()?.is_none() {
                    std::thread::yield_now();
                }
            }
        }
        Ok(local.read(0, 1)[0])
    }
}

pub fn kind_of<T>(result: Result<T>) -> Result<T, String> {
    result.map_err(|error| format!("{:?}", error.kind()))
}

pub fn failure<T>(kind: &str) -> Result<T, String> {
    Err(kind.into())
}

pub fn next_event() -> Event {
    Events::global().unwrap().next(PATIENTLY).unwrap().expect("an event comes")
}

pub trait Steps {
    /// A chunk's stamp, or the kind of error.
    fn stamp(&self, way: Way, range: &Range, chunk: usize) -> Result<u8, String>;
    fn set_stamp(&self, way: Way, range: &Range, chunk: usize, stamp: u8) -> Result<u8, String>;
    /// A lease on the whole range, and its pointer.
    fn map_all(&self, range: &Range) -> (Held<Mapping>, u64);
    /// That pointer, with no lease left.
    fn address(&self, range: &Range) -> u64;
    fn listen(&self);
}

impl Steps for Process {
    fn stamp(&self, way: Way, range: &Range, chunk: usize) -> Result<u8, String> {
        self.run((way, range.clone(), chunk), |(way, range, chunk)| {
            kind_of(way.copy(Op::Read, &range, chunk, 0))
        })
    }

    fn set_stamp(&self, way: Way, range: &Range, chunk: usize, stamp: u8) -> Result<u8, String> {
        self.run((way, range.clone(), chunk, stamp), |(way, range, chunk, stamp)| {
            kind_of(way.copy(Op::Write, &range, chunk, stamp))
        })
    }

    fn map_all(&self, range: &Range) -> (Held<Mapping>, u64) {
        self.run(range.key.clone(), |key| {
            let mapping = cache().map(&key, 0).unwrap();
            let ptr = mapping.ptr();
            (hold(mapping), ptr)
        })
    }

    fn address(&self, range: &Range) -> u64 {
        self.run(range.key.clone(), |key| cache().map(&key, 0).unwrap().ptr())
    }

    fn listen(&self) {
        self.run((), |()| _ = Events::global().unwrap());
    }
}
