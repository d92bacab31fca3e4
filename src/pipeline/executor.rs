//! Runs a rank's part of a schedule.

use std::collections::{HashMap, VecDeque};

use super::schedule::{Action, Schedule, Step};
use crate::mesh::{Direction, Pair};
use crate::{Axis, Error, Mesh, Pending};

/// A rank waits for a send once it has begun this many more. Freeing the values sooner would make a GPU wait.
pub(crate) const OPEN_SENDS: usize = 4;

/// The stages of one rank.
pub(crate) trait Stages {
    /// What passes between stages.
    type Value;
    type Error: From<Error>;

    /// Whether its transfers are in the program order of a library, and so hold up later calls.
    fn is_in_program_order(&self) -> bool;

    /// It gets no value at one end of the pipeline, and gives none at the other.
    fn run(
        &mut self,
        action: Action,
        input: Option<Self::Value>,
    ) -> Result<Option<Self::Value>, Self::Error>;

    fn send(&self, pair: &Pair, value: Self::Value) -> Result<Pending<Self::Value>, Self::Error>;

    /// Begins to receive the input of `action`.
    fn receive(&self, pair: &Pair, action: Action) -> Result<Pending<Self::Value>, Self::Error>;
}

pub(crate) fn execute<S: Stages>(
    mesh: &Mesh,
    schedule: &Schedule,
    stages: &mut S,
) -> Result<(), S::Error> {
    let direction = |action| -> &Direction {
        match action {
            Action::Forward(_) => &mesh.neighbours().activations,
            Action::Backward(_) => &mesh.neighbours().gradients,
        }
    };
    let (mut receives, mut sends, mut output) = (HashMap::new(), VecDeque::new(), None);
    for step in schedule.steps(mesh.rank(Axis::Pipeline), !stages.is_in_program_order())? {
        match step {
            Step::Receive(action) => {
                let pair = direction(action).incoming.as_ref().ok_or(Error::Closed)?;
                receives.insert(action, stages.receive(pair, action)?);
            }
            Step::Run(action) => {
                let input = receives.remove(&action).map(Pending::wait).transpose()?;
                output = stages.run(action, input)?;
            }
            Step::Send(action) => {
                let (pair, value) =
                    direction(action).outgoing.as_ref().zip(output.take()).ok_or(Error::Closed)?;
                sends.push_back(stages.send(pair, value)?);
                if sends.len() > OPEN_SENDS {
                    sends.pop_front().map(Pending::wait).transpose()?;
                }
            }
        }
    }
    Ok(sends.into_iter().try_for_each(|send| send.wait().map(drop))?)
}
