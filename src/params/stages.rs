//! Which rank of a pipeline holds which variables. One that several hold under the same name is *tied*: they
//! start from the first one's values and sum their gradients, so the copies stay equal.

use std::collections::BTreeMap;

use rankwise_actors::rank::Carrier;
use rankwise_engine::error;

use super::tiered::Tiered;
use super::{ParamStore, Variable};
use crate::config::refuse;
use crate::group::agreement::{agree_on, all_gather_object};
use crate::{Axis, DType, Error, Group, Mesh, ReduceOp, Result};

/// The values of a tied gradient that are summed at once, in a copy.
const SUMMED_AT_ONCE: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Stages {
    /// The variables that this rank lacks, each with the first rank of the pipeline that has it.
    pub(crate) elsewhere: Vec<(usize, Variable)>,
    /// Each tied variable with the ranks that hold it, in the order of the names.
    pub(super) tied: Vec<(usize, Group)>,
}

impl Stages {
    /// It fails on all ranks of a pipeline unless they have the same `settings`, and agree on what is tied.
    pub(super) fn agree(
        mesh: &Mesh,
        variables: &[Variable],
        settings: Result<String>,
    ) -> Result<Self> {
        let Some(pipeline) = mesh.group(Axis::Pipeline) else { return Ok(Self::default()) };
        let hosts = pipeline.between_hosts();
        let all = all_gather_object(&hosts, "their stages", Ok(variables.to_vec()))?;
        agree_on(&hosts, "their stages", "settings", settings)?;
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (rank, own) in all.iter().enumerate() {
            for (index, variable) in own.iter().enumerate() {
                let holders = by_name.entry(&variable.name).or_default();
                // The store refuses a name that one rank lists twice.
                if holders.last().is_none_or(|&(last, _)| last != rank) {
                    holders.push((rank, index));
                }
            }
        }
        let (mut stages, mut groups) = (Self::default(), BTreeMap::<_, Group>::new());
        for holders in by_name.into_values() {
            let first = &all[holders[0].0][holders[0].1];
            if holders.iter().any(|&(rank, index)| all[rank][index] != *first) {
                let problem =
                    "several stages have it, which ties it, and they describe it differently";
                return Err(error::variable(&first.name, problem));
            }
            match holders.iter().find(|(rank, _)| *rank == pipeline.rank()) {
                None => stages.elsewhere.push((holders[0].0, first.clone())),
                Some(&(_, index)) if holders.len() > 1 => {
                    let members = Vec::from_iter(holders.iter().map(|it| pipeline.members()[it.0]));
                    let group = match groups.get(&members) {
                        Some(group) => group.clone(),
                        None => pipeline.part(&members, Carrier::Session)?.built_on(pipeline),
                    };
                    group.set_label("tied weights");
                    stages.tied.push((index, group.named(first.name.as_str())));
                    groups.insert(members, group);
                }
                Some(_) => {}
            }
        }
        Ok(stages)
    }

    /// The ranks that hold a variable, if it is tied.
    pub(super) fn holders(&self, variable: usize) -> Option<&Group> {
        self.tied.iter().find(|(index, _)| *index == variable).map(|(_, group)| group)
    }

    /// Whether an earlier rank of the pipeline holds it too.
    pub(crate) fn is_copy(&self, variable: usize) -> bool {
        self.holders(variable).is_some_and(|group| group.rank() > 0)
    }
}

impl ParamStore {
    /// Refuses the ways of synchronizing that stages cannot have.
    pub(super) fn check_stages(&self) -> Result<()> {
        for (index, Variable { name, is_frozen, .. }) in self.variables.iter().enumerate() {
            let is_tied = !is_frozen && self.slicing.stages.holders(index).is_some();
            let problem = match () {
                () if self.slicing.mesh.size(Axis::Pipeline) == 1 => break,
                () if self.plan.served(index).next().is_some() => "is on a parameter server",
                () if self.reducer.has_residuals(index) => "has error feedback",
                () if is_tied && self.reducer.home(index).is_none() => {
                    "is tied, and sparse or partitioned"
                }
                () => continue,
            };
            let problem = format!("stages need plain all-reduces, and {name:?} {problem}");
            return Err(refuse("pipeline_parallel.pp_size", problem));
        }
        Ok(())
    }

    /// Sums each tied variable's reduced gradient over the stages that hold it.
    pub(super) fn sum_tied_gradients(&mut self) -> Result<()> {
        for (variable, group) in &self.slicing.stages.clone().tied {
            let Some(piece) = self.reducer.home(*variable) else { continue };
            let is_used = std::slice::from_mut(&mut self.reducer.states[*variable].is_used);
            group.between_hosts().blocking().all_reduce(is_used, ReduceOp::Or)?;
            if is_used[0] {
                self.sum_tied(piece, group)?;
            }
        }
        Ok(())
    }

    fn sum_tied(&mut self, piece: usize, group: &Group) -> Result<()> {
        let buckets = &mut self.reducer.buckets;
        let (index, range) = buckets.places[piece].clone().ok_or(Error::Closed)?;
        buckets.make_room(buckets.all[index].gradient().words_to_take())?;
        let (bucket, memory) = (&mut buckets.all[index], &buckets.memory);
        let mut sum = bucket.gradient_mut().take(memory, false)?.wait(&memory.offload)?;
        let (kernels, range) =
            (memory.kernels_for(&sum), if buckets.is_zero { 0..sum.len() } else { range });
        for start in range.clone().step_by(SUMMED_AT_ONCE) {
            let columns = start..range.end.min(start + SUMMED_AT_ONCE);
            let own = kernels.cast(sum.view().columns(columns.clone()), DType::F32)?.typed::<f32>();
            let all = memory.compute.next_call(group).all_reduce(own, ReduceOp::Sum).wait()?;
            kernels.copy(all.tensor().view(), sum.view_mut().columns(columns))?;
        }
        if memory.compute.is_ordered {
            // Exact squares are added over all ranks, of which the first hold one whole gradient.
            let counts = buckets.group.rank() < bucket.reduction.shards;
            bucket.squares = counts.then(|| kernels.exact_squares(sum.view())).transpose()?;
        } else if let Tiered::Away(_) = bucket.result {
            bucket.squares = Some(kernels.sum_of_squares(&[sum.view()])?);
        }
        let storing = bucket.gradient_mut().put(&memory.offload, sum)?;
        storing.map_or(Ok(()), |storing| memory.offload.finish(storing))
    }
}
