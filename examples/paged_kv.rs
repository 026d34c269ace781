//! Moves one request's pages of a KV cache from a prefill process to a decode process, and tells
//! the first when it may use them again.
//!
//! `cargo run --example paged_kv` uses GPU 0. With no GPU, add `-- --simulator`.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use cuda_ipc_cache::{
    Config, DriverSource, Layer, Mailbox, Notifier, Op, Pages, PeerAddress, Post, RegionCache,
    RemoteKey, SharedBuffer, Transfer,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const LAYERS: usize = 8;
const PAGES: usize = 64;
const PAGE_LEN: usize = 16 << 10;
/// Where each process has put the request. The same pages hold it in every layer.
const PREFILL_PAGES: [u32; 5] = [41, 7, 8, 9, 63];
const DECODE_PAGES: [u32; 5] = [0, 20, 21, 22, 3];
const TIMEOUT: Duration = Duration::from_secs(30);

fn new_kv_cache() -> Result<Vec<SharedBuffer>> {
    (0..LAYERS).map(|_| Ok(SharedBuffer::new(0, PAGES * PAGE_LEN)?)).collect()
}

/// Stands in for the keys and values of the request's `n`th page.
fn contents(layer: usize, n: usize) -> Vec<u8> {
    vec![(1 + layer * PREFILL_PAGES.len() + n) as u8; PAGE_LEN]
}

fn prefill(flags: &[String]) -> Result {
    let (kv_cache, mailbox) = (new_kv_cache()?, Mailbox::new()?);
    for (layer, buffer) in kv_cache.iter().enumerate() {
        for (n, page) in PREFILL_PAGES.into_iter().enumerate() {
            buffer.write(page as usize * PAGE_LEN, &contents(layer, n))?;
        }
    }

    // Addresses and keys are secrets, so they go down a pipe and not on the command line.
    let mut handshake = mailbox.address().to_bytes().to_vec();
    handshake.extend(kv_cache.iter().flat_map(|layer| layer.key().to_bytes()));
    let mut decoder = Command::new(std::env::current_exe()?);
    let mut decoder = decoder.arg("--decode").args(flags).stdin(Stdio::piped()).spawn()?;
    decoder.stdin.take().expect("it is piped").write_all(&handshake)?;

    let note = mailbox.receive(TIMEOUT)?.ok_or("no word from the decode process")?;
    println!("prefill: \"{}\" has been read, so its pages are free", note.bytes.escape_ascii());
    if !decoder.wait()?.success() {
        return Err("the decode process failed".into());
    }
    Ok(())
}

fn decode() -> Result {
    let mut handshake = Vec::new();
    std::io::stdin().read_to_end(&mut handshake)?;
    let (address, keys) = handshake.split_at_checked(PeerAddress::LEN).ok_or("no handshake")?;
    let notifier = Notifier::connect(&PeerAddress::from_bytes(address)?)?;
    let keys = keys.chunks(RemoteKey::LEN).map(RemoteKey::from_bytes);
    let keys = keys.collect::<cuda_ipc_cache::Result<Vec<_>>>()?;

    let kv_cache = std::sync::Arc::new(new_kv_cache()?);
    let layers =
        Vec::from_iter(kv_cache.iter().map(|l| Layer { ptr: l.ptr(), len: l.len() as u64 }));
    let pages = Pages {
        page_len: PAGE_LEN as u64,
        layers: &layers,
        local: &DECODE_PAGES,
        remote: &PREFILL_PAGES,
    };
    let (cache, blocks) = (RegionCache::global()?, pages.blocks()?);
    // SAFETY: nothing else uses these pages, and the guard keeps them even if the wait times out.
    let mut transfer = unsafe { Transfer::prepare(cache, Op::Read, 0, &keys, blocks)? };
    transfer.keep_alive(kv_cache.clone());
    transfer.post(Post::now().notify(&notifier, b"request 1"))?;
    transfer.wait(TIMEOUT)?;

    let mut bytes = vec![0; PAGE_LEN];
    for (layer, buffer) in kv_cache.iter().enumerate() {
        for (n, page) in DECODE_PAGES.into_iter().enumerate() {
            buffer.read(page as usize * PAGE_LEN, &mut bytes)?;
            if bytes != contents(layer, n) {
                return Err(format!("page {page} of layer {layer} has the wrong bytes").into());
            }
        }
    }
    println!("decode: {} pages in each of {LAYERS} layers are right", DECODE_PAGES.len());
    Ok(())
}

fn run(flags: &[String]) -> Result {
    let (mut is_decoder, mut config) = (false, Config::from_env()?);
    for flag in flags {
        match flag.as_str() {
            "--decode" => is_decoder = true,
            "--simulator" => {
                // SAFETY: the simulator's functions have the driver's signatures.
                config.driver = unsafe { DriverSource::linked(cuda_ipc_cache_sim::resolve) };
            }
            _ => return Err(format!("{flag:?} is unknown; usage: paged_kv [--simulator]").into()),
        }
    }
    cuda_ipc_cache::init(config).map_err(|error| format!("{error} (or try --simulator)"))?;
    if is_decoder {
        return decode();
    }
    println!("device 0 is {:?}", cuda_ipc_cache::driver_info()?.devices[0].name);
    prefill(flags)
}

fn main() -> ExitCode {
    let flags = std::env::args_os().skip(1).map(|flag| flag.to_string_lossy().into_owned());
    let Err(error) = run(&Vec::from_iter(flags)) else { return ExitCode::SUCCESS };
    eprintln!("paged_kv: {error}");
    ExitCode::FAILURE
}
