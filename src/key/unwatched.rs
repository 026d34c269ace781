//! Keys that hold their own handles, and so need no link to the exporter.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::wire::Header;
use super::{Credential, KeyFlags, Location, RemoteKey};
use crate::ctx::GpuId;
use crate::driver::OsHandle;
use crate::handle::{self, Handle, Layout, MAX_CHUNKS, WireHandle};
use crate::{Error, PeerId, Result, os, runtime};

/// Who owns the memory behind a handle, in a data mover's own info.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// The exporting process. It must differ between any two runs, so a pid will not do.
    pub peer: PeerId,
    /// Never used for another allocation of that process: `CU_POINTER_ATTRIBUTE_BUFFER_ID`.
    pub buffer_id: u64,
    /// The allocation's base in that process. A new allocation closes the old ones that it overlaps.
    pub address: u64,
}

pub(crate) struct Unwatched {
    pub layout: Layout,
    pub handle: Handle<OsHandle>,
    /// Both of the above, as they stand in the key's bytes.
    pub body: Vec<u8>,
}

impl RemoteKey {
    /// An unwatched key for a whole allocation of `len` bytes, from handles that came over the
    /// caller's own channel. The exporter need not use this library.
    ///
    /// Nobody can revoke such a key. With an `origin`, its mapping stays cached until it has been
    /// idle for [`Limits::unwatched_idle`](crate::Limits::unwatched_idle), a newer allocation
    /// overlaps it, or [`RegionCache::release_peer`](crate::RegionCache::release_peer) is called.
    /// Handle bytes repeat, so without one the mapping closes with its last lease.
    pub fn from_handle(handle: Handle, len: usize, origin: Option<Origin>) -> Result<Self> {
        runtime::check_not_forked()?;
        let invalid = |reason: &str| Error::InvalidArgument(reason.into());
        let handle = handle.adopt();
        let Some((kind, handle)) = handle.and_then(|handle| Some((handle.kind()?, handle))) else {
            return Err(invalid("a VMM handle needs at least one chunk"));
        };
        if origin.is_some_and(|origin| origin.peer == PeerId::NONE) {
            return Err(invalid("an origin's peer id must not be all zeros"));
        }
        let (wire, fds) = handle.to_wire();
        let id = match origin {
            // A range of chunks can grow, and its first chunk keeps its id.
            Some(origin) if matches!(handle, Handle::Vmm(_)) => [origin.buffer_id, len as u64],
            Some(origin) => [origin.buffer_id, 0],
            None if fds.is_empty() => handle::fingerprint(&handle::encode(&wire)),
            // Nothing tells which memory an fd stands for.
            None => os::random()?,
        };
        let (issuer, base) = origin.map_or((PeerId::NONE, 0), |o| (o.peer, o.address));
        let layout = Layout { kind, id, base, len: len as u64, birth: 0, read_only: false };
        check(&layout, &handle).map_err(invalid)?;
        Ok(Self::unwatched(issuer, Location::default(), layout, handle))
    }

    /// A key for the whole of `layout`.
    pub(crate) fn unwatched(
        issuer: PeerId,
        location: Location,
        layout: Layout,
        handle: Handle<OsHandle>,
    ) -> Self {
        let body = handle::encode(&(layout, handle.to_wire().0));
        Self {
            credential: credential(issuer, location, &layout),
            address: layout.base,
            len: layout.len,
            kind: layout.kind,
            flags: if layout.read_only { KeyFlags::READ_ONLY } else { KeyFlags::empty() },
            gpu: GpuId::UNKNOWN,
            unwatched: Some(Arc::new(Unwatched { layout, handle, body })),
            hint: Default::default(),
        }
    }
}

impl Unwatched {
    /// The rest of a key whose header has been parsed.
    #[inline(never)]
    pub(super) fn read(header: &Header, body: &[u8]) -> Result<Arc<Self>> {
        let invalid = |reason| Error::InvalidKey { reason };
        let (layout, wire): (Layout, WireHandle) =
            borsh::from_slice(body).map_err(|_| invalid("its handles are malformed"))?;
        let handle = Handle::from_wire(wire, Vec::new())
            .ok_or(invalid("it was built from fds, which bytes cannot carry; pass the fds"))?;
        check(&layout, &handle).map_err(invalid)?;
        let claimed = header.credential();
        if header.kind()? != layout.kind
            || claimed != credential(claimed.issuer, claimed.location, &layout)
            || !layout.contains(header.address.get(), header.len.get())
        {
            return Err(invalid("its header and its handles disagree"));
        }
        Ok(Arc::new(Self { layout, handle, body: body.to_vec() }))
    }
}

/// The handles are what admits the bearer, so here the secret is only the cache's name for the key.
fn credential(issuer: PeerId, location: Location, layout: &Layout) -> Credential {
    let name = [layout.kind as u64, layout.id[0], layout.id[1], layout.base, layout.len];
    let secret = handle::fingerprint(name.as_bytes());
    Credential { issuer, serial: secret[1] | 1 << 63, secret, location }
}

fn check(layout: &Layout, handle: &Handle<OsHandle>) -> Result<(), &'static str> {
    if handle.kind() != Some(layout.kind) {
        return Err("the handles are of another kind than the key");
    }
    if layout.len == 0 || !layout.contains(layout.base, layout.len) {
        return Err("the allocation is empty, or wraps around");
    }
    if let Handle::Vmm(chunks) = handle {
        if chunks.len() > MAX_CHUNKS {
            return Err("there are more than 1,048,576 chunks");
        }
        let total = chunks.iter().try_fold(0u64, |sum, (len, _)| sum.checked_add(*len));
        if total != Some(layout.len) || chunks.iter().any(|(len, _)| *len == 0) {
            return Err("the sizes of the chunks do not add up to the length");
        }
    }
    Ok(())
}
