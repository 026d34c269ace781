//! Checks who is asking, and passes their requests up.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Client, GrantRequest, MAX_BACKLOG};
use crate::monitor::alarm;
use crate::peer::message::{self, Answer, Packet, Part, Refusal, Reply, Request, Subject};
use crate::peer::secret::{self, Proof};
use crate::peer::{EXPORTER, MAX_REQUESTS, announce_hang, listener, live, status};
use crate::scheduler::Queue;
use crate::{PeerId, Result, runtime};

impl Client {
    /// False if the packet breaks the protocol.
    pub(super) fn serve(self: &Arc<Self>, packet: &[u8]) -> bool {
        let packet = Packet::parse(packet, MAX_REQUESTS);
        packet.is_some_and(|packet| packet.0.into_iter().all(|request| self.serve_one(request)))
    }

    fn serve_one(self: &Arc<Self>, request: Request) -> bool {
        let pass_on = |grant, request| match (EXPORTER.get(), request) {
            (Some(exporter), _) => exporter.request(self, grant, request),
            (None, GrantRequest::Grant { serial }) => self.refuse(grant, serial, Refusal::Revoked),
            (None, _) => {}
        };
        self.health.lock().heard(matches!(request, Request::Held));
        match request {
            Request::Ask { .. }
            | Request::Fetch { .. }
            | Request::Confirm { .. }
            | Request::Check { .. }
                if self.asks_without_reading() => {}
            Request::Ask { grant, from, serial, proof, subject } => {
                match self.authenticate(grant, from, serial, proof) {
                    Ok(()) if subject == Subject::Mailbox => self.senders.open(self, grant, serial),
                    Ok(()) => {
                        let table = live::own_fd().filter(|_| subject != Subject::Registration);
                        self.has_imported.fetch_or(table.is_some(), Ordering::SeqCst);
                        let sent =
                            table.is_some_and(|fd| self.socket.send_with_fds(&Reply::Table, &[fd]));
                        match subject {
                            Subject::Table if sent => {
                                self.answer(grant, serial, Answer::Done, None)
                            }
                            Subject::Table => self.refuse(grant, serial, Refusal::Busy),
                            _ => pass_on(grant, GrantRequest::Grant { serial }),
                        }
                    }
                    Err(refusal) => {
                        let (proof, answer) = (Proof::default(), Answer::Refused(refusal));
                        self.socket.send(&Reply::Answer { grant, proof, answer, handle: None });
                    }
                }
            }
            Request::Status if self.credentials.is_same_user => self.report_status(),
            Request::Status => return false,
            Request::Share(message) => self.serve_share(message),
            // An importer that was refused still lets go of the grant that it asked for.
            _ if self.id.get().is_none() => {}
            Request::Fetch { call, part: Part { grant, start, end } } => {
                pass_on(grant, GrantRequest::Chunks { call, start, end })
            }
            Request::Confirm { call, grant } => pass_on(grant, GrantRequest::Confirm { call }),
            Request::Check { call, parts } => {
                EXPORTER.get().inspect(|exporter| exporter.check(self, call, parts));
            }
            Request::RemapFailed { grant, reason } => {
                let reason = message::shorten(&reason);
                EXPORTER.get().inspect(|exporter| exporter.remap_failed(self, grant, &reason));
            }
            Request::Release { grant } if self.senders.close(self, grant) => {}
            Request::Release { grant } => pass_on(grant, GrantRequest::Release),
            Request::Held => _ = EXPORTER.get().inspect(|exporter| exporter.client_is_stuck()),
            Request::KeysReleased(serials) => {
                EXPORTER.get().inspect(|exporter| exporter.keys_released(self, &serials));
            }
            Request::Wake { grant } => self.senders.wake(grant),
            Request::WakeForShares => self.start_polling(),
            Request::Hang(report) => {
                let mut health = self.health.lock();
                if alarm::peer_reported(self.peer().id, &mut health.hang, report, announce_hang) {
                    drop(health);
                    EXPORTER.get().inspect(|exporter| exporter.client_is_stuck());
                }
            }
        }
        true
    }

    /// [`Client::catch_up`] reads whatever the backlog, so this bounds it. The library's own window keeps an
    /// importer within the limit.
    fn asks_without_reading(&self) -> bool {
        self.socket.backlog() >= MAX_BACKLOG
            && self.asked_while_behind.fetch_add(1, Ordering::Relaxed) >= MAX_BACKLOG
    }

    /// Returns the secret of `serial`, if this client may use it and has shown it.
    pub(super) fn check(&self, serial: u64, proof: Proof) -> Result<[u64; 2], Refusal> {
        let secret = secret::own_secret(serial);
        if !self.credentials.is_same_user && !runtime::config().allow_other_users {
            return Err(Refusal::User);
        }
        if !secret::matches(proof, secret::bearer_proof(secret)) {
            return Err(Refusal::Secret);
        }
        Ok(secret)
    }

    fn authenticate(
        self: &Arc<Self>,
        grant: u64,
        from: PeerId,
        serial: u64,
        proof: Proof,
    ) -> Result<(), Refusal> {
        let secret = self.check(serial, proof)?;
        if self.id.get().is_none() {
            if !listener::promote(self) {
                return Err(Refusal::Full);
            }
            let _ = self.id.set(from);
            self.peer().remember();
            let welcome = Reply::Welcome { grant, proof: secret::issuer_proof(secret) };
            let death_flag = self.socket.reactor.death_flag.get();
            if !death_flag
                .is_some_and(|death_flag| self.socket.send_with_fds(&welcome, &[death_flag]))
            {
                self.socket.send(&welcome);
            }
        }
        Ok(())
    }

    fn report_status(self: &Arc<Self>) {
        if Queue::Quick.backlog() < 16 && !self.surveying.swap(true, Ordering::Relaxed) {
            let client = self.clone();
            Queue::Quick.run(move || client.socket.send(&Reply::Status(status::answer())));
        }
    }
}
