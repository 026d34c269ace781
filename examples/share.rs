//! Shares GPU memory with a second process, which answers through it.
//!
//! `cargo run --example share` uses GPU 0. With no GPU, add `-- --simulator`.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use cuda_ipc_cache::{Config, DriverSource, RegionCache, RemoteKey, SharedBuffer};

type Result = std::result::Result<(), Box<dyn Error>>;

fn export(flags: &[String]) -> Result {
    let buffer = SharedBuffer::new(0, 1 << 20)?;
    buffer.write(0, b"ping")?;

    // The key is a secret, so it goes down a pipe and not on the command line.
    let mut importer = Command::new(std::env::current_exe()?);
    let mut importer = importer.arg("--importer").args(flags).stdin(Stdio::piped()).spawn()?;
    importer.stdin.take().expect("it is piped").write_all(&buffer.key().to_bytes())?;
    if !importer.wait()?.success() {
        return Err("the importer failed".into());
    }

    let mut answer = [0; 4];
    buffer.read(0, &mut answer)?;
    println!("the exporter reads \"{}\"", answer.escape_ascii());
    // After this, no process has the memory mapped. Dropping the buffer frees it.
    Ok(buffer.registration().revoke(Duration::from_secs(10))?)
}

fn import() -> Result {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    let key = RemoteKey::from_bytes(&bytes)?;

    // Kernels and copies can use `mapping.ptr()` for as long as the mapping lives.
    let mapping = RegionCache::global()?.map(&key, 0)?;
    let mut greeting = [0; 4];
    mapping.read(0, &mut greeting)?;
    println!("the importer reads \"{}\" from {} memory", greeting.escape_ascii(), key.kind());
    Ok(mapping.write(0, b"pong")?)
}

fn run(flags: &[String]) -> Result {
    let (mut is_importer, mut config) = (false, Config::from_env()?);
    for flag in flags {
        match flag.as_str() {
            "--importer" => is_importer = true,
            "--simulator" => {
                // SAFETY: the simulator's functions have the driver's signatures.
                config.driver = unsafe { DriverSource::linked(cuda_ipc_cache_sim::resolve) };
            }
            _ => return Err(format!("{flag:?} is unknown; usage: share [--simulator]").into()),
        }
    }
    cuda_ipc_cache::init(config).map_err(|error| format!("{error} (or try --simulator)"))?;
    if is_importer {
        return import();
    }
    println!("device 0 is {:?}", cuda_ipc_cache::driver_info()?.devices[0].name);
    export(flags)
}

fn main() -> ExitCode {
    let flags = std::env::args_os().skip(1).map(|flag| flag.to_string_lossy().into_owned());
    let Err(error) = run(&Vec::from_iter(flags)) else { return ExitCode::SUCCESS };
    eprintln!("share: {error}");
    ExitCode::FAILURE
}
