//! Schedules: who sends which range to whom, and what is reduced. They are pure data.
//!
//! Every schedule makes each rank hear, directly or through others, from every rank. So a call
//! succeeds on one rank only if all ranks made the same call.

mod agreement;
mod all_reduce;
mod doubling;
mod hosts;
mod movement;
mod reduction;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use hosts::host_block;

use crate::call::CallKind;
use crate::kernel::Stage;

/// Up to this many ranks, talking to every peer at once beats a tree.
const DIRECT_RANKS: usize = 8;

/// One of a call's three pieces of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The caller's input, which is never written.
    Input,
    /// The caller's output, which is also the input of an in-place call.
    Output,
    /// The executor's own memory.
    Scratch,
}

/// A range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The memory that it lies in.
    pub place: Place,
    /// Its first byte.
    pub start: usize,
    /// Its length.
    pub len: usize,
}

impl Span {
    const EMPTY: Self = Self::new(Place::Input, 0, 0);

    const fn new(place: Place, start: usize, len: usize) -> Self {
        Self { place, start, len }
    }
}

/// A message to or from a peer.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The peer, as a rank of the group.
    pub peer: usize,
    /// Where the message is read or written.
    pub span: Span,
}

/// One operand of a fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This rank's memory: the target itself, or a span apart from it.
    Local(Span),
    /// A message from this peer, as long as the target.
    Peer(usize),
}

/// Steps that all run at once. A round has at most one message to and one from each peer. What
/// it writes overlaps nothing else that it uses, except that a fold's target may be one of its
/// operands and may be what is sent.
#[derive(Debug, Default)]
pub struct Round {
    /// Messages to send.
    pub sends: Vec<Transfer>,
    /// Messages to store.
    pub receives: Vec<Transfer>,
    /// A local copy: from, then to.
    pub copy: Option<(Span, Span)>,
    /// A reduction of `operands` into a span.
    pub fold: Option<(Stage, Span)>,
    /// The fold's operands, in the order of the reduction tree.
    pub operands: Vec<Source>,
}

impl Round {
    /// Whether one send is all that moves any bytes.
    pub fn only_sends_one(&self) -> bool {
        self.copy.is_none()
            && self.fold.is_none()
            && !self.receives_bytes()
            && self.sends.iter().filter(|send| send.span.len > 0).count() == 1
    }

    /// Whether it stores any bytes from a peer.
    pub fn receives_bytes(&self) -> bool {
        self.receives.iter().any(|receive| receive.span.len > 0)
    }

    fn send(&mut self, peer: usize, span: Span) -> &mut Self {
        self.sends.push(Transfer { peer, span });
        self
    }

    fn receive(&mut self, peer: usize, span: Span) -> &mut Self {
        self.receives.push(Transfer { peer, span });
        self
    }

    fn fold(&mut self, stage: Stage, target: Span, operands: impl IntoIterator<Item = Source>) {
        self.fold = Some((stage, target));
        self.operands.extend(operands);
    }

    /// Folds all ranks' values in rank order, with this rank's own at `own`.
    fn fold_all(&mut self, shape: &Shape<'_>, target: Span, own: Span) {
        let source =
            |rank| if rank == shape.rank { Source::Local(own) } else { Source::Peer(rank) };
        self.fold(Stage::Whole, target, (0..shape.ranks).map(source));
    }
}

/// The lengths of each rank's part of a buffer, in elements.
#[derive(Clone, Copy, Debug)]
pub enum Parts<'a> {
    /// All parts have this length.
    Even(usize),
    /// Part `i` lies between offsets `i` and `i + 1`.
    Offsets(&'a [usize]),
}

/// What a schedule is made from.
#[derive(Clone, Copy, Debug)]
pub struct Shape<'a> {
    /// Which collective.
    pub kind: CallKind,
    /// This rank, within the group.
    pub rank: usize,
    /// The size of the group.
    pub ranks: usize,
    /// The root, for calls that have one.
    pub root: usize,
    /// What [`host_block`] gives for the group.
    pub block: usize,
    /// Whether to use rings.
    pub ring: bool,
    /// The size of an element in bytes.
    pub element_size: usize,
    /// The size of a partial result in bytes.
    pub accumulator_size: usize,
    /// The number of elements of an in-place call.
    pub len: usize,
    /// How the input is divided, where it is.
    pub input_parts: Parts<'a>,
    /// How the output is divided, where it is.
    pub output_parts: Parts<'a>,
    /// Sizes that suit the transport, equal on all ranks.
    pub tuning: Tuning,
}

/// The sizes at which algorithms change. They affect speed only, never a result.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// A reduction that has each rank receive at most this many bytes is done whole on each.
    pub small_bytes: usize,
    /// The limit of a small call in a group of two, which moves as many bytes in one round as in two.
    pub pair_bytes: usize,
    /// A large reduction goes in segments that give each rank this many bytes to reduce, so that
    /// the result is passed on while it is still in the cache.
    pub slice_bytes: usize,
    /// Whether a reduce-scatter goes in such segments too, for a carrier that stores its operands.
    pub segments_parts: bool,
}

impl Shape<'_> {
    /// The other ranks, starting with the next one so that ranks do not all begin with rank 0.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.ranks).chain(0..self.rank)
    }

    fn elements(&self, place: Place, start: usize, len: usize) -> Span {
        Span::new(place, start * self.element_size, len * self.element_size)
    }

    /// The whole buffer of an in-place call.
    fn buffer(&self) -> Span {
        self.elements(Place::Output, 0, self.len)
    }

    /// The part of the input or output that belongs to `rank`.
    fn part(&self, place: Place, rank: usize) -> Span {
        self.parts(place, rank..rank + 1)
    }

    /// The parts of these ranks together. Scratch memory is divided as the output is.
    fn parts(&self, place: Place, Range { start, end }: Range<usize>) -> Span {
        match if place == Place::Input { self.input_parts } else { self.output_parts } {
            Parts::Even(len) => self.elements(place, start * len, (end - start) * len),
            Parts::Offsets(at) => self.elements(place, at[start], at[end] - at[start]),
        }
    }
}

/// One rank's rounds for one segment of a call. Planning again reuses its memory.
#[derive(Debug, Default)]
pub struct Schedule {
    rounds: Vec<Round>,
    used: usize,
    /// How much scratch memory the rounds use.
    pub scratch_bytes: usize,
    /// How many segments the call has in all.
    pub segments: usize,
}

impl Schedule {
    /// Replaces the rounds with those of `segment`.
    pub fn plan(&mut self, shape: &Shape<'_>, segment: usize) {
        (self.used, self.scratch_bytes, self.segments) = (0, 0, 1);
        match shape.kind {
            CallKind::AllReduce => self.all_reduce(shape, segment),
            CallKind::Reduce => self.reduce(shape, segment),
            CallKind::ReduceScatter => self.reduce_scatter(shape, segment),
            CallKind::Broadcast => self.broadcast(shape),
            CallKind::AllGather => self.all_gather(shape),
            CallKind::AllToAll => self.all_to_all(shape),
            CallKind::Gather => self.gather(shape),
            CallKind::Scatter => self.scatter(shape),
            CallKind::Barrier => self.with_agreement(shape, |_| {}),
            CallKind::Send | CallKind::Receive => {}
        }
    }

    /// The rounds, in order.
    #[inline]
    pub fn rounds(&self) -> &[Round] {
        &self.rounds[..self.used]
    }

    /// Appends an empty round.
    fn round(&mut self) -> &mut Round {
        if self.used == self.rounds.len() {
            self.rounds.push(Round::default());
        }
        let round = &mut self.rounds[self.used];
        self.used += 1;
        round.sends.clear();
        round.receives.clear();
        round.operands.clear();
        (round.copy, round.fold) = (None, None);
        round
    }
}
