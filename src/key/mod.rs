//! Keys and mailbox addresses: the bytes that processes exchange.

mod location;
mod unwatched;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};

use smallvec::SmallVec;

pub(crate) use location::Location;
pub use unwatched::Origin;
pub(crate) use unwatched::Unwatched;
use wire::{Class, Header};

use crate::ctx::GpuId;
use crate::{Error, KeyId, Kind, PeerId, Result};

/// Admits its bearer to one registration or mailbox.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Credential {
    pub issuer: PeerId,
    pub secret: [u64; 2],
    pub serial: u64,
    pub location: Location,
}

bitflags::bitflags! {
    /// How a key's holder is to treat the memory. See [`RegisterOptions`](crate::RegisterOptions).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct KeyFlags: u8 {
        const READ_ONLY = 1;
        const CHECKED = 2;
        const ELASTIC = 4;
    }
}

/// Names a range of a peer's GPU memory, and admits whoever holds it.
///
/// A key is a bearer secret: send it only to processes that may read and write the memory. It is
/// plain data, and needs neither a GPU nor initialisation to parse, slice or drop. `Debug` shows no
/// secret.
#[derive(Clone)]
#[repr(C)]
pub struct RemoteKey {
    // A hit reads only the first 64 bytes.
    pub(crate) hint: Hint,
    pub(crate) unwatched: Option<Arc<Unwatched>>,
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) credential: Credential,
    pub(crate) kind: Kind,
    pub(crate) flags: KeyFlags,
    pub(crate) gpu: GpuId,
}

/// Where the cache last found a key, or null. It is no part of the key's value, and keeps nothing alive.
#[derive(Default)]
pub(crate) struct Hint(pub AtomicPtr<()>);

impl Clone for Hint {
    #[inline]
    fn clone(&self) -> Self {
        Self(AtomicPtr::new(self.0.load(Acquire)))
    }
}

impl RemoteKey {
    /// A watched key to `len` bytes at `address`, with no flags.
    #[inline(always)]
    pub(crate) fn watched(
        credential: Credential,
        (address, len): (u64, u64),
        kind: Kind,
        gpu: GpuId,
    ) -> Self {
        let (flags, unwatched, hint) = Default::default();
        Self { credential, address, len, kind, flags, gpu, unwatched, hint }
    }
}

#[allow(clippy::len_without_is_empty, reason = "a length in bytes, not a collection")]
impl RemoteKey {
    /// The format version of keys and of the link. Processes that share memory need the same.
    pub const VERSION: u8 = wire::VERSION;
    /// The size of a watched key in bytes. An unwatched key is longer, by its handles.
    pub const LEN: usize = wire::FIXED_LEN;

    /// Parses what [`RemoteKey::to_bytes`] wrote. Any other bytes give an error.
    #[inline(always)]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (header, body) = Header::parse(bytes)?;
        if header.address.get().checked_add(header.len.get()).is_none() {
            return Err(Error::InvalidKey { reason: "its range wraps around" });
        }
        let kind = header.kind()?;
        let unwatched = match header.class()? {
            Class::Watched if body.is_empty() => None,
            Class::Watched => return Err(Error::InvalidKey { reason: "it is too long" }),
            Class::Unwatched => Some(Unwatched::read(header, body)?),
            Class::Mailbox => return Err(Error::InvalidKey { reason: "it is a mailbox address" }),
        };
        Ok(Self {
            hint: Hint::default(),
            unwatched,
            address: header.address.get(),
            len: header.len.get(),
            credential: header.credential(),
            kind,
            flags: KeyFlags::from_bits_retain(header.flags),
            gpu: GpuId(header.gpu.get()),
        })
    }

    /// The key as bytes, for any channel. Equal keys give equal bytes.
    ///
    /// Bytes cannot carry an fd, so those of a key that was built from fds do not parse.
    pub fn to_bytes(&self) -> Vec<u8> {
        // Memory that is asked for as zeros comes by the allocator's slow path.
        let mut bytes = SmallVec::<[u8; 96]>::from_elem(0, self.encoded_len());
        self.encode(&mut bytes);
        bytes.to_vec()
    }

    /// The length of [`RemoteKey::to_bytes`].
    #[inline]
    pub fn encoded_len(&self) -> usize {
        Self::LEN + self.body().len()
    }

    /// Like [`RemoteKey::to_bytes`], into the start of `buffer`. Returns the length.
    #[inline]
    pub fn write_to(&self, buffer: &mut [u8]) -> Result<usize> {
        let len = self.encoded_len();
        Error::check_range(0, len as u64, buffer.len() as u64)?;
        self.encode(&mut buffer[..len]);
        Ok(len)
    }

    #[inline]
    fn body(&self) -> &[u8] {
        self.unwatched.as_ref().map_or(&[], |unwatched| &unwatched.body)
    }

    #[inline]
    fn encode(&self, into: &mut [u8]) {
        let class = if self.is_watched() { Class::Watched } else { Class::Unwatched };
        Header::new(
            class,
            (self.kind, self.flags, self.gpu),
            &self.credential,
            self.address,
            self.len,
        )
        .write(self.body(), into);
    }

    /// A key for `len` bytes at `offset` within this one. It shares this key's registration and
    /// cache entry, and its secret: a slice narrows the range, but does not confine its holder.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        Error::check_range(offset as u64, len as u64, self.len)?;
        Ok(Self { address: self.address + offset as u64, len: len as u64, ..self.clone() })
    }

    /// The length of the range in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Where the range starts in the exporter's address space.
    #[inline]
    pub fn remote_address(&self) -> u64 {
        self.address
    }

    /// How the memory is shared.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// This process's ordinal for the GPU that holds the memory. `None` if it does not see that GPU,
    /// and for a key made from a bare handle. Initialises the library, but creates no context.
    pub fn device(&self) -> Result<Option<usize>> {
        self.gpu.device()
    }

    /// The process that owns the memory.
    #[inline]
    pub fn exporter(&self) -> PeerId {
        self.credential.issuer
    }

    /// The name under which events speak of this key.
    pub fn id(&self) -> KeyId {
        KeyId { exporter: self.credential.issuer, serial: self.credential.serial }
    }

    /// Whether the memory may only be read. See [`RegisterOptions::read_only`](crate::RegisterOptions::read_only).
    #[inline]
    pub fn is_read_only(&self) -> bool {
        self.flags.contains(KeyFlags::READ_ONLY)
    }

    /// Whether each call that uses the key first asks the exporter about its pages. See
    /// [`RegisterOptions::checked`](crate::RegisterOptions::checked).
    #[inline]
    pub fn is_checked(&self) -> bool {
        self.flags.contains(KeyFlags::CHECKED)
    }

    /// Whether the exporter knows of this key's mappings and can take them back.
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.unwatched.is_none()
    }
}

impl PartialEq for RemoteKey {
    fn eq(&self, other: &Self) -> bool {
        let fields =
            |key: &Self| (key.credential, key.address, key.len, key.kind, key.flags, key.gpu);
        fields(self) == fields(other) && self.body() == other.body()
    }
}

impl Eq for RemoteKey {}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteKey")
            .field("id", &self.id())
            .field("kind", &self.kind)
            .field("address", &format_args!("{:#x}", self.address))
            .field("len", &self.len)
            .field("watched", &self.is_watched())
            .finish_non_exhaustive()
    }
}

/// Names a [`Mailbox`](crate::Mailbox), and lets whoever holds it send there. Like a key, it is a
/// bearer secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PeerAddress(pub(crate) Credential);

impl PeerAddress {
    /// The size of an address in bytes.
    pub const LEN: usize = wire::FIXED_LEN;

    /// Parses what [`PeerAddress::to_bytes`] wrote. Any other bytes give an error.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let address = Self(Header::parse(bytes)?.0.credential());
        if address.to_bytes() != bytes {
            return Err(Error::InvalidKey { reason: "it is not a mailbox address" });
        }
        Ok(address)
    }

    /// The address as bytes, for any channel.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        Header::new(
            Class::Mailbox,
            (Kind::Legacy, KeyFlags::empty(), GpuId::UNKNOWN),
            &self.0,
            0,
            0,
        )
        .write(&[], &mut bytes);
        bytes
    }

    /// The process that owns the mailbox.
    pub fn peer(&self) -> PeerId {
        self.0.issuer
    }
}

impl fmt::Debug for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerAddress").field("peer", &self.peer()).finish_non_exhaustive()
    }
}
