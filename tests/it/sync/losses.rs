//! Lost and stalled workers and servers, in the simulator.

use std::time::Duration;

use rankwise::sim::{Fault, Report, Simulation};
use rankwise::sync::{Node, PSSynchronizer, Replica, Strategy, Variable};
use rankwise::{Error, Result, Session};

use super::{asynchronous, sgd, stale};
use crate::support::{assert_says, cluster, in_time};

const MS: Duration = Duration::from_millis(1);

/// The final weights, which count each worker's updates, and the workers that were lost.
type Ended = Result<(Vec<f32>, Vec<usize>)>;

fn two_hosts() -> Simulation {
    cluster("cluster = { world_size = 4, timeout = 30 }\nsim.ranks_per_host = 2")
}

/// `before_step` may have a worker stall or give up.
fn train(
    simulation: Simulation,
    strategy: Strategy,
    before_step: fn(&Session, &mut Replica, usize) -> Result<()>,
) -> Report<Ended> {
    let body = move |session: Session| {
        let variables = ["a", "b"].map(|name| (Variable::dense(name, [4]), vec![0.0; 4]));
        let mut replica = Replica::new(session.world(), variables, &strategy, &sgd())?;
        for step in 0..10 {
            session.charge(10 * MS).wait()?;
            before_step(&session, &mut replica, step)?;
            (0..2)
                .try_for_each(|variable| replica.add_rows(variable, &[session.rank()], &[-1.0]))?;
            replica.step(1.0)?;
        }
        replica.leave()?;
        assert_eq!(replica.values(0)?, replica.values(1)?, "half of a step was applied");
        Ok((
            replica.values(0)?.to_vec(),
            replica.lost_workers().iter().map(|(rank, _)| *rank).collect(),
        ))
    };
    in_time(move || simulation.run_blocking(body)).unwrap()
}

fn cached(server: PSSynchronizer) -> Strategy {
    Strategy::uniform(PSSynchronizer { local_replication: true, ..server })
}

fn mixed() -> Strategy {
    let mut strategy = Strategy::default();
    strategy.node_config.push(Node::new("a", stale(0, 0)));
    strategy
}

#[test]
fn a_lost_worker_or_server_is_named_on_every_other_rank() {
    for (strategy, victims) in [
        (cached(stale(0, 0)), &[0, 1, 2, 3][..]),
        (cached(stale(0, 2)), &[0, 1, 2, 3]),
        (mixed(), &[0, 3]),
        (cached(asynchronous(0)), &[0]),
    ] {
        for (&victim, fault) in
            victims.iter().flat_map(|it| [(it, Fault::crash(*it)), (it, Fault::pause(*it))])
        {
            let report =
                train(two_hosts().fault(fault.at(45 * MS)), strategy.clone(), |_, _, _| Ok(()));
            assert_eq!(report.results().count(), 3);
            for (_, ended) in report.results() {
                assert!(
                    matches!(ended, Err(Error::RankLost { rank, .. }) if *rank == victim),
                    "{ended:?}"
                );
            }
        }
    }
}

#[test]
fn asynchronous_workers_go_on_without_a_lost_worker() {
    // Rank 2 keeps its host's cache.
    for victim in 1..4 {
        for fault in [Fault::crash(victim), Fault::pause(victim)] {
            let report =
                train(two_hosts().fault(fault.at(45 * MS)), cached(asynchronous(0)), |_, _, _| {
                    Ok(())
                });
            let mut counts = vec![10.0; 4];
            counts[victim] = 4.0;
            assert!(report.results().map(|(_, ended)| ended).eq([&Ok((counts, vec![victim])); 3]));
        }
    }
}

#[test]
fn a_worker_that_gives_up_says_why() {
    let give_up = |session: &Session, replica: &mut Replica, step| {
        if (session.rank(), step) == (3, 4) {
            replica.abort("its disk is full");
        }
        Ok(())
    };
    let go_away = |session: &Session, _: &mut Replica, step| match (session.rank(), step) {
        (3, 4) => Err(Error::Closed),
        _ => Ok(()),
    };
    for strategy in [cached(stale(0, 0)), cached(stale(3, 1)), mixed()] {
        for (_, ended) in train(two_hosts(), strategy.clone(), give_up).results() {
            assert_says(ended.as_ref().unwrap_err(), &["rank 3 aborted: its disk is full"]);
        }
        for (_, ended) in train(two_hosts(), strategy, go_away).results().take(3) {
            assert_says(ended.as_ref().unwrap_err(), &["rank 3"]);
        }
    }
}

#[test]
fn a_cache_keeper_that_has_given_up_holds_up_nobody() {
    let body = |session: Session| {
        let variables = [Variable::dense("w", [1])];
        let mut replica = super::zeros(&session, &variables, &cached(asynchronous(0)));
        match session.rank() {
            2 => replica.abort("it has no data"),
            _ => replica.step(1.0).and_then(|_| replica.leave()).unwrap(),
        }
        session.world().blocking().barrier()
    };
    let report = in_time(move || two_hosts().run_blocking(body)).unwrap();
    assert!(report.results().map(|(_, met)| met).eq([&Ok(()); 4]));
}

#[test]
fn a_server_that_the_others_have_given_up_on_does_not_go_on_alone() {
    let paused = two_hosts().fault(Fault::pause(0).at(45 * MS).lasting(Duration::from_secs(20)));
    let report = train(paused, cached(asynchronous(0)), |_, _, _| Ok(()));
    assert_eq!(report.results().count(), 4);
    for (_, ended) in report.results() {
        assert!(matches!(ended, Err(Error::RankLost { rank: 0, .. })), "{ended:?}");
    }
}

#[test]
fn a_stalled_worker_is_named_by_the_time_out() {
    let stall = |session: &Session, replica: &mut Replica, step| match (session.rank(), step) {
        (1, 4) => session.sleep(Duration::from_secs(1000)).wait(),
        // It waits for the others meanwhile, and must not get the blame or give it.
        (3, 2) => replica.leave(),
        _ => Ok(()),
    };
    for server in [stale(2, 0), stale(2, 3), asynchronous(2)] {
        for (_, ended) in train(two_hosts(), cached(server), stall).results() {
            assert!(
                matches!(ended, Err(Error::Timeout { waiting_for, .. }) if *waiting_for == [1]),
                "{ended:?}"
            );
        }
    }
}

#[test]
fn no_random_fault_hangs_a_rank_or_spoils_a_result() {
    let strategies = [cached(stale(0, 0)), cached(stale(3, 2)), cached(asynchronous(1)), mixed()];
    let mut endings = [0; 2];
    for seed in 0..120 {
        let faulty = cluster(
            "cluster = { world_size = 4, timeout = 30 }\nsim = { ranks_per_host = 2, fault_window = '120ms', fault_calls = 150, time_limit = 600 }",
        );
        let report = train(
            faulty.seed(seed).random_faults(2),
            strategies[seed as usize % 4].clone(),
            |_, _, _| Ok(()),
        );
        for (_, ended) in report.results() {
            endings[usize::from(ended.is_ok())] += 1;
            let Ok((counts, lost)) = ended else { continue };
            let full = if matches!(seed % 4, 1 | 2) { 10.0 } else { 2.5 };
            assert!((0..4).all(|rank| counts[rank] == full || lost.contains(&rank)), "{ended:?}");
        }
    }
    assert!(endings.iter().all(|&count| count > 40), "{endings:?}");
}
