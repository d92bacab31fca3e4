//! The Llama model, with the options that make it Mistral, Qwen2 and Qwen3.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::architecture::{
    Architecture, EMBEDDING, FINAL_NORM, HEAD, LINEAR_LAYERS, layer_bias, layer_weight,
};
use super::stages::Stages;
use crate::ops::cross_entropy::NO_TARGET;
use crate::ops::{
    Adapter, Attend, Context, CrossEntropy, Embedding, KvCache, Linear, Param, Params, Result,
    RmsNorm, Sequences, SwiGlu, Tape, Tensor,
};
use crate::train::Row;
use crate::train::source::Source;
use crate::{Axis, Mesh};

struct Block {
    attention_norm: Param,
    query_key_value: Vec<Param>,
    biases: Vec<Param>,
    head_norms: Option<[Param; 2]>,
    attention_output: Param,
    mlp_norm: Param,
    gate_and_up: [Param; 2],
    down: Param,
    /// In the order of [`LINEAR_LAYERS`].
    adapters: Vec<Option<Adapter>>,
    window: usize,
}

/// Consecutive parts of the model. Without a pipeline, one stage has all.
struct Stage {
    embedding: Option<Param>,
    blocks: Vec<Block>,
    /// The final norm and the output layer.
    output: Option<[Param; 2]>,
    /// The store's indices of its parameters.
    variables: Range<usize>,
}

pub(crate) struct Llama {
    pub(crate) params: Arc<Params>,
    architecture: Architecture,
    /// This rank's, by number.
    stages: BTreeMap<usize, Stage>,
    /// The rotary table on the device, which grows with the longest row so far.
    rope: Mutex<Arc<Tensor>>,
}

/// This rank's tokens of some rows, end to end. A row's last token is only a target.
pub(crate) struct MicroBatch {
    pub(crate) inputs: Vec<u32>,
    targets: Vec<u32>,
    lengths: Vec<usize>,
}

impl MicroBatch {
    /// Rows have at least two tokens.
    pub(crate) fn new(rows: &[Row], mesh: &Mesh) -> Self {
        let (mut inputs, mut targets, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows {
            let (all_targets, mut start) = (Vec::from_iter(row.targets()), 0);
            for len in row.input_lengths() {
                let tokens = &row.tokens[start..start + len];
                // A token that is there anyway leaves the rows of a sparse embedding's gradient as they are.
                inputs.extend(mesh.context_shard(tokens, tokens[0]));
                targets.extend(mesh.context_shard(&all_targets[start..start + len], NO_TARGET));
                lengths.push(len.div_ceil(mesh.size(Axis::Context)));
                start += len;
            }
        }
        if mesh.divides_tokens() && inputs.len() < mesh.tp_size() {
            // Each rank needs a token.
            lengths.push(mesh.tp_size() - inputs.len());
            inputs.resize(mesh.tp_size(), 0);
            targets.resize(mesh.tp_size(), NO_TARGET);
        }
        Self { inputs, targets, lengths }
    }

    pub(crate) fn predicted(&self) -> usize {
        self.targets.iter().filter(|&&target| target != NO_TARGET).count()
    }
}

impl Llama {
    /// `params` has this rank's part of the `stages`.
    pub(crate) fn new(
        source: &Source,
        stages: &Stages,
        params: &Arc<Params>,
    ) -> crate::train::Result<Self> {
        let (architecture, lora, numbers) =
            (&source.architecture, source.lora.as_ref(), source.numbers()?);
        let adapter = |weight: String| {
            let Some((lora, [a, b])) = lora.zip(lora.and_then(|it| it.factor_names(&weight)))
            else {
                return Ok(None);
            };
            Ok(Some(Adapter {
                a: params.get(&a)?,
                b: params.get(&b)?,
                scale: lora.scale(),
                dropout: lora.dropout,
                number: numbers[&a],
            }))
        };
        let block = |layer| {
            let get = |part| params.get(&layer_weight(layer, part));
            let parts = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
            let biases = parts.iter().filter(|_| architecture.has_biases);
            Ok(Block {
                attention_norm: get("input_layernorm")?,
                query_key_value: parts.into_iter().map(get).collect::<Result<_>>()?,
                biases: biases
                    .map(|it| params.get(&layer_bias(layer, it)))
                    .collect::<Result<_>>()?,
                head_norms: match architecture.has_head_norms {
                    true => Some([get("self_attn.q_norm")?, get("self_attn.k_norm")?]),
                    false => None,
                },
                attention_output: get("self_attn.o_proj")?,
                mlp_norm: get("post_attention_layernorm")?,
                gate_and_up: [get("mlp.gate_proj")?, get("mlp.up_proj")?],
                down: get("mlp.down_proj")?,
                adapters: LINEAR_LAYERS
                    .iter()
                    .map(|it| adapter(layer_weight(layer, it)))
                    .collect::<Result<_>>()?,
                window: architecture.windows[layer],
            })
        };
        let (variables, mut own, mut end) = (stages.divide(&params.variables), BTreeMap::new(), 0);
        for number in stages.of_rank(params.slicing.mesh.rank(Axis::Pipeline)) {
            let head = if architecture.is_tied { EMBEDDING } else { HEAD };
            let output =
                || Ok::<_, crate::ops::Error>([params.get(FINAL_NORM)?, params.get(head)?]);
            let stage = Stage {
                embedding: (number == 0).then(|| params.get(EMBEDDING)).transpose()?,
                blocks: stages.layers[number].clone().map(&block).collect::<Result<_>>()?,
                output: (number == stages.last()).then(output).transpose()?,
                variables: end..end + variables[number].len(),
            };
            end = stage.variables.end;
            own.insert(number, stage);
        }
        Ok(Self {
            params: params.clone(),
            architecture: architecture.clone(),
            stages: own,
            rope: Mutex::new(Tensor::default().reshape([0, architecture.heads.width])?.into()),
        })
    }

    pub(crate) fn variables_of(&self, stage: usize) -> Range<usize> {
        self.stages[&stage].variables.clone()
    }

    fn rope(&self, positions: usize) -> Result<Arc<Tensor>> {
        let (Architecture { heads, rotary, .. }, mut rope) = (&self.architecture, self.rope.lock());
        if rope.shape()[0] < positions {
            let table = rotary.table(heads.width, 0..positions.next_power_of_two())?;
            *rope = self.params.compute.kernels.upload(table)?.into();
        }
        Ok(rope.clone())
    }

    /// Runs one stage. The last leaves on the tape the summed loss of predicting each target from the tokens
    /// before it. If a backward pass is to follow, `upstream` is that loss's gradient.
    pub(crate) fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        stage: usize,
        batch: &MicroBatch,
        upstream: Option<f32>,
    ) -> Result<()> {
        let Architecture { heads, norm_eps, padding, .. } = self.architecture;
        let (context, mesh, stage) = (tape.context, tape.context.mesh(), &self.stages[&stage]);
        let heads = heads.share_of(mesh.tp_size(), mesh.tp_rank())?.heads;
        let rope = |own: usize| self.rope(own * mesh.size(Axis::Context));
        let sequences = Sequences::new(heads, &batch.lengths, rope)?;

        if let Some(table) = &stage.embedding {
            tape.apply(Embedding::new(context, table, &batch.inputs, padding)?)?;
        }
        tape.blocks(stage.blocks.len(), move |tape, layer| {
            stage.blocks[layer].forward(tape, &sequences, norm_eps, None)
        })?;
        let Some([norm, head]) = &stage.output else { return Ok(()) };
        tape.apply(RmsNorm::new(context, norm, norm_eps))?;
        tape.apply(CrossEntropy::new(context, tape.rows(), head, &batch.targets, upstream)?)
    }

    /// This rank's logits for the token after `tokens`. They follow the `past` ones, whose keys and values are
    /// in the layers' `caches`.
    pub(crate) fn next_logits(
        &self,
        tokens: &[u32],
        past: usize,
        caches: &mut [KvCache],
    ) -> Result<Vec<f32>> {
        let Architecture { heads, norm_eps, .. } = self.architecture;
        let context = &Context::new(self.params.clone(), Some(tokens.len()));
        let heads = heads.share_of(context.mesh().tp_size(), context.mesh().tp_rank())?.heads;
        let sequences =
            Sequences::new(heads, &[past + tokens.len()], |positions| self.rope(positions))?;
        let mut tape = Tape::new(context, Tensor::default(), false);
        let Some(Stage { embedding: Some(table), blocks, output: Some([norm, head]), .. }) =
            self.stages.get(&0)
        else {
            return Err(crate::ops::Error::Argument("generating needs the whole model".to_owned()));
        };

        tape.apply(Embedding::new(context, table, tokens, None)?)?;
        for (block, cache) in blocks.iter().zip(caches) {
            cache.truncate(past);
            block.forward(&mut tape, &sequences, norm_eps, Some(cache))?;
        }
        tape.apply(RmsNorm::new(context, norm, norm_eps))?;
        context.last_logits(tape.value().view(), head)
    }
}

impl Block {
    fn forward(
        &self,
        tape: &mut Tape<'_>,
        sequences: &Sequences,
        eps: f64,
        cache: Option<&mut KvCache>,
    ) -> Result<()> {
        let (context, adapters) = (tape.context, &self.adapters);
        tape.residual(|tape| {
            tape.apply(RmsNorm::new(context, &self.attention_norm, eps))?;
            let inputs = Linear::column(context, tape.rows(), &self.query_key_value, &self.biases)?;
            tape.apply(inputs.with_adapters(&adapters[..3]))?;
            if let Some(norms) = &self.head_norms {
                tape.apply(RmsNorm::of_heads(sequences.heads, norms.clone(), eps))?;
            }
            match cache {
                Some(cache) => {
                    tape.map(|input| cache.attend(context, sequences, self.window, input))?
                }
                None => tape.apply(Attend::within(sequences, self.window))?,
            }
            tape.apply(
                Linear::row(context, tape.rows(), &self.attention_output)?
                    .with_adapters(&adapters[3..4]),
            )
        })?;
        tape.residual(|tape| {
            tape.apply(RmsNorm::new(context, &self.mlp_norm, eps))?;
            let gate_and_up = Linear::column(context, tape.rows(), &self.gate_and_up, &[])?;
            tape.apply(gate_and_up.with_adapters(&adapters[4..6]))?;
            tape.apply(SwiGlu)?;
            tape.apply(Linear::row(context, tape.rows(), &self.down)?.with_adapters(&adapters[6..]))
        })
    }
}
