//! Turns a call into a library's ops. It runs on the library's thread.

use std::sync::Arc;

use super::{Communicator, DeviceStream, MAX_BYTES, Op, Setting};
use crate::buffer::{Region, Regions, Scratch};
use crate::call::{CallKind, CollectiveCommunication, Layout};
use crate::device::{Access, Event, Placed, Staged};
use crate::executor::Collective;
use crate::pack::first_pack;
use crate::transport::Traffic;
use crate::work::{WorkError, note_progress};

/// One call's ops. Its `unsafe` methods all need the regions that they are given to be alive, unused
/// by anything else, and where `setting` says.
pub(super) struct Plan<'a> {
    pub(super) communicator: &'a dyn Communicator,
    pub(super) setting: Setting<'a>,
    /// What has been handed to the library.
    pub(super) traffic: Traffic,
}

/// A call that a library has been given.
#[derive(Default)]
pub(crate) struct Launched {
    pub(crate) traffic: Traffic,
    /// Its end on the communicator's stream, if it has been left running there.
    pub(crate) end: Option<Arc<Event>>,
}

/// A call on the device is left running if its mode asks for any order but that of the vote.
///
/// # Safety
/// As in [`Job::send_work`](crate::buffer::Job::send_work), whose arguments these are. Memory that is
/// not from a device's pool must also outlive a call that is left running.
pub(crate) async unsafe fn run_collective(
    communicator: &dyn Communicator,
    (call, is_reproducible): (&Collective, bool),
    (regions, placed): (&Regions, Option<&Placed>),
    setting: Setting<'_>,
) -> Result<Launched, WorkError> {
    let (signature, team) = (&call.signature, communicator.team());
    let is_native = is_native(communicator, call, is_reproducible);
    let reduces_on_device = communicator.stream().is_some_and(|it| it.reducer.is_some());
    let needs_host = call.reducer.is_some() && !is_native && !reduces_on_device;
    let access = Access::of(signature, team.rank);
    let body = async |plan: &mut Plan<'_>, regions: &Regions| {
        // SAFETY: the caller's promise, or else they are the staged copy.
        unsafe {
            match signature.layout {
                _ if team.is_pair && team.rank == 0 => {
                    plan.exchange([(1, regions.input)], []).await
                }
                _ if team.is_pair => plan.exchange([], [(0, regions.output())]).await,
                Layout::List { bytes_per_pack, .. } => {
                    plan.packs(call, is_native, regions, bytes_per_pack).await
                }
                _ => plan.whole(call, is_native, regions.input, regions.output()).await,
            }
        }
    };
    let chained = communicator.stream().filter(|_| signature.mode.is_in_program_order);
    chained.map_or(Ok(()), DeviceStream::follow_last_call)?;
    // SAFETY: the caller's promise.
    let mut launched = unsafe {
        where_it_can_run(communicator, (regions, placed), (needs_host, access), setting, body)
    }
    .await?;
    let is_left = signature.mode.is_stream_ordered || signature.mode.is_in_program_order;
    if let Some(end) = launched.end.take_if(|_| !is_left) {
        communicator.finish(Ok(end), setting.work_state).await?;
    }
    if let Some((end, placed)) = launched.end.as_ref().zip(placed) {
        placed.in_use_until(end);
        chained
            .into_iter()
            .flat_map(|it| &it.last_call)
            .for_each(|last| *last.lock() = Some(end.clone()));
    }
    Ok(launched)
}

/// It depends only on what all members agree on.
pub(crate) fn is_native(
    communicator: &dyn Communicator,
    call: &Collective,
    is_reproducible: bool,
) -> bool {
    let signature = &call.signature;
    let fits = match (signature.kind, &signature.layout) {
        (CallKind::AllReduce | CallKind::Reduce | CallKind::Broadcast | CallKind::Barrier, _) => {
            true
        }
        (_, Layout::Even(len)) => {
            len * signature.dtype.size() <= MAX_BYTES / communicator.team().members.len()
        }
        _ => false,
    };
    let wants_ring = signature.communication == CollectiveCommunication::RING
        && matches!(signature.kind, CallKind::AllReduce | CallKind::AllGather);
    fits && !wants_ring
        && !(is_reproducible && call.reducer.is_some())
        && communicator.offers(signature)
}

/// Runs `body` on the call's own memory, or on a pinned copy if that is on a device that will not do.
async unsafe fn where_it_can_run<'a>(
    communicator: &'a dyn Communicator,
    (regions, placed): (&Regions, Option<&'a Placed>),
    (needs_host, access): (bool, Access),
    setting: Setting<'a>,
    body: impl AsyncFnOnce(&mut Plan<'a>, &Regions) -> Result<(), WorkError>,
) -> Result<Launched, WorkError> {
    communicator.connect(setting.work_state).await?;
    let mut plan = Plan { communicator, setting, traffic: Traffic::default() };
    let is_usable =
        |it: &&DeviceStream| !needs_host && placed.is_some_and(|at| at.device == it.device);
    let mut end = None;
    match (placed, communicator.stream().filter(is_usable)) {
        (None, _) => body(&mut plan, regions).await?,
        (Some(placed), None) => {
            // SAFETY: the caller's promise.
            let staged = unsafe { Staged::fetch(placed, regions, access) }.await?;
            body(&mut plan, &staged.regions).await?;
            // SAFETY: as above, and the library has let go of the copy.
            unsafe { staged.store(placed, regions, access) }.await?;
        }
        (Some(placed), Some(on_device)) => {
            plan.setting.on_device = Some(on_device);
            let (driver, stream) = (on_device.device.driver(), on_device.stream);
            let queued = async {
                placed.ready.iter().try_for_each(|event| driver.hold(stream, event))?;
                body(&mut plan, regions).await?;
                Ok(Arc::new(Event::record(driver, stream)?))
            };
            match queued.await {
                Ok(event) => end = Some(event),
                failed => communicator.finish(failed, setting.work_state).await?,
            }
        }
    }
    Ok(Launched { traffic: plan.traffic, end })
}

fn pieces(region: Region) -> impl Iterator<Item = Region> {
    (0..region.len()).step_by(MAX_BYTES).map(move |start| region.part(start, MAX_BYTES))
}

impl Plan<'_> {
    /// Fuses neighbours in the list, as far as they fit a pack.
    async unsafe fn packs(
        &mut self,
        call: &Collective,
        is_native: bool,
        regions: &Regions,
        limit: usize,
    ) -> Result<(), WorkError> {
        let (mut rest, mut on_host) = (&regions.outputs[..], Scratch::default());
        while !rest.is_empty() {
            let pack;
            (pack, rest) = rest.split_at(first_pack(rest.iter().map(|it| it.len()), limit));
            let bytes = pack.iter().map(|output| output.len()).sum();
            let on_device = self.setting.on_device.filter(|_| pack.len() > 1);
            let block = on_device.map(|it| it.device.block(bytes)).transpose()?;
            let fused = match (pack, &block) {
                ([single], _) => *single,
                (_, Some(block)) => block.region(),
                (_, None) => Region::of_mut(on_host.bytes(bytes)),
            };
            let mut start = 0;
            let parts = pack.iter().filter(|_| pack.len() > 1).map(|&output| {
                start += output.len();
                (output, fused.part(start - output.len(), output.len()))
            });
            let parts = Vec::from_iter(parts);
            // SAFETY: the caller's promise, and the fused memory is ours and where the outputs are.
            unsafe {
                for &(output, part) in &parts {
                    self.copy(output, part)?;
                }
                self.whole(call, is_native, Region::EMPTY, fused).await?;
                for &(output, part) in &parts {
                    self.copy(part, output)?;
                }
            }
        }
        Ok(())
    }

    async unsafe fn whole(
        &mut self,
        call: &Collective,
        is_native: bool,
        input: Region,
        output: Region,
    ) -> Result<(), WorkError> {
        let (signature, reducer) = (&call.signature, call.reducer);
        let calls: Vec<_> = match signature.kind {
            // SAFETY: the caller's promise.
            _ if !is_native => return unsafe { self.rounds(call, input, output) }.await,
            CallKind::Barrier => vec![(Region::EMPTY, Region::EMPTY)],
            CallKind::AllReduce | CallKind::Reduce | CallKind::Broadcast => {
                pieces(output).map(|piece| (piece, piece)).collect()
            }
            _ => Vec::from_iter((!output.is_empty()).then_some((input, output))),
        };
        let access = Access::of(signature, self.communicator.team().rank);
        for (input, output) in calls {
            let is_read = access.reads || input.start() != output.start();
            self.traffic.sent += if is_read { input.len() as u64 } else { 0 };
            self.traffic.received += if access.writes { output.len() as u64 } else { 0 };
            // SAFETY: the caller's promise.
            unsafe { self.run(Op::Collective { signature, reducer, input, output }) }.await?;
        }
        Ok(())
    }

    pub(super) async unsafe fn exchange(
        &mut self,
        sends: impl IntoIterator<Item = (usize, Region)>,
        receives: impl IntoIterator<Item = (usize, Region)>,
    ) -> Result<(), WorkError> {
        let cut = |(peer, region)| pieces(region).map(move |piece| (peer, piece));
        let sends = &Vec::from_iter(sends.into_iter().flat_map(cut));
        let receives = &Vec::from_iter(receives.into_iter().flat_map(cut));
        let bytes = |messages: &[(usize, Region)]| {
            messages.iter().map(|(_, r)| r.len() as u64).sum::<u64>()
        };
        self.traffic.sent += bytes(sends);
        self.traffic.received += bytes(receives);
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.run(Op::Exchange { sends, receives }) }.await
    }

    async unsafe fn run(&self, op: Op<'_>) -> Result<(), WorkError> {
        if self.setting.work_state.is_cancelled() {
            return Err(crate::Error::Closed.into());
        }
        note_progress();
        // SAFETY: the caller's promise.
        unsafe { self.communicator.run(op, self.setting) }.await
    }

    /// The regions must also be equally long and apart.
    pub(super) unsafe fn copy(&self, from: Region, to: Region) -> crate::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.setting.on_device {
                _ if to.is_empty() => {}
                Some(it) => it.device.driver().copy(it.stream, None, from, to)?,
                None => to.bytes_mut().copy_from_slice(from.bytes()),
            }
        }
        Ok(())
    }
}
