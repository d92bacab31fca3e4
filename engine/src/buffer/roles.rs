//! The buffers of an async call, and the part that each plays.

use std::sync::Arc;

use smallvec::smallvec;

use super::{Buffer, Input, Region, Regions};
use crate::device::{Placed, Residence};
use crate::element::{DType, Element};

/// The device that a call's buffers are on, or why they cannot be used together.
pub(super) type Placing = Option<Result<Arc<Placed>, Box<str>>>;

/// An owner of buffers, and how to find them in it.
pub struct Buffers<B> {
    pub(super) owner: B,
    pub(super) locate: fn(&mut B) -> (Regions, Placing),
}

/// Empty buffers may lie anywhere.
#[inline(always)]
fn place<'a>(buffers: impl Iterator<Item = (Region, Option<Residence<'a>>)> + Clone) -> Placing {
    let used = buffers.filter(|(region, _)| !region.is_empty()).map(|(_, residence)| residence);
    let first = used.clone().flatten().next()?;
    Some(Placed::new(first.device, used).map(Arc::new).map_err(Into::into))
}

/// An empty buffer's address may be a device's.
fn or_empty(region: Region) -> Region {
    if region.is_empty() { Region::EMPTY } else { region }
}

fn regions<T: Element>(input: Region, output: Region) -> Regions {
    Regions { input: or_empty(input), outputs: smallvec![or_empty(output)], dtype: T::DTYPE }
}

impl<B: Buffer> Buffers<B> {
    /// One buffer that is read and written.
    pub fn in_place(owner: B) -> Self {
        let locate = |buffer: &mut B| {
            let region = buffer.region();
            (
                regions::<B::Element>(Region::EMPTY, region),
                place([(region, buffer.residence())].into_iter()),
            )
        };
        Self { owner, locate }
    }
}

impl<I: Input> Buffers<I> {
    /// One buffer that is only read.
    pub fn input(owner: I) -> Self {
        let locate = |input: &mut I| {
            let region = input.input_region();
            (
                regions::<I::Value>(region, Region::EMPTY),
                place([(region, input.input_residence())].into_iter()),
            )
        };
        Self { owner, locate }
    }
}

impl<I: Input, O: Buffer<Element = I::Value>> Buffers<(I, O)> {
    /// An input and an output.
    pub fn pair(input: I, output: O) -> Self {
        let locate = |(input, output): &mut (I, O)| {
            let (from, to) = (input.input_region(), output.region());
            let placing =
                place([(from, input.input_residence()), (to, output.residence())].into_iter());
            (regions::<I::Value>(from, to), placing)
        };
        Self { owner: (input, output), locate }
    }
}

impl<B: Buffer> Buffers<Vec<B>> {
    /// A list of buffers that are read and written.
    pub fn list(owner: Vec<B>) -> Self {
        let locate = |list: &mut Vec<B>| {
            let outputs = list.iter_mut().map(B::region).map(or_empty).collect();
            let regions = Regions { input: Region::EMPTY, outputs, dtype: B::Element::DTYPE };
            let placing = place(regions.outputs.iter().copied().zip(list.iter().map(B::residence)));
            (regions, placing)
        };
        Self { owner, locate }
    }
}

impl<T: Element> Buffers<(Vec<T>, Vec<Vec<T>>)> {
    /// An input and any number of outputs.
    pub(crate) fn copies(input: Vec<T>, outputs: Vec<Vec<T>>) -> Self {
        let locate = |(input, outputs): &mut (Vec<T>, Vec<Vec<T>>)| {
            let outputs = outputs.iter_mut().map(|output| Region::of_mut(output)).collect();
            (Regions { input: Region::of(input), outputs, dtype: T::DTYPE }, None)
        };
        Self { owner: (input, outputs), locate }
    }
}

impl Buffers<()> {
    /// No buffers at all.
    pub fn none() -> Self {
        let locate = |(): &mut ()| {
            (
                Regions {
                    input: Region::EMPTY,
                    outputs: smallvec![Region::EMPTY],
                    dtype: DType::U8,
                },
                None,
            )
        };
        Self { owner: (), locate }
    }
}
