//! What each kind of fault does.

use std::time::Duration;

use rankwise::sim::{Fault, Outcome, Report, Simulation};
use rankwise::{Departure, Error, Regroup, Session};

use super::SUM;
use crate::support::{assert_says, cluster, in_time, simulate};

const SECOND: Duration = Duration::from_secs(1);

/// Three sums a second apart, and how far they got.
async fn three_sums(session: Session) -> (usize, Option<Error>) {
    for done in 0..3 {
        session.charge(SECOND).await.unwrap();
        match session.world().all_reduce(vec![1_u8], SUM).await {
            Ok(sum) => assert_eq!(usize::from(sum[0]), session.world_size()),
            Err(error) => return (done, Some(error)),
        }
    }
    (3, None)
}

fn with(fault: Fault) -> Report<(usize, Option<Error>)> {
    simulate(Simulation::new(3, 0).fault(fault), three_sums)
}

#[track_caller]
fn assert_all_finished_at(report: &Report<(usize, Option<Error>)>, seconds: f64) {
    assert_eq!(report.outcomes, vec![Outcome::Returned((3, None)); 3]);
    assert!((report.time.as_secs_f64() - seconds).abs() < 0.05, "{:?}", report.time);
}

#[test]
fn a_crash_at_a_call_or_a_time_fails_that_call_on_the_others() {
    for fault in [Fault::crash(1).at_call(1), Fault::crash(1).at(3 * SECOND / 2)] {
        let report = with(fault);
        assert_eq!((&report.outcomes[1], report.results().count()), (&Outcome::Crashed, 2));
        assert!(
            report
                .results()
                .all(|(_, end)| matches!(end, (1, Some(Error::RankLost { rank: 1, .. }))))
        );
        assert!(report.time < 5 * SECOND / 2);
    }
}

#[test]
fn a_short_pause_only_delays_and_a_long_one_is_found_by_the_heartbeats() {
    assert_all_finished_at(&with(Fault::pause(1).at_call(1).lasting(4 * SECOND)), 7.0);

    let report = with(Fault::pause(1).at_call(1));
    assert_eq!(report.outcomes[1], Outcome::Paused);
    for (_, end) in report.results() {
        assert!(matches!(
            end,
            (1, Some(Error::RankLost { rank: 1, cause: Departure::Silent(_), .. }))
        ));
    }
    assert!((10 * SECOND..=12 * SECOND).contains(&report.time), "{:?}", report.time);
}

#[test]
fn a_slow_rank_computes_longer_and_is_named_as_the_straggler() {
    let report = with(Fault::slow(2, 3.0).at(Duration::ZERO).lasting(4 * SECOND));
    assert_all_finished_at(&report, 7.0);
    assert_eq!(report.stats.straggler(), Some(2));
    assert_eq!(report.stats.ranks[&2].compute["charged"].time, 7 * SECOND);
}

#[test]
fn a_rank_that_stalls_inside_a_call_is_the_straggler_and_not_its_peer() {
    let stall = Fault::pause(0).at_call(1).at(Duration::from_micros(5)).lasting(2 * SECOND);
    assert_eq!(simulate(Simulation::new(2, 0).fault(stall), three_sums).stats.straggler(), Some(0));
}

#[test]
fn a_rank_that_is_paused_just_after_a_crash_blames_the_crash_when_it_wakes() {
    for micros in (0..100).step_by(5) {
        let pause = Fault::pause(0)
            .at(2 * SECOND + Duration::from_micros(200 + micros))
            .lasting(30 * SECOND);
        let simulation = Simulation::new(2, micros)
            .fault(pause)
            .fault(Fault::crash(1).at(2 * SECOND + Duration::from_micros(200)));
        let report = simulate(simulation, async |session| {
            session.world().barrier().await.unwrap();
            session.sleep(if session.rank() == 0 { SECOND } else { 9 * SECOND }).await.unwrap();
            session.world().barrier().await
        });
        assert!(matches!(
            report.outcomes[0],
            Outcome::Returned(Err(Error::RankLost { rank: 1, .. }))
        ));
    }
}

#[test]
fn a_fault_that_never_happens_is_reported() {
    let late = Fault::crash(0).at_call(3);
    assert_eq!(with(late.clone()).missed_faults, [late]);
}

#[test]
fn a_partition_that_heals_in_time_loses_nothing() {
    let simulation = cluster(
        "cluster.world_size = 3
         sim.faults = [{kind = 'partition', ranks = [0], at = '0.5s'}, {kind = 'heal', at = 4}]",
    );
    assert_all_finished_at(&simulate(simulation, three_sums), 6.0);
}

#[test]
fn only_the_majority_of_a_partition_goes_on() {
    let simulation = Simulation::new(5, 0).fault(Fault::partition([0, 3]).at_call(0));
    let report = simulate(simulation, async |session| {
        session.world().barrier().await.unwrap_err();
        let survivors = session.world().regroup(Regroup::default()).await.ok()?;
        Some(survivors.group.all_reduce(vec![1 << session.rank()], SUM).await.unwrap()[0])
    });
    let sums = Vec::from_iter(report.results().map(|(_, &sum)| sum));
    assert_eq!(sums, [None, Some(0b10110), Some(0b10110), None, Some(0b10110)]);
}

#[test]
fn a_crashed_thread_runs_no_further() {
    let simulation = Simulation::new(2, 0).fault(Fault::crash(1).at_call(2));
    let counts = in_time(move || {
        let counts = std::sync::Mutex::new([0, 0]);
        let report = simulation.run_blocking(|session| {
            while session.world().blocking().all_reduce(&mut [1.0; 50_000], SUM).is_ok() {
                counts.lock().unwrap()[session.rank()] += 1;
            }
            counts.lock().unwrap()[session.rank()] += 100;
        });
        assert_eq!(report.unwrap().outcomes, [Outcome::Returned(()), Outcome::Crashed]);
        counts.into_inner().unwrap()
    });
    assert_eq!(counts, [102, 2]);
}

#[test]
fn a_dropped_data_link_is_named_within_the_heartbeat_time_out() {
    assert_all_finished_at(&with(Fault::drop_link(0, 2).at_call(1).lasting(4 * SECOND)), 7.0);
    for call in [0, 1] {
        let report = with(Fault::drop_link(0, 2).at_call(call));
        assert!(report.time < (call as u32 + 11) * SECOND, "{:?}", report.time);
        for (_, (_, error)) in report.results() {
            let said = error.as_ref().unwrap().to_string().replace("2 and 0", "0 and 2");
            assert!(
                said.contains("link between ranks 0 and 2: its data does not arrive"),
                "{said}"
            );
        }
    }
}

#[test]
fn a_receive_tells_a_dropped_link_from_a_peer_that_is_late() {
    for is_dropped in [false, true] {
        let fault = Fault::drop_link(0, if is_dropped { 1 } else { 2 }).at(SECOND);
        let report = simulate(Simulation::new(3, 0).fault(fault), async |session: Session| {
            let world = session.world().with_timeout(None);
            match session.rank() {
                0 => world.receive(vec![0_u8], 1, 0).await.map(drop),
                1 => {
                    session.charge(60 * SECOND).await?;
                    world.send(vec![1_u8], 0, 0).await?;
                    session.charge(60 * SECOND).await
                }
                _ => Ok(()),
            }
        });
        let (_, received) = report.results().next().unwrap();
        assert_eq!(
            received.as_ref().is_err_and(|it| it.to_string().contains("does not arrive")),
            is_dropped
        );
        assert!(received.is_ok() != is_dropped && report.time > 60 * SECOND);
    }
}

/// Counts the ranks, with a regroup after each failure.
async fn count_survivors(session: Session) -> rankwise::Result<u32> {
    let mut group = session.world().clone();
    session.charge(SECOND).await?;
    loop {
        match group.all_reduce(vec![1_u32], SUM).await {
            Ok(count) => return group.barrier().await.map(|()| count[0]),
            Err(_) => group = group.regroup(Regroup::default()).await?.group,
        }
    }
}

#[test]
fn many_ranks_lose_their_leader_and_regroup_with_few_control_links() {
    let host = Vec::from_iter((0..8).map(Fault::pause));
    for faults in [vec![Fault::crash(0)], vec![Fault::pause(0)], host] {
        let (lost, faults) = (faults.len(), faults.into_iter().map(|it| it.at(SECOND / 2)));
        let report =
            simulate(faults.fold(Simulation::new(200, 0), Simulation::fault), count_survivors);
        let survivors = 200 - lost;
        assert_eq!(
            report.results().filter(|(_, count)| **count == Ok(survivors as u32)).count(),
            survivors
        );
        let most = report.control_links.iter().max().unwrap();
        assert!((16..100).contains(most), "{most}");
    }
}

#[test]
fn many_ranks_take_back_the_loss_of_one_that_wakes() {
    let fault = Fault::pause(5).at(SECOND).lasting(15 * SECOND);
    let report = simulate(Simulation::new(200, 0).fault(fault), async |session: Session| {
        session.sleep(20 * SECOND).await?;
        session.charge(SECOND * u32::from(session.rank() == 5)).await?;
        session.world().barrier().await
    });
    assert_eq!(report.outcomes, vec![Outcome::Returned(Ok(())); 200]);
    assert!(report.control_links[5] < 100, "{}", report.control_links[5]);
}

#[test]
fn news_of_a_failure_gets_past_members_that_have_dropped_the_group() {
    let report = simulate(Simulation::new(40, 0), async |session: Session| {
        let group = session.group(session.world().members()).unwrap();
        let group = Some(group).filter(|_| [0, 39].contains(&session.rank()));
        session.sleep(SECOND).await.unwrap();
        group.iter().filter(|it| it.rank() == 0).for_each(|it| it.abort("it is over"));
        session.sleep(SECOND).await.unwrap();
        group.and_then(|it| it.failure())
    });
    assert_says(report.outcomes[39].returned().unwrap().clone().unwrap(), &["it is over"]);
}

#[test]
fn a_regroup_gets_past_relays_that_fall_silent_during_it() {
    for seed in 0..4 {
        let relays = [39, 38, 36, 32].map(|rank| Fault::pause(rank).at(SECOND * 21 / 20));
        let simulation = Simulation::new(40, seed).fault(Fault::crash(7).at(SECOND));
        let report =
            simulate(relays.into_iter().fold(simulation, Simulation::fault), count_survivors);
        assert_eq!(Vec::from_iter(report.results().map(|(_, count)| count)), [&Ok(35); 35]);
    }
}
