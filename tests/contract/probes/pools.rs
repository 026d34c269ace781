//! Memory pools.

use cuda_ipc_cache::Kind;

use super::imports::pass_on;
use super::outliving::outlive;
use crate::answer::Answer;
use crate::cuda::*;
use crate::handles::{Handle, LEN, NEW, OLD, contents, marked};
use crate::journal::see;
use crate::lab::{Lab, Outcome, Pair};
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("Pools")
        .case("in the exporter", |lab| {
            lab.need_kind(Kind::PoolFd).and_then(|()| lab.alone((), |()| export()))
        })
        .case("importing twice", import_twice)
        .case("the exporter frees first, and allocates again", reallocate)
        .case("passing an import on", |lab| pass_on(lab, Kind::PoolFd))
        .exclusive()
        .case("the exporter is killed", |lab| outlive(lab, Kind::PoolFd, true))
}

fn export() -> Answer {
    let default = get!(cuDeviceGetDefaultMemPool(_, 0))?;
    let ptr = get!(cuMemAllocFromPoolAsync(_, LEN, default, 0))?;
    see("export the default pool", || {
        get!(cuMemPoolExportToShareableHandle(_, default, POSIX_FD, 0))
    });
    see("export a pointer of the default pool", || get!(cuMemPoolExportPointer(_, ptr)));
    see("destroy the default pool", || cuMemPoolDestroy(default));

    let memory = marked(Kind::PoolFd, LEN, OLD);
    let handle = Handle::export(memory)?;
    see("a second export of a pointer is the same", || {
        Ok(get!(cuMemPoolExportPointer(_, memory.ptr))? == handle.pointer)
    });
    see("export an interior pointer", || get!(cuMemPoolExportPointer(_, memory.ptr + 4096)));
    if let Some(import) = see("import our own", || handle.open()) {
        see("it has our own address", || Ok(import.ptr == memory.ptr));
        see("read it", || contents(import.ptr));
    }
    Ok(())
}

fn import_twice(lab: &Lab) -> Outcome {
    let pair = lab.pair(Kind::PoolFd, LEN)?;
    let again = lab.send(&pair.exporter, &pair.importer, pair.memory)?;
    lab.run(&pair.importer, [pair.handle, again], |[handle, again]| {
        let first = handle.open()?;
        see("allocate from the imported pool", || {
            get!(cuMemAllocFromPoolAsync(_, LEN, first.pool, 0))
        });
        see("export the imported pool", || {
            get!(cuMemPoolExportToShareableHandle(_, first.pool, POSIX_FD, 0))
        });
        let own = get!(cuMemPoolCreate(_, &PoolProperties::new(POSIX_FD, 0)))?;
        see("import the pointer into another pool", || {
            get!(cuMemPoolImportPointer(_, own, &mut { handle.pointer }))
        });

        let Some(second) = see("import again, by a second fd", || again.open()) else {
            return Ok(());
        };
        see("the pool is the same", || Ok(first.pool == second.pool));
        see("the pointer is the same", || Ok(first.ptr == second.ptr));
        see("free the first pointer", || cuMemFree_v2(first.ptr));
        see("read the second", || contents(second.ptr));
        see("free the second", || cuMemFree_v2(second.ptr));
        see("destroy the first pool", || cuMemPoolDestroy(first.pool));
        see("import and read the pointer by the second pool", || {
            let ptr = get!(cuMemPoolImportPointer(_, second.pool, &mut { handle.pointer }))?;
            contents(ptr).and_then(|found| cuMemFree_v2(ptr).map(|()| found))
        });
        see("destroy the second pool", || cuMemPoolDestroy(second.pool));
        Ok(())
    })
}

fn reallocate(lab: &Lab) -> Outcome {
    let Pair { exporter, importer, memory, handle } = lab.pair(Kind::PoolFd, LEN)?;
    let stale = lab.open(&importer, handle)?;
    lab.free(&exporter, memory)?;
    let successor = lab.run(&exporter, memory.ptr, |freed| {
        let successor = marked(Kind::PoolFd, LEN, NEW);
        see("the address is the same", || Ok(successor.ptr == freed));
        get!(cuMemPoolExportPointer(_, successor.ptr))
    })?;
    lab.run(&importer, (stale, handle.pointer, successor), |(stale, old, new)| {
        let import = |mut handle| get!(cuMemPoolImportPointer(_, stale.pool, &mut handle));
        see("the handle is the same", || Ok(old == new));
        see("read the stale mapping", || contents(stale.ptr));
        if let Some(ptr) = see("import the new pointer beside it", || import(new)) {
            see("that has the stale address", || Ok(ptr == stale.ptr));
            see("read that", || contents(ptr));
        }
        see("free the stale mapping", || cuMemFree_v2(stale.ptr));
        see("import and read the new pointer after that", || contents(import(new)?));
        see("import and read the old pointer after that", || contents(import(old)?));
        Ok(())
    })
}
