//! The reductions of collectives on a GPU, with the bits of the host's.

use std::sync::Arc;

use super::Cuda;
use super::module::Argument::{Address, Count, Null};
use super::module::{Grid, Module};
use crate::Result;
use crate::buffer::Region;
use crate::compute::{Kernels, Tensor, misfit};
use crate::device::{Device, Stream};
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

/// Loads the kernels, which may wait for the whole device.
pub(crate) fn device_reducer(device: &Device) -> Result<Arc<dyn DeviceReducer>> {
    Ok(Module::of(device)?)
}

impl DeviceReducer for Module {
    unsafe fn queue(&self, fold: Fold<'_>, device: &Device, stream: Stream) -> Result<()> {
        let Fold { dtype, op, stage, target, operands, ranks } = fold;
        let wide = Reducer::new(dtype, op)
            .ok_or_else(|| misfit(format!("{dtype} has no {op:?}")))?
            .accumulator_size();
        let from_elements = stage.is_from_elements();
        let finishes = stage.finishes();
        let len = target.len() / if finishes { dtype.size() } else { wide };
        if operands.is_empty()
            || operands
                .iter()
                .any(|it| it.len() != len * if from_elements { dtype.size() } else { wide })
        {
            return Err(misfit("a reduction's operands do not fit its target"));
        }
        if operands.len() > OPERANDS {
            let (mut blocks, mut partials) = (Vec::new(), Vec::new());
            for operands in operands.chunks(OPERANDS) {
                let block = device.block(len * wide)?;
                let (stage, target) =
                    (if from_elements { Stage::Widen } else { Stage::Partial }, block.region());
                blocks.push(block);
                partials.push(target);
                // SAFETY: the caller's promise, and the block is ours.
                unsafe { self.queue(Fold { stage, target, operands, ..fold }, device, stream) }?;
            }
            let stage = if finishes { Stage::Finish } else { Stage::Partial };
            // SAFETY: as above.
            return unsafe {
                self.queue(Fold { stage, operands: &partials, ..fold }, device, stream)
            };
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
        unsafe { self.launch_on(stream, "reduce", dtype, Grid::Threads(len), &arguments) }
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
        // SAFETY: the tensors are ours and on this device, and all their users are on its stream.
        unsafe { self.module.queue(fold, &self.memory.0, self.memory.0.stream()) }?;
        Ok(self.download(first.view())?.view().host()?.to_vec())
    }
}
