//! The simulator: replay, errors, and what it refuses.

#[cfg(feature = "cli")]
mod command;
#[cfg(feature = "train")]
mod devices;
mod faults;
mod network;
#[cfg(feature = "train")]
mod training;

use std::time::Duration;

use rankwise::config::Loader;
use rankwise::sim::{Fault, Outcome, Simulation};
use rankwise::{CollectiveCommunication, Error, ReduceOp, Route, Session};

use crate::support::processes::{Process, role, this_test};
use crate::support::{assert_says, cluster, in_time, simulate};

const SUM: ReduceOp = ReduceOp::Sum;

async fn sums(session: Session) -> rankwise::Result<Vec<f32>> {
    let mut values = vec![session.rank() as f32; 30_000];
    for _ in 0..4 {
        values = session.world().all_reduce(values, SUM).await?;
    }
    Ok(values)
}

#[test]
fn a_seed_replays_and_another_does_not() {
    let run = |seed| simulate(Simulation::new(5, seed).random_faults(2), sums);
    let [first, again, other] = [3, 3, 4].map(run);
    assert_eq!(
        (first.digest, first.time, &first.faults),
        (again.digest, again.time, &again.faults)
    );
    assert!(
        first.outcomes == again.outcomes
            && first.stats == again.stats
            && first.trace == again.trace
    );
    assert_ne!(first.digest, other.digest);
}

#[test]
fn a_panic_names_its_rank_the_faults_and_the_seed() {
    let simulation = Simulation::new(3, 41).fault(Fault::crash(2).at_call(0));
    let errors = in_time(move || {
        let check =
            |session: &Session, failed: bool| assert!(!failed || session.rank() != 1, "no sum");
        [
            simulation.run(async |s| check(&s, s.world().barrier().await.is_err())).unwrap_err(),
            simulation
                .run_blocking(|s| check(&s, s.world().barrier().wait().is_err()))
                .unwrap_err(),
        ]
    });
    for error in errors {
        assert!(matches!(error, Error::Simulation { seed: 41, .. }));
        assert_says(error, &["seed 41", "rank 1 panicked: no sum", "crash rank 2"]);
    }
}

#[test]
fn a_failed_assertion_prints_the_seed() {
    if role().is_some() {
        let report = simulate(Simulation::new(2, 1234), sums);
        assert_eq!(report.time, Duration::ZERO);
    } else {
        assert_says(Process::start(&mut this_test("fails")).end().stderr, &["seed 1234 replays"]);
    }
}

#[test]
fn a_deadlock_is_an_error_that_shows_the_stuck_calls() {
    let simulation =
        cluster("cluster = { world_size = 2, timeout = 'none' }\nsim.time_limit = '1min'");
    let stuck =
        |session: Session| session.world().receive(vec![0_u8], 1 - session.rank(), 9).wait();
    let error = in_time(move || simulation.run_blocking(stuck)).unwrap_err();
    assert_says(error, &["ranks 0, 1 had not returned", "rank 1: receive with rank 0, tag 9"]);
}

#[test]
fn blocking_where_it_would_hang_is_refused() {
    let report =
        simulate(Simulation::new(1, 0), async |session| session.world().blocking().barrier());
    assert_eq!(report.outcomes, [Outcome::Returned(Err(Error::BlockingOnArbiter))]);

    let from_another_thread = |session: Session| {
        assert_eq!(session.route_to(1 - session.rank()), Some(Route::Simulated));
        std::thread::scope(|scope| scope.spawn(|| session.world().barrier().wait()).join().unwrap())
    };
    let report = in_time(move || Simulation::new(2, 0).run_blocking(from_another_thread)).unwrap();
    assert_says(report.outcomes[0].returned().unwrap().clone().unwrap_err(), &["only the thread"]);
}

#[test]
fn destructors_that_panic_in_a_crash_are_an_error_and_no_hang() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("boom")
        }
    }
    let body = |session: Session| {
        drop(session.spawn(async || {
            let _bomb = Bomb;
            std::future::pending::<()>().await
        }));
        while session.world().blocking().all_reduce(&mut [1_u8], SUM).is_ok() {}
    };
    let simulation = Simulation::new(3, 0).fault(Fault::crash(1).at_call(2));
    assert_says(
        in_time(move || simulation.run_blocking(body)).unwrap_err(),
        &["rank 1 panicked: boom"],
    );
}

#[test]
fn a_session_that_outlives_its_simulation_is_closed() {
    let report = simulate(Simulation::new(2, 0), async |session| session);
    let session = report.outcomes[0].returned().unwrap().clone();
    assert_eq!(in_time(move || session.world().barrier().wait()), Err(Error::Closed));
}

#[test]
fn bad_clusters_and_faults_are_refused_by_name() {
    for (toml, says) in [
        ("[[sim.faults]]\nrank = 1", ["sim.faults[0].kind", "missing"]),
        ("[[sim.faults]]\nkind = 'crash'", ["sim.faults[0].ranks", "at least one"]),
        (
            "sim.faults = [{kind = 'heal', at = 1}, {kind = 'slow', rank = 0}]",
            ["sim.faults[1].factor", "needs it"],
        ),
        ("sim.faults = [{kind = 'crash', rank = 0, duration = 1}]", ["duration", "only a pause"]),
        ("sim.faults = [{kind = 'pause', rank = 0, durration = 1}]", ["durration", "is duration"]),
        ("sim.faults = [3]", ["sim.faults", "list of tables"]),
        ("sim.links = [{hosts = [1, 1]}]", ["sim.links[0].hosts", "two different"]),
        ("sim.bandwidth = 25", ["sim.bandwidth", "25Gbit/s"]),
    ] {
        assert_says(Loader::new().text(toml).unwrap().load().unwrap_err(), &says);
    }
    let refusal = |simulation: Simulation| simulation.run(async |_| ()).unwrap_err();
    assert_says(
        refusal(Simulation::new(2, 0).fault(Fault::crash(2))),
        &["sim.faults[0]", "no rank 2"],
    );
    assert_says(refusal(Simulation::new(2, 0).fault(Fault::slow(0, f64::NAN))), &["factor"]);
    assert_says(refusal(cluster("sim.hosts = [{host = 1}]")), &["sim.hosts[0]", "no host 1"]);
    assert_says(refusal(Simulation::new(5000, 0)), &["at most 2048"]);
    let estimate = Simulation::new(2, 0).all_reduce_time(1 << 50, CollectiveCommunication::AUTO);
    assert_says(estimate.unwrap_err(), &["64 GiB"]);
}
