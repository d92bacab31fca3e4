//! Serde values and the user's own buffers.

use std::collections::BTreeMap;
use std::sync::Arc;

use rankwise::sim::Fault;
use rankwise::{Error, ForeignBuffer, ForeignInput, ReduceOp};

use super::{SECOND, job};
use crate::support::{assert_says, on_ranks, settings, simulate, with_config};

#[test]
fn values_of_any_size_keep_their_order_among_other_calls_even_if_dropped() {
    on_ranks(3, |session| {
        let (world, rank) = (session.world(), session.rank());
        let own = |rank: usize| {
            BTreeMap::from([(format!("rank {rank}"), vec![rank as f32; 70_000 * rank])])
        };
        let broadcast = world.broadcast_object((rank == 2).then(|| own(2)).as_ref(), 2);
        let dropped = world.all_gather_object(&"dropped on rank 0".to_owned());
        let dropped = (rank > 0).then_some(dropped);
        let sum = world.all_reduce(vec![1], ReduceOp::Sum);
        let (gathered, all) =
            (world.gather_object(&own(rank), 1), world.all_gather_object(&own(rank)));
        assert_eq!(all.wait().unwrap(), [0, 1, 2].map(own));
        assert_eq!(gathered.wait().unwrap(), Vec::from_iter((0..3).filter(|_| rank == 1).map(own)));
        assert_eq!((broadcast.wait(), sum.wait()), (Ok(own(2)), Ok(vec![3])));
        dropped.into_iter().for_each(|it| assert_eq!(it.wait().unwrap().len(), 3));
        let last = world.all_gather_object(&());
        session.shutdown().wait().unwrap();
        assert_eq!(last.wait(), Ok(vec![(); 3]));
    });
}

#[test]
fn a_value_that_is_too_large_missing_or_of_another_type_or_call_is_named_on_all_ranks() {
    with_config(settings("cluster.world_size=2 collective.max_object_bytes=100"), |session| {
        let (rank, groups) = (session.rank(), [(); 5].map(|()| session.group(&[0, 1]).unwrap()));
        let large = groups[0].all_gather_object(&"x".repeat(200 * rank)).wait();
        assert_says(large.unwrap_err(), &["rank 1", "collective.max_object_bytes is 100"]);
        assert_says(
            groups[1].broadcast_object::<u8>(None, 0).wait().unwrap_err(),
            &["root has given none"],
        );
        assert_says(
            groups[2].broadcast_object(Some(&1_u8), rank).wait().unwrap_err(),
            &["broadcast of objects, root 1"],
        );
        assert_says(
            groups[3].gather_object(&1_u8, 2).wait().unwrap_err(),
            &["not in a group of 2"],
        );
        if rank == 0 {
            let _ = groups[4].send_object("text", 1, 0).wait();
        } else {
            assert_says(
                groups[4].receive_object::<u32>(0, 0).wait().unwrap_err(),
                &["it is no u32"],
            );
        }
        session.world().blocking().barrier().unwrap();
    });
}

#[test]
fn a_receive_from_any_rank_takes_each_ranks_objects_in_order_until_all_have_gone() {
    for seed in 0..20 {
        let report = simulate(job(4, seed).fault(Fault::crash(3).at(SECOND)), async |session| {
            let (world, rank) = (session.world(), session.rank());
            if rank > 0 {
                session.sleep((rank as u32 - 1) * 2 * SECOND).await.unwrap();
                let sends = [(5, 1), (6, 2), (5, 3)]
                    .map(|(tag, len)| world.send_object(&vec![rank; len], 0, tag));
                futures_util::future::try_join_all(sends).await.unwrap();
                return;
            }
            for rank in [1, 2] {
                let [first, second] =
                    [(); 2].map(|()| world.receive_object_from_any::<Vec<usize>>(5));
                assert_eq!(
                    (second.await, first.await),
                    (Ok((rank, vec![rank; 3])), Ok((rank, vec![rank])))
                );
                assert_eq!(world.receive_object(rank, 6).await, Ok(vec![rank; 2]));
            }
            assert!(matches!(
                world.receive_object_from_any::<()>(5).await,
                Err(Error::RankLost { .. })
            ));
        });
        assert!(report.time < 3 * SECOND);
    }
}

#[test]
fn a_receive_of_an_object_times_out_and_a_rank_can_send_itself_one() {
    simulate(job(2, 1), async |session| {
        let (world, rank) = (session.world().with_timeout(SECOND), session.rank());
        let sent = world.send_object(&rank, rank, 0);
        assert_eq!((world.receive_object(rank, 0).await, sent.await), (Ok(rank), Ok(())));
        assert!(matches!(
            world.receive_object::<()>(1 - rank, 0).await,
            Err(Error::Timeout { .. })
        ));
    });
}

#[test]
fn async_calls_take_the_users_own_owners_and_shared_inputs() {
    on_ranks(2, |session| {
        let (world, rank) = (session.world(), session.rank());
        let sums = world.all_reduce(ForeignBuffer::new([rank as i16, -300]), ReduceOp::Sum);
        assert_eq!(sums.wait().unwrap().into_inner(), [1, -600]);
        let shared = Arc::<[u16]>::from([rank as u16 + 60_000]);
        for call in [(); 2].map(|()| world.all_gather(shared.clone(), vec![0; 2])) {
            assert_eq!(call.wait().unwrap().1, [60_000, 60_001]);
        }
        let sent = world.send(ForeignInput::<_, u8>::new(format!("from {rank}")), 1 - rank, 0);
        assert_eq!(
            world.receive(vec![0_u8; 6], 1 - rank, 0).wait().unwrap(),
            format!("from {}", 1 - rank).as_bytes()
        );
        assert_eq!(sent.wait().unwrap().into_inner(), format!("from {rank}"));
    });
}
