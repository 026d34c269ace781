//! Exit in every order, and hangs.

mod abrupt;
mod bounded;
mod contexts;
mod dead_driver;
mod hangs;
mod in_flight;
mod late;
mod nvidia;
mod orders;
mod owner;
mod random;
mod ranks;
mod stage;
mod watchdog;

pub fn tests() -> Vec<testkit::Test> {
    let topics = [
        owner::tests(),
        orders::tests(),
        dead_driver::tests(),
        contexts::tests(),
        in_flight::tests(),
        bounded::tests(),
        abrupt::tests(),
        // Their watchdogs would take a call that a busy GPU delays for a hang.
        testkit::exclusive(watchdog::tests()),
        testkit::exclusive(ranks::tests()),
        random::tests(),
        nvidia::tests(),
    ];
    topics.into_iter().flatten().collect()
}
