//! Keys whose bytes have been changed.

use std::ops::Range;

use cuda_ipc_cache::RemoteKey;
use testkit::Key;

// Where a key's bytes have these fields.
pub const SERIAL: Range<usize> = 24..32;
pub const SECRET: Range<usize> = 32..48;
pub const ADDRESS: Range<usize> = 48..56;
pub const LENGTH: Range<usize> = 56..64;

/// `key` after `change`, with a checksum to match.
pub fn forge(key: &Key, change: impl FnOnce(&mut [u8])) -> Key {
    let mut bytes = key.to_bytes();
    let (covered, checksum) = bytes.split_last_chunk_mut().unwrap();
    change(covered);
    *checksum = xxhash_rust::xxh3::xxh3_64(covered).to_le_bytes();
    Key(RemoteKey::from_bytes(&bytes).unwrap())
}
