//! Shards of named buffers.

use std::sync::Arc;
use std::time::Duration;

use rankwise::offload::Tier;
use rankwise::sync::Variable;
use rankwise::zero::{ElementWise, Footprint, Sharded, StepOf};
use rankwise::{CallKind, Error, Session, bf16, f16};

use super::{PLACEMENTS, ones};
use crate::support::random::Random;
use crate::support::{
    assert_says, cluster, config, in_time, on_ranks, over_tcp, settings, with_config,
};
use crate::sync::oracle::{Case, LR, assert_near};

/// Trains a random model at a random stage and placement, on the least budget, and checks each step
/// against the optimizer in `f64`. It returns the bits of the final weights.
pub(crate) fn check(session: &Session, seed: u64) -> Vec<u32> {
    let (rank, ranks, mut random) = (session.rank(), session.world_size(), Random(seed));
    let case = Case { steps: vec![3; ranks], ..Case::new(seed, ranks) };
    let tiers = ["params", "grads", "optimizer"]
        .map(|it| format!("offload.{it}={}", ["none", "cpu", "disk"][random.below(3)]));
    let mut config = settings(&format!(
        "zero.stage={} zero.keep_whole={} {}",
        seed % 4,
        random.below(40),
        tiers.join(" ")
    ));
    config.optimizer = case.optimizer.clone();
    let listed = Vec::from_iter((0..5).map(|index| (index + rank) % 5));
    let variables = Vec::from_iter(listed.iter().map(|&it| case.variables[it].clone()));
    let least = Footprint::new(&variables, ranks, &config).unwrap().least_budget as usize;
    config.offload.device_budget = Some(least + [0, 300, 10_000][random.below(3)]);
    let load = |index: usize, range: std::ops::Range<usize>| {
        assert!(
            config.zero.stage == 0 || range.len() <= variables[index].size().div_ceil(ranks) + 1
        );
        Ok::<_, Error>(case.first[listed[index]][range].to_vec())
    };
    let mut sharded = Sharded::new(session.world(), &variables, &config, load).unwrap();
    let (own, mut bits) = (|variable: usize| (variable + 5 - rank % 5) % 5, Vec::new());
    for (step, (norm, weights)) in case.expected().into_iter().enumerate() {
        // Two micro-batches have half of each gradient.
        for is_last in [false, true] {
            for variable in (0..5).rev() {
                sharded.values(own(variable)).unwrap();
                if let Some((rows, values)) = case.gradient(step, rank, variable) {
                    let halves = Vec::from_iter(values.iter().map(|value| value / 2.0));
                    sharded.add_rows(own(variable), &rows, &halves).unwrap();
                }
                if is_last || config.zero.stage >= 2 {
                    sharded.ready(own(variable)).unwrap();
                }
            }
            if !is_last {
                sharded.next_micro_batch().unwrap();
            }
        }
        assert_near(seed, &[sharded.step(LR).unwrap().grad_norm as f32], &[norm]);
        for (variable, expected) in weights.iter().enumerate() {
            let masters = sharded.master_weights(own(variable)).unwrap();
            assert_near(seed, &masters, expected);
            assert!(step < 2 || *sharded.values(own(variable)).unwrap() == masters);
            bits.extend(masters.iter().map(|value| value.to_bits()));
        }
    }
    bits
}

#[test]
fn any_stage_and_placement_gives_the_dense_mean_however_late_the_copies_are() {
    let cases = |session: Session| Vec::from_iter((0..60).map(|seed| check(&session, seed)));
    for ranks in [1, 2, 3] {
        let in_memory = with_config(config(ranks), cases);
        assert!(with_config(over_tcp(config(ranks)), cases) == in_memory);
        let simulation = cluster(&format!("cluster.world_size = {ranks}\nsim.jitter = '1ms'"));
        let report = in_time(move || simulation.run_blocking(cases)).unwrap();
        assert!(report.results().map(|(_, bits)| bits).eq(&in_memory));
    }
}

#[test]
fn shards_and_whole_variables_are_clipped_by_one_norm_and_micro_batches_add_up() {
    on_ranks(2, |session| {
        for (stage, placement) in (0..4).flat_map(|stage| PLACEMENTS.map(|it| (stage, it))) {
            let variables = [
                Variable::dense("sharded", [4]),
                Variable::dense("whole", [1]),
                Variable::dense("frozen", [4]).frozen(),
            ];
            let overrides = format!("zero.stage={stage} {placement} zero.keep_whole=4");
            let mut sharded =
                ones(&session, &variables, &format!("{overrides} optimizer.clip_norm=1")).unwrap();
            for (variable, gradient) in
                [&[3.0, 0.0, 0.0, 0.0][..], &[4.0], &[9.0; 4]].into_iter().enumerate()
            {
                sharded.add(variable, gradient).unwrap();
            }
            assert_eq!(sharded.step(1.0).unwrap().grad_norm, 5.0);
            let all = [0, 1, 2].map(|it| sharded.values(it).unwrap().to_vec()).concat();
            assert_near(0, &all, &[0.4, 1.0, 1.0, 1.0, 0.2, 1.0, 1.0, 1.0, 1.0]);

            let mut sharded = ones(&session, &variables, &overrides).unwrap();
            for micro_batch in [1.0, 2.0, 3.0] {
                sharded.add(0, &[micro_batch; 4]).unwrap();
                sharded.next_micro_batch().unwrap();
            }
            sharded.step(1.0).unwrap();
            assert_eq!(*sharded.values(0).unwrap(), [1.0 - 6.0; 4]);
        }
    });
}

#[test]
fn a_layer_that_one_rank_runs_more_often_is_a_named_error() {
    on_ranks(2, |session| {
        let mut sharded = ones(&session, &[Variable::dense("layer", [8])], "zero.stage=3").unwrap();
        let mut step = || {
            (0..2 * [1, 3][session.rank()]).try_for_each(|_| sharded.values(0).map(drop))?;
            sharded.add(0, &[1.0; 8])?;
            sharded.step(1.0)
        };
        let error = step().unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        session.world().blocking().barrier().unwrap();
    });
}

#[test]
fn a_whole_variable_that_one_rank_uses_holds_up_no_gather_on_the_least_budget() {
    on_ranks(2, |session| {
        let variables = [layers(12, 100), vec![Variable::dense("rare", [1])]].concat();
        let overrides = "zero.stage=3 zero.keep_whole=4";
        let least =
            Footprint::new(&variables, 2, &settings(&format!("optimizer.kind=sgd {overrides}")))
                .unwrap()
                .least_budget;
        let mut sharded =
            ones(&session, &variables, &format!("{overrides} offload.device_budget={least}"))
                .unwrap();
        if session.rank() == 0 {
            sharded.ready(12).unwrap();
        }
        for layer in (0..12).rev() {
            sharded.values(layer).unwrap();
            sharded.add(layer, &[1.0; 100]).and_then(|()| sharded.ready(layer)).unwrap();
        }
        if session.rank() == 1 {
            sharded.add(12, &[8.0]).unwrap();
        }
        sharded.step(1.0).unwrap();
        assert_eq!(*sharded.values(12).unwrap(), [-3.0]);
    });
}

#[test]
fn narrow_copies_halve_the_bytes_over_f32_masters_and_a_bad_step_is_skipped_by_all() {
    on_ranks(2, |session| {
        let round: [fn(f32) -> f32; 3] =
            [|it| it, |it| bf16::from_f32(it).into(), |it| f16::from_f32(it).into()];
        for (stage, (dtype, round)) in [1, 3].into_iter().flat_map(|it| {
            ["f32", "bf16", "f16"].into_iter().zip(round).map(move |pair| (it, pair))
        }) {
            let overrides =
                format!("zero.stage={stage} zero.param_dtype={dtype} offload.optimizer=disk");
            let mut sharded =
                ones(&session, &[Variable::dense("w", [10_000])], &overrides).unwrap();
            let gathered = || {
                session.stats().wait().unwrap().total().groups["parameters"]
                    .get(&CallKind::AllGather)
                    .map_or(0, |it| it.sent_bytes)
            };
            let (before, mut master) = (gathered(), 1_f32);
            // Each step is too small for either narrow type.
            for _ in 0..40 {
                sharded.add(0, &[1.0; 10_000]).unwrap();
                sharded.step(2_f64.powi(-13)).unwrap();
                master -= 2_f32.powi(-13);
                assert_eq!(*sharded.values(0).unwrap(), [round(master); 10_000]);
            }
            assert_eq!((gathered() - before) / 40, if dtype == "f32" { 20_000 } else { 10_000 });
            sharded.add_rows(0, &[0], &[[1.0, f32::INFINITY][session.rank()]]).unwrap();
            assert!(!sharded.step(1.0).unwrap().grad_norm.is_finite());
            sharded.add(0, &[0.0; 10_000]).unwrap();
            assert_eq!(sharded.step(1.0).unwrap().grad_norm, 0.0);
            assert_eq!(sharded.master_weights(0).unwrap(), [master; 10_000]);
        }
    });
}

/// Adagrad.
pub(super) struct OwnOptimizer;

impl ElementWise for OwnOptimizer {
    fn moments(&self) -> usize {
        1
    }

    fn update(
        &self,
        step: StepOf<'_>,
        weights: &mut [f32],
        gradient: &[f32],
        moments: &mut [&mut [f32]],
    ) {
        for ((weight, gradient), squares) in weights.iter_mut().zip(gradient).zip(&mut *moments[0])
        {
            *squares += gradient * gradient;
            *weight -= step.lr as f32 * gradient / (squares.sqrt() + 1e-3);
        }
    }
}

#[test]
fn a_users_optimizer_gets_the_mean_gradient_and_keeps_its_moments() {
    on_ranks(3, |session| {
        let (config, variables) =
            (settings("zero.stage=2 offload.optimizer=disk"), [Variable::dense("w", [7])]);
        let load = |_, range: std::ops::Range<usize>| Ok::<_, Error>(vec![0.0; range.len()]);
        let mut sharded = Sharded::with_optimizer(
            session.world(),
            &variables,
            &config,
            Arc::new(OwnOptimizer),
            load,
        )
        .unwrap();
        for (mean, lr) in [(3.0, 1.0), (4.0, 10.0)] {
            sharded.add(0, &[mean * session.rank() as f32; 7]).unwrap();
            sharded.step(lr).unwrap();
        }
        assert_near(0, &sharded.values(0).unwrap(), &[-3.0 / 3.001 - 40.0 / 5.001; 7]);
    });
}

fn layers(count: usize, len: usize) -> Vec<Variable> {
    (0..count).map(|layer| Variable::dense(format!("layer {layer}"), [len])).collect()
}

/// Forward and backward over all layers, each of which computes for `time`.
fn run_step(session: &Session, sharded: &mut Sharded, time: Duration) {
    let count = sharded.variables().len();
    for (layer, is_backward) in
        (0..count).map(|it| (it, false)).chain((0..count).rev().map(|it| (it, true)))
    {
        let weights = sharded.values(layer).unwrap();
        session.charge(time).wait().unwrap();
        if is_backward {
            sharded.add(layer, &weights).unwrap();
            sharded.ready(layer).unwrap();
        }
    }
    sharded.step(0.1).unwrap();
}

#[test]
fn the_budget_is_a_hard_limit_and_one_too_small_is_refused_with_the_size_needed() {
    on_ranks(2, |session| {
        let (variables, overrides) = (layers(40, 1000), format!("zero.stage=3 {}", PLACEMENTS[1]));
        let least =
            Footprint::new(&variables, 2, &settings(&format!("zero.keep_whole=0 {overrides}")))
                .unwrap()
                .least_budget;
        assert!(least < 40 * 4000 / 5, "{least}");
        let with_budget = |bytes| {
            ones(&session, &variables, &format!("{overrides} offload.device_budget={bytes}"))
        };
        assert_says(
            with_budget(least - 1).unwrap_err(),
            &["offload.device_budget", &format!("needs {least}")],
        );

        let mut sharded = with_budget(least + 7000).unwrap();
        (0..3).for_each(|_| run_step(&session, &mut sharded, Duration::ZERO));
        assert_near(0, &sharded.master_weights(39).unwrap(), &[0.729; 1000]);
        let stats = session.stats().wait().unwrap().total().offload;
        assert!(
            stats.peak_bytes[&Tier::Device] <= least + 7000
                && stats.peak_bytes[&Tier::Cpu] >= 40 * 4000
        );
        assert_eq!((stats.prefetch_hits, stats.prefetch_misses), (2 * 79, 80 + 2));

        let held = (0..40).map(|layer| sharded.values(layer)).collect::<Result<Vec<_>, _>>();
        assert_says(held.unwrap_err(), &["offload.device_budget"]);
        session.world().blocking().barrier().unwrap();
    });
}

#[test]
fn prefetching_hides_copies_that_are_as_slow_as_compute() {
    // A rank's shard of a layer is 40,000 bytes, which takes as long as the layer computes: 1 ms.
    let hidden = |prefetch: &'static str| {
        let body = move |session: Session| {
            let overrides = format!(
                "zero.stage=3 {} sim.copy_bandwidth=40MB/s zero.prefetch={prefetch}",
                PLACEMENTS[1]
            );
            let mut sharded = ones(&session, &layers(12, 20_000), &overrides).unwrap();
            let times = [(); 3].map(|()| {
                run_step(&session, &mut sharded, Duration::from_millis(1));
                let stats = session.stats().wait().unwrap().total();
                (
                    stats.offload.stall_time,
                    stats.transfers.values().map(|it| it.time).sum::<Duration>(),
                )
            });
            let (stalled, copying) = (times[2].0 - times[0].0, times[2].1 - times[0].1);
            assert_eq!(copying, Duration::from_millis(2 * (24 + 12)));
            1.0 - stalled.as_secs_f64() / copying.as_secs_f64()
        };
        let report = in_time(move || cluster("cluster.world_size = 2").run_blocking(body)).unwrap();
        report.results().map(|(_, hidden)| *hidden).fold(1.0, f64::min)
    };
    assert!(hidden("none") > 0.85 && hidden("0") < 0.35, "{} and {}", hidden("none"), hidden("0"));
}

#[test]
fn ranks_with_other_settings_or_no_disk_are_all_told() {
    on_ranks(2, |session| {
        for (odd, said) in [
            ("zero.stage=2", &["settings", "stage: 3", "stage: 2"][..]),
            (
                "zero.stage=3 offload.grads=disk offload.dir=/dev/null/x",
                &["offload.dir", "/dev/null/x"],
            ),
        ] {
            assert_says(
                ones(&session, &layers(2, 9), ["zero.stage=3", odd][session.rank()]).unwrap_err(),
                said,
            );
        }
    });
}

#[test]
fn groups_of_shards_start_alike_gather_within_themselves_and_fail_together() {
    on_ranks(4, |session| {
        let config =
            settings("optimizer.kind=sgd zero.keep_whole=0 zero.stage=3 zero.shard_size=2");
        let own = |_, range: std::ops::Range<usize>| {
            Ok::<_, rankwise::Error>(vec![session.rank() as f32; range.len()])
        };
        let variables = [Variable::dense("w", [4]), Variable::dense("frozen", [4]).frozen()];
        let mut sharded = Sharded::new(session.world(), &variables, &config, own).unwrap();
        sharded.add(0, &[session.rank() as f32, 0.0, 0.0, 2.0]).unwrap();
        assert_eq!(sharded.step(1.0).unwrap().grad_norm, 2.5);
        assert_eq!(sharded.values(0).unwrap()[..], [-1.5, 0.0, 1.0, -1.0]);
        assert_eq!(sharded.master_weights(1).unwrap(), [0.0, 0.0, 1.0, 1.0]);
        // The second group gathers once more than the first.
        if session.rank() >= 2 {
            sharded.values(0).unwrap();
        }
        session.world().blocking().barrier().unwrap();
        match session.rank() {
            3 => sharded.abort("it gave up"),
            _ => assert_says(sharded.step(1.0).unwrap_err(), &["rank 3", "it gave up"]),
        }
    });
}
