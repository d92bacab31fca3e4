//! The collectives between the ranks that divide a layer: Megatron-LM's mappings, on rows.

use std::ops::Range;
use std::time::Duration;

use bytemuck::Pod;
use rankwise_engine::compute::Kernels;
use rankwise_engine::wait;

use super::{Result, Tensor, View, bail};
use crate::mesh::share;
use crate::params::Compute;
use crate::{Buffer, DType, Element, Group, Mesh, ReduceOp, bf16};

/// What the tensor-parallel ranks do with their rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    Identity,
    /// Each keeps only its share of the rows.
    Split,
    AllReduce,
    AllGather,
    ReduceScatter,
}

/// A collective, and the one that its gradient takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub(crate) forward: Collective,
    pub(crate) backward: Collective,
}

impl Mapping {
    pub(crate) const IDENTITY: Self =
        Self { forward: Collective::Identity, backward: Collective::Identity };

    /// What brings a divided layer all tokens.
    pub(crate) fn into_layer(mesh: &Mesh) -> Self {
        match mesh.divides_tokens() {
            true => Self { forward: Collective::AllGather, backward: Collective::ReduceScatter },
            false => Self { forward: Collective::Identity, backward: Collective::AllReduce },
        }
    }

    /// What sums the partial results of a divided layer.
    pub(crate) fn out_of_layer(mesh: &Mesh) -> Self {
        let Self { forward, backward } = Self::into_layer(mesh);
        Self { forward: backward, backward: forward }
    }
}

/// Rows that are copied only if a collective has to own them.
pub(crate) enum Values<'a> {
    Borrowed(View<'a>),
    Owned(Tensor),
}

impl Values<'_> {
    pub(crate) fn view(&self) -> View<'_> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Owned(tensor) => tensor.view(),
        }
    }

    pub(crate) fn into_tensor(self, kernels: &dyn Kernels) -> crate::Result<Tensor> {
        match self {
            Self::Borrowed(view) => kernels.cast(view, view.dtype()),
            Self::Owned(tensor) => Ok(tensor),
        }
    }

    /// The tensor, if one has been made.
    pub(super) fn owned(self) -> Option<Tensor> {
        if let Self::Owned(tensor) = self { Some(tensor) } else { None }
    }
}

/// A collective that has begun.
pub(crate) enum Transfer<'a> {
    Done(Values<'a>),
    Running(Box<dyn FnOnce() -> crate::Result<Tensor> + Send>),
}

impl<'a> Transfer<'a> {
    pub(crate) fn wait(self) -> crate::Result<Values<'a>> {
        match self {
            Self::Done(values) => Ok(values),
            Self::Running(wait) => wait().map(Values::Owned),
        }
    }
}

/// Some rows, and each rank's share of them.
#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    pub(crate) mesh: Mesh,
    /// Empty if no collective needs them.
    lens: Vec<usize>,
}

impl Exchange {
    /// For collectives that keep or sum all rows.
    pub(crate) fn undivided(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), lens: Vec::new() }
    }

    /// For `collective` on this rank's `rows`. Before a gather, the ranks tell each other how many they have.
    pub(crate) fn before(collective: Collective, mesh: &Mesh, rows: usize) -> Result<Self> {
        let (size, mut exchange) = (mesh.tp_size(), Self::undivided(mesh));
        exchange.lens = match (collective, mesh.tensor()) {
            (Collective::Identity | Collective::AllReduce, _) => return Ok(exchange),
            (Collective::AllGather, Some(group)) => {
                let mut lens = vec![0; size];
                group
                    .between_hosts()
                    .named("lengths")
                    .blocking()
                    .all_gather(&[rows as u64], &mut lens)?;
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

    /// For an all-gather of one row from each rank.
    pub(super) fn of_single_rows(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), lens: vec![1; mesh.tp_size()] }
    }

    pub(crate) fn all(&self) -> usize {
        self.lens.iter().sum()
    }

    pub(crate) fn own(&self) -> Range<usize> {
        let rank = self.mesh.tp_rank();
        let start = self.lens.iter().take(rank).sum();
        start..start + self.lens.get(rank).unwrap_or(&0)
    }

    /// How many rows `collective` makes of `rows`.
    pub(crate) fn rows_after(&self, collective: Collective, rows: usize) -> usize {
        match collective {
            Collective::Identity | Collective::AllReduce => rows,
            Collective::AllGather => self.all(),
            Collective::Split | Collective::ReduceScatter => self.own().len(),
        }
    }

    /// Begins `collective` on the device's `values`. Without `async_communication` it also ends here.
    pub(crate) fn start<'a>(
        &self,
        compute: &Compute,
        collective: Collective,
        values: Values<'a>,
    ) -> crate::Result<Transfer<'a>> {
        let dtype = values.view().dtype();
        let transfer = match (collective, self.mesh.tensor()) {
            (Collective::Identity, _) | (_, None) => return Ok(Transfer::Done(values)),
            (Collective::Split, _) => Transfer::Done(Values::Owned(
                compute.kernels.cast(values.view().rows(self.own()), dtype)?,
            )),
            (_, Some(group)) if dtype == DType::BF16 => {
                self.call::<bf16>(group, compute, collective, values)?
            }
            (_, Some(group)) => self.call::<f32>(group, compute, collective, values)?,
        };
        if self.mesh.config().async_communication {
            Ok(transfer)
        } else {
            transfer.wait().map(Transfer::Done)
        }
    }

    /// Runs `collective` to its end.
    pub(super) fn run<'a>(
        &self,
        compute: &Compute,
        collective: Collective,
        values: Values<'a>,
    ) -> crate::Result<Values<'a>> {
        self.start(compute, collective, values)?.wait()
    }

    fn call<T: Element + Pod>(
        &self,
        group: &Group,
        compute: &Compute,
        collective: Collective,
        input: Values<'_>,
    ) -> crate::Result<Transfer<'static>> {
        group.runtime().waiting().may_block()?;
        let input = input.into_tensor(&*compute.kernels)?;
        let shape = [self.rows_after(collective, 0), input.shape()[1]];
        let output =
            (collective != Collective::AllReduce).then(|| compute.kernels.empty(T::DTYPE, shape));
        let (bytes, output) =
            ((input.len() + shape[0] * shape[1]) * size_of::<T>(), output.transpose()?);
        let group = compute.next_call(&wait::block_on(group.room(bytes), Duration::ZERO));
        let wait = self.launch(
            &group,
            collective,
            input.typed::<T>(),
            output.map(Tensor::typed),
            shape[1],
        );
        Ok(Transfer::Running(Box::new(|| Ok(wait()?.tensor()))))
    }

    /// Makes the call for `collective` on rows of `width` values. Only an all-reduce has no `output`. What it
    /// returns waits for the result.
    pub(crate) fn launch<B: Buffer>(
        &self,
        group: &Group,
        collective: Collective,
        input: B,
        output: Option<B>,
        width: usize,
    ) -> Box<dyn FnOnce() -> crate::Result<B> + Send> {
        let Some(output) = output else {
            let sum = group.all_reduce(input, ReduceOp::Sum);
            return Box::new(|| sum.wait());
        };
        let counts = Vec::from_iter(self.lens.iter().map(|len| len * width));
        // A library has calls of its own only for even parts.
        let pending = match (collective, counts.iter().all(|&count| count == counts[0])) {
            (Collective::AllGather, true) => group.all_gather(input, output),
            (Collective::AllGather, false) => group.all_gather_uneven(input, output, &counts),
            (_, true) => group.reduce_scatter(input, output, ReduceOp::Sum),
            (_, false) => group.reduce_scatter_uneven(input, output, &counts, ReduceOp::Sum),
        };
        Box::new(|| Ok(pending.wait()?.1))
    }
}
