//! A caching allocator that reuses its blocks at once, and the steps that these stories have in common.

use std::sync::Mutex;

use cuda_ipc_cache::{Kind, Opened, ShareOptions, Shared, share};
pub use testkit::{BRIEFLY, PATIENTLY};
use testkit::{Held, MIB, Memory, Process, eventually, hold, pattern};

pub const LEN: usize = 4096;
pub const BLOCKS: usize = 64;

/// `None` until the segment is allocated.
static FREE: Mutex<Option<Vec<Memory>>> = Mutex::new(None);

/// A block of the allocator. Dropping it spoils its bytes, and makes it the next to be given out.
pub struct Block(pub Memory);

impl Block {
    pub fn filled(kind: Kind, seed: u64) -> Self {
        let blocks = || {
            let segment = Memory::new(kind, 0, 2 * MIB);
            let block = |at| Memory { ptr: segment.ptr + (at * LEN) as u64, len: LEN, ..segment };
            (0..BLOCKS).map(block).collect()
        };
        Self(FREE.lock().unwrap().get_or_insert_with(blocks).pop().unwrap().fill(seed))
    }

    pub fn share(self, options: ShareOptions) -> Shared {
        // SAFETY: the block is given out again only when it is dropped.
        unsafe { share(&[(self.0.ptr, LEN)], options, self) }.unwrap()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.0.write(0, &[0; LEN]);
        FREE.lock().unwrap().as_mut().unwrap().push(self.0);
    }
}

/// The bytes of one range.
pub fn bytes_of(opened: &Opened, index: usize) -> Vec<u8> {
    let range = opened.range(index).unwrap();
    Memory::at(range.ptr, range.len, range.device).read(0, range.len)
}

/// A line of `/proc/self/maps`.
pub struct Area {
    pub start: usize,
    pub len: usize,
    pub is_writable: bool,
    pub name: String,
}

/// All that the library shares with other processes.
pub fn areas() -> Vec<Area> {
    let area = |line: &str| {
        let name = line.split_once("/memfd:cuda-ipc-cache")?.1.replace(" (deleted)", "");
        let (range, access) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        Some(Area { start, len: end - start, is_writable: access.starts_with("rw"), name })
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().filter_map(area).collect()
}

pub trait Steps {
    /// Shares a block with this pattern, and keeps nothing.
    fn send(&self, kind: Kind, seed: u64) -> Vec<u8>;
    /// Opens a share of one block, and checks its pattern.
    fn open(&self, bytes: &[u8], seed: u64) -> Held<Opened>;
    /// The kind of error with which that fails.
    fn fails_to_open(&self, bytes: &[u8]) -> String;
    /// After it has taken in all that its receivers have said.
    fn blocks_in_use(&self) -> usize;
    /// It makes no call into the library meanwhile.
    fn eventually_has_all_blocks(&self);
    /// Its live shares and their unopened copies.
    fn shares(&self) -> (u64, u64);
}

fn blocks_in_use((): ()) -> usize {
    FREE.lock().unwrap().as_ref().map_or(0, |free| BLOCKS - free.len())
}

impl Steps for Process {
    fn send(&self, kind: Kind, seed: u64) -> Vec<u8> {
        self.run((kind, seed), |(kind, seed)| {
            Block::filled(kind, seed).share(ShareOptions::new()).to_bytes().unwrap()
        })
    }

    #[track_caller]
    fn open(&self, bytes: &[u8], seed: u64) -> Held<Opened> {
        self.run((bytes.to_vec(), seed), |(bytes, seed)| {
            let opened = Shared::from_bytes(&bytes).unwrap().open(None, PATIENTLY).unwrap();
            assert!(bytes_of(&opened, 0) == pattern(seed, LEN), "wrong bytes");
            hold(opened)
        })
    }

    #[track_caller]
    fn fails_to_open(&self, bytes: &[u8]) -> String {
        self.run(bytes.to_vec(), |bytes| {
            format!(
                "{:?}",
                Shared::from_bytes(&bytes).unwrap().open(None, PATIENTLY).unwrap_err().kind()
            )
        })
    }

    fn blocks_in_use(&self) -> usize {
        self.run((), |()| cuda_ipc_cache::reclaim(PATIENTLY).unwrap());
        self.run((), blocks_in_use)
    }

    #[track_caller]
    fn eventually_has_all_blocks(&self) {
        eventually("every block is free", || self.run((), blocks_in_use) == 0);
    }

    fn shares(&self) -> (u64, u64) {
        self.run((), |()| {
            let shares = testkit::cache().stats().unwrap().shares;
            (shares.live, shares.unopened)
        })
    }
}
