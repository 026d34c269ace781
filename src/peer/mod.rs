//! The socket between two processes: messages, fds and liveness.
//!
//! An importer holds a [`Link`] to each exporter, which sees it as a [`Client`]. A closed socket
//! means death, so neither side closes one while a grant is out.

mod address;
mod client;
mod grant;
mod link;
mod listener;
mod mailbox;
mod message;
mod notifier;
mod pulse;
mod reactor;
mod secret;
mod socket;
mod survey;

use std::sync::{Arc, OnceLock};

pub use address::{place, remove_socket_file};
pub use client::{Client, Demand};
pub use grant::{Asked, Grant};
pub use link::{End, notice_deaths};
pub use listener::listen;
pub use mailbox::{Mailbox, Notification};
pub use message::{Answer, MAX_FDS, Refusal, Terms};
pub use notifier::{Notifier, Permit};
pub use secret::{new_serial, ticket};
pub use survey::survey;

use crate::watchdog::wait::Deadline;

/// How this layer reaches those above it. All but `status` run on the thread that reads the
/// sockets, so they make no driver call and never block.
pub struct Hooks {
    /// An importer wants something done about its grant of this number.
    pub demand: fn(&Arc<Client>, u64, Demand),
    /// An importer has died, and has let go of the GPU.
    pub departed: fn(&Client),
    /// An importer has reported a hang.
    pub client_hung: fn(),
    /// These grants of ours have ended. Returns whether any is still in use.
    pub grants_ended: fn(&[u64], End) -> bool,
    /// The answer to another process's survey.
    pub status: fn() -> Vec<u8>,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

pub fn install(hooks: Hooks) {
    let _ = HOOKS.set(hooks);
    crate::watchdog::alarm::tell_peers_with(report_hang);
}

fn hooks() -> &'static Hooks {
    HOOKS.get().expect("initialisation installs the hooks")
}

fn report_hang(report: Option<&str>) {
    let report = report.map(message::shorten);
    for link in link::all() {
        link.socket.send(&message::Request::Hang(report.clone()));
    }
    for client in listener::members() {
        client.socket.send(&message::Reply::Hang(report.clone()));
    }
}

/// Waits until the kernel has every notification that was sent, so that exit loses none.
pub fn flush(deadline: Deadline) {
    for link in link::all() {
        while link.has_unsent_notes() && !deadline.has_passed() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        if link.has_unsent_notes() {
            log::warn!(
                "peer {} is not reading, so the last notifications to it are lost if this process \
                 ends now; CUDA_IPC_CACHE_EXIT_TIMEOUT sets how long it is waited for",
                link.peer
            );
        }
    }
}
