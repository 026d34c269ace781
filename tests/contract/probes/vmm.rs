//! Each misuse of the virtual memory calls, and what exported fds reveal.

use std::fs::File;
use std::os::fd::AsRawFd;

use cuda_ipc_cache::Kind;
use testkit::Memory;

use crate::answer::Answer;
use crate::cuda::*;
use crate::handles::{Handle, LEN, OLD, contents, marked};
use crate::journal::see;
use crate::lab::{Lab, Outcome};
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("VMM misuse")
        .case("creating and reserving", |lab| alone(lab, |()| create()))
        .case("mapping", |lab| alone(lab, |()| map()))
        .case("unmapping and releasing", |lab| alone(lab, |()| unmap()))
        .case("fds", |lab| alone(lab, |()| fds()))
        .case("passing an import on", |lab| super::imports::pass_on(lab, Kind::VmmFd))
        .case("a device that is no peer", |lab| {
            lab.alone(lab.need("two GPUs that are not peers", |has| has.non_peer)?, |device| {
                let ptr = mapped();
                see("grant it access", || cuMemSetAccess(ptr, LEN, &Access::read_write(device), 1));
                Ok(())
            })
        })
}

fn alone(lab: &Lab, closure: fn(()) -> Answer) -> Outcome {
    lab.need_kind(Kind::VmmFd).and_then(|()| lab.alone((), closure))
}

// Each question has memory of its own, in case the driver carries out a misuse.

fn chunk(len: usize) -> u64 {
    get!(cuMemCreate(_, len, &ChunkProperties::new(POSIX_FD, 0), 0)).expect("a chunk")
}

fn reserved() -> u64 {
    Memory::reserve(Kind::VmmFd, 0, 2 * LEN).ptr
}

fn mapped() -> u64 {
    Memory::new(Kind::VmmFd, 0, LEN).ptr
}

fn create() -> Answer {
    let granularity = |properties| {
        get!(cuMemGetAllocationGranularity(_, &properties, 0)).map(|len| len.to_string())
    };
    see("the granularity", || granularity(ChunkProperties::new(POSIX_FD, 0)));
    see("the granularity of zeroed properties", || granularity(ChunkProperties::default()));
    for len in [0, 4096] {
        see(&format!("create {len} bytes"), || {
            get!(cuMemCreate(_, len, &ChunkProperties::new(POSIX_FD, 0), 0))
        });
    }
    for len in [0, 100, 65536] {
        see(&format!("reserve {len} bytes"), || get!(cuMemAddressReserve(_, len, 0, 0, 0)));
    }
    see("reserve with alignment 3", || get!(cuMemAddressReserve(_, LEN, 3, 0, 0)));
    see("reserve with a taken address as the hint", || {
        get!(cuMemAddressReserve(_, LEN, 0, mapped(), 0))
    });
    see("retain at an interior address", || get!(cuMemRetainAllocationHandle(_, mapped() + 4096)));
    see("retain where nothing is mapped", || get!(cuMemRetainAllocationHandle(_, reserved())));
    let legacy = get!(cuMemAlloc_v2(_, LEN))?;
    see("retain legacy memory", || get!(cuMemRetainAllocationHandle(_, legacy)));
    Ok(())
}

fn map() -> Answer {
    see("map from an offset", || cuMemMap(reserved(), LEN, LEN, chunk(2 * LEN), 0));
    see("map part of a chunk", || cuMemMap(reserved(), LEN, 0, chunk(2 * LEN), 0));
    see("map more than the chunk", || cuMemMap(reserved(), 2 * LEN, 0, chunk(LEN), 0));
    see("map at an unaligned address", || cuMemMap(reserved() + 4096, LEN, 0, chunk(LEN), 0));
    see("map over a mapping", || cuMemMap(mapped(), LEN, 0, chunk(LEN), 0));
    let (given_up, spare) = (reserved(), chunk(LEN));
    cuMemAddressFree(given_up, 2 * LEN)?;
    see("map where nothing is reserved", || cuMemMap(given_up, LEN, 0, spare, 0));

    let half = reserved();
    cuMemMap(half, LEN, 0, chunk(LEN), 0)?;
    see("read before access is granted", || contents(half).map(drop));
    see("grant access over a hole", || cuMemSetAccess(half, 2 * LEN, &Access::read_write(0), 1));
    let two = Memory::of_chunks(Kind::VmmFd, 0, &[LEN, LEN]).ptr;
    see("grant access over two chunks", || cuMemSetAccess(two, 2 * LEN, &Access::read_write(0), 1));
    Ok(())
}

fn unmap() -> Answer {
    let of_chunks = |sizes: &[usize]| Memory::of_chunks(Kind::VmmFd, 0, sizes).ptr;
    see("unmap part of a chunk", || cuMemUnmap(of_chunks(&[2 * LEN]), LEN));
    see("unmap two chunks at once", || cuMemUnmap(of_chunks(&[LEN, LEN]), 2 * LEN));
    see("unmap where nothing is mapped", || cuMemUnmap(reserved(), LEN));
    see("free the start of a reservation", || cuMemAddressFree(reserved(), LEN));
    see("free the end of a reservation", || cuMemAddressFree(reserved() + LEN as u64, LEN));
    see("free a reservation that is mapped", || cuMemAddressFree(mapped(), LEN));

    let ptr = marked(Kind::VmmFd, LEN, OLD).ptr;
    see("read after the chunk's release", || contents(ptr));
    let released = chunk(LEN);
    cuMemRelease(released)?;
    see("release twice", || cuMemRelease(released));
    see("release handle 0", || cuMemRelease(0));
    Ok(())
}

fn fds() -> Answer {
    let unshareable = get!(cuMemCreate(_, LEN, &ChunkProperties::new(0, 0), 0))?;
    see("export a type that was not requested", || {
        get!(cuMemExportToShareableHandle(_, unshareable, POSIX_FD, 0))
    });
    let import = |fd: i32| get!(cuMemImportFromShareableHandle(_, fd as u64, POSIX_FD));
    let null = File::open("/dev/null").expect("/dev/null");
    see("import fd -1", || import(-1));
    see("import a closed fd", || import(1000));
    see("import /dev/null", || import(null.as_raw_fd()));

    let (memory, other) = (marked(Kind::VmmFd, LEN, OLD), Memory::new(Kind::VmmFd, 0, LEN));
    let handles = [Handle::export(memory)?, Handle::export(memory)?, Handle::export(other)?];
    let number = handles[0].argument() as i32;
    see("a second export is a new fd", || Ok(handles[0].argument() != handles[1].argument()));
    see("two imports give one handle", || Ok(import(number)? == import(number)?));
    see("import and read in the exporter", || contents(handles[0].open()?.ptr));
    let fds = handles.map(|handle| handle.into_fd().expect("an fd"));
    let [first, again, other] =
        fds.each_ref().map(|fd| rustix::fs::fstat(fd).map(|s| (s.st_dev, s.st_ino)).ok());
    see("two exports of one chunk share an inode", || Ok(first == again));
    see("exports of two chunks share an inode", || Ok(first == other));
    see("an exported fd closes on exec", || {
        Ok(rustix::io::fcntl_getfd(&fds[0]) == Ok(rustix::io::FdFlags::CLOEXEC))
    });
    Ok(())
}
