//! From a key to what its entry holds: by an import that is open already, or by a grant.

use std::time::Instant;

use super::open::{Imported, Opened, Source, import_id};
use super::store::Loaded;
use super::upkeep::{self, STORE};
use crate::ctx::Context;
use crate::handle::Layout;
use crate::key::KeyFlags;
use crate::peer::{self, Asked, Grant, Granted, KeyUse};
use crate::{
    Error, ErrorKind, Handle, Kind, Limits, PeerId, RemoteKey, Result, copies, export, runtime,
};

/// Loads with no round trip and no open, if the key is live and its allocation is open.
pub fn from_open_allocation(key: &RemoteKey, device: usize) -> Option<Loaded<Opened, KeyUse>> {
    let (key_use, registered) = KeyUse::if_live(key.is_watched().then_some(&key.credential)?)?;
    let context = Context::known(device).filter(|context| !context.was_reset())?;
    let import = STORE.pin(import_id(key.exporter(), registered.allocation, key.kind, &context))?;
    if !import.has_grant() || !import.is_accessible_from(device) {
        return None;
    }
    Some(loaded(key, (import, None), (registered.address, registered.len), Some(key_use)))
}

/// Whether the exporter's live table shows the key as neither ended nor suspended.
pub fn is_live(key: &RemoteKey) -> bool {
    key.is_watched() && KeyUse::if_live(&key.credential).is_some()
}

/// Queues a request for the grant that [`from_exporter`] needs, for a caller that has waited since `start`.
pub fn ask(key: &RemoteKey, start: Instant) -> Result<Option<Asked>> {
    runtime::check()?;
    key.is_watched().then(|| Grant::ask(&key.credential, start)).transpose()
}

/// Loads by the handles of a grant, or by those in an unwatched key.
pub fn from_exporter(
    key: &RemoteKey,
    device: usize,
    asked: Option<Asked>,
    limits: &Limits,
) -> Result<Loaded<Opened, KeyUse>> {
    let context = &Context::of(device)?;
    if STORE.context_changed(device, context.id) {
        upkeep::retire_device(device);
    }
    let exporter = key.exporter();
    let own = exporter == runtime::process().id;
    if let Some(unwatched) = &key.unwatched {
        let layout = unwatched.layout;
        check_reach(key, &layout)?;
        let granted = own.then(|| own_grant(&layout)).transpose()?;
        let handle = (!own).then_some(&unwatched.handle);
        let imported =
            Source { context, exporter, layout, handle, granted: granted.as_ref() }.import()?;
        // Nothing would tell a later hit that a bare handle's memory has been freed.
        let keep_idle = exporter != PeerId::NONE && !limits.unwatched_idle.is_zero();
        let key_use = granted.map(|granted| granted.key);
        return Ok(Loaded {
            keep_idle,
            ..loaded(key, imported, (layout.base, layout.len), key_use)
        });
    }
    let mut granted = asked.ok_or(Error::Revoked)?.granted()?;
    let (layout, handle) = (granted.info.layout, granted.handle.as_ref());
    // A VMM range may have no chunk for now, and then its handles show no kind.
    let kind_of = |handle: &Handle<_>| handle.kind().unwrap_or(layout.kind);
    if handle.map(kind_of) != (!own).then_some(layout.kind) {
        return Err(granted.grant.protocol_error());
    }
    // The driver refuses a process its own legacy handle, whichever copy of the library made it.
    let handle = handle.filter(|it| matches!(it, Handle::Vmm(_)) || !copies::has_id(exporter));
    let imported = Source { context, exporter, layout, handle, granted: Some(&granted) }.import();
    if granted.handle.take().is_some() {
        granted.grant.handles_closed();
    }
    let imported = imported.map_err(|error| root_cause(&granted, error))?;
    Ok(loaded(key, imported, (granted.info.address, granted.info.len), Some(granted.key)))
}

fn loaded(
    key: &RemoteKey,
    (import, open_time): Imported,
    (address, len): (u64, u64),
    grant: Option<KeyUse>,
) -> Loaded<Opened, KeyUse> {
    // Nothing tells a process of the holes in its own range.
    let must_look = key.flags.contains(KeyFlags::ELASTIC) && import.peer_range().is_none();
    let flags = if must_look { key.flags | KeyFlags::CHECKED } else { key.flags };
    let (view, bytes) = (import.view(address, len), import.bytes());
    Loaded {
        key: key.id(),
        view,
        key_flags: flags.bits(),
        bytes,
        keep_idle: true,
        open_time,
        import,
        grant,
    }
}

/// A death, a revocation or a free says more than the driver error that it led to. The driver may
/// learn of it before the exporter has said a word, so the exporter is asked.
fn root_cause(Granted { grant, key, .. }: &Granted, error: Error) -> Error {
    let asked = if error.kind() == ErrorKind::Driver { grant.confirm() } else { key.catch_up() };
    match asked {
        Err(end @ (Error::Revoked | Error::Suspended | Error::PeerGone { .. })) => end,
        Err(Error::PeerFailed { peer, reason }) => {
            let reason = format!("{reason}, when asked if its memory is still there after {error}");
            Error::PeerFailed { peer, reason }
        }
        _ => error,
    }
}

/// A lease on this process's own memory opens nothing, so only a grant keeps it from being freed.
fn own_grant(layout: &Layout) -> Result<Granted> {
    let serial = export::serial_behind(layout).ok_or(Error::Revoked)?;
    Grant::ask(&peer::credential(serial, peer::location()?), Instant::now())?.granted()
}

fn check_reach(key: &RemoteKey, layout: &Layout) -> Result<()> {
    if layout.kind == Kind::Legacy
        && peer::is_on_another_node(key.exporter(), key.credential.location)?
    {
        let reason = "it does not answer and has another boot id, so it is on another node, and \
                      legacy memory is shared only within one; use a fabric kind, or another \
                      transport. If it is in a container on this node, set \
                      CUDA_IPC_CACHE_SOCKET_DIR in both to a shared directory";
        return Err(Error::Unreachable { peer: key.exporter(), reason });
    }
    Ok(())
}
