//! Who maps whose memory, across the processes of one user.

use std::cmp::Reverse;
use std::path::Path;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::{Importer, Kind, Peer, PeerId, Result, cache, export, handle, life, peer};

/// The rows of each list that fit in one packet.
const MAX_ROWS: usize = 1500;

/// What one process says of itself. It holds no key and no secret.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
#[non_exhaustive]
pub struct ProcessStatus {
    /// The name of its program.
    pub command: String,
    /// Its registrations, with those that are revoked and still held.
    pub registrations: u64,
    /// Their bytes.
    pub registered_bytes: u64,
    /// The processes that map its memory, largest first.
    pub importers: Vec<Importer>,
    /// What it maps, largest first.
    pub mapped: Vec<Mapped>,
    /// Rows left out, because a list had more than 1,500.
    pub omitted: u64,
}

/// What one cache maps of one exporter's memory of one kind.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
#[non_exhaustive]
pub struct Mapped {
    /// The process that owns the memory.
    pub exporter: PeerId,
    /// How it is shared.
    pub kind: Kind,
    /// Entries, leased or idle.
    pub regions: u64,
    /// The bytes of the allocations under them.
    pub bytes: u64,
    /// The entries that have a lease.
    pub leased_regions: u64,
    /// The bytes of the allocations under those.
    pub leased_bytes: u64,
}

/// Asks this user's processes what they share: those in this network namespace, and those that
/// listen in `socket_dir`. One that does not answer within `timeout` is listed with `None`.
///
/// A process is found once it has registered memory, opened a mailbox or mapped a watched key. The
/// call needs no driver, and initialises nothing.
pub fn processes(
    socket_dir: Option<&Path>,
    timeout: Duration,
) -> Result<Vec<(Peer, Option<ProcessStatus>)>> {
    life::check_not_forked()?;
    let parse = |bytes: Vec<u8>| borsh::from_slice(&bytes).ok();
    let answers = peer::survey(socket_dir, timeout)?.into_iter();
    Ok(answers.map(|(peer, answer)| (peer, answer.and_then(parse))).collect())
}

pub(crate) fn answer() -> Vec<u8> {
    let (registrations, registered_bytes, mut importers) = export::summary();
    let rows = cache::stats_of_all().peers.into_iter().filter(|row| row.counts.regions > 0);
    let mut mapped: Vec<_> = rows
        .map(|row| Mapped {
            exporter: row.exporter,
            kind: row.kind,
            regions: row.counts.regions,
            bytes: row.counts.bytes,
            leased_regions: row.counts.leased_regions,
            leased_bytes: row.counts.leased_bytes,
        })
        .collect();
    importers.sort_by_key(|row| Reverse(row.bytes));
    mapped.sort_by_key(|row| Reverse(row.bytes));
    let omitted = importers.len().saturating_sub(MAX_ROWS) + mapped.len().saturating_sub(MAX_ROWS);
    importers.truncate(MAX_ROWS);
    mapped.truncate(MAX_ROWS);
    let command = std::fs::read("/proc/self/comm").unwrap_or_default();
    handle::encode(&ProcessStatus {
        command: String::from_utf8_lossy(&command).trim_end().into(),
        registrations,
        registered_bytes,
        importers,
        mapped,
        omitted: omitted as u64,
    })
}
