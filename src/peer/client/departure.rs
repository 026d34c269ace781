//! The end of a client: when its socket has closed, and when it has let go of the GPU.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rustix::event::epoll::EventFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Client;
use crate::os::fd::Fd;
use crate::peer::reactor::Watcher;
use crate::peer::socket::{self, Socket};
use crate::peer::{EXPORTER, SHARES, listener, new_serial};
use crate::runtime;
use crate::scheduler::Queue;

impl Client {
    /// Stops watching. The socket closes when the last job that refers to it is done.
    pub(in crate::peer) fn close(self: &Arc<Self>) {
        // First, since a thread that decides on a share reads only the rings of those that are listed.
        self.close_share_ring();
        listener::remove(self);
        let Socket { fd, token, reactor, .. } = &self.socket;
        if !reactor.forget(fd, *token) || self.id.get().is_none() {
            return;
        }
        self.senders.close_all(self);
        // A dying process closes its sockets before it has let go of the GPU.
        let holds_memory = self.grants.load(Ordering::Relaxed) > 0;
        let Some(pidfd) = holds_memory.then(|| self.pidfd()).flatten() else {
            return self.depart();
        };
        let departure = Arc::new(Departure { pidfd, token: new_serial(), client: self.clone() });
        if reactor.watch(&departure.pidfd, departure.token, departure.clone()).is_err() {
            return self.depart();
        }
        // `exec` closes the socket and drops the mappings too, but the process lives on.
        let departure = Arc::downgrade(&departure);
        Queue::Quick.run_after(runtime::config().peer_timeout, move || {
            departure.upgrade().inspect(|departure| departure.finish());
        });
    }

    fn depart(&self) {
        EXPORTER.get().inspect(|exporter| exporter.departed(self));
        SHARES.get().inspect(|shares| shares.departed(self.token()));
        if self.has_imported.load(Ordering::Relaxed) {
            crate::events::emit(crate::Event::ImporterGone { peer: self.peer().id });
        }
    }

    /// `None` if the process is already gone, or the kernel cannot name it here.
    fn pidfd(&self) -> Option<Fd> {
        const SO_PEERPIDFD: i32 = 77;
        let open = || match socket::option(&self.socket.fd, SO_PEERPIDFD, -1i32) {
            // SAFETY: the kernel has just made this fd for us.
            Ok(number) => Ok(unsafe { OwnedFd::from_raw_fd(number) }),
            // Before Linux 6.5. Should the pid have been reused, that only lengthens the wait.
            Err(rustix::io::Errno::NOPROTOOPT) => {
                let pid = self.credentials.pid.and_then(|pid| Pid::from_raw(pid as i32));
                pidfd_open(pid.ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty())
            }
            Err(errno) => Err(errno),
        };
        Fd::new(open).ok()
    }
}

/// A client whose socket has closed, and whose process has yet to end.
struct Departure {
    pidfd: Fd,
    token: u64,
    client: Arc<Client>,
}

impl Departure {
    fn finish(&self) {
        if self.client.socket.reactor.forget(&self.pidfd, self.token) {
            self.client.depart();
            SHARES.get().inspect(|shares| shares.settle());
        }
    }
}

impl Watcher for Departure {
    fn ready(self: Arc<Self>, _: EventFlags, _: &mut [u8]) {
        self.finish();
    }
}
