//! Grouped-query attention, whose heads the ranks divide.

use std::sync::Arc;

use candle_core::{D, DType, Error, Module, Result, Tensor, bail};

use super::{ColumnLinear, RowLinear, Shards};
use crate::nn::recompute::recomputed;
use crate::ops::{self, HeadShare, Heads, Rotary};
use crate::{Axis, Mesh};

/// Causal grouped-query self-attention with its four projections, whose heads are divided among the tensor-parallel
/// ranks. It takes inputs of the shape `[batch, tokens, hidden]`.
///
/// Under context parallelism, the tokens are this rank's [`context_shard`](Mesh::context_shard), and the ranks attend
/// to each other's tokens by `context_parallel.method`. That part runs on the CPU in `f32`, so tensors on a GPU are
/// copied there and back.
#[derive(Clone, Debug)]
pub struct SelfAttention {
    query: ColumnLinear,
    key: ColumnLinear,
    value: ColumnLinear,
    output: RowLinear,
    own: Heads,
    /// Whether several ranks hold the same key and value head.
    has_copies: bool,
    rotary: Option<Rotary>,
}

/// One layer's KV cache for [`SelfAttention::forward_cached`]: the keys and values of earlier tokens, for this rank's
/// heads only. The default is an empty cache.
#[derive(Clone, Debug, Default)]
pub struct KeyValueCache(Option<[Tensor; 2]>);

impl KeyValueCache {
    /// Returns the number of tokens that are cached for each sequence.
    pub fn tokens(&self) -> usize {
        self.0.as_ref().map_or(0, |[keys, _]| keys.dims()[2])
    }

    /// Returns the size of the cached keys and values in bytes.
    pub fn bytes(&self) -> usize {
        self.0.iter().flatten().map(|it| it.elem_count() * it.dtype().size_in_bytes()).sum()
    }
}

impl SelfAttention {
    /// Loads this rank's [`share`](Heads::share) of the heads from `q_proj`, `k_proj`, `v_proj` and `o_proj` in
    /// `shards`. `heads` describes the whole layer. `has_biases[0]` says whether the first three projections have a
    /// bias, and `has_biases[1]` whether `o_proj` has one.
    pub fn new(
        hidden: usize,
        heads: Heads,
        rotary: Option<Rotary>,
        has_biases: [bool; 2],
        shards: &Shards,
    ) -> Result<Self> {
        let mesh = shards.mesh();
        let HeadShare { heads: own, queries, key_values } =
            heads.share(mesh.tp_size(), mesh.tp_rank())?;
        rotary.iter().try_for_each(|_| heads.check_rotary())?;
        let column = |name, count: usize, own| {
            let shards = shards.pp(name);
            ColumnLinear::of_range([hidden, count * heads.width], own, has_biases[0], &shards)
        };
        let output = shards.pp("o_proj");
        Ok(Self {
            query: column("q_proj", heads.queries, queries.clone())?,
            key: column("k_proj", heads.key_values, key_values.clone())?,
            value: column("v_proj", heads.key_values, key_values)?,
            output: RowLinear::of_range(
                [heads.output_width(), hidden],
                queries,
                has_biases[1],
                &output,
            )?,
            has_copies: heads.key_values < mesh.tp_size(),
            own,
            rotary,
        })
    }

    /// Runs attention for new tokens that follow those in `cache`, and appends their keys and values to the cache. No
    /// gradient reaches the earlier tokens. It fails under context parallelism.
    pub fn forward_cached(&self, input: &Tensor, cache: &mut KeyValueCache) -> Result<Tensor> {
        if self.output.mesh().size(Axis::Context) > 1 {
            bail!("a cache of keys and values needs context_parallel.cp_size = 1");
        }
        let (rows, rope) = self.project(input, cache.tokens())?;
        self.output.forward(&weigh(self.own, rope.as_deref(), &rows, cache)?)
    }

    fn project(&self, input: &Tensor, first: usize) -> Result<(Tensor, Option<Arc<ops::Tensor>>)> {
        if input.rank() != 3 {
            bail!("attention takes the shape [batch, tokens, hidden], not {:?}", input.dims());
        }
        let layers =
            [(&self.query, false), (&self.key, self.has_copies), (&self.value, self.has_copies)];
        let rows = ColumnLinear::side_by_side(&layers, input)?;
        let positions = first..first + rows.dim(1)? * self.output.mesh().size(Axis::Context);
        let rope = self.rotary.map(|it| it.table(self.own.width, positions)).transpose();
        Ok((rows, rope.map_err(Error::wrap)?.map(Arc::new)))
    }
}

impl Module for SelfAttention {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (rows, rope) = self.project(input, 0)?;
        self.output.forward(&attend(self.output.mesh(), self.own, rope, &rows)?)
    }
}

/// Each row holds the query, key and value heads. From level 1, the scores are not kept.
pub(in crate::nn) fn attend(
    mesh: &Mesh,
    heads: Heads,
    rope: Option<Arc<ops::Tensor>>,
    rows: &Tensor,
) -> Result<Tensor> {
    if let Some(group) = mesh.group(Axis::Context) {
        return super::context::attend((mesh, group), heads, rope, rows);
    }
    let run =
        move |rows: &Tensor| weigh(heads, rope.as_deref(), rows, &mut KeyValueCache::default());
    if mesh.level() == 0 { run(rows) } else { recomputed(mesh, rows, 1, move |_, rows| run(rows)) }
}

fn weigh(
    heads: Heads,
    rope: Option<&ops::Tensor>,
    rows: &Tensor,
    cache: &mut KeyValueCache,
) -> Result<Tensor> {
    let (Heads { queries: count, key_values: shared, width }, (batch, len, _)) =
        (heads, rows.dims3()?);
    let rows = rows.reshape((batch, len, (), width))?;
    let take = |first, count| rows.narrow(2, first, count)?.transpose(1, 2)?.contiguous();
    let turn = |heads: Tensor| rope.map_or(Ok(heads.clone()), |rope| rotate(rope, &heads));
    let (earlier, queries) = (cache.tokens(), turn(take(0, count)?)?);
    let (mut keys, mut values) = (turn(take(count, shared)?)?, take(count + shared, shared)?);
    if let Some([old_keys, old_values]) = &cache.0 {
        (keys, values) =
            (Tensor::cat(&[old_keys, &keys], 2)?, Tensor::cat(&[old_values, &values], 2)?);
    }
    cache.0 = Some([keys.detach(), values.detach()]);

    // The query heads that share a key head are more rows of one product.
    let (seen, queries) = (earlier + len, queries.reshape((batch, shared, (), width))?);
    // Scaled first, since the product could overflow f16.
    let queries = (queries * f64::from(heads.scale()))?;
    let scores =
        queries.matmul(&keys.t()?)?.to_dtype(DType::F32)?.reshape((batch, count, len, seen))?;
    let hidden = |at| if at % seen > earlier + at / seen { f32::NEG_INFINITY } else { 0.0 };
    let mask =
        Tensor::from_iter((0..len * seen).map(hidden), rows.device())?.reshape((len, seen))?;
    let scores = scores.broadcast_add(&mask)?;
    let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.to_dtype(rows.dtype())?;
    let output = weights.reshape((batch, shared, (), seen))?.matmul(&values)?;
    output.reshape((batch, count, len, width))?.transpose(1, 2)?.reshape((batch, len, ()))
}

/// Turns heads of the shape `[.., positions, width]` by a [`Rotary::table`].
fn rotate(rope: &ops::Tensor, heads: &Tensor) -> Result<Tensor> {
    let (positions, width) = (heads.dim(D::Minus2)?, heads.dim(D::Minus1)?);
    let table = rope.view().rows(0..positions).host::<f32>().map_err(Error::wrap)?;
    let table =
        Tensor::from_slice(table, (positions, width), heads.device())?.to_dtype(heads.dtype())?;
    let half =
        |values: &Tensor, which: usize| values.narrow(D::Minus1, which * width / 2, width / 2);
    let [cos, sin, x, y] = [half(&table, 0)?, half(&table, 1)?, half(heads, 0)?, half(heads, 1)?];
    let firsts = (x.broadcast_mul(&cos)? - y.broadcast_mul(&sin)?)?;
    let seconds = (y.broadcast_mul(&cos)? + x.broadcast_mul(&sin)?)?;
    Tensor::cat(&[firsts, seconds], D::Minus1)?.contiguous()
}
