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
#[cfg(feature = "cuda")]
mod streams;

#[cfg(not(all(feature = "cuda", feature = "gloo", feature = "mpi")))]
#[test]
fn a_back_end_that_is_not_built_in_says_how_to_get_it() {
    use rankwise::{CommunicationBackend, Session};

    use crate::support::{assert_says, config};

    let backends = [
        (CommunicationBackend::MPI, "mpi", cfg!(feature = "mpi")),
        (CommunicationBackend::Gloo, "gloo", cfg!(feature = "gloo")),
        (CommunicationBackend::NCCL, "cuda", cfg!(feature = "cuda")),
    ];
    for (backend, feature, _) in backends.into_iter().filter(|(.., is_built)| !is_built) {
        let mut config = config(1);
        config.cluster.backend = backend;
        assert_says(
            Session::start(&config).unwrap_err(),
            &["cluster.backend", &format!("--features {feature}")],
        );
    }
}
