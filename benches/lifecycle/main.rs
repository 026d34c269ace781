//! Times all that is not a hit or a transfer: registering, first maps and giving memory back.

mod attach;
mod bare;
mod driver;
mod exit;
mod growth;
mod latency;
mod misses;
mod pages;
mod scale;
mod shares;
mod small;

fn main() -> std::process::ExitCode {
    testkit::timing::bench(&[
        ("small", small::calls),
        ("step", small::key_for_step),
        ("shares", shares::steps),
        ("latency", latency::round_trips),
        ("death", latency::death),
        ("entries", scale::entries),
        ("peers", scale::peers),
        ("chunks", scale::chunks),
        ("swap", pages::swaps),
        ("checked", pages::checked_posts),
        ("attach-range", attach::one_range),
        ("attach-vmm", attach::vmm_allocations),
        ("attach-legacy", attach::legacy_allocations),
        ("growth", growth::steps),
        ("idle", scale::idle),
        ("threads", misses::threads),
        ("open", misses::in_open_allocation),
        ("exit", exit::idle_mappings),
    ])
}
