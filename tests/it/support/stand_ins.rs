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
