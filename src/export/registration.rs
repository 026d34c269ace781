//! Making memory available to peers.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use zerocopy::IntoBytes;

use super::admit::admit;
use super::allocation::Allocation;
use super::end::Mappings;
use super::follow::Reason;
use super::locate::Located;
use super::sites::site_key;
use super::table::{Owner, TABLE};
use super::{RegisterOptions, Revocation, revoke_all, sweep};
use crate::handle::{Layout, MAX_CHUNKS, fingerprint};
use crate::key::KeyFlags;
use crate::{Error, Kind, RemoteKey, Result, runtime};

/// How long dropping a registration that owns its memory waits, so that the memory is usually free
/// when the drop returns.
const OWNER_WAIT: Duration = Duration::from_millis(100);

/// A range of this process's GPU memory that peers may map.
///
/// Dropping it revokes it, and waits up to [`Config::peer_timeout`](crate::Config::peer_timeout) for
/// the importers, unless a call to [`revoke`](Self::revoke) has already timed out. Drops in a row
/// share one such wait.
pub struct Registration {
    key: RemoteKey,
    pub(super) portable: AtomicBool,
    pub(super) timed_out: AtomicBool,
    owner: Option<Owner>,
    /// `None` if the memory is another process's.
    pub(super) allocation: Option<Arc<Allocation>>,
    allocator_caches: bool,
}

/// The key of the automatic registration that covers memory of this process's own.
pub(crate) fn automatic_key(ptr: u64, len: usize) -> Result<RemoteKey> {
    let located = Located::find(ptr, len as u64)?;
    let offset = (ptr - located.layout.base) as usize;
    if let Some(site) = TABLE.lock().sites.get(&site_key(&located.layout))
        && let Some(automatic) = site.automatic.as_ref().filter(|it| it.is_given_out)
    {
        return automatic.key.slice(offset, len);
    }
    let (mut table, allocation) = admit(located)?;
    let automatic = table.automatic(&allocation)?;
    automatic.is_given_out = true;
    let key = automatic.key.slice(offset, len);
    if table.grants.contains_key(&site_key(&allocation.layout)) {
        sweep::keep_going(&mut table, true);
    }
    key
}

impl Registration {
    /// Registers memory of this process's own.
    #[inline]
    pub(crate) fn new(ptr: u64, len: usize, options: RegisterOptions) -> Result<Self> {
        let (mut table, allocation) = admit(options.locate(ptr, len as u64)?)?;
        let flags = options.flags(&allocation);
        let key = table.add(&allocation, (ptr, len as u64), true)?;
        let mut registration = Self::of_foreign(RemoteKey { flags, ..key });
        if flags.intersects(KeyFlags::CHECKED | KeyFlags::ELASTIC) {
            allocation.follows_range.store(true, Relaxed);
        }
        registration.allocation = Some(allocation);
        Ok(registration)
    }

    /// Stands for another process's key, which only that process can revoke.
    pub(crate) fn of_foreign(key: RemoteKey) -> Self {
        let (portable, timed_out, owner, allocation, allocator_caches) = Default::default();
        Self { key, portable, timed_out, owner, allocation, allocator_caches }
    }

    /// Its number in this process's table.
    pub(super) fn serial(&self) -> Option<u64> {
        self.allocation.as_ref().map(|_| self.key.credential.serial)
    }

    /// Its addresses.
    pub(super) fn range(&self) -> std::ops::Range<u64> {
        self.key.address..self.key.address + self.key.len
    }

    pub(super) fn is_elastic(&self) -> bool {
        self.key.flags.contains(KeyFlags::ELASTIC)
    }

    /// The key that admits peers on this node.
    #[inline]
    pub fn key(&self) -> &RemoteKey {
        &self.key
    }

    /// An unwatched key: it holds its handles, and so reaches other nodes over NVLink fabric.
    ///
    /// The memory must have been made with the fabric handle type. Legacy memory has such a key too,
    /// good on this node only. The handles admit their holder to the whole allocation, and nobody
    /// can take them back: from now on [`revoke`](Self::revoke) ends with [`Error::Unverified`].
    ///
    /// # Safety
    /// The memory stays allocated, and so an owner or a [`SharedBuffer`](crate::SharedBuffer) stays
    /// alive, until the caller knows by its own means that no holder of the key uses it.
    pub unsafe fn portable_key(&self) -> Result<RemoteKey> {
        runtime::check()?;
        let foreign =
            Error::NotShareable { ptr: self.key.address, cause: crate::Unshareable::Imported };
        let serial = self.serial().ok_or(foreign)?;
        let allocation = TABLE.lock().live(serial).ok_or(Error::Revoked)?.allocation.clone();
        let kind = match self.key.kind {
            Kind::Legacy => Kind::Legacy,
            Kind::VmmFd | Kind::VmmFabric => Kind::VmmFabric,
            Kind::PoolFd | Kind::PoolFabric => Kind::PoolFabric,
        };
        if kind.is_fabric() && !allocation.has_fabric {
            let reason = "a portable key needs memory that was made with the fabric handle type";
            return Err(Error::Unsupported { kind, reason });
        }
        let mut layout = Layout { kind, ..allocation.layout };
        if allocation.look(Reason::Routine)?.is_gone {
            return Err(Error::Revoked);
        }
        if let Some(ptr) = allocation.first_hole(layout.range()) {
            return Err(Error::NotShareable { ptr, cause: crate::Unshareable::Hole });
        }
        if kind.is_vmm() {
            // Such a key names the pages of today, and does not follow the range.
            layout.id[1] = fingerprint(allocation.spans.lock().as_bytes())[1];
        }
        let (handle, _) = allocation.handles(0..layout.len, MAX_CHUNKS, true)?;
        // Under the lock, so that a revocation either knows of this key or prevents it.
        let table = TABLE.lock();
        table.live(serial).ok_or(Error::Revoked)?;
        self.portable.store(true, Relaxed);
        drop(table);
        let (credential, flags) = (self.key.credential, self.key.flags & KeyFlags::READ_ONLY);
        let whole = RemoteKey::unwatched(credential.issuer, credential.location, layout, handle);
        RemoteKey { flags, gpu: self.key.gpu, ..whole }
            .slice((self.key.address - layout.base) as usize, self.key.len())
    }

    /// Bars new mappings, tells every importer, and waits up to `timeout` for them to let go.
    ///
    /// `Ok` means that the registration has no lease and can get none; once that holds for all the
    /// registrations of an allocation, no importer has it open, and it may be freed. A dead importer
    /// counts as done, and a stopped one never does.
    ///
    /// After [`Error::StillLeased`] the call may be repeated, and
    /// [`Event::RevokeDone`](crate::Event::RevokeDone) reports the end. A zero timeout never blocks.
    /// An importer that stays silent costs one timeout, not one for each registration.
    pub fn revoke(&self, timeout: Duration) -> Result<()> {
        revoke_all([self], timeout)
    }

    /// Keeps `owner` until this registration has been dropped and no importer has it mapped. With
    /// the allocation as `owner`, memory is freed at the right time, in the background if need be.
    pub fn keep_alive(&mut self, owner: impl Send + Sync + 'static) {
        self.owner = Some(Arc::new(match self.owner.take() {
            None => Box::new(owner),
            Some(earlier) => Box::new((earlier, owner)),
        }));
    }

    /// Says that the memory goes back to an allocator which keeps its allocations, as PyTorch's does.
    /// [`close`](Self::close) then lets mappings stay even if it is a whole legacy allocation.
    pub fn assume_caching_allocator(&mut self) {
        self.allocator_caches = true;
    }

    /// Ends the registration like a drop, but lets importers keep the allocation mapped for about a
    /// second, so that its next registration costs them no open and no round trip.
    ///
    /// Mappings stay for VMM memory and for a part of a larger legacy allocation, and never for pool
    /// memory. [`reclaim`](crate::reclaim) closes them; call it before the allocator frees. With an
    /// [owner](Self::keep_alive), the call waits for at most 100 ms, and does not fail.
    pub fn close(mut self) -> Result<()> {
        let may_stay =
            |it: &Arc<Allocation>| it.may_stay_mapped(self.key.len, self.allocator_caches);
        let may_stay = self.allocation.as_ref().is_some_and(may_stay);
        self.end(if may_stay { Mappings::Keep } else { Mappings::Close })
    }

    fn end(&mut self, mappings: Mappings) -> Result<()> {
        if runtime::is_forked_child() {
            // The memory is the parent's.
            std::mem::forget((self.owner.take(), self.allocation.take()));
        }
        let Some(serial) = self.serial() else { return Ok(()) };
        let patience = match self.owner {
            _ if !runtime::may_call_driver() || *self.timed_out.get_mut() => Duration::ZERO,
            Some(_) => OWNER_WAIT,
            None => runtime::config().peer_timeout,
        };
        let outcome = Revocation::end_quietly(self, mappings, patience);
        self.allocation = None;
        if outcome.is_err() && self.owner.is_some() {
            if let Some(record) = TABLE.lock().records.get_mut(&serial) {
                record.owner = self.owner.take();
            }
            return Ok(());
        }
        outcome
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let was_warned = *self.timed_out.get_mut();
        if let Err(error) = self.end(Mappings::Close)
            && !was_warned
            && runtime::may_call_driver()
        {
            log::warn!("a registration of {:#x} was dropped early: {error}", self.key.address);
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.key).finish()
    }
}
