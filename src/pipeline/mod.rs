//! Pipeline parallelism for a model of your own, with Megatron's 1F1B and interleaved schedules. The built-in trainer
//! in `rankwise::train` needs only the `[pipeline_parallel]` settings.
//!
//! ```
//! use rankwise::pipeline::Pipeline;
//! use rankwise::{Config, Error, Mesh};
//!
//! let mut config = Config::with_ranks(2);
//! config.pipeline_parallel.pp_size = 2;
//! let gradients = rankwise::run(&config, |session| {
//!     let pipeline = Pipeline::new(&Mesh::new(&session, &config)?);
//!     // Each stage multiplies by its weight, and the loss is the last one's result.
//!     let (data, weights, mut of_weight) = ([1_f32, 2.0, 3.0], [10.0, 100.0], 0.0);
//!     pipeline.run(
//!         data.len(),
//!         |work, input: Option<Vec<f32>>| {
//!             let x = input.map_or(data[work.micro_batch], |input| input[0]);
//!             Ok::<_, Error>((vec![weights[work.stage] * x], x))
//!         },
//!         |work, x, gradient| {
//!             let upstream = gradient.map_or(1.0, |gradient| gradient[0]);
//!             of_weight += upstream * x;
//!             Ok(Some(vec![upstream * weights[work.stage]]))
//!         },
//!     )?;
//!     Ok::<_, Error>(of_weight)
//! })?;
//! assert_eq!(gradients, [600.0, 60.0]);
//! # Ok::<_, Error>(())
//! ```

mod activation;
pub(crate) mod executor;
pub(crate) mod schedule;

use std::collections::HashMap;
use std::fmt::Display;
use std::marker::PhantomData;

pub use activation::Activation;
use executor::{Stages, execute};
use rankwise_engine::error;
use schedule::{Action, Schedule};

use crate::group::agreement::agree_on;
use crate::mesh::Pair;
use crate::{Axis, Error, Mesh, Pending};

/// The most micro-batches of one run, whose schedule each rank holds.
const MAX_MICRO_BATCHES: usize = 1 << 24;

/// Identifies the stage and the micro-batch that a [`Pipeline`] asks a closure to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Work {
    /// The stage's index, which is below [`Pipeline::stages`].
    pub stage: usize,
    /// The micro-batch's index, counted from 0.
    pub micro_batch: usize,
}

/// Runs a model's stages over the pipeline axis of a [`Mesh`], in the order of `pipeline_parallel.schedule`.
/// With `pp_size = 1` there is one stage, and a run is plain gradient accumulation.
#[derive(Clone, Debug)]
pub struct Pipeline {
    mesh: Mesh,
}

impl Pipeline {
    /// Returns the pipeline of `mesh` that this rank belongs to. It does not communicate.
    pub fn new(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone() }
    }

    /// Returns the number of stages that the model must be split into. That is `pp_size`, times the number of virtual
    /// stages on each rank under the interleaved schedule.
    pub fn stages(&self) -> usize {
        let config = self.mesh.pipeline_config();
        config.pp_size * config.stages_per_rank()
    }

    /// Returns the indices of the stages that this rank runs, in ascending order.
    pub fn own_stages(&self) -> impl Iterator<Item = usize> + use<> {
        (self.mesh.rank(Axis::Pipeline)..self.stages()).step_by(self.mesh.size(Axis::Pipeline))
    }

    /// Runs the forward and backward passes of `micro_batches` micro-batches. This is a blocking collective of the
    /// pipeline's ranks, which must all give the same number.
    ///
    /// `forward` gets the previous stage's output, or `None` in the first stage. It returns this stage's output, and
    /// any state to save for the backward pass. `backward` gets that state and the output's gradient, which is `None`
    /// in the last stage. It returns the gradient of the stage's input, which only the first stage may leave out.
    ///
    /// # Errors
    /// An error from either closure fails the mesh on all its ranks, so that none is left waiting.
    pub fn run<A: Activation, S, E: From<Error> + Display>(
        &self,
        micro_batches: usize,
        mut forward: impl FnMut(Work, Option<A>) -> Result<(A, S), E>,
        mut backward: impl FnMut(Work, S, Option<A>) -> Result<Option<A>, E>,
    ) -> Result<(), E> {
        let mut saved = HashMap::new();
        self.execute(micro_batches, true, |action, input| match action {
            Action::Forward(work) => {
                let (output, kept) = forward(work, input)?;
                saved.insert(work, kept);
                Ok((work.stage + 1 < self.stages()).then_some(output))
            }
            Action::Backward(work) => {
                match backward(work, saved.remove(&work).ok_or(Error::Closed)?, input)? {
                    _ if work.stage == 0 => Ok(None),
                    None => Err(self
                        .refuse(format!("stage {} gave no gradient for its input", work.stage))
                        .into()),
                    gradient => Ok(gradient),
                }
            }
        })
    }

    /// Runs only the forward passes of `micro_batches` micro-batches, for evaluation or inference. This is a blocking
    /// collective of the pipeline's ranks.
    ///
    /// `forward` gets the previous stage's output, or `None` in the first stage. The rank of the last stage returns
    /// that stage's output for each micro-batch, and the other ranks return an empty vector.
    pub fn evaluate<A: Activation, E: From<Error> + Display>(
        &self,
        micro_batches: usize,
        mut forward: impl FnMut(Work, Option<A>) -> Result<A, E>,
    ) -> Result<Vec<A>, E> {
        let mut outputs = Vec::new();
        self.execute(micro_batches, false, |action, input| {
            let output = forward(action.work(), input)?;
            if action.work().stage + 1 < self.stages() {
                return Ok::<_, E>(Some(output));
            }
            outputs.push(output);
            Ok(None)
        })?;
        Ok(outputs)
    }

    fn execute<A: Activation, E: From<Error> + Display>(
        &self,
        micro_batches: usize,
        has_backward: bool,
        run: impl FnMut(Action, Option<A>) -> Result<Option<A>, E>,
    ) -> Result<(), E> {
        let schedule = self.schedule(micro_batches, has_backward).map_err(E::from);
        let outcome =
            schedule.and_then(|it| execute(&self.mesh, &it, &mut Encoded(run, PhantomData)));
        outcome.inspect_err(|error| self.mesh.abort(error))
    }

    fn schedule(&self, micro_batches: usize, has_backward: bool) -> crate::Result<Schedule> {
        if micro_batches > MAX_MICRO_BATCHES {
            return Err(self.refuse(format!("it has over {MAX_MICRO_BATCHES} micro-batches")));
        }
        if let Some(group) = self.mesh.group(Axis::Pipeline) {
            let own =
                format!("{micro_batches}{}", if has_backward { "" } else { ", forward only" });
            agree_on(&group.between_hosts(), "their pipeline", "micro-batches", Ok(own))?;
        }
        let schedule = Schedule::new(self.mesh.pipeline_config(), micro_batches);
        Ok(if has_backward { schedule } else { schedule.forward_only() })
    }

    fn refuse(&self, reason: String) -> Error {
        error::refused(self.mesh.data().job_rank(), "a run of the pipeline", reason)
    }
}

/// A user's stages, whose values travel as the host's bytes.
struct Encoded<F, A>(F, PhantomData<A>);

impl<F, A, E> Stages for Encoded<F, A>
where
    F: FnMut(Action, Option<A>) -> Result<Option<A>, E>,
    A: Activation,
    E: From<Error>,
{
    type Value = Vec<u8>;
    type Error = E;

    fn is_in_program_order(&self) -> bool {
        false
    }

    fn run(&mut self, action: Action, input: Option<Vec<u8>>) -> Result<Option<Vec<u8>>, E> {
        let output = self.0(action, input.map(|bytes| A::from_bytes(&bytes)).transpose()?)?;
        Ok(output.map(|output| output.to_bytes()).transpose()?)
    }

    fn send(&self, pair: &Pair, bytes: Vec<u8>) -> Result<Pending<Vec<u8>>, E> {
        let group = pair.group.between_hosts();
        Ok(pair.lane.run(async move || group.broadcast_bytes(bytes, 0).await))
    }

    fn receive(&self, pair: &Pair, _: Action) -> Result<Pending<Vec<u8>>, E> {
        self.send(pair, Vec::new())
    }
}
