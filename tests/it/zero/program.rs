//! The program's memory plan, and its checkpoints when it is killed or its disk is full.

use std::process::Command;
use std::time::Duration;

use rankwise::checkpoint::{self, Checkpoints};
use rustix::process::Signal;

use crate::cli::{RANKWISE, json_lines, rankwise, run};
use crate::support::processes::Process;
use crate::support::training::{json_figures, tiny_llama};
use crate::support::{assert_says, eventually};

const TRAIN: [&str; 5] =
    ["train", "train.toml", "--json", "--set=zero.stage=3", "--set=train.checkpoint_every=1"];

fn with(folder: &tempfile::TempDir, more: &[&str]) -> Vec<String> {
    let output = format!("--set=train.output={}", folder.path().display());
    [&TRAIN[..], &[&output], more].concat().into_iter().map(str::to_owned).collect()
}

fn saved_step(folder: &tempfile::TempDir) -> u64 {
    let latest = Checkpoints::new(folder.path().join("checkpoints")).latest().unwrap();
    // A running job may remove it meanwhile.
    latest.and_then(|it| checkpoint::progress(it).ok()).map_or(0, |progress| progress[0].step)
}

/// Each step's figures in a run that nothing interrupts.
fn uninterrupted(steps: u64) -> Vec<[f64; 2]> {
    let lines = json_lines(&run(&[&TRAIN[..4], &[&format!("--set=train.steps={steps}")]].concat()));
    json_figures(&lines[..steps as usize])
}

#[test]
fn a_dry_run_states_the_plan_and_touches_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = with(&folder, &["--set=offload.optimizer=disk", "--dry-run"]);
    let lines = json_lines(&Process::start(rankwise(&[]).args(&arguments)).end());
    assert_eq!((lines.len(), std::fs::read_dir(&folder).unwrap().count()), (1, 0));
    assert_says(
        run(&["train", "train.toml", "--dry-run"]).stdout,
        &["memory plan", "activations", "logits", "ranks 0-1"],
    );

    let summary =
        &json_lines(&Process::start(rankwise(&[]).args(&arguments[..arguments.len() - 1])).end())
            [8]["summary"];
    assert_eq!(summary["plan"], lines[0]["plan"]);
    for tier in ["device", "cpu", "disk"] {
        let [planned, peak] = [
            &summary["plan"]["ranks"][1],
            &summary["stats"]["ranks"]["1"]["offload"]["peak_bytes"],
        ]
        .map(|it| it[tier].as_f64().unwrap());
        assert!(peak <= planned && planned < 4.0 * peak, "{tier}: {peak} of {planned}");
    }
}

#[test]
fn a_job_that_is_killed_at_many_points_of_its_saves_ends_with_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    for attempt in 0..30 {
        let job = Process::start(
            rankwise(&[])
                .args(with(&folder, &["--set=train.resume=auto", "--set=train.steps=100000"])),
        );
        let before = saved_step(&folder);
        eventually("it has saved again", || saved_step(&folder) > before);
        let is_saving = || {
            std::fs::read_dir(folder.path().join("checkpoints"))
                .unwrap()
                .flatten()
                .any(|it| it.path().extension().is_some())
        };
        eventually("a save is under way", is_saving);
        std::thread::sleep(Duration::from_micros(150 * attempt));
        job.signal(Signal::KILL);
        assert!(!job.end().status.success() && saved_step(&folder) > before);
    }
    let (done, steps) = (saved_step(&folder), saved_step(&folder) + 2);
    let last = with(&folder, &["--set=train.resume=auto", &format!("--set=train.steps={steps}")]);
    let lines = json_lines(&Process::start(rankwise(&[]).args(last)).end());
    assert_eq!(json_figures(&lines[..2]), uninterrupted(steps)[done as usize..]);
}

#[test]
fn a_full_disk_is_named_and_leaves_the_last_checkpoint_whole() {
    let folder = tempfile::tempdir().unwrap();
    json_lines(&Process::start(rankwise(&[]).args(with(&folder, &["--set=train.steps=2"]))).end());
    let resume = with(&folder, &["--set=train.resume=auto"]);
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$@\"", "sh", RANKWISE]).args(&resume);
    let ended = Process::start(
        limited
            .current_dir(tiny_llama())
            .env("RANKWISE_CLUSTER__BACKEND", "tcp")
            .env("RANKWISE_CLUSTER__SHARED_MEMORY", "false"),
    )
    .end();
    assert_says(ended.stderr, &["checkpoint-000003.partial", ".safetensors", "too large"]);
    assert_eq!(std::fs::read_dir(folder.path().join("checkpoints")).unwrap().count(), 2);
    let lines = json_lines(&Process::start(rankwise(&[]).args(resume)).end());
    assert_eq!(json_figures(&lines[..6]), uninterrupted(8)[2..]);
}

#[test]
fn a_restart_goes_on_from_its_own_checkpoints_and_from_no_others() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"if [ "$RANKWISE_RESTARTS$RANKWISE_RANK" = 01 ]; then
        (until ls "$0"/checkpoints/*[0-9] >/dev/null 2>&1; do sleep 0.01; done; kill -9 $$) &
    fi; exec "$@""#;
    let launch = [
        "run",
        "-n",
        "2",
        "--max-restarts",
        "2",
        "--",
        "sh",
        "-c",
        script,
        folder.path().to_str().unwrap(),
        RANKWISE,
    ];
    let launch =
        || Process::start(rankwise(&launch).args(with(&folder, &["--set=train.steps=150"]))).end();
    let ended = launch();
    assert_says(&ended.stderr, &["going on after step"]);
    let lines = json_lines(&ended);
    assert_eq!(json_figures(&lines[lines.len() - 2..][..1]), uninterrupted(150)[149..]);
    assert!(lines.iter().filter(|line| line["step"] == 1).count() <= 1);

    let again = launch();
    assert!(
        !again.status.success()
            && again.stderr.contains("has checkpoints")
            && !again.stderr.contains("going on")
    );
}
