//! Random operations, faults and kills in several processes.
//!
//! `CIC_CHAOS_OPERATIONS`, `CIC_CHAOS_KILLS`, `CIC_CHAOS_PROCESSES` and `CIC_CHAOS_SEED` change the
//! run. The seed fixes each thread's choices, but not how the threads interleave. A long run:
//!
//! ```text
//! CIC_CHAOS_OPERATIONS=10000000 CIC_CHAOS_KILLS=1000 cargo test --release --test suite chaos::nothing
//! ```

mod actor;
mod allocator;
mod board;
mod copies;
mod offers;
mod pages;
mod shares;
mod supervisor;

use borsh::{BorshDeserialize, BorshSerialize};
use testkit::{Test, World, sim, tests};

const THREADS: usize = 4;
const DEVICES: usize = 2;

pub fn tests() -> Vec<Test> {
    tests![nothing_goes_wrong, hosts_that_free_without_telling_get_the_right_bytes]
}

#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
struct Plan {
    seed: u64,
    operations: u64,
    kills: u64,
    processes: usize,
    /// Whether legacy and pool memory too is freed with no revocation, and so too early.
    frees_unrevoked: bool,
}

impl Plan {
    fn from_env(frees_unrevoked: bool) -> Self {
        let setting = |name: &str, default| match std::env::var(name) {
            Ok(text) => (text.trim().replace(['_', ','], "").parse())
                .unwrap_or_else(|_| panic!("{name}={text:?} is not a whole number")),
            Err(_) => default,
        };
        let processes = setting("CIC_CHAOS_PROCESSES", 4) as usize;
        assert!((2..=board::SEATS).contains(&processes), "there may be 2 to 16 processes");
        Self {
            seed: setting("CIC_CHAOS_SEED", 1),
            operations: setting("CIC_CHAOS_OPERATIONS", 30_000),
            kills: setting("CIC_CHAOS_KILLS", 10),
            processes,
            frees_unrevoked,
        }
    }
}

fn nothing_goes_wrong() {
    let world = World::simulated(&sim::Config { one_close_unmaps_all: true, ..<_>::default() });
    supervisor::run(&world, Plan::from_env(false));
}

fn hosts_that_free_without_telling_get_the_right_bytes() {
    let world = World::simulated(&sim::Config {
        identical_handles: true,
        stale_open_gives_old_memory: true,
        ..<_>::default()
    });
    supervisor::run(&world, Plan::from_env(true));
}
