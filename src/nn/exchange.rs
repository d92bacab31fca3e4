//! The collectives between the ranks that divide a layer, on flat rows and on tensors.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use candle_core::{Error, Result, Tensor, bail};
use rankwise_engine::wait;

use super::data_parallel::{fits_f32, to_host};
use crate::mesh::share;
use crate::{Mesh, Pending, ReduceOp};

/// What becomes of each rank's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Keep,
    /// Each keeps only its share of them.
    Take,
    Sum,
    Gather,
    /// Each gets its share of their sum.
    SumShares,
}

impl Step {
    /// What brings a layer all tokens, and what sums the partial results that it gives. Each is also
    /// the other's backward twin.
    pub(super) fn around_a_layer(mesh: &Mesh) -> [Self; 2] {
        if mesh.divides_tokens() {
            [Self::Gather, Self::SumShares]
        } else {
            [Self::Keep, Self::Sum]
        }
    }
}

/// Some rows, and each rank's share of them.
#[derive(Clone, Debug)]
pub(super) struct Exchange {
    pub(super) mesh: Mesh,
    /// Empty if no step needs them.
    lens: Vec<usize>,
}

/// A step that has begun.
pub(super) enum Transfer<'a> {
    Done(Cow<'a, [f32]>),
    InPlace(Pending<Vec<f32>>),
    Apart(Pending<(Vec<f32>, Vec<f32>)>),
}

impl<'a> Transfer<'a> {
    pub(super) fn wait(self) -> Result<Cow<'a, [f32]>> {
        let arrived = match self {
            Self::Done(values) => return Ok(values),
            Self::InPlace(pending) => pending.wait(),
            Self::Apart(pending) => pending.wait().map(|(_, output)| output),
        };
        arrived.map(Cow::Owned).map_err(Error::wrap)
    }
}

impl Exchange {
    /// For steps that keep or sum all rows.
    pub(super) fn undivided(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), lens: Vec::new() }
    }

    /// For `step` on this rank's `rows`. Before a gather, the ranks tell each other how many they have.
    pub(super) fn before(step: Step, mesh: &Mesh, rows: usize) -> Result<Self> {
        let (size, mut exchange) = (mesh.tp_size(), Self::undivided(mesh));
        exchange.lens = match (step, mesh.tensor()) {
            (Step::Keep | Step::Sum, _) => return Ok(exchange),
            (Step::Gather, Some(group)) => {
                let mut lens = vec![0; size];
                let told = group.named("lengths").blocking().all_gather(&[rows as u64], &mut lens);
                told.map_err(Error::wrap)?;
                lens.into_iter().map(|len| len as usize).collect()
            }
            _ => (0..size).map(|rank| share(rows, size, rank).len()).collect(),
        };
        // candle drops an empty tensor from its graph, and with it that rank's collectives.
        if exchange.lens.contains(&0) {
            bail!("an axis of {} leaves one of {size} ranks with nothing", exchange.all());
        }
        Ok(exchange)
    }

    pub(super) fn all(&self) -> usize {
        self.lens.iter().sum()
    }

    pub(super) fn own(&self) -> Range<usize> {
        let rank = self.mesh.tp_rank();
        let start = self.lens.iter().take(rank).sum();
        start..start + self.lens.get(rank).unwrap_or(&0)
    }

    /// How many rows `step` makes of `rows`.
    pub(super) fn rows_after(&self, step: Step, rows: usize) -> usize {
        match step {
            Step::Keep | Step::Sum => rows,
            Step::Gather => self.all(),
            Step::Take | Step::SumShares => self.own().len(),
        }
    }

    /// Begins `step` on rows of `width`. Without `async_communication` it also ends here.
    pub(super) fn start<'a>(
        &self,
        step: Step,
        values: impl Into<Cow<'a, [f32]>>,
        width: usize,
    ) -> Result<Transfer<'a>> {
        let (values, own) = (values.into(), self.own());
        let Some(group) = self.mesh.tensor() else { return Ok(Transfer::Done(values)) };
        let counts = Vec::from_iter(self.lens.iter().map(|len| len * width));
        let output = || vec![0.0; self.rows_after(step, 0) * width];
        let with_room = || {
            group.runtime().waiting().may_block().map_err(Error::wrap)?;
            let len = values.len() + self.rows_after(step, 0) * width;
            Ok::<_, Error>(wait::block_on(group.room(len * size_of::<f32>()), Duration::ZERO))
        };
        let transfer = match step {
            Step::Keep => Transfer::Done(values),
            Step::Take => {
                Transfer::Done(values[own.start * width..own.end * width].to_vec().into())
            }
            Step::Sum => {
                Transfer::InPlace(with_room()?.all_reduce(values.into_owned(), ReduceOp::Sum))
            }
            Step::Gather => Transfer::Apart(with_room()?.all_gather_uneven(
                values.into_owned(),
                output(),
                &counts,
            )),
            Step::SumShares => Transfer::Apart(with_room()?.reduce_scatter_uneven(
                values.into_owned(),
                output(),
                &counts,
                ReduceOp::Sum,
            )),
        };
        if self.mesh.config().async_communication {
            Ok(transfer)
        } else {
            transfer.wait().map(Transfer::Done)
        }
    }

    /// The same on the axis `dim` of a tensor. What it returns waits, and gives a detached result.
    pub(super) fn start_on(
        &self,
        step: Step,
        tensor: &Tensor,
        dim: usize,
    ) -> Result<impl FnOnce() -> Result<Tensor> + use<>> {
        let (mut tensor, mut moving) = (tensor.detach(), None);
        if step == Step::Take {
            tensor = tensor.narrow(dim, self.own().start, self.own().len())?;
        } else if step != Step::Keep && self.mesh.tensor().is_some() {
            if !fits_f32(&tensor) {
                bail!("parallel layers take f32, f16 and bf16, not {:?}", tensor.dtype());
            }
            let rows = if dim == 0 { tensor.clone() } else { tensor.transpose(0, dim)? };
            let mut shape = rows.dims().to_vec();
            let transfer =
                self.start(step, to_host::<f32>(&rows)?, shape.iter().skip(1).product())?;
            shape.iter_mut().take(1).for_each(|rows| *rows = self.rows_after(step, *rows));
            moving = Some((transfer, shape));
        }
        Ok(move || {
            let Some((transfer, shape)) = moving else { return Ok(tensor) };
            let rows = Tensor::from_vec(transfer.wait()?.into_owned(), shape, tensor.device())?;
            if dim == 0 { rows } else { rows.transpose(0, dim)?.contiguous()? }
                .to_dtype(tensor.dtype())
        })
    }
}
