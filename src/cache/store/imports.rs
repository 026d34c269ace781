//! Opened allocations. All caches share each one, because one close can unmap every open of it.
//!
//! An import is opening, open or closing. Whoever meets it opening or closing waits, unlocked.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::records::Link;
use super::{Granted, Store, remove_and_shrink};
use crate::PeerId;
use crate::sync::Condvar;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ImportId {
    pub exporter: PeerId,
    pub allocation: [u64; 2],
    /// Imports in different scopes have nothing to do with each other.
    pub scope: u64,
}

/// What the driver knows a legacy or pool import by. While an import with the same handle or an
/// overlapping range is open, the driver refuses the new one, or hands back the old memory.
#[derive(Clone, Copy)]
pub struct DriverIdentity {
    /// Names the exporter's process. Imports of one allocation with one owner share the driver's mapping,
    /// even if other copies of the library have exported them.
    pub owner: PeerId,
    /// The exporter's range. Empty if unknown.
    pub base: u64,
    pub len: u64,
    /// Higher for a later allocation of one exporter. 0 if unknown.
    pub birth: u64,
    /// The exporter's pid number, which a restart may repeat. 0 if unknown.
    pub pid: u32,
    pub handle: [u64; 2],
}

impl DriverIdentity {
    /// The names of the address space that its range lies in. All copies of the library in the exporter's
    /// process have the owner in common, but an unwatched key tells only its own copy.
    fn spaces(&self, id: &ImportId) -> impl Iterator<Item = PeerId> + use<> {
        [id.exporter].into_iter().chain((self.owner != id.exporter).then_some(self.owner))
    }
}

pub struct Import<M> {
    /// `None` while opening or closing.
    memory: Option<Arc<M>>,
    /// The number of its [`ImportRef`]s.
    pub references: usize,
    pub entries: Link,
    /// How many of the entries each cache has, so that a cache counts the bytes once.
    caches: SmallVec<[(u64, usize); 1]>,
    pub identity: Option<DriverIdentity>,
    /// Its memory has been freed; it takes no new entry.
    pub stale: bool,
    /// See [`Store::set_incomplete`].
    pub incomplete: bool,
    /// Its close has had to wait for a graph capture, which may be that of a thread that waits for it.
    pub is_held_up: bool,
    /// Its base, if it has been in [`Imports::displaceable`].
    pub displaceable_at: Option<u64>,
    /// Made by the first thread that waits for this import to change.
    pub changed: Option<Arc<Condvar>>,
}

pub struct Imports<M> {
    pub all: HashMap<ImportId, Import<M>>,
    /// The end of each range, by [address space](DriverIdentity::spaces), scope, base and exporter. The
    /// ranges of unlike allocations do not overlap.
    by_range: BTreeMap<(PeerId, u64, u64, PeerId), (u64, ImportId)>,
    by_handle: HashMap<(u64, [u64; 2]), SmallVec<[ImportId; 1]>>,
    /// Those whose exporter has died, by its pid.
    by_dead_pid: HashMap<u32, HashSet<ImportId>>,
    /// Those of [`Store::displace`], by exporter and base. The ranges do not overlap.
    pub displaceable: BTreeMap<(PeerId, u64), (u64, ImportId)>,
}

/// Keeps an import open. The last one to be dropped closes it, so none is dropped under the lock.
pub struct ImportRef<M: 'static, G: Granted> {
    pub(super) store: &'static Store<M, G>,
    pub id: ImportId,
    memory: Option<Arc<M>>,
}

impl<M> Import<M> {
    /// Counts an entry of a cache. Says whether it is the cache's first on this import.
    pub fn join_cache(&mut self, cache_id: u64) -> bool {
        let known = self.caches.iter_mut().find(|(id, _)| *id == cache_id);
        let is_first = known.map(|(_, entries)| *entries += 1).is_none();
        self.caches.extend(is_first.then_some((cache_id, 1)));
        is_first
    }

    /// Undoes [`Import::join_cache`]. Says whether the entry was the cache's last on this import.
    pub fn leave_cache(&mut self, cache_id: u64) -> bool {
        let before = self.caches.len();
        self.caches.retain(|(id, entries)| {
            *entries -= usize::from(*id == cache_id);
            *entries > 0
        });
        self.caches.len() < before
    }

    /// Drops a reference under the lock, which is possible as long as that closes nothing.
    pub fn release_unless_last<G: Granted>(
        &mut self,
        mut reference: ImportRef<M, G>,
    ) -> Option<ImportRef<M, G>> {
        if self.references == 1 {
            return Some(reference);
        }
        self.references -= 1;
        reference.memory = None;
        std::mem::forget(reference);
        None
    }

    pub fn wake_waiters(&mut self) {
        if let Some(changed) = self.changed.take() {
            changed.notify_all();
        }
    }
}

impl<M> Default for Imports<M> {
    fn default() -> Self {
        let (all, by_range, by_handle, by_dead_pid, displaceable) = Default::default();
        Self { all, by_range, by_handle, by_dead_pid, displaceable }
    }
}

impl<M> Imports<M> {
    pub fn of<G: Granted>(&mut self, reference: &ImportRef<M, G>) -> &mut Import<M> {
        self.all.get_mut(&reference.id).expect("an import outlives its references")
    }

    /// A new reference to an import, if it is open.
    pub fn share<G: Granted>(
        &mut self,
        store: &'static Store<M, G>,
        id: ImportId,
    ) -> Option<ImportRef<M, G>> {
        let import = self.all.get_mut(&id)?;
        // Once a bare handle's last lease has ended, the same bytes may stand for other memory.
        if id.exporter == PeerId::NONE && import.entries.is_none() {
            return None;
        }
        let memory = Some(import.memory.clone()?);
        import.references += 1;
        Some(ImportRef { store, id, memory })
    }

    /// Adds an import that the caller is about to open.
    pub fn begin<G: Granted>(
        &mut self,
        store: &'static Store<M, G>,
        id: ImportId,
        identity: Option<DriverIdentity>,
    ) -> ImportRef<M, G> {
        if let Some(identity @ DriverIdentity { base, len, handle, .. }) = identity {
            self.by_handle.entry((id.scope, handle)).or_default().push(id);
            for space in identity.spaces(&id).filter(|_| len > 0) {
                self.by_range.insert((space, id.scope, base, id.exporter), (base + len, id));
            }
        }
        let import = Import {
            memory: None,
            references: 1,
            entries: None,
            caches: SmallVec::new(),
            identity,
            stale: false,
            incomplete: false,
            is_held_up: false,
            displaceable_at: None,
            changed: None,
        };
        self.all.insert(id, import);
        ImportRef { store, id, memory: None }
    }

    fn remove(&mut self, id: &ImportId) {
        let Some(mut import) = remove_and_shrink(&mut self.all, id) else { return };
        import.wake_waiters();
        if let Some(at) = import.displaceable_at.map(|base| (id.exporter, base))
            && self.displaceable.get(&at).is_some_and(|(_, there)| there == id)
        {
            self.displaceable.remove(&at);
        }
        let Some(identity) = import.identity else { return };
        let DriverIdentity { base, len, pid, handle, .. } = identity;
        let with_handle = self.by_handle.entry((id.scope, handle)).or_default();
        with_handle.retain(|other| other != id);
        if with_handle.is_empty() {
            remove_and_shrink(&mut self.by_handle, &(id.scope, handle));
        }
        for space in identity.spaces(id).filter(|_| len > 0) {
            self.by_range.remove(&(space, id.scope, base, id.exporter));
        }
        if self.by_dead_pid.get_mut(&pid).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
            self.by_dead_pid.remove(&pid);
        }
    }

    pub fn note_dead_exporter(&mut self, id: &ImportId) {
        if let Some(identity) = self.all.get(id).and_then(|import| import.identity) {
            self.by_dead_pid.entry(identity.pid).or_default().insert(*id);
        }
    }

    /// The other imports that must be closed before this one is opened.
    pub fn in_the_way(&self, id: &ImportId, new: &DriverIdentity) -> Vec<ImportId> {
        let end = new.base + new.len;
        let overlapped = new.spaces(id).flat_map(|space| {
            let at = |base| (space, id.scope, base, PeerId::NONE);
            let before_end = self.by_range.range(at(0)..at(end));
            before_end.rev().map(|(_, old)| old).take_while(|(end, _)| *end > new.base)
        });
        let of_same_pid = self.by_dead_pid.get(&new.pid).into_iter().flatten().filter(|old| {
            let overlaps = |old: DriverIdentity| old.base < end && new.base < old.base + old.len;
            old.scope == id.scope && self.all[*old].identity.is_some_and(overlaps)
        });
        let same_handle = self.by_handle.get(&(id.scope, new.handle)).into_iter().flatten();
        let all = overlapped.map(|(_, old)| old).chain(of_same_pid).chain(same_handle);
        let is_shared = |old: &ImportId| {
            old.allocation == id.allocation
                && self.all[old].identity.is_some_and(|it| it.owner == new.owner)
        };
        all.filter(|old| !is_shared(old)).copied().collect()
    }
}

impl<M, G: Granted> ImportRef<M, G> {
    /// Completes an [`ImportTurn::Mine`](super::ImportTurn::Mine).
    pub fn fill(&mut self, memory: M) {
        self.memory = Some(Arc::new(memory));
        let mut state = self.store.state.lock();
        let import = state.imports.of(self);
        import.memory = self.memory.clone();
        import.wake_waiters();
    }
}

impl<M, G: Granted> Deref for ImportRef<M, G> {
    type Target = M;

    fn deref(&self) -> &M {
        self.memory.as_ref().expect("the opener fills its import before it uses it")
    }
}

impl<M, G: Granted> Drop for ImportRef<M, G> {
    fn drop(&mut self) {
        // This closes nothing, since the table has a clone.
        self.memory = None;
        let mut state = self.store.state.lock();
        let import = state.imports.of(self);
        import.references -= 1;
        if import.references > 0 {
            return;
        }
        let memory = import.memory.take();
        drop(state);
        drop(memory);
        self.store.state.lock().imports.remove(&self.id);
    }
}
