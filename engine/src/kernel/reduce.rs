//! Reduction of several operands in the fixed order: split them at the largest power of two below
//! their number, reduce each side, and combine left with right.

use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::copy::prefetch_after;
use super::lanes::{
    Accumulator, And, Average, Combine, Max, Min, Native, Or, Product, Sum, Widens, Xor,
    round_to_upper_half,
};
use super::{f16c, vectorized};
use crate::element::{DType, ReduceOp};

/// Elements reduced at a time, so that partial results stay in the first-level cache.
const BLOCK: usize = 512;
/// Bytes of an operand that are asked for at a time.
const PREFETCH_BYTES: usize = 512;

/// One input of a reduction.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// What the target holds beforehand.
    Target,
    /// Other memory, with as many elements as the target.
    Bytes(&'a [u8]),
}

impl<'a> Operand<'a> {
    /// These bytes of it.
    pub(crate) fn part(self, bytes: Range<usize>) -> Self {
        if let Self::Bytes(all) = self { Self::Bytes(&all[bytes]) } else { self }
    }

    fn or(self, target: &'a [u8]) -> &'a [u8] {
        if let Self::Bytes(bytes) = self { bytes } else { target }
    }
}

/// Which part of a reduction a fold does. Accumulators are wider than elements for f16, bf16 and
/// the average of integers, and are the same type otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// From elements to finished elements.
    Whole,
    /// From elements to accumulators.
    Widen,
    /// From accumulators to accumulators.
    Partial,
    /// From accumulators to finished elements.
    Finish,
}

impl Stage {
    /// Whether its operands are elements, and not partial results.
    pub(crate) fn is_from_elements(self) -> bool {
        matches!(self, Self::Whole | Self::Widen)
    }

    /// Whether its result is finished elements.
    pub(crate) fn finishes(self) -> bool {
        matches!(self, Self::Whole | Self::Finish)
    }
}

type Fold = fn(Stage, &mut [u8], &[Operand<'_>], usize);

/// The kernel for one element type and operator.
#[derive(Clone, Copy)]
pub struct Reducer {
    fold: Fold,
    accumulator_size: usize,
}

impl Reducer {
    /// `None` where the operator has no meaning for the type.
    pub fn new(dtype: DType, op: ReduceOp) -> Option<Self> {
        macro_rules! float {
            ($type:ty, $wide:ty) => {
                match op {
                    ReduceOp::Sum => Self::of::<$type, $wide, Sum>(),
                    ReduceOp::Average => Self::of::<$type, $wide, Average>(),
                    ReduceOp::Product => Self::of::<$type, $wide, Product>(),
                    ReduceOp::Min => Self::of::<$type, $wide, Min>(),
                    ReduceOp::Max => Self::of::<$type, $wide, Max>(),
                    ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => return None,
                }
            };
        }
        // Wrapping and bitwise operators give the same bits with or without a sign.
        macro_rules! integer {
            ($type:ty, $unsigned:ty, $wide:ty) => {
                match op {
                    ReduceOp::Average => Self::of::<$type, $wide, Average>(),
                    ReduceOp::Min => Self::of::<$type, $type, Min>(),
                    ReduceOp::Max => Self::of::<$type, $type, Max>(),
                    ReduceOp::Sum => Self::of::<$unsigned, $unsigned, Sum>(),
                    ReduceOp::Product => Self::of::<$unsigned, $unsigned, Product>(),
                    ReduceOp::And => Self::of::<$unsigned, $unsigned, And>(),
                    ReduceOp::Or => Self::of::<$unsigned, $unsigned, Or>(),
                    ReduceOp::Xor => Self::of::<$unsigned, $unsigned, Xor>(),
                }
            };
        }
        Some(match dtype {
            DType::F16 => float!(f16, f32),
            DType::BF16 => float!(bf16, f32),
            DType::F32 => float!(f32, f32),
            DType::F64 => float!(f64, f64),
            DType::I8 => integer!(i8, u8, i32),
            DType::U8 => integer!(u8, u8, i32),
            DType::I16 => integer!(i16, u16, i32),
            DType::U16 => integer!(u16, u16, u32),
            DType::I32 => integer!(i32, u32, i64),
            DType::U32 => integer!(u32, u32, i64),
            DType::I64 => integer!(i64, u64, i128),
            DType::U64 => integer!(u64, u64, i128),
            DType::Bool => match op {
                ReduceOp::Sum | ReduceOp::Max | ReduceOp::Or => Self::of::<u8, u8, Or>(),
                ReduceOp::Product | ReduceOp::Min | ReduceOp::And => Self::of::<u8, u8, And>(),
                ReduceOp::Xor => Self::of::<u8, u8, Xor>(),
                ReduceOp::Average => return None,
            },
        })
    }

    fn of<T: Widens<A>, A: Native + Widens<A>, O: Combine<A>>() -> Self {
        Self { fold: fold::<T, A, O>, accumulator_size: size_of::<A>() }
    }

    /// The size of one accumulator in bytes.
    pub fn accumulator_size(&self) -> usize {
        self.accumulator_size
    }

    /// Turns the sums in `target`, whose accumulators are its elements, into averages.
    #[cfg(any(feature = "mpi", feature = "gloo"))]
    pub(crate) fn finish(&self, target: &mut [u8], ranks: usize) {
        self.fold(Stage::Finish, target, &[Operand::Target], ranks);
    }

    /// Reduces `operands` into `target`. `ranks` is what an average divides by. All memory must be
    /// aligned for its type, and there must be at least one operand.
    pub fn fold(&self, stage: Stage, target: &mut [u8], operands: &[Operand<'_>], ranks: usize) {
        (self.fold)(stage, target, operands, ranks);
    }
}

fn fold<T: Widens<A>, A: Native + Widens<A>, O: Combine<A>>(
    stage: Stage,
    target: &mut [u8],
    operands: &[Operand<'_>],
    ranks: usize,
) {
    let finishes = stage.finishes();
    let mut done = 0;
    if let [left, right] = *operands {
        let combine = |left, right| O::combine(left, right).canonical();
        let average = |left, right| O::combine(left, right).divide(ranks).canonical();
        // Separate loops, or the compiler divides in both cases and throws one result away.
        if const { size_of::<T>() == size_of::<A>() } {
            if O::AVERAGES && finishes {
                return pair(target, [left, right], average);
            }
            return combine_pair::<A, O>(target, [left, right]);
        }
        if T::IS_UPPER_HALF && stage == Stage::Whole {
            let words = target.len() / 4 * 4;
            let (target, operands) =
                (&mut target[..words], [left, right].map(|it| it.part(0..words)));
            if O::AVERAGES {
                pair(target, operands, upper_halves(average));
            } else {
                pair(target, operands, upper_halves(combine));
            }
            done = words / size_of::<T>();
        }
        if T::IS_F16 && stage == Stage::Whole {
            done = match O::AVERAGES {
                true => f16c::pair(target, [left, right], average),
                false => f16c::pair(target, [left, right], combine),
            };
        }
    }
    fold_blocks::<T, A, O>(stage, target, operands, ranks, done);
}

/// Folds the elements from number `done` on. Its large frame is kept out of the common case.
#[inline(never)]
fn fold_blocks<T: Widens<A>, A: Native + Widens<A>, O: Combine<A>>(
    stage: Stage,
    target: &mut [u8],
    operands: &[Operand<'_>],
    ranks: usize,
    done: usize,
) {
    let from_elements = stage.is_from_elements();
    let finishes = stage.finishes();
    let divisor = (O::AVERAGES && finishes).then_some(ranks);
    let count = target.len() / if finishes { size_of::<T>() } else { size_of::<A>() };
    let mut block = [A::default(); BLOCK];
    for start in (done..count).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(count - start)];
        let range = start..start + block.len();
        if from_elements {
            tree::<T, A, O>(block, start, target, operands);
        } else {
            tree::<A, A, O>(block, start, target, operands);
        }
        vectorized(
            #[inline(always)]
            || {
                if let Some(ranks) = divisor {
                    block.iter_mut().for_each(|value| *value = value.divide(ranks));
                }
                block.iter_mut().for_each(|value| *value = value.canonical());
                if finishes {
                    T::narrow(block, &mut cast_slice_mut(target)[range]);
                } else {
                    cast_slice_mut(target)[range].copy_from_slice(block);
                }
            },
        );
    }
}

fn combine_pair<A: Accumulator, O: Combine<A>>(target: &mut [u8], operands: [Operand<'_>; 2]) {
    pair(target, operands, |left, right| O::combine(left, right).canonical());
}

/// The common case of two operands, in one pass.
fn pair<A: Pod>(target: &mut [u8], operands: [Operand<'_>; 2], combine: impl Fn(A, A) -> A) {
    vectorized(
        #[inline(always)]
        || each_pair(target, operands, combine),
    );
}

#[inline(always)]
pub(super) fn each_pair<A: Pod>(
    target: &mut [u8],
    operands: [Operand<'_>; 2],
    combine: impl Fn(A, A) -> A,
) {
    let step = PREFETCH_BYTES / size_of::<A>();
    let target = cast_slice_mut::<u8, A>(target);
    let pieces = |bytes| cast_slice::<u8, A>(bytes).chunks(step).inspect(|it| prefetch_after(it));
    match operands {
        [Operand::Target, Operand::Bytes(right)] => {
            for (own, right) in target.chunks_mut(step).zip(pieces(right)) {
                for (own, &right) in own.iter_mut().zip(right) {
                    *own = combine(*own, right);
                }
            }
        }
        [Operand::Bytes(left), Operand::Target] => {
            for (own, left) in target.chunks_mut(step).zip(pieces(left)) {
                for (own, &left) in own.iter_mut().zip(left) {
                    *own = combine(left, *own);
                }
            }
        }
        [Operand::Bytes(left), Operand::Bytes(right)] => {
            for (own, (left, right)) in target.chunks_mut(step).zip(pieces(left).zip(pieces(right)))
            {
                for (own, (&left, &right)) in own.iter_mut().zip(left.iter().zip(right)) {
                    *own = combine(left, right);
                }
            }
        }
        [Operand::Target, Operand::Target] => {
            target.iter_mut().for_each(|own| *own = combine(*own, *own))
        }
    }
}

/// Combines two bf16 values in each word of four bytes, so that vectors need no shuffles.
#[inline(always)]
fn upper_halves<A: Pod>(combine: impl Fn(A, A) -> A) -> impl Fn([u8; 4], [u8; 4]) -> [u8; 4] {
    const UPPER: u32 = 0xffff_0000;
    #[inline(always)]
    move |left, right| {
        let (left, right) = (u32::from_ne_bytes(left), u32::from_ne_bytes(right));
        let rounded =
            |left: u32, right: u32| round_to_upper_half(cast(combine(cast(left), cast(right))));
        (rounded(left << 16, right << 16) >> 16 | rounded(left & UPPER, right & UPPER) & UPPER)
            .to_ne_bytes()
    }
}

/// Reduces the operands' elements from `start` on into `block`.
fn tree<T: Widens<A>, A: Accumulator, O: Combine<A>>(
    block: &mut [A],
    start: usize,
    target: &[u8],
    operands: &[Operand<'_>],
) {
    let bytes = start * size_of::<T>()..(start + block.len()) * size_of::<T>();
    let elements = |operand: usize| &operands[operand].or(target)[bytes.clone()];
    if operands.len() == 1 {
        return vectorized(
            #[inline(always)]
            || T::widen(cast_slice(elements(0)), block),
        );
    }
    if const { size_of::<T>() == size_of::<A>() } && operands.len() == 2 {
        let leaves = [0, 1].map(|operand| Operand::Bytes(elements(operand)));
        return combine_pair::<A, O>(cast_slice_mut(block), leaves);
    }
    let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
    let mut other = [A::default(); BLOCK];
    let other = &mut other[..block.len()];
    tree::<T, A, O>(block, start, target, left);
    tree::<T, A, O>(other, start, target, right);
    vectorized(
        #[inline(always)]
        || {
            for (left, &right) in block.iter_mut().zip(&*other) {
                *left = O::combine(*left, right);
            }
        },
    );
}
