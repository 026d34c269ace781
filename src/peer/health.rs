//! What an exporter has lately heard from one importer. It lets many revocations share one wait for
//! an importer that is stopped, or that keeps its leases.

use std::time::{Duration, Instant};

/// Drops that follow each other within this time are one run of drops.
const RUN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Health {
    /// How many packets it has sent.
    pub packets: u64,
    /// How often it has said that a lease holds up a revocation.
    pub leases_reported: u64,
    /// That count when it was last asked. Its answer can come before the asker begins to wait.
    pub leases_reported_before: u64,
    /// How long revocations have waited for it since its last packet.
    pub silent_for: Duration,
    /// Whether it has been sent a revocation since its last packet.
    owes_answer: bool,
    /// When a drop last gave up on it, and how long the first drop of that run had waited.
    given_up: Option<(Instant, Duration)>,
    pub(super) hang: Option<String>,
}

impl Health {
    pub(super) fn heard(&mut self, reports_lease: bool) {
        self.packets += 1;
        self.leases_reported += u64::from(reports_lease);
        (self.silent_for, self.owes_answer) = (Duration::ZERO, false);
    }

    pub(super) fn asked(&mut self) {
        self.leases_reported_before = self.leases_reported;
        // One that has answered all that it was asked has only been holding a lease.
        if !std::mem::replace(&mut self.owes_answer, true) {
            self.silent_for = Duration::ZERO;
        }
    }

    /// Notes a wait that timed out, if nothing was heard since `packets` was read.
    pub fn note_silence(&mut self, packets: u64, waited: Duration) {
        if self.packets == packets {
            self.silent_for = self.silent_for.saturating_add(waited);
        }
    }

    /// Whether a drop has just waited for its leases in vain, for at least this long.
    pub fn has_outlasted(&self, patience: Duration) -> bool {
        self.given_up.is_some_and(|(when, waited)| waited >= patience && when.elapsed() < RUN)
    }

    pub fn give_up(&mut self, patience: Duration) {
        let earlier = self.given_up.filter(|_| self.has_outlasted(patience));
        self.given_up = Some((Instant::now(), earlier.map_or(patience, |(_, waited)| waited)));
    }
}
