//! How fast a rank computes: as `[sim]` says, or as this machine's CPU is measured to.

use std::time::{Duration, Instant};

use rankwise_engine::compute::cpu::Cpu;
use rankwise_engine::compute::{Attention, Kernels, Target, Tensor, Update};
use rankwise_engine::update::Method;
use rankwise_engine::{host, update};
use serde::Serialize;

use crate::config::DeviceChoice;
use crate::ops::Heads;
use crate::train::models::architecture::Architecture;
use crate::train::{Error, Result};
use crate::{Config, DType};

/// How long a kernel is timed for at once.
const TIME: Duration = Duration::from_millis(150);
/// The kernels take turns this often and the median counts, since a machine's speed changes from second to second.
const TURNS: usize = 7;
/// The values of an update that is larger than the caches.
const UPDATED: usize = 8 << 20;
/// What AdamW reads and writes for each of them.
const BYTES_OF_AN_UPDATE: usize = 28;

/// The speeds that a [`Plan`](super::Plan) takes each rank to have.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Rates {
    /// Floating-point operations a second in the products of linear layers.
    pub flops: f64,
    /// Floating-point operations a second in attention.
    pub attention_flops: f64,
    /// The bytes a second that other kernels read and write. With none, they take no time.
    pub memory_bytes_per_s: Option<f64>,
    /// Whether they were measured on this machine's CPU, since `sim.flops` is not set.
    pub is_measured: bool,
}

impl Rates {
    /// A measurement has the shapes of `model`, for rows of `row_len` tokens.
    pub(super) fn new(config: &Config, model: &Architecture, row_len: usize) -> Result<Self> {
        let given = config.sim.memory_bandwidth.map(|bits| bits as f64 / 8.0);
        if let Some(flops) = config.sim.flops {
            return Ok(Self {
                flops,
                attention_flops: flops,
                memory_bytes_per_s: given,
                is_measured: false,
            });
        }
        if let DeviceChoice::Cuda(_) = config.device() {
            return Err(Error::setting(
                "sim.flops",
                "a plan for GPUs needs it, such as 6e14 for an H100 in bf16",
            ));
        }
        // Ranks that run side by side share the memory's bandwidth, and perhaps a core.
        let threads =
            config.train.threads.unwrap_or((host::cores() / config.cluster.world_size).max(1));
        let ranks = (host::cores() / threads).clamp(1, config.cluster.world_size.min(8));
        let [flops, attention_flops, bytes] =
            measure(ranks, threads, (model, config.train.precision), row_len)?;
        Ok(Self {
            flops,
            attention_flops,
            memory_bytes_per_s: given.or(Some(bytes)),
            is_measured: true,
        })
    }
}

/// Does one round of work, and gives its amount.
type Kernel<'a> = Box<dyn FnMut() -> crate::Result<usize> + Send + 'a>;

fn measure(
    ranks: usize,
    threads: usize,
    (model, dtype): (&Architecture, DType),
    row_len: usize,
) -> crate::Result<[f64; 3]> {
    let cpus = (0..ranks).map(|_| Cpu::new(threads)).collect::<crate::Result<Vec<_>>>()?;
    let on_each =
        |make: for<'a> fn(&'a Cpu, &Architecture, DType, usize) -> crate::Result<Kernel<'a>>| {
            cpus.iter()
                .map(|cpu| make(cpu, model, dtype, row_len))
                .collect::<crate::Result<Vec<_>>>()
        };
    let mut kernels = [
        on_each(|cpu, model, dtype, _| products(cpu, model, dtype))?,
        on_each(|cpu, model, dtype, len| attention(cpu, model.heads, dtype, len.clamp(1, 2048)))?,
        on_each(|cpu, _, _, _| adamw(cpu))?,
    ];
    let (pool, mut rates) = (Cpu::new(ranks)?, [[0.0; TURNS]; 3]);
    for turn in 0..TURNS {
        for (kernels, rates) in kernels.iter_mut().zip(&mut rates) {
            rates[turn] = slowest_rate(&pool, kernels)?;
        }
    }
    Ok(rates.map(|mut rates| *rates.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1))
}

/// Runs the kernels side by side.
fn slowest_rate(pool: &Cpu, kernels: &mut [Kernel<'_>]) -> crate::Result<f64> {
    let time = |kernel: &mut Kernel<'_>| {
        let (start, mut amount) = (Instant::now(), 0);
        while start.elapsed() < TIME {
            amount += kernel()?;
        }
        Ok::<_, crate::Error>(amount as f64 / start.elapsed().as_secs_f64())
    };
    let rates = pool.threads().map(kernels.iter_mut(), time);
    rates.into_iter().try_fold(f64::INFINITY, |slowest, rate| Ok(slowest.min(rate?)))
}

fn filled(cpu: &Cpu, dtype: DType, shape: [usize; 2]) -> crate::Result<Tensor> {
    let values = (0..shape[0] * shape[1]).map(|place| (place % 13) as f32 / 64.0 - 0.1);
    cpu.cast(Tensor::from(Vec::from_iter(values)).reshape(shape)?.view(), dtype)
}

/// The three products of a linear layer.
fn products<'a>(cpu: &'a Cpu, model: &Architecture, dtype: DType) -> crate::Result<Kernel<'a>> {
    let [tokens, inputs, outputs] = [512, model.hidden.min(2048), model.intermediate.min(2048)];
    let (mut input, mut output) =
        (filled(cpu, dtype, [tokens, inputs])?, filled(cpu, dtype, [tokens, outputs])?);
    let (weight, mut gradient) =
        (filled(cpu, dtype, [outputs, inputs])?, cpu.zeros(DType::F32, [outputs, inputs])?);
    let (given, upstream) = (cpu.download(input.view())?, cpu.download(output.view())?);
    Ok(Box::new(move || {
        cpu.matmul(given.view().into(), weight.view().t(), output.view_mut().into())?;
        cpu.matmul(upstream.view().into(), weight.view().into(), input.view_mut().into())?;
        cpu.matmul(
            upstream.view().t(),
            given.view().into(),
            Target { view: gradient.view_mut(), adds: true },
        )?;
        Ok(6 * tokens * inputs * outputs)
    }))
}

/// Its seven causal products, forward and backward.
fn attention(cpu: &Cpu, heads: Heads, dtype: DType, len: usize) -> crate::Result<Kernel<'_>> {
    let (key_values, width) = (heads.key_values.min(8), heads.width.min(256));
    let queries = key_values * (heads.queries / heads.key_values).min(4);
    let input = filled(cpu, dtype, [len, (queries + 2 * key_values) * width])?;
    let (rope, sequence) = (filled(cpu, DType::F32, [len, width])?, 0..len);
    Ok(Box::new(move || {
        let (sequences, rope) = (std::slice::from_ref(&sequence), rope.view());
        let attention =
            Attention { queries, key_values, width, sequences, rope, window: usize::MAX };
        let (output, kept) = cpu.attention(attention, input.view(), false)?;
        cpu.attention_backward(attention, input.view(), kept, output.view())?;
        Ok(7 * len * (len + 1) * queries * width)
    }))
}

fn adamw(cpu: &Cpu) -> crate::Result<Kernel<'_>> {
    let (mut weights, gradient) =
        (filled(cpu, DType::F32, [1, UPDATED])?, filled(cpu, DType::F32, [1, UPDATED])?);
    let mut moments = cpu.zeros(DType::F32, [1, 2 * UPDATED])?;
    let method = Method::AdamW { betas: [0.9, 0.999], eps: 1e-8 };
    Ok(Box::new(move || {
        let step = method.step(0.0, 1, update::Rates { lr: 1e-4, gradient_scale: 1.0 });
        let (weights, moments) = (weights.view_mut(), moments.view_mut());
        cpu.update(
            step,
            Update { weights, gradient: gradient.view(), rows: None, moments, working: None },
        )?;
        Ok(UPDATED * BYTES_OF_AN_UPDATE)
    }))
}
