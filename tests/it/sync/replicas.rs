//! Replicas on named buffers.

use rankwise::sync::{
    AllReduceSynchronizer, Builder, Gradients, Node, PSSynchronizer, Replica, Strategy,
    Synchronizer, Variable,
};
use rankwise::{CallKind, CollectiveCommunication, Error};

use super::{asynchronous, sgd, stale, zeros};
use crate::support::{assert_says, config, eventually, on_ranks, with_config};

fn each_mode() -> [Strategy; 4] {
    let served = [PSSynchronizer::on_rank(0), stale(0, 1), asynchronous(0)].map(Strategy::uniform);
    let [lockstep, bounded, free] = served;
    [Strategy::default(), lockstep, bounded, free]
}

#[test]
fn shards_and_a_replicated_variable_are_clipped_by_one_norm() {
    on_ranks(2, |session| {
        let shards = [0, 1].map(|rank| PSSynchronizer::on_rank(rank).into());
        let mut strategy = Strategy::default();
        strategy.node_config.push(Node::partitioned("sharded", "2", shards));
        let mut clipping = sgd();
        clipping.clip_norm = 1.0;
        let variables = [
            (Variable::dense("sharded", [2]), vec![0.0; 2]),
            (Variable::dense("replicated", [1]), vec![0.0]),
        ];
        let mut replica = Replica::new(session.world(), variables, &strategy, &clipping).unwrap();
        replica.add(0, &[3.0, 0.0]).unwrap();
        replica.add(1, &[4.0]).unwrap();
        assert_eq!(replica.step(1.0).unwrap().grad_norm, 5.0);
        let moved = [replica.values(0).unwrap(), replica.values(1).unwrap()].concat();
        assert!(
            moved.iter().zip([-0.6, 0.0, -0.8]).all(|(a, e)| (a - e).abs() < 1e-6),
            "{moved:?}"
        );
        replica.leave().unwrap();
    });
}

#[test]
fn a_worker_with_three_batches_leaves_and_serves_one_with_five() {
    on_ranks(2, |session| {
        // A shared update is the mean of the two, and otherwise each is one of its own.
        for (strategy, updates) in each_mode().into_iter().zip([5.0, 5.0, 8.0, 8.0]) {
            let variables = ["both", "one", "none"].map(|name| Variable::dense(name, [1]));
            let mut replica = zeros(&session, &variables, &strategy);
            for step in 0..[3, 5][session.rank()] {
                for micro_batch in [1.0, 2.0, 3.0] {
                    replica.add(0, &[micro_batch]).unwrap();
                }
                if (session.rank(), step) == (0, 0) {
                    replica.add(1, &[8.0]).unwrap();
                }
                replica.step(1.0).unwrap();
            }
            replica.leave().unwrap();
            let once = if updates == 5.0 { -4.0 } else { -8.0 };
            assert_eq!(
                [0, 1, 2].map(|it| replica.values(it).unwrap()[0]),
                [-6.0 * updates, once, 0.0]
            );
            assert_says(replica.step(1.0).unwrap_err(), &["has left"]);
        }
    });
}

#[test]
fn a_gradient_that_is_not_finite_is_reported_and_not_applied() {
    on_ranks(2, |session| {
        for (mode, strategy) in each_mode().into_iter().enumerate() {
            let mut replica = zeros(&session, &[Variable::dense("w", [2])], &strategy);
            replica.add(0, &[[1.0, 1.0], [f32::NAN, 1.0]][session.rank()]).unwrap();
            let is_shared = mode < 2;
            assert_eq!(
                replica.step(1.0).unwrap().grad_norm.is_nan(),
                is_shared || session.rank() == 1
            );
            replica.leave().unwrap();
            assert_eq!(replica.values(0).unwrap(), [if is_shared { 0.0 } else { -1.0 }; 2]);
        }
    });
}

#[test]
fn a_group_is_one_call_that_starts_when_its_gradients_are_ready() {
    on_ranks(2, |session| {
        let in_group =
            |name, group| Node::new(name, AllReduceSynchronizer { group, ..Default::default() });
        let strategy = Strategy::new(vec![
            in_group("a", 7),
            in_group("b", 0),
            in_group("c", 7),
            in_group("d", 0),
        ]);
        let variables = ["a", "b", "c", "d"].map(|name| Variable::dense(name, [1000]));
        let mut gradients = Gradients::new(session.world(), &variables, &strategy).unwrap();
        let reduced = || session.stats().wait().unwrap().total().calls(CallKind::AllReduce).bytes;
        for variable in [3, 2, 1] {
            gradients.add(variable, &[1.0; 1000]).unwrap();
            gradients.ready(variable);
        }
        eventually("group 0 is reduced", || gradients.finished_buckets() == 1);
        assert_eq!(reduced(), 8000);
        gradients.finish().unwrap();
        assert_eq!(gradients.finished_buckets(), 2);
    });
}

#[test]
fn an_empty_variable_in_parts_holds_up_no_bucket() {
    on_ranks(2, |session| {
        let parts =
            [0, 1].map(|group| AllReduceSynchronizer { group, ..Default::default() }.into());
        let mut strategy = Strategy::default();
        strategy.node_config.push(Node::partitioned("empty", "1,2", parts));
        let mut replica = zeros(
            &session,
            &[Variable::dense("w", [1]), Variable::dense("empty", [0, 4])],
            &strategy,
        );
        replica.add(0, &[[1.0, 3.0][session.rank()]]).unwrap();
        replica.step(1.0).unwrap();
        assert_eq!(replica.values(0).unwrap(), [-2.0]);
        replica.ready(99);
        replica.leave().unwrap();
    });
}

#[test]
fn the_error_that_drops_a_replica_is_the_one_that_is_returned() {
    let outcome = crate::support::in_time(|| {
        rankwise::run(
            &config(3),
            |session| -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
                let mut replica = zeros(&session, &[Variable::dense("w", [1])], &each_mode()[1]);
                if session.rank() == 1 {
                    return Err("no more data".into());
                }
                Ok(replica.step(1.0).map(drop)?)
            },
        )
    });
    assert_says(outcome.unwrap_err(), &["no more data"]);
}

#[test]
fn only_touched_rows_travel() {
    on_ranks(3, |session| {
        let served = |rank| Synchronizer::from(PSSynchronizer::on_rank(rank));
        let in_parts =
            Strategy::new(vec![Node::partitioned("table", "3,1", [1, 2, 1].map(served))]);
        for strategy in [Strategy::default(), Strategy::uniform(served(1)), in_parts] {
            let mut replica =
                zeros(&session, &[Variable::sparse("table", [100_000, 2])], &strategy);
            let sent = || {
                let stats = session.stats().wait().unwrap().total();
                stats.rows().map(|(.., calls)| calls.received_bytes).sum::<u64>()
            };
            let (before, own) = (sent(), 40_000 * session.rank());
            replica.add_rows(0, &[7, own, 7], &[3.0, 0.0, 6.0, 6.0, 0.0, 9.0]).unwrap();
            replica.step(1.0).unwrap();
            assert_eq!(
                replica.rows(0, &[80_000, 7, 8, 7]).unwrap(),
                [-2.0, -2.0, -3.0, -9.0, 0.0, 0.0, -3.0, -9.0]
            );
            replica.leave_keeping(&[]).unwrap();
            assert!(sent() - before < 20_000, "{} of 800,000 bytes", sent() - before);
        }
    });
}

#[test]
fn gradients_come_whole_or_as_rows_from_any_parts() {
    on_ranks(2, |session| {
        let specs = [CollectiveCommunication::AUTO, CollectiveCommunication::RING];
        let parts = specs.map(|spec| AllReduceSynchronizer { spec, ..Default::default() }.into());
        for partitioner in ["2,1", "1,2"] {
            let strategy = Strategy::new(vec![Node::partitioned("*", partitioner, parts.clone())]);
            let mut gradients =
                Gradients::new(session.world(), &[Variable::sparse("t", [3, 3])], &strategy)
                    .unwrap();
            match session.rank() {
                0 => gradients.add_rows(0, &[2, 2], &[1.0, 2.0, 3.0, 1.0, 2.0, 3.0]),
                _ => gradients.add(0, &[0.0, 8.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 2.0]),
            }
            .unwrap();
            gradients.finish().unwrap();
            assert_eq!(
                gradients.get_rows(0).unwrap(),
                (vec![0, 2], vec![0.0, 4.0, 0.0, 1.0, 2.0, 4.0])
            );
            assert_eq!(gradients.get(0).unwrap(), [0.0, 4.0, 0.0, 0.0, 0.0, 0.0, 1.0, 2.0, 4.0]);
        }
        let served = Strategy::uniform(PSSynchronizer::on_rank(0));
        let refused = Gradients::new(session.world(), &[Variable::dense("w", [1])], &served);
        assert_says(refused.unwrap_err(), &["\"w\"", "Replica"]);
    });
}

#[test]
fn a_builder_takes_the_order_of_rank_zero() {
    let built = on_ranks(2, |session| {
        let variables =
            [["a", "b"], ["b", "a"]][session.rank()].map(|name| Variable::dense(name, [4]));
        let mut sync = rankwise::config::SyncConfig::from(Builder::PSLoadBalancing);
        sync.servers = vec![1, 0];
        Strategy::for_group(&sync, &variables, session.world()).unwrap()
    });
    assert_eq!(built[0], built[1]);
    assert_eq!(built[1].node_config[0], Node::new("a:0", PSSynchronizer::on_rank(1)));
}

#[test]
fn ranks_that_disagree_are_all_told() {
    on_ranks(3, |session| {
        let (is_odd, variable) = (session.rank() == 2, Variable::dense("w", [2]));
        let served = Strategy::uniform(PSSynchronizer::on_rank(1));
        let mut clipping = sgd();
        clipping.clip_norm = 2.0;
        for (strategy, optimizer, len, said) in [
            (
                Strategy::default(),
                sgd(),
                2,
                &["strategy of variable \"w\"", "server on rank 1", "rank 2 has all-reduce"][..],
            ),
            (Strategy::new(Vec::new()), sgd(), 2, &["\"w\"", "missing"]),
            (served.clone(), clipping, 2, &["optimizer", "clip_norm 2"]),
            (served.clone(), sgd(), 3, &["rank 2", "\"w\" has 3 values"]),
        ] {
            let (strategy, optimizer, len) =
                if is_odd { (strategy, optimizer, len) } else { (served.clone(), sgd(), 2) };
            let replica = Replica::new(
                session.world(),
                [(variable.clone(), vec![0.0; len])],
                &strategy,
                &optimizer,
            );
            assert_says(replica.unwrap_err(), said);
        }
        for strategy in [served, Strategy::default()] {
            let mut replica = zeros(&session, std::slice::from_ref(&variable), &strategy);
            let error = replica.step(if is_odd { 0.5 } else { 1.0 }).unwrap_err();
            assert_says(error, &["learning rate of step 1", "rank 2 has 0.5"]);
            session.world().blocking().barrier().unwrap();
        }
    });
}

#[test]
fn a_bad_call_is_refused_and_changes_nothing() {
    let mut settings = config(1);
    settings.collective.reproducible = true;
    with_config(settings, |session| {
        let variables = [Variable::sparse("table", [4, 2])];
        let mut replica =
            zeros(&session, &variables, &Strategy::uniform(PSSynchronizer::on_rank(0)));
        assert_says(replica.add(0, &[1.0]).unwrap_err(), &["\"table\" needs 8 values, not 1"]);
        assert_says(replica.add_rows(0, &[4], &[1.0; 2]).unwrap_err(), &["\"table\"", "no row 4"]);
        assert_says(replica.add_rows(0, &[1], &[1.0]).unwrap_err(), &["needs 2 values"]);
        assert_says(replica.rows(0, &[9]).unwrap_err(), &["no row 9"]);
        assert_says(replica.values(1).unwrap_err(), &["no variable 1"]);
        replica.add_rows(0, &[1], &[1.0; 2]).unwrap();
        assert_says(replica.step(f64::NAN).unwrap_err(), &["learning rate"]);
        assert_says(replica.leave().unwrap_err(), &["no step has taken"]);
        let on_arbiter = session.spawn(async move || (replica.step(1.0), replica));
        let (refused, mut replica) = on_arbiter.wait().unwrap();
        assert_eq!(refused, Err(Error::BlockingOnArbiter));
        replica.step(1.0).unwrap();
        assert_eq!(replica.rows(0, &[1]).unwrap(), [-1.0; 2]);
        replica.leave_keeping(&[]).unwrap();
        assert_says(replica.values(0).unwrap_err(), &["without keeping \"table\""]);

        let ring =
            AllReduceSynchronizer { spec: CollectiveCommunication::RING, ..Default::default() };
        let refused = Gradients::new(session.world(), &variables, &Strategy::uniform(ring));
        assert_says(refused.unwrap_err(), &["\"table\"", "collective.reproducible"]);
    });
}
