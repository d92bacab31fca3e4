//! One team's use of MPI.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures_util::future::LocalBoxFuture;

use super::World;
use super::calls::{self, Comm};
use crate::call::{CallKind, Layout, Signature, digest};
use crate::element::ReduceOp;
use crate::library::{Communicator, LaunchOrder, Op, Setting, Team};
use crate::work::{Owner, WorkError, WorkState};
use crate::{Error, error};

/// Below this, the vote for a blocking call costs more than that call gains.
const BLOCKING_BYTES: usize = 32 << 10;

pub(super) struct MpiCommunicator {
    world: Arc<World>,
    team: Team,
    /// A pair uses the session's communicator, with a tag that its sender gives to no other pair.
    link: OnceLock<(Comm, i32)>,
    /// Then it is never freed, since MPICH would give a message that was left behind to the next one.
    has_failed: AtomicBool,
}

impl MpiCommunicator {
    pub(super) fn new(world: Arc<World>, team: Team) -> Self {
        Self { world, team, link: OnceLock::new(), has_failed: false.into() }
    }

    fn link(&self) -> Result<(Comm, i32), WorkError> {
        if calls::has_ended() {
            return Err(error::system("use MPI", "the program has ended it").into());
        }
        Ok(*self.link.get().ok_or(Error::Closed)?)
    }
}

impl Communicator for MpiCommunicator {
    fn team(&self) -> &Team {
        &self.team
    }

    fn owner(&self) -> &Owner {
        &self.world.process.owner
    }

    fn offers(&self, signature: &Signature) -> bool {
        match signature.op {
            Some(op) => calls::reduction(signature.dtype, op).is_some(),
            None => !matches!(signature.kind, CallKind::Gather | CallKind::Scatter),
        }
    }

    /// MPI has no way to make a communicator without blocking.
    fn launch_order(
        &self,
        signature: &Signature,
        is_checked: bool,
        is_native: bool,
    ) -> Option<(Arc<LaunchOrder>, u64)> {
        let len = match &signature.layout {
            Layout::Even(len) => *len,
            Layout::List { lengths, .. } => lengths.iter().sum(),
            Layout::Uneven(_) | Layout::Pairwise => 0,
        };
        let is_large = is_checked && len * signature.dtype.size() >= BLOCKING_BYTES;
        let blocks = !self.team.is_pair && (self.link.get().is_none() || (is_large && is_native));
        blocks.then(|| {
            (self.world.process.launch_order.clone(), digest(&(self.world.number, self.team.key)))
        })
    }

    fn connect<'a>(
        &'a self,
        work_state: &'a WorkState,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(async move {
            if self.link.get().is_some() || calls::has_ended() {
                return Ok(());
            }
            let link = if self.team.is_pair {
                let tag = self
                    .team
                    .share(|| Ok(self.world.new_tag().to_le_bytes().into()), work_state)
                    .await?;
                (self.world.comm, i32::from_le_bytes(tag.try_into().map_err(|_| Error::Closed)?))
            } else {
                (self.world.comm.subset(&self.team.members)?, 0)
            };
            self.link.get_or_init(|| link);
            Ok(())
        })
    }

    unsafe fn run<'a>(
        &'a self,
        op: Op<'a>,
        setting: Setting<'a>,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(async move {
            let ((comm, tag), Team { members, rank, is_pair, .. }) = (self.link()?, &self.team);
            match op {
                Op::Exchange { sends, receives } => {
                    let rank_of = |peer| if *is_pair { members[peer] } else { peer };
                    // SAFETY: the caller's promise.
                    unsafe { comm.exchange([sends, receives], (rank_of, tag), setting.work_state) }
                        .await;
                }
                Op::Collective { signature, reducer, input, output } => {
                    let place = (*rank, members.len());
                    // SAFETY: the caller's promise.
                    unsafe {
                        comm.collective(
                            signature,
                            [input, output],
                            place,
                            setting.has_turn,
                            setting.work_state,
                        )
                    }
                    .await;
                    let has_sums = signature.op == Some(ReduceOp::Average)
                        && signature.root.is_none_or(|root| root == *rank);
                    if let Some(reducer) = reducer.filter(|_| has_sums) {
                        // SAFETY: the caller's promise, and MPI has let go of it.
                        reducer.finish(unsafe { output.bytes_mut() }, members.len());
                    }
                }
            }
            Ok(())
        })
    }

    fn interrupt(&self, has_turn: bool) {
        self.world.process.taint();
        if has_turn {
            self.world.process.condemn_if_stuck();
        }
    }

    fn on_failure(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }
}

impl Drop for MpiCommunicator {
    fn drop(&mut self) {
        let is_freed = !self.team.is_pair && !*self.has_failed.get_mut();
        if let Some(&(comm, _)) = self.link.get().filter(|_| is_freed) {
            let world = self.world.clone();
            self.owner().spawn(async move || {
                comm.free();
                drop(world);
            });
        }
    }
}
