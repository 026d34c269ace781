//! Whether a NIC could be given imported memory.

use cuda_ipc_cache::Kind;
use testkit::Memory;

use crate::answer::Answer;
use crate::cuda::*;
use crate::handles::LEN;
use crate::journal::see;
use crate::lab::{Lab, Outcome};
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("RDMA and dma-buf")
        .case("the device", |lab| lab.alone((), |()| device()))
        .for_kinds("memory", &Kind::ALL, |lab, kind| {
            let pair = lab.pair(kind, LEN)?;
            lab.run(&pair.exporter, pair.memory.ptr, |ptr| ask("the exporter's", ptr))?;
            lab.run(&pair.importer, pair.handle, |handle| ask("the import", handle.open()?.ptr))
        })
        .for_kinds("made with the RDMA flag", &[Kind::VmmFd, Kind::VmmFabric], flagged)
}

fn device() -> Answer {
    for (number, name) in [(116, "RDMA"), (110, "RDMA with VMM"), (124, "dma-buf")] {
        see(&format!("supports {name}"), || Ok(get!(cuDeviceGetAttribute(_, number, 0))? != 0));
    }
    Ok(())
}

fn flagged(lab: &Lab, kind: Kind) -> Outcome {
    lab.need_kind(kind)?;
    let (exporter, importer) = lab.spawn_two()?;
    let made = lab.run(&exporter, kind, |kind| {
        let mut properties = ChunkProperties::new(handle_type(kind), 0);
        properties.rdma = 1;
        let Some(chunk) = see("create", || get!(cuMemCreate(_, LEN, &properties, 0))) else {
            return Ok(None);
        };
        let memory = Memory::reserve(kind, 0, LEN);
        cuMemMap(memory.ptr, LEN, 0, chunk, 0)?;
        cuMemSetAccess(memory.ptr, LEN, &Access::read_write(0), 1)?;
        ask("the exporter's", memory.ptr).map(|()| Some(memory))
    })?;
    let Some(memory) = made else { return Ok(()) };
    lab.run(&importer, lab.send(&exporter, &importer, memory)?, |handle| {
        ask("the import", handle.open()?.ptr)
    })
}

fn ask(whose: &str, ptr: u64) -> Answer {
    const DMA_BUF_FD: u32 = 1;
    see(&format!("{whose} is RDMA-capable"), || {
        Ok(get!(cuPointerGetAttribute(_, 15, ptr))?[0] != 0)
    });
    see(&format!("{whose} gives a dma-buf fd"), || {
        cuMemGetHandleForAddressRange(&mut 0, ptr, LEN, DMA_BUF_FD, 0)
    });
    Ok(())
}
