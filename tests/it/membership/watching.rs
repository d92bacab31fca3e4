//! Failures that reach an idle group or what is built on one, and code that the simulator cannot replay.

use std::time::Duration;

use futures_util::FutureExt;
use rankwise::sim::Fault;
use rankwise::sync::{PSSynchronizer, Replica, Strategy, Variable};
use rankwise::{Error, Mesh, Regroup};

use super::{SECOND, job};
use crate::support::{assert_says, in_time, simulate};

#[test]
fn an_idle_group_names_a_member_that_crashes_stops_or_shuts_down() {
    let ends = [
        (Some(Fault::crash(2)), SECOND),
        (Some(Fault::pause(2)), 2 * SECOND + SECOND / 5),
        (None, SECOND),
    ];
    for (ranks, (fault, limit)) in
        [4, 40].into_iter().flat_map(|ranks| ends.clone().map(|it| (ranks, it)))
    {
        let simulation =
            fault.into_iter().fold(job(ranks, 1), |job, fault| job.fault(fault.at(SECOND)));
        let report = simulate(simulation, async |session| {
            if session.rank() == 2 {
                return session.sleep(SECOND + Duration::from_millis(1)).await.err();
            }
            Some(session.world().failed().await)
        });
        for (_, error) in report.results().filter(|(rank, _)| *rank != 2) {
            assert!(matches!(error, Some(Error::RankLost { rank: 2, .. })), "{error:?}");
        }
        assert!(report.time < SECOND + limit, "{:?}", report.time);
    }
}

#[test]
fn a_group_that_nobody_watches_tells_of_a_death_and_still_carries_the_survivors_messages() {
    let report = simulate(job(3, 2).fault(Fault::crash(2).at(SECOND)), async |session| {
        let world = session.world();
        session.sleep(2 * SECOND).await.unwrap();
        assert!(matches!(world.failure(), Some(Error::RankLost { rank: 2, .. })));
        match session.rank() {
            0 => world.send(vec![7], 1, 0).await,
            _ => world.receive(vec![0], 0, 0).await,
        }
    });
    assert_eq!(Vec::from_iter(report.results()), [(0, &Ok(vec![7])), (1, &Ok(vec![7]))]);
}

#[test]
fn a_regroup_reaches_ranks_that_wait_in_what_is_built_on_the_group() {
    for strategy in [Strategy::default(), Strategy::uniform(PSSynchronizer::on_rank(1))] {
        let body = move |session: rankwise::Session| {
            let (world, variables) = (session.world(), [(Variable::dense("bias", [1]), vec![1.0])]);
            let mesh = Mesh::over(world, &rankwise::Config::default()).unwrap();
            let mut replica =
                Replica::new(mesh, variables, &strategy, &Default::default()).unwrap();
            if session.rank() == 0 {
                session.sleep(SECOND).wait().unwrap();
            } else {
                replica.add(0, &[1.0]).unwrap();
                assert_says(replica.step(0.5).unwrap_err(), &["rank 0", "regroup"]);
            }
            world.regroup(Regroup::default()).wait().map(|it| it.group.size())
        };
        let report = in_time(|| job(3, 3).run_blocking(body)).unwrap();
        assert!(report.results().all(|(_, size)| *size == Ok(3)) && report.time < 2 * SECOND);
    }
}

#[test]
fn awaiting_another_thread_is_an_error_in_a_simulation() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    let outside = runtime.handle().clone();
    let outcome = in_time(move || {
        job(2, 4).run(async |session| {
            let (go, waits) = std::sync::mpsc::channel();
            let mut work = outside.spawn_blocking(move || waits.recv());
            let task = async move || {
                let first =
                    std::future::poll_fn(|task| std::task::Poll::Ready(work.poll_unpin(task)));
                assert!(first.await.is_pending());
                go.send(()).unwrap();
                work.await.is_ok()
            };
            session.spawn(task).await
        })
    });
    assert_says(outcome.unwrap_err(), &["another thread", "spawn_blocking"]);
}
