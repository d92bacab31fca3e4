//! A copy in pinned memory of a call's device buffers, for whatever works only on the host.

use super::TransferDirection::{CpuToGpu, GpuToCpu};
use super::{Block, Event, Placed};
use crate::Result;
use crate::buffer::Regions;
use crate::call::{CallKind, Signature};
use crate::element::DType;

/// What a call does with its outputs on this rank.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) reads: bool,
    pub(crate) writes: bool,
}

impl Access {
    /// Of a send, which has none, or a receive.
    pub(crate) const TAGGED: Self = Self { reads: false, writes: true };

    pub(crate) fn of(signature: &Signature, rank: usize) -> Self {
        let is_root = signature.root == Some(rank);
        let (reads, writes) = match signature.kind {
            CallKind::AllReduce => (true, true),
            CallKind::Reduce => (true, is_root),
            CallKind::Broadcast => (is_root, !is_root),
            CallKind::Gather => (false, is_root),
            _ => (false, true),
        };
        Self { reads, writes }
    }
}

pub(crate) struct Staged {
    /// Regions like the call's own, on the host.
    pub(crate) regions: Regions,
    _blocks: Vec<Block>,
}

// SAFETY: it gives out only addresses.
unsafe impl Sync for Staged {}

impl Staged {
    /// Copies what the call reads, once the user's stream is done with it.
    ///
    /// # Safety
    /// `regions` must be on that device, alive, and unused by any other call until this ends.
    pub(crate) async unsafe fn fetch(
        placed: &Placed,
        regions: &Regions,
        access: Access,
    ) -> Result<Self> {
        Event::all_done(&placed.ready).await?;
        let mut blocks = Vec::new();
        let outputs = regions.outputs.iter().map(|&output| (output, access.reads));
        for (region, is_read) in [(regions.input, true)].into_iter().chain(outputs) {
            let block = placed.device.core.pinned.take(region.len())?;
            if is_read {
                // SAFETY: the caller's promise, and the block is ours.
                unsafe { placed.device.transfer(Some(GpuToCpu), region, block.region()) }.await?;
                if regions.dtype == DType::Bool {
                    // SAFETY: the block is ours, and the copy has ended.
                    unsafe { block.region().make_bools() };
                }
            }
            blocks.push(block);
        }
        let outputs = blocks[1..].iter().map(Block::region).collect();
        Ok(Self {
            regions: Regions { input: blocks[0].region(), outputs, dtype: regions.dtype },
            _blocks: blocks,
        })
    }

    /// Copies back what the call has written.
    ///
    /// # Safety
    /// As for `fetch`, with the same arguments. Nothing else may be using the copy.
    pub(crate) async unsafe fn store(
        &self,
        placed: &Placed,
        regions: &Regions,
        access: Access,
    ) -> Result<()> {
        let pairs = self.regions.outputs.iter().zip(&regions.outputs).filter(|_| access.writes);
        for (&staged, &output) in pairs {
            // SAFETY: the caller's promise.
            unsafe { placed.device.transfer(Some(CpuToGpu), staged, output) }.await?;
        }
        Ok(())
    }
}
