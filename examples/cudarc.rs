//! Shares a cudarc slice with a second process, which copies out of it and into it with cudarc.
//!
//! `cargo run --example cudarc` uses GPU 0. With no GPU, put `cuda-ipc-cache simulate --` before it.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use cuda_ipc_cache::{RegionCache, RemoteKey, SharedBuffer};
use cudarc::driver::CudaContext;

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn export() -> Result {
    // cudarc's own allocator cannot share, so the memory comes from a `SharedBuffer`.
    let buffer = SharedBuffer::new(0, 4 * size_of::<f32>())?;
    let stream = CudaContext::new(0)?.default_stream();
    let mut numbers = buffer.into_slice::<f32>(&stream)?;
    stream.memcpy_htod(&[1.0, 2.0, 3.0, 4.0], &mut numbers)?;
    stream.synchronize()?;

    let mut importer = Command::new(std::env::current_exe()?);
    let mut importer = importer.arg("import").stdin(Stdio::piped()).spawn()?;
    importer.stdin.take().expect("it is piped").write_all(&numbers.owner().key().to_bytes())?;
    if !importer.wait()?.success() {
        return Err("the importer failed".into());
    }
    println!("the exporter reads {:?}", stream.clone_dtoh(&numbers)?);
    Ok(())
}

fn import() -> Result {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    let mapping = RegionCache::global()?.map(&RemoteKey::from_bytes(&bytes)?, 0)?;

    // The lease now lasts until the slice is dropped and the work queued on it is done.
    let stream = CudaContext::new(0)?.default_stream();
    let mut numbers = mapping.into_slice::<f32>(&stream)?;
    let doubled = Vec::from_iter(stream.clone_dtoh(&numbers)?.iter().map(|number| 2.0 * number));
    stream.memcpy_htod(&doubled, &mut numbers)?;
    Ok(stream.synchronize()?)
}

fn main() -> Result {
    if std::env::args().nth(1).is_some_and(|role| role == "import") { import() } else { export() }
}
