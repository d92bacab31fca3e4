//! Runs one of our own schedules, with a library to move its messages.

use super::plan::Plan;
use super::{DeviceStream, Fold};
use crate::buffer::{Region, Scratch};
use crate::device::{Block, Device};
use crate::executor::{Collective, Memory};
use crate::kernel::Operand;
use crate::schedule::{Round, Schedule, Source, Tuning};
use crate::work::WorkError;

/// Operands are stored before they are reduced, so a segment bounds that memory.
const TUNING: Tuning = Tuning {
    small_bytes: 64 << 10,
    pair_bytes: 64 << 10,
    slice_bytes: 1 << 20,
    segments_parts: true,
};
/// Each round of a GPU's library costs a launch, so its segments are longer.
const DEVICE_TUNING: Tuning = Tuning { slice_bytes: 16 << 20, ..TUNING };
const ALIGNMENT: usize = 64;

/// Memory for partial results, beside a call's own.
enum Room<'a> {
    Host(Scratch),
    Device(&'a Device, Option<Block>),
}

impl Room<'_> {
    /// It takes the place of the region that was given last.
    fn take(&mut self, bytes: usize) -> crate::Result<Region> {
        match self {
            Self::Host(scratch) => Ok(Region::of_mut(scratch.bytes(bytes))),
            Self::Device(..) if bytes == 0 => Ok(Region::EMPTY),
            Self::Device(device, block) => {
                let kept = block.take().filter(|it| it.region().len() >= bytes);
                Ok(block
                    .insert(kept.map_or_else(|| device.block(bytes), Ok)?)
                    .region()
                    .part(0, bytes))
            }
        }
    }
}

impl Plan<'_> {
    pub(super) async unsafe fn rounds(
        &mut self,
        call: &Collective,
        input: Region,
        output: Region,
    ) -> Result<(), WorkError> {
        let team = self.communicator.team();
        // All members must cut the call alike, wherever their buffers are.
        let tuning = if self.communicator.stream().is_some() { DEVICE_TUNING } else { TUNING };
        let shape = call.shape((team.rank, team.members.len()), 1, output.len(), tuning);
        let device = self.setting.on_device.map(|it| &it.device);
        let room =
            || device.map_or_else(|| Room::Host(Scratch::default()), |it| Room::Device(it, None));
        let (mut schedule, mut scratch, mut operands) = (Schedule::default(), room(), room());
        for segment in 0.. {
            schedule.plan(&shape, segment);
            let memory = Memory { input, output, scratch: scratch.take(schedule.scratch_bytes)? };
            for round in schedule.rounds() {
                // SAFETY: the caller's promise, and the scratch memory is ours.
                unsafe { self.round(call, round, memory, &mut operands) }.await?;
            }
            if segment + 1 == schedule.segments {
                break;
            }
        }
        Ok(())
    }

    async unsafe fn round(
        &mut self,
        call: &Collective,
        round: &Round,
        memory: Memory,
        operands: &mut Room<'_>,
    ) -> Result<(), WorkError> {
        let target = round.fold.map_or(Region::EMPTY, |(_, target)| memory.at(target));
        let stride = target.len().next_multiple_of(ALIGNMENT);
        let stored = operands.take(stride * round.operands.len())?;
        let place_of = |index: usize| stored.part(index * stride, target.len());
        let arrivals =
            round.operands.iter().enumerate().filter_map(|(index, source)| match *source {
                Source::Peer(peer) => Some((peer, place_of(index))),
                Source::Local(_) => None,
            });
        let sends = round.sends.iter().map(|send| (send.peer, memory.at(send.span)));
        let receives = round.receives.iter().map(|receive| (receive.peer, memory.at(receive.span)));
        // SAFETY: the caller's promise. What a round stores or copies to overlaps nothing else that it
        // uses, and the fold comes after the sends.
        unsafe {
            self.exchange(sends, receives.chain(arrivals)).await?;
            if let Some((from, to)) = round.copy {
                self.copy(memory.at(from), memory.at(to))?;
            }
        }
        let reduction = round.fold.zip(call.reducer).zip(call.signature.op);
        let Some((((stage, _), reducer), op)) = reduction.filter(|_| !target.is_empty()) else {
            return Ok(());
        };
        let operands = round.operands.iter().enumerate().map(|(index, source)| match *source {
            Source::Local(local) => memory.at(local),
            Source::Peer(_) => place_of(index),
        });
        let (operands, ranks) = (Vec::from_iter(operands), self.communicator.team().members.len());
        if let Some(DeviceStream { device, stream, reducer, .. }) = self.setting.on_device {
            let fold =
                Fold { dtype: call.signature.dtype, op, stage, target, operands: &operands, ranks };
            let reducer = reducer.as_ref().ok_or(crate::Error::Closed)?;
            // SAFETY: the caller's promise, and the exchange is before it on the stream.
            return Ok(unsafe { reducer.queue(fold, device, *stream) }?);
        }
        let operands = operands.iter().map(|operand| match operand.start() == target.start() {
            true => Operand::Target,
            // SAFETY: it is the host's memory, alive, and apart from the target.
            false => Operand::Bytes(unsafe { operand.bytes() }),
        });
        // SAFETY: as above, and the library has let go of it.
        reducer.fold(stage, unsafe { target.bytes_mut() }, &Vec::from_iter(operands), ranks);
        Ok(())
    }
}
