//! MPI, Gloo, NCCL and devices. Each library's module runs the same [`scenarios`].

mod devices;
#[cfg(feature = "gloo")]
mod gloo;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
#[cfg(any(feature = "cuda", feature = "mpi", feature = "gloo"))]
mod scenarios;

use std::process::Command;

use rankwise::{CommunicationBackend, Session};
use tempfile::TempDir;

use crate::support::{assert_says, config};

/// A folder in which the stand-ins have the names of the real libraries.
pub(crate) struct StandIns(TempDir);

impl StandIns {
    pub(crate) fn new() -> Self {
        let library = std::env::current_exe().unwrap().with_file_name("libstandins.so");
        assert!(library.exists(), "{library:?} has not been built");
        let folder = tempfile::tempdir().unwrap();
        for name in ["libcuda.so", "libnccl.so.2"] {
            std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    pub(crate) fn give_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let mut path = vec![self.0.path().to_owned()];
        path.extend(std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths));
        command
            .env("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap())
            .env("STANDIN_FOLDER", self.0.path())
    }
}

#[test]
fn a_back_end_that_is_not_built_in_says_how_to_get_it() {
    for (backend, feature, is_built) in [
        (CommunicationBackend::MPI, "mpi", cfg!(feature = "mpi")),
        (CommunicationBackend::Gloo, "gloo", cfg!(feature = "gloo")),
        (CommunicationBackend::NCCL, "cuda", cfg!(feature = "cuda")),
    ] {
        let mut config = config(1);
        config.cluster.backend = backend;
        if !is_built {
            assert_says(
                Session::start(&config).unwrap_err(),
                &["cluster.backend", &format!("--features {feature}")],
            );
        }
    }
}
