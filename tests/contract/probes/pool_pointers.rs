//! When a pool's pointers can be exported, and how large an allocation can be imported.

use cuda_ipc_cache::Kind;
use testkit::{MIB, Memory, pattern};

use crate::answer::Answer;
use crate::cuda::*;
use crate::handles::{LEN, NEW, contents, marked};
use crate::journal::see;
use crate::lab::{Lab, Outcome, Pair};
use crate::runner::Probe;

pub fn probe() -> Probe {
    let probe = Probe::new("Pool pointers")
        .case("the order of exports", |lab| {
            lab.need_kind(Kind::PoolFd).and_then(|()| lab.alone((), |()| order()))
        })
        .case("an allocation made after every fd of the pool was closed", later_allocation)
        .case("the life of a buffer's own pool: fd", |lab| lab.alone(POSIX_FD, own_pool))
        .case("the life of a buffer's own pool: fabric", |lab| lab.alone(FABRIC, own_pool));
    let add = |probe: Probe, mib: usize| {
        probe.case(&format!("an allocation of {mib} MiB"), move |lab| large(lab, mib * MIB))
    };
    [4096, 4608, 6144].into_iter().fold(probe, add)
}

fn order() -> Answer {
    let allocate = || Memory::new(Kind::PoolFd, 0, LEN).ptr;
    let (ptr, pool) = (allocate(), Memory::pool(Kind::PoolFd, 0) as u64);
    let export_pool = || get!(cuMemPoolExportToShareableHandle(_, pool, POSIX_FD, 0));
    see("export a pointer before its pool", || get!(cuMemPoolExportPointer(_, ptr)));
    let fd = export_pool()?.0[0] as i32;
    see("export it after its pool", || get!(cuMemPoolExportPointer(_, ptr)));
    // SAFETY: the export opened this fd, and nothing else has it.
    unsafe { libc::close(fd) };
    see("export it after the pool's fd is closed", || get!(cuMemPoolExportPointer(_, ptr)));
    see("export a pointer allocated after that", || get!(cuMemPoolExportPointer(_, allocate())));
    see("export the pool again", export_pool);
    Ok(())
}

/// The calls of a `SharedBuffer`, which cleans up after any step that fails.
fn own_pool(handle_type: u32) -> Answer {
    let properties = PoolProperties::new(handle_type, 0);
    let Some(pool) = see("create", || get!(cuMemPoolCreate(_, &properties))) else { return Ok(()) };
    let stream = get!(cuStreamCreate(_, 1))?;
    let ptr = see("allocate", || get!(cuMemAllocFromPoolAsync(_, LEN, pool, stream)));
    see("destroy the stream", || {
        cuStreamSynchronize(stream).and_then(|()| cuStreamDestroy_v2(stream))
    });
    if let Some(ptr) = ptr {
        see("export the pool", || get!(cuMemPoolExportToShareableHandle(_, pool, handle_type, 0)));
        see("export the pointer", || get!(cuMemPoolExportPointer(_, ptr)));
        see("free it", || cuMemFree_v2(ptr));
    }
    cuCtxPopCurrent_v2(Some(&mut 0))?;
    see("destroy the pool, with no context", || cuMemPoolDestroy(pool));
    Ok(())
}

fn later_allocation(lab: &Lab) -> Outcome {
    let Pair { exporter, importer, handle, .. } = lab.pair(Kind::PoolFd, LEN)?;
    let pool = lab.run(&importer, handle, |handle| {
        handle.open().map(|import| (drop(handle.into_fd()), import.pool).1)
    })?;
    // Too large for the memory that the pool already has.
    let later = lab.run(&exporter, (), |()| {
        Ok(get!(cuMemPoolExportPointer(_, marked(Kind::PoolFd, 128 * MIB, NEW).ptr)))
    })?;
    lab.run(&importer, (pool, later), |(pool, later)| {
        see("import and read it", || {
            contents(get!(cuMemPoolImportPointer(_, pool, &mut later.clone()?))?)
        });
        Ok(())
    })
}

fn large(lab: &Lab, len: usize) -> Outcome {
    let Pair { exporter, importer, memory, handle } = lab.pair(Kind::PoolFd, len)?;
    lab.run(&exporter, memory, |memory| {
        memory.write(memory.len - 4096, &pattern(NEW, 4096));
        Ok(())
    })?;
    lab.run(&importer, handle, |handle| {
        let Some(import) = see("import it", || handle.open()) else { return Ok(()) };
        see("read its start", || contents(import.ptr));
        see("read its end", || contents(import.ptr + import.len as u64 - 4096));
        see("close it", || import.close());
        Ok(())
    })
}
