//! A kernel that keeps a stream busy for a set time, and can read and write memory.

use std::ffi::CStr;
use std::time::Duration;

use crate::answer::Answer;
use crate::cuda::*;

const PTX: &CStr = c"
.version 8.0
.target sm_70
.address_size 64

.visible .entry busy(.param .u64 nanoseconds, .param .u64 source, .param .u64 target)
{
    .reg .pred %p<4>;
    .reg .b64 %rd<8>;
    ld.param.u64 %rd5, [source];
    ld.param.u64 %rd6, [target];
    setp.ne.u64 %p2, %rd5, 0;
    setp.ne.u64 %p3, %rd6, 0;
    @%p3 st.global.u64 [%rd6], %rd6;
    ld.param.u64 %rd1, [nanoseconds];
    mov.u64 %rd2, %globaltimer;
    add.s64 %rd3, %rd2, %rd1;
$L__again:
    @%p2 ld.volatile.global.u64 %rd7, [%rd5];
    nanosleep.u32 1000000;
    mov.u64 %rd4, %globaltimer;
    setp.lt.u64 %p1, %rd4, %rd3;
    @%p1 bra $L__again;
    ret;
}
";

pub struct BusyKernel {
    function: u64,
    pub stream: u64,
}

impl BusyKernel {
    /// In the current context, on a non-blocking stream.
    pub fn load() -> Answer<Self> {
        let module = get!(cuModuleLoadData(_, PTX.as_ptr()))?;
        let function = get!(cuModuleGetFunction(_, module, c"busy".as_ptr()))?;
        let kernel = Self { function, stream: get!(cuStreamCreate(_, NON_BLOCKING))? };
        // Drivers finish loading at the first launch.
        kernel.launch(Duration::ZERO)?;
        cuStreamSynchronize(kernel.stream).map(|()| kernel)
    }

    pub fn launch(&self, time: Duration) -> Answer {
        self.launch_with(time, 0, 0)
    }

    /// Writes one word at `target`, and keeps reading one at `source`. 0 leaves either out.
    pub fn launch_with(&self, time: Duration, source: u64, target: u64) -> Answer {
        let parameters = [&(time.as_nanos() as u64), &source, &target];
        cuLaunchKernel(self.function, 1, 1, 1, 1, 1, 1, 0, self.stream, &parameters, 0)
    }
}
