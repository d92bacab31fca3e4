//! A GPU in the simulator: the CPU's kernels give the values, and take a GPU's virtual time.
//!
//! The rank's thread plays the stream that kernels run on. Where a GPU's stream would wait for the event of
//! a copy or a call, that thread waits for its end, so the two overlap the same work.

use std::sync::Arc;

use rankwise_actors::rank::Rank;
use rankwise_engine::compute::cpu::Cpu;
use rankwise_engine::compute::{
    Attended, Attention, Kernels, KeyBlock, Mask, Operand, Probabilities, Target, Tensor, Update,
    View, ViewMut,
};
use rankwise_engine::update::OptimizerStep;

use crate::config::DeviceChoice;
use crate::{Config, DType, Device, Result, Session};

pub(super) struct Simulated {
    cpu: Arc<Cpu>,
    rank: Arc<Rank>,
    flops: Option<f64>,
    /// In bits a second.
    memory_bandwidth: Option<u64>,
}

fn bytes(view: View<'_>) -> usize {
    view.len() * view.dtype().size()
}

/// What a GPU reads and writes for one attention score, in a pass of two or five `products`. The scores and
/// their gradient are `f32`, and what the softmax makes of each is narrow.
pub(super) fn bytes_of_a_score(dtype: DType, products: usize) -> usize {
    let arrays = products / 2;
    arrays * 2 * size_of::<f32>() + products * dtype.size()
}

impl Simulated {
    /// Whether the rank is simulated, and its settings ask for a GPU.
    pub(super) fn is_wanted(session: &Session, config: &Config) -> bool {
        session.runtime().machine().is_simulated()
            && matches!(config.device(), DeviceChoice::Cuda(_))
    }

    pub(super) fn new(session: &Session, cpu: Arc<Cpu>) -> Self {
        let (rank, sim) = (session.world().runtime().clone(), &session.config().sim);
        Self { cpu, rank, flops: sim.flops, memory_bandwidth: sim.memory_bandwidth }
    }

    /// The CPU, after the time in which a GPU reads or writes so many bytes.
    fn moving(&self, bytes: usize) -> Result<&Cpu> {
        let seconds = self.memory_bandwidth.map(|rate| bytes as f64 * 8.0 / rate as f64);
        seconds.map_or(Ok(()), |seconds| self.rank.charge(seconds)).map(|()| &*self.cpu)
    }

    /// The CPU, after the time of so many causal `products` of attention.
    fn attending(&self, attention: Attention<'_>, dtype: DType, products: usize) -> Result<&Cpu> {
        let beyond_window = |len: usize| (len.saturating_sub(attention.window) as f64).powi(2);
        let lens = attention.sequences.iter().map(|rows| rows.len());
        let squares = lens.map(|len| (len as f64).powi(2) - beyond_window(len)).sum::<f64>();
        let operations = squares * (products * attention.queries * attention.width) as f64;
        self.flops.map_or(Ok(()), |flops| self.rank.charge(operations / flops))?;
        self.moving(squares as usize / 2 * attention.queries * bytes_of_a_score(dtype, products))
    }
}

impl Kernels for Simulated {
    fn gpu(&self) -> Option<&Device> {
        None
    }

    fn empty(&self, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
        self.cpu.empty(dtype, shape)
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        self.cpu.upload(tensor)
    }

    fn download(&self, values: View<'_>) -> Result<Tensor> {
        self.cpu.download(values)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn fill(&self, values: ViewMut<'_>, value: f32) -> Result<()> {
        self.moving(bytes(values.view()))?.fill(values, value)
    }

    fn copy(&self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        self.moving(bytes(from) + bytes(to.view()))?.copy(from, to)
    }

    fn add(&self, values: View<'_>, sums: ViewMut<'_>) -> Result<()> {
        self.moving(bytes(values) + 2 * bytes(sums.view()))?.add(values, sums)
    }

    fn scale(&self, values: View<'_>, factor: f32, mask: Mask, result: Target<'_>) -> Result<()> {
        let moved = (2 + usize::from(result.adds)) * bytes(values);
        self.moving(moved)?.scale(values, factor, mask, result)
    }

    fn sum_rows(&self, values: View<'_>, sum: Target<'_>) -> Result<()> {
        self.moving(bytes(values))?.sum_rows(values, sum)
    }

    /// The linear layers count their products' time themselves, as they do on a simulated CPU.
    fn matmul(&self, left: Operand<'_>, right: Operand<'_>, product: Target<'_>) -> Result<()> {
        self.cpu.matmul(left, right, product)
    }

    fn gather_rows(&self, table: View<'_>, rows: &[u32]) -> Result<Tensor> {
        self.moving(2 * rows.len() * bytes(table.rows(0..1)))?.gather_rows(table, rows)
    }

    fn add_rows(&self, values: View<'_>, rows: &[u32], table: ViewMut<'_>) -> Result<()> {
        self.moving(bytes(values) + 2 * values.len() * size_of::<f32>())?
            .add_rows(values, rows, table)
    }

    fn rms_norm(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        output: ViewMut<'_>,
    ) -> Result<()> {
        self.moving(2 * bytes(input))?.rms_norm(input, weight, eps, output)
    }

    fn rms_norm_backward(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        upstream: View<'_>,
        gradient: ViewMut<'_>,
    ) -> Result<Tensor> {
        self.moving(3 * bytes(input))?.rms_norm_backward(input, weight, eps, upstream, gradient)
    }

    fn rms_norm_weight_backward(
        &self,
        input: View<'_>,
        upstream: View<'_>,
        scales: View<'_>,
        gradient: Target<'_>,
    ) -> Result<()> {
        self.moving(2 * bytes(input))?.rms_norm_weight_backward(input, upstream, scales, gradient)
    }

    fn swiglu(&self, input: View<'_>) -> Result<Tensor> {
        self.moving(bytes(input) * 3 / 2)?.swiglu(input)
    }

    fn swiglu_backward(&self, input: View<'_>, upstream: View<'_>) -> Result<Tensor> {
        self.moving(2 * bytes(input) + bytes(upstream))?.swiglu_backward(input, upstream)
    }

    fn attention(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        keeps: bool,
    ) -> Result<(Tensor, Probabilities)> {
        self.attending(attention, input.dtype(), 2)?.attention(attention, input, keeps)
    }

    fn cached_attention(
        &self,
        attention: Attention<'_>,
        queries: View<'_>,
        cache: View<'_>,
    ) -> Result<Tensor> {
        self.moving(bytes(cache))?.cached_attention(attention, queries, cache)
    }

    /// A GPU computes the scores again, beside the four products of the gradients.
    fn attention_backward(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        kept: Probabilities,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        self.attending(attention, input.dtype(), 5)?
            .attention_backward(attention, input, kept, upstream)
    }

    fn attend_to_block(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        block: KeyBlock<'_>,
        output: ViewMut<'_>,
        log_sums: ViewMut<'_>,
    ) -> Result<()> {
        self.attending(attention, input.dtype(), 2)?
            .attend_to_block(attention, input, block, output, log_sums)
    }

    fn attend_to_block_backward(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        block: KeyBlock<'_>,
        result: Attended<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        self.attending(attention, input.dtype(), 5)?
            .attend_to_block_backward(attention, input, block, result, upstream)
    }

    fn log_sum_exp(&self, logits: View<'_>, targets: &[u32]) -> Result<Tensor> {
        self.moving(bytes(logits))?.log_sum_exp(logits, targets)
    }

    fn cross_entropy(&self, parts: View<'_>, loss: ViewMut<'_>) -> Result<Tensor> {
        self.moving(bytes(parts))?.cross_entropy(parts, loss)
    }

    fn cross_entropy_backward(
        &self,
        logits: Tensor,
        totals: View<'_>,
        targets: &[u32],
        scale: f32,
        dtype: DType,
    ) -> Result<Tensor> {
        let moved = bytes(logits.view()) + logits.len() * dtype.size();
        self.moving(moved)?.cross_entropy_backward(logits, totals, targets, scale, dtype)
    }

    fn sum_of_squares(&self, values: &[View<'_>]) -> Result<Tensor> {
        self.moving(values.iter().copied().map(bytes).sum())?.sum_of_squares(values)
    }

    fn exact_squares(&self, values: View<'_>) -> Result<Tensor> {
        self.moving(bytes(values))?.exact_squares(values)
    }

    fn update(&self, step: OptimizerStep, update: Update<'_>) -> Result<()> {
        let changed = bytes(update.weights.view()) + bytes(update.moments.view());
        let working = update.working.as_ref().map_or(0, |working| bytes(working.view()));
        self.moving(2 * changed + bytes(update.gradient) + working)?.update(step, update)
    }
}
