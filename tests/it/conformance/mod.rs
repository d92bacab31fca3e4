//! The conformance suite. [`suite`] takes a session of any back end and any size.

mod checks;
mod oracle;

use checks::Case;
use oracle::Checked;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use rankwise::sim::Simulation;
use rankwise::{CollectiveCommunication, Config, Group, ReduceOp, Session, bf16, f16};

use crate::support::processes::{Process, role, start_job};
use crate::support::{config, in_time, over_tcp, with_config};

/// One function for each type, which checks the given operators and every movement.
const TYPES: [fn(&Case<'_>, &[ReduceOp]); 13] = [
    check::<f16>,
    check::<bf16>,
    check::<f32>,
    check::<f64>,
    check::<i8>,
    check::<i16>,
    check::<u16>,
    check::<u8>,
    check::<i32>,
    check::<u32>,
    check::<i64>,
    check::<u64>,
    check::<bool>,
];

fn check<T: Checked>(case: &Case<'_>, ops: &[ReduceOp]) {
    ops.iter().for_each(|&op| case.reductions::<T>(op));
    case.movements::<T>();
}

pub(crate) fn suite(session: &Session) {
    suite_in(session, false);
}

/// With `any_order`, sums and products of `f32` and `f64` may be rounded otherwise.
pub(crate) fn suite_in(session: &Session, any_order: bool) {
    let (world, ranks) = (session.world(), session.world_size());
    for (seed, len) in (0..).zip([0, 1, ranks - 1, 67]) {
        let counts: Vec<_> = (0..ranks).map(|rank| (len + 5 * rank) % (len + 2)).collect();
        let case =
            Case { group: world, seed, counts: &counts, root: seed as usize % ranks, any_order };
        TYPES.iter().for_each(|check| check(&case, ReduceOp::ALL));
    }
    large_messages(world, any_order);
    random_lengths_and_splits(session, any_order);
    rings(&world.with_communication(CollectiveCommunication::RING));
}

/// Past every size at which an algorithm or a transport changes its ways.
fn large_messages(group: &Group, any_order: bool) {
    let (len, ranks) = (150_001, group.size());
    let mut counts = vec![len / ranks; ranks];
    counts[ranks / 2] = len;
    let case = Case { group, seed: 4, counts: &counts, root: ranks - 1, any_order };
    check::<f64>(&case, &[ReduceOp::Sum]);
    case.reductions::<bf16>(ReduceOp::Average);
}

/// Every rank draws the same cases from the same seed.
fn random_lengths_and_splits(session: &Session, any_order: bool) {
    let (me, ranks) = (session.rank(), session.world_size());
    let length = prop_oneof![0..20_usize, 0..1100_usize, 1900..2200_usize, 0..9000_usize];
    let per_rank =
        prop::collection::vec((length, prop::option::weighted(0.9, 0..2_u64), -2..2_i64), ranks);
    let strategy = (any::<u64>(), 0..TYPES.len(), 0..ReduceOp::ALL.len(), per_rank);
    let mut runner = TestRunner::deterministic();
    for _ in 0..24 {
        let (seed, dtype, op, per_rank) = strategy.new_tree(&mut runner).unwrap().current();
        let (_, color, key) = per_rank[me];
        let split = session.world().blocking().split(color, key).unwrap();
        assert_eq!(split.is_some(), color.is_some());
        let Some(split) = split else { continue };

        let mut members: Vec<_> = (0..ranks).filter(|&rank| per_rank[rank].1 == color).collect();
        members.sort_by_key(|&rank| per_rank[rank].2);
        assert_eq!((split.members(), members[split.rank()]), (members.as_slice(), me));
        let group = if seed % 3 == 0 { session.group(&members).unwrap() } else { split };
        let counts: Vec<_> = members.iter().map(|&rank| per_rank[rank].0).collect();
        let case = Case {
            group: &group,
            seed,
            counts: &counts,
            root: seed as usize % members.len(),
            any_order,
        };
        TYPES[dtype](&case, &ReduceOp::ALL[op..=op]);
    }
}

/// A ring has its own order, which shows only in sums and products of f32 and f64.
fn rings(group: &Group) {
    for len in [0, 3, 1000, 40_000] {
        let counts: Vec<_> = (0..group.size()).map(|rank| len / (rank + 1)).collect();
        let case = Case { group, seed: len as u64, counts: &counts, root: 0, any_order: false };
        check::<i32>(&case, &[ReduceOp::Sum, ReduceOp::Average]);
        case.reductions::<f16>(ReduceOp::Sum);
        case.reductions::<f32>(ReduceOp::Max);

        let whole = |index: usize| (index % 100 + 2 * group.rank()) as f32;
        let average = group.all_reduce(Vec::from_iter((0..len).map(whole)), ReduceOp::Average);
        let expected = (0..len).map(|index| (index % 100 + group.size() - 1) as f32);
        assert!(average.wait().unwrap().into_iter().eq(expected));
    }
}

/// Small packs, so that lists are fused in part.
pub(crate) fn settings(ranks: usize) -> Config {
    let mut config = config(ranks);
    config.collective.bytes_per_pack = 10_000;
    config
}

#[test]
fn threads_conform_on_one_to_nine_ranks() {
    for ranks in 1..=9 {
        with_config(settings(ranks), |session| suite(&session));
    }
}

fn on_processes(sizes: impl Iterator<Item = usize>, config: Config) {
    if role().is_some() {
        with_config(config, |session| suite(&session));
    } else {
        sizes.flat_map(|ranks| start_job("conform", ranks)).for_each(Process::passes);
    }
}

#[test]
fn processes_conform_on_one_to_nine_ranks() {
    on_processes(1..=9, settings(1));
}

#[test]
fn processes_conform_without_single_copy() {
    let mut config = settings(1);
    config.cluster.single_copy = false;
    on_processes(2..=3, config);
}

#[test]
fn tcp_conforms_between_one_to_nine_threads() {
    for ranks in 1..=9 {
        with_config(over_tcp(settings(ranks)), |session| suite(&session));
    }
}

#[test]
fn tcp_conforms_between_processes() {
    on_processes(2..=3, over_tcp(settings(1)));
}

#[test]
fn the_simulator_conforms_on_one_to_nine_ranks() {
    for ranks in 1..=9 {
        let mut config = settings(ranks);
        config.sim.ranks_per_host = if ranks == 8 { 4 } else { 2 };
        let simulation = Simulation::from_config(&config).seed(ranks as u64);
        let report = in_time(move || simulation.run_blocking(|session| suite(&session))).unwrap();
        assert_eq!(report.results().count(), ranks);
    }
}
