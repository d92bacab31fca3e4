//! RMSNorm (Zhang and Sennrich, 2019), of each piece of a row that is as long as the weight.

use super::math::dot;
use super::widen::{Wide, store};
use super::{Threads, sum_into};
use crate::Result;
use crate::compute::{Target, Tensor, View, ViewMut};

fn scale_of(piece: &[f32], eps: f32) -> f32 {
    (dot(piece, piece) / piece.len() as f32 + eps).sqrt().recip()
}

fn pieces<'a>(rows: &'a Wide<'_>, width: usize) -> impl Iterator<Item = &'a [f32]> {
    rows.rows().flat_map(move |row| row.chunks(width))
}

pub(super) fn forward(
    threads: &Threads,
    input: View<'_>,
    weight: View<'_>,
    eps: f32,
    output: ViewMut<'_>,
) -> Result<()> {
    let width = weight.len().max(1);
    let (input, weight) = (Wide::of(input)?, Wide::of(weight.flat()?)?);
    store(output, false, |output| {
        let outputs = output.rows().flat_map(|row| row.chunks_mut(width));
        threads.map(outputs.zip(pieces(&input, width)), |(output, piece)| {
            let scale = scale_of(piece, eps);
            for ((output, value), weight) in output.iter_mut().zip(piece).zip(weight.row(0)) {
                *output = value * scale * weight;
            }
        });
    })
}

pub(super) fn backward(
    threads: &Threads,
    input: View<'_>,
    weight: View<'_>,
    eps: f32,
    upstream: View<'_>,
    gradient: ViewMut<'_>,
) -> Result<Tensor> {
    let width = weight.len().max(1);
    let (input, weight, upstream) =
        (Wide::of(input)?, Wide::of(weight.flat()?)?, Wide::of(upstream)?);
    let scales = store(gradient, false, |gradient| {
        let gradients = gradient.rows().flat_map(|row| row.chunks_mut(width));
        let tasks = gradients.zip(pieces(&input, width).zip(pieces(&upstream, width)));
        threads.map(tasks, |(gradient, (piece, upstream))| {
            for ((gradient, upstream), weight) in
                gradient.iter_mut().zip(upstream).zip(weight.row(0))
            {
                *gradient = upstream * weight;
            }
            // The part along the piece itself changes only its length, which the norm removes.
            let scale = scale_of(piece, eps);
            let along = dot(gradient, piece) * scale * scale / width as f32;
            for (gradient, value) in gradient.iter_mut().zip(piece) {
                *gradient = (*gradient - value * along) * scale;
            }
            scale
        })
    });
    scales.map(Tensor::from)
}

pub(super) fn weight_backward(
    input: View<'_>,
    upstream: View<'_>,
    scales: View<'_>,
    gradient: Target<'_>,
) -> Result<()> {
    let (input, upstream, scales) = (Wide::of(input)?, Wide::of(upstream)?, scales.host::<f32>()?);
    sum_into(gradient, |sums| {
        let width = sums.len().max(1);
        for ((piece, upstream), scale) in
            pieces(&input, width).zip(pieces(&upstream, width)).zip(scales)
        {
            for ((sum, value), upstream) in sums.iter_mut().zip(piece).zip(upstream) {
                *sum += upstream * value * scale;
            }
        }
    })
}
