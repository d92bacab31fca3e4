//! Stream-ordered calls on NCCL, as scenarios for ranks that are processes.

use std::time::Duration;

use rankwise::{DeviceBuffer, Element, Error, Group, ReduceOp, Regroup, Session, f16};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::stand_ins::{counters, hold_streams};
use crate::support::{assert_says, eventually};

const SUM: ReduceOp = ReduceOp::Sum;

pub(super) fn play(session: &Session, scenario: &str) {
    match scenario {
        "streams conform" => conform(session),
        "streams run ahead" => run_ahead(session),
        "streams many" => many(session),
        "streams mismatch" => mismatch(session),
        "streams killed" => stall(session, Some(Signal::KILL)),
        "streams stopped" => stall(session, Some(Signal::STOP)),
        "streams late" => stall(session, None),
        other => panic!("there is no scenario {other}"),
    }
}

fn fresh(session: &Session) -> Group {
    session.group(session.world().members()).unwrap().stream_ordered().in_program_order()
}

fn upload<T: Element>(session: &Session, values: Vec<T>) -> DeviceBuffer<T> {
    session.device().unwrap().upload(values).wait().unwrap()
}

fn download<T: Element>(buffer: DeviceBuffer<T>) -> Vec<T> {
    buffer.download().wait().unwrap().1
}

/// Every kind of call in each mode, and the values that a library gets wrong. It needs four ranks.
fn conform(session: &Session) {
    let (world, me) = (session.world(), session.rank());
    let alone = session.group(&[me]).unwrap().stream_ordered();
    for group in [fresh(session), world.stream_ordered(), world.in_program_order(), alone] {
        for part in [0, 1, 3] {
            super::devices::compare(&group, &session.device().unwrap(), part, SUM, f32::from);
        }
        group.confirm().wait().unwrap();
    }
    let group = fresh(session);
    fn reduced<T: Element>(session: &Session, group: &Group, own: Vec<T>, op: ReduceOp) -> Vec<T> {
        download(group.all_reduce(upload(session, own), op).wait().unwrap())
    }
    let halves = vec![f16::from_f32(60_000.0), f16::from_bits(1)];
    assert_eq!(reduced(session, &group, halves.clone(), ReduceOp::Average), halves);
    for op in [ReduceOp::Min, ReduceOp::Max] {
        let own = Vec::from_iter((0..4).map(|place| if place == me { f32::NAN } else { 1.0 }));
        assert!(reduced(session, &group, own, op).into_iter().all(f32::is_nan));
    }
    assert_eq!(reduced(session, &group, vec![[120_i8, 100][me % 2]], ReduceOp::Average), [110]);
    let own = [1e8_f32, 1.0, -1e8, 1.0][me];
    let fused =
        group.all_reduce_many([1, 5].map(|len| upload(session, vec![own; len])).into(), SUM);
    let sums = fused.wait().unwrap().into_iter().map(download);
    let sums = sums.chain([1, 100_000].map(|len| reduced(session, &group, vec![own; len], SUM)));
    assert!(sums.flatten().all(|sum| sum.to_bits() == ((1e8_f32 + 1.0) + (-1e8 + 1.0)).to_bits()));

    // The memory of a dropped call must not serve another buffer before that call has ended.
    drop(group.all_reduce(upload(session, vec![7_u32; 1000]), SUM));
    assert_eq!(reduced(session, &group, vec![1_u32; 1000], SUM), [4; 1000]);
    group.confirm().wait().unwrap();
    let refused = group.all_reduce(upload(session, vec![true]), ReduceOp::Average).wait();
    assert_says(refused.unwrap_err(), &["not defined"]);
}

/// Calls of two groups are answered while no stream runs, and a call that needs a vote comes between.
fn run_ahead(session: &Session) {
    let (groups, ranks) = ([fresh(session), fresh(session)], session.world_size() as u64);
    let mut values = upload(session, vec![1_u64; 100]);
    for group in &groups {
        values = group.all_reduce(values, SUM).wait().unwrap();
    }
    groups.iter().for_each(|group| group.confirm().wait().unwrap());
    let (gpu, mut apart) = (session.device().unwrap().ordinal().unwrap(), Vec::new());
    apart.extend((0..10).map(|_| upload(session, vec![1_u64])));
    let before = counters(gpu);
    hold_streams(true);
    // Made at once, so that only their places in the program order keep them in one order.
    let calls = Vec::from_iter(
        apart.into_iter().zip(groups.iter().cycle()).map(|(it, group)| group.all_reduce(it, SUM)),
    );
    for group in groups.iter().cycle().take(10) {
        values = group.all_reduce(values, SUM).wait().unwrap();
    }
    let after = counters(gpu);
    assert_eq!((after.nccl_kernels - before.nccl_kernels, after.waits), (20, before.waits));
    let voted = session.world().all_reduce(vec![1_u64], SUM);
    hold_streams(false);
    for group in groups.iter().cycle().take(10) {
        values = group.all_reduce(values, SUM).wait().unwrap();
    }
    assert_eq!(voted.wait().unwrap(), [ranks]);
    groups.iter().for_each(|group| group.confirm().wait().unwrap());
    assert_eq!(download(values), [ranks.pow(22); 100]);
    assert!(calls.into_iter().all(|call| download(call.wait().unwrap()) == [ranks]));
}

/// A stalled GPU holds back the host in the end, and groups that come and go leave no thread behind.
fn many(session: &Session) {
    const LIMIT: usize = 1024;
    let (group, gpu) = (fresh(session), session.device().unwrap().ordinal().unwrap());
    let mut all = upload(session, vec![1_u32; LIMIT + 50]);
    all = group.all_reduce(all, ReduceOp::Max).wait().unwrap();
    group.confirm().wait().unwrap();
    let before = counters(gpu).nccl_kernels;
    hold_streams(true);
    let parts =
        std::iter::from_fn(|| all.len().checked_sub(1).and_then(|last| all.split_off(last)));
    let mut calls = Vec::from_iter(parts.map(|part| group.all_reduce(part, SUM))).into_iter();
    let answered = Vec::from_iter(calls.by_ref().take(LIMIT).map(|call| call.wait().unwrap()));
    session.world().confirm().wait().unwrap();
    assert_eq!(counters(gpu).nccl_kernels - before, LIMIT);
    session.world().confirm().wait().unwrap();
    hold_streams(false);
    let mut sums = answered.into_iter().step_by(100).chain(calls.map(|call| call.wait().unwrap()));
    assert!(sums.all(|sum| download(sum) == [2]));

    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    for _ in 0..50 {
        drop(fresh(session).all_reduce(upload(session, vec![1_u32]), SUM).wait().unwrap());
    }
    eventually("the groups' threads end", || threads() <= before);
}

fn mismatch(session: &Session) {
    let is_odd = session.rank() == 1;
    let group = fresh(session);
    let earlier = group.all_reduce(upload(session, vec![1_f32; 4]), SUM).wait();
    let error = group
        .all_reduce(upload(session, vec![1_f32; 4 + usize::from(is_odd)]), SUM)
        .wait()
        .unwrap_err();
    assert_says(&error, &["differ in the length", "rank 1 has 5"]);
    assert_eq!(group.confirm().wait().unwrap_err(), error);
    // Its stream must go on, whatever the values are.
    earlier.into_iter().for_each(|buffer| assert_eq!(download(buffer).len(), 4));

    let plain = session.group(session.world().members()).unwrap();
    let group = if is_odd { plain.stream_ordered() } else { plain };
    let error = group.all_reduce(upload(session, vec![1_f32]), SUM).wait().unwrap_err();
    assert_says(error, &["differ in the mode", "rank 1 has stream-ordered"]);
    let sums = fresh(session).all_reduce(upload(session, vec![1_u32]), SUM).wait().unwrap();
    assert_eq!(download(sums), [session.world_size() as u32]);
}

/// The last rank's GPU never runs a call that all have been answered. That rank then ends, or stays.
fn stall(session: &Session, signal: Option<Signal>) {
    let (victim, group) = (session.world_size() - 1, fresh(session));
    let values = group.all_reduce(upload(session, vec![1_f32; 100]), SUM).wait().unwrap();
    group.confirm().wait().unwrap();
    hold_streams(session.rank() == victim);
    let group = if signal.is_some() { group } else { group.with_timeout(Duration::from_secs(2)) };
    let values = group.all_reduce(values, SUM).wait().unwrap();
    session.world().confirm().wait().unwrap();
    if let Some(signal) = signal.filter(|_| session.rank() == victim) {
        // Without this, a peer could lose the end of the call before.
        session.world().confirm().wait().unwrap();
        kill_process(getpid(), signal).unwrap();
    } else if signal.is_some() {
        drop(session.world().confirm());
    }
    // No call waits, so only the watch over the answered one can fail the group.
    let error = rankwise_engine::wait::block_on(group.failed(), Duration::ZERO);
    hold_streams(false);
    match signal {
        Some(_) => {
            assert!(matches!(error, Error::RankLost { rank, .. } if rank == victim), "{error}")
        }
        None => assert!(matches!(error, Error::Timeout { .. }), "{error}"),
    }
    assert_eq!(group.confirm().wait().unwrap_err(), error);
    assert_eq!(download(values).len(), 100);
    let regrouped = group.regroup(Regroup::default()).wait().unwrap().group.stream_ordered();
    let sums = regrouped.all_reduce(upload(session, vec![1_u32]), SUM).wait().unwrap();
    regrouped.confirm().wait().unwrap();
    assert_eq!(download(sums), [(victim + usize::from(signal.is_none())) as u32]);
}
