//! Ranks that are killed, stopped or replaced, and what the others do about it.

use std::time::Duration;

use rankwise::{Departure, Error, Group, ReduceOp, Regroup, Session};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::processes::{Process, as_host, free_port, role, start_job};
use crate::support::{assert_says, eventually, from_environment, on_ranks};

fn start_hosts(role: &str, port: u16, ranks: usize) -> Vec<Process> {
    (0..ranks).map(|rank| Process::start(&mut as_host(role, port, rank, ranks))).collect()
}

fn join() -> Session {
    let mut config = from_environment();
    (config.cluster.timeout, config.cluster.heartbeat_timeout) = (None, Duration::from_secs(3));
    Session::start(&config).unwrap()
}

fn count(group: &Group) -> rankwise::Result<usize> {
    Ok(group.all_reduce(vec![1_u32; 1 << 20], ReduceOp::Sum).wait()?[77] as usize)
}

/// Sums until the group fails. `victim` gets `signal` in the middle of the fourth call.
fn work_until_failure(session: &Session, victim: usize, signal: Signal) -> (u64, Error) {
    for completed in 0.. {
        let call = session.world().all_reduce(vec![1_u32; 1 << 20], ReduceOp::Sum);
        if completed == 3 && session.rank() == victim {
            kill_process(getpid(), signal).unwrap();
        }
        if let Err(error) = call.wait() {
            return (completed, error);
        }
    }
    unreachable!()
}

fn regroup_without(session: &Session, victim: usize, completed: u64) -> Group {
    let regrouped = session.world().regroup(Regroup::default()).wait().unwrap();
    assert_eq!((regrouped.lost, count(&regrouped.group)), (vec![victim], Ok(3)));
    let own = vec![regrouped.completed_calls, completed];
    let all = regrouped.group.all_gather(own, vec![0; 6]).wait().unwrap().1;
    let least = all.chunks(2).map(|pair| pair[1]).min().unwrap();
    assert!(least >= 2 && all.chunks(2).all(|pair| pair[0] == least), "{all:?}");
    regrouped.group
}

#[test]
fn survivors_name_a_killed_rank_and_regroup_even_without_rank_zero() {
    let Some(victim) = role() else {
        for victim in [0, 2] {
            let role = victim.to_string();
            for mut job in [start_hosts(&role, free_port(), 4), start_job(&role, 4)] {
                assert!(!job.remove(victim).end().status.success());
                job.into_iter().for_each(Process::passes);
            }
        }
        return;
    };
    let (session, victim) = (join(), victim.parse().unwrap());
    let (completed, error) = work_until_failure(&session, victim, Signal::KILL);
    assert!(
        matches!(error, Error::RankLost { rank, cause: Departure::Disconnected, .. } if rank == victim),
        "{error}"
    );
    regroup_without(&session, victim, completed);
}

#[test]
fn survivors_name_a_stopped_rank_and_it_learns_on_waking_that_they_went_on() {
    let Some(victim) = role() else {
        let jobs = [start_hosts("0", free_port(), 4), start_job("3", 4)];
        return jobs.into_iter().flatten().for_each(Process::passes);
    };
    let (session, victim): (_, usize) = (join(), victim.parse().unwrap());
    let pids =
        session.world().all_gather(vec![std::process::id() as i32], vec![0; 4]).wait().unwrap().1;
    let (completed, error) = work_until_failure(&session, victim, Signal::STOP);
    assert!(
        matches!(error, Error::RankLost { rank, cause: Departure::Silent(_), .. } if rank == victim),
        "{error}"
    );
    if session.rank() == victim {
        let refusal = session.world().regroup(Regroup::default()).wait().unwrap_err();
        assert_says(refusal, &[&format!("went on without rank {victim}")]);
    } else {
        let survivors = regroup_without(&session, victim, completed + 1);
        kill_process(rustix::process::Pid::from_raw(pids[victim]).unwrap(), Signal::CONT).unwrap();
        // What the woken rank still sends in the old group does the new one no harm.
        (0..5).for_each(|_| assert_eq!(count(&survivors), Ok(3)));
    }
    session.group(&[0, 1, 2, 3]).unwrap().barrier().wait().unwrap();
}

#[test]
fn a_rank_that_is_only_busy_is_not_declared_dead() {
    if role().is_none() {
        return start_hosts("busy", free_port(), 2).into_iter().for_each(Process::passes);
    }
    let session = join();
    if session.rank() == 1 {
        // Even its arbiter is held up, for longer than the heartbeat time-out.
        session.spawn(async || std::thread::sleep(Duration::from_secs(5))).wait().unwrap();
    }
    assert_eq!(count(session.world()), Ok(2));
}

#[test]
fn either_of_two_ranks_can_be_replaced() {
    match role().map(|role| role.parse()) {
        None => {
            for victim in [0, 1] {
                let port = free_port();
                let mut job = start_hosts(&victim.to_string(), port, 2);
                job.remove(victim).end();
                job.push(Process::start(&mut as_host("replacement", port, victim, 2)));
                job.into_iter().for_each(Process::passes);
            }
        }
        Some(Ok(victim)) => {
            let session = join();
            work_until_failure(&session, victim, Signal::KILL);
            let refusal = session.world().regroup(Regroup::default()).wait().unwrap_err();
            assert_says(refusal, &["of 2 remained, and 2 are needed"]);
            let alone = session.world().regroup(Regroup::default().min_ranks(1)).wait().unwrap();
            assert_eq!(count(&alone.group), Ok(1));

            let again = session.rejoin().unwrap();
            assert_eq!((again.rank(), count(again.world())), (session.rank(), Ok(2)));
            assert!(count(session.world()).is_err());
        }
        Some(Err(_)) => assert_eq!(count(join().world()), Ok(2)),
    }
}

#[test]
fn a_member_that_never_regroups_is_left_out_after_the_wait() {
    on_ranks(3, |session| {
        let group = session.group(&[0, 1, 2]).unwrap();
        if session.rank() == 0 {
            eventually("the group fails", || group.failure().is_some());
        } else {
            let regrouped = group
                .regroup(Regroup::default().max_wait(Duration::from_millis(10)))
                .wait()
                .unwrap();
            assert_eq!((regrouped.group.members(), regrouped.completed_calls), (&[1, 2][..], 0));
            assert!(group.regroup(Regroup::default()).wait().is_err());
        }
        assert_says(session.rejoin().unwrap_err(), &["only ranks that are processes"]);
        session.world().barrier().wait().unwrap();
    });
}

#[test]
fn a_late_call_names_the_ranks_that_never_made_it_and_their_last_calls() {
    // The larger group follows the chain of waiting ranks instead of asking all.
    for (ranks, absent) in [(12, vec![5, 9]), (40, vec![21])] {
        on_ranks(ranks, move |session| {
            let group = session.group(session.world().members()).unwrap();
            group.broadcast(vec![0], 0).wait().unwrap();
            if !absent.contains(&session.rank()) {
                let timeout = (session.rank() == 0).then_some(Duration::from_secs(2));
                let error = group
                    .with_timeout(timeout)
                    .all_reduce(vec![1], ReduceOp::Sum)
                    .wait()
                    .unwrap_err();
                assert!(
                    matches!(&error, Error::Timeout { waiting_for, .. } if *waiting_for == absent),
                    "{error}"
                );
                assert_says(
                    error,
                    &["all-reduce #1", &format!("rank {} last made broadcast #0", absent[0])],
                );
            }
            session.world().barrier().wait().unwrap();
        });
    }
}

#[test]
fn ranks_that_wait_for_an_idle_root_hear_of_anothers_death() {
    if role().is_none() {
        let mut job = start_hosts("idle", free_port(), 4);
        job.remove(3).end();
        return job.into_iter().for_each(Process::passes);
    }
    let session = join();
    (0..20).for_each(|_| assert_eq!(count(session.world()), Ok(4)));
    if session.rank() == 0 {
        return eventually("the others give up", || session.world().failure().is_some());
    }
    let call = session.world().broadcast(vec![0], 0);
    if session.rank() == 3 {
        // Its part of the call has arrived once this has.
        (1..3).for_each(|peer| session.world().blocking().send(&[0], peer, 0).unwrap());
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    let _ = session.world().receive(vec![0], 3, 0).wait();
    assert!(matches!(call.wait(), Err(Error::RankLost { rank: 3, .. })));
}
