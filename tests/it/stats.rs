//! Stats, recent calls and traces.

use std::time::Duration;

use rankwise::sim::{Fault, Simulation};
use rankwise::stats::{CallRecord, CallState};
use rankwise::{CallKind, CollectiveCommunication, ReduceOp, Session, Stats, TransferDirection};
use serde_json::{Value, json};

use crate::support::processes::{Process, role, start_job};
use crate::support::{
    assert_says, cluster, config, eventually, in_time, on_ranks, over_tcp, simulate, with_config,
};

const SUM: ReduceOp = ReduceOp::Sum;
const MILLISECOND: Duration = Duration::from_millis(1);

/// Makes each kind of call on four ranks, and checks what this rank sent and received.
fn check_volumes(session: Session) {
    const RANKS: usize = 4;
    const PART: usize = 1 << 19;
    let (world, me) = (session.world(), session.rank());
    let ring =
        session.group(&[0, 1, 2, 3]).unwrap().with_communication(CollectiveCommunication::RING);
    let (mut whole, mut part, calls) =
        (vec![1_u8; RANKS * PART], vec![1_u8; PART], world.blocking());
    calls.all_reduce(&mut whole, SUM).unwrap();
    ring.blocking().all_reduce(&mut whole, SUM).unwrap();
    calls.all_gather(&part, &mut whole).unwrap();
    calls.reduce_scatter(&whole, &mut part, SUM).unwrap();
    calls.all_to_all(&whole.clone(), &mut whole).unwrap();
    calls.broadcast(&mut part, 1).unwrap();
    calls.barrier().unwrap();
    let sent = world.send(vec![0_u8; 100 + me], (me + 1) % RANKS, 0);
    calls.receive(&mut part[..100 + (me + 3) % RANKS], (me + 3) % RANKS, 0).unwrap();
    sent.wait().unwrap();

    let others = (RANKS - 1) * PART;
    let expected = [
        ("ranks 0, 1, 2, 3", CallKind::AllReduce, [2 * others; 2]),
        ("world", CallKind::AllReduce, [2 * others; 2]),
        ("world", CallKind::Broadcast, if me == 1 { [others, 0] } else { [0, PART] }),
        ("world", CallKind::AllGather, [others; 2]),
        ("world", CallKind::ReduceScatter, [others; 2]),
        ("world", CallKind::AllToAll, [others; 2]),
        ("world", CallKind::Barrier, [0, 0]),
        ("world", CallKind::Send, [100 + me, 0]),
        ("world", CallKind::Receive, [0, 100 + (me + 3) % RANKS]),
    ];
    let stats = session.stats().wait().unwrap();
    let counted = stats.ranks[&me].rows().map(|(group, kind, calls)| {
        (group, kind, [calls.sent_bytes, calls.received_bytes].map(|bytes| bytes as usize))
    });
    assert_eq!(Vec::from_iter(counted), expected);
}

#[test]
fn byte_counters_equal_the_analytic_volumes_on_every_transport() {
    if role().is_some() {
        with_config(config(1), check_volumes);
        return;
    }
    start_job("volumes", 4).into_iter().for_each(Process::passes);
    with_config(config(4), check_volumes);
    with_config(over_tcp(config(4)), check_volumes);
    let report = in_time(|| Simulation::new(4, 0).run_blocking(check_volumes)).unwrap();
    // The simulated wires count for themselves, and add only headers and handshakes.
    for (rank, stats) in &report.stats.ranks {
        let payload: u64 = stats.rows().map(|(.., calls)| calls.sent_bytes).sum();
        assert!((payload..payload + 20_000).contains(&report.network_bytes[*rank]));
    }
}

#[test]
fn calls_of_open_and_closed_groups_are_counted() {
    on_ranks(2, |session| {
        session.group(&[0, 1]).unwrap().all_reduce(vec![0_f32; 10], SUM).wait().unwrap();
        session.world().all_reduce(vec![0_f64; 3], SUM).wait().unwrap();
        let alone = session.group(&[session.rank()]).unwrap().with_timeout(MILLISECOND);
        alone.send(vec![0], 5, 0).wait().unwrap_err();
        alone.receive(vec![0], 0, 0).wait().unwrap_err();
        let total = session.stats().wait().unwrap().total();
        let counts = [CallKind::AllReduce, CallKind::Send, CallKind::Receive, CallKind::Barrier]
            .map(|kind| total.calls(kind))
            .map(|calls| (calls.calls, calls.bytes, calls.failures, calls.latency.count()));
        assert_eq!(counts, [(2, 64, 0, 2), (0, 0, 1, 0), (0, 0, 1, 0), (0, 0, 0, 0)]);
    });
}

#[test]
fn queue_time_wait_time_and_latency_are_told_apart() {
    let report = simulate(Simulation::new(2, 0), async |session| {
        session.charge(100 * MILLISECOND * session.rank() as u32).await.unwrap();
        for call in [(); 3].map(|()| session.world().barrier()) {
            call.await.unwrap();
        }
    });
    let [early, late] = [0, 1].map(|rank| report.stats.ranks[&rank].calls(CallKind::Barrier));
    let millis =
        [early.queue_time, early.wait_time, early.latency.percentile(50.0), late.latency.max()];
    assert_eq!(millis.map(|time| time.as_millis()), [200, 100, 100, 0]);
    assert_eq!(report.stats.ranks[&0].waited_for[&1], early.wait_time);
}

#[test]
fn the_straggler_is_found_although_only_its_neighbour_waits_for_it() {
    for family in ["auto", "ring"] {
        let simulation =
            cluster(&format!("cluster.world_size = 24\ncollective.communication = '{family}'"));
        let report = simulate(simulation, async |session| {
            for _ in 0..3 {
                session
                    .charge(MILLISECOND * if session.rank() == 13 { 20 } else { 10 })
                    .await
                    .unwrap();
                session.world().all_reduce(vec![0_f32; 500], SUM).await.unwrap();
            }
        });
        assert_eq!(report.stats.straggler(), Some(13));
        assert_says(&report.stats, &["wait most for rank 13"]);
    }
}

#[test]
fn a_survey_leaves_out_a_lost_rank_and_does_not_wait_for_it_twice() {
    let simulation = Simulation::new(4, 0)
        .fault(Fault::pause(2).at(MILLISECOND))
        .fault(Fault::crash(3).at(MILLISECOND));
    let report = simulate(simulation, async |session| {
        session.world().barrier().await.unwrap();
        session.sleep(2 * MILLISECOND).await.unwrap();
        if session.rank() != 0 {
            return session.sleep(Duration::from_secs(60)).await.unwrap();
        }
        for limit in [Duration::from_secs(11), MILLISECOND] {
            let (start, stats) = (session.elapsed(), session.all_stats().await.unwrap());
            assert_eq!(
                (stats.total().calls(CallKind::Barrier).calls, &stats.missing),
                (2, &[2, 3].into())
            );
            assert!(session.elapsed() - start < limit);
            assert_eq!(serde_json::from_value::<Stats>(json!(stats)).unwrap(), stats);
        }
    });
    assert!(report.outcomes[0].returned().is_some());
}

#[test]
fn merging_snapshots_keeps_each_ranks_latest_counts_and_only_the_ranks_that_none_has() {
    let snapshots = on_ranks(2, |session| {
        let after_a_barrier =
            || session.world().barrier().wait().and_then(|()| session.stats().wait());
        [after_a_barrier().unwrap(), after_a_barrier().unwrap()]
    });
    let [[mut merged, later], [mut other, _]] = snapshots.try_into().unwrap();
    (merged.missing, other.missing) = ([1, 5].into(), [0, 6].into());
    merged.merge(other);
    merged.merge(later);
    let barriers = merged.ranks.iter().map(|(&rank, it)| (rank, it.calls(CallKind::Barrier).calls));
    assert_eq!((Vec::from_iter(barriers), merged.missing), (vec![(0, 2), (1, 1)], [5, 6].into()));
}

#[test]
fn a_stuck_groups_calls_can_be_read_and_are_written_when_it_fails() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = config(2);
    (config.stats.failure_dir, config.stats.recent_calls) = (Some(folder.path().join("new")), 2);
    with_config(config, |session| {
        (0..5).for_each(|_| session.world().blocking().barrier().unwrap());
        if session.rank() == 0 {
            let calls =
                [(); 2].map(|()| session.world().named("sum").all_reduce(vec![0_u8; 3], SUM));
            return assert!(calls.into_iter().all(|call| call.wait().is_err()));
        }
        let calls = || session.all_recent_calls().wait().unwrap().remove(&0).unwrap();
        eventually("rank 0 is stuck", || calls().get(3).is_some() && calls()[2].waiting_for == [1]);
        assert_says(
            &calls()[2],
            &["rank 0: all-reduce #5 \"sum\" of 3 bytes", "waiting for rank 1"],
        );
        session.world().abort("enough");
    });
    let text = std::fs::read_to_string(folder.path().join("new/rank-0-0.json")).unwrap();
    for text in [&text, include_str!("../data/failure-v1.json")] {
        let record: Value = text.parse().unwrap();
        let calls: Vec<CallRecord> = serde_json::from_value(record["calls"].clone()).unwrap();
        let states = [CallState::Done, CallState::Done, CallState::Running, CallState::Queued];
        assert!(calls.iter().map(|call| (call.number, call.state)).eq((3..).map(Some).zip(states)));
        assert!(record["version"] == 1 && record["error"].as_str().unwrap().contains("enough"));
    }
}

#[test]
fn users_text_stays_text_in_metrics_tables_and_traces() {
    const NASTY: &str = "a\"b\\c\nd} 1";
    let report = simulate(Simulation::new(1, 0), async |session| {
        session.world().set_label(NASTY);
        session.world().named(NASTY).barrier().await.unwrap();
        drop(session.span(NASTY));
        (0..1000).for_each(|number| drop(session.span(number.to_string())));
    });
    let metrics = report.stats.to_prometheus();
    assert_says(
        &metrics,
        &[r#"rankwise_calls_total{rank="0",group="a\"b\\c\nd} 1",kind="barrier"} 1"#],
    );
    assert!(metrics.lines().all(|line| line.starts_with("rankwise_") || line.starts_with("# ")));
    assert!(!report.stats.to_string().contains(NASTY));
    assert_eq!(report.stats.total().compute["other"].spans, 1001 - 256);
    assert!(events(&report.trace).iter().any(|event| event["args"]["name"] == NASTY));
}

fn events(trace: &rankwise::stats::Trace) -> Vec<Value> {
    let mut text = Vec::new();
    trace.write_chrome(&mut text).unwrap();
    serde_json::from_slice::<Value>(&text).unwrap()["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn a_trace_has_every_ranks_compute_calls_and_transfers_in_order() {
    let report = simulate(Simulation::new(2, 0), async |session| {
        let first = session.transfer(TransferDirection::GpuToCpu, 4096);
        session.charge(MILLISECOND).await.unwrap();
        let overlapping = session.transfer(TransferDirection::CpuToGpu, 8);
        session.sleep(MILLISECOND).await.unwrap();
        drop(first);
        session.world().barrier().await.unwrap();
        drop(overlapping);
        session.sleep(MILLISECOND).await.unwrap();
        let trace = session.trace().await.unwrap();
        session.sleep(MILLISECOND).await.map(|()| trace).unwrap()
    });
    let moved = report.stats.total().transfers[&TransferDirection::GpuToCpu];
    assert_eq!((moved.transfers, moved.bytes, moved.time), (2, 8192, 4 * MILLISECOND));
    let events = events(report.outcomes[0].returned().unwrap());
    for rank in 0..2 {
        let spans = events.iter().filter(|event| event["ph"] == "X" && event["pid"] == rank);
        let spans = spans.map(|event| json!([event["tid"], event["name"], event["ts"]]));
        let expected = json!([
            [1, "charged", 0.0],
            [2, "barrier", 2000.0],
            [3, "gpu-to-cpu", 0.0],
            [4, "cpu-to-gpu", 1000.0]
        ]);
        assert_eq!(Value::from_iter(spans), expected);
    }
}
