//! `rankwise train`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rankwise::train::{Row, Setup, Step, Trainer};
use rankwise::{Session, Stats};
use serde_json::json;

use crate::PREEMPTED;
use crate::settings::{Common, print_line, printable, refuse_joining};
use crate::signals::StopSignals;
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
    /// Print those rows as text, with the tokens that have a loss between ⟦ and ⟧
    #[arg(long, requires = "show_rows")]
    text: bool,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let defaults = TraceFile::defaults(arguments.trace.is_some())?;
    let config = arguments.common.layer(defaults, Some(&arguments.config))?.load()?;
    let is_elastic = config.elastic.is_on();
    // With nowhere to save, or nothing to, these signals end the program as usual.
    let is_run = !arguments.dry_run && arguments.show_rows.is_none();
    if !(is_elastic && is_run) {
        refuse_joining(&config)?;
    }
    let saves = is_run && config.train.output.is_some();
    let stop =
        (saves || is_run && is_elastic).then(|| StopSignals::register(is_elastic)).transpose()?;
    let screen =
        Screen { json: arguments.common.json, outlives_its_reader: saves, is_closed: false.into() };
    let trace = arguments.trace.as_deref();
    let run = |setup: Setup| -> anyhow::Result<bool> {
        let (session, mut trainer) = (setup.session().clone(), setup.start()?);
        stop.iter().try_for_each(|it| trainer.stop_when(it.is_asked.clone()))?;
        // A run that goes on from a checkpoint has had this one.
        let first_eval_loss = if trainer.steps_done() == 0 { trainer.evaluate()? } else { None };
        stop.iter().for_each(StopSignals::begin_training);
        train(&session, &mut trainer, first_eval_loss, &screen, trace)?;
        Ok(trainer.is_stopped())
    };
    let join = |stop: &StopSignals| {
        let mut setup = Setup::join(&config)?;
        // It counts toward the quorum now, and so must not just vanish.
        setup.leave_when(stop.is_asked.clone())?;
        stop.begin_training();
        let session = setup.session().clone();
        let outcome = run(setup);
        let _ = session.shutdown().wait();
        outcome
    };
    let start = |session: Session| -> anyhow::Result<bool> {
        let checked = trace.filter(|_| session.rank() == 0).map(TraceFile::check).transpose();
        checked.inspect_err(|error| session.abort(format!("{error:#}")))?;
        let setup = Setup::new(&session, &config)?;
        match arguments.show_rows {
            _ if session.rank() > 0 => {}
            Some(count) if arguments.text => {
                let rows = setup.first_rows(count)?;
                (1..)
                    .zip(&rows)
                    .try_for_each(|(number, row)| show_text(&setup, number, row, screen.json))?;
            }
            Some(count) => setup.first_rows(count)?.iter().try_for_each(show_row)?,
            None => state_plan(&setup, &screen, arguments.dry_run)?,
        }
        if is_run { run(setup) } else { Ok(false) }
    };
    let is_stopped = match stop.as_ref().filter(|_| !config.cluster.join.is_empty()) {
        Some(stop) => join(stop)?,
        None => rankwise::run(&config, start)?.contains(&true),
    };
    Ok(if is_stopped { PREEMPTED.into() } else { ExitCode::SUCCESS })
}

fn show_row(Row { tokens, is_target, is_cut, document_starts, .. }: &Row) -> anyhow::Result<()> {
    let labels =
        tokens.iter().zip(is_target).map(|(&id, &it)| if it { i64::from(id) } else { -100 });
    let mut line = json!({"input_ids": tokens, "labels": Vec::from_iter(labels), "cut": is_cut});
    if !document_starts.is_empty() {
        let edges = [&[0], &document_starts[..], &[tokens.len()]].concat();
        line["position_ids"] = edges.windows(2).flat_map(|it| 0..it[1] - it[0]).collect();
    }
    print_line(line)
}

fn show_text(setup: &Setup, number: usize, row: &Row, is_json: bool) -> anyhow::Result<()> {
    let stretches = setup.text_of(row)?.into_iter();
    if is_json {
        let stretches =
            stretches.map(|(text, has_loss)| json!({"text": text, "has_loss": has_loss}));
        return print_line(json!({"stretches": Vec::from_iter(stretches), "cut": row.is_cut}));
    }
    let marked =
        stretches.map(|(text, has_loss)| if has_loss { format!("⟦{text}⟧") } else { text });
    let (tokens, cut) = (row.tokens.len(), if row.is_cut { ", cut" } else { "" });
    print_line(format_args!(
        "--- row {number}: {tokens} tokens{cut}\n{}",
        printable(&String::from_iter(marked))
    ))
}

/// Standard output.
struct Screen {
    json: bool,
    /// A run that has somewhere to save is worth more than its report.
    outlives_its_reader: bool,
    is_closed: AtomicBool,
}

impl Screen {
    fn print(&self, line: impl std::fmt::Display) -> anyhow::Result<()> {
        match print_line(line) {
            Err(cause) if self.outlives_its_reader => {
                if !self.is_closed.swap(true, Ordering::Relaxed) {
                    tracing::warn!("{cause:#}; the run goes on");
                }
                Ok(())
            }
            outcome => outcome,
        }
    }
}

fn state_plan(setup: &Setup, screen: &Screen, is_dry_run: bool) -> anyhow::Result<()> {
    match (screen.json, is_dry_run) {
        (false, _) => screen.print(setup.plan()),
        (true, true) => screen.print(json!({"plan": setup.plan()})),
        // Standard output has only the steps and the summary.
        (true, false) => {
            setup.plan().to_string().lines().for_each(|line| tracing::info!("{line}"));
            Ok(())
        }
    }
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
    /// That of the last step.
    world_size: usize,
}

/// A step, as `--json` prints it.
#[derive(serde::Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    step: &'a Step,
    seconds_left: f64,
}

/// Every rank keeps the totals, since in an elastic run it may become the one that reports.
fn take_steps(
    trainer: &mut Trainer,
    mut world_size: usize,
    first_eval_loss: Option<f64>,
    screen: &Screen,
) -> anyhow::Result<Totals> {
    let steps = trainer.steps();
    if let Some(loss) = first_eval_loss.filter(|_| !screen.json && trainer.is_leader()) {
        screen.print(format!("evaluation loss {loss:.4}"))?;
    }
    let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left")?;
    let done_before = trainer.steps_done();
    let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done_before as u64);
    bar.reset_eta();
    // A log gets a line a step, as does a terminal that has no bar to look at.
    let logs_each_step = bar.is_hidden() || !std::io::stdout().is_terminal();
    let show_bar = |is_shown| {
        bar.set_draw_target(if is_shown {
            ProgressDrawTarget::stderr()
        } else {
            ProgressDrawTarget::hidden()
        });
        bar.tick();
    };
    let mut reports = trainer.is_leader();
    show_bar(reports);

    let (start, mut tokens, mut cut_rows) = (Instant::now(), 0, 0);
    let mut taken = 0_u32;
    let (mut losses, mut final_eval_loss) = (None, None);
    while let Some(step @ Step { loss, eval_loss, .. }) = trainer.step()? {
        (tokens, cut_rows) = (tokens + step.tokens, cut_rows + step.cut_rows);
        // A step with no labels has no loss to report.
        if !step.skipped || loss != 0.0 {
            losses.get_or_insert([loss; 2])[1] = loss;
        }
        final_eval_loss = eval_loss.or(final_eval_loss);
        (world_size, taken) = (step.world_size, taken.saturating_add(1));
        if reports != trainer.is_leader() {
            reports = !reports;
            show_bar(reports);
        }
        bar.set_position(step.step as u64);
        if !reports {
            continue;
        }
        let skipped = if step.skipped { "  skipped" } else { "" };
        let figures = format!("loss {loss:.4}  {:.0} tokens/s{skipped}", step.tokens_per_s);
        let seconds_left =
            start.elapsed().as_secs_f64() / f64::from(taken) * (steps - step.step) as f64;
        if screen.json {
            let line = serde_json::to_string(&Line { step: &step, seconds_left })?;
            bar.suspend(|| screen.print(line))?;
        } else if logs_each_step || eval_loss.is_some() {
            let Step { step, lr, grad_norm, .. } = step;
            let evaluation =
                eval_loss.map(|it| format!("  evaluation loss {it:.4}")).unwrap_or_default();
            let left = humantime::format_duration(Duration::from_secs(seconds_left.ceil() as u64));
            let line = format!(
                "step {step}/{steps}  {figures}{evaluation}  lr {lr:.2e}  norm {grad_norm:.3}  {left} left"
            );
            bar.suspend(|| screen.print(line))?;
        }
        bar.set_message(figures);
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
        world_size,
    })
}

/// The model's parameters, and those that are trained.
fn count_parameters(trainer: &Trainer) -> [usize; 2] {
    [true, false].map(|counts_frozen| {
        let all =
            trainer.parameters().iter().filter(|it| counts_frozen || !it.variable().is_frozen);
        all.map(|it| it.variable().whole_shape().iter().product::<usize>()).sum()
    })
}

/// Trains and saves. The leader reports.
fn train(
    session: &Session,
    trainer: &mut Trainer,
    first_eval_loss: Option<f64>,
    screen: &Screen,
    trace_path: Option<&Path>,
) -> anyhow::Result<()> {
    let (ranks, steps, counts) =
        (trainer.plan().ranks.len(), trainer.steps(), count_parameters(trainer));
    if let ([parameters, trained], true) = (counts, trainer.is_leader() && !screen.json) {
        let some = if trained < parameters { format!("{trained} of ") } else { String::new() };
        screen.print(format!(
            "training {some}{parameters} parameters for {steps} steps, world size {ranks}"
        ))?;
    }
    let totals = take_steps(trainer, ranks, first_eval_loss, screen)?;
    // Before saving, which would show as a long wait for the leader.
    let stats = trainer.is_leader().then(|| session.all_stats().wait()).transpose()?;
    if !trainer.is_stopped() {
        trainer.save()?;
    }
    let trace_path = trace_path.filter(|_| trainer.is_leader());
    let trace = trace_path.map(|_| session.trace().wait()).transpose()?;
    // The ranks stay in the job until the leader has asked them all.
    trainer.barrier("stats are read")?;
    trace_path.zip(trace).map_or(Ok(()), |(path, trace)| TraceFile::check(path)?.write(&trace))?;
    if !trainer.is_leader() {
        return Ok(());
    }
    let stats = stats.map_or_else(|| session.all_stats().wait(), Ok)?;
    // A rank has none while it is a spare.
    report(trainer, counts.max(count_parameters(trainer)), &totals, &stats, screen)
}

fn report(
    trainer: &Trainer,
    [parameters, trained]: [usize; 2],
    totals: &Totals,
    stats: &Stats,
    screen: &Screen,
) -> anyhow::Result<()> {
    let (output, done) =
        (trainer.output().map(|folder| folder.display().to_string()), trainer.steps_done());
    let Totals { first_loss, final_loss, cut_rows, seconds, tokens_per_s, .. } = *totals;
    if cut_rows > 0 {
        tracing::warn!("{cut_rows} of the rows that were trained on were cut to train.seq_len");
    }
    match &output {
        _ if !trainer.is_stopped() => {}
        Some(_) => tracing::warn!(
            "stopped after step {done} with a checkpoint; train.resume = \"auto\" goes on from it"
        ),
        None => tracing::warn!("stopped after step {done}; only train.output would have kept it"),
    }
    if screen.json {
        let mut summary = json!({
            "steps": trainer.steps(), "steps_done": done, "preempted": trainer.is_stopped(),
            "parameters": parameters, "trained_parameters": trained, "output": output,
            "plan": trainer.plan(), "straggler": stats.straggler(), "stats": stats,
        });
        if let Some(memory) = trainer.gpu_memory() {
            summary["gpu_memory"] = json!(memory);
        }
        let totals = json!(totals);
        totals.as_object().into_iter().flatten().for_each(|(key, it)| summary[key] = it.clone());
        return screen.print(json!({"summary": summary}));
    }
    screen.print(stats)?;
    if let Some(memory) = trainer.gpu_memory() {
        let [allocated, reserved] = [memory.allocated, memory.reserved].map(bytesize::ByteSize);
        screen.print(format!(
            "rank 0 used at most {allocated} of the {reserved} that it took of its GPU"
        ))?;
    }
    screen.print(match first_loss.is_nan() {
        true => "all steps were done already".to_owned(),
        false => format!(
            "loss {first_loss:.4} -> {final_loss:.4} in {seconds:.1} s, {tokens_per_s:.0} tokens/s"
        ),
    })?;
    match output {
        _ if trainer.is_stopped() => Ok(()),
        Some(folder) => screen.print(format!("saved in {folder}")),
        None => screen.print("not saved, since train.output is not set"),
    }
}
