//! Compares each CUDA kernel and product with its CPU twin, and times it.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rankwise::{DType, Device};
use rankwise_engine::compute::cpu::Cpu;
use rankwise_engine::compute::cuda::Cuda;
use rankwise_engine::compute::{Kernels, Tensor};
use rankwise_engine::device::Reuse;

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
        all.map(|(twin, dtype)| {
            let name = format!("kernels: {} {dtype}", twin.name);
            match self.check(twin, dtype) {
                Ok(detail) => finding(name, Status::Ok, detail),
                Err(error) => finding(name, Status::Failed, format!("{error:#}")),
            }
        })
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
