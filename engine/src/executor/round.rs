//! Runs one round of a schedule.

use smallvec::SmallVec;

use super::{Fault, Wait};
use crate::buffer::Region;
use crate::kernel::{self, Operand, Reducer, Stage};
use crate::schedule::{Place, Round, Source, Span};
use crate::transport::{Header, LONG_FRAME_BYTES, Links, Outgoing, Usage};

/// The most bytes that one step reduces for one peer.
const CHUNK: usize = 256 << 10;
/// The local copy keeps pace with a send through shared memory, so that an all-gather reads its input once.
const COPY_CHUNK: usize = LONG_FRAME_BYTES;

/// The memory that spans refer to.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) input: Region,
    pub(crate) output: Region,
    pub(crate) scratch: Region,
}

impl Memory {
    pub(super) const EMPTY: Self =
        Self { input: Region::EMPTY, output: Region::EMPTY, scratch: Region::EMPTY };

    pub(crate) fn at(&self, span: Span) -> Region {
        match span.place {
            Place::Input => self.input,
            Place::Output => self.output,
            Place::Scratch => self.scratch,
        }
        .part(span.start, span.len)
    }
}

/// A message on its way in.
struct Arrival {
    peer: usize,
    /// Where it is stored; for an operand, the fold's target.
    region: Region,
    has_header: bool,
    stored: usize,
}

/// What stopped a round.
pub(super) enum Halt {
    Fault(Fault),
    /// A peer's message is not the expected one, of this many bytes.
    Unexpected {
        peer: usize,
        header: Header,
        expected: usize,
    },
}

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Arrival {
    fn new(peer: usize, region: Region) -> Self {
        Self { peer, region, has_header: false, stored: 0 }
    }

    /// Checks the header once it has come, and says whether it came just now.
    #[inline(always)]
    fn take_header(&mut self, links: &mut Links, label: [u64; 2]) -> Result<bool, Halt> {
        let (peer, expected) = (self.peer, self.region.len());
        if self.has_header {
            return Ok(false);
        }
        let Some(receiver) = links.receiver(peer) else { return Ok(false) };
        let Some(header) = receiver.header().map_err(Fault::link(peer))? else { return Ok(false) };
        if header != (Header { label, len: expected as u64 }) {
            return Err(Halt::Unexpected { peer, header, expected });
        }
        self.has_header = true;
        Ok(true)
    }

    fn is_done(&self) -> bool {
        self.has_header && self.stored == self.region.len()
    }
}

/// How far the current round has come. Starting another reuses its memory.
pub(super) struct Progress {
    memory: Memory,
    label: [u64; 2],
    sends: Vec<(usize, Outgoing)>,
    receives: Vec<Arrival>,
    operands: Vec<Arrival>,
    /// What is left to copy: from, then to.
    copy: (Region, Region),
    /// What is left of the fold's target, and how much of it is done.
    unfolded: Region,
    folded: usize,
    /// The operand that the fold last had to wait for.
    starved_by: Option<usize>,
    /// Whether it has yet to take a step.
    is_new: bool,
}

impl Progress {
    pub(super) fn new() -> Self {
        Self {
            memory: Memory::EMPTY,
            label: [0; 2],
            sends: Vec::new(),
            receives: Vec::new(),
            operands: Vec::new(),
            copy: (Region::EMPTY, Region::EMPTY),
            unfolded: Region::EMPTY,
            folded: 0,
            starved_by: None,
            is_new: false,
        }
    }

    pub(super) fn start(&mut self, round: &Round, memory: Memory, label: [u64; 2], reduces: bool) {
        let target = round.fold.map(|(_, target)| target);
        (self.memory, self.label, self.folded, self.starved_by) = (memory, label, 0, None);
        self.is_new = true;
        self.unfolded = target.map_or(Region::EMPTY, |target| memory.at(target));
        let copy = round.copy.map(|(from, to)| (memory.at(from), memory.at(to)));
        self.copy = copy.unwrap_or((Region::EMPTY, Region::EMPTY));
        self.sends.clear();
        let streams = reduces || round.receives_bytes() || round.only_sends_one();
        let usage = if streams { Usage::Streamed } else { Usage::Kept };
        for send in &round.sends {
            let usage = if target == Some(send.span) { Usage::Overwritten } else { usage };
            self.sends.push((send.peer, Outgoing::new(label, memory.at(send.span), usage)));
        }
        self.receives.clear();
        for receive in &round.receives {
            self.receives.push(Arrival::new(receive.peer, memory.at(receive.span)));
        }
        self.operands.clear();
        for source in &round.operands {
            if let Source::Peer(peer) = *source {
                self.operands.push(Arrival::new(peer, self.unfolded));
            }
        }
    }

    #[inline]
    pub(super) fn is_done(&self) -> bool {
        self.unfolded.is_empty()
            && self.copy.1.is_empty()
            && self.sends.iter().all(|(_, message)| message.is_done())
            && self.receives.iter().all(Arrival::is_done)
            && self.operands.iter().all(|arrival| arrival.has_header)
    }

    pub(super) fn waits(&self) -> impl Iterator<Item = Wait> {
        let sends = self.sends.iter().filter(|(_, message)| !message.is_done());
        let receives = self.receives.iter().filter(|arrival| !arrival.is_done());
        let operands =
            self.operands.iter().filter(|a| !a.has_header || self.starved_by == Some(a.peer));
        let arrivals = receives.chain(operands).map(|arrival| Wait::Receiving(arrival.peer));
        sends.map(|(peer, _)| Wait::Sending(*peer)).chain(arrivals)
    }

    /// Moves every part of the round on by one chunk, and says whether any moved.
    ///
    /// # Safety
    /// `round` must be the one that was started. Its memory must be alive and unused by anything
    /// else until the round is done or `links` is closed.
    pub(super) unsafe fn step(
        &mut self,
        round: &Round,
        links: &mut Links,
        reduction: Option<(Reducer, usize)>,
    ) -> Result<bool, Halt> {
        let mut moved = false;
        // If a peer has sent already, its header comes while ours goes out.
        if std::mem::take(&mut self.is_new) {
            self.receives.iter().for_each(|arrival| links.prefetch(arrival.peer));
            self.operands.iter().for_each(|arrival| links.prefetch(arrival.peer));
        }
        for (peer, message) in self.sends.iter_mut().filter(|(_, message)| !message.is_done()) {
            // SAFETY: the memory is alive, and only a fold writes to it, to released bytes.
            moved |= unsafe { links.send(*peer, message) }.map_err(Fault::link(*peer))?;
        }
        if !self.copy.1.is_empty() {
            let (from, to) = self.copy;
            let piece = (from.part(0, COPY_CHUNK), to.part(0, COPY_CHUNK));
            // SAFETY: the memory is alive, and a round's other steps do not use what it copies to.
            unsafe { kernel::copy_piece(piece.0.bytes(), piece.1.bytes_mut(), to.len()) };
            self.copy = (from.part(COPY_CHUNK, usize::MAX), to.part(COPY_CHUNK, usize::MAX));
            moved = true;
        }
        for arrival in &mut self.receives {
            moved |= arrival.take_header(links, self.label)?;
            if arrival.has_header && !arrival.is_done() {
                // SAFETY: the memory is alive, and a round's other steps do not use this span.
                let rest = unsafe { arrival.region.part(arrival.stored, usize::MAX).bytes_mut() };
                let stored = links.read(arrival.peer, rest).map_err(Fault::link(arrival.peer))?;
                arrival.stored += stored;
                moved |= stored > 0;
            }
        }
        for arrival in &mut self.operands {
            moved |= arrival.take_header(links, self.label)?;
        }
        let can_fold = !self.unfolded.is_empty() && self.operands.iter().all(|a| a.has_header);
        if let (true, Some(reduction)) = (can_fold, reduction) {
            let starved_before = self.starved_by;
            // SAFETY: the caller's promise.
            let folded = unsafe { self.fold(round, links, reduction) };
            // A wait for another peer needs a new request to be woken, as after any progress.
            moved |= self.starved_by.is_some() && self.starved_by != starved_before;
            let len = *folded.as_ref().unwrap_or(&0);
            // Also after an error, so that no lease outlives this step.
            let mut consumed = Ok(());
            for &Arrival { peer, .. } in &self.operands {
                if let Err(error) = links.consume(peer, len) {
                    consumed = Err(Fault::link(peer)(error));
                }
            }
            self.folded += folded?;
            consumed?;
            self.unfolded = self.unfolded.part(len, usize::MAX);
            moved |= len > 0;
        }
        Ok(moved)
    }

    /// Reduces as much as all operands have ready, and says how many bytes of the target that was.
    ///
    /// # Safety
    /// As for `step`.
    unsafe fn fold(
        &mut self,
        round: &Round,
        links: &mut Links,
        (reducer, ranks): (Reducer, usize),
    ) -> Result<usize, Fault> {
        let Some((stage, target)) = round.fold else { return Ok(0) };
        // These stages change the size of an element. They are small and local, so go in one step.
        let converts = matches!(stage, Stage::Widen | Stage::Finish);
        let overwritable = self.sends.iter().filter_map(|(_, message)| message.overwritable());
        let mut len = if converts { self.unfolded.len() } else { self.unfolded.len().min(CHUNK) };
        len = overwritable.fold(len, |len, released| len.min(released - self.folded));

        self.starved_by = None;
        let mut operands = SmallVec::<[Operand<'_>; 8]>::new();
        for &source in &round.operands {
            if len == 0 {
                return Ok(0);
            }
            let region = match source {
                Source::Local(span) if span == target => {
                    operands.push(Operand::Target);
                    continue;
                }
                Source::Local(span) => self.memory.at(span).part(self.folded, usize::MAX),
                Source::Peer(peer) => {
                    let piece = links.receiver(peer).map_or(Ok(Region::EMPTY), |r| r.peek(len));
                    self.starved_by =
                        (!piece.as_ref().is_ok_and(|piece| !piece.is_empty())).then_some(peer);
                    let piece = piece.map_err(Fault::link(peer))?;
                    len = len.min(piece.len());
                    piece
                }
            };
            let region = if converts { region } else { region.part(0, len) };
            // SAFETY: a peer's piece is valid until it is consumed, and a local one is alive.
            // Neither overlaps the target.
            operands.push(Operand::Bytes(unsafe { region.bytes() }));
        }
        // A later piece may have been shorter.
        for operand in operands.iter_mut().filter(|_| !converts) {
            *operand = operand.part(0..len);
        }
        // SAFETY: the memory is alive, and every send of these bytes has released them.
        reducer.fold(stage, unsafe { self.unfolded.part(0, len).bytes_mut() }, &operands, ranks);
        Ok(len)
    }
}
