//! What crosses a link: one reply to a packet, or a few requests. A key's version also stands for this protocol.

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};
use smallvec::SmallVec;

use super::secret::Proof;
use crate::PeerId;
use crate::handle::{Layout, WireHandle};

pub const MAX_REQUEST: usize = 64 << 10;
pub const MAX_REPLY: usize = 12 << 10;
/// The most fds beside one reply.
pub const MAX_FDS: usize = 32;
/// The most parts in one check.
pub const MAX_PARTS: usize = 2700;
/// The most keys, tickets or ranges in one reply.
pub const MAX_REVOKED: usize = 256;

/// From the side that connected. It numbers its own grants.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub enum Request {
    /// Shows a secret, and asks for a grant on what it names.
    Ask { grant: u64, from: PeerId, serial: u64, proof: Proof, subject: Subject },
    /// Asks for the handles of the first chunks in a part of a VMM range. The answer names `call`.
    Fetch { call: u64, part: Part },
    /// Asks whether the allocation is still the one that was granted.
    Confirm { call: u64, grant: u64 },
    /// The grant's mapping is closed, or was never opened.
    Release { grant: u64 },
    /// A revocation was heard, and waits for a lease.
    Held,
    /// The grant's ring has a new message, and its receiver had asked to be woken.
    Wake { grant: u64 },
    /// The sender's watchdog has given up, or `None` when that is over.
    Hang(Option<String>),
    /// Asks what the process maps. Needs no secret, but the same user.
    Status,
    /// These ended registrations have no lease here, and no mapping that only they needed. Or these
    /// tickets have been dealt with.
    KeysReleased(Vec<u64>),
    /// Needs no answer.
    Share(ShareMessage),
    /// Has the exporter look at these chunks. Any [`Reply::Pages`] comes before the answer.
    Check { call: u64, parts: Vec<Part> },
    /// Leases on this grant lack the pages of a refresh. It comes before that refresh's tickets are released.
    RemapFailed { grant: u64, reason: String },
    /// The ring of [`Reply::ShareRing`] has a new message, and its reader had asked to be woken.
    WakeForShares,
}

/// One or more requests, back to back.
pub struct Packet(pub SmallVec<[Request; 1]>);

impl Packet {
    /// `None` unless `bytes` are just that, and at most `limit` of them.
    pub fn parse(mut bytes: &[u8], limit: usize) -> Option<Self> {
        let mut requests = SmallVec::new();
        while !bytes.is_empty() && requests.len() < limit {
            requests.push(Request::deserialize(&mut bytes).ok()?);
        }
        bytes.is_empty().then_some(Self(requests))
    }
}

impl BorshSerialize for Packet {
    fn serialize<W: std::io::Write>(&self, writer: &mut W) -> std::io::Result<()> {
        self.0.iter().try_for_each(|request| request.serialize(writer))
    }
}

/// Some bytes of a grant's allocation, as offsets from its base.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Part {
    pub grant: u64,
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Copy, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Subject {
    /// The allocation under a registration.
    Registration,
    Mailbox,
    /// Like `Registration`, from an importer that also wants the live table.
    RegistrationAndTable,
    /// Only the live table.
    Table,
}

/// A request about one share, as it stands in a packet or in a ring.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct ShareMessage {
    pub serial: u64,
    /// Of the share's secret.
    pub proof: Proof,
    pub request: ShareRequest,
}

/// What a receiver says of a share. Serialised copies have numbers.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub enum ShareRequest {
    /// Keep the memory until `Release`. This copy counts as opened.
    Hold {
        copy: u64,
    },
    /// The receiver has serialised it again.
    Copy {
        copy: u64,
    },
    /// Its keys are in use, so its end must wait for their leases.
    UseKeys,
    Release,
    /// This copy has been dropped unopened. It may come on a connection that says nothing else.
    Discard {
        copy: u64,
    },
}

/// A registration that has ended.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct EndedKey {
    pub serial: u64,
    /// The serial and secret of a registration under which the mapping may stay.
    pub successor: Option<(u64, [u64; 2])>,
}

/// A registration that has been suspended.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct SuspendedKey {
    pub serial: u64,
    /// What to name in [`Request::KeysReleased`].
    pub ticket: u64,
    pub allocation: [u64; 2],
}

/// Chunks of a grant's allocation that have been replaced, added or unmapped.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct PageNews {
    pub grant: u64,
    /// Offsets. No old or new chunk crosses the bounds of a range.
    pub stale: Vec<Range<u64>>,
    /// Where the exporter promises that nobody uses stale chunks, so that they can go under a lease.
    pub unused: Option<Range<u64>>,
}

/// Where the chunks beside an answer lie, as offsets.
#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Places {
    pub starts: Vec<u64>,
    /// Where to go on fetching.
    pub next: u64,
}

/// From the side that listens.
#[derive(BorshSerialize, BorshDeserialize)]
#[allow(clippy::large_enum_variant, reason = "a reply lives only while it is written or read")]
pub enum Reply {
    /// The first good proof on a link is answered at once, by the thread that reads the sockets.
    /// The fd beside it is the listener's death_flag.
    Welcome {
        grant: u64,
        proof: Proof,
    },
    Answer {
        grant: u64,
        proof: Proof,
        answer: Answer,
        handle: Option<WireHandle>,
    },
    /// Comes before the answer to a request for a mailbox. The fd beside it is that grant's ring.
    Ring {
        grant: u64,
    },
    /// The fd beside it is the listener's live table.
    Table,
    Hang(Option<String>),
    Status(Vec<u8>),
    /// Sent to each importer that has a grant on their allocations.
    KeysEnded(Vec<EndedKey>),
    /// Likewise. Those who are told, or refused, also hear of the resumption or the end.
    KeysSuspended(Vec<SuspendedKey>),
    KeysResumed(Vec<u64>),
    Pages(PageNews),
    /// To be released once all earlier [`Reply::Pages`] have been acted on.
    Tickets(Vec<u64>),
    /// The fd beside it is a ring, to which the receiver may write its [`ShareMessage`]s.
    ShareRing,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub enum Answer {
    Granted(GrantInfo, Places),
    Done,
    Refused(Refusal),
    Chunks(Places),
}

/// The allocation that a grant covers, and the registration that it was asked for by.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct GrantInfo {
    /// The registered range.
    pub address: u64,
    pub len: u64,
    pub layout: Layout,
    /// The exporter's number for the allocation's pool, or 0.
    pub pool: u64,
    /// The exporter's pid in its own namespace, which is all that the driver knows it by.
    pub pid: u32,
    /// Names the exporter's process, which may have several copies of the library, each with its own id.
    pub owner: PeerId,
    /// The host may free the memory at any time, so the importer asks again once it has opened it.
    pub confirm: bool,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub enum Refusal {
    Revoked,
    Secret,
    User,
    /// Too many links or grants.
    Full,
    /// Ask again shortly.
    Busy,
    Failed(String),
    Suspended,
}

/// Cuts text to what fits any message.
pub fn shorten(text: &str) -> String {
    text.chars().take(1000).collect()
}
