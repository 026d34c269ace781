//! What the simulator itself costs a call, with no bytes moved: the floor under any benchmark on it.

#[macro_use]
#[allow(dead_code, unused_imports, reason = "shared with the tests")]
#[path = "../tests/driver/cuda.rs"]
mod cuda;

use std::time::Instant;

use cuda::{MIB, enter};
use cuda_ipc_cache_sim::{Config, Machine, resolve};
use testkit::call_at;

/// Prints the median of 21 samples. `step` does `units` of work and returns a result code.
fn time(name: &str, units: usize, mut step: impl FnMut() -> i32) {
    let steps = 200_000 / units;
    let mut samples = [(); 21].map(|()| {
        let start = Instant::now();
        (0..steps).for_each(|_| assert_eq!(step(), 0, "{name}"));
        start.elapsed().as_secs_f64() * 1e9 / (steps * units) as f64
    });
    samples.sort_by(f64::total_cmp);
    println!("{name:<48} {:6.1} ns", samples[10]);
}

fn main() -> Result<(), cuda_ipc_cache_sim::Error> {
    const BLOCKS: usize = 1024;
    let machine = Machine::new(&Config::default())?;
    machine.join("bench")?.no_bytes(true);
    let context = enter(0);
    let (stream, event) = (get!(cuStreamCreate(1)), get!(cuEventCreate(2)));
    let regions = [(); 64].map(|()| get!(cuMemAlloc_v2(16 * MIB)));

    let [push, pop] = [c"cuCtxPushCurrent_v2", c"cuCtxPopCurrent_v2"].map(resolve);
    time("push and pop", 1, || call_at!(push, context) | call_at!(pop, 0));
    let [record, query, copy] = [c"cuEventRecord", c"cuEventQuery", c"cuMemcpyAsync"].map(resolve);
    time("cuEventRecord", 1, || call_at!(record, event, stream));
    time("cuEventQuery", 1, || call_at!(query, event));
    time("cuMemcpyAsync", 1, || call_at!(copy, regions[0], regions[1], 4096, stream));

    let [attributes, batch] = [c"cuPointerGetAttributes", c"cuMemcpyBatchAsync_v2"].map(resolve);
    let mut values = [0u64; 4];
    let outs = values.each_mut().map(|value| std::ptr::from_mut(value).addr());
    time("cuPointerGetAttributes, 4 of them", 1, || {
        call_at!(attributes, 4, &[7u32, 9, 11, 12], &outs, regions[5])
    });

    let mut seed = 1u64;
    let mut scattered = || {
        [(); BLOCKS].map(|()| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            regions[(seed >> 58) as usize] + (seed >> 40) % 4096 * 4096
        })
    };
    let (to, from, lens, order) =
        (scattered(), scattered(), [4096u64; BLOCKS], [1u32, 0, 0, 0, 0, 0]);
    time("a block of a batch scattered over 64 regions", BLOCKS, || {
        call_at!(batch, &to, &from, &lens, BLOCKS, &order, &0usize, 1, stream)
    });
    Ok(())
}
