//! The context stack, and what outlasts a primary context.

use crate::answer::Answer;
use crate::cuda::*;
use crate::handles::{Handle, contents};
use crate::journal::see;
use crate::runner::Probe;

pub fn probe() -> Probe {
    Probe::new("Contexts")
        .case("the stack", |lab| lab.alone((), |()| stack()))
        .case("after a reset", |lab| lab.with_local_kinds(true, revive))
        .case("after the last release", |lab| lab.with_local_kinds(false, revive))
}

fn stack() -> Answer {
    see("pop, with a NULL output", || cuCtxPopCurrent_v2(None));
    see("the current context is then NULL", || Ok(get!(cuCtxGetCurrent(_))? == 0));
    see("pop an empty stack", || cuCtxPopCurrent_v2(Some(&mut 0)));
    see("push NULL", || cuCtxPushCurrent_v2(0));
    cuDevicePrimaryCtxRelease_v2(0)?;
    see("release once too often", || cuDevicePrimaryCtxRelease_v2(0));
    Ok(())
}

fn revive((reset, handles): (bool, Vec<Handle>)) -> Answer {
    let imports = handles.iter().map(Handle::open).collect::<Answer<Vec<_>>>()?;
    let id_of = |context| {
        let mut id = 0;
        cuCtxGetId(context, &mut id).map(|()| id)
    };
    let context = get!(cuCtxGetCurrent(_))?;
    let id = id_of(context)?;

    let end = if reset { cuDevicePrimaryCtxReset_v2 } else { cuDevicePrimaryCtxRelease_v2 };
    see("end the context", || end(0));
    see("it is active", || {
        let mut active = 0;
        cuDevicePrimaryCtxGetState(0, &mut 0, &mut active).map(|()| active != 0)
    });
    see("it is still current", || Ok(get!(cuCtxGetCurrent(_))? == context));
    see("cuCtxGetId", || id_of(context));
    see("cuMemAlloc_v2", || get!(cuMemAlloc_v2(_, 256)));
    see("push it", || cuCtxPushCurrent_v2(context));

    let revived = enter(0)?;
    see("retained again, it has the same address", || Ok(revived == context));
    see("and the same id", || Ok(id_of(revived)? == id));
    for import in imports {
        see(&format!("read the old {} mapping", import.kind), || contents(import.ptr));
        see(&format!("close the old {} mapping", import.kind), || import.close());
    }
    for handle in handles {
        see(&format!("open and read {} again", handle.kind), || contents(handle.open()?.ptr));
    }
    Ok(())
}
