//! The byte layout of keys and addresses: a header, a body if it is unwatched, and a checksum.
//! `docs/wire-format.md` describes it.

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Credential, KeyFlags, Location};
use crate::ctx::GpuId;
use crate::{Error, Kind, PeerId, Result};

const MAGIC: [u8; 4] = *b"CICK";
pub const VERSION: u8 = 2;
const CHECKSUM_LEN: usize = 8;
pub const FIXED_LEN: usize = size_of::<Header>() + CHECKSUM_LEN;
/// Room for the most chunks that a key may have.
const MAX_LEN: usize = 80 << 20;

pub enum Class {
    Watched,
    Unwatched,
    Mailbox,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    magic: [u8; 4],
    version: u8,
    class: u8,
    kind: u8,
    pub flags: u8,
    issuer: [U64; 2],
    serial: U64,
    secret: [U64; 2],
    pub address: U64,
    pub len: U64,
    pub gpu: U32,
    host: U32,
    network: U32,
    directory: U32,
}

impl Header {
    #[inline]
    pub fn new(
        class: Class,
        (kind, flags, gpu): (Kind, KeyFlags, GpuId),
        credential: &Credential,
        address: u64,
        len: u64,
    ) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            class: class as u8,
            kind: kind as u8,
            flags: flags.bits(),
            issuer: credential.issuer.0.map(U64::new),
            serial: credential.serial.into(),
            secret: credential.secret.map(U64::new),
            address: address.into(),
            len: len.into(),
            gpu: gpu.0.into(),
            host: credential.location.host.into(),
            network: credential.location.network.into(),
            directory: credential.location.directory.into(),
        }
    }

    /// `into` is exactly as long as the result.
    #[inline]
    pub fn write(&self, body: &[u8], into: &mut [u8]) {
        let (covered, checksum) = into.split_at_mut(size_of::<Self>() + body.len());
        covered[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        covered[size_of::<Self>()..].copy_from_slice(body);
        checksum.copy_from_slice(&self.sum(covered).to_le_bytes());
    }

    /// The checksum of `covered`, which starts with this header.
    #[inline(always)]
    fn sum(&self, covered: &[u8]) -> u64 {
        // With its length known, the hash of a watched key compiles to straight-line code.
        if covered.len() == size_of::<Self>() {
            xxh3_64(self.as_bytes())
        } else {
            long_sum(covered)
        }
    }

    /// The header and the body.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<(&Self, &[u8])> {
        if let Some((covered, checksum)) = bytes.split_last_chunk::<CHECKSUM_LEN>()
            && let Ok((header, body)) = Self::ref_from_prefix(covered)
            && (header.magic, header.version) == (MAGIC, VERSION)
            && header.flags <= KeyFlags::all().bits()
            && bytes.len() <= MAX_LEN
            && header.sum(covered) == u64::from_le_bytes(*checksum)
        {
            return Ok((header, body));
        }
        Err(diagnose(bytes))
    }

    #[inline]
    pub fn class(&self) -> Result<Class> {
        match self.class {
            0 => Ok(Class::Watched),
            1 => Ok(Class::Unwatched),
            2 => Ok(Class::Mailbox),
            _ => Err(Error::InvalidKey { reason: "its class is unknown" }),
        }
    }

    #[inline]
    pub fn kind(&self) -> Result<Kind> {
        match Kind::ALL.get(usize::from(self.kind)) {
            Some(kind) => Ok(*kind),
            None => Err(Error::InvalidKey { reason: "its kind of memory is unknown" }),
        }
    }

    #[inline]
    pub fn credential(&self) -> Credential {
        Credential {
            issuer: PeerId([self.issuer[0].get(), self.issuer[1].get()]),
            serial: self.serial.get(),
            secret: [self.secret[0].get(), self.secret[1].get()],
            location: Location {
                host: self.host.get(),
                network: self.network.get(),
                directory: self.directory.get(),
            },
        }
    }
}

#[inline(never)]
fn long_sum(covered: &[u8]) -> u64 {
    xxh3_64(covered)
}

#[cold]
fn diagnose(bytes: &[u8]) -> Error {
    let reason = match bytes.strip_prefix(&MAGIC) {
        Some(&[found, ..]) if found != VERSION => {
            return Error::KeyVersion { found, supported: VERSION };
        }
        // The magic, as hex and as base64.
        None if bytes.starts_with(b"4349434") || bytes.starts_with(b"Q0lDS") => {
            "it is still hex or base64 text; decode it first"
        }
        None if bytes.len() >= MAGIC.len() => "it does not start with \"CICK\"",
        _ if bytes.len() < FIXED_LEN => "it is cut short",
        _ if bytes.len() > MAX_LEN => "it is longer than any key",
        _ => "its checksum is wrong, so it was changed, cut short or padded on the way",
    };
    Error::InvalidKey { reason }
}
