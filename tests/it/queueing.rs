//! Calls keep their order and their bounds while they wait.

use std::sync::Barrier;
use std::task::{Context, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use rankwise::{Error, ReduceOp, Regroup};
use rustix::time::{ClockId, clock_gettime};

use crate::support::processes::{Process, alone, role, start_job};
use crate::support::{config, on_ranks, over_tcp, with_config};

const SUM: ReduceOp = ReduceOp::Sum;

#[test]
fn a_dropped_future_still_makes_its_call() {
    on_ranks(3, |session| {
        let world = session.world();
        for polls in 0..20 {
            let mut call = world.all_reduce(vec![polls; 70_000], SUM);
            if session.rank() == 0 {
                assert_eq!(call.wait().unwrap(), vec![3 * polls; 70_000]);
            } else {
                let mut context = Context::from_waker(Waker::noop());
                let _ = (0..polls * polls).find(|_| call.poll_unpin(&mut context).is_ready());
                drop(call);
            }
            assert_eq!(world.all_reduce(vec![1], SUM).wait().unwrap(), [3]);
        }
    });
}

#[test]
fn calls_run_in_the_order_made_and_not_the_order_awaited() {
    on_ranks(2, |session| {
        let mut calls: Vec<_> =
            (0..50).map(|n| (n, session.world().all_reduce(vec![n], SUM))).collect();
        if session.rank() == 1 {
            calls.reverse();
        }
        calls.into_iter().for_each(|(n, call)| assert_eq!(call.wait().unwrap(), [2 * n]));
    });
}

#[test]
fn calls_that_repeat_or_nearly_do_each_give_their_own_result() {
    on_ranks(2, |session| {
        let (world, rank) = (session.world().blocking(), session.rank());
        // The long ones have several segments.
        for len in [3, 3, 1 << 20, 1 << 20, 3] {
            let mut values = Vec::from_iter(0..len);
            world.all_reduce(&mut values, SUM).unwrap();
            assert!(values.into_iter().eq((0..len).map(|value: u32| 2 * value)));
        }
        for root in [0, 0, 1] {
            let mut value = [rank as u8];
            world.broadcast(&mut value, root).unwrap();
            assert_eq!(value, [root as u8]);
        }
        // The buffers keep their lengths, and only the parts change.
        let expected = [(1, [[0, 10, 11], [1, 2, 12]]), (2, [[0, 1, 10], [2, 11, 12]])];
        for (kept, outputs) in expected {
            let counts = if rank == 0 { [kept, 3 - kept] } else { [3 - kept, kept] };
            let (input, mut output) = ([0, 1, 2].map(|it| it + 10 * rank as u8), [0; 3]);
            world.all_to_all_uneven(&input, &counts, &mut output, &counts).unwrap();
            assert_eq!(output, outputs[rank]);
        }
    });
}

#[test]
fn a_call_that_is_awaited_on_the_arbiter_does_not_overtake_a_regroup() {
    on_ranks(1, |session| {
        let world = session.world().clone();
        let task = session.spawn(async move || {
            world.barrier().await.unwrap();
            let regrouping = world.regroup(Regroup::default());
            let overtaken = world.barrier().await;
            regrouping.await.unwrap();
            overtaken
        });
        assert!(matches!(task.wait().unwrap(), Err(Error::RankLost { .. })));
    });
}

#[test]
fn calls_that_end_at_once_still_let_the_arbiters_other_tasks_run() {
    on_ranks(1, |session| {
        let (world, (started, has_started)) = (session.world().clone(), std::sync::mpsc::channel());
        let (stop, mut stopped) = futures_channel::oneshot::channel();
        let calls = session.spawn(async move || {
            started.send(()).unwrap();
            while stopped.try_recv() == Ok(None) {
                assert_eq!(world.all_reduce(vec![7], SUM).await.unwrap(), [7]);
            }
        });
        has_started.recv().unwrap();
        session.spawn(async || stop.send(())).wait().unwrap().unwrap();
        calls.wait().unwrap();
    });
}

#[test]
fn groups_of_the_same_members_split_at_the_same_time() {
    on_ranks(3, |session| {
        let parents = [0, 1, 2, 3].map(|_| session.group(&[0, 1, 2]).unwrap());
        for _ in 0..10 {
            let splits = parents.each_ref().map(|parent| parent.split(0, 0));
            let children = splits.map(|split| split.wait().unwrap().unwrap());
            let sums = Vec::from_iter((0..4).map(|n| children[n].all_reduce(vec![n as u8], SUM)));
            assert!(sums.into_iter().map(|sum| sum.wait().unwrap()[0]).eq([0, 3, 6, 9]));
        }
    });
}

fn small_queue(ranks: usize) -> rankwise::Config {
    let mut config = config(ranks);
    config.collective.max_queued_bytes = 1 << 20;
    config
}

#[test]
fn a_stalled_group_holds_bounded_memory_while_others_go_on() {
    with_config(small_queue(2), |session| {
        let [collectives, sends] = [(); 2].map(|()| session.group(&[0, 1]).unwrap());
        let mut held = Vec::new();
        if session.rank() == 0 {
            let calls = (0..10_000).flat_map(|tag| {
                [
                    collectives.all_reduce(vec![0_u8; 4096], SUM),
                    sends.send(vec![0_u8; 4096], 1, tag),
                ]
            });
            for mut call in calls {
                match (&mut call).now_or_never() {
                    Some(outcome) => assert!(matches!(outcome, Err(Error::QueueFull { .. }))),
                    None => held.push(call),
                }
            }
            assert!((400..=512).contains(&held.len()), "{} calls were held", held.len());
        }
        assert_eq!(session.world().all_reduce(vec![1], SUM).wait().unwrap(), [2]);
        assert_eq!(session.stats().wait().unwrap().total().open_groups, 3);
        if session.rank() == 1 {
            // The calls that were admitted still happen, and then this rank hears why no more do.
            sends.receive(vec![1_u8; 4096], 0, 7).wait().unwrap();
            let call = || collectives.all_reduce(vec![0_u8; 4096], SUM).wait();
            let first_failure = (0..).find_map(|index| call().err().map(|error| (index, error)));
            assert!(matches!(first_failure, Some((200..=256, Error::QueueFull { rank: 0, .. }))));
        }
        session.world().barrier().wait().unwrap();
    });
}

#[test]
fn callers_that_wait_for_room_are_never_refused() {
    with_config(small_queue(2), |session| {
        let world = session.world().clone();
        let flood = async move || {
            let mut calls = Vec::new();
            for n in 0..10_000_u32 {
                calls.push(world.room(4096).await.all_reduce(vec![n; 1024], SUM));
            }
            for (n, call) in (0..).zip(calls) {
                assert_eq!(call.await.unwrap()[1023], 2 * n);
            }
        };
        session.spawn(flood).wait().unwrap();

        // Two oversized calls are admitted at once, and a third blocks until one has ended.
        let (world, peer) = (session.world(), 1 - session.rank());
        let oversized =
            [world.receive(vec![0_u8; 5 << 20], peer, 0), world.send(vec![1; 5 << 20], peer, 0)];
        let mut third = vec![2_u8; 5 << 20];
        world.blocking().all_reduce(&mut third, SUM).unwrap();
        assert_eq!((oversized.map(|call| call.wait().unwrap()[9]), third[9]), ([1, 1], 4));
    });
}

fn wait_two_seconds_for_a_peer(session: rankwise::Session) {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    session.world().barrier().wait().unwrap();
    let before = cpu_time();
    if session.rank() == 1 {
        std::thread::sleep(Duration::from_secs(2));
    }
    session.world().blocking().all_reduce(&mut [1], SUM).unwrap();
    let used = cpu_time() - before;
    assert!(used < Duration::from_millis(100), "{used:?}");
}

#[test]
fn waiting_on_tcp_uses_almost_no_processor_time() {
    alone(|| drop(with_config(over_tcp(config(2)), wait_two_seconds_for_a_peer)));
}

#[test]
fn waiting_threads_use_almost_no_processor_time() {
    alone(|| drop(on_ranks(2, wait_two_seconds_for_a_peer)));
}

#[test]
fn waiting_processes_use_almost_no_processor_time() {
    match role() {
        Some(_) => drop(on_ranks(2, wait_two_seconds_for_a_peer)),
        None => start_job("wait", 2).into_iter().for_each(Process::passes),
    }
}

#[test]
fn a_shutdown_finishes_queued_calls_and_ends_stuck_ones() {
    let mut config = config(2);
    config.cluster.shutdown_timeout = Duration::from_secs(2);
    let has_closed = Barrier::new(2);
    with_config(config, move |session| {
        let (world, other) = (session.world(), session.group(&[0, 1]).unwrap());
        let queued = world.all_reduce(vec![1; 500_000], SUM);
        if session.rank() == 0 {
            let stuck = other.with_timeout(None).barrier();
            session.shutdown().wait().unwrap();
            assert_eq!(stuck.wait(), Err(Error::Closed));
            assert_eq!(world.barrier().wait(), Err(Error::Closed));
        }
        has_closed.wait();
        assert_eq!(queued.wait().unwrap()[499_999], 2);
    });
}
