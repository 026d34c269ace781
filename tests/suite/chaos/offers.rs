//! A thread as an exporter: it shares memory in every way, and takes it back in every way.

use std::time::Duration;

use cuda_ipc_cache::{
    Error, Kind, Registration, RemoteKey, Result, SharedBuffer, key_for, register, revoke_all,
};
use testkit::{Key, MIB, Memory, PATIENCE, pattern};

use super::actor::Actor;
use super::board::{LEN, OFFERS, Offer, SLOTS_PER_THREAD, Tally};

#[derive(Default)]
pub struct Offers {
    standing: [Option<Backing>; OFFERS],
    /// Revocations that were begun with a zero timeout.
    revoking: Vec<(Range, Vec<Registration>)>,
}

enum Backing {
    Registered(Range, Vec<Registration>),
    /// A `SharedBuffer`, or a registration that owns its memory.
    Owned {
        _freed_on_drop: Box<dyn Send>,
    },
    Automatic(Memory),
}

/// The offered part of an allocation.
#[derive(Clone, Copy)]
struct Range {
    memory: Memory,
    offset: usize,
}

impl Range {
    fn ptr(self) -> u64 {
        self.memory.ptr + self.offset as u64
    }

    fn register(self) -> Result<Registration> {
        // SAFETY: `Range::free` follows the revocation.
        unsafe { register(self.ptr(), LEN) }
    }

    /// A lease that has outlived the revocation sees wrong bytes from here on.
    fn free(self) {
        self.memory.write(self.offset, &[0xdd; LEN]);
        self.memory.free();
    }
}

struct FreeOnDrop(Range);

impl Drop for FreeOnDrop {
    fn drop(&mut self) {
        self.0.free();
    }
}

impl Actor {
    /// Takes back what one of this thread's slots offers, and offers something else.
    pub fn renew(&mut self, own_slot: usize) {
        let spare = self.withdraw(own_slot);
        let seed = self.rng.u64(1..);
        let shared = self.share(spare, &pattern(seed, LEN));
        let Some((backing, keys)) = self.tolerate(shared, &[]) else { return };
        let (slot, automatic) = (self.slot(own_slot), matches!(backing, Backing::Automatic(_)));
        self.board.post(&Offer { keys: keys.map(Key), seed, slot, life: self.life, automatic });
        self.offers.standing[own_slot] = Some(backing);
        self.board.count(Tally::Offers);
    }

    pub fn slot(&self, own_slot: usize) -> usize {
        self.number * SLOTS_PER_THREAD + own_slot
    }

    fn share(&mut self, spare: Option<Range>, bytes: &[u8]) -> Result<(Backing, [RemoteKey; 2])> {
        let (kind, way) = (self.rng.choice(Kind::ALL).unwrap(), self.rng.u8(..8));
        let twice = |key: &RemoteKey| [key.clone(), key.clone()];
        if way == 0 && spare.is_none() {
            let buffer = SharedBuffer::with_kind(kind, self.device, LEN)?;
            buffer.write(0, bytes)?;
            let keys = twice(buffer.key());
            return Ok((Backing::Owned { _freed_on_drop: Box::new(buffer) }, keys));
        }
        let range = spare.unwrap_or_else(|| self.allocate(kind));
        range.memory.write(range.offset, bytes);
        let is_vmm = matches!(range.memory.kind, Kind::VmmFd | Kind::VmmFabric);
        let shared = match way {
            1 => range.register().map(|mut registration| {
                let keys = twice(registration.key());
                registration.keep_alive(FreeOnDrop(range));
                (Backing::Owned { _freed_on_drop: Box::new(registration) }, keys)
            }),
            // SAFETY: importers do not trust what they read after the withdrawal.
            2..5 if is_vmm || self.plan.frees_unrevoked => unsafe { key_for(range.ptr(), LEN) }
                .map(|key| (Backing::Automatic(range.memory), twice(&key))),
            _ => (0..=way % 2).map(|_| range.register()).collect::<Result<Vec<_>>>().map(|all| {
                let keys = [0, all.len() - 1].map(|which| all[which].key().clone());
                (Backing::Registered(range, all), keys)
            }),
        };
        shared.inspect_err(|_| range.free())
    }

    fn allocate(&mut self, kind: Kind) -> Range {
        if let Kind::VmmFd | Kind::VmmFabric = kind {
            let chunks = self.rng.usize(1..=3);
            let memory = Memory::of_chunks(kind, self.device, &vec![2 * MIB; chunks]);
            // Across the last two chunks, if there are two.
            return Range { memory, offset: (memory.len - 2 * MIB).saturating_sub(LEN / 2) };
        }
        let len = self.rng.choice([LEN, 4096, MIB, 2 * MIB, 4 * MIB]).unwrap();
        Range { memory: Memory::new(kind, self.device, len), offset: self.rng.usize(..=len - LEN) }
    }

    /// May hand back memory that is revoked, to be used again.
    fn withdraw(&mut self, own_slot: usize) -> Option<Range> {
        self.poll_revocations(Duration::ZERO);
        self.board.withdraw(self.slot(own_slot));
        match self.offers.standing[own_slot].take()? {
            Backing::Registered(range, registrations) if self.rng.bool() => {
                self.offers.revoking.push((range, registrations));
                self.poll_revocations(Duration::ZERO);
            }
            Backing::Registered(range, registrations) => {
                // Two threads that each waited with a lease in hand would wait for each other.
                self.drop_leases();
                if self.rng.bool() {
                    revoke_all(&registrations, PATIENCE / 2).unwrap();
                }
                drop(registrations);
                self.board.count(Tally::Revocations);
                if self.rng.bool() {
                    return Some(range);
                }
                range.free();
            }
            Backing::Owned { .. } => {}
            Backing::Automatic(memory) => memory.free(),
        }
        None
    }

    fn poll_revocations(&mut self, timeout: Duration) {
        self.offers.revoking.retain(|(range, all)| match revoke_all(all, timeout) {
            Ok(()) => {
                range.free();
                self.board.count(Tally::Revocations);
                false
            }
            Err(Error::StillLeased { holders }) if timeout.is_zero() && !holders.is_empty() => true,
            Err(error) => panic!("{error:?}"),
        });
    }

    pub fn withdraw_all(&mut self) {
        (0..OFFERS).filter_map(|slot| self.withdraw(slot)).for_each(Range::free);
        self.poll_revocations(PATIENCE / 2);
    }
}
