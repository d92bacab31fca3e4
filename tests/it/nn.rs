//! The fused ops against their plain forms, and data parallelism against one rank.

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Shape, Tensor, Var};
use candle_nn::{Module, VarBuilder, VarMap};
use rankwise::config::{OptimizerConfig, OptimizerKind};
use rankwise::nn::{Attention, DataParallel, Form, Heads, Parameters, Pass, Resident, Result};
use rankwise::sync::{Replica, Strategy, Variable};

use crate::support::{assert_says, config, eventually, on_ranks, with_config};

pub(crate) fn wave(seed: usize, len: usize) -> Vec<f32> {
    (0..len).map(|index| ((index * index + 31 * seed) as f32 * 0.37).sin()).collect()
}

fn parameters(group: &rankwise::Group, shapes: &[(&str, &[usize])], threads: usize) -> Parameters {
    trained_by(&OptimizerConfig::default(), group, shapes, threads)
}

fn trained_by(
    rule: &OptimizerConfig,
    group: &rankwise::Group,
    shapes: &[(&str, &[usize])],
    threads: usize,
) -> Parameters {
    let named = shapes.iter().enumerate().map(|(seed, &(name, shape))| {
        (Variable::dense(name, shape), wave(seed + group.rank(), shape.iter().product()))
    });
    let replica = Replica::new(group, named, &Strategy::default(), rule).unwrap();
    Parameters::new(replica.with_threads(threads).unwrap())
}

pub(crate) fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
pub(crate) fn assert_near(what: &str, actual: &[f32], expected: &[f32]) {
    let largest = expected.iter().fold(0.0, |largest: f32, x| largest.max(x.abs()));
    assert!(largest > 0.0 && actual.len() == expected.len(), "{what}");
    for (a, e) in actual.iter().zip(expected) {
        assert!((a - e).abs() <= 2e-5 * largest, "{what}: {a} is not {e}");
    }
}

/// Longer than one block of queries, and with a sequence of one token.
const LENGTHS: [usize; 3] = [70, 1, 9];
const TOKENS: usize = 80;
const WIDTH: usize = 48;
const SHAPES: [(&str, &[usize]); 4] = [
    ("table", &[TOKENS, WIDTH]),
    ("wide", &[19, WIDTH]),
    ("narrow", &[1, WIDTH]),
    ("norm", &[WIDTH]),
];

type Op = fn(&Pass, &Parameters, &Tensor) -> Result<Tensor>;

fn norm(pass: &Pass, parameters: &Parameters, input: &Tensor) -> Result<Tensor> {
    pass.rms_norm(input, &parameters.get("norm")?, 0.1)
}

const OPS: [(&str, Op); 9] = [
    ("embedding", |pass, p, _| pass.embed(&p.get("table")?, &[3, 0, 3, 79], Some(0))),
    ("linear", |pass, p, x| pass.linear(x, &[p.get("wide")?, p.get("narrow")?, p.get("table")?])),
    ("norm", norm),
    ("swiglu", |pass, _, x| pass.swiglu(&(x * 9.0)?)),
    ("residual", |pass, p, x| pass.residual(x, |pass, x| norm(pass, p, &norm(pass, p, x)?))),
    ("broken chain", |pass, p, x| {
        pass.residual(x, |pass, x| norm(pass, p, &(x * norm(pass, p, x)?)?))
    }),
    ("nested", |pass, p, x| {
        pass.residual(x, |pass, x| pass.residual(x, |pass, x| norm(pass, p, x)))
    }),
    ("attention", |pass, _, x| {
        pass.attention(x, &Attention::new(Heads::new(4, 2, 6)?, 100.0, &LENGTHS)?)
    }),
    ("loss", |pass, p, x| {
        let targets: Vec<_> = (0..TOKENS as u32).map(|token| token % 19).collect();
        pass.cross_entropy(x, &p.get("wide")?, &targets)
    }),
];

/// The op's output and every gradient after two passes. Its input is the whole table, so the
/// table's gradient shows the input's.
fn run_op(group: &rankwise::Group, op: Op, form: &Form, threads: usize) -> Vec<Option<Vec<f32>>> {
    let model = parameters(group, &SHAPES, threads);
    let mut results = Vec::new();
    for is_last in [false, true] {
        let pass = model.pass(form.clone()).unwrap();
        let input = pass
            .embed(&model.get("table").unwrap(), &Vec::from_iter(0..TOKENS as u32), None)
            .unwrap();
        let output = op(&pass, &model, &input).unwrap();
        let weights = wave(7 + usize::from(is_last), output.elem_count());
        let weights = Tensor::from_vec(weights, output.shape(), &Device::Cpu).unwrap();
        let loss = (&output * weights).unwrap().sum_all().unwrap();
        if is_last { pass.backward(&loss) } else { pass.accumulate(&loss) }.unwrap();
        results.push(Some(values(&output)));
    }
    model.store().replica().unwrap().finish_gradients().unwrap();
    results
        .extend((0..SHAPES.len()).map(|index| {
            model.store().replica().unwrap().gradient_sum(index).map(<[f32]>::to_vec)
        }));
    results
}

#[test]
fn each_fused_op_matches_its_plain_form() {
    on_ranks(1, |session| {
        for (name, op) in OPS {
            let plain = run_op(session.world(), op, &Form::Plain(Device::Cpu), 1);
            for threads in [1, 3] {
                for (fused, plain) in
                    run_op(session.world(), op, &Form::Fused, threads).iter().zip(&plain)
                {
                    assert_eq!(fused.is_some(), plain.is_some(), "{name}");
                    fused
                        .iter()
                        .zip(plain)
                        .for_each(|(fused, plain)| assert_near(name, fused, plain));
                }
            }
        }
    });
}

#[test]
fn a_resident_copy_takes_the_steps_of_the_fused_optimizer() {
    let mut settings = config(2);
    settings.collective.bytes_per_pack = 4000;
    with_config(settings, |session| {
        for (kind, momentum) in
            [(OptimizerKind::AdamW, 0.0), (OptimizerKind::Sgd, 0.0), (OptimizerKind::Sgd, 0.9)]
        {
            let mut rule = OptimizerConfig::default();
            (rule.kind, rule.momentum, rule.weight_decay, rule.clip_norm, rule.eps) =
                (kind, momentum, 0.1, 0.5, 1e-3);
            let [fused, copied] = [(); 2].map(|()| trained_by(&rule, session.world(), &SHAPES, 1));
            let mut resident =
                Resident::new(session.world(), &copied, &Device::Cpu, &rule).unwrap();
            // Only rank 1 uses the norm, and nobody the narrow matrix.
            let loss = |pass: &Pass, model: &Parameters, token: u32| {
                let mut rows = pass.embed(&model.get("table").unwrap(), &[token, 7], None).unwrap();
                if session.rank() == 1 {
                    rows = pass.rms_norm(&rows, &model.get("norm").unwrap(), 0.1).unwrap();
                }
                pass.cross_entropy(&rows, &model.get("wide").unwrap(), &[3, token]).unwrap()
            };
            for step in 0..3 {
                for token in [step, step + 9] {
                    let pass = fused.pass(Form::Fused).unwrap();
                    let own = loss(&pass, &fused, token);
                    pass.accumulate(&own).unwrap();
                    resident.accumulate(&loss(&resident.pass().unwrap(), &copied, token)).unwrap();
                }
                assert_near(
                    "norm",
                    &[resident.step(0.1).unwrap() as f32],
                    &[fused.store().step(0.1).unwrap().grad_norm as f32],
                );
            }
            resident.store().unwrap();
            for (copy, original) in copied.iter().zip(fused.iter()) {
                let [copy_values, expected] =
                    [&copy, &original].map(|parameter| parameter.values().unwrap());
                assert_near(copy.name(), &copy_values, &expected);
            }
        }
    });
}

#[test]
fn ops_refuse_wrong_shapes() {
    on_ranks(1, |session| {
        let model = parameters(session.world(), &SHAPES, 1);
        let (pass, get) = (model.pass(Form::Fused).unwrap(), |name| model.get(name).unwrap());
        let ones = |width| Tensor::ones((2, width), DType::F32, &Device::Cpu).unwrap();
        let attention = Attention::new(Heads::new(2, 1, 4).unwrap(), 10.0, &[2]).unwrap();
        for (outcome, said) in [
            (pass.embed(&get("table"), &[80], None), "token 80"),
            (pass.linear(&ones(5), &[get("wide")]), "width 5"),
            (pass.rms_norm(&ones(5), &get("norm"), 0.1), "width 5"),
            (pass.swiglu(&ones(5)), "two halves"),
            (pass.attention(&ones(5), &attention), "(2, 16)"),
            (pass.cross_entropy(&ones(WIDTH), &get("wide"), &[0]), "1 targets for 2 rows"),
        ] {
            assert_says(outcome.unwrap_err(), &[said]);
        }
    });
}

/// Passes its input on. Its backward pass holds on until a bucket has been reduced.
struct AwaitsBucket(Parameters);

impl CustomOp1 for AwaitsBucket {
    fn name(&self) -> &'static str {
        "awaits a bucket"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((input.clone(), layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        eventually("the last layer's bucket is reduced", || {
            self.0.store().replica().unwrap().finished_buckets() == 1
        });
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn the_first_bucket_finishes_before_the_backward_pass_ends() {
    let mut config = config(2);
    config.collective.bytes_per_pack = 64;
    with_config(config, |session| {
        let model = parameters(session.world(), &[("first", &[4, 4]), ("last", &[4, 4])], 1);
        let pass = model.pass(Form::Fused).unwrap();
        let hidden = pass.embed(&model.get("first").unwrap(), &[1, 2], None).unwrap();
        let hidden = hidden.apply_op1(AwaitsBucket(model.clone())).unwrap();
        let loss = pass.cross_entropy(&hidden, &model.get("last").unwrap(), &[0, 3]).unwrap();
        pass.backward(&loss).unwrap();
        model.store().replica().unwrap().finish_gradients().unwrap();
        assert_eq!(model.store().replica().unwrap().finished_buckets(), 2);
    });
}

#[test]
fn the_optimizer_clips_and_leaves_unused_parameters_alone() {
    on_ranks(2, |session| {
        let named = ["used", "unused"].map(|name| (Variable::dense(name, [1, 2]), vec![1.0; 2]));
        let mut sgd = OptimizerConfig::default();
        (sgd.kind, sgd.clip_norm, sgd.weight_decay) = (OptimizerKind::Sgd, 1.0, 0.5);
        let model = Parameters::new(
            Replica::new(session.world(), named, &Strategy::default(), &sgd).unwrap(),
        );

        let pass = model.pass(Form::Fused).unwrap();
        let input =
            Tensor::new(&[[[6_f32, 0.0], [0.0, 8.0]][session.rank()]], &Device::Cpu).unwrap();
        let loss = pass.linear(&input, &[model.get("used").unwrap()]).unwrap();
        pass.backward(&loss).unwrap();
        assert_eq!(model.store().step(1.0).unwrap().grad_norm, 5.0);
        assert_near("used", &model.get("used").unwrap().values().unwrap(), &[-0.1, -0.3]);
        assert_eq!(model.get("unused").unwrap().values().unwrap()[..], [1.0; 2]);
    });
}

fn regression_loss(layer: &candle_nn::Linear, rows: std::ops::Range<usize>) -> Tensor {
    let all = Tensor::from_vec(wave(1, 18), (6, 3), &Device::Cpu).unwrap();
    let input = all.narrow(0, rows.start, rows.len()).unwrap().to_dtype(layer.weight().dtype());
    layer.forward(&input.unwrap()).unwrap().sqr().unwrap().mean_all().unwrap()
}

#[test]
fn a_users_model_starts_from_rank_zero_and_gets_the_whole_batchs_gradient() {
    for dtype in [DType::F32, DType::F64] {
        let starts = on_ranks(3, move |session| {
            let map = VarMap::new();
            let builder = VarBuilder::from_varmap(&map, dtype, &Device::Cpu);
            let layer = candle_nn::linear(3, 2, builder.pp("layer")).unwrap();
            let [unused, rare] = ["unused", "rare"].map(|name| builder.get(1, name).unwrap());
            let drawn = values(layer.weight());
            let mut parallel = DataParallel::new(session.world(), &map).unwrap();

            let whole = regression_loss(&layer, 0..6).backward().unwrap();
            let mut loss = regression_loss(&layer, 2 * session.rank()..2 * session.rank() + 2);
            if session.rank() == 1 {
                loss = (loss + (rare.sum_all().unwrap() * 6.0).unwrap()).unwrap();
            }
            let averaged = parallel.backward(&loss).unwrap();
            for tensor in [layer.weight(), layer.bias().unwrap()] {
                let [averaged, whole] = [&averaged, &whole].map(|store| store.get(tensor).unwrap());
                assert_eq!(averaged.dtype(), dtype);
                assert_near("gradient", &values(averaged), &values(whole));
            }
            assert!(averaged.get(&unused).is_none());
            assert_eq!(values(averaged.get(&rare).unwrap()), [2.0]);
            (drawn, values(layer.weight()))
        });
        assert_ne!(starts[0].0, starts[1].0);
        assert!(starts.iter().all(|(_, start)| *start == starts[0].0));
    }
}

#[test]
fn fused_ops_mix_with_candles_own_variables() {
    on_ranks(1, |session| {
        let model = parameters(session.world(), &SHAPES, 1);
        let pass = model.pass(Form::Fused).unwrap();
        let input = Var::ones((1, WIDTH), DType::F32, &Device::Cpu).unwrap();
        let narrow = model.get("narrow").unwrap();
        let output = pass.linear(&input, std::slice::from_ref(&narrow)).unwrap();
        let gradient = values(output.backward().unwrap().get(&input).unwrap());
        assert_eq!(gradient, *narrow.values().unwrap());
    });
}

#[test]
fn a_tensor_that_leaves_a_residuals_branch_gets_an_error_and_no_wrong_gradient() {
    on_ranks(1, |session| {
        let model = parameters(session.world(), &SHAPES, 1);
        let (pass, mut escaped) = (model.pass(Form::Fused).unwrap(), None);
        let input = Tensor::ones((1, WIDTH), DType::F32, &Device::Cpu).unwrap();
        let sum =
            pass.residual(&input, |pass, x| Ok(escaped.insert(norm(pass, &model, x)?).clone()));
        let loss = (sum.unwrap() + escaped.unwrap()).unwrap().sum_all().unwrap();
        assert_says(pass.backward(&loss).unwrap_err(), &["residual", "outside"]);
    });
}
