//! Opens an allocation of each kind.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::closing::with_room;
use super::origin;
use super::other_copies::open_id;
use super::own_range::OwnRange;
use super::peer_range::PeerRange;
use super::store::{DriverIdentity, ImportId, ImportRef, ImportTurn, View};
use super::upkeep::{self, STORE};
use crate::ctx::Context;
use crate::driver::{self, OsHandle};
use crate::handle::{Layout, encode, fingerprint};
use crate::ipc::LegacyImport;
use crate::mempool::{self, Pool, PoolPointer};
use crate::monitor::slot;
use crate::peer::{self, Grant, Granted, KeyUse};
use crate::{DriverCode, Error, Handle, Kind, PeerId, Result, vmm};

/// An import.
pub struct Opened {
    ptr: u64,
    /// Where it starts in the exporter's address space.
    base: u64,
    len: u64,
    exporter: PeerId,
    memory: Memory,
    /// Whether [`origin`] counts it: it is a peer's, and its open has succeeded.
    has_origin: bool,
    /// A bit for each device that has been given access.
    devices: AtomicU64,
    /// Given back after the close. Missing while only unwatched keys have used the import.
    grant: OnceLock<Arc<Grant>>,
}

enum Memory {
    Legacy {
        _open: LegacyImport,
    },
    Vmm(Arc<PeerRange>),
    Pool(PoolPointer),
    /// This process's own, which the library never closes.
    Own(Option<Arc<OwnRange>>),
}

impl Drop for Opened {
    fn drop(&mut self) {
        if self.has_origin {
            origin::remove_import(self.ptr);
        }
        slot::for_peer(self.exporter, || {
            self.peer_range().inspect(|range| range.close());
            self.memory = Memory::Own(None);
        });
    }
}

/// An allocation to import, from a grant or from an unwatched key.
pub struct Source<'a> {
    pub context: &'a Arc<Context>,
    pub exporter: PeerId,
    pub layout: Layout,
    /// `None` for this process's own memory.
    pub handle: Option<&'a Handle<OsHandle>>,
    pub granted: Option<&'a Granted>,
}

pub type Imported = (ImportRef<Opened, KeyUse>, Option<Duration>);

/// A legacy handle is opened once in each context, and any other once in the process.
pub fn import_id(
    exporter: PeerId,
    allocation: [u64; 2],
    kind: Kind,
    context: &Context,
) -> ImportId {
    ImportId { exporter, allocation, scope: if kind == Kind::Legacy { context.id + 1 } else { 0 } }
}

fn device_bit(ordinal: usize) -> u64 {
    1u64.checked_shl(ordinal as u32).unwrap_or(0)
}

impl Opened {
    pub fn is_accessible_from(&self, ordinal: usize) -> bool {
        self.devices.load(Ordering::Acquire) & device_bit(ordinal) != 0
    }

    pub fn peer_range(&self) -> Option<&Arc<PeerRange>> {
        if let Memory::Vmm(range) = &self.memory { Some(range) } else { None }
    }

    pub fn has_grant(&self) -> bool {
        self.grant.get().is_some()
    }

    pub fn bytes(&self) -> u64 {
        self.len
    }

    /// Where a range of the exporter's is mapped.
    pub fn view(&self, address: u64, len: u64) -> View {
        View { address, len, ptr: self.ptr.wrapping_add(address.wrapping_sub(self.base)) }
    }
}

impl Source<'_> {
    /// The import, opened if need be and with access for the device, and the time that opening took.
    pub fn import(&self) -> Result<Imported> {
        slot::for_peer(self.exporter, || {
            let _entered = self.context.enter()?;
            let (import, open_time) = self.share_or_open()?;
            Error::check_range(0, self.layout.len, import.len)?;
            self.give_access(&import)?;
            if let Some(Granted { grant, .. }) = self.granted {
                import.grant.get_or_init(|| grant.clone());
            }
            Ok((import, open_time))
        })
        .map_err(|error| self.explain(error))
    }

    /// See [`DriverIdentity::owner`].
    fn owner(&self) -> PeerId {
        self.granted.map_or(self.exporter, |it| it.info.owner)
    }

    fn share_or_open(&self) -> Result<Imported> {
        let Layout { kind, id: allocation, base, len, birth, .. } = self.layout;
        let mut id = import_id(self.exporter, allocation, kind, self.context);
        // Only an import that has a grant from the start hears of new pages.
        id.scope |= u64::from(kind.is_vmm() && self.granted.is_none());
        if let Some(import) = STORE.pin(id) {
            return Ok((import, None));
        }
        let start = Instant::now();
        // The driver knows a pointer by its pool, and a pool only once it is imported.
        let (pool, handle) = match self.handle {
            Some(Handle::Pool { pool, pointer }) => {
                mempool::check_len(kind, len)?;
                let name = self.granted.map(|it| (self.exporter, it.info.pool));
                let pool = with_room(|| Pool::import(pool, name))?;
                let name = fingerprint(&encode(&(pool.0.0 as u64, pointer)));
                (Some(pool), Some(name))
            }
            Some(Handle::Legacy(bytes)) => {
                // A dead exporter's mappings may stand in the way of its successor's.
                peer::notice_deaths();
                (None, Some(fingerprint(bytes)))
            }
            _ => (None, None),
        };
        let bare = self.exporter == PeerId::NONE;
        id.allocation = handle.filter(|_| bare).unwrap_or(allocation);
        let pid = self.granted.map_or(0, |it| it.info.pid);
        let len = if bare { 0 } else { len };
        let identity = handle.map(|handle| DriverIdentity {
            owner: self.owner(),
            base,
            len,
            birth,
            pid,
            handle,
        });
        let mut revoked = Vec::new();
        let claim = STORE.claim(id, identity, &mut revoked);
        upkeep::announce_revoked(revoked);
        match claim? {
            ImportTurn::Open(import) => Ok((import, None)),
            ImportTurn::Mine(mut import) => {
                // A mover's VMM memory. The library's own registrations may overlap and both live.
                if identity.is_none() && birth == 0 && !bare {
                    STORE.displace(&import, base, len);
                }
                import.fill(self.open(id, pool.as_ref())?);
                Ok((import, Some(start.elapsed())))
            }
        }
    }

    fn open(&self, id: ImportId, pool: Option<&Arc<Pool>>) -> Result<Opened> {
        let (ptr, memory) = match (self.handle, pool) {
            (Some(Handle::Legacy(bytes)), _) => {
                let open = with_room(|| {
                    LegacyImport::open(self.context, bytes, open_id(&id, self.owner()))
                })?;
                (open.ptr, Memory::Legacy { _open: open })
            }
            (Some(Handle::Pool { pointer, .. }), Some(pool)) => {
                let pointer = with_room(|| {
                    PoolPointer::import(self.context, pool, pointer, open_id(&id, self.owner()))
                })?;
                (pointer.ptr, Memory::Pool(pointer))
            }
            (Some(Handle::Vmm(chunks)), _) => {
                let range = PeerRange::open(self, id, chunks)?;
                (range.ptr, Memory::Vmm(range))
            }
            _ => {
                let (base, vmm) =
                    (self.layout.base, self.granted.filter(|_| self.layout.kind.is_vmm()));
                (base, Memory::Own(vmm.map(|it| OwnRange::new(id, base, &it.grant))))
            }
        };
        let (Layout { base, len, .. }, devices) = (self.layout, AtomicU64::new(0));
        let grant = self.granted.map_or_else(OnceLock::new, |it| it.grant.clone().into());
        let (exporter, has_origin) = (self.exporter, false);
        let mut opened = Opened { ptr, base, len, exporter, memory, has_origin, devices, grant };
        if let Memory::Legacy { .. } | Memory::Pool(_) = opened.memory {
            self.give_access(&opened)?;
            let (base, len) = driver::address_range(ptr)?;
            opened.len = (base + len).saturating_sub(ptr);
            // These handles name an address. If the exporter freed its memory or died before the
            // open, other memory may have answered to them.
            match self.granted {
                Some(Granted { grant, info, .. }) if info.confirm => grant.confirm()?,
                Some(Granted { key, .. }) => key.catch_up()?,
                None => {}
            }
        }
        if !matches!(opened.memory, Memory::Own(_)) {
            let range = opened.peer_range().map(Arc::downgrade).unwrap_or_default();
            origin::add_import(ptr, opened.len, range);
            opened.has_origin = true;
        }
        Ok(opened)
    }

    fn give_access(&self, opened: &Opened) -> Result<()> {
        let Context { ordinal, device, .. } = **self.context;
        if opened.is_accessible_from(ordinal) {
            return Ok(());
        }
        with_room(|| match &opened.memory {
            Memory::Legacy { .. } => Ok(()),
            Memory::Vmm(range) => range.add_device(self.context),
            Memory::Pool(pointer) => pointer.grant(device),
            Memory::Own(range) => match (driver::pointer_info(opened.ptr)?, self.layout.kind) {
                (_, Kind::VmmFd | Kind::VmmFabric) => {
                    range.iter().try_for_each(|range| range.add_device(ordinal))?;
                    vmm::give_own_access(self.layout.range(), self.context)
                }
                (info, _) if info.device == ordinal => Ok(()),
                (info, Kind::Legacy) => driver::enable_peer_access(info.context),
                (info, _) => driver::pool_set_access(info.pool, device),
            },
        })?;
        opened.devices.fetch_or(device_bit(ordinal), Ordering::Release);
        Ok(())
    }

    /// Names the cause behind the driver's code.
    fn explain(&self, error: Error) -> Error {
        let Error::Driver { call, code } = error else { return error };
        let (kind, pid) = (self.layout.kind, std::process::id());
        let same_pid = self.granted.is_some_and(|it| it.info.pid == pid);
        match code {
            DriverCode::PEER_ACCESS_UNSUPPORTED | DriverCode::INVALID_DEVICE => {
                Error::NoPeerAccess { device: self.context.ordinal, call, code }
            }
            DriverCode::INVALID_CONTEXT if same_pid && call == "cuIpcOpenMemHandle_v2" => {
                Error::SamePid { pid, code }
            }
            DriverCode::ALREADY_MAPPED => Error::StaleOverlap,
            DriverCode::NOT_PERMITTED if kind.is_fabric() => Error::no_imex(kind),
            _ => error,
        }
    }
}
