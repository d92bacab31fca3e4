//! A user's own model, on its way to other ranks.

use std::ops::Range;
use std::sync::Arc;

use rankwise::elastic::Snapshot;
use rankwise::membership::Membership;
use rankwise::sim::{Fault, Simulation};
use rankwise::sync::{PSSynchronizer, Replica, Strategy, Variable};
use rankwise::zero::{ElementWise, Sharded, StepOf};
use rankwise::{Config, Error, Group, Result};

use crate::support::{assert_says, in_time, settings, with_config};

const STEPS: u64 = 6;

/// Its result is exact, and depends on the moment and on the count of updates.
struct Momentum;

impl ElementWise for Momentum {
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
        for ((weight, gradient), moment) in weights.iter_mut().zip(gradient).zip(&mut *moments[0]) {
            *moment += gradient.round();
            *weight += *moment * step.number as f32;
        }
    }
}

fn sharded(group: &Group, config: &Config) -> Result<Sharded> {
    let variables = [
        Variable::dense("odd", [11]),
        Variable::dense("frozen", [5]).frozen(),
        Variable::dense("tiny", [1]),
    ];
    let first = |_, range: Range<usize>| Ok::<_, Error>(range.map(|it| it as f32).collect());
    Sharded::with_optimizer(group, &variables, config, Arc::new(Momentum), first)
}

fn step(model: &mut Sharded, number: u64) -> Result<()> {
    model.add(0, &Vec::from_iter((0..11).map(|it| (it * number) as f32)))?;
    // A variable with no gradient is not updated, and its count stays behind.
    if number.is_multiple_of(2) {
        model.add(2, &[1.0])?;
    }
    model.step(1.0).map(drop)
}

fn weights(model: &mut Sharded) -> Result<Vec<f32>> {
    (0..3).map(|it| model.master_weights(it)).collect::<Result<Vec<_>>>().map(|it| it.concat())
}

/// After step `n`, the first variable's moment is its index times the sum of the steps' numbers.
fn expected() -> Vec<f32> {
    let factor = 1 + (1..=STEPS).map(|n| n * n * (n + 1) / 2).sum::<u64>();
    let all = (0..11).map(|it| it * factor).chain(0..5).chain([1 + 4 + 9]);
    all.map(|it| it as f32).collect()
}

#[test]
fn shards_and_a_users_optimizer_outlive_a_loss_at_any_call_and_seed_a_newcomer() {
    for (stage, call) in
        [1, 3].into_iter().flat_map(|stage| (50..90).map(move |call| (stage, call)))
    {
        let own =
            "cluster.world_size=3 elastic.min_ranks=2 zero.keep_whole=0 optimizer.clip_norm=0";
        let config = settings(&format!("{own} zero.stage={stage}"));
        let job =
            Simulation::from_config(&config).fault(Fault::restart(call % 3).at_call(call + 30));
        let rank = move |session: rankwise::Session| -> Result<Vec<f32>> {
            let (_membership, mut view) = Membership::start(&session)?;
            let mut snapshot = (session.rank() > 2).then(Snapshot::default);
            loop {
                let mut model = None;
                let trained = sharded(view.group(), &config).and_then(|new| {
                    let done = match &mut snapshot {
                        Some(snapshot) => snapshot
                            .restore(&mut *model.insert(new))
                            .inspect_err(|_| model = None)?,
                        None => model.replace(new).map_or(0, |_| 0),
                    };
                    let model = model.as_mut().unwrap();
                    (done + 1..=STEPS).try_for_each(|number| step(model, number))?;
                    weights(model)
                });
                match trained {
                    // Only a job that has its newcomer ends.
                    Ok(weights) if view.group().members().contains(&3) => return Ok(weights),
                    Ok(_) => {}
                    Err(error) => view.group().abort(error),
                }
                snapshot = model.map(|mut it| Snapshot::take(&mut it)).transpose()?.or(snapshot);
                let old = view.clone();
                view = session.spawn(async move || old.advance().await).wait()??.unwrap();
            }
        };
        let report = in_time(move || job.run_blocking(rank)).unwrap();
        assert_eq!(report.results().count(), 3);
        report
            .results()
            .for_each(|(_, it)| assert_eq!(*it, Ok(expected()), "stage {stage}, call {call}"));
    }
}

#[test]
fn a_job_with_no_backups_shrinks_as_planned_and_names_what_a_loss_takes() {
    let config =
        settings("cluster.world_size=4 zero.stage=3 zero.keep_whole=0 optimizer.clip_norm=0");
    let ends = with_config(config.clone(), move |session| {
        let mut model = sharded(session.world(), &config).unwrap();
        (1..=3).for_each(|number| step(&mut model, number).unwrap());
        let mut snapshot = Snapshot::take(&mut model).unwrap();
        assert_says(model.step(1.0).unwrap_err(), &["a snapshot has taken its state"]);
        let stays = session.rank() % 2 == 1;
        let restore = |snapshot: &mut Snapshot, config: &Config| {
            let mut model = sharded(&session.group(&[3, 1])?, config)?;
            snapshot.restore(&mut model).map(|steps| (model, steps))
        };
        if stays {
            let said = restore(&mut snapshot, &config).unwrap_err();
            assert_says(said, &["no rank has the values 0..4 of \"odd\" after step 3"]);
        }
        snapshot.hand_over(session.world(), !stays).unwrap();
        stays.then(|| {
            let other = settings("zero.stage=1 offload.optimizer=disk optimizer.clip_norm=0");
            let (mut model, steps) = restore(&mut snapshot, &other).unwrap();
            (steps + 1..=STEPS).for_each(|number| step(&mut model, number).unwrap());
            weights(&mut model).unwrap()
        })
    });
    assert_eq!(ends, [None, Some(expected()), None, Some(expected())]);
}

#[test]
fn a_replica_seeds_a_newcomer_with_its_moments_unless_servers_hold_them() {
    let ends = with_config(settings("cluster.world_size=2"), |session| {
        let replica = |group: &Group, strategy: &Strategy| {
            let table = [(Variable::sparse("table", [3, 2]), vec![1.0; 6])];
            Replica::new(group, table, strategy, &Default::default()).unwrap()
        };
        let train = |replica: &mut Replica, steps: Range<u64>| {
            for step in steps {
                replica.add_rows(0, &[step as usize % 2], &[0.5, -(step as f32)]).unwrap();
                replica.step(0.1).unwrap();
            }
            replica.values(0).unwrap().to_vec()
        };
        let (alone, plain) = (session.group(&[session.rank()]).unwrap(), Strategy::default());
        let mut first = replica(&alone, &plain);
        train(&mut first, 0..3);
        let mut snapshot = if session.rank() == 1 {
            Snapshot::take(&mut first).unwrap()
        } else {
            Snapshot::default()
        };
        let mut moved = replica(session.world(), &plain);
        let steps = snapshot.restore(&mut moved).unwrap();

        let mut served = replica(&alone, &Strategy::uniform(PSSynchronizer::on_rank(0)));
        assert_says(Snapshot::take(&mut served).unwrap_err(), &["only a checkpoint"]);
        (train(&mut moved, steps..6), train(&mut replica(&alone, &plain), 0..6))
    });
    assert!(ends.iter().all(|(moved, undisturbed)| moved == undisturbed), "{ends:?}");
}

#[cfg(feature = "candle")]
#[test]
fn the_candle_adapters_move_with_their_optimizers_state() {
    use rankwise::nn::candle_core::{DType, Device};
    use rankwise::nn::candle_nn::{Init, VarMap};
    use rankwise::nn::{ShardedOptimizer, Synchronized};

    let config = settings("cluster.world_size=2 zero.stage=2 zero.keep_whole=0");
    let ends = with_config(config.clone(), move |session| {
        let model = |first| {
            let variables = VarMap::new();
            (
                variables.get(5, "weight", Init::Const(first), DType::F32, &Device::Cpu).unwrap(),
                variables,
            )
        };
        let loss =
            |weight: &rankwise::nn::candle_core::Tensor| weight.sqr().unwrap().sum_all().unwrap();
        let alone = session.group(&[session.rank()]).unwrap();
        [0, 2].map(|steps_before| {
            let (weight, variables) = model(1.0);
            let mut first =
                Synchronized::new(&alone, &variables, &[], &Strategy::default(), &config.optimizer)
                    .unwrap();
            for _ in 0..steps_before {
                first.backward_step(&loss(&weight), 0.1).unwrap();
            }
            let mut snapshot = Snapshot::take(first.replica()).unwrap();

            let (weight, variables) = model(9.0);
            let mut second =
                ShardedOptimizer::new(session.world(), &variables, &[], &config, None).unwrap();
            let steps = snapshot.restore(second.sharded()).unwrap();
            second.set_variables().unwrap();
            for _ in steps..4 {
                second.backward_step(&loss(&weight), 0.1).unwrap();
            }
            weight.to_vec1::<f32>().unwrap()
        })
    });
    assert!(
        ends.iter().all(|[early, late]| early == late && (0.5..0.7).contains(&early[4])),
        "{ends:?}"
    );
}
