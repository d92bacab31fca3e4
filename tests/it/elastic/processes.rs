//! `rankwise train` and `rankwise run --elastic`, with processes that are killed, stopped and started.

use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::cli::{RANKWISE, json_lines, rankwise, run};
use crate::support::processes::{Process, free_port, job_name};
use crate::support::training::{json_figures, train_with};
use crate::support::{assert_says, eventually};

const SETTINGS: &str =
    "train.reproducible=true train.global_batch=4 zero.keep_whole=256 data.shuffle=true";
/// So that no run ends before its test has done all to it.
const ENDLESS: usize = 1_000_000;

fn with_settings(mut command: Command, output: &Path, settings: &str) -> Command {
    let own =
        format!("{SETTINGS} elastic.min_ranks=2 train.output={} {settings}", output.display());
    command.args(own.split_whitespace().map(|it| format!("--set={it}")));
    command
}

fn recorded(output: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(output.join("metrics.jsonl")).unwrap_or_default();
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

/// Waits for a step on so many ranks, after all that are recorded now.
fn await_size(output: &Path, ranks: usize) {
    let before = recorded(output).len();
    let is_there = || recorded(output).iter().skip(before + 1).any(|it| it["world_size"] == ranks);
    eventually(&format!("{ranks} ranks take a step"), is_there);
}

/// Checks the figures, and the bytes of the model in `model`, against a run on one rank.
fn assert_undisturbed(output: &Path, model: &Path) {
    let (steps, other) = (recorded(output), tempfile::tempdir().unwrap());
    let own = format!(
        "cluster.world_size=1 train.steps={} train.output={}",
        steps.len(),
        other.path().display()
    );
    let undisturbed = train_with(&format!("{SETTINGS} {own}")).unwrap();
    assert_eq!(json_figures(&steps), crate::support::training::figures(&undisturbed));
    let [one, other] =
        [model, other.path()].map(|it| std::fs::read(it.join("model.safetensors")).unwrap());
    assert!(one == other);
}

/// The model of the checkpoint that a preemption has left.
fn exported(output: &Path) -> TempDir {
    let model = tempfile::tempdir().unwrap();
    let ended = run(&["export", output.to_str().unwrap(), model.path().to_str().unwrap()]);
    assert!(ended.status.success(), "{}", ended.stderr);
    model
}

#[test]
fn a_job_of_four_loses_rank_0_and_another_and_gains_two() {
    for stage in [0, 3] {
        let (folder, job, port) = (tempfile::tempdir().unwrap(), job_name(), free_port());
        let output = folder.path();
        let train = |more: &str| {
            let settings = format!("train.steps={ENDLESS} zero.stage={stage} {more}");
            with_settings(rankwise(&["train", "train.toml", "--json"]), output, &settings)
        };
        let founder = |rank: usize| {
            let listen = format!("cluster.listen=127.0.0.1:{}", if rank == 3 { port } else { 0 });
            let place = [("RANKWISE_RANK", rank), ("RANKWISE_WORLD_SIZE", 4)];
            Process::start(
                train(&listen)
                    .env("RANKWISE_JOB", &job)
                    .envs(place.map(|it| (it.0, it.1.to_string()))),
            )
        };
        let mut ranks = Vec::from_iter((0..4).map(founder));
        await_size(output, 4);
        for (place, left) in [(0, 3), (1, 2)] {
            drop(ranks.remove(place));
            await_size(output, left);
        }
        ranks.extend(
            [(); 2].map(|()| Process::start(&mut train(&format!("cluster.join=127.0.0.1:{port}")))),
        );
        await_size(output, 4);
        assert!(!output.join("checkpoints").exists());

        ranks.iter().for_each(|rank| rank.signal(Signal::TERM));
        let ends = Vec::from_iter(ranks.into_iter().map(Process::end));
        ends.iter().for_each(|it| assert_eq!(it.status.code(), Some(75), "{}", it.stderr));
        assert_undisturbed(output, exported(output).path());
    }
}

/// A launcher whose ranks write their process ids, with the folder of those and its output.
fn launch(flags: &str, settings: &str) -> (Process, TempDir, TempDir) {
    launch_with(flags, settings, |_| ())
}

fn launch_with(
    flags: &str,
    settings: &str,
    prepare: impl FnOnce(&mut Command),
) -> (Process, TempDir, TempDir) {
    let [ids, output] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let script = r#"echo $$ > "$IDS/$RANKWISE_RANK"; exec "$0" train train.toml --json "$@""#;
    let words = ["run", "--elastic"]
        .into_iter()
        .chain(flags.split(' '))
        .chain(["--", "sh", "-c", script, RANKWISE]);
    let mut command = with_settings(rankwise(&Vec::from_iter(words)), output.path(), settings);
    prepare(&mut command);
    (Process::start(command.env("IDS", ids.path())), ids, output)
}

fn id_of(ids: &TempDir, place: usize) -> Pid {
    let text = std::fs::read_to_string(ids.path().join(place.to_string())).unwrap();
    Pid::from_raw(text.trim().parse().unwrap()).unwrap()
}

#[test]
fn the_launcher_ends_a_stopped_leader_replaces_ranks_and_lets_one_leave() {
    let settings = format!("train.steps={ENDLESS} zero.stage=3 cluster.heartbeat_timeout=3s");
    let (launcher, ids, folder) = launch("-n 3 --max-restarts=2", &settings);
    let output = folder.path();
    for (place, signal) in [(0, Signal::STOP), (1, Signal::KILL)] {
        await_size(output, 3);
        kill_process(id_of(&ids, place), signal).unwrap();
        eventually("it is replaced", || {
            launcher.has_logged(&format!("restart {} of 2", place + 1))
        });
        eventually("that trains", || {
            launcher.has_logged(["with ranks 1, 2, 3", "with ranks 2, 3, 4"][place])
        });
    }
    await_size(output, 3);
    kill_process(id_of(&ids, 2), Signal::TERM).unwrap();
    await_size(output, 2);
    launcher.signal(Signal::TERM);
    let ended = launcher.end();
    assert_eq!(ended.status.code(), Some(75), "{}", ended.stderr);
    let summary = &ended.stdout.lines().last().unwrap().parse::<Value>().unwrap()["summary"];
    let stats = &summary["stats"]["ranks"].as_object().unwrap().values().next().unwrap()["elastic"];
    assert!(
        stats["losses"] == 2 && stats["joins"] == 2 && stats["lost_time"].as_f64() > Some(2.0),
        "{stats}"
    );
    assert_undisturbed(output, exported(output).path());
}

#[test]
fn the_launcher_exits_with_0_when_the_survivors_finish() {
    let (launcher, ids, output) = launch("-n 3", "train.steps=40");
    eventually("it has taken a step", || launcher.has_written());
    kill_process(id_of(&ids, 0), Signal::KILL).unwrap();
    let mut lines = json_lines(&launcher.end());
    let summary = lines.pop().unwrap();
    assert!(summary["summary"]["steps_done"] == 40 && summary["summary"]["world_size"] == 2);
    assert!(lines[0]["world_size"] == 3 && lines.last().unwrap()["step"] == 40);
    assert_undisturbed(output.path(), output.path());
}

#[test]
fn an_error_of_the_whole_job_costs_one_restart_and_no_replacements() {
    let (launcher, ..) = launch("-n 3 --max-restarts=1", "elastic.min_ranks=none");
    let ended = launcher.end();
    assert_eq!((ended.status.code(), ended.stderr.matches("restart 1 of 1").count()), (Some(1), 1));
    assert_says(&ended.stderr, &["elastic.min_ranks", "rankwise run --elastic"]);
    assert_eq!(ended.stderr.matches("ended with").count(), 6, "{}", ended.stderr);
}

#[cfg(feature = "cuda")]
#[test]
fn shards_on_the_stand_in_gpus_outlive_a_kill_with_the_same_bytes() {
    let stand_ins = crate::support::stand_ins::StandIns::new();
    let start = |flags, layout: &str| {
        let settings = format!("cluster.backend=nccl train.steps=6 train.global_batch=3 {layout}");
        launch_with(flags, &settings, |command| {
            stand_ins.give_to(command).env("STANDIN_GPUS", "3").env("STANDIN_LATE", "1");
        })
    };
    let weights = |(launcher, _, output): (Process, TempDir, TempDir)| {
        let lines = json_lines(&launcher.end());
        (
            lines[lines.len() - 2]["world_size"].clone(),
            std::fs::read(output.path().join("model.safetensors")).unwrap(),
        )
    };
    let (_, undisturbed) = weights(start("-n 1", "elastic.min_ranks=1"));
    for layout in ["zero.stage=3", "zero.stage=1 offload.optimizer=cpu"] {
        let job = start("-n 3", layout);
        await_size(job.2.path(), 3);
        kill_process(id_of(&job.1, 1), Signal::KILL).unwrap();
        assert!(weights(job) == (2.into(), undisturbed.clone()), "{layout}");
    }
}
