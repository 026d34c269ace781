//! An allocation that this process offers, and its handles.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::locate::Located;
use super::survey::overlapping;
use crate::ctx::{GpuId, RelaxedCapture};
use crate::driver::{HandleBytes, OsHandle};
use crate::handle::Layout;
use crate::mempool::ExportedPool;
use crate::peer::Places;
use crate::vmm::{self, Span};
use crate::{DriverCode, Error, Handle, Kind, Result, Unshareable, ipc};

/// An allocation that is ready to be granted.
pub struct Allocation {
    pub layout: Layout,
    /// One for each chunk of VMM memory, in order, and one in all otherwise. Whoever changes them
    /// tells the importers before unlocking, so this lock comes before the table's.
    pub spans: Mutex<SmallVec<[Span; 2]>>,
    /// Whether its pages are known to be swapped, and not freed, when they change.
    pub follows_range: AtomicBool,
    /// When an importer last said that it could not put new pages under its leases, and why.
    pub failed_remap: Mutex<Option<Box<(Instant, Error)>>>,
    /// The legacy handle.
    handle: HandleBytes,
    pool: Option<Arc<ExportedPool>>,
    pub device: usize,
    pub has_fabric: bool,
    pub gpu: GpuId,
}

impl Allocation {
    /// Takes the handles that cost nothing to keep, so that memory which cannot be exported is
    /// refused now and not at the first grant. `birth` is a serial made since it was located.
    pub fn new(located: &Located, birth: u64) -> Result<Arc<Self>> {
        let Located { layout, ref info, ref spans, has_fabric } = *located;
        let exported = match layout.kind {
            Kind::Legacy => ipc::export(info.context, layout.base).map(|handle| (handle, None)),
            Kind::PoolFd | Kind::PoolFabric => {
                let member = (layout.base, info.buffer_id);
                ExportedPool::of(info.pool, member, layout.kind.is_fabric())
                    .map(|pool| ([0; 64], Some(pool)))
            }
            Kind::VmmFd | Kind::VmmFabric => Ok(([0; 64], None)),
        };
        let (handle, pool) = exported.map_err(|error| match error.driver_code() {
            Some(DriverCode::INVALID_VALUE) => {
                Error::NotShareable { ptr: layout.base, cause: Unshareable::Imported }
            }
            _ => error,
        })?;
        let layout = Layout { birth, ..layout };
        Ok(Arc::new(Self {
            layout,
            spans: Mutex::new(SmallVec::from_slice(spans)),
            follows_range: AtomicBool::new(false),
            failed_remap: Mutex::new(None),
            handle,
            pool,
            device: info.device,
            has_fabric,
            gpu: GpuId::of(info.device)?,
        }))
    }

    /// Whether importers may keep it mapped when the last use, of `len` bytes, has ended. Its owner
    /// may then free it unseen: that is harmless for VMM memory, unlikely for an allocator's segment,
    /// and makes a mapping of pool memory show later allocations.
    pub fn may_stay_mapped(&self, len: u64, allocator_caches: bool) -> bool {
        match self.layout.kind {
            Kind::VmmFd | Kind::VmmFabric => true,
            Kind::Legacy => allocator_caches || len < self.layout.len,
            Kind::PoolFd | Kind::PoolFabric => false,
        }
    }

    /// The number of its pool, or 0.
    pub fn pool_number(&self) -> u64 {
        self.pool.as_ref().map_or(0, |pool| pool.number)
    }

    /// The handles of up to `limit` chunks within `part`, which holds offsets, and where they lie. Gives
    /// [`Error::Revoked`] if other memory has taken their place.
    pub fn handles(&self, part: Range<u64>, limit: usize, fabric: bool) -> Result<Exported> {
        let Layout { base, len, kind, .. } = self.layout;
        let (start, end) = (base + part.start.min(len), base + part.end.min(len));
        let spans = self.spans.lock();
        let within = &spans[overlapping(&spans, &(start..end))];
        let next = within.get(limit).map_or(part.end, |span| span.base - base);
        let chosen = SmallVec::<[Span; 2]>::from_slice(&within[..limit.min(within.len())]);
        drop(spans);
        let mut places = Places { starts: Vec::new(), next };
        let handles = match &self.pool {
            None if kind == Kind::Legacy => Ok(Handle::Legacy(self.handle)),
            Some(pool) => pool.export(base, fabric),
            None => RelaxedCapture::new().and_then(|_relaxed| {
                places.starts.extend(chosen.iter().map(|span| span.base - base));
                let each = |span: &Span| Ok((span.len, vmm::export(span.base, fabric)?));
                chosen.iter().map(each).collect::<Result<_>>().map(Handle::Vmm)
            }),
        };
        // Ids never repeat, so if they are right after the export, they were right during it.
        for span in &chosen {
            span.is_current()?.then_some(()).ok_or(Error::Revoked)?;
        }
        Ok((handles?, places))
    }
}

pub type Exported = (Handle<OsHandle>, Places);
