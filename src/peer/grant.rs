//! A grant: the exporter's record that this process may have one of its allocations mapped.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::call::{Answered, Call, RETRY_AFTER, WHAT};
use super::link::Link;
use super::message::{Answer, GrantInfo, PageNews, Part, Places, Request, Subject};
use super::{KeyUse, secret};
use crate::driver::OsHandle;
use crate::key::Credential;
use crate::monitor::wait::{Deadline, Wait};
use crate::{Error, Handle, PeerId, Result, runtime};

/// Held from the asking until the mapping is closed. Dropping it tells the exporter.
pub struct Grant(pub(super) Call);

/// What hears that the pages of a grant have changed. It runs on the thread that reads the link.
pub trait PageFollower: Send + Sync {
    fn pages_changed(self: Arc<Self>, news: PageNews);
}

/// Who is told of a grant's pages.
#[derive(Default)]
pub enum PageWatch {
    #[default]
    Unchanged,
    /// They changed before anyone followed them.
    Missed,
    Follower(Weak<dyn PageFollower>),
}

/// Some chunks of a VMM range. The fields are in the order in which they must drop.
pub struct Chunks {
    /// The length and handle of each.
    pub handles: Vec<(u64, OsHandle)>,
    pub places: Places,
    _call: Call,
}

/// A request for chunks that has been sent.
pub struct Fetch {
    call: Call,
    request: Request,
    start: u64,
}

/// A check of pages that has been sent.
pub struct Check(Call, Request, Instant);

/// A request for a grant. Several can be under way at once.
pub struct Asked {
    grant: Grant,
    /// For a registration. It is made first and dropped last, so its revocation waits for the grant.
    key: Option<KeyUse>,
    credential: Credential,
    subject: Subject,
    start: Instant,
}

/// A grant on a registration's allocation. The fields are in the order in which they must drop.
pub struct Granted {
    /// The first handles. An exporter sends itself none.
    pub handle: Option<Handle<OsHandle>>,
    pub places: Places,
    pub grant: Arc<Grant>,
    pub key: KeyUse,
    pub info: GrantInfo,
}

/// Sleeps before a request that began at `start` is tried again.
fn pause(peer: PeerId, start: Instant) -> Result<()> {
    let deadline = Deadline::since(start, runtime::config().peer_timeout);
    Wait::new(WHAT, peer, deadline).nap(RETRY_AFTER).map_err(|error| error.blaming(peer))
}

impl Asked {
    /// Sends it now, with any others of its link. Waiting for the answer does so too.
    pub fn send(&self) {
        self.grant.0.flush();
    }

    fn new(credential: &Credential, subject: Subject, start: Instant) -> Result<Self> {
        let link = loop {
            match Link::to(credential.issuer, credential.location)? {
                Some(link) => break link,
                None => pause(credential.issuer, start)?,
            }
        };
        let key = (subject == Subject::Registration).then(|| KeyUse::new(link.clone(), credential));
        let grant =
            Grant(Call::new(link, (credential.serial, secret::issuer_proof(credential.secret))));
        let asked = Self { grant, key, credential: *credential, subject, start };
        asked.grant.0.queue(asked.request());
        Ok(asked)
    }

    fn request(&self) -> Request {
        let needs_table =
            self.subject == Subject::Registration && self.grant.0.link.live.get().is_none();
        Request::Ask {
            grant: self.grant.id(),
            from: runtime::process().id,
            serial: self.credential.serial,
            proof: secret::bearer_proof(self.credential.secret),
            subject: if needs_table { Subject::RegistrationAndTable } else { self.subject },
        }
    }

    /// Asks again for as long as the exporter drops the link unheard.
    fn wait(&mut self) -> Result<Answered> {
        loop {
            if let Some(answered) =
                self.grant.0.answer(&self.request(), self.start, Deadline::NEVER)?
            {
                return Ok(answered);
            }
            pause(self.credential.issuer, self.start)?;
            *self = Self::new(&self.credential, self.subject, self.start)?;
        }
    }

    pub(super) fn answer(mut self) -> Result<(Grant, Answer, Option<Handle<OsHandle>>)> {
        self.wait().map(|(answer, handle)| (self.grant, answer, handle))
    }

    pub fn granted(mut self) -> Result<Granted> {
        match (self.wait()?, self.key.take()) {
            ((Answer::Granted(info, places), handle), Some(key))
                if info.layout.contains(info.address, info.len) =>
            {
                Ok(Granted { handle, places, grant: Arc::new(self.grant), key, info })
            }
            _ => Err(self.grant.protocol_error()),
        }
    }
}

impl Grant {
    /// Queues a request for the allocation under a registration, for a caller that has waited since `start`.
    pub fn ask(credential: &Credential, start: Instant) -> Result<Asked> {
        Asked::new(credential, Subject::Registration, start)
    }

    pub(super) fn ask_mailbox(credential: &Credential) -> Result<Asked> {
        Asked::new(credential, Subject::Mailbox, Instant::now())
    }

    /// Makes a link that has the live table, by showing any secret of its exporter's.
    pub(super) fn fetch_table(credential: &Credential) -> Result<()> {
        let (grant, ..) = Asked::new(credential, Subject::Table, Instant::now())?.answer()?;
        let lost = Error::Os { action: "map the exporter's live table", errno: libc::EMFILE };
        grant.0.link.live.get().map(drop).ok_or(lost)
    }

    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Asks for the first chunks within `part` of a VMM range, as many as the exporter cares to send.
    pub fn fetch(&self, part: Range<u64>) -> Fetch {
        let Range { start, end } = part;
        let call = self.new_call();
        let request = Request::Fetch { call: call.id, part: Part { grant: self.id(), start, end } };
        call.send(request.clone());
        Fetch { call, request, start }
    }

    /// Says that the fds of its first answer are closed, which makes room for other requests.
    pub fn handles_closed(&self) {
        let Call { link, id, .. } = &self.0;
        link.state.lock().window.finish(*id, &link.socket);
    }

    /// Has the exporter read its buffer ids again.
    pub fn confirm(&self) -> Result<()> {
        let call = self.new_call();
        let request = Request::Confirm { call: call.id, grant: self.id() };
        call.send(request.clone());
        answer(&call, &request, Instant::now(), Deadline::NEVER).map(drop)
    }

    /// Has the exporter look at parts of its allocations. The first part is this grant's.
    pub fn check(&self, parts: Vec<Part>) -> Check {
        let call = self.new_call();
        let request = Request::Check { call: call.id, parts };
        call.send(request.clone());
        Check(call, request, Instant::now())
    }

    /// Tells `follower` of each later change of the pages. False if they have changed already, so that
    /// the handles of the first answer may be old.
    pub fn follow(&self, follower: Weak<dyn PageFollower>) -> bool {
        let mut state = self.0.link.state.lock();
        let watch = state.calls.get_mut(&self.id()).map(|call| &mut call.pages);
        let before = watch.map(|watch| std::mem::replace(watch, PageWatch::Follower(follower)));
        matches!(before, Some(PageWatch::Unchanged))
    }

    /// Fails the exporter's refresh that is under way.
    pub fn report_failed_remap(&self, error: &Error) {
        let reason = super::message::shorten(&error.to_string());
        self.0.link.socket.send(&Request::RemapFailed { grant: self.id(), reason });
    }

    pub fn protocol_error(&self) -> Error {
        self.0.protocol_error()
    }

    fn new_call(&self) -> Call {
        Call::new(self.0.link.clone(), self.0.subject)
    }
}

fn answer(call: &Call, request: &Request, start: Instant, limit: Deadline) -> Result<Answered> {
    call.answer(request, start, limit)?.ok_or(Error::PeerGone { peer: call.link.peer })
}

impl Fetch {
    /// The caller must hold no other [`Chunks`], whose room in the window this may be waiting for.
    pub fn wait(self, limit: Deadline) -> Result<Chunks> {
        let Self { call, request, start } = self;
        match answer(&call, &request, Instant::now(), limit)? {
            (Answer::Chunks(places), Some(Handle::Vmm(handles)))
                if places.next > start && places.starts.len() == handles.len() =>
            {
                Ok(Chunks { handles, places, _call: call })
            }
            _ => Err(call.protocol_error()),
        }
    }
}

impl Check {
    /// After `Ok`, each follower has heard of any change to those parts.
    pub fn wait(self, limit: Deadline) -> Result<()> {
        let Self(call, request, start) = &self;
        answer(call, request, *start, limit).map(drop)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        // At exit the end of the process tells the exporter.
        if !runtime::is_forked_child() && !runtime::is_exiting() {
            self.0.forget();
            self.0.link.socket.send(&Request::Release { grant: self.id() });
        }
    }
}
