//! Links the shared library so that it can stand in for NVIDIA's.

fn main() {
    // Its own calls must not bind to a real driver in the same process, and its threads and exit
    // handler must outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
