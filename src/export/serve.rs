//! Answers importers. A grant is recorded on the thread that reads the sockets, so a revocation that
//! follows must wait for it; the driver calls happen on another thread.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::allocation::Allocation;
use super::end::while_registered;
use super::follow::Reason;
use super::sites::{Site, site_key};
use super::sweep;
use super::table::{CHANGED, Holdings, Registrations, TABLE, Table};
use crate::driver::OsHandle;
use crate::handle::Layout;
use crate::monitor::slot;
use crate::peer::{
    Answer, Client, Exporter, GrantInfo, GrantRequest, MAX_FDS, MAX_REQUESTS, Part, Places, Refusal,
};
use crate::scheduler::Queue;
use crate::{Error, Handle, Result, copies, runtime};

/// An importer has a grant for each import, and each that it is opening. Its allowance grows with the
/// registrations, so that one key cannot buy much more host memory than the exporter uses anyway.
const GRANTS_PER_REGISTRATION: usize = 64;
const SPARE_GRANTS: usize = 4096;
/// Chunks that come with the grant itself. An importer that has the range open throws them away.
const FIRST_CHUNKS: usize = 2;
/// How long exported fds wait for an importer that is not reading.
const DELIVERY_WAIT: Duration = Duration::from_millis(250);

/// Whom to answer, and with the secret of which registration.
struct Asker {
    client: Arc<Client>,
    grant: u64,
    call: u64,
    serial: u64,
}

impl Asker {
    fn refuse(&self, refusal: Refusal) {
        self.client.refuse(self.call, self.serial, refusal);
    }

    /// A key that has been found suspended draws news of its resumption.
    fn refuse_in(&self, table: &mut Table, refusal: Refusal) {
        let sleep = table.records.get_mut(&self.serial).and_then(|record| record.sleep.as_mut());
        sleep.into_iter().for_each(|sleep| sleep.add_client(&self.client));
        self.refuse(refusal);
    }

    /// Has `job` run on `queue`, unless the importer has more requests out than this library ever has.
    fn run(self, queue: Queue, job: impl FnOnce(&Self) -> Outcome + Send + 'static) {
        if self.client.jobs.load(Relaxed) >= MAX_REQUESTS {
            return self.refuse(Refusal::Busy);
        }
        self.client.jobs.fetch_add(1, Relaxed);
        queue.run(move || {
            let outcome = slot::for_peer(self.client.peer().id, || job(&self));
            self.client.jobs.fetch_sub(1, Relaxed);
            match outcome {
                Ok(Ok((answer, handle))) => self.deliver(answer, handle),
                Ok(Err(Error::Revoked)) => self.refuse(Refusal::Revoked),
                Ok(Err(_)) if runtime::is_exiting() => {}
                Ok(Err(error)) => self.client.fail(self.call, self.serial, &error),
                Err(refusal) => self.refuse_in(&mut TABLE.lock(), refusal),
            }
        });
    }

    /// Waits for the importer to read its earlier fds, so that these need not be exported again.
    fn deliver(&self, answer: Answer, handle: Option<Handle<OsHandle>>) {
        let (Self { client, call, serial, grant }, start) = (self, Instant::now());
        while !client.try_answer(*call, *serial, answer.clone(), handle.as_ref()) {
            // The fds pin the memory, so they do not outlast the grant or the registration.
            let is_wanted = |table: &Table| {
                let granted = table.granted(client, *grant);
                granted.is_some_and(|(allocation, _)| {
                    serving(table, *serial, Some(allocation)).is_ok()
                })
            };
            if start.elapsed() >= DELIVERY_WAIT || !is_wanted(&TABLE.lock()) {
                return self.refuse(Refusal::Busy);
            }
            std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(10)));
        }
    }
}

type Outcome = Result<Result<(Answer, Option<Handle<OsHandle>>)>, Refusal>;

/// The registration to serve a request under: `serial`, or else any other on `allocation`.
fn serving(
    table: &Table,
    serial: u64,
    allocation: Option<&Arc<Allocation>>,
) -> Result<u64, Refusal> {
    let site = allocation.and_then(|it| table.sites.get(&site_key(&it.layout)));
    let all =
        [serial].into_iter().chain(site.into_iter().flat_map(|site| site.serials.iter().copied()));
    let mut live = all.filter_map(|serial| Some((serial, table.live(serial)?))).peekable();
    live.peek().ok_or(Refusal::Revoked)?;
    live.find(|(_, record)| record.suspension().is_none())
        .map(|(it, _)| it)
        .ok_or(Refusal::Suspended)
}

fn serve(client: &Arc<Client>, grant: u64, request: GrantRequest) {
    let mut table = TABLE.lock();
    let (call, serial, open) = match (request, table.granted(client, grant)) {
        (GrantRequest::Release, _) => return table.remove_grant(client, grant),
        (GrantRequest::Grant { serial }, known) => (grant, known.map_or(serial, |it| it.1), None),
        (GrantRequest::Confirm { call }, Some((_, serial))) => (call, serial, None),
        // An import outlives the key that it was opened by.
        (GrantRequest::Chunks { call, .. }, Some((allocation, serial))) => {
            (call, serial, Some(allocation))
        }
        (_, None) => return,
    };
    if runtime::is_exiting() {
        // The end of the process is the answer.
        return;
    }
    let asker = Asker { client: client.clone(), grant, call, serial };
    let serial = match serving(&table, serial, open) {
        Ok(serial) => serial,
        Err(refusal) => return asker.refuse_in(&mut table, refusal),
    };
    let record = &table.records[&serial];
    let allocation = record.allocation.clone();
    let site = table.sites.get(&site_key(&allocation.layout));
    let automatic = site.and_then(|site| site.automatic.as_ref());
    let is_unpromised = site.is_some_and(Site::is_unpromised);
    let confirm = automatic.is_some_and(|it| it.is_given_out && it.key.credential.serial == serial);
    let info = GrantInfo {
        address: record.address,
        len: record.len,
        layout: allocation.layout,
        pool: allocation.pool_number(),
        pid: std::process::id(),
        owner: copies::first_id(),
        confirm,
    };
    if let GrantRequest::Grant { .. } = request {
        let allowance = SPARE_GRANTS + GRANTS_PER_REGISTRATION * table.records.len();
        if client.grants.load(Relaxed) >= allowance {
            return asker.refuse(Refusal::Full);
        }
        table.add_grant(client, grant, &allocation, serial);
        sweep::keep_going(&mut table, is_unpromised);
    }
    drop(table);
    asker.run(Queue::Export(client.token(), allocation.device), move |asker| {
        let own = asker.client.peer().id == runtime::process().id;
        match while_registered(serial, || prepare(&allocation, request, info, own))? {
            // Whether it is freed or swapped, the next request finds the table up to date.
            Err(Error::Revoked) if TABLE.lock().live(serial).is_some() => Err(Refusal::Busy),
            prepared => Ok(prepared),
        }
    });
}

fn prepare(
    allocation: &Allocation,
    request: GrantRequest,
    info: GrantInfo,
    own: bool,
) -> Result<(Answer, Option<Handle<OsHandle>>)> {
    let Layout { base, len, kind, .. } = allocation.layout;
    let handles = |part: Range<u64>, limit| {
        let exported = allocation.handles(part.clone(), limit, kind.is_fabric());
        if let Err(Error::Revoked) = exported {
            allocation.look_at(addresses(base, &part), Reason::Routine)?;
        }
        exported
    };
    match request {
        GrantRequest::Chunks { start, end, .. } => handles(start..end, MAX_FDS)
            .map(|(handle, places)| (Answer::Chunks(places), Some(handle))),
        _ if allocation.look(Reason::Routine)?.is_gone => Err(Error::Revoked),
        GrantRequest::Grant { .. } if own => Ok((Answer::Granted(info, Places::default()), None)),
        GrantRequest::Grant { .. } => handles(0..len, FIRST_CHUNKS)
            .map(|(handle, places)| (Answer::Granted(info, places), Some(handle))),
        _ => Ok((Answer::Done, None)),
    }
}

/// The offsets are an importer's, and may be anything.
fn addresses(base: u64, offsets: &Range<u64>) -> Range<u64> {
    base.saturating_add(offsets.start)..base.saturating_add(offsets.end)
}

/// Looks at the parts that an importer is about to use.
fn check(client: &Arc<Client>, call: u64, parts: Vec<Part>) {
    let table = TABLE.lock();
    let Some(&Part { grant, .. }) = parts.first().filter(|_| !runtime::is_exiting()) else {
        return;
    };
    let Some((_, serial)) = table.granted(client, grant) else { return };
    let locate = |&Part { grant, start, end }: &Part| {
        let (allocation, _) = table.granted(client, grant)?;
        Some((allocation.clone(), addresses(allocation.layout.base, &(start..end))))
    };
    let parts = Vec::from_iter(parts.iter().filter_map(locate));
    drop(table);
    let look = move || {
        for (allocation, part) in parts {
            let finding = allocation.look_at(part, Reason::Routine)?;
            finding.unusable.or(finding.is_gone.then_some(Error::Revoked)).map_or(Ok(()), Err)?;
        }
        Ok((Answer::Done, None))
    };
    Asker { client: client.clone(), grant, call, serial }
        .run(Queue::Check(client.token()), |_| Ok(look()));
}

impl Exporter for Registrations {
    fn request(&self, client: &Arc<Client>, grant: u64, request: GrantRequest) {
        serve(client, grant, request);
    }

    fn check(&self, client: &Arc<Client>, call: u64, parts: Vec<Part>) {
        check(client, call, parts);
    }

    fn remap_failed(&self, client: &Client, grant: u64, reason: &str) {
        if let Some((allocation, _)) = TABLE.lock().granted(client, grant) {
            let reason = format!("it cannot map the new pages under its leases: {reason}");
            let error = Error::PeerFailed { peer: client.peer().id, reason };
            *allocation.failed_remap.lock() = Some(Box::new((Instant::now(), error)));
        }
    }

    fn keys_released(&self, client: &Client, serials: &[u64]) {
        let mut table = TABLE.lock();
        serials.iter().for_each(|serial| table.released(client, *serial));
    }

    fn client_is_stuck(&self) {
        // The lock keeps this from falling between a waiter's look and its sleep.
        let _table = TABLE.lock();
        CHANGED.notify_all();
    }

    /// A dead importer has let go of all that it had.
    fn departed(&self, client: &Client) {
        let mut table = TABLE.lock();
        let Some(Holdings { grants, owed, .. }) = table.holdings.get(&client.token()) else {
            return;
        };
        let (grants, owed) =
            (Vec::from_iter(grants.keys().copied()), Vec::from_iter(owed.iter().copied()));
        grants.into_iter().for_each(|grant| table.remove_grant(client, grant));
        owed.into_iter().for_each(|serial| table.released(client, serial));
    }
}
