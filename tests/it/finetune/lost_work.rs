//! Ways in which a run's work could be lost.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Stdio};

use candle_core::{DType, Tensor};
use rankwise::Session;
use rankwise::checkpoint::{self, Checkpoints};
use rankwise::train::Trainer;
use rustix::process::Signal;

use super::FRESH;
use crate::cli::{RANKWISE, json_lines, rankwise};
use crate::support::processes::{Ended, Process};
use crate::support::training::{assert_close, figures, reference_settings, tiny_llama, train_with};
use crate::support::{assert_says, data, eventually, in_time};

/// `rankwise train` on the reference settings, as the last words of a command.
fn train(before: &[&str], output: &Path, settings: &str) -> Command {
    let mut command = rankwise(&[before, &["train", "train.toml", "--json"]].concat());
    command.arg(format!("--set=train.output={}", output.display()));
    command.args(settings.split_whitespace().map(|it| format!("--set={it}")));
    command
}

fn finished(output: &Path, settings: &str) -> Ended {
    Process::start(&mut train(&[], output, settings)).end()
}

fn weights(folder: &Path) -> HashMap<String, Tensor> {
    super::weights_in(folder, "model.safetensors")
}

fn names(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

fn saved_step(output: &Path) -> Option<u64> {
    let latest = Checkpoints::new(output.join("checkpoints")).latest().unwrap()?;
    Some(checkpoint::progress(latest).unwrap()[0].step)
}

#[test]
fn an_export_keeps_the_sources_type_only_if_that_keeps_the_update() {
    let source = data("families/qwen2");
    let export = |settings: &str| {
        let output = tempfile::tempdir().unwrap();
        let ended = finished(
            output.path(),
            &format!("model.path={} train.steps=3 {settings}", source.display()),
        );
        assert!(ended.status.success(), "{}", ended.stderr);
        let (saved, config) =
            (weights(output.path()), std::fs::read_to_string(output.path().join("config.json")));
        let dtype = saved["model.norm.weight"].dtype();
        assert!(saved.values().all(|it| it.dtype() == dtype));
        let name = [(DType::F32, "float32"), (DType::BF16, "bfloat16"), (DType::F16, "float16")];
        assert_says(config.unwrap(), &[&format!("\"dtype\": \"{}\"", HashMap::from(name)[&dtype])]);
        (saved, dtype, ended.stderr)
    };
    let distance = |one: &HashMap<String, Tensor>, other: &HashMap<String, Tensor>| {
        let values = |it: &Tensor| crate::nn::values(it).into_iter().map(f64::from);
        let pairs = one.iter().flat_map(|(name, it)| values(it).zip(values(&other[name])));
        pairs.map(|(one, other)| (one - other).powi(2)).sum::<f64>().sqrt()
    };
    for (lr, expected) in [(2e-5, DType::F32), (1e-2, DType::BF16)] {
        let [(auto, dtype, log), (exact, ..), (rounded, ..)] = ["auto", "f32", "source"]
            .map(|it| export(&format!("optimizer.lr={lr} train.export_dtype={it}")));
        let lost = distance(&rounded, &exact) / distance(&exact, &weights(&source));
        assert_eq!((dtype, lost >= 0.1), (expected, expected == DType::F32), "{lost}");
        assert_eq!(distance(&auto, if lost >= 0.1 { &exact } else { &rounded }), 0.0);
        assert_eq!(
            log.contains(&format!("change the update by {:.0}%", 100.0 * lost)),
            lost >= 0.1,
            "{log}"
        );
    }
    assert_eq!(export("train.export_dtype=f16 zero.stage=3").1, DType::F16);
}

#[test]
fn an_export_leaves_nothing_of_an_older_model_and_one_that_was_cut_short_is_finished() {
    let folder = tempfile::tempdir().unwrap();
    let (output, whole) = (folder.path(), folder.path().join(".saved"));
    let write_old_model = || {
        let index = r#"{"weight_map": {"a": "part.safetensors"}}"#;
        for name in [
            "model-00001-of-00002.safetensors",
            "part.safetensors",
            "model.safetensors.index.json",
            "vocab.json",
        ] {
            std::fs::write(output.join(name), index).unwrap();
        }
    };
    write_old_model();
    std::fs::write(output.join("notes.txt"), "mine").unwrap();
    json_lines(&finished(output, &format!("{FRESH} train.steps=1 train.overwrite=true")));
    let model = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    let mut all = [
        &model[..],
        &[".rankwise.lock", "metrics.jsonl", "notes.txt", "rankwise-settings.toml", "tensorboard"],
    ]
    .concat();
    all.sort_unstable();
    assert_eq!(names(output), all);

    // A kill leaves the first of these moved, in this order, or with none the old model.
    let (order, bytes) =
        ([model[1], model[2], model[3], model[0]], std::fs::read(output.join(model[1])).unwrap());
    for moved in 0..4 {
        std::fs::create_dir(&whole).unwrap();
        order[moved..]
            .iter()
            .for_each(|name| std::fs::rename(output.join(name), whole.join(name)).unwrap());
        if moved == 0 {
            write_old_model();
        }
        assert_says(finished(output, FRESH).stderr, &["it has a model.safetensors"]);
        assert!(
            names(output) == all && std::fs::read(output.join(model[1])).unwrap() == bytes,
            "{moved}"
        );
    }
}

#[test]
fn ctrl_c_and_a_hangup_save_and_say_so() {
    for (before, signal, name) in [
        (&[][..], Signal::INT, "SIGINT"),
        (&["run", "-n", "2", "--", RANKWISE], Signal::HUP, "SIGHUP"),
    ] {
        let output = tempfile::tempdir().unwrap();
        let mut command = train(before, output.path(), "train.steps=99999");
        // SAFETY: `signal` may be called between a fork and an exec. These tests may run under `nohup`.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, || {
                Ok(_ = libc::signal(libc::SIGHUP, libc::SIG_DFL))
            })
        };
        let job = Process::start(&mut command);
        eventually("it has taken a step", || job.has_written());
        job.signal(signal);
        let ended = job.end();
        assert_eq!(ended.status.code(), Some(75), "{}", ended.stderr);
        assert_says(&ended.stderr, &[name, "with a checkpoint"]);
        assert_eq!(saved_step(output.path()), Some(ended.stdout.lines().count() as u64 - 1));
    }
}

#[test]
fn a_second_ctrl_c_ends_a_run_that_cannot_finish_its_step() {
    let (output, name) = (tempfile::tempdir().unwrap(), crate::support::processes::job_name());
    let [first, second] = ["0", "1"].map(|rank| {
        let mut command =
            train(&[], output.path(), "train.steps=99999 cluster.heartbeat_timeout=600");
        Process::start(command.envs([
            ("RANKWISE_JOB", &*name),
            ("RANKWISE_RANK", rank),
            ("RANKWISE_WORLD_SIZE", "2"),
        ]))
    });
    eventually("it has taken a step", || first.has_written());
    second.signal(Signal::STOP);
    first.signal(Signal::INT);
    eventually("it has seen the first", || first.has_logged("Ctrl-C again"));
    first.signal(Signal::INT);
    assert_eq!(
        std::os::unix::process::ExitStatusExt::signal(&first.end().status),
        Some(libc::SIGINT)
    );
}

#[test]
fn a_run_whose_reader_has_gone_goes_on_and_saves() {
    let output = tempfile::tempdir().unwrap();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = train(&["run", "-n", "2", "--", RANKWISE], output.path(), "");
    let mut job = command
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    assert!(in_time(move || job.wait()).unwrap().success() && !weights(output.path()).is_empty());
}

#[test]
fn what_cannot_be_removed_is_left_and_the_saves_go_on() {
    let output = tempfile::tempdir().unwrap();
    let saves = output.path().join("checkpoints");
    std::fs::create_dir(&saves).unwrap();
    // Not even root can remove a file as a folder.
    for stuck in [saves.join("checkpoint-000001.partial"), output.path().join(".saving-old")] {
        std::fs::write(stuck, "").unwrap();
    }
    let ended =
        finished(output.path(), "train.steps=3 train.checkpoint_every=1 train.keep_checkpoints=1");
    json_lines(&ended);
    assert_says(ended.stderr, &["could not remove", "checkpoint-000001.partial"]);
    assert_eq!(names(&saves), ["checkpoint-000001.partial", "checkpoint-000004"]);
}

#[test]
fn a_removed_output_is_made_again_unless_another_run_has_it() {
    for (checkpoints, is_taken) in [("1", true), ("none", true), ("1", false)] {
        let folder = tempfile::tempdir().unwrap();
        let output = folder.path().join("out");
        let settings = format!(
            "cluster.world_size=1 train.steps=2 train.checkpoint_every={checkpoints} train.output={}",
            output.display()
        );
        let config = reference_settings(&Vec::from_iter(settings.split(' '))).unwrap();
        in_time(move || {
            let session = Session::start(&config).unwrap();
            let mut trainer = Trainer::new(&session, &config).unwrap();
            trainer.step().unwrap();
            std::fs::remove_dir_all(&output).unwrap();
            let state =
                || (std::fs::read(output.join("model.safetensors")).unwrap(), saved_step(&output));
            let others = is_taken.then(|| {
                train_with(&format!("{settings} train.steps=5 train.checkpoint_every=1")).unwrap();
                // A copy of another run's files has no lock.
                if checkpoints == "none" {
                    std::fs::remove_file(output.join(".rankwise.lock")).unwrap();
                }
                state()
            });
            let outcome = trainer.step().and_then(|_| trainer.save());
            match others {
                Some(others) => {
                    assert_says(outcome.unwrap_err(), &["is now another run's"]);
                    assert!(state() == others);
                }
                None => assert_eq!((outcome.unwrap(), state().1), ((), Some(2))),
            }
        });
    }
}

#[test]
fn a_restart_accepts_its_own_export_and_no_other_runs() {
    let output = tempfile::tempdir().unwrap();
    let script = r#""$@" && test $RANKWISE_RESTARTS = 1"#;
    let launch = ["run", "-n", "1", "--max-restarts=1", "--", "sh", "-c", script, "sh", RANKWISE];
    let run = || Process::start(&mut train(&launch, output.path(), "train.steps=1")).end();
    assert_eq!(json_lines(&run()).len(), 4);
    let refused = run();
    assert_eq!(
        (refused.status.code(), refused.stderr.matches("it has a model.safetensors").count()),
        (Some(1), 2)
    );
}

#[test]
fn a_resume_refuses_another_model_and_logs_changed_settings() {
    let [output, copy, other] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let resume = |model: &Path, more: &str| {
        finished(output.path(), &format!("train.resume=auto model.path={} {more}", model.display()))
    };
    json_lines(&resume(&tiny_llama(), "train.steps=2"));
    json_lines(&finished(other.path(), "train.steps=1"));
    let export = std::fs::read(output.path().join("model.safetensors")).unwrap();
    assert_says(resume(other.path(), "").stderr, &["model.path", "is of another model (weights"]);

    for name in ["config.json", "model.safetensors"] {
        std::fs::copy(tiny_llama().join(name), copy.path().join(name)).unwrap();
    }
    let config = std::fs::read_to_string(copy.path().join("config.json")).unwrap();
    std::fs::write(copy.path().join("config.json"), config.replace("10000.0", "500.0")).unwrap();
    assert_says(resume(copy.path(), "").stderr, &["rope: 10000 then, 500 now"]);
    assert!(std::fs::read(output.path().join("model.safetensors")).unwrap() == export);

    std::fs::write(copy.path().join("config.json"), config).unwrap();
    let moved = resume(copy.path(), "train.steps=3 optimizer.lr=0.5e-3");
    assert_eq!(json_lines(&moved)[0]["step"], 3);
    assert_says(moved.stderr, &["optimizer.lr was 0.003", "now 0.0005"]);
    assert_eq!(json_lines(&resume(output.path(), "train.steps=4"))[0]["step"], 4);
    assert_eq!(json_lines(&resume(&tiny_llama(), "train.steps=5"))[0]["step"], 5);
}

/// It was saved after step 2, with the data of `run-v1`.
#[test]
fn a_runs_checkpoint_of_version_2_resumes() {
    let settings = format!(
        "{FRESH} data.shuffle=true train.steps=4 data.path={}",
        data("run-v1/text.txt").display()
    );
    let resumed = train_with(&format!("{settings} train.resume={}", data("run-v2").display()));
    assert_close(&figures(&resumed.unwrap()), &figures(&train_with(&settings).unwrap())[2..], 2e-5);
}

/// Runs three ranks with `--keep-going`. At its first start, rank 1 gets `signal` once there is a checkpoint.
fn keep_going(signal: &str, restarts: &str, more: &str) -> Ended {
    let output = tempfile::tempdir().unwrap();
    let script = format!(
        r#"case $RANKWISE_RANK$RANKWISE_RESTARTS in
            10) (until ls "$OUT"/checkpoints/*[0-9]/manifest.json; do sleep 0.01; done; kill -{signal} $$) >/dev/null 2>&1 & ;;
            {more}
        esac; exec "$@""#
    );
    let launch = [
        "run",
        "-n",
        "3",
        "--keep-going",
        "--max-restarts",
        restarts,
        "--",
        "sh",
        "-c",
        &script,
        "sh",
        RANKWISE,
    ];
    let settings = "train.steps=150 train.checkpoint_every=5 cluster.heartbeat_timeout=3";
    Process::start(train(&launch, output.path(), settings).env("OUT", output.path())).end()
}

#[test]
fn keeping_going_spends_one_restart_on_a_fault_and_ends_a_stopped_rank() {
    for signal in ["KILL", "STOP"] {
        let ended = keep_going(signal, "1", "");
        assert_eq!(json_lines(&ended).pop().unwrap()["summary"]["steps_done"], 150);
        assert_says(ended.stderr, &["restart 1 of 1", "going on after step"]);
    }
}

#[test]
fn keeping_going_exits_when_the_job_cannot_form_again() {
    assert!(!keep_going("STOP", "0", "").status.success());
    assert_eq!(keep_going("KILL", "1", "11) exit 9;;").status.code(), Some(9));
}
