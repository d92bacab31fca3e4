//! The reductions of collectives on a GPU, with the bits of the host's.

use std::sync::Arc;

use super::Cuda;
use super::module::Argument::{Address, Count, Null};
use super::module::{Grid, Module};
use crate::Result;
use crate::buffer::Region;
use crate::compute::{Kernels, Tensor, misfit};
use crate::device::{Block, Device, Event, Stream};
use crate::element::{DType, ReduceOp};
use crate::kernel::{Reducer, Stage};
use crate::library::{DeviceReducer, Fold};

/// The operands of one launch. Aligned blocks of a power of two are subtrees of the order of reduction.
const OPERANDS: usize = 8;

/// As `kernels/reduce.cu` numbers them. A bool is a byte that is 0 or 1.
fn operator_code(dtype: DType, op: ReduceOp) -> usize {
    match (dtype, op) {
        (DType::Bool, ReduceOp::Sum) | (_, ReduceOp::Or) => 5,
        (_, ReduceOp::Sum | ReduceOp::Average) => 0,
        (_, ReduceOp::Product) => 1,
        (_, ReduceOp::Min) => 2,
        (_, ReduceOp::Max) => 3,
        (_, ReduceOp::And) => 4,
        (_, ReduceOp::Xor) => 6,
    }
}

pub(crate) struct Reductions {
    module: Arc<Module>,
    device: Device,
    /// Its own, so that a reduction waits for no other work.
    stream: Stream,
}

impl Reductions {
    /// Loads the kernels, which may wait for the whole device.
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let module = Module::of(device)?;
        Ok(Self { module, device: device.clone(), stream: device.driver().new_stream()? })
    }

    /// Queues `fold`, with its partial results in `blocks`.
    ///
    /// # Safety
    /// As for [`DeviceReducer::queue`].
    unsafe fn launch(&self, fold: Fold<'_>, blocks: &mut Vec<Block>) -> Result<()> {
        let Fold { dtype, op, stage, target, operands, ranks } = fold;
        let wide = Reducer::new(dtype, op)
            .ok_or_else(|| misfit(format!("{dtype} has no {op:?}")))?
            .accumulator_size();
        let from_elements = matches!(stage, Stage::Whole | Stage::Widen);
        let finishes = matches!(stage, Stage::Whole | Stage::Finish);
        let len = target.len() / if finishes { dtype.size() } else { wide };
        if operands.is_empty()
            || operands
                .iter()
                .any(|it| it.len() != len * if from_elements { dtype.size() } else { wide })
        {
            return Err(misfit("a reduction's operands do not fit its target"));
        }
        if operands.len() > OPERANDS {
            let mut partials = Vec::new();
            for operands in operands.chunks(OPERANDS) {
                let block = self.device.scratch(len * wide)?;
                let (stage, target) =
                    (if from_elements { Stage::Widen } else { Stage::Partial }, block.region());
                blocks.push(block);
                partials.push(target);
                // SAFETY: the caller's promise, and the block is ours.
                unsafe { self.launch(Fold { stage, target, operands, ..fold }, blocks) }?;
            }
            let stage = if finishes { Stage::Finish } else { Stage::Partial };
            // SAFETY: as above.
            return unsafe { self.launch(Fold { stage, operands: &partials, ..fold }, blocks) };
        }
        let addresses =
            operands.iter().copied().map(Address).chain([Null; OPERANDS]).take(OPERANDS);
        let is_narrow = wide == dtype.size();
        let divisor = if finishes && op == ReduceOp::Average { ranks } else { 0 };
        let counts = [
            operands.len(),
            len,
            operator_code(dtype, op),
            usize::from(from_elements || is_narrow),
            usize::from(finishes || is_narrow),
            divisor,
        ];
        let arguments =
            Vec::from_iter([Address(target)].into_iter().chain(addresses).chain(counts.map(Count)));
        let dtype = if dtype == DType::Bool { DType::U8 } else { dtype };
        // SAFETY: the caller's promise, and every region has `len` values of the type that it is read as.
        unsafe {
            self.module.launch_on(self.stream, "reduce", dtype, Grid::Threads(len), &arguments)
        }
    }
}

impl DeviceReducer for Reductions {
    unsafe fn queue(&self, fold: Fold<'_>, blocks: &mut Vec<Block>) -> Result<Event> {
        // SAFETY: the caller's promise.
        let launched = unsafe { self.launch(fold, blocks) };
        let done = launched.and_then(|()| Event::record(self.device.driver(), self.stream));
        // Launches before the one that failed may still be using the memory.
        done.inspect_err(|_| drop(crate::device::cuda::synchronize(&self.device, self.stream)))
    }
}

impl Drop for Reductions {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and nothing more is queued on it.
        unsafe { self.device.driver().drop_stream(self.stream) };
    }
}

impl Cuda {
    /// Reduces one operand from each rank on the GPU, as a collective would. This is for checking a GPU.
    pub fn reduce(&self, dtype: DType, op: ReduceOp, operands: &[&[u8]]) -> Result<Vec<u8>> {
        let tensors = operands
            .iter()
            .map(|&bytes| self.upload_view(bytes.into()))
            .collect::<Result<Vec<_>>>()?;
        let region =
            |it: &Tensor| Ok(Region::new(it.view().address(self.memory.0.ordinal())?, it.len()));
        let regions = tensors.iter().map(region).collect::<Result<Vec<_>>>()?;
        let first = tensors.first().ok_or_else(|| misfit("a reduction has no operands"))?;
        let fold = Fold {
            dtype,
            op,
            stage: Stage::Whole,
            target: regions[0],
            operands: &regions,
            ranks: regions.len(),
        };
        let (reductions, mut blocks) = (Reductions::new(&self.memory.0)?, Vec::new());
        self.synchronize()?;
        // SAFETY: the tensors are ours, on this device and idle, and they outlive the wait.
        unsafe { reductions.queue(fold, &mut blocks) }?;
        crate::device::cuda::synchronize(&self.memory.0, reductions.stream)?;
        Ok(self.download(first.view())?.view().host()?.to_vec())
    }
}
