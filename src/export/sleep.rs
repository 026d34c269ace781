//! The table's part in suspending and resuming registrations. Nothing here waits.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::end::Mappings;
use super::sites::overlapping;
use super::table::{Record, Table};
use crate::peer::{self, Client, Registered, Reply, SuspendedKey};

#[derive(Default)]
pub struct Sleep {
    /// While it is suspended. The ticket's record goes once every importer has let go.
    pub ticket: Option<u64>,
    /// By token, those that keep its address or wait for it to resume. They may hold no grant.
    told: BTreeMap<u64, Weak<Client>>,
}

impl Sleep {
    pub fn add_client(&mut self, client: &Arc<Client>) {
        self.told.insert(client.token(), Arc::downgrade(client));
    }

    pub fn clients(&mut self) -> impl Iterator<Item = Arc<Client>> {
        self.told.retain(|_, client| client.strong_count() > 0);
        self.told.values().filter_map(Weak::upgrade)
    }
}

/// A list for each client, by its token.
type Lists<T> = BTreeMap<u64, (Arc<Client>, Vec<T>)>;

fn push<T>(lists: &mut Lists<T>, client: &Arc<Client>, item: T) {
    lists.entry(client.token()).or_insert_with(|| (client.clone(), Vec::new())).1.push(item);
}

impl Table {
    /// Bars these registrations, and tells the importers. Afterwards each has a [`Record::suspension`],
    /// unless it has ended.
    pub fn suspend(&mut self, serials: impl Iterator<Item = u64>) {
        let mut lists = Lists::new();
        for serial in serials {
            let Some(record) = self.live(serial).filter(|it| it.suspension().is_none()) else {
                continue;
            };
            record.row.iter().for_each(|row| Registered::set_suspended(row, record.len, true));
            let key = SuspendedKey {
                serial,
                ticket: peer::new_serial(),
                allocation: record.allocation.layout.id,
            };
            let ticket = Record { blockers: record.blockers, ..Record::ticket(&record.allocation) };
            let clients = self.add_ticket(key.ticket, ticket);
            let sleep =
                self.records.get_mut(&serial).expect("it is live").sleep.get_or_insert_default();
            sleep.ticket = Some(key.ticket);
            for client in &clients {
                sleep.add_client(client);
                push(&mut lists, client, key);
            }
        }
        lists.values().for_each(|(client, keys)| client.ask(keys, Reply::KeysSuspended));
    }

    /// Returns the importers that it waits for.
    fn add_ticket(&mut self, ticket: u64, record: Record) -> Vec<Arc<Client>> {
        self.records.insert(ticket, record);
        let tokens = self.await_importers(ticket).to_vec();
        self.remove_if_done(ticket);
        tokens.iter().map(|token| self.holdings[token].client.clone()).collect()
    }

    /// Ends what only keeps the pages under these registrations mapped for a next use. Returns it.
    pub fn end_spares_under(&mut self, serials: impl Iterator<Item = u64>) -> Vec<u64> {
        let records = serials.filter_map(|serial| self.records.get(&serial));
        let under = rangemap::RangeSet::from_iter(records.map(|it| it.allocation.layout.range()));
        let sites = under.into_iter().flat_map(|range| overlapping(&self.sites, range));
        let spares = sites.filter_map(|site| site.automatic.as_ref().filter(|it| it.is_spare()));
        let spares = Vec::from_iter(spares.map(|it| it.key.credential.serial));
        self.end(spares.iter().copied(), Mappings::Close);
        spares
    }

    /// Admits importers again, and gives up on any that have yet to let go.
    pub fn resume(&mut self, serials: impl Iterator<Item = u64>) {
        let mut lists = Lists::new();
        for serial in serials {
            let Some(Record { row: Some(row), sleep: Some(sleep), len, .. }) =
                self.records.get_mut(&serial)
            else {
                continue;
            };
            let Some(ticket) = sleep.ticket.take() else { continue };
            Registered::set_suspended(row, *len, false);
            sleep.clients().for_each(|client| push(&mut lists, &client, serial));
            for token in self.records.get(&ticket).map(|it| it.awaited.clone()).unwrap_or_default()
            {
                self.released(&self.holdings[&token].client.clone(), ticket);
            }
            self.stop_blocking(ticket);
        }
        lists.values().for_each(|(client, serials)| client.tell(serials, Reply::KeysResumed));
    }

    /// For each registration, a ticket that goes when its importers have acted on all earlier news.
    pub fn await_news(&mut self, serials: impl Iterator<Item = Option<u64>>) -> Vec<Option<u64>> {
        let mut lists = Lists::new();
        let add = |serial: Option<u64>| {
            let (ticket, record) =
                (peer::new_serial(), Record::ticket(&self.live(serial?)?.allocation));
            self.add_ticket(ticket, record)
                .iter()
                .for_each(|client| push(&mut lists, client, ticket));
            Some(ticket)
        };
        let tickets = serials.map(add).collect();
        lists.values().for_each(|(client, tickets)| client.ask(tickets, Reply::Tickets));
        tickets
    }
}
