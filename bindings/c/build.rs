//! Gives the shared library its name, and keeps it loaded.

fn main() {
    // Its threads and its exit hook outlive a `dlclose`.
    let major = env!("CARGO_PKG_VERSION_MAJOR");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcic.so.{major},-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
