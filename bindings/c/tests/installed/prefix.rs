//! The installed copy, and building against it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Kept between runs, for a look after a failure.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cic");
    let _ = std::fs::remove_dir_all(&dir);
    std::fs::create_dir_all(&dir).unwrap();
    dir
});

/// Moved after it was installed, so every test shows that it can be. `CIC_BUILT` names a directory
/// with the libraries to test, in place of a debug build.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let (first, moved) = (SCRATCH.join("first place"), SCRATCH.join("prefix"));
    let mut install = installer();
    match std::env::var_os("CIC_BUILT") {
        Some(dir) => install.arg("--from").arg(source("../..").join(dir)),
        None => install.args(["--debug", "--without-ucx"]),
    };
    tool(install.arg(&first));
    std::fs::rename(first, &moved).unwrap();
    moved
});

/// A directory that holds the simulator as `libcuda.so.1`.
pub static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = SCRATCH.join("driver");
    cuda_ipc_cache_sim::install(cuda_ipc_cache_sim::built_library().unwrap(), &dir).unwrap();
    dir
});

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The sources of `testkit/c`, and the driver that they call.
pub fn testkit() -> [PathBuf; 3] {
    let kit = source("../../testkit/c");
    [kit.join("testkit.c"), kit.join("driver.c"), DRIVER.join("libcuda.so.1")]
}

pub fn installer() -> Command {
    let mut command = Command::new(source("install.sh"));
    command.env("CARGO", env!("CARGO")).env_remove("DESTDIR");
    command
}

/// What a tool prints. It must be there, and succeed.
pub fn tool(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (out, err) = (String::from_utf8_lossy(&output.stdout), &output.stderr);
    assert!(output.status.success(), "{command:?}:\n{out}{}", String::from_utf8_lossy(err));
    out.into()
}

pub fn pkg_config(question: &[&str]) -> Vec<String> {
    let mut command = Command::new("pkg-config");
    // Found by a relative path, the answer has none of the spaces that a checkout's path may have.
    command.args(question).current_dir(&*SCRATCH).env("PKG_CONFIG_PATH", "prefix/lib/pkgconfig");
    LazyLock::force(&PREFIX);
    tool(&mut command).split_whitespace().map(String::from).collect()
}

/// Runs `compiler` as a strict user would, and returns the path of what it made.
pub fn compile(
    compiler: &str,
    name: &str,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    flags: &[String],
) -> PathBuf {
    let mut command = Command::new(compiler);
    command.args(["-g", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-D_GNU_SOURCE", "-o", name]);
    tool(command.args(arguments).args(flags).current_dir(&*SCRATCH));
    SCRATCH.join(name)
}
