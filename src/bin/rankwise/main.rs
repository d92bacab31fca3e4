//! The `rankwise` program.

mod bench;
mod doctor;
mod export;
mod generate;
mod init;
mod plan;
mod run;
mod settings;
mod signals;
mod sim;
mod strategy;
mod trace_file;
mod train;
mod tuning;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

/// The exit status of a run that has saved and stopped, and should be started again: `EX_TEMPFAIL`.
const PREEMPTED: u8 = 75;

/// Distributed training and collectives.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Write commented settings to start training from
    Init(init::Arguments),
    /// Train a Llama, Mistral or Qwen model, or a LoRA adapter for one
    Train(train::Arguments),
    /// List the ways to divide a run among a cluster, by predicted step time and memory
    Plan(plan::Arguments),
    /// Answer a prompt, or hold a chat, with a model
    Generate(generate::Arguments),
    /// Write a checkpoint's model or adapter
    Export(export::Arguments),
    /// Write or show how each variable of a training run is synchronized
    #[command(subcommand)]
    Strategy(strategy::Action),
    /// Time a collective and check its results
    Bench(bench::Arguments),
    /// Run collectives on a simulated cluster with faults, or estimate an all-reduce
    Sim(sim::Arguments),
    /// Start a command several times, as the ranks of one job
    Run(run::Arguments),
    /// Say what works on this machine, or under a launcher check every rank's links
    Doctor(doctor::Arguments),
}

fn main() -> ExitCode {
    let command = Command::parse();
    if let Command::Train(_) | Command::Plan(_) | Command::Generate(_) = command {
        // SAFETY: this is still the only thread.
        unsafe { tuning::for_training() };
    }
    // A large job has several sockets for each peer, and shells often start with a limit of 1,024.
    let descriptors = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
    // A simulation's warnings are about the faults that it was asked for.
    let levels = if let Command::Sim(_) = command { "error" } else { "warn,rankwise=info" };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| levels.into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // It would report a closed standard error there, with a panic.
    let log = log.log_internal_errors(false);
    log.with_ansi(io::stderr().is_terminal()).with_target(false).without_time().init();

    let outcome = match command {
        Command::Init(arguments) => init::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Train(arguments) => train::main(&arguments),
        Command::Plan(arguments) => plan::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Generate(arguments) => generate::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Export(arguments) => export::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Strategy(action) => strategy::main(&action).map(|()| ExitCode::SUCCESS),
        Command::Bench(arguments) => bench::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Doctor(arguments) => doctor::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Sim(arguments) => sim::main(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Run(arguments) => run::main(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        // One write, so that the lines of several ranks do not mix.
        let _ = io::stderr().write_all(format!("error: {error:#}\n").as_bytes());
        ExitCode::FAILURE
    })
}
