//! Bounds the requests that an importer has out on one link, and so the fds that their answers hold.
//! The others wait here, in order, and take no thread.

use std::collections::VecDeque;
use std::time::Instant;

use hashbrown::HashMap;

use super::message::{Packet, Request};
use super::socket::Socket;

/// Requests for a grant, whose answers bring at most two fds each.
const MAX_ASKS: usize = 24;
/// Requests on a grant, whose answers bring up to 32. They have their own limit, since a grant
/// needs them in order to finish and make room for the next.
const MAX_FOLLOW_UPS: usize = 3;
/// What an exporter may have to serve at once.
pub const MAX_REQUESTS: usize = MAX_ASKS + MAX_FOLLOW_UPS;

#[derive(Default)]
pub struct Window {
    classes: [Class; 2],
    /// Since when the exporter has owed an answer, and given none.
    pub silent_since: Option<Instant>,
}

#[derive(Default)]
struct Class {
    /// The calls that take up room.
    out: HashMap<u64, Stage>,
    waiting: VecDeque<(u64, Request)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unanswered,
    /// Its answer's fds are still open, or it is to be sent again.
    KeepsRoom,
}

impl Window {
    /// Has the next [`Window::send_waiting`] that finds room send `request`.
    ///
    /// A repeat goes first, into the room that it has kept. Later requests hold their rooms until
    /// their caller has had this answer, so behind those it could wait for ever.
    pub fn add(&mut self, grant: u64, request: Request) {
        let class = &mut self.classes[usize::from(!matches!(request, Request::Ask { .. }))];
        match class.out.remove(&grant) {
            Some(_) => class.waiting.push_front((grant, request)),
            None => class.waiting.push_back((grant, request)),
        }
    }

    /// With `keeps_room`, the request's room stays taken until [`Window::finish`], or until it is added again.
    pub fn answered(&mut self, grant: u64, keeps_room: bool, socket: &Socket) {
        for Class { out, .. } in &mut self.classes {
            match out.get_mut(&grant).filter(|stage| **stage == Stage::Unanswered) {
                Some(stage) if keeps_room => *stage = Stage::KeepsRoom,
                Some(_) => _ = out.remove(&grant),
                None => {}
            }
        }
        let mut stages = self.classes.iter().flat_map(|class| class.out.values());
        self.silent_since = stages.any(|stage| *stage == Stage::Unanswered).then(Instant::now);
        self.send_waiting(socket);
    }

    /// The grant holds no fd, and wants no more. A request that is out keeps its room until its
    /// answer comes.
    pub fn finish(&mut self, grant: u64, socket: &Socket) {
        for Class { out, waiting } in &mut self.classes {
            match out.get(&grant) {
                Some(Stage::KeepsRoom) => _ = out.remove(&grant),
                Some(Stage::Unanswered) => {}
                None => waiting.retain(|(waiter, _)| *waiter != grant),
            }
        }
        self.send_waiting(socket);
    }

    /// Requests for grants share a packet, so that each thread on their way wakes once for all of them.
    pub fn send_waiting(&mut self, socket: &Socket) {
        let [asks, follow_ups] = &mut self.classes;
        let asks = Packet(asks.admit(MAX_ASKS).collect());
        let mut has_sent = !asks.0.is_empty();
        if has_sent {
            socket.send(&asks);
        }
        for request in follow_ups.admit(MAX_FOLLOW_UPS) {
            socket.send(&request);
            has_sent = true;
        }
        if has_sent {
            self.silent_since.get_or_insert_with(Instant::now);
        }
    }
}

impl Class {
    /// Takes the waiting requests for which there is room, and counts them as out.
    fn admit(&mut self, limit: usize) -> impl Iterator<Item = Request> {
        std::iter::from_fn(move || {
            let (grant, request) = (self.out.len() < limit).then(|| self.waiting.pop_front())??;
            self.out.insert(grant, Stage::Unanswered);
            Some(request)
        })
    }
}
