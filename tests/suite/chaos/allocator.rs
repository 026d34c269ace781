//! A caching allocator that gives a freed block out again at once. It never grows, so a block that
//! stays held ends the run.

use std::sync::Mutex;

use cuda_ipc_cache::Kind;
use fastrand::Rng;
use testkit::{MIB, Memory, eventually};

use super::DEVICES;
use super::board::LEN;

const BLOCKS: usize = 96;

/// Each segment, and its free blocks.
static SEGMENTS: Mutex<Vec<(Memory, Vec<Memory>)>> = Mutex::new(Vec::new());

/// [`LEN`] bytes. Dropping it spoils them.
pub struct Block {
    pub memory: Memory,
    /// `None` for an allocation of its own, which the drop frees.
    segment: Option<usize>,
}

pub fn start(rng: &mut Rng) {
    let kinds = [Kind::Legacy, Kind::VmmFd, Kind::PoolFd, rng.choice(Kind::ALL).unwrap()];
    let segment = |kind| {
        let segment = Memory::new(kind, rng.usize(..DEVICES), 2 * MIB);
        let block = |at| Memory { ptr: segment.ptr + (at * LEN) as u64, len: LEN, ..segment };
        (segment, (0..BLOCKS).map(block).collect())
    };
    *SEGMENTS.lock().unwrap() = kinds.map(segment).into();
}

pub fn blocks_in_use((): ()) -> usize {
    SEGMENTS.lock().unwrap().iter().map(|(_, free)| BLOCKS - free.len()).sum()
}

pub fn empty_cache() {
    SEGMENTS.lock().unwrap().drain(..).for_each(|(segment, _)| segment.free());
}

impl Block {
    pub fn new(rng: &mut Rng) -> Self {
        if rng.u8(..16) == 0 {
            let (kind, device) = (rng.choice(Kind::ALL).unwrap(), rng.usize(..DEVICES));
            return Self { memory: Memory::new(kind, device, LEN), segment: None };
        }
        let (segment, mut memory) = (rng.usize(..4), None);
        eventually("a block has come back", || {
            memory = SEGMENTS.lock().unwrap()[segment].1.pop();
            memory.is_some()
        });
        Self { memory: memory.unwrap(), segment: Some(segment) }
    }

    pub fn is_cached(&self) -> bool {
        self.segment.is_some()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.memory.write(0, &[0xdd; LEN]);
        match self.segment {
            Some(segment) => SEGMENTS.lock().unwrap()[segment].1.push(self.memory),
            None => self.memory.free(),
        }
    }
}
