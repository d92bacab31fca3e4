//! A user's own convolutional model, against candle alone on the whole batch.

use std::sync::Arc;

use candle_core::{Device, Tensor, Var};
use candle_nn::{Optimizer, VarMap};
use rankwise::nn::{Form, Parameters, ShardedOptimizer};
use rankwise::offload::Tier;
use rankwise::sync::Variable;
use rankwise::zero::Sharded;

use super::shards::OwnOptimizer;
use crate::support::random::Random;
use crate::support::{assert_says, on_ranks, settings};

/// The middle kernel is used twice, and the bias is frozen.
const SHAPES: [(&str, &[usize]); 4] = [
    ("a.kernel", &[4, 2, 3, 3]),
    ("b.bias", &[4]),
    ("c.kernel", &[4, 4, 3, 3]),
    ("d.unused", &[5]),
];
const BLOCKS: [[usize; 2]; 3] = [[0, 1], [2, 1], [2, 1]];

fn first(index: usize) -> Vec<f32> {
    Random(index as u64)
        .values(SHAPES[index].1.iter().product())
        .iter()
        .map(|value| value / 4.0)
        .collect()
}

fn layer(weights: &[Tensor], input: &Tensor) -> candle_core::Result<Tensor> {
    input.conv2d(&weights[0], 1, 1, 1, 1)?.broadcast_add(&weights[1].reshape((4, 1, 1))?)?.tanh()
}

/// Six images a step: two micro-batches on each of three ranks.
fn images(step: u64, range: std::ops::Range<usize>) -> Tensor {
    let all =
        Tensor::from_vec(Random(50 + step).values(6 * 2 * 25), (6, 2, 5, 5), &Device::Cpu).unwrap();
    all.narrow(0, range.start, range.len()).unwrap()
}

fn loss(output: &Tensor) -> Tensor {
    output.sqr().unwrap().mean_all().unwrap()
}

fn model() -> Vec<Var> {
    (0..4)
        .map(|index| Var::from_vec(first(index), SHAPES[index].1, &Device::Cpu).unwrap())
        .collect()
}

fn forward(model: &[Var], input: Tensor) -> Tensor {
    loss(
        &BLOCKS.iter().fold(input, |x, block| {
            layer(&block.map(|it| model[it].as_tensor().clone()), &x).unwrap()
        }),
    )
}

fn lr(step: u64) -> f64 {
    0.05 / (1 + step) as f64
}

fn flat(model: &[Var]) -> Vec<f32> {
    model.iter().flat_map(|it| it.flatten_all().unwrap().to_vec1::<f32>().unwrap()).collect()
}

fn by_adamw() -> Vec<f32> {
    let (model, rule) =
        (model(), candle_nn::ParamsAdamW { eps: 1e-3, weight_decay: 0.0, ..Default::default() });
    let mut adamw = candle_nn::AdamW::new(vec![model[0].clone(), model[2].clone()], rule).unwrap();
    for step in 0..4 {
        adamw.set_learning_rate(lr(step));
        adamw.backward_step(&forward(&model, images(step, 0..6))).unwrap();
    }
    flat(&model)
}

fn by_adagrad() -> Vec<f32> {
    let model = model();
    let mut squares = [0, 2].map(|it| (&model[it], model[it].zeros_like().unwrap()));
    for step in 0..4 {
        let gradients = forward(&model, images(step, 0..6)).backward().unwrap();
        for (variable, squares) in &mut squares {
            let gradient = gradients.get(variable).unwrap();
            *squares = (&*squares + gradient.sqr().unwrap()).unwrap();
            let change = (gradient / (squares.sqrt().unwrap() + 1e-3).unwrap()).unwrap() * lr(step);
            variable.set(&variable.sub(&change.unwrap()).unwrap()).unwrap();
        }
    }
    flat(&model)
}

#[track_caller]
fn assert_same(actual: &[f32], expected: &[f32]) {
    assert!(
        actual.len() == expected.len()
            && actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 2e-5),
        "{actual:?}"
    );
}

#[test]
fn stage_3_trains_wrapped_convolutions_and_frees_their_weights() {
    let expected = by_adamw();
    on_ranks(3, move |session| {
        let config = settings(
            "zero.stage=3 zero.keep_whole=0 zero.prefetch=0 offload.params=disk optimizer.eps=1e-3",
        );
        let mut variables = SHAPES.map(|(name, shape)| Variable::dense(name, shape));
        variables[1].is_frozen = true;
        let load = |index, range| Ok::<_, rankwise::Error>(first(index).drain(range).collect());
        let parameters =
            Parameters::new(Sharded::new(session.world(), &variables, &config, load).unwrap());
        let all = Vec::from_iter(parameters.iter());
        for step in 0..4 {
            for image in [2 * session.rank(), 2 * session.rank() + 1] {
                let pass = parameters.pass(Form::Fused).unwrap();
                let block = |x, block: &[usize; 2]| {
                    pass.block(&block.map(|it| all[it].clone()), &x, layer).unwrap()
                };
                let half = (loss(&BLOCKS.iter().fold(images(step, image..image + 1), block)) / 2.0)
                    .unwrap();
                if (step, image % 2) == (0, 0) {
                    // No more than one kernel and a shard of it, though the graph is alive.
                    assert_eq!(
                        session.stats().wait().unwrap().total().offload.peak_bytes[&Tier::Device],
                        (144 + 48) * 4
                    );
                }
                if image % 2 == 0 { pass.accumulate(&half) } else { pass.backward(&half) }.unwrap();
            }
            parameters.store().step(lr(step)).unwrap();
        }
        let (pass, captured) = (parameters.pass(Form::Fused).unwrap(), model().remove(1));
        let output =
            pass.block(&[], &images(0, 0..1), move |_, x| x.broadcast_add(&captured.sum_all()?));
        assert_says(pass.backward(&loss(&output.unwrap())).unwrap_err(), &["captured", "detach"]);
        assert_same(
            &Vec::from_iter(all.iter().flat_map(|it| it.values().unwrap().to_vec())),
            &expected,
        );
    });
}

#[test]
fn stages_1_and_2_take_a_var_map_and_a_users_optimizer() {
    let expected = [by_adamw(), by_adagrad()];
    on_ranks(3, move |session| {
        for (stage, is_own) in [(1, false), (2, false), (1, true), (2, true), (3, false)] {
            let (map, model) = (VarMap::new(), model());
            model[0].set(&(model[0].as_tensor() + session.rank() as f64).unwrap()).unwrap();
            map.data()
                .lock()
                .unwrap()
                .extend(SHAPES.iter().map(|(name, _)| name.to_string()).zip(model.clone()));
            let config = settings(&format!(
                "zero.stage={stage} zero.keep_whole=32 offload.optimizer=cpu optimizer.eps=1e-3"
            ));
            let own = is_own.then(|| Arc::new(OwnOptimizer) as _);
            let optimizer = ShardedOptimizer::new(session.world(), &map, &["b.bias"], &config, own);
            if stage == 3 {
                return assert_says(optimizer.unwrap_err(), &["zero.stage", "Pass::block"]);
            }
            let mut optimizer = optimizer.unwrap();
            for step in 0..4 {
                let half = |image| (forward(&model, images(step, image..image + 1)) / 2.0).unwrap();
                optimizer.add(half(2 * session.rank()).backward().unwrap()).unwrap();
                optimizer.backward_step(&half(2 * session.rank() + 1), lr(step)).unwrap();
            }
            assert_same(&flat(&model), &expected[usize::from(is_own)]);
        }
    });
}
