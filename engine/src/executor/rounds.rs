//! Runs a collective over a group's own links: pack by pack, segment by segment, round by round.

use std::ops::Range;
use std::sync::Arc;
use std::task::Context;

use super::round::{Halt, Memory, Progress};
use super::{Cause, Collective, Fault, Membership, Wait};
use crate::buffer::{Job, Region, Regions, Scratch};
use crate::call::{Difference, Layout, Signature, digest};
use crate::pack::first_pack;
use crate::schedule::{Schedule, Tuning, host_block};
use crate::transport::{Fabric, Lane, LinkError, Links, Traffic};

/// A running call's memory.
enum Held {
    Job(Job),
    Borrowed(Regions),
}

impl Held {
    #[inline]
    fn regions(&self) -> &Regions {
        match self {
            Self::Job(job) => &job.regions,
            Self::Borrowed(regions) => regions,
        }
    }
}

struct Running {
    call: Collective,
    held: Held,
    /// The signature's digest and the call's number, which every message carries.
    label: [u64; 2],
    /// The outputs that are being worked on. Several are fused in the staging memory.
    pack: Range<usize>,
    segment: usize,
    /// How many of the segment's rounds have been started.
    rounds_started: usize,
}

pub(super) struct Rounds {
    // Dropped first, so that no peer reads the memory below once it is freed or given back.
    links: Links,
    running: Option<Running>,
    scratch: Scratch,
    staging: Scratch,
    memory: Memory,
    schedule: Schedule,
    /// The call and the output's bytes that the schedule is the first segment of. Calls often repeat.
    planned: Option<(Signature, usize)>,
    progress: Progress,
    rank: usize,
    ranks: usize,
    block: usize,
    pub(super) members_digest: u64,
    tuning: Tuning,
}

impl Rounds {
    /// An idle executor. It opens no link until a call needs one.
    pub(super) fn new(fabric: &Arc<Fabric>, group: &Membership) -> Self {
        Self {
            links: group.links(fabric, Lane::Collective),
            running: None,
            scratch: Scratch::default(),
            staging: Scratch::default(),
            memory: Memory::EMPTY,
            schedule: Schedule::default(),
            planned: None,
            progress: Progress::new(),
            rank: group.rank,
            ranks: group.members.len(),
            block: host_block(group.members.iter().map(|&rank| fabric.connector.host_of(rank))),
            members_digest: digest(&group.members),
            tuning: fabric.tuning,
        }
    }

    /// The signature of the running call.
    pub(super) fn signature(&self) -> Option<&Signature> {
        self.running.as_ref().map(|running| &running.call.signature)
    }

    /// What the messages of call number `sequence` carry.
    #[inline]
    pub(super) fn label(&self, signature: &Signature, sequence: u64) -> [u64; 2] {
        [signature.digest(self.members_digest), sequence]
    }

    /// Starts a call on the host's memory. One that is still running is abandoned.
    #[inline(always)]
    pub(super) fn start(&mut self, call: Collective, mut job: Job, label: [u64; 2]) {
        job.started = true;
        self.begin(call, Held::Job(job), label);
    }

    /// Starts a call that has no job.
    ///
    /// # Safety
    /// The regions must be the host's, and stay alive and unused by anything else until the call is taken or
    /// abandoned, or has been given its job.
    #[inline(always)]
    pub(super) unsafe fn start_borrowed(
        &mut self,
        call: Collective,
        regions: Regions,
        label: [u64; 2],
    ) {
        self.begin(call, Held::Borrowed(regions), label);
    }

    /// Has the running call go on with the job that holds its regions.
    pub(super) fn give_job(&mut self, mut job: Job) {
        job.started = true;
        if let Some(running) = &mut self.running {
            running.held = Held::Job(job);
        }
    }

    #[inline(always)]
    fn begin(&mut self, call: Collective, held: Held, label: [u64; 2]) {
        if self.running.is_some() {
            drop(self.abandon());
        }
        self.running =
            Some(Running { call, held, label, pack: 0..0, segment: 0, rounds_started: 0 });
        self.start_pack();
        self.start_round();
    }

    /// Moves the running call on by one chunk, and says whether it moved.
    pub(super) fn step(&mut self) -> Result<bool, Fault> {
        let Some(running) = &self.running else { return Ok(false) };
        let current = running.rounds_started.checked_sub(1);
        let Some(round) = current.and_then(|index| self.schedule.rounds().get(index)) else {
            return Ok(false);
        };
        let reduction = running.call.reducer.map(|reducer| (reducer, self.ranks));
        // SAFETY: this round was started last. Its memory belongs to the job and to our scratch,
        // which are kept as they are until the round is done or the links are closed.
        let moved = unsafe { self.progress.step(round, &mut self.links, reduction) };
        let moved = moved.map_err(|halt| running.explain(halt))?;
        Ok((self.progress.is_done() && self.start_round()) || moved)
    }

    /// Whether the running call is complete.
    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.running
            .as_ref()
            .is_some_and(|running| running.rounds_started > self.schedule.rounds().len())
    }

    /// Takes the running call's job if the call is complete.
    #[inline]
    pub(super) fn take_finished(&mut self) -> Option<Job> {
        if self.is_finished() { self.take_job() } else { None }
    }

    /// Closes the links for good, and takes the running call's job.
    pub(super) fn abandon(&mut self) -> Option<Job> {
        self.links.close();
        self.take_job()
    }

    #[inline]
    fn take_job(&mut self) -> Option<Job> {
        match self.running.take()?.held {
            Held::Job(job) => Some(job),
            Held::Borrowed(_) => None,
        }
    }

    pub(super) fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    /// Takes what the links have carried since it was last taken.
    #[inline]
    pub(super) fn take_traffic(&mut self) -> Traffic {
        std::mem::take(&mut self.links.traffic)
    }

    pub(super) fn take_has_woken_peer(&mut self) -> bool {
        std::mem::take(&mut self.links.has_woken_peer)
    }

    /// What the running call is waiting for.
    pub(super) fn waits(&self) -> impl Iterator<Item = Wait> {
        self.running.iter().flat_map(|_| self.progress.waits())
    }

    /// Whether `wait` is for data on an open link, which may still come after its sender has gone.
    pub(super) fn is_on_the_wire(&self, wait: Wait) -> bool {
        wait.is_on_the_wire(&self.links)
    }

    /// Asks to be woken when the call can go on. The caller must step once more before it sleeps.
    pub(super) fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        let mut waits = self.running.iter().flat_map(|_| self.progress.waits());
        waits.try_for_each(|wait| wait.wake_on_progress(&mut self.links, context))
    }

    /// Moves to the next round, which may lie in the next segment or pack. After the last one,
    /// `rounds_started` is past the schedule's end. Says whether there was a call.
    fn start_round(&mut self) -> bool {
        while let Some(running) = &mut self.running {
            let next = self.schedule.rounds().get(running.rounds_started);
            running.rounds_started += 1;
            if let Some(round) = next {
                self.progress.start(
                    round,
                    self.memory,
                    running.label,
                    running.call.reducer.is_some(),
                );
                return true;
            }
            if running.segment + 1 < self.schedule.segments {
                running.segment += 1;
                self.plan_segment();
                continue;
            }
            let outputs = &running.held.regions().outputs;
            if running.pack.len() > 1 {
                let staged = self.staging.bytes(self.memory.output.len());
                // SAFETY: the job owns its outputs, and no round is running.
                unsafe {
                    each_part(&outputs[running.pack.clone()], staged, |o, s| o.copy_from_slice(s))
                };
            }
            if running.pack.end >= outputs.len() {
                return true;
            }
            self.start_pack();
        }
        false
    }

    /// Takes as many further outputs as fit in a pack, and at least one if there is any.
    fn start_pack(&mut self) {
        let Some(running) = &mut self.running else { return };
        let rest = &running.held.regions().outputs[running.pack.end..];
        let limit = match running.call.signature.layout {
            Layout::List { bytes_per_pack, .. } => bytes_per_pack,
            _ => 0,
        };
        let pack = match rest {
            [_] => rest,
            _ => &rest[..first_pack(rest.iter().map(|output| output.len()), limit)],
        };
        self.memory.input = running.held.regions().input;
        self.memory.output = if let [single] = pack {
            *single
        } else {
            let staged = self.staging.bytes(pack.iter().map(|output| output.len()).sum());
            // SAFETY: the job owns its outputs, and no round is running.
            unsafe { each_part(pack, staged, |output, staged| staged.copy_from_slice(output)) };
            Region::of_mut(staged)
        };
        running.pack = running.pack.end..running.pack.end + pack.len();
        running.segment = 0;
        self.plan_segment();
    }

    #[inline(always)]
    fn plan_segment(&mut self) {
        let Some(running) = &mut self.running else { return };
        running.rounds_started = 0;
        let (call, bytes) = (&running.call, self.memory.output.len());
        // The signature does not hold the lengths of an uneven all-to-all.
        let may_repeat = running.segment == 0 && call.offsets.is_none();
        if may_repeat
            && self.planned.as_ref().is_some_and(|it| it.1 == bytes && it.0 == call.signature)
        {
            return;
        }
        self.plan_anew(may_repeat);
    }

    #[inline(never)]
    fn plan_anew(&mut self, may_repeat: bool) {
        let Some(running) = &self.running else { return };
        let (call, bytes) = (&running.call, self.memory.output.len());
        let shape = call.shape((self.rank, self.ranks), self.block, bytes, self.tuning);
        self.schedule.plan(&shape, running.segment);
        self.memory.scratch = Region::of_mut(self.scratch.bytes(self.schedule.scratch_bytes));
        self.planned = may_repeat.then(|| (call.signature.clone(), bytes));
    }
}

impl Running {
    #[cold]
    fn explain(&self, halt: Halt) -> Fault {
        let (peer, header, expected) = match halt {
            Halt::Fault(fault) => return fault,
            Halt::Unexpected { peer, header, expected } => (peer, header, expected),
        };
        let signature = &self.call.signature;
        let size = signature.dtype.size();
        let cause = if header.label != self.label {
            Cause::OtherCall
        } else if signature.layout == Layout::Pairwise {
            let values = [
                format!("{} to receive", expected / size),
                format!("{} to send", header.len / size as u64),
            ];
            let call = format!("{} #{}", signature.kind, self.label[1]);
            Cause::Differs(call, Box::new(Difference { field: "length", values }))
        } else {
            Cause::Link(LinkError::Broken(format!("{} bytes came for {expected}", header.len)))
        };
        Fault { peer, cause }
    }
}

/// Calls `each` with every output and its part of the staged bytes.
///
/// # Safety
/// The outputs must be alive, and unused by anything else.
unsafe fn each_part(outputs: &[Region], mut staged: &mut [u8], each: fn(&mut [u8], &mut [u8])) {
    for output in outputs {
        let (part, rest) = staged.split_at_mut(output.len());
        // SAFETY: the caller's promise.
        each(unsafe { output.bytes_mut() }, part);
        staged = rest;
    }
}
