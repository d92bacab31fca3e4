//! A user's own model on the context and the pipeline axis, against one rank.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::VarBuilder;
use rankwise::config::OptimizerConfig;
use rankwise::nn::parallel::{ColumnLinear, SelfAttention, Shards};
use rankwise::nn::{Attention, Form, Heads, Parameters, Result, Synchronized};
use rankwise::pipeline::Pipeline;
use rankwise::sync::{Replica, Strategy, Variable};
use rankwise::{Axis, Error, Mesh, ReduceOp};

use crate::nn::{assert_near, values, wave};
use crate::support::assert_says;
use crate::tensor::on_mesh;

const WIDTH: usize = 12;
/// More than a block of queries, and no multiple of any `cp_size`.
const TOKENS: usize = 139;

fn matrix(seed: usize, rows: usize, columns: usize) -> Tensor {
    (Tensor::from_vec(wave(seed, rows * columns), (rows, columns), &Device::Cpu).unwrap() * 0.4)
        .unwrap()
}

fn shards(mesh: &Mesh, shapes: &[(&str, usize, usize)]) -> Shards {
    let weight =
        |(seed, &(name, rows, columns))| (format!("{name}.weight"), matrix(seed, rows, columns));
    let weights = HashMap::from_iter(shapes.iter().enumerate().map(weight));
    Shards::from_var_builder(mesh, VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu))
}

/// This rank's rows of a matrix with one for each token. Padding is zeros.
fn own_rows(mesh: &Mesh, seed: usize) -> Result<Tensor> {
    let rows = mesh.context_shard(&matrix(seed, TOKENS, WIDTH).to_vec2::<f32>()?, vec![0.0; WIDTH]);
    Ok(Tensor::new(rows, &Device::Cpu)?)
}

/// Each step's loss and gradient norm.
fn attend_with_layers(mesh: &Mesh, has_rotary: bool) -> Result<Vec<f32>> {
    let shards = shards(
        mesh,
        &[("q_proj", 24, WIDTH), ("k_proj", 8, WIDTH), ("v_proj", 8, WIDTH), ("o_proj", WIDTH, 24)],
    );
    let rotary = has_rotary.then(|| 100.0.into());
    let layer = SelfAttention::new(WIDTH, Heads::new(6, 2, 4)?, rotary, [false; 2], &shards)?;
    let mut optimizer =
        Synchronized::of_shards(&shards, &Strategy::default(), &OptimizerConfig::default())?;
    let [input, weights] = [[1, 2], [3, 4]]
        .map(|seeds| Tensor::stack(&seeds.map(|it| own_rows(mesh, it).unwrap()), 0));
    let (input, weights, mut figures) = (input?, weights?, Vec::new());
    for _ in 0..2 {
        let output = layer.forward(&(layer.forward(&input)? + &input)?)?;
        // The ranks' gradients are averaged.
        let loss = ((output * &weights)?.sqr()?.sum_all()? * mesh.size(Axis::Context) as f64)?;
        let update = optimizer.backward_step(&loss, 0.01)?;
        figures.extend([update.loss.unwrap() as f32, update.grad_norm as f32]);
    }
    Ok(figures)
}

#[test]
fn self_attention_sees_the_tokens_of_all_ranks() {
    for has_rotary in [true, false] {
        let run =
            |layout| on_mesh(layout, move |mesh| attend_with_layers(&mesh, has_rotary).unwrap());
        let whole = run("ranks=1").remove(0);
        for layout in
            ["ranks=2 cp=2 method=ring", "ranks=4 cp=4 method=ulysses level=0", "ranks=6 cp=3 tp=2"]
        {
            run(layout).iter().for_each(|own| assert_near(layout, own, &whole));
        }
    }
}

/// The gradient of the one weight, summed over the ranks.
fn attend_in_a_pass(mesh: &Mesh, form: Form) -> Result<Vec<f32>> {
    let weight = [(Variable::dense("heads", [20, WIDTH]), values(&matrix(0, 20, WIDTH)))];
    let model = Parameters::new(Replica::new(
        mesh,
        weight,
        &Strategy::default(),
        &OptimizerConfig::default(),
    )?);
    let (pass, input) = (model.pass(form)?, own_rows(mesh, 1)?);
    let attention = Attention::new(Heads::new(3, 1, 4)?, 100.0, &[input.dim(0)?])?;
    let output = pass.attention(&pass.linear(&input, &[model.get("heads")?])?, &attention)?;
    pass.backward(&(output * own_rows(mesh, 2)?)?.sum_all()?)?;
    let mut store = model.store();
    let replica = store.replica().unwrap();
    replica.finish_gradients()?;
    Ok(replica.gradient_sum(0).unwrap().to_vec())
}

#[test]
fn a_pass_attends_across_ranks_in_both_forms() {
    let whole =
        on_mesh("ranks=1", |mesh| attend_in_a_pass(&mesh, Form::Plain(Device::Cpu)).unwrap())
            .remove(0);
    for layout in ["ranks=3 cp=3 method=ring", "ranks=2 cp=2 method=ulysses"] {
        let both = |mesh| {
            [Form::Fused, Form::Plain(Device::Cpu)].map(|it| attend_in_a_pass(&mesh, it).unwrap())
        };
        on_mesh(layout, both).iter().flatten().for_each(|own| assert_near(layout, own, &whole));
    }
}

/// Six layers, of which the first and the last are tied. Micro-batches have different numbers of rows.
fn train_in_stages(mesh: &Mesh) -> Result<Vec<f32>> {
    let names = ["tied", "b", "c", "d", "e", "tied"];
    let (shards, pipeline) =
        (shards(mesh, &names.map(|it| (it, WIDTH, WIDTH))[..5]), Pipeline::new(mesh));
    let layers_of = |stage: usize| {
        let own = names.chunks(names.len() / pipeline.stages()).nth(stage).unwrap();
        let layers =
            own.iter().map(|name| ColumnLinear::new(WIDTH, WIDTH, false, &shards.pp(name)));
        Ok((stage, layers.collect::<candle_core::Result<Vec<_>>>()?))
    };
    let stages = pipeline.own_stages().map(layers_of).collect::<Result<HashMap<_, _>>>()?;
    let mut optimizer =
        Synchronized::of_shards(&shards, &Strategy::default(), &OptimizerConfig::default())?;
    let forward = |stage, input: &Tensor| {
        stages[&stage].iter().try_fold(input.clone(), |x, it| it.forward(&x)?.tanh())
    };
    let data = |micro_batch: usize| matrix(micro_batch, 1 + micro_batch % 3, WIDTH);
    let mut figures = Vec::new();
    for _ in 0..3 {
        pipeline.run(
            5,
            |work, input: Option<Tensor>| -> Result<_> {
                let input = Var::from_tensor(&input.unwrap_or_else(|| data(work.micro_batch)))?;
                let output = forward(work.stage, &input)?;
                Ok((output.clone(), (input, output)))
            },
            |_, (input, output), gradient| {
                let loss =
                    gradient.as_ref().map_or_else(|| output.sqr(), |it| &output * it)?.sum_all()?;
                if gradient.is_none() {
                    optimizer.replica().add_loss(loss.to_scalar::<f32>()?.into(), 1.0);
                }
                let gradients = loss.backward()?;
                optimizer.add(&gradients)?;
                Ok(gradients.get(&input).cloned())
            },
        )?;
        let update = optimizer.step(0.01)?;
        figures.extend([update.loss.unwrap() as f32, update.grad_norm as f32]);
    }
    let outputs = pipeline.evaluate(2, |work, input: Option<Tensor>| -> Result<_> {
        Ok(forward(work.stage, &input.unwrap_or_else(|| data(work.micro_batch)))?)
    })?;
    let mut sum = [outputs.iter().flat_map(values).sum::<f32>()];
    mesh.group(Axis::Pipeline)
        .map_or(Ok(()), |it| it.blocking().all_reduce(&mut sum, ReduceOp::Sum))?;
    Ok([&figures[..], &sum].concat())
}

#[test]
fn a_pipeline_of_closures_trains_tied_layers_as_one_rank_does() {
    let run = |layout| on_mesh(layout, |mesh| train_in_stages(&mesh).unwrap());
    let whole = run("ranks=1").remove(0);
    for layout in
        ["ranks=2 pp=2", "ranks=6 pp=3", "ranks=3 pp=3 schedule=interleaved", "ranks=6 pp=6"]
    {
        run(layout).iter().for_each(|own| assert_near(layout, own, &whole));
    }
}

#[test]
fn a_pass_gives_the_gradient_of_its_stages_input() {
    let gradients = on_mesh("ranks=1", |mesh| -> Result<_> {
        let weight = [(Variable::dense("weight", [1, 2]), vec![3.0, 4.0])];
        let model = Parameters::new(Replica::new(
            &mesh,
            weight,
            &Strategy::default(),
            &Default::default(),
        )?);
        let (pass, input) = (model.pass(Form::Fused)?, Var::new(&[[1_f32, 2.0]], &Device::Cpu)?);
        let loss = (pass.linear(&input, &[model.get("weight")?])? * 2.0)?.sum_all()?;
        Ok(values(&pass.accumulate_stage(&loss, &input)?))
    });
    assert_eq!(gradients[0].as_ref().unwrap(), &[6.0, 8.0]);
}

#[test]
fn a_stage_that_fails_or_disagrees_fails_all_ranks() {
    let run = |count: fn(usize) -> usize, failing: usize| {
        on_mesh("ranks=3 pp=3", move |mesh| {
            let forward = |_, _| Ok::<_, Error>((vec![0_f32], ()));
            let backward = |work: rankwise::pipeline::Work, (), _| {
                Ok((work.stage != failing).then(|| vec![0.0]))
            };
            Pipeline::new(&mesh)
                .run(count(mesh.rank(Axis::Pipeline)), forward, backward)
                .unwrap_err()
        })
    };
    run(|_| 9, 1).iter().for_each(|error| assert_says(error, &["stage 1 gave no gradient"]));
    run(|rank| 2 + rank / 2, 0)
        .iter()
        .for_each(|error| assert_says(error, &["micro-batches", "2", "3"]));
}

#[test]
fn tied_copies_start_from_the_first_stages_values_and_must_be_alike() {
    let build = |mesh: &Mesh, len: usize| {
        let own = [(Variable::dense("tied", [len]), vec![mesh.rank(Axis::Pipeline) as f32; len])];
        Ok::<_, Error>(
            Replica::new(mesh, own, &Strategy::default(), &Default::default())?.values(0)?.to_vec(),
        )
    };
    assert_eq!(on_mesh("ranks=2 pp=2", move |mesh| build(&mesh, 2).unwrap()), [[0.0; 2]; 2]);
    for error in on_mesh("ranks=2 pp=2", move |mesh| {
        build(&mesh, 2 + mesh.rank(Axis::Pipeline)).unwrap_err()
    }) {
        assert_says(error, &["tied", "describe it differently"]);
    }
}
