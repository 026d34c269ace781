//! Putting the shared library where a program will take it for NVIDIA's.

use std::io;
use std::path::{Path, PathBuf};

/// Links `libcuda.so.1`, `libcuda.so` and `libnvidia-ml.so.1` in `dir` to `library`, for a
/// directory on `LD_LIBRARY_PATH`. Only links are replaced: a real file of such a name is an error.
pub fn install(library: impl AsRef<Path>, dir: impl AsRef<Path>) -> io::Result<()> {
    let library = library.as_ref().canonicalize()?;
    std::fs::create_dir_all(&dir)?;
    for name in ["libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"] {
        let link = dir.as_ref().join(name);
        if link.is_symlink() {
            std::fs::remove_file(&link)?;
        }
        std::os::unix::fs::symlink(&library, link)?;
    }
    Ok(())
}

/// The shared library beside the running executable, where Cargo puts it for tests and benchmarks.
pub fn built_library() -> io::Result<PathBuf> {
    let library = std::env::current_exe()?.with_file_name("libcuda_ipc_cache_sim.so");
    library
        .canonicalize()
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", library.display())))
}
