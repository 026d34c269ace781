//! Sends GPU memory to a second process and forgets it. Its owner is dropped when it is free again.
//!
//! `cargo run --example send` uses GPU 0. With no GPU, add `-- --simulator`.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use cuda_ipc_cache::{Config, DriverSource, ShareOptions, Shared, SharedBuffer, share};

type Result = std::result::Result<(), Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A block of a caching allocator, which goes back to the free list when it is dropped.
struct Block(Option<SharedBuffer>, mpsc::Sender<SharedBuffer>);

impl Drop for Block {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|memory| _ = self.1.send(memory));
    }
}

fn send() -> Result {
    let (memory, (free_list, freed)) = (SharedBuffer::new(0, 1 << 20)?, mpsc::channel());
    let ranges = [(memory.ptr(), 4096), (memory.ptr() + 8192, 512)];
    // With `.after(&stream, 0)`, the receiver would wait for the work that fills the memory.
    let options = ShareOptions::new().note(b"weights".into());
    // SAFETY: nothing else gets the memory until the block is dropped.
    let bytes = unsafe { share(&ranges, options, Block(Some(memory), free_list)) }?.to_bytes()?;

    // The bytes are a secret, so they go down a pipe and not on the command line.
    let mut receiver = Command::new(std::env::current_exe()?);
    let receiver = receiver.arg("--receiver").args(std::env::args_os().skip(1));
    let mut receiver = receiver.stdin(Stdio::piped()).spawn()?;
    receiver.stdin.take().expect("it is piped").write_all(&bytes)?;
    if !receiver.wait()?.success() {
        return Err("the receiver failed".into());
    }
    println!("{} bytes are free again", freed.recv_timeout(TIMEOUT)?.len());
    Ok(())
}

fn receive() -> Result {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    let shared = Shared::from_bytes(&bytes)?;

    // Kernels and copies can use each `range.ptr` for as long as `opened` lives.
    let opened = shared.open(None, TIMEOUT)?;
    for range in opened.ranges() {
        println!("{}: {} bytes on GPU {}", shared.note().escape_ascii(), range.len, range.device);
    }
    // With work still queued, this would be `opened.release_after(&stream)`.
    drop(opened);
    Ok(())
}

fn main() -> Result {
    let (mut is_receiver, mut config) = (false, Config::from_env()?);
    for flag in std::env::args_os().skip(1) {
        match flag.to_str() {
            Some("--receiver") => is_receiver = true,
            // SAFETY: the simulator's functions have the driver's signatures.
            Some("--simulator") => unsafe {
                config.driver = DriverSource::linked(cuda_ipc_cache_sim::resolve);
            },
            _ => return Err("usage: send [--simulator]".into()),
        }
    }
    cuda_ipc_cache::init(config).map_err(|error| format!("{error} (or try --simulator)"))?;
    if is_receiver { receive() } else { send() }
}
