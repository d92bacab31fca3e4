//! The Llama model, with the options that make it Qwen2 and Qwen3.

use std::sync::Arc;

use candle_core::Tensor;

use super::Row;
use super::architecture::{Architecture, EMBEDDING, FINAL_NORM, HEAD, layer_bias, layer_weight};
use crate::nn::{Attention, Heads, NO_TARGET, Parameter, Parameters, Pass, Result};

struct Block {
    attention_norm: Parameter,
    query_key_value: Vec<Parameter>,
    biases: Vec<Parameter>,
    head_norms: Option<[Parameter; 2]>,
    attention_output: Parameter,
    mlp_norm: Parameter,
    gate_and_up: [Parameter; 2],
    down: Parameter,
}

pub(super) struct Llama {
    architecture: Architecture,
    embedding: Parameter,
    blocks: Arc<[Block]>,
    final_norm: Parameter,
    head: Parameter,
}

impl Llama {
    pub(super) fn new(architecture: &Architecture, parameters: &Parameters) -> Result<Self> {
        let block = |layer| {
            let get = |part| parameters.get(&layer_weight(layer, part));
            let parts = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
            let biases = parts.iter().filter(|_| architecture.has_biases);
            Ok(Block {
                attention_norm: get("input_layernorm")?,
                query_key_value: parts.into_iter().map(get).collect::<Result<_>>()?,
                biases: biases
                    .map(|it| parameters.get(&layer_bias(layer, it)))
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
            architecture: architecture.clone(),
            embedding: parameters.get(EMBEDDING)?,
            blocks: (0..architecture.layers).map(block).collect::<Result<_>>()?,
            final_norm: parameters.get(FINAL_NORM)?,
            head: parameters.get(if architecture.is_tied { EMBEDDING } else { HEAD })?,
        })
    }

    /// The summed loss of predicting each row's targets from those before them. Rows have at least
    /// two tokens. They lie end to end with no padding, and a row's last token is only a target.
    pub(super) fn loss(&self, pass: &Pass, rows: &[&Row]) -> Result<Tensor> {
        let Architecture { heads, rotary, norm_eps, padding, .. } = self.architecture;
        let mesh = pass.mesh();
        let mut lengths: Vec<_> = rows.iter().map(|row| row.tokens.len() - 1).collect();
        let inputs = rows.iter().zip(&lengths).flat_map(|(row, &len)| &row.tokens[..len]);
        let mut inputs: Vec<_> = inputs.copied().collect();
        let mut targets: Vec<_> = rows.iter().flat_map(|row| row.targets()).collect();
        if mesh.config().sequence_parallel && inputs.len() < mesh.tp_size() {
            // Each rank needs a token.
            lengths.push(mesh.tp_size() - inputs.len());
            inputs.resize(mesh.tp_size(), 0);
            targets.resize(mesh.tp_size(), NO_TARGET);
        }
        let heads = heads.share(mesh.tp_size(), mesh.tp_rank())?.heads;
        let (attention, blocks) = (Attention::new(heads, rotary, &lengths)?, self.blocks.clone());

        let stream = pass.embed(&self.embedding, &inputs, padding)?;
        let stream = pass.blocks(&stream, blocks.len(), move |pass, layer, stream| {
            blocks[layer].forward(pass, stream, (&attention, heads), norm_eps)
        })?;
        let normed = pass.rms_norm(&stream, &self.final_norm, norm_eps)?;
        pass.cross_entropy(&normed, &self.head, &targets)
    }
}

impl Block {
    fn forward(
        &self,
        pass: &Pass,
        stream: &Tensor,
        (attention, heads): (&Attention, Heads),
        eps: f64,
    ) -> Result<Tensor> {
        let stream = pass.residual(stream, |pass, stream| {
            let normed = pass.rms_norm(stream, &self.attention_norm, eps)?;
            let mut projected = pass.column_linear(&normed, &self.query_key_value, &self.biases)?;
            if let Some(norms) = &self.head_norms {
                projected = pass.head_norm(&projected, heads, norms, eps)?;
            }
            pass.row_linear(&pass.attention(&projected, attention)?, &self.attention_output)
        })?;
        pass.residual(&stream, |pass, stream| {
            let normed = pass.rms_norm(stream, &self.mlp_norm, eps)?;
            let gated = pass.swiglu(&pass.column_linear(&normed, &self.gate_and_up, &[])?)?;
            pass.row_linear(&gated, &self.down)
        })
    }
}
