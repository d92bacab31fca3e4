//! Compares each CUDA kernel and product with its CPU twin, and times it.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rankwise::{DType, Device, ReduceOp};
use rankwise_engine::compute::cpu::Cpu;
use rankwise_engine::compute::cuda::Cuda;
use rankwise_engine::compute::{Kernels, Tensor};
use rankwise_engine::device::Reuse;
use rankwise_engine::kernel::{Operand, Reducer, Stage};
use rankwise_engine::mix::mix;

use super::twins::{self, Size, Twin};
use super::{Finding, Status, finding};

/// One value, sizes that no warp, block or tile divides, and a sequence of several blocks of queries.
const AWKWARD: [Size; 4] = [
    Size { tokens: 1, width: 1 },
    Size { tokens: 37, width: 45 },
    Size { tokens: 5, width: 1031 },
    Size { tokens: 541, width: 7 },
];
/// A kernel is timed on the first of these that takes long enough, or else on the last.
const TIMED: [Size; 3] = [
    Size { tokens: 32, width: 256 },
    Size { tokens: 512, width: 1024 },
    Size { tokens: 8192, width: 2048 },
];
const LONG_ENOUGH: Duration = Duration::from_micros(500);
const REPEATS: u32 = 4;

pub(super) struct Bench {
    cpu: Cpu,
    /// Each of its tensors is an allocation of its own, so that a memory checker sees an overrun.
    exact: Cuda,
    pooled: Cuda,
}

impl Bench {
    pub(super) fn new(gpu: &Device) -> rankwise::Result<Self> {
        let cpu = Cpu::new(rankwise_engine::host::cores())?;
        Ok(Self {
            cpu,
            exact: Cuda::new(gpu, Reuse::Never)?,
            pooled: Cuda::new(gpu, Reuse::Split)?,
        })
    }

    /// A finding for each kernel in each type, made as it is asked for.
    pub(super) fn findings(&self) -> impl Iterator<Item = Finding> {
        let all =
            twins::ALL.iter().flat_map(|twin| [DType::F32, DType::BF16].map(|dtype| (twin, dtype)));
        let checks =
            all.map(|(twin, dtype)| (format!("{} {dtype}", twin.name), self.check(twin, dtype)));
        let reductions =
            std::iter::once_with(|| ("reductions".to_owned(), self.check_reductions()));
        checks.chain(reductions).map(|(name, outcome)| match outcome {
            Ok(detail) => finding(format!("kernels: {name}"), Status::Ok, detail),
            Err(error) => finding(format!("kernels: {name}"), Status::Failed, format!("{error:#}")),
        })
    }

    /// Every type and operator of a collective, on random bits, which include NaNs and subnormal numbers.
    fn check_reductions(&self) -> anyhow::Result<String> {
        const WORDS: u64 = 150;
        let pairs =
            DType::ALL.iter().flat_map(|&dtype| ReduceOp::ALL.iter().map(move |&op| (dtype, op)));
        for (dtype, op, reducer) in
            pairs.filter_map(|(dtype, op)| Some((dtype, op, Reducer::new(dtype, op)?)))
        {
            let mask = if dtype == DType::Bool { u64::from_ne_bytes([1; 8]) } else { u64::MAX };
            let of_rank = |rank| Vec::from_iter((0..WORDS).map(|word| mix(rank, word) & mask));
            let all = Vec::from_iter((0..15).map(of_rank));
            for ranks in [2, 5, all.len()] {
                let operands =
                    Vec::from_iter(all[..ranks].iter().map(|words| bytemuck::cast_slice(words)));
                let mut expected = all[0].clone();
                let expected = bytemuck::cast_slice_mut(&mut expected);
                reducer.fold(
                    Stage::Whole,
                    expected,
                    &Vec::from_iter(operands.iter().map(|it| Operand::Bytes(it))),
                    ranks,
                );
                ensure!(
                    self.exact.reduce(dtype, op, &operands)? == expected,
                    "{op:?} of {dtype} on {ranks} ranks differs from the CPU's"
                );
            }
        }
        Ok("every type and operator gives the CPU's bits".to_owned())
    }

    fn check(&self, twin: &Twin, dtype: DType) -> anyhow::Result<String> {
        let mut worst = 0.0_f64;
        for size in AWKWARD {
            worst = worst.max(
                self.compare(&self.exact, twin, dtype, size)
                    .with_context(|| format!("on {size}"))?,
            );
        }
        let mut timed = (TIMED[0], Duration::ZERO);
        for size in TIMED {
            if timed.1 < LONG_ENOUGH {
                timed = (size, self.time(twin, dtype, size)?);
            }
        }
        let (size, time) = timed;
        worst = worst.max(
            self.compare(&self.pooled, twin, dtype, size).with_context(|| format!("on {size}"))?,
        );
        Ok(format!("within {worst:.0e} of the CPU; {size} in {time:.1?}"))
    }

    /// The largest difference in any result, as a share of that result's largest value.
    fn compare(&self, gpu: &Cuda, twin: &Twin, dtype: DType, size: Size) -> anyhow::Result<f64> {
        let results = |kernels: &dyn Kernels| -> rankwise::Result<Vec<(DType, Vec<f32>)>> {
            let outputs = (twin.prepare)(kernels, dtype, size)?()?;
            outputs
                .into_iter()
                .map(|it| Ok((it.dtype(), self.widen(kernels.to_host(it)?)?)))
                .collect()
        };
        let mut worst = 0.0_f64;
        for (number, ((stored, ours), (_, theirs))) in
            results(gpu)?.into_iter().zip(results(&self.cpu)?).enumerate()
        {
            // Values that are rounded to bf16 may differ by a few of its steps.
            let allowed = if stored.size() == 2 { 2e-2 } else { 3e-5 };
            let scale =
                theirs.iter().fold(twins::SMALLEST_SCALE, |peak, value| peak.max(value.abs()));
            for (place, (ours, theirs)) in ours.into_iter().zip(theirs).enumerate() {
                let error = f64::from((ours - theirs).abs() / scale);
                ensure!(
                    error <= allowed,
                    "value {place} of result {number} is {ours}, and the CPU's is {theirs}"
                );
                worst = worst.max(error);
            }
        }
        Ok(worst)
    }

    fn widen(&self, result: Tensor) -> rankwise::Result<Vec<f32>> {
        match result.dtype() {
            DType::F64 => Ok(vec![result.view().to_f64()? as f32]),
            _ => self.cpu.cast(result.view(), DType::F32)?.into_vec(),
        }
    }

    fn time(&self, twin: &Twin, dtype: DType, size: Size) -> rankwise::Result<Duration> {
        let mut run = (twin.prepare)(&self.pooled, dtype, size)?;
        run().and_then(|_| self.pooled.synchronize())?;
        let start = Instant::now();
        (0..REPEATS).try_for_each(|_| run().map(drop))?;
        self.pooled.synchronize().map(|()| start.elapsed() / REPEATS)
    }
}
