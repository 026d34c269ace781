//! Other copies of this library in the process, as when Python has the module and a plugin has
//! `libcic`. Each has its own caches and threads, but they have one driver, and so must agree on:
//!
//! - who has a legacy or pool allocation open, since one close can unmap it for all;
//! - closing a stale mapping before another copy opens the memory that took its place;
//! - whose turn it is to make a pool call.
//!
//! A copy that is alone takes the same steps, with a registry of which it is the only member.

mod abi;
mod find;
mod registry;

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use abi::{Member, OPEN, Registry, YOURS};
pub use abi::{OpenId, Wanted};

use crate::monitor::wait::{Deadline, Wait};
use crate::os::thread::catch_panic;
use crate::{PeerId, Result, runtime};

/// The pause between two looks at another copy's open or close.
const LOOK_AGAIN: Duration = Duration::from_micros(200);
/// How soon a thread that waits for the pool turn notices that the watchdog has given up.
const TURN_SLICE: Duration = Duration::from_millis(50);

static REGISTRY: LazyLock<&Registry> = LazyLock::new(|| find::registry(&registry::OWN));
static IMPORTER: OnceLock<Importer> = OnceLock::new();

/// The cache's side of [`Member`].
pub struct Importer {
    pub make_way: fn(&Wanted) -> u32,
    pub make_room: fn(usize) -> bool,
}

/// Until this is called, the copy answers that it has no imports.
pub fn answer_with(importer: Importer) {
    let _ = IMPORTER.set(importer);
}

/// Makes this copy known to the others. Initialisation calls it once, when nothing can fail any more.
pub fn join() {
    fn answer<T: Default>(ask: impl FnOnce(&Importer) -> T) -> T {
        let mut answer = T::default();
        catch_panic(|| answer = IMPORTER.get().map(ask).unwrap_or_default());
        answer
    }
    extern "C" fn make_way(wanted: &Wanted) -> u32 {
        answer(|importer| (importer.make_way)(wanted))
    }
    extern "C" fn make_room(count: usize) -> bool {
        answer(|importer| (importer.make_room)(count))
    }
    let (size, id) = (size_of::<Member>(), runtime::process().id.0);
    (REGISTRY.join)(Box::leak(Box::new(Member { size, id, make_way, make_room })));
}

pub fn others() -> impl Iterator<Item = &'static Member> {
    let members = (0..).map_while(|index| (REGISTRY.member)(index));
    members.filter(|member| member.id != runtime::process().id.0)
}

/// The id of the copy that joined first. It stands for the process, whose allocations any copy may export.
pub fn first_id() -> PeerId {
    static FIRST: OnceLock<PeerId> = OnceLock::new();
    *FIRST.get_or_init(|| {
        (REGISTRY.member)(0).map_or(runtime::process().id, |first| PeerId(first.id))
    })
}

/// Whether `peer` is another copy in this process.
pub fn has_id(peer: PeerId) -> bool {
    others().any(|copy| copy.id == peer.0)
}

impl Member {
    pub fn make_way(&self, wanted: &Wanted) -> u32 {
        (self.make_way)(wanted)
    }

    pub fn make_room(&self, count: usize) -> bool {
        (self.make_room)(count)
    }
}

/// This copy's use of a mapping that all copies share. Its owner ends it with [`SharedOpen::leave`].
pub struct SharedOpen(Option<OpenId>);

/// While this lives, other copies wait for the open or close of a mapping. Its drop tells them that
/// the mapping does not exist.
pub struct Changing(OpenId);

impl SharedOpen {
    /// The pointer to an allocation. Calls `open` unless another copy has it mapped.
    pub fn new(id: OpenId, open: impl FnOnce() -> Result<u64>) -> Result<(u64, Self)> {
        let (mut ptr, mut wait) = (0, None);
        loop {
            match (REGISTRY.enter)(&id, &mut ptr) {
                OPEN => break,
                YOURS => {
                    let opening = Changing(id);
                    ptr = open()?;
                    std::mem::forget(opening);
                    (REGISTRY.set)(&id, ptr);
                    break;
                }
                _ => {
                    let what = &"waiting for another copy of the library to open or close memory";
                    let new = || Wait::new(what, PeerId(id.owner), Deadline::NEVER);
                    wait.get_or_insert_with(new).nap(LOOK_AGAIN)?;
                }
            }
        }
        Ok((ptr, Self(Some(id))))
    }

    /// Ends the use. If it was the last, the caller closes the mapping and then drops the result.
    pub fn leave(&mut self) -> Option<Changing> {
        let id = self.0.take().filter(|_| !runtime::is_forked_child())?;
        (REGISTRY.leave)(&id).then(|| Changing(id))
    }
}

impl Drop for Changing {
    fn drop(&mut self) {
        (REGISTRY.set)(&self.0, 0);
    }
}

/// The right to make one pool call.
pub struct PoolTurn(());

impl PoolTurn {
    pub fn take() -> Result<Self> {
        // A forked child may have inherited the turn taken.
        runtime::check_not_forked()?;
        let mut wait = None;
        while !(REGISTRY.take_pool_turn)(TURN_SLICE.as_micros() as u64) {
            let what = &"waiting for another thread's pool call";
            let new = || Wait::new(what, PeerId::NONE, Deadline::NEVER);
            wait.get_or_insert_with(new).nap(Duration::ZERO)?;
        }
        Ok(Self(()))
    }
}

impl Drop for PoolTurn {
    fn drop(&mut self) {
        // SAFETY: this value stands for the turn.
        unsafe { (REGISTRY.end_pool_turn)() }
    }
}
