//! Changing part of a mapping while a kernel reads the rest, and mappings that are read-only.

use std::time::Duration;

use cuda_ipc_cache::Kind;

use crate::answer::Answer;
use crate::busy_kernel::BusyKernel;
use crate::cuda::*;
use crate::handles::{Handle, LEN, NEW, OLD, contents, marked};
use crate::journal::see;
use crate::lab::{Lab, Outcome, Pair};
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("Swapped chunks and read-only mappings")
        .exclusive()
        .case("one chunk of two is swapped while a kernel reads the other", swap)
        .for_kinds("read-only", &[Kind::VmmFd, Kind::PoolFd], |lab, kind| {
            let pair = lab.pair(kind, LEN)?;
            lab.run(&pair.importer, pair.handle, read_only)
        })
}

fn swap(lab: &Lab) -> Outcome {
    let Pair { exporter, importer, handle, .. } = lab.pair(Kind::VmmFd, LEN)?;
    let chunk = |seed| {
        let memory = lab.run(&exporter, seed, |seed| Ok(marked(Kind::VmmFd, LEN, seed)))?;
        lab.send(&exporter, &importer, memory)
    };
    lab.run(&importer, [handle, chunk(OLD)?, chunk(NEW)?], |[kept, old, new]| {
        let map = |at, handle: Handle| {
            let chunk = get!(cuMemImportFromShareableHandle(_, handle.argument(), POSIX_FD))?;
            cuMemMap(at, LEN, 0, chunk, 0).and_then(|()| cuMemRelease(chunk))?;
            cuMemSetAccess(at, LEN, &Access::read_write(0), 1)
        };
        let first = get!(cuMemAddressReserve(_, 2 * LEN, 0, 0, 0))?;
        let (second, kernel) = (first + LEN as u64, BusyKernel::load()?);
        map(first, kept).and_then(|()| map(second, old))?;
        kernel.launch_with(Duration::from_secs(1), first, 0)?;
        see("unmap the chunk", || cuMemUnmap(second, LEN));
        see("map another there", || map(second, new));
        see("the kernel still runs", || Ok(cuStreamQuery(kernel.stream).is_err()));
        see("wait for the kernel", || cuStreamSynchronize(kernel.stream));
        see("read the new chunk", || contents(second));
        see("read the other", || contents(first));
        Ok(())
    })
}

fn read_only(handle: Handle) -> Answer {
    let (import, access) = (handle.open()?, Access::read_only(0));
    let (kernel, source) = (BusyKernel::load()?, marked(Kind::Legacy, LEN, NEW).ptr);
    let finish = |queued: Answer| queued.and_then(|()| cuStreamSynchronize(kernel.stream));
    let restricted = see("make it read-only", || match import.kind {
        Kind::VmmFd => cuMemSetAccess(import.ptr, LEN, &access, 1),
        _ => cuMemPoolSetAccess(import.pool, &access, 1),
    });
    if restricted.is_none() {
        return Ok(());
    }
    see("its access flags", || Ok(get!(cuPointerGetAttribute(_, 16, import.ptr))?[0].to_string()));
    see("read by a kernel", || finish(kernel.launch_with(Duration::ZERO, import.ptr, 0)));
    see("write by a copy", || finish(cuMemcpyAsync(import.ptr, source, 4096, kernel.stream)));
    see("write by a kernel", || finish(kernel.launch_with(Duration::ZERO, 0, import.ptr)));
    see("it then holds", || contents(import.ptr));
    Ok(())
}
