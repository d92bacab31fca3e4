//! Linear layers whose outputs or inputs the ranks divide.

use std::ops::Range;

use candle_core::{D, Error, Module, Result, Tensor};
use candle_nn::Init;
use candle_nn::init::DEFAULT_KAIMING_NORMAL;

use super::mappings::{gather, scatter, start_on};
use super::shards::Weight;
use super::vocabulary::mean_loss;
use super::{Shards, token_axis};
use crate::Mesh;
use crate::nn::autograd;
use crate::ops::exchange::{Collective, Exchange, Mapping};

/// A linear layer whose output features are divided among the tensor-parallel ranks, like Megatron's
/// `ColumnParallelLinear`. Each rank computes its own output features for all tokens.
#[derive(Clone, Debug)]
pub struct ColumnLinear {
    pub(super) weight: Weight,
    pub(super) bias: Option<Weight>,
    pub(super) gathers: bool,
}

/// A linear layer whose input features are divided among the tensor-parallel ranks, like Megatron's
/// `RowParallelLinear`. Each rank takes its own input features for all tokens, and the ranks' results are summed.
#[derive(Clone, Debug)]
pub struct RowLinear {
    weight: Weight,
    bias: Option<Weight>,
    scatters: bool,
}

/// As `candle_nn::linear` draws it.
fn first_bias(inputs: usize) -> Init {
    let bound = (inputs as f64).sqrt().recip();
    Init::Uniform { lo: -bound, up: bound }
}

impl ColumnLinear {
    /// Creates the layer as `candle_nn::linear_b` does, but loads only this rank's [`share`](Mesh::share) of the output
    /// features. `inputs` and `outputs` are the whole layer's sizes. It fails if `outputs` is below `tp_size`.
    pub fn new(inputs: usize, outputs: usize, has_bias: bool, shards: &Shards) -> Result<Self> {
        Self::of_range([inputs, outputs], shards.share(outputs)?, has_bias, shards)
    }

    pub(super) fn of_range(
        [inputs, outputs]: [usize; 2],
        own: Range<usize>,
        has_bias: bool,
        shards: &Shards,
    ) -> Result<Self> {
        let weight = shards.weight(
            "weight",
            &[outputs, inputs],
            Some((0, own.clone())),
            DEFAULT_KAIMING_NORMAL,
        )?;
        let bias =
            has_bias.then(|| shards.weight("bias", &[outputs], Some((0, own)), first_bias(inputs)));
        Ok(Self { weight, bias: bias.transpose()?, gathers: false })
    }

    /// Makes the layer return all output features on every rank, like Megatron's `gather_output=True`. Under
    /// `sequence_parallel`, the output then has only this rank's share of the tokens, as the input does.
    #[must_use]
    pub fn gathering(self) -> Self {
        Self { gathers: true, ..self }
    }

    /// Returns this rank's slice of the weight, of the shape `[this rank's outputs, inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight.tensor
    }

    /// Returns this rank's slice of the bias, if the layer has one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref().map(|bias| &bias.tensor)
    }

    /// Applies the layer to `input`, and returns the mean [`cross_entropy`](super::cross_entropy) between the resulting
    /// logits and `targets`. Every rank must pass the targets of all tokens. At `memory_optimization_level` 3, logits
    /// exist for only a chunk of the tokens at a time.
    pub fn cross_entropy(&self, input: &Tensor, targets: &Tensor) -> Result<Tensor> {
        mean_loss(&self.weight, self.bias(), input, targets)
    }

    /// The outputs of several layers side by side, for one collective. Each comes with whether
    /// several ranks hold the same slice of it.
    pub(super) fn side_by_side(layers: &[(&Self, bool)], input: &Tensor) -> Result<Tensor> {
        let (mesh, mut weights, mut biases) = (&layers[0].0.weight.mesh, Vec::new(), Vec::new());
        for &(Self { weight, bias, .. }, has_copies) in layers {
            weights.push(weight.shared(has_copies)?);
            biases.push(match bias {
                Some(bias) => bias.shared(has_copies)?,
                None => Tensor::zeros(weight.tensor.dim(0)?, input.dtype(), input.device())?,
            });
        }
        let before = Mapping::into_layer(mesh);
        let exchange = Exchange::before(before.forward, mesh, input.dim(token_axis(input))?)?;
        let output = product(&exchange, before, Mapping::IDENTITY, input, &weights)?;
        match layers.iter().any(|(layer, _)| layer.bias.is_some()) {
            true => output.broadcast_add(&Tensor::cat(&biases, 0)?),
            false => Ok(output),
        }
    }
}

impl Module for ColumnLinear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let output = Self::side_by_side(&[(self, false)], input)?;
        let mesh = &self.weight.mesh;
        match self.gathers.then(|| gather(mesh, &output, D::Minus1)).transpose()? {
            Some(all) if mesh.divides_tokens() => scatter(mesh, &all, D::Minus2),
            all => Ok(all.unwrap_or(output)),
        }
    }
}

impl RowLinear {
    /// Creates the layer as `candle_nn::linear_b` does, but loads only this rank's [`share`](Mesh::share) of the input
    /// features. `inputs` and `outputs` are the whole layer's sizes. It fails if `inputs` is below `tp_size`.
    pub fn new(inputs: usize, outputs: usize, has_bias: bool, shards: &Shards) -> Result<Self> {
        Self::of_range([inputs, outputs], shards.share(inputs)?, has_bias, shards)
    }

    pub(super) fn of_range(
        [inputs, outputs]: [usize; 2],
        own: Range<usize>,
        has_bias: bool,
        shards: &Shards,
    ) -> Result<Self> {
        let weight =
            shards.weight("weight", &[outputs, inputs], Some((1, own)), DEFAULT_KAIMING_NORMAL)?;
        let bias = has_bias.then(|| shards.weight("bias", &[outputs], None, first_bias(inputs)));
        Ok(Self { weight, bias: bias.transpose()?, scatters: false })
    }

    /// Makes the layer take all input features on every rank, like Megatron's `input_is_parallel=False`. Under
    /// `sequence_parallel`, the input then has only this rank's share of the tokens, as the output does.
    #[must_use]
    pub fn scattering(self) -> Self {
        Self { scatters: true, ..self }
    }

    /// Returns this rank's slice of the weight, of the shape `[outputs, this rank's inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight.tensor
    }

    /// Returns the bias, if the layer has one. Every rank holds all of it.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref().map(|bias| &bias.tensor)
    }

    pub(super) fn mesh(&self) -> &Mesh {
        &self.weight.mesh
    }
}

impl Module for RowLinear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (mesh, weight) = (self.mesh(), std::slice::from_ref(self.weight()));
        let input = match self.scatters {
            true if mesh.divides_tokens() => {
                &scatter(mesh, &gather(mesh, input, D::Minus2)?, D::Minus1)?
            }
            true => &scatter(mesh, input, D::Minus1)?,
            false => input,
        };
        let after = Mapping::out_of_layer(mesh);
        let exchange = Exchange::before(after.forward, mesh, input.dim(token_axis(input))?)?;
        let output = product(&exchange, Mapping::IDENTITY, after, input, weight)?;
        let Some(bias) = &self.bias else { return Ok(output) };
        output.broadcast_add(&bias.shared(mesh.divides_tokens())?)
    }
}

/// The rows of `left`, on however many axes, times a matrix.
pub(super) fn multiply(mesh: &Mesh, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let (rows, mut shape) = (left.reshape(((), left.dim(D::Minus1)?))?, left.dims().to_vec());
    let (product, (count, depth)) = (rows.matmul(right)?, rows.dims2()?);
    shape.splice(shape.len() - 1.., [right.dim(1)?]);
    mesh.charge_product([count, depth, right.dim(1)?]).map_err(Error::wrap)?;
    product.reshape(shape)
}

/// `input` times the transpose of each weight, side by side, between two mappings.
/// Only `input` is kept, and at level 0 its gathered form.
pub(in crate::nn) fn product(
    exchange: &Exchange,
    before: Mapping,
    after: Mapping,
    input: &Tensor,
    weights: &[Tensor],
) -> Result<Tensor> {
    let dim = token_axis(input);
    let (exchange, own) = (exchange.clone(), input.detach());
    if input.rank() < 2 && exchange.mesh.divides_tokens() {
        candle_core::bail!(
            "sequence_parallel needs an axis of tokens, and the input is {:?}",
            input.dims()
        );
    }
    let (whole, detached) = (
        start_on(&exchange, before.forward, &own, dim)?()?,
        Vec::from_iter(weights.iter().map(Tensor::detach)),
    );
    let parts = detached.iter().map(|weight| multiply(&exchange.mesh, &whole, &weight.t()?));
    let output = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, D::Minus1)?;
    let output = start_on(&exchange, after.forward, &output, dim)?()?;

    let (kept, gather) = if exchange.mesh.level() == 0 {
        (whole, Collective::Identity)
    } else {
        (own, before.forward)
    };
    let backward = move |upstream: &Tensor| {
        let (mesh, upstream) =
            (&exchange.mesh, start_on(&exchange, after.backward, upstream, dim)?()?);
        let arriving = start_on(&exchange, gather, &kept, dim)?;
        let of_input = multiply(mesh, &upstream, &Tensor::cat(&detached, 0)?)?;
        let (whole, leaving) = (arriving()?, start_on(&exchange, before.backward, &of_input, dim)?);
        let [upstream, whole] = [upstream, whole].map(|it| it.reshape(((), it.dim(D::Minus1)?)));
        let (of_weights, mut gradients, mut start) =
            (multiply(mesh, &upstream?.t()?, &whole?)?, Vec::new(), 0);
        for weight in &detached {
            gradients.push(Some(of_weights.narrow(0, start, weight.dim(0)?)?));
            start += weight.dim(0)?;
        }
        gradients.push(Some(leaving()?));
        Ok(gradients)
    };
    autograd::function(&Vec::from_iter(weights.iter().chain([input])), &output, backward)
}
