//! Runs that are stopped, and go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rankwise::checkpoint::{self, Checkpoints};
use rankwise::train::{Result, Trainer};
use rustix::process::Signal;
use serde_json::Value;

use crate::cli::{RANKWISE, json_lines, rankwise};
use crate::support::processes::Process;
use crate::support::training::{
    assert_close, expected, figures, json_figures, reference_settings, train_with,
};
use crate::support::{assert_says, eventually, with_config};

#[test]
fn a_job_that_is_preempted_twice_ends_with_the_bits_of_one_that_ran_through() {
    let start = |folder: &tempfile::TempDir| {
        let mut command = rankwise(&[
            "run",
            "-n",
            "2",
            "--max-restarts=3",
            "--",
            RANKWISE,
            "train",
            "train.toml",
            "--json",
        ]);
        let settings = [
            "zero.stage=3",
            "data.shuffle=true",
            "train.steps=none",
            "train.epochs=9",
            "train.global_batch=11",
        ];
        command.args(
            settings
                .into_iter()
                .chain(["train.resume=auto", "optimizer.schedule=cosine"])
                .map(|it| format!("--set={it}")),
        );
        Process::start(command.arg(format!("--set=train.output={}", folder.path().display())))
    };
    let [through, stopped] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (mut whole, mut steps) = (json_lines(&start(&through).end()), Vec::new());
    for signal in [Signal::TERM, Signal::USR1] {
        let job = start(&stopped);
        eventually("it has taken a step", || job.has_written());
        job.signal(signal);
        let ended = job.end();
        assert_eq!(ended.status.code(), Some(75), "{}", ended.stderr);
        assert!(
            !ended.stderr.contains("restart") && !stopped.path().join("model.safetensors").exists()
        );
        steps.extend(ended.stdout.lines().map(|line| line.parse::<Value>().unwrap()));
        let summary = &steps.pop().unwrap()["summary"];
        assert!(summary["preempted"] == true && summary["steps_done"] == steps.len());
    }
    steps.extend(json_lines(&start(&stopped).end()));
    assert!(whole.pop().is_some() && steps.pop().is_some() && whole.len() == 81);
    assert_eq!(json_figures(&steps), json_figures(&whole));
    let [one, other] =
        [&through, &stopped].map(|it| std::fs::read(it.path().join("model.safetensors")).unwrap());
    assert!(one == other);
    assert_eq!(json_lines(&start(&stopped).end())[0]["summary"]["steps_done"], 81);
}

#[test]
fn one_rank_stops_all_at_the_same_step_in_any_layout() {
    for (layout, is_lockstep) in [
        ("tensor_parallel.tp_size=2 zero.stage=3", true),
        ("sync.builder=parallax", true),
        ("sync.builder=ps sync.staleness=2", false),
        ("sync.builder=ps sync.sync=false", false),
        ("sync.builder=ps sync.sync=false train.checkpoint_every=2", false),
        ("sync.builder=ps sync.sync=false train.checkpoint_every=5", false),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let settings = format!(
            "cluster.world_size=4 train.steps=9999 train.output={} {layout}",
            folder.path().display()
        );
        let config = reference_settings(&Vec::from_iter(settings.split(' '))).unwrap();
        let done = with_config(config.clone(), move |session| -> Result<_> {
            let (mut trainer, flag) =
                (Trainer::new(&session, &config)?, Arc::<AtomicBool>::default());
            trainer.stop_when(flag.clone())?;
            while let Some(step) = trainer.step()? {
                flag.store(session.rank() == 3 && step.step >= 2, Ordering::Relaxed);
            }
            Ok(trainer.is_stopped().then_some(trainer.steps_done() as u64))
        });
        let saved = Checkpoints::new(folder.path().join("checkpoints")).latest().unwrap().unwrap();
        let step = checkpoint::progress(saved).unwrap()[0].step;
        assert!(done.into_iter().all(|done| done.unwrap() == Some(step)), "{layout}");
        let rest = train_with(&format!(
            "{settings} train.resume=auto train.steps={}",
            if is_lockstep { 8 } else { step }
        ));
        let wanted = if is_lockstep { &expected("expected.json", "clipped")[3..] } else { &[] };
        assert_close(&figures(&rest.unwrap()), wanted, 2e-5);
    }
}

#[test]
fn old_and_partial_saves_are_pruned_and_a_divergence_replaces_none() {
    let folder = tempfile::tempdir().unwrap();
    let (saves, output) = (folder.path().join("checkpoints"), folder.path().display());
    let names = || {
        let mut names =
            Vec::from_iter(std::fs::read_dir(&saves).unwrap().map(|it| it.unwrap().file_name()));
        names.sort();
        names
    };
    std::fs::create_dir_all(saves.join("checkpoint-000009.partial")).unwrap();
    let base = format!(
        "train.output={output} train.checkpoint_every=1 train.resume=auto optimizer.kind=sgd"
    );
    train_with(&format!("{base} train.keep_checkpoints=3 train.steps=4")).unwrap();
    assert_eq!(names(), ["checkpoint-000002", "checkpoint-000003", "checkpoint-000004"]);
    let overflowing = "train.keep_checkpoints=1 optimizer.lr=1e30 optimizer.weight_decay=1e30";
    assert_says(train_with(&format!("{base} {overflowing}")).unwrap_err(), &["not finite"]);
    assert_eq!(names(), ["checkpoint-000002", "checkpoint-000003", "checkpoint-000004"]);
}

#[test]
fn saves_in_the_background_leave_what_blocking_ones_do_also_when_the_run_ends_early() {
    let left = |async_save: bool, layout: &str| {
        let folder = tempfile::tempdir().unwrap();
        let settings = format!(
            "data.eval_fraction=0.2 train.eval_every=3 train.checkpoint_every=2 train.keep_checkpoints=1 \
             train.async_save={async_save} train.output={} {layout}",
            folder.path().display()
        );
        let config = reference_settings(&Vec::from_iter(settings.split_whitespace())).unwrap();
        with_config(config.clone(), move |session| {
            let mut trainer = Trainer::new(&session, &config).unwrap();
            (0..4).for_each(|_| assert!(trainer.step().unwrap().is_some()));
        });
        let saves = folder.path().join("checkpoints");
        let step_of = |checkpoint| checkpoint::progress(checkpoint).unwrap()[0].step;
        let latest = Checkpoints::new(&saves).latest().unwrap().unwrap();
        assert_eq!([step_of(saves.join("best")), step_of(latest)], [3, 4]);
        assert_eq!(std::fs::read_dir(&saves).unwrap().count(), 3);
        figures(&train_with(&format!("{settings} train.resume=auto")).unwrap())
    };
    for layout in ["", "cluster.world_size=4 tensor_parallel.tp_size=2 zero.stage=3"] {
        assert_eq!(left(true, layout), left(false, layout));
    }
}
