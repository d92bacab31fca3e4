//! Dropout whose masks follow from each value's place in the whole tensor.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::shape::Dim;
use candle_core::{D, ModuleT, Result, Tensor, bail};
use rankwise_engine::mix::mix;

use crate::mesh::{Slice, Window};
use crate::ops::exchange::{Collective, Exchange};
use crate::{Axis, Mesh};

/// A replacement for `candle_nn::Dropout` whose masks are the same for any `tp_size`. Tensor-parallel ranks draw equal
/// masks for activations that they all hold, and independent masks for activations that they divide. Ranks with
/// different data also draw independent masks.
#[derive(Clone, Debug)]
pub struct Dropout {
    mesh: Mesh,
    rate: f32,
    seed: u64,
}

impl Dropout {
    /// Creates a dropout that zeroes each value with the probability `rate`. All ranks must give the same `seed`. It
    /// fails unless `0 <= rate < 1`.
    pub fn new(mesh: &Mesh, rate: f32, seed: u64) -> Result<Self> {
        if !(0.0..1.0).contains(&rate) {
            bail!("a dropout's rate must be from 0 up to but not 1, not {rate}");
        }
        Ok(Self { mesh: mesh.clone(), rate, seed })
    }

    /// Returns how many masks all dropouts on this mesh have drawn, which serves as their RNG state. Save it with a
    /// checkpoint, and restore it with [`seek`](Self::seek).
    pub fn position(&self) -> u64 {
        self.mesh.draws().load(Relaxed)
    }

    /// Restores the RNG state of all dropouts on this mesh to a saved [`position`](Self::position).
    pub fn seek(&self, position: u64) {
        self.mesh.draws().store(position, Relaxed);
    }

    /// Applies dropout to a tensor whose axis `dim` is divided among the tensor-parallel ranks, such as the output of a
    /// [`ColumnLinear`](super::ColumnLinear). For the activations between layers, use
    /// [`forward_t`](ModuleT::forward_t).
    pub fn forward_share(
        &self,
        input: &Tensor,
        dim: impl Dim,
        is_training: bool,
    ) -> Result<Tensor> {
        self.drop_some(input, Some(dim.to_index(input.shape(), "dropout")?), is_training)
    }

    fn drop_some(
        &self,
        input: &Tensor,
        divided: Option<usize>,
        is_training: bool,
    ) -> Result<Tensor> {
        if !is_training || self.rate == 0.0 {
            return Ok(input.clone());
        }
        let (mut whole, mut slice) = (input.dims().to_vec(), None);
        if let Some(axis) = divided {
            let exchange = Exchange::before(Collective::AllGather, &self.mesh, whole[axis])?;
            slice = Some(Slice { axis, start: exchange.own().start, len: whole[axis] });
            whole[axis] = exchange.all();
        }
        let draw = self.mesh.draws().fetch_add(1, Relaxed);
        let peers = self.mesh.data_and_context();
        let place = self.mesh.rank(Axis::Pipeline) * peers.size() + peers.rank();
        let key = [self.seed, place as u64, draw].into_iter().fold(0, mix);
        let (below, kept) =
            ((f64::from(self.rate) * u64::MAX as f64) as u64, 1.0 / (1.0 - self.rate));
        let window = Window::new(&whole, slice);
        let places = window.runs(0..input.elem_count()).flatten();
        let mask = places.map(|place| if mix(key, place as u64) < below { 0.0 } else { kept });
        input
            * Tensor::from_iter(mask, input.device())?
                .reshape(input.shape())?
                .to_dtype(input.dtype())?
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, input: &Tensor, is_training: bool) -> Result<Tensor> {
        match self.mesh.divides_tokens() {
            true => self.forward_share(input, D::Minus2, is_training),
            false => self.drop_some(input, None, is_training),
        }
    }
}
