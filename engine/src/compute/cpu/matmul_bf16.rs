//! Products of `f32` activations and a `bf16` weight on AVX2. The weight is widened as it is packed for the cache,
//! which spares the wide copy that `gemm` needs. With AVX-512, `gemm`'s wider vectors are used instead.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use bytemuck::cast;
use half::bf16;

use super::Threads;
use super::matmul::{Product, fits};
use super::widen::Wide;
use crate::Result;
use crate::buffer::Region;
use crate::compute::{Operand, misfit};

/// A tile of the product fills twelve of the sixteen registers.
const ROWS: usize = 6;
const COLUMNS: usize = 16;
/// A packed block of the weight is at most this wide and deep, so that it stays in the second-level cache.
const BLOCK_COLUMNS: usize = 64;
const BLOCK_DEPTH: usize = 1536;

type Lanes = [__m256; 2];

pub(super) fn is_faster_here() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && !is_x86_feature_detected!("avx512f")
}

#[derive(Clone, Copy)]
struct Weight<'a> {
    values: &'a [bf16],
    stride: usize,
    is_transposed: bool,
}

/// A part of the product that no other task writes.
struct Task {
    rows: Range<usize>,
    columns: Range<usize>,
    depth: Range<usize>,
    product: Region,
    stride: usize,
    adds: bool,
}

/// Each sum's order depends only on the depth, and not on the threads or the other sizes.
pub(super) fn store(
    Product { values, stride, adds }: Product<'_>,
    threads: &Threads,
    (left, [rows, depth]): (&Wide<'_>, [usize; 2]),
    right: Operand<'_>,
) -> Result<()> {
    let [right_depth, columns] = right.shape();
    let has_room = columns <= stride && fits(values.len(), [rows, columns], [stride, 1]);
    if depth != right_depth || depth == 0 || !has_room || !is_faster_here() {
        return Err(misfit(format!("cannot multiply [{rows}, {depth}] by {:?}", right.shape())));
    }
    let (view, is_transposed) = (right.view, right.is_transposed);
    let weight = Weight { values: view.host()?, stride: view.stride(), is_transposed };
    let product = Region::of_mut(values);
    let row_parts = threads.install(|count| count.div_ceil(columns.div_ceil(BLOCK_COLUMNS).max(1)));
    for depth in pieces(0..depth, depth.div_ceil(depth.div_ceil(BLOCK_DEPTH))) {
        let adds = adds || depth.start > 0;
        let tasks = pieces(0..columns, BLOCK_COLUMNS).flat_map(|columns| {
            let depth = depth.clone();
            pieces(0..rows, rows.div_ceil(row_parts).max(ROWS)).map(move |rows| Task {
                rows,
                columns: columns.clone(),
                depth: depth.clone(),
                product,
                stride,
                adds,
            })
        });
        threads.map(tasks, |task| {
            // SAFETY: the processor has both features. The product fits `values`, which is borrowed exclusively,
            // and the tasks' parts are apart.
            PACKED.with_borrow_mut(|packed| unsafe { task.run(left, weight, packed) });
        });
    }
    Ok(())
}

fn pieces(Range { start, end }: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    (start..end).step_by(step).map(move |start| start..end.min(start + step))
}

// Each way of packing gives one panel for each `COLUMNS` columns, with a row after another. The lanes past the last
// column hold any number.
impl Weight<'_> {
    #[target_feature(enable = "avx2")]
    fn pack_rows(self, depth: Range<usize>, columns: Range<usize>, packed: &mut [Lanes]) {
        for (place, row) in depth.clone().enumerate() {
            let (whole, rest) = self.values[row * self.stride..][columns.clone()].as_chunks();
            let mut put = |panel: usize, values: [bf16; COLUMNS]| {
                let [low, high] = cast(values);
                let wide = |half| cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(half)));
                packed[panel * depth.len() + place] = [wide(low), wide(high)];
            };
            for (panel, values) in whole.iter().enumerate() {
                put(panel, *values);
            }
            if !rest.is_empty() {
                put(whole.len(), from_fn(|lane| rest[lane.min(rest.len() - 1)]));
            }
        }
    }

    #[inline(always)]
    fn pack_transposed(self, depth: Range<usize>, columns: Range<usize>, packed: &mut [Lanes]) {
        for (columns, panel) in pieces(columns, COLUMNS).zip(packed.chunks_mut(depth.len())) {
            let column = |lane: usize| (columns.start + lane).min(columns.end - 1);
            let lanes: [_; COLUMNS] =
                from_fn(|it| &self.values[column(it) * self.stride..][depth.clone()]);
            // Two values move as one word, which halves the cost of transposing.
            let (twos, rest) = panel.as_chunks_mut::<2>();
            let pairs = lanes.map(|lane| &lane.as_chunks::<2>().0[..twos.len()]);
            for (place, two) in twos.iter_mut().enumerate() {
                let words = pairs.map(|lane| cast::<_, u32>(lane[place]));
                *two = cast([words.map(|it| it << 16), words.map(|it| it & 0xffff_0000)]);
            }
            if let [last] = rest {
                *last = cast(lanes.map(|lane| u32::from(lane[depth.len() - 1].to_bits()) << 16));
            }
        }
    }
}

/// One tile of the product. The loops are plain, since closures here would not be inlined.
#[target_feature(enable = "avx2,fma")]
#[inline]
fn multiply(left: [&[f32]; ROWS], right: &[Lanes]) -> [Lanes; ROWS] {
    let right = &right[..left.iter().fold(right.len(), |len, row| len.min(row.len()))];
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    macro_rules! add {
        ($place:expr, $right:expr) => {
            for row in 0..ROWS {
                // SAFETY: it is a place in `right`, and no row is shorter.
                let left = _mm256_set1_ps(unsafe { *left[row].get_unchecked($place) });
                sums[row][0] = _mm256_fmadd_ps(left, $right[0], sums[row][0]);
                sums[row][1] = _mm256_fmadd_ps(left, $right[1], sums[row][1]);
            }
        };
    }
    let (fours, rest) = right.as_chunks::<4>();
    for (number, four) in fours.iter().enumerate() {
        for (step, right) in four.iter().enumerate() {
            add!(4 * number + step, right);
        }
    }
    for (step, right) in rest.iter().enumerate() {
        add!(4 * fours.len() + step, right);
    }
    sums
}

thread_local! {
    /// Kept between tasks, since zeroing it would cost a hundredth of each.
    static PACKED: RefCell<Vec<Lanes>> = const { RefCell::new(Vec::new()) };
}

impl Task {
    /// # Safety
    /// Its part of the product must lie within `product`, be alive, and be unused by anything else.
    #[target_feature(enable = "avx2,fma")]
    unsafe fn run(self, left: &Wide<'_>, weight: Weight<'_>, packed: &mut Vec<Lanes>) {
        let Self { columns, depth, product, stride, adds, .. } = self;
        let len = columns.len().div_ceil(COLUMNS) * depth.len();
        packed.resize(len.max(packed.len()), [_mm256_setzero_ps(); 2]);
        match weight.is_transposed {
            true => weight.pack_transposed(depth.clone(), columns.clone(), packed),
            false => weight.pack_rows(depth.clone(), columns.clone(), packed),
        }
        for rows in pieces(self.rows, ROWS) {
            let mut tile = [&[][..]; ROWS];
            for (row, values) in (rows.start..).zip(&mut tile) {
                *values = &left.row(row.min(rows.end - 1))[depth.clone()];
            }
            for (panel, right) in packed[..len].chunks_exact(depth.len()).enumerate() {
                let column = columns.start + panel * COLUMNS;
                let corner =
                    product.start().cast::<f32>().wrapping_add(rows.start * stride + column);
                for row in 0..ROWS {
                    _mm_prefetch::<_MM_HINT_T0>(corner.wrapping_add(row * stride).cast());
                    _mm_prefetch::<_MM_HINT_T0>(
                        corner.wrapping_add(row * stride + COLUMNS - 1).cast(),
                    );
                }
                let sums = multiply(tile, right);
                // SAFETY: the caller's promise, for rows and columns of this task.
                let into =
                    |row, width| unsafe { from_raw_parts_mut(corner.add(row * stride), width) };
                match (rows.len(), COLUMNS.min(columns.end - column)) {
                    // With known sizes, the sums go straight from their registers.
                    (ROWS, COLUMNS) => put(sums, ROWS, |row| into(row, COLUMNS), adds),
                    (height, width) => put(sums, height, |row| into(row, width), adds),
                }
            }
        }
    }
}

#[inline(always)]
fn put<'a>(sums: [Lanes; ROWS], rows: usize, into: impl Fn(usize) -> &'a mut [f32], adds: bool) {
    for (row, sums) in cast::<_, [[f32; COLUMNS]; ROWS]>(sums).iter().enumerate().take(rows) {
        let into = into(row);
        match adds {
            true => into.iter_mut().zip(sums).for_each(|(into, sum)| *into += sum),
            false => into.copy_from_slice(&sums[..into.len()]),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::compute::cpu::Cpu;
    use crate::compute::{Kernels, Target, Tensor};
    use crate::element::DType;

    /// Small whole numbers, whose sums are exact in any order.
    fn number(row: usize, column: usize) -> f32 {
        ((row * 7 + column * 3) % 11) as f32 - 5.0
    }

    fn matrix([rows, width]: [usize; 2], value: impl Fn(usize, usize) -> f32) -> Tensor {
        let values = Vec::from_iter((0..rows * width).map(|it| value(it / width, it % width)));
        Tensor::from(values).reshape([rows, width]).unwrap()
    }

    #[test]
    fn products_of_strided_views_of_any_size_are_exact_on_any_threads() {
        let cpus = [1, 3].map(|threads| Cpu::new(threads).unwrap());
        let sizes = [[1, 1, 1], [6, 4, 16], [7, 5, 17], [25, 3075, 3], [13, 66, 150], [3, 0, 2]];
        for ([rows, depth, columns], case) in
            sizes.into_iter().flat_map(|it| (0..8).map(move |case| (it, case)))
        {
            let (cpu, is_transposed, adds) = (&cpus[case & 1], case & 2 > 0, case & 4 > 0);
            let left = matrix([rows, depth + 2], number);
            let weight = match is_transposed {
                true => matrix([columns, depth + 1], |column, row| number(row + 4, column)),
                false => matrix([depth, columns + 1], |row, column| number(row + 4, column)),
            };
            let weight = cpu.cast(weight.view(), DType::BF16).unwrap();
            let weight = weight.view().columns(0..weight.shape()[1] - 1);
            let mut product = matrix([rows, columns + 2], |_, _| 9.0);
            let target = Target { view: product.view_mut().columns(1..columns + 1), adds };
            let right = if is_transposed { weight.t() } else { weight.into() };
            cpu.matmul(left.view().columns(0..depth).into(), right, target).unwrap();
            let expected = matrix([rows, columns + 2], |row, column| match column {
                _ if column == 0 || column > columns => 9.0,
                _ => (0..depth).fold(if adds { 9.0 } else { 0.0 }, |sum, it| {
                    sum + number(row, it) * number(it + 4, column - 1)
                }),
            });
            assert_eq!(product.into_vec().unwrap(), expected.into_vec().unwrap());
        }
    }
}
