//! NCCL, on its device's thread. Each team has a communicator and a stream of its own.

mod api;
mod link;

use std::ffi::c_int;
use std::sync::Arc;

use api::{Api, Code, Comm};
use futures_util::future::LocalBoxFuture;
use link::Connection;

use super::{
    Communicator, DeviceReducer, DeviceStream, LastCall, LaunchOrder, Library, Loaded, Op, Setting,
    Team,
};
use crate::buffer::Region;
use crate::call::{CallKind, CollectiveCommunication, Signature};
use crate::compute::cuda::device_reducer;
use crate::device::{Access, Device, Event, Reuse, TransferDirection};
use crate::element::{DType, ReduceOp};
use crate::transport::Route;
use crate::work::{Owner, WorkError, WorkState};
use crate::{Error, Result, error};

/// `ncclUint8`, and `ncclSum`.
const BYTE: c_int = 1;
const SUM: c_int = 0;
const INVALID_USAGE: Code = 5;

/// The version of the NCCL that is installed, or what to do if there is none.
pub fn version() -> Result<String> {
    Api::get().map(Api::version)
}

/// NCCL on `device`.
pub fn load(device: Device) -> Result<Loaded> {
    if device.ordinal().is_none() {
        return Err(error::system("use NCCL", "it needs a GPU, and cluster.device is the host"));
    }
    let api = Api::get()?;
    // Loading may wait for the device, so it must come before any of NCCL's kernels.
    let reductions = device_reducer(&device).inspect_err(|cause| {
        tracing::warn!(
            "reductions that NCCL does not compute as we do will go through the host: {cause}"
        );
    });
    let keeps_order = std::env::var("NCCL_LAUNCH_ORDER_IMPLICIT").is_ok_and(|value| value == "1");
    Ok(Loaded(Box::new(Nccl {
        last_call: (!keeps_order).then(LastCall::default),
        api,
        reductions: reductions.ok(),
        device,
        launch_order: Arc::default(),
    })))
}

#[derive(Clone)]
struct Nccl {
    api: &'static Api,
    device: Device,
    reductions: Option<Arc<dyn DeviceReducer>>,
    launch_order: Arc<LaunchOrder>,
    last_call: Option<LastCall>,
}

impl Library for Nccl {
    fn route(&self) -> Route {
        Route::Nccl
    }

    fn communicator(&self, team: Team) -> Result<Arc<dyn Communicator>> {
        let on_device = DeviceStream {
            device: self.device.with_own_pool(Reuse::Split),
            stream: self.device.driver().new_stream(true)?,
            reducer: self.reductions.clone(),
            last_call: self.last_call.clone(),
        };
        let link = Arc::new(Connection::new(self.api, on_device));
        Ok(Arc::new(NcclCommunicator { nccl: self.clone(), team, link }))
    }

    fn program_order(&self) -> Option<Arc<LaunchOrder>> {
        Some(self.launch_order.clone())
    }
}

/// The `ncclDataType_t` and `ncclRedOp_t` with which NCCL reduces as we do.
///
/// It has no 16-bit integers, its minima and maxima drop NaN, and its integer average overflows.
/// It adds halves as halves, so it
/// gets those only when it is asked for by name.
fn reduction(signature: &Signature) -> Option<(c_int, c_int)> {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    use ReduceOp::{And, Average, Max, Min, Or, Product, Sum};
    let op = match (signature.dtype, signature.op?) {
        (F16 | BF16, _) if signature.communication != CollectiveCommunication::NCCL => return None,
        (F16 | BF16 | F32 | F64, Average) => 4,
        (F16 | BF16 | F32 | F64, Min | Max) => return None,
        (Bool, Sum | Or) | (_, Max) => 2,
        (Bool, Product | And) | (_, Min) => 3,
        (_, Sum) => SUM,
        (_, Product) => 1,
        _ => return None,
    };
    let element = match signature.dtype {
        I8 => 0,
        U8 | Bool => BYTE,
        I32 => 2,
        U32 => 3,
        I64 => 4,
        U64 => 5,
        F16 => 6,
        F32 => 7,
        F64 => 8,
        BF16 => 9,
        I16 | U16 => return None,
    };
    Some((element, op))
}

struct NcclCommunicator {
    nccl: Nccl,
    team: Team,
    link: Arc<Connection>,
}

impl Communicator for NcclCommunicator {
    fn team(&self) -> &Team {
        &self.team
    }

    fn owner(&self) -> &Owner {
        self.nccl.device.owner()
    }

    fn stream(&self) -> Option<&DeviceStream> {
        Some(&self.link.on_device)
    }

    fn finish<'a>(
        &'a self,
        queued: Result<Arc<Event>, WorkError>,
        work_state: &'a WorkState,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(self.link.finish(queued, work_state))
    }

    fn interrupt(&self, _: bool) {
        self.link.abort();
    }

    fn offers(&self, signature: &Signature) -> bool {
        let moves =
            matches!(signature.kind, CallKind::Broadcast | CallKind::AllGather | CallKind::Barrier);
        moves || reduction(signature).is_some()
    }

    /// Kernels of two communicators can wait for each other if ranks start them in different orders.
    fn launch_order(
        &self,
        _: &Signature,
        is_checked: bool,
        _: bool,
    ) -> Option<(Arc<LaunchOrder>, u64)> {
        (is_checked || self.team.is_pair).then(|| (self.nccl.launch_order.clone(), self.team.key))
    }

    /// A kernel that is aborted still tells its peers that its data is ready.
    fn hides_aborts(&self) -> bool {
        true
    }

    fn connect<'a>(
        &'a self,
        work_state: &'a WorkState,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(async move {
            if self.link.is_new() {
                let team = &self.team;
                let id = team.share(|| link::new_id(self.nccl.api), work_state).await?;
                self.link.connect(id, (team.rank, team.members.len()), work_state).await?;
            }
            Ok(())
        })
    }

    unsafe fn run<'a>(
        &'a self,
        op: Op<'a>,
        setting: Setting<'a>,
    ) -> LocalBoxFuture<'a, Result<(), WorkError>> {
        Box::pin(async move {
            let is_barrier = matches!(op, Op::Collective { input, .. } if input.is_empty());
            // SAFETY: the caller's promise.
            unsafe {
                match setting.on_device.filter(|_| !is_barrier) {
                    Some(_) => self.launch(op, setting).await,
                    None => self.through_device(op, setting).await,
                }
            }
        })
    }
}

/// For each `unsafe` method, the regions must be alive, and unused by anything else.
impl NcclCommunicator {
    /// Runs an op on the host's memory, with copies of it on the device.
    async unsafe fn through_device(
        &self,
        op: Op<'_>,
        setting: Setting<'_>,
    ) -> Result<(), WorkError> {
        let (device, mut blocks) = (&self.nccl.device, Vec::new());
        let (mut uploads, mut downloads) = (Vec::new(), Vec::new());
        let mut mirror = |region: Region, Access { reads, writes }| {
            // Even a barrier must reduce something, or NCCL would not wait.
            let block = device.scratch(region.len().max(1))?;
            let copy = block.region();
            uploads.extend(reads.then_some((region, copy.part(0, region.len()))));
            downloads.extend(writes.then_some((copy.part(0, region.len()), region)));
            blocks.push(block);
            Ok::<_, Error>(copy)
        };
        let (read, written) =
            (Access { reads: true, writes: false }, Access { reads: false, writes: true });
        let messages;
        let op = match op {
            Op::Collective { signature, reducer, input, output } => {
                let is_in_place = input.start() == output.start();
                let output = mirror(output, Access::of(signature, self.team.rank))?;
                let input = if is_in_place { output } else { mirror(input, read)? };
                Op::Collective { signature, reducer, input, output }
            }
            Op::Exchange { sends, receives } => {
                let mut all = |messages: &[(usize, Region)], access| {
                    messages
                        .iter()
                        .map(|&(peer, region)| Ok((peer, mirror(region, access)?)))
                        .collect::<Result<Vec<_>>>()
                };
                messages = (all(sends, read)?, all(receives, written)?);
                Op::Exchange { sends: &messages.0, receives: &messages.1 }
            }
        };
        // SAFETY: the caller's promise, and the blocks are ours until this ends.
        unsafe {
            for (from, to) in uploads {
                device.transfer(Some(TransferDirection::CpuToGpu), from, to).await?;
            }
            let queued = self.launch(op, setting).await.and_then(|()| self.link.record());
            self.link.finish(queued, setting.work_state).await?;
            for (from, to) in downloads {
                device.transfer(Some(TransferDirection::GpuToCpu), from, to).await?;
            }
        }
        Ok(())
    }

    /// Queues an op on the device's memory.
    async unsafe fn launch(&self, op: Op<'_>, setting: Setting<'_>) -> Result<(), WorkError> {
        // SAFETY: the caller's promise.
        let enqueue = |comm, stream| unsafe { enqueue(self.nccl.api, op, comm, stream) };
        self.link.launch(setting.work_state, enqueue).await
    }
}

/// # Safety
/// The regions must be on the communicator's device, and fit the op.
unsafe fn enqueue(api: &Api, op: Op<'_>, comm: Comm, stream: *mut std::ffi::c_void) -> Code {
    // SAFETY: the caller's promise.
    unsafe {
        let (signature, input, output) = match op {
            Op::Collective { signature, input, output, .. } => (signature, input, output),
            Op::Exchange { sends, receives } => {
                let mut codes = vec![(api.group_start)()];
                codes.extend(sends.iter().map(|&(peer, region)| {
                    (api.send)(region.start(), region.len(), BYTE, peer as c_int, comm, stream)
                }));
                codes.extend(receives.iter().map(|&(peer, region)| {
                    (api.receive)(region.start(), region.len(), BYTE, peer as c_int, comm, stream)
                }));
                codes.push((api.group_end)());
                return codes
                    .into_iter()
                    .find(|&code| code != 0 && code != api::IN_PROGRESS)
                    .unwrap_or(0);
            }
        };
        let (from, to, root) =
            (input.start().cast_const(), output.start(), signature.root.unwrap_or(0) as c_int);
        let count = output.len() / signature.dtype.size();
        match (signature.kind, reduction(signature)) {
            (CallKind::AllReduce, Some((element, op))) => {
                (api.all_reduce)(from, to, count, element, op, comm, stream)
            }
            (CallKind::Reduce, Some((element, op))) => {
                (api.reduce)(from, to, count, element, op, root, comm, stream)
            }
            (CallKind::ReduceScatter, Some((element, op))) => {
                (api.reduce_scatter)(from, to, count, element, op, comm, stream)
            }
            (CallKind::Broadcast, _) => {
                (api.broadcast)(from, to, output.len(), BYTE, root, comm, stream)
            }
            (CallKind::AllGather, _) => (api.all_gather)(from, to, input.len(), BYTE, comm, stream),
            (CallKind::Barrier, _) => (api.all_reduce)(from, to, 1, BYTE, SUM, comm, stream),
            _ => INVALID_USAGE,
        }
    }
}

impl Drop for NcclCommunicator {
    fn drop(&mut self) {
        let (link, open) = (self.link.clone(), self.team.open.take());
        self.owner().spawn(async move || {
            link.close().await;
            drop(open);
        });
    }
}
