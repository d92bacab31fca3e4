//! `rankwise train`.

use std::path::PathBuf;
use std::time::Instant;

use indicatif::{ProgressBar, ProgressStyle};
use rankwise::train::Trainer;
use rankwise::{Config, Session};
use serde_json::json;

use crate::settings::{Common, print_line};
use crate::trace_file::TraceFile;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The TOML file that describes the run
    config: PathBuf,
    #[command(flatten)]
    common: Common,
    /// Write all ranks' timeline to this file, as a Chrome trace
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let defaults = TraceFile::defaults(arguments.trace.is_some())?;
    let config = arguments.common.load(defaults, Some(&arguments.config))?;
    let train_rank = |session: Session| {
        if session.rank() == 0 {
            return lead(&session, &config, arguments);
        }
        let mut trainer = Trainer::new(&session, &config)?;
        while trainer.step()?.is_some() {}
        trainer.save()?;
        Ok(stats_are_read(&trainer)?)
    };
    rankwise::run(&config, train_rank).map(drop)
}

/// Keeps the ranks in the job until rank 0 has asked them all.
fn stats_are_read(trainer: &Trainer) -> rankwise::train::Result<()> {
    trainer.barrier("stats are read")
}

/// Trains like every other rank, and reports.
fn lead(session: &Session, config: &Config, arguments: &Arguments) -> anyhow::Result<()> {
    let trace_file = arguments.trace.as_deref().map(TraceFile::check).transpose();
    let trace_file = trace_file.inspect_err(|error| session.abort(format!("{error:#}")))?;
    let (mut trainer, json) = (Trainer::new(session, config)?, arguments.common.json);
    let (ranks, steps) = (session.world_size(), config.train.steps);
    let sizes = trainer.parameters().iter().map(|p| p.shape().iter().product::<usize>());
    let parameters: usize = sizes.sum();
    if !json {
        let rows = trainer.rows();
        print_line(format!("training {parameters} parameters on {rows} rows, world size {ranks}"))?;
    }
    let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left")?;
    let bar = if json { ProgressBar::hidden() } else { ProgressBar::new(steps as u64) };
    let bar = bar.with_style(style);
    bar.tick();

    let (start, mut tokens, mut losses) = (Instant::now(), 0, None);
    while let Some(step) = trainer.step()? {
        tokens += step.tokens;
        losses.get_or_insert([step.loss; 2])[1] = step.loss;
        let figures = format!("loss {:.4}  {:.0} tokens/s", step.loss, step.tokens_per_s);
        if json {
            print_line(serde_json::to_string(&step)?)?;
        } else if bar.is_hidden() {
            // With no terminal to draw on, a log gets a line a step.
            print_line(format!("step {}/{steps}  {figures}", step.step))?;
        }
        bar.set_message(figures);
        bar.inc(1);
    }
    let seconds = start.elapsed().as_secs_f64();
    bar.finish();
    // Before saving, which would show as a long wait for rank 0.
    let stats = session.all_stats().wait()?;
    trainer.save()?;
    let trace = trace_file.as_ref().map(|_| session.trace().wait()).transpose()?;
    stats_are_read(&trainer)?;
    trace_file.zip(trace).map_or(Ok(()), |(file, trace)| file.write(&trace))?;

    let ([first_loss, final_loss], tokens_per_s) =
        (losses.unwrap_or_default(), tokens as f64 / seconds);
    let output = trainer.output().map(|folder| folder.display().to_string());
    if json {
        return print_line(json!({"summary": {
            "steps": steps, "world_size": ranks, "parameters": parameters,
            "first_loss": first_loss, "final_loss": final_loss,
            "tokens": tokens, "seconds": seconds, "tokens_per_s": tokens_per_s, "output": output,
            "straggler": stats.straggler(), "stats": stats,
        }}));
    }
    print_line(stats)?;
    print_line(format!(
        "loss {first_loss:.4} -> {final_loss:.4} in {seconds:.1} s, {tokens_per_s:.0} tokens/s"
    ))?;
    print_line(
        output.map_or("not saved, since train.output is not set".to_owned(), |o| {
            format!("saved in {o}")
        }),
    )
}
