//! Runs one of our own schedules, with a library to move its messages.

use super::plan::Plan;
use crate::buffer::{Region, Scratch};
use crate::executor::{Collective, Memory};
use crate::kernel::Operand;
use crate::schedule::{Round, Schedule, Source, Tuning};
use crate::work::Trouble;

/// Operands are stored before they are reduced, so a segment bounds that memory.
const TUNING: Tuning = Tuning { small_bytes: 64 << 10, pair_bytes: 64 << 10, slice_bytes: 1 << 20 };
const ALIGNMENT: usize = 64;

impl Plan<'_> {
    /// If the call reduces, the regions must be the host's.
    pub(super) async unsafe fn rounds(
        &mut self,
        call: &Collective,
        input: Region,
        output: Region,
    ) -> Result<(), Trouble> {
        let team = self.communicator.team();
        let shape = call.shape((team.rank, team.members.len()), 1, output.len(), TUNING);
        let (mut schedule, mut scratch, mut operands) =
            (Schedule::default(), Scratch::default(), Scratch::default());
        for segment in 0.. {
            schedule.plan(&shape, segment);
            let memory = Memory {
                input,
                output,
                scratch: Region::of_mut(scratch.bytes(schedule.scratch_bytes)),
            };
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
        operands: &mut Scratch,
    ) -> Result<(), Trouble> {
        let target = round.fold.map_or(Region::EMPTY, |(_, target)| memory.at(target));
        let stride = target.len().next_multiple_of(ALIGNMENT);
        let stored = Region::of_mut(operands.bytes(stride * round.operands.len()));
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
                self.copy(memory.at(from), memory.at(to)).await?;
            }
        }
        let Some(((stage, span), reducer)) =
            round.fold.zip(call.reducer).filter(|_| !target.is_empty())
        else {
            return Ok(());
        };
        let operands = round.operands.iter().enumerate().map(|(index, source)| {
            let region = match *source {
                Source::Local(local) if local == span => return Operand::Target,
                Source::Local(local) => memory.at(local),
                Source::Peer(_) => place_of(index),
            };
            // SAFETY: it is the host's memory, alive, and apart from the target.
            Operand::Bytes(unsafe { region.bytes() })
        });
        let ranks = self.communicator.team().members.len();
        // SAFETY: as above, and the library has let go of it.
        reducer.fold(stage, unsafe { target.bytes_mut() }, &Vec::from_iter(operands), ranks);
        Ok(())
    }
}
