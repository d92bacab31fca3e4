//! What `rankwise run` tells a rank about its restarts.

/// What the launcher calls this run through all its restarts. With no launcher, it is empty.
pub(super) fn run_name() -> String {
    std::env::var("RANKWISE_RUN").unwrap_or_default()
}

/// Whether `name` is this run's. A restart never takes up what an earlier run has left.
pub(super) fn is_this_run(name: &str) -> bool {
    !name.is_empty() && name == run_name()
}

pub(super) fn is_restart() -> bool {
    std::env::var("RANKWISE_RESTARTS").is_ok_and(|count| count != "0")
}

/// Whether it replaces lost ranks by joiners.
pub(super) fn is_elastic() -> bool {
    crate::membership::report::path().is_some()
}
