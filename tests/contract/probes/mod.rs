//! The probes. A case's questions have the same words on every driver, and their answers are result
//! codes and relations, never addresses.

mod capture;
mod contexts;
mod copies;
mod events;
mod exit;
mod fork;
mod legacy;
mod no_context;
mod outliving;
mod pointers;
mod pools;
mod rdma;
mod vmm;
mod waiting;

use crate::runner::Probe;

/// In the order of their numbers.
pub fn all() -> [Probe; 15] {
    [
        no_context::probe(),
        fork::probe(),
        exit::probe(),
        contexts::probe(),
        pointers::probe(),
        legacy::probe(),
        outliving::legacy_probe(),
        events::probe(),
        vmm::probe(),
        outliving::fabric_probe(),
        pools::probe(),
        copies::probe(),
        capture::probe(),
        waiting::probe(),
        rdma::probe(),
    ]
}
