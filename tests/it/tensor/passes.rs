//! The fused and the plain form of a pass on a mesh, against the plain form on one rank.

use candle_core::Device;
use rankwise::Mesh;
use rankwise::config::OptimizerConfig;
use rankwise::nn::{Attention, Form, Heads, NO_TARGET, Parameters, Result};
use rankwise::sync::{Replica, Strategy, Variable};

use super::on_mesh;
use super::twins::slice_of;
use crate::nn::{assert_near, values, wave};

/// More tokens than one chunk of the loss.
const LENGTHS: [usize; 2] = [131, 40];

type Gradients = Vec<(Variable, Vec<f32>)>;

/// The loss, and each variable with its gradient.
fn run(mesh: &Mesh, form: Form) -> Result<(f32, Gradients)> {
    let own = Heads::new(4, 2, 4)?.share(mesh.tp_size(), mesh.tp_rank())?;
    let variables = [
        Variable::dense("table", [7, 6]).sliced(0, mesh.share(7)),
        Variable::dense("norm", [6]),
        Variable::dense("query", [16, 6]).sliced(0, own.queries.clone()),
        Variable::dense("key", [8, 6]).sliced(0, own.key_values.clone()),
        Variable::dense("query bias", [16]).sliced(0, own.queries.clone()),
        Variable::dense("key bias", [8]).sliced(0, own.key_values),
        Variable::dense("output", [6, 16]).sliced(1, own.queries),
        Variable::dense("square", [6, 6]),
        Variable::dense("head norm", [4]),
    ];
    let first = |(seed, it): (usize, &Variable)| {
        (it.clone(), slice_of(it, &wave(seed, it.whole_shape().iter().product())))
    };
    let listed = variables.iter().enumerate().map(first);
    let model = Parameters::new(Replica::new(
        mesh,
        listed,
        &Strategy::default(),
        &OptimizerConfig::default(),
    )?);
    let [table, norm, query, key, query_bias, key_bias, output, square, head_norm] =
        Vec::from_iter(model.iter()).try_into().unwrap();

    let (pass, attention) = (model.pass(form)?, Attention::new(own.heads, 100.0, &LENGTHS)?);
    let tokens = Vec::from_iter((0..171).map(|at| at * at % 7));
    let targets = Vec::from_iter((0..171).map(|at| if at % 9 == 0 { NO_TARGET } else { at % 7 }));
    let (weights, biases) = ([query, key.clone(), key], [query_bias, key_bias.clone(), key_bias]);
    let stream =
        pass.blocks(&pass.embed(&table, &tokens, Some(2))?, 2, move |pass, _, stream| {
            let heads =
                pass.column_linear(&pass.rms_norm(stream, &norm, 0.1)?, &weights, &biases)?;
            let heads =
                pass.head_norm(&heads, own.heads, &[head_norm.clone(), head_norm.clone()], 0.1)?;
            let mixed =
                pass.row_linear(&(pass.attention(&(heads * 0.3)?, &attention)? * 0.3)?, &output)?;
            let square = std::slice::from_ref(&square);
            let bent = pass
                .block(square, &pass.linear(&mixed, square)?, |it, x| x.tanh()?.matmul(&it[0]))?;
            Ok((stream + (bent * 0.3)?)?)
        })?;
    let loss = pass.cross_entropy(&stream, &table, &targets)?;
    pass.backward(&loss)?;

    let mut store = model.store();
    let replica = store.replica().unwrap();
    replica.finish_gradients()?;
    let gradients = (0..).map(|index| replica.gradient_sum(index).unwrap().to_vec());
    Ok((values(&loss)[0], variables.into_iter().zip(gradients).collect()))
}

#[test]
fn both_forms_give_the_gradients_of_one_rank_at_every_level() {
    let (loss, whole) =
        on_mesh("level=0", |mesh| run(&mesh, Form::Plain(Device::Cpu)).unwrap()).remove(0);
    for (level, layout) in (0..4)
        .flat_map(|level| ["ranks=1", "ranks=2 tp=2", "ranks=3 tp=3 sp=true"].map(|it| (level, it)))
    {
        let both =
            |mesh| [Form::Fused, Form::Plain(Device::Cpu)].map(|form| run(&mesh, form).unwrap());
        for (own_loss, gradients) in
            on_mesh(&format!("{layout} level={level}"), both).into_iter().flatten()
        {
            assert_near("loss", &[own_loss], &[loss]);
            for ((variable, own), (_, whole)) in gradients.iter().zip(&whole) {
                assert_near(
                    &format!("{layout} {level} {}", variable.name),
                    own,
                    &slice_of(variable, whole),
                );
            }
        }
    }
}
