//! The Llama model, with the options that make it Qwen2 and Qwen3.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Row;
use super::architecture::{Architecture, EMBEDDING, FINAL_NORM, HEAD, layer_bias, layer_weight};
use crate::Mesh;
use crate::ops::cross_entropy::NO_TARGET;
use crate::ops::{
    Attend, CrossEntropy, Embedding, Linear, Param, Params, Result, RmsNorm, Sequences, SwiGlu,
    Tape, Tensor,
};

struct Block {
    attention_norm: Param,
    query_key_value: Vec<Param>,
    biases: Vec<Param>,
    head_norms: Option<[Param; 2]>,
    attention_output: Param,
    mlp_norm: Param,
    gate_and_up: [Param; 2],
    down: Param,
}

pub(super) struct Llama {
    pub(super) params: Arc<Params>,
    architecture: Architecture,
    embedding: Param,
    blocks: Vec<Block>,
    final_norm: Param,
    head: Param,
    /// The rotary table on the device, which grows with the longest row so far.
    rope: Mutex<Arc<Tensor>>,
}

/// Rows end to end, with no padding. A row's last token is only a target.
pub(super) struct MicroBatch {
    pub(super) inputs: Vec<u32>,
    targets: Vec<u32>,
    lengths: Vec<usize>,
}

impl MicroBatch {
    /// Rows have at least two tokens.
    pub(super) fn new(rows: &[&Row], mesh: &Mesh) -> Self {
        let mut lengths = Vec::from_iter(rows.iter().flat_map(|row| row.input_lengths()));
        let mut inputs = Vec::from_iter(
            rows.iter().flat_map(|row| &row.tokens[..row.tokens.len() - 1]).copied(),
        );
        let mut targets = Vec::from_iter(rows.iter().flat_map(|row| row.targets()));
        if mesh.divides_tokens() && inputs.len() < mesh.tp_size() {
            // Each rank needs a token.
            lengths.push(mesh.tp_size() - inputs.len());
            inputs.resize(mesh.tp_size(), 0);
            targets.resize(mesh.tp_size(), NO_TARGET);
        }
        Self { inputs, targets, lengths }
    }
}

impl Llama {
    pub(super) fn new(architecture: &Architecture, params: &Arc<Params>) -> Result<Self> {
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
            })
        };
        Ok(Self {
            params: params.clone(),
            architecture: architecture.clone(),
            embedding: params.get(EMBEDDING)?,
            blocks: (0..architecture.layers).map(block).collect::<Result<_>>()?,
            final_norm: params.get(FINAL_NORM)?,
            head: params.get(if architecture.is_tied { EMBEDDING } else { HEAD })?,
            rope: Mutex::new(Tensor::default().reshape([0, architecture.heads.width])?.into()),
        })
    }

    fn rope(&self, positions: usize) -> Result<Arc<Tensor>> {
        let (Architecture { heads, rotary, .. }, mut rope) = (&self.architecture, self.rope.lock());
        if rope.shape()[0] < positions {
            let table = rotary.table(heads.width, 0..positions.next_power_of_two())?;
            *rope = self.params.compute.kernels.upload(table)?.into();
        }
        Ok(rope.clone())
    }

    /// Leaves on the tape the summed loss of predicting each target from the tokens before it. If a
    /// backward pass is to follow, `upstream` is that loss's gradient.
    pub(super) fn loss<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        batch: &MicroBatch,
        upstream: Option<f32>,
    ) -> Result<()> {
        let Architecture { heads, norm_eps, padding, .. } = self.architecture;
        let (context, mesh) = (tape.context, tape.context.mesh());
        let heads = heads.share_of(mesh.tp_size(), mesh.tp_rank())?.heads;
        let sequences = Sequences::new(heads, &batch.lengths, |positions| self.rope(positions))?;

        tape.apply(Embedding::new(context, &self.embedding, &batch.inputs, padding)?)?;
        tape.blocks(self.blocks.len(), move |tape, layer| {
            self.blocks[layer].forward(tape, &sequences, norm_eps)
        })?;
        tape.apply(RmsNorm::new(context, &self.final_norm, norm_eps))?;
        tape.apply(CrossEntropy::new(context, tape.rows(), &self.head, &batch.targets, upstream)?)
    }
}

impl Block {
    fn forward(&self, tape: &mut Tape<'_>, sequences: &Sequences, eps: f64) -> Result<()> {
        let context = tape.context;
        tape.residual(|tape| {
            tape.apply(RmsNorm::new(context, &self.attention_norm, eps))?;
            tape.apply(Linear::column(context, tape.rows(), &self.query_key_value, &self.biases)?)?;
            if let Some(norms) = &self.head_norms {
                tape.apply(RmsNorm::of_heads(sequences.heads, norms.clone(), eps))?;
            }
            tape.apply(Attend::new(sequences))?;
            tape.apply(Linear::row(context, tape.rows(), &self.attention_output)?)
        })?;
        tape.residual(|tape| {
            tape.apply(RmsNorm::new(context, &self.mlp_norm, eps))?;
            tape.apply(Linear::column(context, tape.rows(), &self.gate_and_up, &[])?)?;
            tape.apply(SwiGlu)?;
            tape.apply(Linear::row(context, tape.rows(), &self.down)?)
        })
    }
}
