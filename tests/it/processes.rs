//! Ranks as real processes, some of which are killed or stopped.

use std::time::Duration;

use rankwise::{Error, ReduceOp, Session};
use rustix::process::{Signal, getpid, kill_process};

use crate::embedding::Log;
use crate::support::processes::{Process, as_rank, job_name, role, start_job};
use crate::support::{assert_says, config, on_ranks};

#[test]
fn processes_that_differ_are_told_the_field_and_both_values() {
    match role() {
        Some(_) => drop(on_ranks(1, |session| crate::failures::check_mismatches(&session))),
        None => start_job("differ", 3).into_iter().for_each(Process::passes),
    }
}

#[test]
fn a_rank_that_is_killed_mid_call_is_named_to_the_others() {
    if role().is_none() {
        let mut job = start_job("killed", 4);
        assert!(!job.remove(2).end().status.success());
        return job.into_iter().for_each(Process::passes);
    }
    on_ranks(1, |session| {
        let world = session.world().with_timeout(None);
        let mut calls = (0..3).map(|_| world.all_reduce(vec![1_u8; 50 << 20], ReduceOp::Sum));
        calls.next().unwrap().wait().unwrap();
        let second = calls.next().unwrap();
        if session.rank() == 2 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        let error = second.wait().and_then(|_| calls.next().unwrap().wait()).unwrap_err();
        assert!(matches!(error, Error::RankLost { rank: 2, .. }), "{error}");
    });
}

/// Rank 0 offers a large buffer, gives up, and fills the buffer with poison. Only then does rank 1
/// wake up and find the offer.
#[test]
fn a_peer_that_wakes_after_a_time_out_gets_an_error_and_not_stale_data() {
    if role().is_none() {
        return start_job("stopped", 2).into_iter().for_each(Process::passes);
    }
    on_ranks(1, |session| {
        let (world, group) = (session.world(), session.group(&[0, 1]).unwrap());
        let pids = world.all_gather(vec![std::process::id() as i32], vec![0; 2]).wait().unwrap().1;
        let mut buffer = vec![1_u8; 8 << 20];
        if session.rank() == 1 {
            group.barrier().wait().unwrap();
            kill_process(getpid(), Signal::STOP).unwrap();
            let error = group.blocking().broadcast(&mut buffer, 0).unwrap_err();
            assert!(matches!(error, Error::Timeout { rank: 0, .. }), "{error}");
        } else {
            group.barrier().wait().unwrap();
            let state = || std::fs::read_to_string(format!("/proc/{}/stat", pids[1])).unwrap();
            crate::support::eventually("rank 1 stops", || state().contains(") T "));
            let impatient = group.with_timeout(Duration::from_millis(100));
            assert_says(
                impatient.blocking().broadcast(&mut buffer, 0).unwrap_err(),
                &["for rank 1"],
            );
            buffer.fill(0xdd);
            kill_process(rustix::process::Pid::from_raw(pids[1]).unwrap(), Signal::CONT).unwrap();
        }
        world.barrier().wait().unwrap();
        assert_eq!(buffer[0], [0xdd, 1][session.rank()]);
    });
}

#[test]
fn one_rank_without_single_copy_makes_all_fall_back() {
    let Some(role) = role() else {
        let job = job_name();
        let ranks = [(0, "allows"), (1, "forbids")]
            .map(|(rank, role)| Process::start(&mut as_rank(role, &job, rank, 2)));
        return ranks.into_iter().for_each(Process::passes);
    };
    let (log, mut config) = (Log::start(), config(1));
    config.cluster.single_copy = role == "allows";
    let session = Session::start(&config).unwrap();
    let sum = session.world().all_reduce(vec![1; 1 << 20], ReduceOp::Sum).wait().unwrap();
    assert_eq!((sum, log.count("copied twice")), (vec![2; 1 << 20], 1 - session.rank()));
}

#[test]
fn a_job_that_cannot_form_says_why() {
    if let Some(expected) = role() {
        let mut config = config(1);
        if expected.contains("did not join") {
            config.cluster.join_timeout = Duration::from_millis(300);
        }
        return assert_says(Session::start(&config).unwrap_err(), &[&expected]);
    }
    for (expected, ranks) in [
        ("ranks 1, 2 did not join within 300ms", vec![(0, 3)]),
        ("rank 0 did not join", vec![(1, 2)]),
        ("rank 1 has a world size of 3, and rank 0 of 2", vec![(0, 2), (1, 3)]),
        ("RANKWISE_RANK (from the environment): expected a number below", vec![(2, 2)]),
    ] {
        let job = job_name();
        let start = |(rank, size)| Process::start(&mut as_rank(expected, &job, rank, size));
        Vec::from_iter(ranks.into_iter().map(start)).into_iter().for_each(Process::passes);
    }
}
