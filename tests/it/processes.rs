//! Ranks as real processes, on one machine.

use std::time::Duration;

use rankwise::{Error, OwnedSlice, ReduceOp, Session};
use rustix::process::{Signal, getpid, kill_process};

use crate::embedding::Log;
use crate::support::processes::{Process, as_rank, job_name, role, start_job};
use crate::support::{assert_says, config, on_ranks, over_tcp, with_config};

#[test]
fn processes_that_differ_are_told_the_field_and_both_values() {
    match role() {
        Some(_) => drop(on_ranks(1, |session| crate::failures::check_mismatches(&session))),
        None => {
            start_job("differ", 3).into_iter().for_each(Process::passes);
            with_config(over_tcp(config(3)), |session| crate::failures::check_mismatches(&session));
        }
    }
}

/// Rank 0 offers a large buffer, gives up, and fills the buffer with poison. Only then does rank 1
/// wake up and find the offer.
#[test]
fn a_peer_that_wakes_after_a_time_out_gets_an_error_and_not_stale_data() {
    let Some(role) = role() else {
        return ["heap", "shared"]
            .into_iter()
            .flat_map(|it| start_job(it, 2))
            .for_each(Process::passes);
    };
    on_ranks(1, move |session| {
        let (world, group) = (session.world(), session.group(&[0, 1]).unwrap());
        let pids = world.all_gather(vec![std::process::id() as i32], vec![0; 2]).wait().unwrap().1;
        // A broadcast between two would go through the ring, and make no offer.
        let (mut buffer, mut part) = (OwnedSlice::from(vec![1_u8; 8 << 20]), vec![1; 4 << 20]);
        if role == "shared" {
            buffer = session.shared_buffer(8 << 20).unwrap();
        }
        if session.rank() == 1 {
            group.barrier().wait().unwrap();
            kill_process(getpid(), Signal::STOP).unwrap();
            let error = group.blocking().scatter(&[], &mut part, 0).unwrap_err();
            assert!(matches!(error, Error::Timeout { rank: 0, .. }), "{error}");
        } else {
            group.barrier().wait().unwrap();
            let state = || std::fs::read_to_string(format!("/proc/{}/stat", pids[1])).unwrap();
            crate::support::eventually("rank 1 stops", || state().contains(") T "));
            let impatient = group.with_timeout(Duration::from_millis(100));
            assert_says(
                impatient.blocking().scatter(&buffer, &mut part, 0).unwrap_err(),
                &["rank 1 does not answer"],
            );
            buffer.fill(0xdd);
            kill_process(rustix::process::Pid::from_raw(pids[1]).unwrap(), Signal::CONT).unwrap();
        }
        world.barrier().wait().unwrap();
        assert!(!part.contains(&0xdd));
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
fn shared_buffers_are_read_in_place_beside_heap_buffers_as_their_memory_grows() {
    if role().is_none() {
        return [2, 3].into_iter().flat_map(|it| start_job("shared", it)).for_each(Process::passes);
    }
    on_ranks(1, |session| {
        let (calls, rank, ranks) =
            (session.world().blocking(), session.rank(), session.world_size());
        let mut kept = Vec::new();
        for part in [0, 5, 100_003, 1_000_003, 70_000, 2_000_003] {
            let zeros = |len| match rank {
                0 => OwnedSlice::from(vec![0_u32; len]),
                _ => session.shared_buffer(len).unwrap(),
            };
            let (mut all, mut own) = (zeros(part * ranks), zeros(part));
            assert!(all.iter().all(|&value| value == 0));
            let sums = |index: usize| (index * ranks + ranks * (ranks - 1) / 2) as u32;
            (rank as u32..).zip(&mut all[..]).for_each(|(number, value)| *value = number);
            calls.reduce_scatter(&all, &mut own, ReduceOp::Sum).unwrap();
            assert!((rank * part..).map(sums).zip(&own[..]).all(|(sum, &value)| value == sum));
            all = session.world().all_reduce(all, ReduceOp::Sum).wait().unwrap();
            assert!(all.iter().copied().eq((0..all.len()).map(sums)));
            all.fill(0);
            calls.all_gather(&own, &mut all).unwrap();
            assert!(all.iter().copied().eq((0..all.len()).map(sums)));
            // Rank 0's heap is offered by its address, and rank 1's memory by its place in the mapping.
            for root in 0..2 {
                calls.scatter(&all, &mut own, root).unwrap();
                assert!(own.iter().copied().eq((rank * part..).take(part).map(sums)));
            }
            kept.push(own);
        }
        // A link's window is writable, so a mapping that is not must be a peer's buffers.
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let mapped = maps.lines().filter(|it| it.contains("r--s") && it.contains("memfd:rankwise"));
        let readable = if session.fallbacks().is_empty() { ranks - 1 - rank.min(1) } else { 0 };
        assert_eq!(mapped.count(), readable);
        assert_says(
            session.shared_buffer::<f64>(usize::MAX / 4).unwrap_err(),
            &["not enough memory"],
        );
    });
}
