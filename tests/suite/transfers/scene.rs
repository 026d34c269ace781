//! What most stories about transfers begin with.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use cuda_ipc_cache::{
    Block, CopyMethod, DType, Error, Kind, Layout, Mailbox, Notifier, Op, Post, Result, Transfer,
};
use rustix::event::{PollFd, PollFlags, Timespec};
use testkit::sim::Controls;
use testkit::{
    Held, HostStream, InContext, MIB, Memory, PATIENCE, Process, Shared, Wire, World, cache,
    connect, cu, hold, pattern,
};

/// The length of each side.
pub const LEN: usize = 2 * MIB;
/// Ends before the hang guard does, so that a failure says what was waited for.
pub const LONG: Duration = Duration::from_secs(PATIENCE.as_secs() / 2);
/// Time for a transfer to finish, if it wrongly could.
pub const MOMENT: Duration = Duration::from_millis(20);
pub const METHODS: [CopyMethod; 2] = [CopyMethod::Batch, CopyMethod::Kernel];
const LOCAL_SEED: u64 = 7;

/// An exporter that shares memory, and an importer with as much of its own.
pub struct Scene {
    pub exporter: Process,
    pub importer: Process,
    pub sides: Sides,
    pub world: World,
}

impl Scene {
    pub fn new() -> Self {
        Self::on(World::new(), Kind::Legacy)
    }

    pub fn on(world: World, kind: Kind) -> Self {
        let (exporter, importer) = world.pair();
        let sides = Sides::new(&importer, exporter.share(kind, LEN));
        Self { exporter, importer, sides, world }
    }

    /// Runs `story` in the importer.
    #[track_caller]
    pub fn run<R: Wire>(&self, story: fn(Sides) -> R) -> R {
        self.importer.run(self.sides.clone(), story)
    }

    /// The importer's driver, counting calls from now on.
    pub fn count_calls(&self) -> &Controls {
        let controls = self.importer.controls();
        controls.record(true);
        controls.clear_calls();
        controls
    }

    /// Posts a read of everything behind a shut gate.
    pub fn start_stuck_read(&self) -> (Held<Transfer>, Gate) {
        self.run(|sides| {
            let (transfer, gate) = (sides.whole(Op::Read), Gate::new());
            transfer.post(Post::after(&gate.stream)).unwrap();
            (hold(transfer), gate)
        })
    }

    /// The shared memory, as its exporter sees it.
    pub fn remote_bytes(&self) -> Vec<u8> {
        self.exporter.run(self.sides.shared.memory, |memory| memory.read(0, LEN))
    }
}

/// The two sides of a transfer, for use in the importer.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Sides {
    pub shared: Shared,
    pub local: Memory,
}

impl Sides {
    pub fn new(importer: &Process, shared: Shared) -> Self {
        let local = importer.run((), |()| Memory::new(Kind::Legacy, 0, LEN).fill(LOCAL_SEED));
        Self { shared, local }
    }

    pub fn block(&self, local_offset: u64, remote_offset: u64, len: u64) -> Block {
        Block { local_ptr: self.local.ptr + local_offset, remote_offset, len, key_index: 0 }
    }

    /// Blocks that cannot be merged: the local side goes up, and the remote side down.
    pub fn scattered(&self, count: u64, len: u64) -> Vec<Block> {
        (0..count).map(|i| self.block(i * len, (count - 1 - i) * len, len)).collect()
    }

    pub fn try_prepare(&self, op: Op, blocks: impl IntoIterator<Item = Block>) -> Result<Transfer> {
        // SAFETY: the stories free no local memory while it is in flight.
        unsafe { Transfer::prepare(cache(), op, 0, &[&*self.shared.key], blocks) }
    }

    #[track_caller]
    pub fn prepare(&self, op: Op, blocks: impl IntoIterator<Item = Block>) -> Transfer {
        self.try_prepare(op, blocks).unwrap()
    }

    /// All of one side to the other, in two copies.
    #[track_caller]
    pub fn whole(&self, op: Op) -> Transfer {
        let half = LEN as u64 / 2;
        self.prepare(op, [self.block(half, half, half), self.block(0, 0, half)])
    }

    /// Puts back the bytes that the local side began with.
    pub fn reset_local(&self) {
        self.local.fill(LOCAL_SEED);
    }

    pub fn first_local_bytes(&self) -> Vec<u8> {
        pattern(LOCAL_SEED, LEN)
    }

    pub fn first_remote_bytes(&self) -> Vec<u8> {
        pattern(self.shared.seed, LEN)
    }

    #[track_caller]
    pub fn assert_all_was_read(&self) {
        assert!(self.local.read(0, LEN) == self.first_remote_bytes(), "not the exporter's bytes");
    }

    /// Checks that these blocks have been read, and that no other local byte has changed.
    #[track_caller]
    pub fn assert_read(&self, blocks: &[Block]) {
        let (mut expected, remote) = (self.first_local_bytes(), self.first_remote_bytes());
        for block in blocks {
            let (to, from) = (block.local_ptr - self.local.ptr, block.remote_offset);
            let source = &remote[from as usize..][..block.len as usize];
            expected[to as usize..][..source.len()].copy_from_slice(source);
        }
        assert!(self.local.read(0, LEN) == expected, "the local side has the wrong bytes");
    }
}

/// Holds up a stream until the host opens it, on a GPU as on the simulator.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Gate {
    pub stream: HostStream,
    word: u64,
}

impl Gate {
    pub fn new() -> Self {
        Self::across(HostStream::new(0))
    }

    pub fn across(stream: HostStream) -> Self {
        let gate = Self { stream, word: pinned(4).ptr };
        gate.set(0);
        let _context = InContext::of(0);
        cu!(cuStreamWaitValue32_v2(stream.0, gate.word, 1u32, 0u32));
        gate
    }

    /// Queues a producer behind the gate.
    pub fn then_fill(self, memory: Memory, byte: u8) -> Self {
        let _context = InContext::of(0);
        cu!(cuMemsetD8Async(memory.ptr, byte, memory.len, self.stream.0));
        self
    }

    pub fn open(self) {
        self.set(1);
    }

    fn set(self, value: u32) {
        // SAFETY: the word is aligned host memory that is never freed.
        unsafe { AtomicU32::from_ptr(self.word as *mut u32) }.store(value, Ordering::SeqCst);
    }
}

/// Pinned host memory, which is never freed.
pub fn pinned(len: usize) -> Memory {
    const PORTABLE_AND_MAPPED: u32 = 3;
    let (_context, mut ptr) = (InContext::of(0), 0u64);
    cu!(cuMemHostAlloc(&mut ptr, len, PORTABLE_AND_MAPPED));
    Memory { ptr, len, kind: Kind::Legacy, device: 0 }
}

#[track_caller]
pub fn complete(transfer: &Transfer) {
    transfer.post(Post::now()).unwrap();
    transfer.wait(LONG).unwrap();
}

#[track_caller]
pub fn using(method: CopyMethod, mut transfer: Transfer) -> Transfer {
    assert_eq!(transfer.set_method(method).unwrap(), method);
    transfer
}

#[track_caller]
pub fn assert_stays_in_flight(transfer: &Transfer) {
    let outcome = transfer.wait(MOMENT);
    assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
}

pub fn launches_and_batches(driver: &Controls) -> [u64; 2] {
    ["cuLaunchKernel", "cuMemcpyBatchAsync_v2"].map(|symbol| driver.count(symbol))
}

pub fn bytes(shape: &[i64]) -> Layout {
    Layout::new(DType::Int8, shape).unwrap()
}

pub fn leased_regions() -> u64 {
    cache().stats().unwrap().total.leased_regions
}

pub fn is_readable(fd: &impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    rustix::event::poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// A mailbox in one process, and a notifier for it in another.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Line {
    pub mailbox: Held<Mailbox>,
    pub notifier: Held<Notifier>,
}

impl Line {
    pub fn new(sender: &Process, receiver: &Process) -> Self {
        let (address, mailbox) = receiver.open_mailbox();
        Self { mailbox, notifier: sender.run(address, |address| hold(connect(&address))) }
    }

    /// In the sender.
    #[track_caller]
    pub fn send(self, bytes: &[u8]) {
        self.notifier.get().send(bytes, LONG).unwrap();
    }

    /// In the receiver.
    #[track_caller]
    pub fn receive(self) -> Vec<u8> {
        self.mailbox.get().receive(LONG).unwrap().expect("a notification").bytes
    }

    /// All that was sent and has not been received, which a last message flushes out.
    #[track_caller]
    pub fn drain(self, sender: &Process, receiver: &Process) -> Vec<Vec<u8>> {
        let last = sender.start(self, |line| line.send(b"that is all"));
        let all = receiver.run(self, |line| {
            std::iter::repeat_with(|| line.receive()).take_while(|n| n != b"that is all").collect()
        });
        last.wait();
        all
    }
}
