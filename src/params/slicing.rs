//! Which rank of a tensor-parallel group holds which slice of each variable.

use std::sync::Arc;

use rankwise_actors::server::protocol::LossSum;
use rankwise_engine::error;

use super::Variable;
use super::stages::Stages;
use crate::group::agreement::{agree_on, all_gather_object};
use crate::{Axis, Mesh, ReduceOp, Result, Slice};

/// The parameters' placement on the tensor and the pipeline axis. Of the ranks that hold the same slice, the first
/// has the *original* and the others *copies*.
#[derive(Clone)]
pub(crate) struct Slicing {
    pub(crate) mesh: Mesh,
    /// For each variable, each rank's slice.
    slices: Arc<[Vec<Option<Slice>>]>,
    pub(crate) stages: Arc<Stages>,
}

impl Slicing {
    /// It fails on all ranks of a group unless their slices make up the same variables, and
    /// they have the same `settings`.
    pub(crate) fn agree(
        mesh: Mesh,
        variables: &[Variable],
        settings: Result<String>,
    ) -> Result<Self> {
        let all = match mesh.tensor() {
            Some(group) => all_gather_object(group, "their slices", Ok(variables.to_vec()))
                .and_then(|all| {
                    agree_on(group, "their slices", "settings", settings.clone()).map(|()| all)
                }),
            None => Ok(vec![variables.to_vec()]),
        };
        let slices = all.and_then(|all| {
            let count = all.iter().map(Vec::len).max().unwrap_or(0);
            (0..count).map(|index| slices_of(&mesh, &all, index)).collect::<Result<_>>()
        });
        let both =
            slices.and_then(|it| Ok((it, Stages::agree(&mesh, variables, settings)?.into())));
        let (slices, stages) = both.inspect_err(|error| mesh.abort(error))?;
        Ok(Self { mesh, slices, stages })
    }

    /// Gives the first rank all of a variable, from each rank's `own` slice.
    #[cfg(feature = "candle")]
    pub(super) fn gather(
        &self,
        index: usize,
        variable: &Variable,
        own: Vec<f32>,
    ) -> Result<Option<Vec<f32>>> {
        let is_first = self.mesh.tp_rank() == 0;
        let Some(group) = self.mesh.tensor().filter(|_| variable.slice().is_some()) else {
            return Ok(is_first.then_some(own));
        };
        let windows = self.slices[index]
            .iter()
            .map(|&it| crate::mesh::Window::new(&variable.whole_shape(), it));
        let windows = Vec::from_iter(windows);
        let counts = Vec::from_iter(windows.iter().map(|window| window.len()));
        let mut all = vec![0.0; if is_first { counts.iter().sum() } else { 0 }];
        // The first rank may take long to write the variable before this one.
        let patient = group.with_timeout(None).named(variable.name.as_str());
        patient.blocking().gather_uneven(&own, &mut all, &counts, 0)?;
        Ok(is_first.then(|| {
            let (mut rest, mut whole) = (&all[..], vec![0.0; variable.whole_size()]);
            windows.iter().for_each(|it| {
                it.place(rest.split_off(..it.len()).unwrap_or_default(), &mut whole)
            });
            whole
        }))
    }

    fn holders(&self, variable: usize) -> impl Iterator<Item = usize> {
        let slices = &self.slices[variable];
        (0..slices.len()).filter(|&rank| slices[rank] == slices[self.mesh.tp_rank()])
    }

    /// A copy counts for nothing in a norm or a checkpoint.
    pub(crate) fn is_copy(&self, variable: usize) -> bool {
        self.holders(variable).next() != Some(self.mesh.tp_rank()) || self.stages.is_copy(variable)
    }

    /// Whether any tensor-parallel rank has a copy.
    #[cfg(feature = "candle")]
    pub(crate) fn has_copies(&self, variable: usize) -> bool {
        let slices = &self.slices[variable];
        (1..slices.len()).any(|rank| slices[..rank].contains(&slices[rank]))
    }

    /// Gives each copy the first values of its original.
    pub(crate) fn copy_first_values(&self, variable: usize, values: &mut [f32]) -> Result<()> {
        // The others may still be reading their weights.
        if let Some(tied) = self.stages.holders(variable) {
            tied.between_hosts().with_timeout(None).blocking().broadcast(values, 0)?;
        }
        let Some(group) = self.mesh.tensor() else { return Ok(()) };
        let (group, mut holders) = (group.with_timeout(None), self.holders(variable));
        match holders.next().filter(|&original| original != group.rank()) {
            Some(original) => group.blocking().receive(values, original, variable as u64),
            None => holders.try_for_each(|it| group.blocking().send(values, it, variable as u64)),
        }
    }

    /// The norm of the whole gradient, from the sum of the squares of this rank's originals. It also sums
    /// `loss` over the stages.
    pub(crate) fn norm(&self, squares: f64, loss: &mut LossSum) -> Result<f64> {
        let mut sums = [squares, loss.sum, loss.count];
        let [tensor, pipeline] = [Axis::Tensor, Axis::Pipeline]
            .map(|axis| Some(self.mesh.group(axis)?.between_hosts().named("the gradient's norm")));
        tensor
            .map_or(Ok(()), |group| group.blocking().all_reduce(&mut sums[..1], ReduceOp::Sum))?;
        if let Some(group) = pipeline {
            // A library would add them in an order of its own.
            let mut all = vec![[0.0; 3]; group.size()];
            group.blocking().all_gather(&sums, all.as_flattened_mut())?;
            sums = [0, 1, 2].map(|place| all.iter().map(|of_stage| of_stage[place]).sum());
        }
        *loss = LossSum { sum: sums[1], count: sums[2] };
        Ok(sums[0].sqrt())
    }
}

fn slices_of(mesh: &Mesh, all: &[Vec<Variable>], index: usize) -> Result<Vec<Option<Slice>>> {
    let describe = |rank: usize| match all[rank].get(index) {
        Some(it) => format!(
            "{:?} {:?}{}",
            it.name,
            it.whole_shape(),
            if it.is_frozen { ", frozen" } else { "" }
        ),
        None => "none".to_owned(),
    };
    if let Some((rank, group)) =
        (1..all.len()).find(|&it| describe(it) != describe(0)).zip(mesh.tensor())
    {
        let sides = [0, rank].map(|rank| (group.members()[rank], describe(rank)));
        return Err(error::mismatch("their lists of variables", &format!("entry {index}"), sides));
    }
    let (first, slices) = (&all[0][index], Vec::from_iter(all.iter().map(|it| it[index].slice())));
    match Slice::make_up(&slices, &first.whole_shape()) {
        true => Ok(slices),
        false => Err(error::variable(
            &first.name,
            format!("the slices of its {} tensor-parallel ranks do not make it up", all.len()),
        )),
    }
}
