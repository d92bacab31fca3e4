//! A call as Python describes it. `rankwise/_plan.py` has the same numbers.

use std::borrow::Cow;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwise::{Group, ReduceOp};

use crate::memory::Span;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    /// To or from a known peer, which makes the matching call as part of the same collective.
    SendPart,
    ReceivePart,
    /// With a user's tag, to a peer that may receive from any rank.
    Send,
    Receive,
}

const KINDS: [Kind; 13] = {
    use Kind::*;
    [
        AllReduce,
        Reduce,
        Broadcast,
        AllGather,
        ReduceScatter,
        AllToAll,
        Gather,
        Scatter,
        Barrier,
        SendPart,
        ReceivePart,
        Send,
        Receive,
    ]
};

const OPS: [ReduceOp; 8] = {
    use ReduceOp::*;
    [Sum, Average, Product, Min, Max, And, Or, Xor]
};

/// The tag of all parts. Those of other messages count from 1.
pub(crate) const PARTS: u64 = 0;

#[derive(FromPyObject)]
pub(crate) struct Call(
    pub(crate) usize,
    pub(crate) Memory,
    pub(crate) Arguments,
    pub(crate) Settings,
);

/// The number of the element type, the input, and the output. A call that works in place has only an output.
#[derive(FromPyObject)]
pub(crate) struct Memory(pub(crate) u8, pub(crate) Span, pub(crate) Span);

/// The number of the operator, the root or the peer, the tag, and the counts of the input and of the output if those
/// are uneven.
#[derive(FromPyObject)]
pub(crate) struct Arguments(
    pub(crate) usize,
    pub(crate) Option<usize>,
    pub(crate) u64,
    pub(crate) Option<[Vec<usize>; 2]>,
);

/// A name that all ranks must give alike, and a time-out in seconds other than the group's.
#[derive(FromPyObject)]
pub(crate) struct Settings(Option<String>, Option<f64>);

fn numbered<T: Copy>(all: &[T], number: usize) -> PyResult<T> {
    all.get(number)
        .copied()
        .ok_or_else(|| PyValueError::new_err("rankwise has no such call or operator"))
}

pub(crate) fn op(number: usize) -> PyResult<ReduceOp> {
    numbered(&OPS, number)
}

pub(crate) fn kind(number: usize) -> PyResult<Kind> {
    numbered(&KINDS, number)
}

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|cause| PyValueError::new_err(cause.to_string()))
}

impl Settings {
    pub(crate) fn apply<'a>(&self, group: &'a Group) -> PyResult<Cow<'a, Group>> {
        let named =
            self.0.as_deref().map_or(Cow::Borrowed(group), |name| Cow::Owned(group.named(name)));
        Ok(match self.1.map(duration).transpose()? {
            Some(timeout) => Cow::Owned(named.with_timeout(timeout)),
            None => named,
        })
    }
}

/// Evaluates `$body` with `$type` as the element type of this number.
macro_rules! with_element {
    ($number:expr, $type:ident, $body:expr) => {
        with_element!($number, $type, $body, 0 f32, 1 f64, 2 rankwise::f16, 3 rankwise::bf16, 4 u8, 5 i8, 6 i16, 7 u16, 8 i32, 9 u32, 10 i64, 11 u64)
    };
    ($number:expr, $type:ident, $body:expr, $($code:literal $element:ty),*) => {
        match $number {
            $($code => {
                type $type = $element;
                $body
            })*
            _ => Err(pyo3::exceptions::PyValueError::new_err("rankwise has no such element type")),
        }
    };
}

pub(crate) use with_element;
