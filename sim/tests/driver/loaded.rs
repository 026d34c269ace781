//! The shared library, found by NVIDIA's names.

use std::ffi::{CStr, c_void};

use cuda_ipc_cache_sim::{built_library, install};
use testkit::call_at;

use crate::story::{Process, Wire, machine, role};

fn load(library: &CStr, symbol: &CStr) -> *const c_void {
    // SAFETY: both are C strings, and the library is the simulator.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null());
        libc::dlsym(library, symbol.as_ptr())
    }
}

#[test]
fn the_loaded_form_is_controlled_from_c_and_from_outside() {
    role("child", |_| {
        let cuda = |symbol| load(c"libcuda.so.1", symbol);
        assert_eq!(load(c"libcuda.so", c"cuInit"), cuda(c"cuInit"));
        assert_eq!(call_at!(cuda(c"cuSimControl"), 0, c"record,fail_nth=cuInit:1:304"), 0);
        assert_eq!([(); 2].map(|()| call_at!(cuda(c"cuInit"), 0)), [304, 0]);
        assert_eq!(call_at!(cuda(c"cuCtxPopCurrent_v2"), 0), 201);
        assert_eq!(
            [c"cuInit", c"streams", c"nonsense"].map(|what| call_at!(
                cuda(c"cuSimRead"),
                c"child",
                what
            )),
            [2, 0, -1]
        );
        let mut text = [0u8; 14];
        assert_eq!(
            (call_at!(cuda(c"cuSimViolations"), &mut text, 14), &text),
            (1, b"child: popped\0")
        );
        let mut gpus = 0u32;
        assert_eq!(
            (call_at!(load(c"libnvidia-ml.so.1", c"nvmlDeviceGetCount_v2"), &mut gpus), gpus),
            (0, 3)
        );
    });
    let machine = machine("gpus=3");
    let dir = machine.dir().join("lib");
    install(built_library().unwrap(), &dir).unwrap();
    Process::spawn(Process::command(&machine, "child", Wire::pair().0).env("LD_LIBRARY_PATH", dir))
        .finish();
    assert_eq!(machine.process("child").count("cuInit"), 2);
}
