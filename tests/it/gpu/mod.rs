//! Training on a GPU, on the stand-ins.

mod counters;
mod doctor;
mod layouts;
mod stand_ins;
mod training;

use std::process::Command;

use crate::support::processes::{Ended, Process};
use crate::support::stand_ins::StandIns;

/// Runs a command on two stand-in GPUs, with these variables.
fn on_gpus(mut command: Command, variables: &[(&str, &str)]) -> Ended {
    let stand_ins = StandIns::new();
    Process::start(
        stand_ins.give_to(command.env("STANDIN_GPUS", "2").envs(variables.iter().copied())),
    )
    .end()
}
