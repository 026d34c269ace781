//! Driver calls as a host makes them, past the library.

use std::ffi::{CString, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use crate::cuda::Opaque;

/// The address of a function of `libcuda.so.1`. The first call initialises the driver.
pub fn symbol(name: &str) -> *const c_void {
    static LIBRARY: OnceLock<usize> = OnceLock::new();
    let find = |library: usize, name: &str| {
        let name = CString::new(name).expect("a symbol's name");
        // SAFETY: the library is open, and the name ends with a NUL.
        let address = unsafe { libc::dlsym(library as *mut c_void, name.as_ptr()) };
        assert!(!address.is_null(), "the driver has no {name:?}");
        address.cast_const()
    };
    // SAFETY: this is the driver under test, and `cuInit` has this signature.
    let library = LIBRARY.get_or_init(|| unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) as usize;
        assert_ne!(library, 0, "libcuda.so.1 does not load");
        std::mem::transmute::<*const c_void, extern "C" fn(u32) -> i32>(find(library, "cuInit"))(0);
        library
    });
    find(*library, name)
}

/// An argument of a driver call. Integers fill a whole register, so a literal suits any width.
pub trait Argument {
    /// What the function receives.
    type Raw;
    /// Converts it.
    fn raw(self) -> Self::Raw;
}

macro_rules! fill_a_register {
    ($($kind:ty),*) => {$(
        impl Argument for $kind {
            type Raw = usize;
            fn raw(self) -> usize {
                self as usize
            }
        }
    )*};
}
fill_a_register!(u8, i32, u32, u64, usize, extern "C" fn(usize));

macro_rules! pass_an_address {
    ($($kind:ty),*) => {$(
        impl<T: ?Sized> Argument for $kind {
            type Raw = *const u8;
            fn raw(self) -> *const u8 {
                (self as *const T).cast()
            }
        }
    )*};
}
pass_an_address!(&T, *const T, *mut T);

impl<T: ?Sized> Argument for &mut T {
    type Raw = *mut u8;
    fn raw(self) -> *mut u8 {
        std::ptr::from_mut(self).cast()
    }
}

impl Argument for Opaque {
    type Raw = Self;
    fn raw(self) -> Self {
        self
    }
}

/// Calls the driver function at an address, and gives its result code. Nothing checks that the
/// arguments are those in `cuda.h`, so the caller answers for that.
#[macro_export]
macro_rules! call_at {
    (@any $argument:expr) => { _ };
    ($address:expr $(, $argument:expr)*) => {{
        let address = $address as usize;
        assert_ne!(address, 0, "there is no such function");
        let function: extern "C" fn($($crate::call_at!(@any $argument)),*) -> i32;
        // SAFETY: the caller passes the arguments that `cuda.h` declares.
        unsafe { function = std::mem::transmute_copy(&address) };
        function($($crate::Argument::raw($argument)),*)
    }};
}

/// Like [`call_at!`], for a function of `libcuda.so.1`.
#[macro_export]
macro_rules! cu_code {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static FOUND: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let address = *FOUND.get_or_init(|| $crate::symbol(stringify!($name)) as usize);
        $crate::call_at!(address $(, $argument)*)
    }};
}

/// Like [`cu_code!`], for a call that must succeed.
#[macro_export]
macro_rules! cu {
    ($name:ident $arguments:tt) => {
        while $crate::must_repeat($crate::cu_code!($name $arguments), stringify!($name)) {}
    };
}

static REPEATS: AtomicBool = AtomicBool::new(false);

/// From now on, [`cu!`] repeats a call that gives `CUDA_ERROR_OUT_OF_MEMORY`, so that faults which are
/// injected at random reach only the library.
pub fn repeat_when_out_of_memory() {
    REPEATS.store(true, Ordering::Relaxed);
}

#[doc(hidden)]
#[track_caller]
pub fn must_repeat(code: i32, name: &str) -> bool {
    assert!(code == 0 || (code == 2 && REPEATS.load(Ordering::Relaxed)), "{name} gave {code}");
    code != 0
}

/// Keeps a device's primary context current. As with the CUDA runtime, it stays retained until exit.
pub struct InContext(());

impl InContext {
    /// Pushes the context of `device`.
    pub fn of(device: usize) -> Self {
        static RETAINED: Mutex<[usize; 16]> = Mutex::new([0; 16]);
        let context = &mut RETAINED.lock().unwrap()[device];
        if *context == 0 || cu_code!(cuCtxGetId(*context, &mut 0u64)) != 0 {
            cu!(cuDevicePrimaryCtxRetain(&raw mut *context, device as i32));
        }
        cu!(cuCtxPushCurrent_v2(*context));
        Self(())
    }
}

impl Drop for InContext {
    fn drop(&mut self) {
        cu_code!(cuCtxPopCurrent_v2(&mut 0usize));
    }
}
