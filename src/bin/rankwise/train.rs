//! `rankwise train`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use indicatif::{ProgressBar, ProgressStyle};
use rankwise::Session;
use rankwise::train::{Row, Setup, Step, Trainer};
use serde_json::json;
use signal_hook::consts::{SIGTERM, SIGUSR1};

use crate::PREEMPTED;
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
    /// Check the model and the data and print the memory plan, and stop there
    #[arg(long, conflicts_with = "trace")]
    dry_run: bool,
    /// Print the tokens and labels of the first rows as JSON, and stop there
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["trace", "dry_run"])]
    show_rows: Option<usize>,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let defaults = TraceFile::defaults(arguments.trace.is_some())?;
    let config = arguments.common.load(defaults, Some(&arguments.config))?;
    // With nowhere to save, or nothing to, these signals end the program as usual.
    let is_run = !arguments.dry_run && arguments.show_rows.is_none();
    let stop = (is_run && config.train.output.is_some()).then(Arc::<AtomicBool>::default);
    // Before the first step there is nothing to save.
    let is_starting = Arc::new(AtomicBool::new(true));
    for (signal, flag) in stop.iter().flat_map(|flag| [(SIGTERM, flag), (SIGUSR1, flag)]) {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            PREEMPTED.into(),
            is_starting.clone(),
        )?;
        signal_hook::flag::register(signal, flag.clone())?;
    }
    let train_rank = |session: Session| -> anyhow::Result<bool> {
        let trace_file =
            arguments.trace.as_deref().filter(|_| session.rank() == 0).map(TraceFile::check);
        let trace_file =
            trace_file.transpose().inspect_err(|error| session.abort(format!("{error:#}")))?;
        let setup = Setup::new(&session, &config)?;
        match arguments.show_rows {
            _ if session.rank() > 0 => {}
            Some(count) => setup.first_rows(count)?.iter().try_for_each(show_row)?,
            None => state_plan(&setup, arguments)?,
        }
        if !is_run {
            return Ok(false);
        }
        let mut trainer = setup.start()?;
        stop.iter().try_for_each(|flag| trainer.stop_when(flag.clone()))?;
        // A run that goes on from a checkpoint has had this one.
        let first_eval_loss = if trainer.steps_done() == 0 { trainer.evaluate()? } else { None };
        is_starting.store(false, Ordering::Relaxed);
        if session.rank() == 0 {
            lead(&session, &mut trainer, first_eval_loss, arguments.common.json, trace_file)?;
        } else {
            while trainer.step()?.is_some() {}
            save(&trainer)?;
            stats_are_read(&trainer)?;
        }
        Ok(trainer.is_stopped())
    };
    let is_stopped = rankwise::run(&config, train_rank)?.contains(&true);
    Ok(if is_stopped { PREEMPTED.into() } else { ExitCode::SUCCESS })
}

fn show_row(Row { tokens, is_target, is_cut, .. }: &Row) -> anyhow::Result<()> {
    let labels =
        tokens.iter().zip(is_target).map(|(&id, &it)| if it { i64::from(id) } else { -100 });
    print_line(json!({"input_ids": tokens, "labels": Vec::from_iter(labels), "cut": is_cut}))
}

fn save(trainer: &Trainer) -> rankwise::train::Result<()> {
    if trainer.is_stopped() { Ok(()) } else { trainer.save() }
}

fn state_plan(setup: &Setup, arguments: &Arguments) -> anyhow::Result<()> {
    match (arguments.common.json, arguments.dry_run) {
        (false, _) => print_line(setup.plan()),
        (true, true) => print_line(json!({"plan": setup.plan()})),
        // Standard output has only the steps and the summary.
        (true, false) => {
            setup.plan().to_string().lines().for_each(|line| tracing::info!("{line}"));
            Ok(())
        }
    }
}

/// Keeps the ranks in the job until rank 0 has asked them all.
fn stats_are_read(trainer: &Trainer) -> rankwise::train::Result<()> {
    trainer.barrier("stats are read")
}

/// What the steps of this start add up to. What it has not seen is not a number.
#[derive(serde::Serialize)]
struct Totals {
    first_loss: f64,
    final_loss: f64,
    first_eval_loss: Option<f64>,
    final_eval_loss: Option<f64>,
    tokens: usize,
    cut_rows: usize,
    seconds: f64,
    tokens_per_s: f64,
}

fn take_steps(
    trainer: &mut Trainer,
    first_eval_loss: Option<f64>,
    json: bool,
) -> anyhow::Result<Totals> {
    let steps = trainer.steps();
    if let Some(loss) = first_eval_loss.filter(|_| !json) {
        print_line(format!("evaluation loss {loss:.4}"))?;
    }
    let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left")?;
    let bar = if json { ProgressBar::hidden() } else { ProgressBar::new(steps as u64) };
    let bar = bar.with_style(style).with_position(trainer.steps_done() as u64);
    bar.tick();

    let (start, mut tokens, mut cut_rows) = (Instant::now(), 0, 0);
    let (mut losses, mut final_eval_loss) = (None, None);
    while let Some(step @ Step { loss, eval_loss, .. }) = trainer.step()? {
        (tokens, cut_rows) = (tokens + step.tokens, cut_rows + step.cut_rows);
        losses.get_or_insert([loss; 2])[1] = loss;
        final_eval_loss = eval_loss.or(final_eval_loss);
        let figures = format!("loss {loss:.4}  {:.0} tokens/s", step.tokens_per_s);
        if json {
            print_line(serde_json::to_string(&step)?)?;
        } else if bar.is_hidden() || eval_loss.is_some() {
            // With no terminal to draw on, a log gets a line a step.
            let evaluation =
                eval_loss.map(|it| format!("  evaluation loss {it:.4}")).unwrap_or_default();
            bar.suspend(|| {
                print_line(format!("step {}/{steps}  {figures}{evaluation}", step.step))
            })?;
        }
        bar.set_message(figures);
        bar.inc(1);
    }
    bar.abandon();
    let ([first_loss, final_loss], seconds) =
        (losses.unwrap_or([f64::NAN; 2]), start.elapsed().as_secs_f64());
    let tokens_per_s = tokens as f64 / seconds;
    Ok(Totals {
        first_loss,
        final_loss,
        first_eval_loss,
        final_eval_loss,
        tokens,
        cut_rows,
        seconds,
        tokens_per_s,
    })
}

/// Trains like every other rank, and reports.
fn lead(
    session: &Session,
    trainer: &mut Trainer,
    first_eval_loss: Option<f64>,
    json: bool,
    trace_file: Option<TraceFile>,
) -> anyhow::Result<()> {
    let (ranks, steps) = (session.world_size(), trainer.steps());
    let sizes =
        trainer.parameters().iter().map(|p| p.variable().whole_shape().iter().product::<usize>());
    let parameters: usize = sizes.sum();
    if !json {
        print_line(format!(
            "training {parameters} parameters for {steps} steps, world size {ranks}"
        ))?;
    }
    let totals = take_steps(trainer, first_eval_loss, json)?;
    // Before saving, which would show as a long wait for rank 0.
    let stats = session.all_stats().wait()?;
    save(trainer)?;
    let trace = trace_file.as_ref().map(|_| session.trace().wait()).transpose()?;
    stats_are_read(trainer)?;
    trace_file.zip(trace).map_or(Ok(()), |(file, trace)| file.write(&trace))?;

    let (output, done) =
        (trainer.output().map(|folder| folder.display().to_string()), trainer.steps_done());
    let Totals { first_loss, final_loss, cut_rows, seconds, tokens_per_s, .. } = totals;
    if cut_rows > 0 {
        tracing::warn!("{cut_rows} of the rows that were trained on were cut to train.seq_len");
    }
    if trainer.is_stopped() {
        tracing::warn!(
            "stopped after step {done} with a checkpoint; train.resume = \"auto\" goes on from it"
        );
    }
    if json {
        let mut summary = json!({
            "steps": steps, "steps_done": done, "preempted": trainer.is_stopped(), "world_size": ranks,
            "parameters": parameters, "output": output,
            "plan": trainer.plan(), "straggler": stats.straggler(), "stats": stats,
        });
        if let Some(memory) = trainer.gpu_memory() {
            summary["gpu_memory"] = json!(memory);
        }
        let totals = json!(totals);
        totals.as_object().into_iter().flatten().for_each(|(key, it)| summary[key] = it.clone());
        return print_line(json!({"summary": summary}));
    }
    print_line(stats)?;
    if let Some(memory) = trainer.gpu_memory() {
        let [allocated, reserved] = [memory.allocated, memory.reserved].map(bytesize::ByteSize);
        print_line(format!(
            "rank 0 used at most {allocated} of the {reserved} that it took of its GPU"
        ))?;
    }
    print_line(match first_loss.is_nan() {
        true => "all steps were done already".to_owned(),
        false => format!(
            "loss {first_loss:.4} -> {final_loss:.4} in {seconds:.1} s, {tokens_per_s:.0} tokens/s"
        ),
    })?;
    match output {
        _ if trainer.is_stopped() => Ok(()),
        Some(folder) => print_line(format!("saved in {folder}")),
        None => print_line("not saved, since train.output is not set"),
    }
}
