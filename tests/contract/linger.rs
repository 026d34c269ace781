//! A kernel that keeps a stream busy for a set time.

use std::ffi::CStr;
use std::time::Duration;

use crate::answer::Answer;
use crate::cuda::*;

const PTX: &CStr = c"
.version 8.0
.target sm_70
.address_size 64

.visible .entry linger(.param .u64 nanoseconds)
{
    .reg .pred %p<2>;
    .reg .b64 %rd<5>;
    ld.param.u64 %rd1, [nanoseconds];
    mov.u64 %rd2, %globaltimer;
    add.s64 %rd3, %rd2, %rd1;
$L__again:
    nanosleep.u32 1000000;
    mov.u64 %rd4, %globaltimer;
    setp.lt.u64 %p1, %rd4, %rd3;
    @%p1 bra $L__again;
    ret;
}
";

pub struct Linger {
    function: u64,
    pub stream: u64,
}

impl Linger {
    /// In the current context, on a non-blocking stream.
    pub fn load() -> Answer<Self> {
        let module = get!(cuModuleLoadData(_, PTX.as_ptr()))?;
        let function = get!(cuModuleGetFunction(_, module, c"linger".as_ptr()))?;
        let kernel = Self { function, stream: get!(cuStreamCreate(_, NON_BLOCKING))? };
        // Drivers finish loading at the first launch.
        kernel.launch(Duration::ZERO)?;
        cuStreamSynchronize(kernel.stream).map(|()| kernel)
    }

    pub fn launch(&self, time: Duration) -> Answer {
        let nanoseconds = time.as_nanos() as u64;
        cuLaunchKernel(self.function, 1, 1, 1, 1, 1, 1, 0, self.stream, &&nanoseconds, 0)
    }
}
