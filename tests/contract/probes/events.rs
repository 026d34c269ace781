//! IPC events.

use std::time::{Duration, Instant};

use cuda_ipc_cache::DriverCode;

use crate::answer::Answer;
use crate::busy_kernel::BusyKernel;
use crate::cuda::*;
use crate::journal::see;
use crate::lab::{Lab, Outcome};
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("IPC events")
        .case("in the exporter", |lab| lab.alone((), |()| export()))
        .case("the exporter dies after its record is done", |lab| outlive(lab, 0))
        .exclusive()
        .case("the exporter dies with its record pending", |lab| outlive(lab, 20))
}

fn export() -> Answer {
    for (name, flags) in [("no flags", 0), ("DISABLE_TIMING alone", 2), ("INTERPROCESS alone", 4)] {
        if let Some(event) = see(&format!("create with {name}"), || get!(cuEventCreate(_, flags))) {
            see(&format!("export with {name}"), || get!(cuIpcGetEventHandle(_, event)));
        }
    }
    let handle = get!(cuIpcGetEventHandle(_, get!(cuEventCreate(_, IPC_EVENT))?))?;
    see("open our own", || get!(cuIpcOpenEventHandle(_, handle)));
    see("open a handle of zeros", || get!(cuIpcOpenEventHandle(_, Opaque::default())));
    Ok(())
}

fn outlive(lab: &Lab, busy_seconds: u64) -> Outcome {
    let (exporter, importer) = lab.spawn_two()?;
    let (event, handle) = lab.run(&exporter, (), |()| {
        let event = get!(cuEventCreate(_, IPC_EVENT))?;
        Ok((event, get!(cuIpcGetEventHandle(_, event))?))
    })?;
    let import = lab.run(&importer, handle, |handle| {
        let import = get!(cuIpcOpenEventHandle(_, handle))?;
        see("query before any record", || cuEventQuery(import));
        Ok(import)
    })?;
    lab.run(&exporter, (event, busy_seconds), |(event, seconds)| {
        let kernel = BusyKernel::load()?;
        kernel.launch(Duration::from_secs(seconds))?;
        cuEventRecord(event, kernel.stream)?;
        if seconds == 0 { cuStreamSynchronize(kernel.stream) } else { Ok(()) }
    })?;
    lab.run(&importer, import, |import| {
        see("query after the record", || cuEventQuery(import));
        Ok(())
    })?;
    exporter.kill();
    lab.run(&importer, (import, handle), |(import, handle)| {
        see("query after the death", || cuEventQuery(import));
        let stream = get!(cuStreamCreate(_, NON_BLOCKING))?;
        see("a stream that waits for it", || {
            cuStreamWaitEvent(stream, import, 0).and_then(|()| watch(stream))
        });
        see("destroy the import", || cuEventDestroy_v2(import));
        see("open it again", || get!(cuIpcOpenEventHandle(_, handle)));
        Ok(())
    })
}

fn watch(stream: u64) -> Answer<&'static str> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(2) {
        match cuStreamQuery(stream) {
            Err(refusal) if refusal.code == DriverCode::NOT_READY.0 => {
                std::thread::sleep(Duration::from_millis(10))
            }
            done => return done.map(|()| "goes on"),
        }
    }
    Ok("still waits after 2 s")
}
