//! Wrong calls and lost ranks become errors that name the cause.

use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use rankwise::{CollectiveCommunication, Departure, Error, Group, ReduceOp, Result, bf16, f16};

use crate::support::{assert_says, config, eventually, in_time, on_ranks};

const SUM: ReduceOp = ReduceOp::Sum;

type Call = fn(&Group, bool) -> Result<()>;

/// A call that the last rank makes differently, the field, and the usual value and the odd one.
const MISMATCHES: [(Call, &str, [&str; 2]); 11] = [
    (
        |g, odd| g.blocking().all_reduce(&mut vec![1_f32; 4 + usize::from(odd)], SUM),
        "length",
        ["4", "5"],
    ),
    (
        |g, odd| g.blocking().all_reduce(&mut vec![1_u8; if odd { 1 << 20 } else { 0 }], SUM),
        "length",
        ["0", "1048576"],
    ),
    (
        |g, odd| match odd {
            false => g.blocking().all_reduce(&mut [f16::ONE], SUM),
            true => g.blocking().all_reduce(&mut [bf16::ONE], SUM),
        },
        "type",
        ["f16", "bf16"],
    ),
    (
        |g, odd| g.blocking().all_reduce(&mut [1], if odd { ReduceOp::Max } else { SUM }),
        "operator",
        ["sum", "max"],
    ),
    (|g, odd| g.blocking().broadcast(&mut [1], usize::from(odd)), "root", ["0", "1"]),
    (|g, odd| g.blocking().reduce(&mut [1], SUM, usize::from(odd)), "root", ["0", "1"]),
    (
        |g, odd| if odd { g.blocking().barrier() } else { g.blocking().broadcast(&mut [1], 0) },
        "kind",
        ["broadcast", "barrier"],
    ),
    (|g, odd| g.named(if odd { "b" } else { "a" }).barrier().wait(), "name", ["\"a\"", "\"b\""]),
    (
        |g, odd| {
            let choice =
                if odd { CollectiveCommunication::RING } else { CollectiveCommunication::AUTO };
            g.with_communication(choice).blocking().all_reduce(&mut [1], SUM)
        },
        "communication",
        ["AUTO", "RING"],
    ),
    (
        |g, odd| {
            let list = if odd { [vec![1; 2], vec![1; 1]] } else { [vec![1; 1], vec![1; 2]] };
            g.all_reduce_many(list.into(), SUM).wait().map(drop)
        },
        "length",
        ["[1, 2]", "[2, 1]"],
    ),
    (
        |g, odd| {
            g.blocking().scatter(&vec![1; 2 * g.size()], &mut vec![1; 2 + usize::from(odd)], 0)
        },
        "length",
        ["2", "3"],
    ),
];

/// Every rank gets the error from the call itself. It has no deadline, so none can hide a hang.
pub(crate) fn check_mismatches(session: &rankwise::Session) {
    let last = session.world_size() - 1;
    for (call, expected_field, expected_values) in MISMATCHES {
        let group = session.group(session.world().members()).unwrap().with_timeout(None);
        let error = call(&group, session.rank() == last).unwrap_err();
        let Error::Mismatch { field, ranks, values, .. } = &error else { panic!("{error}") };
        assert_eq!((field.as_str(), ranks[1]), (expected_field, last));
        assert_eq!(**values, expected_values);
        assert_says(&error, &[&format!("rank {}", ranks[0]), &format!("rank {last}"), field]);
        assert_eq!(group.barrier().wait(), Err(error));
    }
    session.world().barrier().wait().unwrap();
}

#[test]
fn ranks_that_differ_are_told_the_field_and_both_values() {
    for ranks in [2, 3, 11] {
        on_ranks(ranks, |session| check_mismatches(&session));
    }
}

#[test]
fn pairs_that_disagree_on_a_message_are_told() {
    on_ranks(2, |session| {
        let (me, fresh) = (session.rank(), || session.group(&[0, 1]).unwrap());
        let (group, received) = (fresh(), [[1, 1], [3, 1]][me]);
        let call = group.all_to_all_uneven(vec![0; 2], &[1, 1], vec![0; 2 + 2 * me], &received);
        // The part of rank 0 may be done by then.
        let error = call.wait().and_then(|_| group.barrier().wait()).unwrap_err();
        assert_says(error, &["rank 0 has 1 to send", "rank 1 has 3 to receive"]);

        let group = fresh();
        let error = match me {
            0 => group.blocking().send(&[1_u32; 4], 1, 9),
            _ => group.blocking().receive(&mut [0_f32; 4], 0, 9),
        };
        assert_says(error.unwrap_err(), &["tag 9", "rank 0 has u32", "rank 1 has f32"]);

        let error = session.group(&[me, 1 - me]).unwrap().barrier().wait().unwrap_err();
        assert_says(error, &["order of members", "[0, 1]", "[1, 0]"]);
    });
}

#[test]
fn a_refused_call_fails_its_group_in_turn_and_no_other() {
    on_ranks(3, |session| {
        let group = session.group(&[0, 1, 2]).unwrap();
        let before = group.all_reduce(vec![1; 100_000], SUM);
        let refused = group.broadcast(vec![7], if session.rank() == 1 { 3 } else { 0 });
        let after = group.broadcast(vec![7], 0);
        assert_eq!(before.wait().unwrap(), vec![3; 100_000]);
        for error in [refused.wait().unwrap_err(), after.wait().unwrap_err()] {
            assert_says(error, &["rank 1 refused broadcast", "root 3"]);
        }
        assert!(group.failure().is_some());
        for healthy in [session.world().clone(), session.group(&[0, 1, 2]).unwrap()] {
            assert_eq!(healthy.all_reduce(vec![1], SUM).wait().unwrap(), [3]);
        }
    });
}

#[test]
fn bad_arguments_are_refused_by_name() {
    on_ranks(2, |session| {
        let me = session.rank();
        let cases: [(Call, &str); 6] = [
            (
                |g, _| g.blocking().all_gather(&[1; 2], &mut [0; 3]),
                "output has 3 elements but needs 2",
            ),
            (
                |g, _| g.blocking().all_gather_uneven(&[1], &mut [0], &[1, 1]),
                "2 counts for 1 ranks",
            ),
            (|g, _| g.blocking().all_gather_uneven(&[1], &mut [0], &[usize::MAX]), "add up"),
            (|g, _| g.blocking().reduce_scatter(&[1], &mut [0; 2], SUM), "input has 1"),
            (|g, _| g.blocking().all_reduce(&mut [1.0], ReduceOp::Xor), "xor of f64"),
            (|g, _| g.blocking().send(&[1], 1, 0), "rank 1 is not in a group of 1"),
        ];
        for (call, reason) in cases {
            assert_says(call(&session.group(&[me]).unwrap(), false).unwrap_err(), &[reason]);
        }
        assert_says(session.group(&[me, 2]).unwrap_err(), &["rank 2 is not in a job of 2"]);
        assert_says(session.group(&[me, me]).unwrap_err(), &["listed twice"]);
        assert_says(session.group(&[1 - me]).unwrap_err(), &["only its members"]);
    });
}

#[test]
fn a_late_call_names_who_is_missing_and_gives_its_buffer_back() {
    on_ranks(3, |session| {
        let group = session.group(&[0, 1, 2]).unwrap();
        if session.rank() != 2 {
            let timeout = (session.rank() == 0).then_some(Duration::from_millis(300));
            let call = group.with_timeout(timeout).all_reduce(vec![1_u8; 9], SUM);
            let failed = call.recover();
            let failed = tokio::runtime::Runtime::new().unwrap().block_on(failed).unwrap_err();
            let Error::Timeout { rank: 0, waiting_for, .. } = &failed.error else {
                panic!("{failed:?}")
            };
            assert!(waiting_for.contains(&2));
            assert_eq!(failed.buffers.unwrap().len(), 9);
        }
        session.world().barrier().wait().unwrap();
        // Until the news comes, the absent rank could still finish the call with what the others sent.
        eventually("all ranks know", || group.failure().is_some());
        assert!(matches!(group.all_reduce(vec![1_u8; 9], SUM).wait(), Err(Error::Timeout { .. })));
    });
}

#[test]
fn a_queued_call_times_out_behind_one_with_no_deadline() {
    on_ranks(2, |session| {
        let group = session.group(&[0, 1]).unwrap();
        if session.rank() == 0 {
            let idle = group.with_timeout(None).barrier();
            let error = group.with_timeout(Duration::from_millis(20)).barrier().wait().unwrap_err();
            assert_says(&error, &["timed out on rank 0 after 20ms", "waiting for rank 1"]);
            assert_eq!(idle.wait(), Err(error));
        }
        session.world().barrier().wait().unwrap();
    });
}

#[test]
fn a_rank_that_returns_early_or_drops_the_group_fails_those_who_wait() {
    on_ranks(3, |session| {
        let group = session.group(&[0, 1, 2]).unwrap().with_timeout(None);
        if session.rank() == 1 {
            drop(group);
            return session.world().barrier().wait().unwrap();
        }
        let left = group.barrier().wait().unwrap_err();
        assert!(matches!(left, Error::RankLost { rank: 1, cause: Departure::Left, .. }), "{left}");
        session.world().barrier().wait().unwrap();
        let gone = session.world().with_timeout(None).receive(vec![0], 1, 0).wait().unwrap_err();
        assert!(matches!(gone, Error::RankLost { rank: 1, .. }), "{gone}");
    });
}

#[test]
fn a_panic_in_a_ranks_code_reaches_all_who_wait() {
    let (seen, outcome) = in_time(|| {
        let seen = std::sync::Mutex::new(Vec::new());
        let outcome = rankwise::run(&config(3), |session| {
            assert!(session.rank() != 2, "out of cheese");
            let error = session.world().with_timeout(None).barrier().wait().unwrap_err();
            seen.lock().unwrap().push(error);
            Ok::<_, Error>(())
        });
        (seen.into_inner().unwrap(), outcome)
    });
    assert_eq!(seen.len(), 2);
    for error in seen.into_iter().chain([outcome.unwrap_err()]) {
        assert_says(error, &["rank 2 panicked: out of cheese"]);
    }
}

#[test]
fn a_panic_in_a_task_on_the_arbiter_reaches_all_who_wait() {
    on_ranks(2, |session| {
        let error = match session.rank() {
            0 => session.world().with_timeout(None).barrier().wait(),
            _ => session.spawn(async || panic!("in a task")).wait(),
        };
        assert_says(error.unwrap_err(), &["rank 1 panicked: in a task"]);
    });
}

/// A group actor wakes its caller from inside its own code, so this makes the actor panic.
struct Explosive;

impl Wake for Explosive {
    fn wake(self: Arc<Self>) {
        panic!("in an actor");
    }
}

#[test]
fn a_panic_in_an_actor_reaches_all_who_wait() {
    let armed = Barrier::new(2);
    on_ranks(2, move |session| {
        let group = session.group(&[0, 1]).unwrap().with_timeout(None);
        if session.rank() == 0 {
            armed.wait();
        }
        let mut first = pin!(group.barrier());
        let second = group.barrier();
        if session.rank() == 1 {
            let waker = Waker::from(Arc::new(Explosive));
            assert!(first.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            armed.wait();
        }
        assert_says(second.wait().unwrap_err(), &["rank 1 panicked", "group actor"]);
        assert!(group.barrier().wait().is_err());
        session.world().barrier().wait().unwrap();
    });
}

#[test]
fn a_blocking_call_on_the_arbiter_is_an_error_and_not_a_deadlock() {
    on_ranks(2, |session| {
        let world = session.world().clone();
        if session.rank() == 0 {
            let outcome = session.spawn(async move || world.blocking().barrier()).wait().unwrap();
            assert_eq!(outcome, Err(Error::BlockingOnArbiter));
        } else {
            assert_says(world.barrier().wait().unwrap_err(), &["rank 0", "own arbiter"]);
        }
    });
}

#[test]
fn an_abort_gives_every_rank_its_reason() {
    on_ranks(2, |session| {
        if session.rank() == 1 {
            session.abort("the disk is full");
        } else {
            let error = session.world().barrier().wait().unwrap_err();
            assert_eq!(error.to_string(), "rank 1 aborted: the disk is full");
        }
    });
}
