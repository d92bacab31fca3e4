//! What ranks must agree on for a call, and how a disagreement is put into words.

use std::fmt::{self, Debug};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::element::{DType, ReduceOp};

/// The family of algorithms that a group's collectives use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CollectiveCommunication {
    /// Chooses an algorithm by the size of the data and the number of ranks, and reduces in one fixed order. MPI, Gloo
    /// and NCCL add `f32` and `f64` in orders of their own, unless `collective.reproducible` is set.
    #[default]
    AUTO,
    /// Uses ring algorithms for all-reduce and all-gather. A ring reduces in another order than `AUTO`, so
    /// floating-point results may differ in their last bits.
    RING,
    /// Works as `AUTO`, except that the NCCL back end also lets NCCL add `f16` and `bf16` values in their own
    /// precision, which takes fewer steps and is less exact. Other back ends use `AUTO`, and warn once.
    NCCL,
}

/// The kind of a collective or point-to-point call, as stats and records of recent calls name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum CallKind {
    /// Every rank gets the reduction of all ranks' buffers.
    AllReduce,
    /// The root gets the reduction of all ranks' buffers.
    Reduce,
    /// Every rank gets the root's buffer.
    Broadcast,
    /// Every rank gets all ranks' buffers, in rank order.
    AllGather,
    /// Each rank gets its part of the reduction.
    ReduceScatter,
    /// Each rank sends a part to each rank.
    AllToAll,
    /// The root gets all ranks' buffers, in rank order.
    Gather,
    /// Each rank gets its part of the root's buffer.
    Scatter,
    /// Every rank waits until all ranks have made the call.
    Barrier,
    /// One rank sends a tagged message to one peer.
    Send,
    /// One rank receives a tagged message from one peer.
    Receive,
}

impl CallKind {
    /// All kinds of call, in declaration order.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Gather,
        Self::Scatter,
        Self::Barrier,
        Self::Send,
        Self::Receive,
    ];

    /// Returns the kind's name in lower case with hyphens, such as `"all-reduce"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllToAll => "all-to-all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Barrier => "barrier",
            Self::Send => "send",
            Self::Receive => "receive",
        }
    }
}

impl fmt::Display for CallKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How a call's elements are divided.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Layout {
    /// The length of the buffer, or of each rank's part where the call has parts.
    Even(usize),
    /// The length of each rank's part.
    Uneven(Arc<[usize]>),
    /// An all-to-all whose lengths differ for each pair, and are checked as the parts arrive.
    Pairwise,
    /// A list of buffers, fused into packs.
    List {
        /// The length of each buffer.
        lengths: Arc<[usize]>,
        /// The most bytes that are fused into one pack.
        bytes_per_pack: usize,
    },
}

/// How a collective is ordered on a device's library.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    /// It is answered once it is queued on the device, and waits for no earlier call to end there.
    pub is_stream_ordered: bool,
    /// All ranks make it at the same place among their other such calls, so it needs no vote.
    pub is_in_program_order: bool,
    /// It goes over the ranks' own links, and not through their library.
    pub skips_library: bool,
}

impl Mode {
    /// That of an ordinary call.
    pub const PLAIN: Self =
        Self { is_stream_ordered: false, is_in_program_order: false, skips_library: false };

    fn flags(self) -> [bool; 3] {
        [self.is_stream_ordered, self.is_in_program_order, self.skips_library]
    }

    #[inline(always)]
    fn bits(self) -> u8 {
        self.flags().into_iter().fold(0, |bits, flag| bits << 1 | u8::from(flag))
    }

    fn describe(self) -> String {
        let names = ["stream-ordered", "in program order", "outside the library"];
        let set = names.into_iter().zip(self.flags()).filter(|(_, is_set)| *is_set);
        match Vec::from_iter(set.map(|(name, _)| name))[..] {
            [] => "plain".to_owned(),
            ref names => names.join(" and "),
        }
    }
}

/// Everything about a collective that must be equal on all ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// Which collective.
    pub kind: CallKind,
    /// The element type.
    pub dtype: DType,
    /// The lengths, in elements.
    pub layout: Layout,
    /// The operator, if the call reduces.
    pub op: Option<ReduceOp>,
    /// The root as a rank of the group, if the call has one.
    pub root: Option<usize>,
    /// The family of algorithms.
    pub communication: CollectiveCommunication,
    /// The caller's name for the call.
    pub name: Option<Arc<str>>,
    /// How it is ordered.
    pub mode: Mode,
}

/// A field in which two calls differ, and its value in each.
#[derive(Debug, PartialEq, Eq)]
pub struct Difference {
    /// The field's name.
    pub field: &'static str,
    /// Our value, then theirs.
    pub values: [String; 2],
}

impl Difference {
    /// The difference between two values of `field`, if they differ.
    pub fn between<T: PartialEq>(
        field: &'static str,
        values: [T; 2],
        show: impl Fn(T) -> String,
    ) -> Option<Self> {
        (values[0] != values[1]).then(|| Self { field, values: values.map(show) })
    }
}

impl Signature {
    /// Its [`digest`] within the group whose members have this one.
    #[inline(always)]
    pub(crate) fn digest(&self, members: u64) -> u64 {
        let Self { kind, dtype, ref layout, op, root, communication, ref name, mode } = *self;
        let op = op.map_or(u8::MAX, |op| op as u8);
        // One word, since each costs a round.
        let path = communication as u8 | mode.bits() << 4;
        let small = u32::from_le_bytes([kind as u8, dtype as u8, op, path]);
        let word = u64::from(small) | root.map_or(0, |root| root as u64 + 1) << 32;
        match (layout, name) {
            (Layout::Even(length), None) => digest(&(members, word, length)),
            _ => self.long_digest(members, word),
        }
    }

    #[inline(never)]
    fn long_digest(&self, members: u64, word: u64) -> u64 {
        digest(&(members, word, &self.layout, &self.name))
    }

    /// The first field in which `self` and `other` differ.
    pub fn difference(&self, other: &Self) -> Option<Difference> {
        fn or_none(value: Option<impl ToString>) -> String {
            value.map_or_else(|| "none".to_owned(), |value| value.to_string())
        }
        let both = [self, other];
        let quoted = |name: Option<&str>| or_none(name.map(|name| format!("{name:?}")));
        Difference::between("kind", both.map(|s| s.kind), |kind| kind.to_string())
            .or_else(|| Difference::between("name", both.map(|s| s.name.as_deref()), quoted))
            .or_else(|| Difference::between("type", both.map(|s| s.dtype), |t| t.to_string()))
            .or_else(|| Difference::between("operator", both.map(|s| s.op), or_none))
            .or_else(|| Difference::between("root", both.map(|s| s.root), or_none))
            .or_else(|| self.layout.difference(&other.layout))
            .or_else(|| {
                Difference::between("communication", both.map(|s| s.communication), |choice| {
                    format!("{choice:?}")
                })
            })
            .or_else(|| Difference::between("mode", both.map(|s| s.mode), Mode::describe))
    }
}

impl Layout {
    fn difference(&self, other: &Self) -> Option<Difference> {
        match (self, other) {
            (Self::Uneven(ours), Self::Uneven(theirs)) => list_difference("length", ours, theirs),
            (
                Self::List { lengths: ours, bytes_per_pack: our_pack },
                Self::List { lengths: theirs, bytes_per_pack: their_pack },
            ) => list_difference("length", ours, theirs).or_else(|| {
                Difference::between("bytes_per_pack", [our_pack, their_pack], usize::to_string)
            }),
            _ => Difference::between("length", [self, other], |layout| match layout {
                Self::Even(length) => length.to_string(),
                Self::Uneven(_) | Self::Pairwise => "uneven parts".to_owned(),
                Self::List { lengths, .. } => format!("a list of {} buffers", lengths.len()),
            }),
        }
    }
}

/// Short lists are shown whole, and long ones by the first place where they differ.
pub fn list_difference<T: PartialEq + Debug>(
    field: &'static str,
    ours: &[T],
    theirs: &[T],
) -> Option<Difference> {
    let place = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    let short = ours.len().max(theirs.len()) <= 16;
    Difference::between(field, [ours, theirs], |list| match list.get(place) {
        _ if short => format!("{list:?}"),
        Some(item) => format!("{item:?} at index {place}"),
        None => format!("only {} entries", list.len()),
    })
}

/// A 64-bit digest that is the same in every process of a job. It guards against mistakes, not
/// against attackers.
pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = Digest(0x243f_6a88_85a3_08d3);
    value.hash(&mut hasher);
    hasher.0
}

/// `std`'s hasher may change between compilers, and costs a tenth of a small all-reduce.
struct Digest(u64);

impl Hasher for Digest {
    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.write_u64(u64::from_le_bytes(word));
        }
    }

    // Each step is a bijection, so inputs that differ in one word never collide.
    #[inline]
    fn write_u64(&mut self, word: u64) {
        let mixed = (self.0 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.0 = mixed ^ (mixed >> 29);
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }
}
