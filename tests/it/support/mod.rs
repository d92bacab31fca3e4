//! Ways to run a test's ranks, each with a deadline.

pub(crate) mod processes;
pub(crate) mod random;
#[cfg(any(feature = "cuda", feature = "mpi", feature = "gloo"))]
pub(crate) mod stand_ins;
#[cfg(feature = "train")]
pub(crate) mod training;

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rankwise::config::Loader;
use rankwise::sim::{Report, Simulation};
use rankwise::{CommunicationBackend, Config, Session};

/// No test needs this long. It turns a hang into a failure. Slow checks give more seconds in `TEST_DEADLINE`.
fn deadline() -> Duration {
    Duration::from_secs(std::env::var("TEST_DEADLINE").map_or(120, |it| it.parse().unwrap()))
}

pub(crate) fn data(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(file)
}

/// The defaults, with these `KEY=VALUE`s, which spaces separate.
pub(crate) fn settings(overrides: &str) -> Config {
    let loader = Loader::new().set("cluster.timeout=60");
    loader.and_then(|it| overrides.split_whitespace().try_fold(it, Loader::set)?.load()).unwrap()
}

pub(crate) fn config(ranks: usize) -> Config {
    let mut config = Config::with_ranks(ranks);
    config.cluster.timeout = Some(deadline() / 2);
    config
}

/// Every link is a TCP connection on loopback.
pub(crate) fn over_tcp(mut config: Config) -> Config {
    (config.cluster.backend, config.cluster.shared_memory) = (CommunicationBackend::TCP, false);
    config
}

/// The settings that a child process was given.
pub(crate) fn from_environment() -> Config {
    let limits = Loader::new().text("[cluster]\ntimeout = 50\njoin_timeout = 50").unwrap();
    limits.environment().unwrap().load().unwrap()
}

/// Runs `body` on each of `ranks` threads, and returns the results in rank order.
pub(crate) fn on_ranks<T: Send + 'static>(
    ranks: usize,
    body: impl Fn(Session) -> T + Send + Sync + 'static,
) -> Vec<T> {
    with_config(config(ranks), body)
}

pub(crate) fn with_config<T: Send + 'static>(
    config: Config,
    body: impl Fn(Session) -> T + Send + Sync + 'static,
) -> Vec<T> {
    in_time(move || {
        rankwise::run(&config, |session| Ok::<_, rankwise::Error>(body(session))).unwrap()
    })
}

/// Runs an async `body` on each simulated rank.
pub(crate) fn simulate<T: Send + 'static>(
    simulation: Simulation,
    body: impl AsyncFn(Session) -> T + Send + Sync + 'static,
) -> Report<T> {
    in_time(move || simulation.run(body)).unwrap()
}

/// A simulation with these settings.
pub(crate) fn cluster(toml: &str) -> Simulation {
    Simulation::from_config(&Loader::new().text(toml).unwrap().load().unwrap())
}

pub(crate) fn in_time<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    let thread = std::thread::spawn(move || sender.send(body()).is_ok());
    let result = result.recv_timeout(deadline()).expect("the test panicked or hung");
    assert!(thread.join().unwrap());
    result
}

/// Polls until `condition` holds.
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < deadline() / 2, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub(crate) fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
