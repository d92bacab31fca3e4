//! Each parallel layer against its unsharded twin from `candle_nn`.

use std::collections::HashMap;

use candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_nn::{Activation, VarBuilder, VarMap};
use rankwise::Mesh;
use rankwise::nn::parallel::{
    self, ColumnLinear, Dropout, Embedding, GatedMlp, KeyValueCache, LayerNorm, RmsNorm, RowLinear,
    SelfAttention, Shards, mappings,
};
use rankwise::nn::{Heads, ShardedOptimizer, Synchronized};
use rankwise::sync::Strategy;

use super::on_mesh;
use super::twins::{
    INPUT, attention, builder, linear, loss, mlp, slice_of, tokens, waves, weights,
};
use crate::nn::{assert_near, values};
use crate::support::{assert_says, settings};

fn own_tokens(mesh: &Mesh, all: &Tensor) -> Result<Tensor> {
    if mesh.config().sequence_parallel { mappings::scatter(mesh, all, 1) } else { Ok(all.clone()) }
}

fn all_tokens(shards: &Shards, own: Result<Tensor>) -> Result<Tensor> {
    if shards.mesh().config().sequence_parallel {
        mappings::gather(shards.mesh(), &own?, 1)
    } else {
        own
    }
}

fn parallel_attention(shards: &Shards, name: &str) -> Result<SelfAttention> {
    let heads = if name == "seven" { Heads::new(7, 7, 4) } else { Heads::new(6, 2, 4) };
    SelfAttention::new(10, heads?, Some(100.0.into()), [name == "grouped", false], &shards.pp(name))
}

/// Its name, the twin, and the parallel layer with all of its result.
type Case = (
    &'static str,
    fn(&VarBuilder<'_>, &Tensor) -> Result<Tensor>,
    fn(&Shards, &Tensor) -> Result<Tensor>,
);

const CASES: [Case; 13] = [
    (
        "norm on shares",
        |b, x| candle_nn::ops::rms_norm_slow(x, &b.get(10, "norm.weight")?, 0.1),
        |s, x| {
            let share = mappings::scatter(s.mesh(), &all_tokens(s, Ok(x.clone()))?, 1)?;
            mappings::gather(
                s.mesh(),
                &RmsNorm::new(10, 0.1, &s.pp("norm"))?.on_shares().forward(&share)?,
                1,
            )
        },
    ),
    (
        "column",
        |b, x| linear(b, "table", x),
        |s, x| {
            all_tokens(s, ColumnLinear::new(10, 7, true, &s.pp("table"))?.gathering().forward(x))
        },
    ),
    (
        "row",
        |b, x| linear(b, "mlp.down_proj", &x.narrow(2, 0, 7)?),
        |s, x| {
            let row = RowLinear::new(7, 10, true, &s.pp("mlp.down_proj"))?.scattering();
            all_tokens(s, row.forward(&x.narrow(2, 0, 7)?))
        },
    ),
    ("mlp", mlp, |s, x| {
        all_tokens(s, GatedMlp::new(10, 7, Activation::Silu, true, &s.pp("mlp"))?.forward(x))
    }),
    (
        "seven heads",
        |b, x| attention(&b.pp("seven"), x),
        |s, x| all_tokens(s, parallel_attention(s, "seven")?.forward(x)),
    ),
    (
        "two keys",
        |b, x| attention(&b.pp("grouped"), x),
        |s, x| all_tokens(s, parallel_attention(s, "grouped")?.forward(x)),
    ),
    (
        "rms norm",
        |b, x| candle_nn::ops::rms_norm_slow(x, &b.get(10, "norm.weight")?, 0.1),
        |s, x| all_tokens(s, RmsNorm::new(10, 0.1, &s.pp("norm"))?.forward(x)),
    ),
    (
        "layer norm",
        |b, x| {
            candle_nn::ops::layer_norm_slow(
                x,
                &b.get(10, "norm.weight")?,
                &b.get(10, "norm.bias")?,
                0.1,
            )
        },
        |s, x| all_tokens(s, LayerNorm::new(10, 0.1, &s.pp("norm"))?.forward(x)),
    ),
    (
        "tied embedding",
        |b, x| {
            let table = candle_nn::embedding(7, 10, b.pp("table"))?;
            (table.forward(&tokens())? * x)?.broadcast_matmul(&table.embeddings().t()?)
        },
        |s, x| {
            let table = Embedding::new(7, 10, &s.pp("table"))?;
            all_tokens(s, table.tied_head().gathering().forward(&(table.forward(&tokens())? * x)?))
        },
    ),
    ("loss", loss, |s, x| {
        parallel::cross_entropy(
            s.mesh(),
            &ColumnLinear::new(10, 7, true, &s.pp("table"))?.forward(x)?,
            &tokens(),
        )
    }),
    ("head and loss", loss, |s, x| {
        ColumnLinear::new(10, 7, true, &s.pp("table"))?.cross_entropy(x, &tokens())
    }),
    (
        "blocks",
        |b, x| (0..3).try_fold(x.clone(), |x, _| mlp(b, &x.tanh()?)),
        |s, x| {
            let mlp = GatedMlp::new(10, 7, Activation::Silu, true, &s.pp("mlp"))?;
            all_tokens(s, parallel::blocks(s.mesh(), x, 3, move |_, x| mlp.forward(&x.tanh()?)))
        },
    ),
    (
        "mappings",
        |_, x| x.sqr()?.sqr(),
        |s, x| {
            let (mesh, x) = (s.mesh(), all_tokens(s, Ok(x.clone()))?);
            let part = |x: Tensor| x.sqr()? / mesh.tp_size() as f64;
            let share =
                mappings::reduce_scatter(mesh, &part(mappings::copy(mesh, &x)?)?, D::Minus1)?;
            mappings::reduce(mesh, &part(mappings::all_gather(mesh, &share, 2)?)?)
        },
    ),
];

/// The output, and the gradient of the input and of each variable that has one.
fn results(
    variables: impl Fn() -> VarMap,
    layer: impl Fn(&Tensor) -> Result<Tensor>,
) -> HashMap<String, Vec<f32>> {
    let input = Var::from_tensor(&waves(50, &[INPUT.0, INPUT.1, INPUT.2])).unwrap();
    let output = layer(&input).unwrap();
    let gradients =
        (&output * waves(51, output.dims())).unwrap().sum_all().unwrap().backward().unwrap();
    let mut all = variables().data().lock().unwrap().clone();
    all.insert("input".to_owned(), input);
    let all = all.into_iter().filter_map(|(name, it)| Some((name, values(gradients.get(&it)?))));
    all.chain([("output".to_owned(), values(&output))]).collect()
}

#[test]
fn each_layer_has_the_output_and_the_gradients_of_its_twin() {
    let (file, map) = (tempfile::NamedTempFile::new().unwrap(), VarMap::new());
    candle_core::safetensors::save(&weights(), file.path()).unwrap();
    let whole = HashMap::from_iter(
        weights().into_iter().map(|(name, it)| (name, Var::from_tensor(&it).unwrap())),
    );
    let twins =
        builder(whole.iter().map(|(name, it)| (name.clone(), it.as_tensor().clone())).collect());
    *map.data().lock().unwrap() = whole;
    let expected = CASES.map(|(_, twin, _)| results(|| map.clone(), |input| twin(&twins, input)));

    for (tp, sp, level) in [
        (1, true, 3),
        (2, true, 0),
        (2, false, 1),
        (3, true, 2),
        (3, false, 3),
        (4, true, 1),
        (4, false, 0),
    ] {
        let (path, expected) = (file.path().to_owned(), expected.clone());
        on_mesh(
            &format!("ranks={tp} tp={tp} sp={sp} level={level} overlap={}", level > 0),
            move |mesh| {
                for ((case, _, layer), expected) in CASES.iter().zip(&expected) {
                    let shards =
                        Shards::open(&mesh, &path, DType::F32, &Device::Cpu).unwrap().trainable();
                    let own = results(
                        || shards.var_map().unwrap(),
                        |input| layer(&shards, &own_tokens(&mesh, input)?),
                    );
                    assert_eq!(own.len(), expected.len(), "{case}");
                    for (name, whole) in expected {
                        let variable =
                            shards.variables().unwrap().into_iter().find(|it| it.name == *name);
                        let wanted = variable.map_or(whole.clone(), |it| slice_of(&it, whole));
                        assert_near(&format!("{case} on {tp}: {name}"), &own[name], &wanted);
                    }
                }
            },
        );
    }
}

#[test]
fn a_cache_holds_only_its_own_heads_and_gives_the_same_values() {
    let input = waves(50, &[INPUT.0, INPUT.1, INPUT.2]);
    let whole = attention(&builder(weights()).pp("grouped"), &input).unwrap();
    on_mesh("ranks=2 tp=2", move |mesh| {
        let layer =
            parallel_attention(&Shards::from_var_builder(&mesh, builder(weights())), "grouped")
                .unwrap();
        let mut cache = KeyValueCache::default();
        let parts = [(0, 5), (5, 1), (6, 3)].map(|(start, len)| {
            layer.forward_cached(&input.narrow(1, start, len).unwrap(), &mut cache).unwrap()
        });
        assert_near("cached", &values(&Tensor::cat(&parts, 1).unwrap()), &values(&whole));
        // Keys and values of two sequences, for one head of two.
        assert_eq!((cache.tokens(), cache.bytes()), (9, 2 * 2 * 9 * 4 * size_of::<f32>()));

        let best = parallel::argmax(&mesh, &mappings::scatter(&mesh, &whole, 2).unwrap()).unwrap();
        assert_eq!(values(&best), values(&whole.argmax(2).unwrap()));
    });
}

#[test]
fn a_dropout_that_seeks_a_saved_position_draws_the_masks_that_came_after_it() {
    let masks = |position: Option<u64>| {
        let draw = move |mesh: Mesh| {
            let dropout = Dropout::new(&mesh, 0.5, 1).unwrap();
            position.into_iter().for_each(|position| dropout.seek(position));
            let ones = Tensor::ones((2, 50), DType::F32, &Device::Cpu).unwrap();
            [(); 3].map(|()| (dropout.position(), values(&dropout.forward_t(&ones, true).unwrap())))
        };
        on_mesh("ranks=1", draw).remove(0)
    };
    let unbroken = masks(None);
    assert!(unbroken[0].1 != unbroken[1].1 && unbroken[1].1 != unbroken[2].1);
    assert_eq!(masks(Some(unbroken[1].0))[..2], unbroken[1..]);
}

#[test]
fn dropout_masks_are_equal_on_replicas_and_independent_on_shares_and_data() {
    let masks = |mesh: Mesh| {
        let (dropout, ones) = (
            Dropout::new(&mesh, 0.25, 1).unwrap(),
            Var::ones((2, 9, 200), DType::F32, &Device::Cpu).unwrap(),
        );
        let (own, replayed) = (own_tokens(&mesh, &ones).unwrap(), dropout.clone());
        let stream =
            parallel::blocks(&mesh, &own, 1, move |_, x| replayed.forward_t(x, true)).unwrap();
        let stream = if mesh.config().sequence_parallel {
            mappings::gather(&mesh, &stream, 1).unwrap()
        } else {
            stream
        };
        let share =
            dropout.forward_share(&mappings::scatter(&mesh, &ones, 2).unwrap(), 2, true).unwrap();
        // The backward pass has drawn the same mask again.
        assert_eq!(
            values(stream.sum_all().unwrap().backward().unwrap().get(&ones).unwrap()),
            values(&stream)
        );
        assert_eq!(values(&dropout.forward_t(&own, false).unwrap()), values(&own));
        [values(&stream), values(&mappings::gather(&mesh, &share, 2).unwrap()), values(&share)]
    };
    let [one] = on_mesh("ranks=1", masks).try_into().unwrap();
    let dropped = one[0].iter().filter(|&&value| value == 0.0).count();
    assert!((800..1000).contains(&dropped) && one[0].contains(&(1.0 / 0.75)) && one[0] != one[1]);
    for layout in ["ranks=4 tp=2", "ranks=4 tp=2 sp=true level=2"] {
        let all = on_mesh(layout, masks);
        assert!(all[0][..2] == one[..2] && all[1][..2] == one[..2]);
        assert!(all[0][2] != all[1][2] && all[2][0] != all[0][0] && all[2][0] == all[3][0]);
    }
}

#[test]
fn a_model_of_parallel_layers_trains_as_on_one_rank() {
    let train = |mesh: Mesh| {
        let config = settings("optimizer.clip_norm=0.1 zero.stage=2");
        [false, true].map(|is_sharded| {
            let shards = Shards::from_var_builder(&mesh, builder(weights())).trainable();
            let table = Embedding::new(7, 10, &shards.pp("table")).unwrap();
            let (norm, layer) = (
                RmsNorm::new(10, 0.1, &shards.pp("norm")).unwrap(),
                parallel_attention(&shards, "grouped").unwrap(),
            );
            let mut synchronized =
                Synchronized::of_shards(&shards, &Strategy::default(), &config.optimizer).unwrap();
            let mut sharded = ShardedOptimizer::of_shards(&shards, &config, None).unwrap();
            let steps = (0..3).flat_map(|_| {
                let hidden =
                    tokens().apply(&table).and_then(|it| it.apply(&norm)?.apply(&layer)).unwrap();
                let loss = table.tied_head().cross_entropy(&hidden, &tokens()).unwrap();
                let update = if is_sharded {
                    sharded.backward_step(&loss, 0.01)
                } else {
                    synchronized.backward_step(&loss, 0.01)
                };
                update.map(|it| [it.loss.unwrap() as f32, it.grad_norm as f32]).unwrap()
            });
            Vec::from_iter(steps)
        })
    };
    let [expected, _] = on_mesh("ranks=1", train).remove(0);
    assert!(expected[4] < expected[0]);
    on_mesh("ranks=6 tp=3 sp=true", train)
        .iter()
        .flatten()
        .for_each(|steps| assert_near("steps", steps, &expected));
}

#[test]
fn what_cannot_be_divided_is_refused() {
    on_mesh("ranks=3 tp=3 sp=true", |mesh| {
        let shards = Shards::from_var_builder(&mesh, builder(weights()));
        assert_says(
            ColumnLinear::new(10, 2, false, &shards.pp("a")).unwrap_err(),
            &["a.weight", "tp_size = 3"],
        );
        let table = Embedding::new(7, 10, &shards.pp("table")).unwrap();
        let forward =
            |ids: &[u32]| table.forward(&Tensor::new(ids, &Device::Cpu).unwrap()).unwrap_err();
        assert_says(forward(&[1, 2]), &["axis of 2", "3 ranks"]);
        assert_says(forward(&[1, 2, 7]), &["token 7", "vocabulary of 7"]);
    });
}
