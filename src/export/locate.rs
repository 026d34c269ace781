//! Finds the allocation under a pointer.

use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::survey::Survey;
use crate::ctx::{Current, RelaxedCapture};
use crate::driver::{self, HANDLE_FABRIC, HANDLE_FD, PointerInfo, RawPool};
use crate::handle::{Layout, MAX_CHUNKS, encode, fingerprint};
use crate::vmm::{self, Span};
use crate::{Error, Kind, Result, Unshareable, mempool};

/// An allocation that has been identified, at the cost of a query or two.
pub struct Located {
    pub layout: Layout,
    pub info: PointerInfo,
    pub spans: SmallVec<[Span; 2]>,
    pub has_fabric: bool,
}

/// Sorted ranges, and those of them that lie in the allocation under the first.
pub struct Covered<'a> {
    ranges: &'a [(u64, u64)],
    pub count: usize,
    /// Where the last byte of those ends.
    pub end: u64,
}

impl<'a> Covered<'a> {
    pub fn none_of(ranges: &'a [(u64, u64)]) -> Self {
        Self { ranges, count: 0, end: 0 }
    }

    /// Counts in the ranges that start before `limit`. Returns the new end.
    #[inline]
    fn extend_to(&mut self, limit: u64) -> u64 {
        while let Some((start, len)) = self.ranges.get(self.count).filter(|it| it.0 < limit) {
            (self.count, self.end) = (self.count + 1, start.saturating_add(*len).max(self.end));
        }
        self.end
    }
}

impl Located {
    #[inline(always)]
    pub fn find(ptr: u64, len: u64) -> Result<Self> {
        Self::covering(&mut Covered::none_of(&[(ptr, len)]))
    }

    /// The allocation under the first range; for VMM memory, with the chunks of all the ranges that
    /// share a chunk with it or with each other.
    #[inline(always)]
    pub fn covering(covered: &mut Covered) -> Result<Self> {
        let (ptr, len) = covered.ranges[0];
        if len == 0 {
            return Err(Error::InvalidArgument("a range of 0 bytes cannot be shared".into()));
        }
        let info = driver::pointer_info(ptr)?;
        let cause = match info {
            PointerInfo { is_cuda: false, .. } => Unshareable::NotCuda,
            PointerInfo { is_managed: true, .. } => Unshareable::Managed,
            PointerInfo { is_host: true, .. } => Unshareable::Host,
            _ if vmm::is_vmm(ptr, &info)? => return Self::of_chunks(ptr, info, covered),
            _ => return Self::of_one_allocation((ptr, len), info, covered),
        };
        Err(Error::NotShareable { ptr, cause })
    }

    #[inline(always)]
    fn of_chunks(ptr: u64, info: PointerInfo, covered: &mut Covered) -> Result<Self> {
        let refused = || Error::NotShareable { ptr, cause: Unshareable::VmmWithoutHandleType };
        // Before the walk, which fails for a chunk that has been given no access.
        if info.handle_types == 0 && exportable_types([ptr].into_iter())? == 0 {
            return Err(refused());
        }
        let (spans, types) = match vmm::walk(ptr, |limit| covered.extend_to(limit), &info)? {
            (spans, 0) => {
                let types = exportable_types(spans.iter().map(|span| span.base))?;
                (spans, types)
            }
            reported => reported,
        };
        let kind = preferred(types, Kind::VmmFd, Kind::VmmFabric).ok_or_else(refused)?;
        Ok(Self::new(kind, fingerprint(spans.as_bytes()), info, spans, types))
    }

    /// Legacy or pool memory.
    #[inline(always)]
    fn of_one_allocation(
        (ptr, len): (u64, u64),
        info: PointerInfo,
        covered: &mut Covered,
    ) -> Result<Self> {
        let (types, refused) = (info.handle_types, |cause| Error::NotShareable { ptr, cause });
        let kind = match (info.pool, preferred(types, Kind::PoolFd, Kind::PoolFabric)) {
            (RawPool(0), _) => Kind::Legacy,
            (_, Some(kind)) => mempool::check_len(kind, info.len).map(|()| kind)?,
            (pool, None) if mempool::is_imported(pool) => {
                return Err(refused(Unshareable::Imported));
            }
            (_, None) => return Err(refused(Unshareable::DefaultPool)),
        };
        let span = Span { base: info.base, len: info.len, buffer_id: info.buffer_id };
        Error::check_range(ptr.wrapping_sub(span.base), len, span.len)?;
        Error::check_range(ptr - span.base, covered.extend_to(span.end()) - ptr, span.len)?;
        let spans = SmallVec::from_buf_and_len([span; 2], 1);
        Ok(Self::new(kind, [span.buffer_id, 0], info, spans, types))
    }

    #[inline(always)]
    fn new(
        kind: Kind,
        id: [u64; 2],
        info: PointerInfo,
        spans: SmallVec<[Span; 2]>,
        types: u32,
    ) -> Self {
        let (base, end) = (spans[0].base, spans[spans.len() - 1].end());
        let layout = Layout { kind, id, base, len: end - base, birth: 0, read_only: false };
        Self { layout, info, spans, has_fabric: types & HANDLE_FABRIC != 0 }
    }

    /// The VMM chunks under a range that begins with one, and may have holes after that.
    pub fn with_holes(ptr: u64, len: u64) -> Result<Self> {
        let mut located = Self::find(ptr, len.min(1))?;
        let Self { layout, info, spans, .. } = &mut located;
        if !layout.kind.is_vmm() {
            return Self::find(ptr, len);
        }
        Error::check_range(ptr - info.base, len, info.len)?;
        let (_current, granule) = (Current::any(info.device)?, vmm::granule(info.device)?);
        let last = vmm::chunk_at(ptr + len - 1)?.map(|(span, _)| span.end());
        layout.len = last.unwrap_or((ptr + len).next_multiple_of(granule)) - layout.base;
        Error::check_limit("VMM chunks", (layout.len / granule) as usize, MAX_CHUNKS)?;
        let survey = Survey::of(spans, layout, layout.range(), granule)?;
        survey.unusable.clone().map_or(Ok(()), Err)?;
        survey.apply(spans);
        layout.id = fingerprint(&encode(&(spans.as_bytes(), layout.len)));
        Ok(located)
    }

    /// Makes VMM memory an allocation of its own, which importers map for reading only.
    pub fn read_only(mut self) -> Self {
        if self.layout.kind.is_vmm() {
            (self.layout.read_only, self.layout.id[0]) = (true, !self.layout.id[0]);
        }
        self
    }
}

/// A fabric mapping may fault once its exporter is dead, so an fd is preferred.
fn preferred(types: u32, by_fd: Kind, by_fabric: Kind) -> Option<Kind> {
    (types & HANDLE_FD != 0).then_some(by_fd).or((types & HANDLE_FABRIC != 0).then_some(by_fabric))
}

/// The handle types with which the chunks at all these addresses can be exported. The driver reports none for a chunk
/// that was imported, so only trying tells.
#[cold]
fn exportable_types(chunks: impl Iterator<Item = u64> + Clone) -> Result<u32> {
    let _relaxed = RelaxedCapture::new()?;
    let works = |fabric| chunks.clone().all(|ptr| vmm::export(ptr, fabric).is_ok());
    Ok(if works(false) { HANDLE_FD } else { 0 } | if works(true) { HANDLE_FABRIC } else { 0 })
}
