//! `run`: starts a program with the variables that make UCX use the transport `cic`.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use crate::args::Run;
use crate::failure::{Class, Failure, Result};
use crate::output::remark;

const MODULE: &str = "libuct_cic.so";

/// Each is set unless the user has set it, under any of its names.
const DEFAULTS: [(&[&str], &str); 4] = [
    // Otherwise UCX takes pool memory for managed memory.
    (&["UCX_CUDA_COPY_ASYNC_MEM_TYPE"], "cuda"),
    // Otherwise Open MPI uses UCX only where it finds InfiniBand or cuda_ipc.
    (&["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_opal_common_ucx_tls"], "any"),
    (&["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_opal_common_ucx_devices"], "any"),
    // conda-forge's Open MPI has this off.
    (&["OMPI_MCA_opal_cuda_support"], "true"),
];

pub fn run(options: &Run) -> Result<ExitCode> {
    let variables = variables(&plugin_dir()?, options.keep_cuda_ipc);
    let error =
        Command::new(&options.program[0]).args(&options.program[1..]).envs(variables).exec();
    Ok(cannot_run(&options.program, &error))
}

/// Reports the error, and gives the status that a shell would.
pub fn cannot_run(program: &[OsString], error: &io::Error) -> ExitCode {
    remark(format_args!("error: cannot run {}: {error}", program[0].display()));
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into()
}

/// What to set, on top of this process's environment.
pub fn variables(plugin_dir: &Path, keep_cuda_ipc: bool) -> Vec<(&'static str, OsString)> {
    let mut path = env::var_os("UCX_PLUGIN_PATH").unwrap_or_default();
    if !env::split_paths(&path).any(|dir| dir == plugin_dir) {
        path.push(if path.is_empty() { "" } else { ":" });
        path.push(plugin_dir);
    }
    let mut variables = vec![("UCX_PLUGIN_PATH", path)];
    for (name, left_out) in
        [("UCX_TLS", (!keep_cuda_ipc).then_some("cuda_ipc")), ("UCX_MODULES", None)]
    {
        let list = amend(&env::var(name).unwrap_or_default(), left_out);
        variables.extend(list.map(|list| (name, list.into())));
    }
    let is_unset = |names: &[&str]| names.iter().all(|name| env::var_os(name).is_none());
    let defaults = DEFAULTS.iter().filter(|(names, _)| is_unset(names));
    variables.extend(defaults.map(|(names, value)| (names[0], value.into())));
    variables
}

/// One of UCX's lists, with `cic` allowed. What the user has named stays as it is.
fn amend(list: &str, left_out: Option<&str>) -> Option<String> {
    let has = |name| list.trim_start_matches('^').split(',').any(|it| it == name);
    if list.is_empty() || has("all") {
        left_out.map(|name| format!("^{name}"))
    } else if list.starts_with('^') {
        left_out.filter(|name| !has(name) && !has("cic")).map(|name| format!("{list},{name}"))
    } else {
        (!has("cic")).then(|| format!("{list},cic"))
    }
}

/// The transport's folder: in the user's `UCX_PLUGIN_PATH`, the command's build folder or prefix, or
/// the Python package.
pub fn plugin_dir() -> Result<PathBuf> {
    let named = env::var_os("UCX_PLUGIN_PATH").unwrap_or_default();
    let near = own_dir().into_iter().flat_map(|dir| [dir.join("ucx"), dir.join("../lib/cic/ucx")]);
    let packaged = || python_packages(&["cuda_ipc_cache"]).into_iter().map(|dir| dir.join("ucx"));
    let mut all =
        env::split_paths(&named).chain(near).chain(std::iter::once_with(packaged).flatten());
    let found = all.find(|dir| dir.is_absolute() && dir.join(MODULE).is_file());
    found.ok_or_else(|| {
        let message = format!(
            "the UCX transport ({MODULE}) is not installed; install the Python package, or run \
             bindings/c/install.sh PREFIX and set UCX_PLUGIN_PATH=PREFIX/lib/cic/ucx"
        );
        Failure::new(Class::Other, message)
    })
}

fn own_dir() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.into())
}

/// The folders of those that the Python beside this command has, or else the one on `PATH`.
pub fn python_packages(names: &[&str]) -> Vec<PathBuf> {
    // Nothing is imported, and the working directory is not searched.
    const FIND: &str = "\
import sys
sys.path[:] = filter(None, sys.path)
from importlib.util import find_spec
for spec in filter(None, map(find_spec, sys.argv[1:])):
    print(*spec.submodule_search_locations or [], sep='\\n')";
    let beside = own_dir().map(|dir| dir.join("python3")).filter(|python| python.is_file());
    let mut python = Command::new(beside.unwrap_or("python3".into()));
    let output = python.args(["-c", FIND]).args(names).stdin(Stdio::null()).output();
    let text = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().map(PathBuf::from).collect()
}
