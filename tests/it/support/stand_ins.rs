//! Gives a child process the stand-ins for CUDA, cuBLAS and NCCL.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

/// A folder in which the stand-ins have the names of the real libraries.
pub(crate) struct StandIns(TempDir);

impl StandIns {
    pub(crate) fn new() -> Self {
        let library = std::env::current_exe().unwrap().with_file_name("libstandins.so");
        assert!(library.exists(), "{library:?} has not been built");
        let folder = tempfile::tempdir().unwrap();
        for name in ["libcuda.so", "libcublas.so.13", "libnccl.so.2"] {
            std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    pub(crate) fn folder(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn give_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let mut path = vec![self.folder().to_owned()];
        path.extend(std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths));
        command
            .env("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap())
            .env("STANDIN_FOLDER", self.folder())
    }
}

/// A function of the stand-ins that this process has loaded.
#[cfg(feature = "cuda")]
fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the library stays loaded, and each caller gives the function's own type.
    unsafe { *libloading::Library::new("libcuda.so").unwrap().get(name.as_bytes()).unwrap() }
}

#[cfg(feature = "cuda")]
pub(crate) fn counters(gpu: usize) -> standins::counters::Counters {
    function::<extern "C" fn(usize) -> _>("standinCounters")(gpu)
}

/// While they are held, this process's streams run only when a host waits in the driver.
#[cfg(feature = "cuda")]
pub(crate) fn hold_streams(are_held: bool) {
    function::<extern "C" fn(u64)>("standinSetLate")(if are_held { 1_000_000 } else { 0 });
}
