//! SwiGLU (Shazeer, 2020). A row has the gates, and then the values.

use super::Cpu;
use super::math::exp;
use super::widen::{Wide, store};
use crate::Result;
use crate::compute::{Kernels, Tensor, View};
use crate::kernel::vectorized;

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

pub(super) fn forward(cpu: &Cpu, input: View<'_>) -> Result<Tensor> {
    let [tokens, width] = input.shape();
    let mut output = cpu.empty(input.dtype(), [tokens, width / 2])?;
    let input = Wide::of(input)?;
    store(output.view_mut(), false, |output| {
        cpu.threads.map(output.rows().zip(input.rows()), |(output, row)| {
            let (gates, values) = row.split_at(width / 2);
            vectorized(
                #[inline(always)]
                || {
                    for ((output, &gate), value) in output.iter_mut().zip(gates).zip(values) {
                        *output = gate * sigmoid(gate) * value;
                    }
                },
            );
        });
    })?;
    Ok(output)
}

pub(super) fn backward(cpu: &Cpu, input: View<'_>, upstream: View<'_>) -> Result<Tensor> {
    let half = input.shape()[1] / 2;
    let mut gradient = cpu.empty(input.dtype(), input.shape())?;
    let (input, upstream) = (Wide::of(input)?, Wide::of(upstream)?);
    store(gradient.view_mut(), false, |gradient| {
        let rows = gradient.rows().zip(input.rows().zip(upstream.rows()));
        cpu.threads.map(rows, |(gradient, (row, upstream))| {
            let (gates, values) = row.split_at(half);
            let (of_gates, of_values) = gradient.split_at_mut(half);
            let inputs = gates.iter().zip(values).zip(upstream);
            let elements = of_gates.iter_mut().zip(of_values).zip(inputs);
            vectorized(
                #[inline(always)]
                || {
                    for ((of_gate, of_value), ((&gate, value), upstream)) in elements {
                        let open = sigmoid(gate);
                        *of_gate = upstream * value * open * (1.0 + gate * (1.0 - open));
                        *of_value = upstream * gate * open;
                    }
                },
            );
        });
    })?;
    Ok(gradient)
}
