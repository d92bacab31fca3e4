//! Checks a collective's arguments against its buffers, and makes its signature.

use std::sync::Arc;

use crate::buffer::Regions;
use crate::call::{CallKind, CollectiveCommunication, Layout, Mode, Signature};
use crate::element::ReduceOp;
use crate::kernel::Reducer;
use crate::schedule::{Parts, Shape, Tuning};

/// How the caller divides its buffers among the ranks.
#[derive(Clone, Copy, Debug)]
pub enum Counts<'a> {
    /// In equal parts, or not at all.
    Even,
    /// Each rank's part, the same list on all ranks.
    Uneven(&'a [usize]),
    /// What this rank sends to each rank, and what it receives from each.
    Pairwise(&'a [usize], &'a [usize]),
    /// Each buffer is whole, and they are fused into packs of this many bytes.
    List(usize),
}

/// A collective's arguments other than its buffers.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Which collective.
    pub kind: CallKind,
    /// The operator, if it reduces.
    pub op: Option<ReduceOp>,
    /// The root, if it has one.
    pub root: Option<usize>,
    /// How its buffers are divided.
    pub counts: Counts<'a>,
}

/// A collective whose arguments fit its buffers.
#[derive(Clone)]
pub struct Collective {
    /// What all ranks must agree on.
    pub signature: Signature,
    pub(crate) reducer: Option<Reducer>,
    /// Where the uneven parts of the input and of the output start and end.
    pub(super) offsets: Option<Box<[Vec<usize>; 2]>>,
}

impl Collective {
    /// What its schedule is made from, for an output of this many bytes.
    pub(crate) fn shape(
        &self,
        (rank, ranks): (usize, usize),
        block: usize,
        bytes: usize,
        tuning: Tuning,
    ) -> Shape<'_> {
        let Self { signature, reducer, offsets } = self;
        let element_size = signature.dtype.size();
        let parts = |side: usize| match (offsets, &signature.layout) {
            (Some(offsets), _) => Parts::Offsets(&offsets[side]),
            (None, Layout::Even(len)) => Parts::Even(*len),
            (None, _) => Parts::Even(0),
        };
        Shape {
            kind: signature.kind,
            root: signature.root.unwrap_or(0),
            ring: signature.communication == CollectiveCommunication::RING,
            accumulator_size: reducer.map_or(element_size, |reducer| reducer.accumulator_size()),
            len: signature.dtype.count(bytes),
            input_parts: parts(0),
            output_parts: parts(1),
            rank,
            ranks,
            block,
            element_size,
            tuning,
        }
    }
}

impl Request<'_> {
    /// Fails with the reason if this is no valid call for these `regions` on `rank` of `ranks`.
    #[inline(always)]
    pub fn check(
        &self,
        regions: &Regions,
        (rank, ranks): (usize, usize),
        communication: CollectiveCommunication,
        name: Option<Arc<str>>,
    ) -> Result<Collective, String> {
        let Self { kind, op, root, counts } = *self;
        let dtype = regions.dtype;
        if let Some(root) = root.filter(|&root| root >= ranks) {
            return Err(format!("root {root} is not in a group of {ranks}"));
        }
        let reducer = op.and_then(|op| Reducer::new(dtype, op));
        if let (Some(op), None) = (op, reducer) {
            return Err(format!("the {op} of {dtype} values is not defined"));
        }

        let (input, output) = (regions.input_len(), regions.output_lens().next().unwrap_or(0));
        let gathers = matches!(kind, CallKind::AllGather | CallKind::Gather);
        let scatters = matches!(kind, CallKind::ReduceScatter | CallKind::Scatter);
        // Of a gather or scatter, only the root has the buffer that holds all parts.
        let holds_all = root.is_none_or(|root| root == rank);
        let sides = move || match gathers {
            true => [("input", input), ("output", output)],
            false => [("output", output), ("input", input)],
        };
        let mut offsets = None;
        let layout = match counts {
            Counts::Even if gathers || scatters => {
                let [own, all] = sides();
                if holds_all {
                    expect(all, own.1.saturating_mul(ranks), "a part for each rank")?;
                }
                Layout::Even(own.1)
            }
            Counts::Even if kind == CallKind::AllToAll => {
                if input % ranks != 0 {
                    return Err(format!("{input} elements do not divide among {ranks} ranks"));
                }
                expect(("output", output), input, "as many as the input")?;
                Layout::Even(input / ranks)
            }
            Counts::Even => Layout::Even(output),
            Counts::Uneven(counts) => {
                let [own, all] = sides();
                let ends = running_sums(counts, ranks, dtype.size())?;
                expect(own, counts[rank], "this rank's count")?;
                if holds_all {
                    expect(all, ends[ranks], "the sum of the counts")?;
                }
                offsets = Some(Box::new([ends.clone(), ends]));
                Layout::Uneven(counts.into())
            }
            Counts::Pairwise(sent, received) => {
                let input_ends = running_sums(sent, ranks, dtype.size())?;
                let output_ends = running_sums(received, ranks, dtype.size())?;
                expect(("input", input), input_ends[ranks], "the sum of its counts")?;
                expect(("output", output), output_ends[ranks], "the sum of its counts")?;
                let (sent, received) = (sent[rank], received[rank]);
                if sent != received {
                    return Err(format!("it sends itself {sent} elements but expects {received}"));
                }
                offsets = Some(Box::new([input_ends, output_ends]));
                Layout::Pairwise
            }
            Counts::List(bytes_per_pack) => {
                Layout::List { lengths: regions.output_lens().collect(), bytes_per_pack }
            }
        };
        let signature =
            Signature { kind, dtype, layout, op, root, communication, name, mode: Mode::PLAIN };
        Ok(Collective { signature, reducer, offsets })
    }
}

#[inline(always)]
fn expect((buffer, len): (&str, usize), needed: usize, why: &str) -> Result<(), String> {
    if len == needed { Ok(()) } else { Err(wrong_length(buffer, len, needed, why)) }
}

#[cold]
fn wrong_length(buffer: &str, len: usize, needed: usize, why: &str) -> String {
    format!("the {buffer} has {len} elements but needs {needed}, {why}")
}

/// 0, then where each part ends.
fn running_sums(counts: &[usize], ranks: usize, element_size: usize) -> Result<Vec<usize>, String> {
    if counts.len() != ranks {
        return Err(format!("there are {} counts for {ranks} ranks", counts.len()));
    }
    let mut ends = vec![0_usize];
    for (index, &count) in counts.iter().enumerate() {
        let end = ends[index].checked_add(count).filter(|&end| end <= usize::MAX / element_size);
        ends.push(end.ok_or("the counts add up to more than any buffer holds")?);
    }
    Ok(ends)
}
