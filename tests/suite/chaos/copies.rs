//! GPU work that a thread leaves in flight while it goes on with other operations.

use std::sync::Arc;

use cuda_ipc_cache::{Block, CopyMethod, Op, Post, SharedBuffer, Transfer};
use testkit::{HostStream, InContext, Memory, PATIENCE, cu, pattern};

use super::actor::{Actor, bytes_at};
use super::board::{LEN, Offer, Tally};

/// The local buffer has an area for each use, of one range for each of two keys.
const AWAITED: usize = 0;
const ABANDONED: usize = 2 * LEN;
const HOST_COPY: usize = 4 * LEN;
const STAMP: usize = 5 * LEN;
const BLOCK: usize = LEN / 4;

/// What a copy on the host's stream reads.
#[allow(clippy::large_enum_variant, reason = "each process has one")]
pub enum Source {
    Offer(Offer),
    Share { seed: u64 },
}

pub struct Copies {
    local: Arc<SharedBuffer>,
    pub stream: HostStream,
    transfer: Option<(Transfer, Vec<Offer>)>,
    host_copy: Option<Source>,
}

impl Copies {
    pub fn new(device: usize) -> Self {
        let local = Arc::new(SharedBuffer::new(device, 6 * LEN).unwrap());
        Self { local, stream: HostStream::new(device), transfer: None, host_copy: None }
    }

    pub fn abandon(&mut self) {
        self.transfer = None;
    }

    pub fn stamp_area(&self) -> u64 {
        self.at(STAMP)
    }

    fn at(&self, offset: usize) -> u64 {
        self.local.ptr() + offset as u64
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let (ptr, len, device) = (self.local.ptr(), self.local.len(), self.local.device());
        Memory::at(ptr, len, device).write(offset, bytes);
    }
}

impl Actor {
    /// A write puts back the bytes that are there, so only one that runs too late changes any.
    pub fn transfer(&mut self) -> Option<()> {
        let offers = vec![self.pick()?, self.pick()?];
        self.finish_transfer();
        let area = if self.rng.u8(..4) == 0 { ABANDONED } else { AWAITED };
        let may_write = area == AWAITED && offers.iter().all(|offer| !offer.automatic);
        let op = if may_write && self.rng.bool() { Op::Write } else { Op::Read };
        for (i, offer) in offers.iter().enumerate() {
            let seed = if op == Op::Write { offer.seed } else { 0 };
            self.copies.write(AWAITED + i * LEN, &pattern(seed, LEN));
        }
        let (cache, start) = (self.cache(), self.copies.at(area));
        // Backwards, so that no two are merged.
        let blocks = (0..2 * LEN).step_by(BLOCK).rev().map(|at| Block {
            local_ptr: start + at as u64,
            remote_offset: (at % LEN) as u64,
            len: BLOCK as u64,
            key_index: (at / LEN) as u32,
        });
        let keys = [&*offers[0].keys[0], &*offers[1].keys[1]];
        // SAFETY: the transfer keeps the local buffer alive.
        let prepared = unsafe { Transfer::prepare(&cache, op, self.device, &keys, blocks) };
        let Some(mut transfer) = self.tolerate(prepared, &offers) else { return Some(()) };
        transfer.keep_alive(self.copies.local.clone());
        let method = if self.rng.u8(..4) == 0 { CopyMethod::Kernel } else { CopyMethod::Batch };
        let method = self.tolerate(transfer.set_method(method), &[]);
        let stream = self.copies.stream;
        let post = if self.rng.bool() { Post::after(&stream) } else { Post::now().event(0) };
        if self.tolerate(transfer.post(post), &offers).is_some() {
            let is_kernel = method == Some(CopyMethod::Kernel);
            self.board.count(if is_kernel { Tally::KernelTransfers } else { Tally::Transfers });
        }
        if area == AWAITED {
            self.copies.transfer = Some((transfer, offers));
        }
        Some(())
    }

    fn finish_transfer(&mut self) {
        let Some((transfer, offers)) = self.copies.transfer.take() else { return };
        if self.tolerate(transfer.wait(PATIENCE / 2), &offers).is_some() {
            let bytes = bytes_at(self.copies.at(AWAITED), 2 * LEN, self.device);
            offers
                .iter()
                .zip(bytes.chunks(LEN))
                .for_each(|(it, bytes)| self.check_bytes(it, bytes));
        }
    }

    pub fn release_after(&mut self) -> Option<()> {
        let offer = self.pick()?;
        if let Some(mapping) = self.map(&offer) {
            let stream = self.start_host_copy(mapping.ptr(), Source::Offer(offer));
            mapping.release_after(&stream);
        }
        Some(())
    }

    /// Queues a read of `ptr`, whose bytes are checked when the next one starts.
    pub fn start_host_copy(&mut self, ptr: u64, source: Source) -> HostStream {
        self.finish_host_copy();
        let _context = InContext::of(self.device);
        cu!(cuMemcpyDtoDAsync_v2(self.copies.at(HOST_COPY), ptr, LEN, self.copies.stream.0));
        self.copies.host_copy = Some(source);
        self.board.count(Tally::DeferredReleases);
        self.copies.stream
    }

    fn finish_host_copy(&mut self) {
        let Some(source) = self.copies.host_copy.take() else { return };
        self.copies.stream.synchronize();
        let bytes = bytes_at(self.copies.at(HOST_COPY), LEN, self.device);
        match source {
            Source::Offer(offer) => self.check_bytes(&offer, &bytes),
            Source::Share { seed } => {
                assert!(bytes == pattern(seed, LEN), "a late read: {bytes:?}")
            }
        }
    }

    pub fn finish_copies(&mut self) {
        self.finish_transfer();
        self.finish_host_copy();
    }
}
