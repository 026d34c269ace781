//! Every pointer attribute, for every sort of pointer.

use cuda_ipc_cache::Kind;
use testkit::Memory;

use crate::answer::{Answer, code_name};
use crate::cuda::*;
use crate::handles::{LEN, LOCAL_KINDS};
use crate::journal::see;
use crate::lab::{Lab, Outcome};
use crate::runner::Probe;

/// Queries are made this far into each allocation, so that its start differs from the pointer.
const INSIDE: u64 = 256;
const SMALL: usize = 4096;

/// How an attribute's value is put into words.
#[derive(Clone, Copy)]
enum Sort {
    Number,
    Address,
    Context,
    Identity,
}

const ATTRIBUTES: [(u32, &str, Sort); 19] = [
    (1, "CONTEXT", Sort::Context),
    (2, "MEMORY_TYPE", Sort::Number),
    (3, "DEVICE_POINTER", Sort::Address),
    (4, "HOST_POINTER", Sort::Address),
    (6, "SYNC_MEMOPS", Sort::Number),
    (7, "BUFFER_ID", Sort::Identity),
    (8, "IS_MANAGED", Sort::Number),
    (9, "DEVICE_ORDINAL", Sort::Number),
    (10, "IS_LEGACY_CUDA_IPC_CAPABLE", Sort::Number),
    (11, "RANGE_START_ADDR", Sort::Address),
    (12, "RANGE_SIZE", Sort::Number),
    (13, "MAPPED", Sort::Number),
    (14, "ALLOWED_HANDLE_TYPES", Sort::Number),
    (15, "IS_GPU_DIRECT_RDMA_CAPABLE", Sort::Number),
    (16, "ACCESS_FLAGS", Sort::Number),
    (17, "MEMPOOL_HANDLE", Sort::Identity),
    (18, "MAPPING_SIZE", Sort::Number),
    (19, "MAPPING_BASE_ADDR", Sort::Address),
    (20, "MEMORY_BLOCK_ID", Sort::Identity),
];

pub fn probe() -> Probe {
    Probe::new("Pointer attributes: value/bytes written, singular; plural")
        .case("memory of our own, of 4 KiB", |lab| lab.alone((), |()| small_allocations()))
        .case("the second VMM chunk of a reservation of four", |lab| {
            on(lab, Kind::VmmFd, |()| vmm())
        })
        .case("pool memory, of 4 KiB", |lab| on(lab, Kind::PoolFd, |()| pool()))
        .for_kinds("imported", &LOCAL_KINDS, |lab, kind| {
            let pair = lab.pair(kind, LEN)?;
            lab.run(&pair.importer, pair.handle, |handle| describe("import", handle.open()?.ptr))
        })
}

fn on(lab: &Lab, kind: Kind, closure: fn(()) -> Answer) -> Outcome {
    lab.need_kind(kind).and_then(|()| lab.alone((), closure))
}

fn small_allocations() -> Answer {
    let [first, second] = [(); 2].map(|()| Memory::new(Kind::Legacy, 0, SMALL).ptr);
    describe("legacy", second)?;
    compare("legacy neighbours", first, second);
    let buffer_id = attribute(7, second)?;
    cuMemFree_v2(second)?;
    describe("freed", second)?;
    let again = get!(cuMemAlloc_v2(_, SMALL))?;
    see("a new allocation has the freed address", || Ok(again == second));
    see("a new allocation has the freed buffer id", || Ok(attribute(7, again)? == buffer_id));

    describe("pinned host", get!(cuMemHostAlloc(_, SMALL, 0))?)?;
    describe("malloc", vec![0u8; SMALL].as_ptr() as u64)?;
    const ATTACH_GLOBAL: u32 = 1;
    see("allocate managed memory", || get!(cuMemAllocManaged(_, SMALL, ATTACH_GLOBAL)))
        .map_or(Ok(()), |ptr| describe("managed", ptr))
}

fn vmm() -> Answer {
    let memory = Memory::reserve(Kind::VmmFd, 0, 4 * LEN);
    let second = memory.ptr + LEN as u64;
    [0, LEN].into_iter().for_each(|offset| memory.map_chunk(offset, LEN));
    describe("mapped", second)?;
    compare("neighbouring chunks", memory.ptr, second);

    let (buffer_id, chunk) = (attribute(7, second)?, get!(cuMemRetainAllocationHandle(_, second))?);
    let block_id = attribute(20, second);
    cuMemUnmap(second, LEN)?;
    describe("unmapped", second)?;
    cuMemMap(second, LEN, 0, chunk, 0)?;
    describe("remapped, no access", second)?;
    see("the same chunk, remapped, keeps its buffer id", || Ok(attribute(7, second)? == buffer_id));
    see("and its block id", || Ok(attribute(20, second)? == block_id.clone()?));
    cuMemUnmap(second, LEN)?;
    memory.map_chunk(LEN, LEN);
    see("another chunk at that address has that buffer id", || {
        Ok(attribute(7, second)? == buffer_id)
    });
    see("or that block id", || Ok(attribute(20, second)? == block_id?));
    Ok(())
}

fn pool() -> Answer {
    let [first, second] = [(); 2].map(|()| Memory::new(Kind::PoolFd, 0, SMALL).ptr);
    describe("pool", second)?;
    compare("pool neighbours", first, second);
    cuMemFree_v2(second)?;
    describe("freed", second)?;
    let default = get!(cuDeviceGetDefaultMemPool(_, 0))?;
    let ptr = get!(cuMemAllocFromPoolAsync(_, SMALL, default, 0))?;
    cuStreamSynchronize(0)?;
    describe("default pool", ptr)
}

fn attribute(number: u32, ptr: u64) -> Answer<u64> {
    get!(cuPointerGetAttribute(_, number, ptr)).map(|value| value[0])
}

fn compare(what: &str, first: u64, second: u64) {
    for (number, id) in [(7, "buffer"), (20, "block")] {
        see(&format!("{what} share a {id} id"), || {
            Ok(attribute(number, first)? == attribute(number, second)?)
        });
    }
}

/// `start` is where the allocation or chunk begins.
fn describe(subject: &str, start: u64) -> Answer {
    let (ptr, context) = (start + INSIDE, get!(cuCtxGetCurrent(_))?);
    let address = |value: u64| match value {
        0 => "NULL",
        _ if value == ptr => "the pointer",
        _ if value == start => "its start",
        _ if value < start => "before its start",
        _ => "after it",
    };
    for (number, name, sort) in ATTRIBUTES {
        let words = |query: &dyn Fn(&mut [u64; 4]) -> Answer| match written(query) {
            Err(refusal) => code_name(refusal.code),
            Ok((_, 0)) => "unwritten".into(),
            Ok((value, width)) => match sort {
                Sort::Number if width == 4 => format!("{}/4", value as i32),
                Sort::Number => format!("{value}/{width}"),
                Sort::Address => format!("{}/{width}", address(value)),
                Sort::Context if value == context => format!("current/{width}"),
                Sort::Context | Sort::Identity => {
                    format!("{}/{width}", if value == 0 { "0" } else { "set" })
                }
            },
        };
        see(&format!("{subject}: {number} {name}"), || {
            let singular = words(&|value| cuPointerGetAttribute(value, number, ptr));
            let plural =
                words(&|value| cuPointerGetAttributes(1, &number, &(value as *mut _), ptr));
            Ok(format!("{singular}; {}", if plural == singular { "same" } else { &plural }))
        });
    }
    see(&format!("{subject}: cuMemGetAddressRange_v2"), || {
        let (mut base, mut len) = (0, 0);
        cuMemGetAddressRange_v2(&mut base, &mut len, ptr)
            .map(|()| format!("{}, {len} bytes", address(base)))
    });
    Ok(())
}

/// The value and its width. A byte was written if it comes out the same over 0x00 and over 0xFF.
fn written(query: &dyn Fn(&mut [u64; 4]) -> Answer) -> Answer<(u64, usize)> {
    let (mut over_zeros, mut over_ones) = ([0; 4], [u64::MAX; 4]);
    query(&mut over_ones).and_then(|()| query(&mut over_zeros))?;
    let bytes = |words: [u64; 4]| words.into_iter().flat_map(u64::to_ne_bytes);
    Ok((over_zeros[0], bytes(over_zeros).zip(bytes(over_ones)).take_while(|(a, b)| a == b).count()))
}
