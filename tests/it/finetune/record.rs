//! What a run leaves beside its model, and the export of its checkpoints.

use std::path::Path;

use rankwise::checkpoint;
use rankwise::config::Loader;
use rankwise::train::Export;
use serde_json::Value;

use super::lora::{MODELS, adapted};
use super::{FRESH, batch_file, weights_in, write};
use crate::cli::run;
use crate::support::training::{figures, json_figures, reference_settings, tiny_llama, train_with};
use crate::support::{assert_says, data};

fn metrics(path: &Path) -> Vec<Value> {
    std::fs::read_to_string(path).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

/// How many records the only event file with any has. `scripts/check_transformers.py` has TensorBoard read one.
fn events(output: &Path) -> usize {
    let files = std::fs::read_dir(output.join("tensorboard")).unwrap().map(Result::unwrap);
    let files = Vec::from_iter(files.filter(|it| it.metadata().unwrap().len() > 0));
    let [file] = &files[..] else { panic!("{files:?}") };
    let (bytes, mut start, mut count) = (std::fs::read(file.path()).unwrap(), 0, 0);
    while let Some(len) = bytes[start..].first_chunk() {
        (start, count) = (start + 16 + u64::from_le_bytes(*len) as usize, count + 1);
    }
    count
}

#[test]
fn the_figures_go_on_across_a_resume_with_no_step_twice() {
    let [output, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (folder, path) = (output.path(), output.path().join("metrics.jsonl"));
    let settings = format!(
        "train.checkpoint_every=2 train.keep_checkpoints=all train.output={}",
        folder.display()
    );
    let unbroken = figures(&train_with("train.steps=7").unwrap());
    train_with(&format!("{settings} train.steps=5")).unwrap();
    // A kill has come before the last checkpoint, and within a line.
    std::fs::remove_dir_all(folder.join("checkpoints/checkpoint-000003")).unwrap();
    write(&output, "metrics.jsonl", std::fs::read_to_string(&path).unwrap() + r#"{"step":3,"lo"#);
    train_with(&format!("{settings} train.steps=7 train.resume=auto")).unwrap();
    assert_eq!((json_figures(&metrics(&path)), events(folder)), (unbroken.clone(), 2 + 7));
    assert_eq!(std::fs::read_dir(folder.join("checkpoints")).unwrap().count(), 4);

    let own = write(&other, "metrics.jsonl", "the user's");
    let first = folder.join("checkpoints/checkpoint-000001");
    train_with(&format!(
        "train.steps=3 train.resume={} train.output={}",
        first.display(),
        other.path().display()
    ))
    .unwrap();
    assert_eq!(json_figures(&metrics(&other.path().join("rankwise-metrics.jsonl"))), unbroken[..3]);
    assert_eq!(std::fs::read_to_string(own).unwrap(), "the user's");
}

#[test]
fn the_recorded_settings_give_the_same_run_and_no_token() {
    let output = tempfile::tempdir().unwrap();
    let settings = format!(
        "cluster.token=hush cluster.timeout=none cluster.join_timeout=90.5 lora.rank=2 lora.alpha=3 lora.dropout=0.1 lora.targets=mlp \
         data.eval_fraction=0.1 data.columns.input_ids=input_ids train.steps=1 train.seed=18446744073709551615 \
         train.keep_checkpoints=all zero.stage=1 optimizer.schedule=linear train.output={}",
        output.path().display()
    );
    train_with(&settings).unwrap();
    let path = output.path().join("rankwise-settings.toml");
    assert!(!std::fs::read_to_string(&path).unwrap().contains("hush"));
    let mut given = reference_settings(&Vec::from_iter(settings.split_whitespace())).unwrap();
    given.cluster.token = None;
    assert_eq!(Loader::new().file(path).unwrap().load().unwrap(), given);
}

#[test]
fn the_checkpoint_with_the_best_evaluation_loss_is_kept_across_a_resume() {
    let output = tempfile::tempdir().unwrap();
    let settings = format!(
        "data.eval_path={} train.eval_every=1 train.resume=auto train.keep_checkpoints=1 train.output={}",
        batch_file(&output, 0).display(),
        output.path().display()
    );
    let good = train_with(&format!("{settings} train.steps=3")).unwrap();
    let best =
        good.iter().min_by(|a, b| a.eval_loss.unwrap().total_cmp(&b.eval_loss.unwrap())).unwrap();
    for steps in [4, 5] {
        let bad = train_with(&format!("{settings} train.steps={steps} optimizer.lr=0.5")).unwrap();
        assert!(bad[0].eval_loss > best.eval_loss);
    }
    let folder = output.path().join("checkpoints");
    assert_eq!(checkpoint::progress(folder.join("best")).unwrap()[0].step, best.step as u64);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 3);

    std::fs::remove_dir_all(folder.join("best").canonicalize().unwrap()).unwrap();
    train_with(&format!("{settings} train.steps=6 optimizer.lr=0.5")).unwrap();
    assert_eq!(checkpoint::progress(folder.join("best")).unwrap()[0].step, 6);
}

#[test]
fn piped_lines_have_the_rate_the_norm_and_the_time_left() {
    let lines = run(&["train", "train.toml", "--set=train.steps=2"]).stdout;
    assert_says(
        lines.lines().find(|it| it.starts_with("step 2/2")).unwrap(),
        &["lr 3.00e-3", "norm ", "0s left"],
    );
}

fn files(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let paths = std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let model =
        paths.filter(|it| it.extension().is_some_and(|it| it == "json" || it == "safetensors"));
    let mut all = Vec::from_iter(
        model.map(|it| (it.file_name().unwrap().display().to_string(), std::fs::read(it).unwrap())),
    );
    all.sort();
    all
}

#[test]
fn a_checkpoint_exports_what_its_run_would_have_saved() {
    let (lora, qwen) =
        (adapted(MODELS[1]), format!("model.path={}", data("families/qwen2").display()));
    for model in [
        FRESH.to_owned(),
        format!("{FRESH} lora.rank=2 train.freeze=lora_A"),
        format!("{qwen} optimizer.lr=0.01"),
        format!("{qwen} train.freeze=layers.0"),
        format!("{lora} lora.merge=true"),
        lora,
    ] {
        let [output, export] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let layout = "cluster.world_size=4 tensor_parallel.tp_size=2 zero.stage=3 train.steps=2 train.resume=auto";
        train_with(&format!("{model} {layout} train.output={}", output.path().display())).unwrap();
        assert_eq!(Export::new(output.path()).write(export.path()).unwrap(), 2);
        assert!(
            files(output.path()).len() > 1 && files(output.path()) == files(export.path()),
            "{model}"
        );
        assert_says(Export::new(output.path()).write(export.path()).unwrap_err(), &["--overwrite"]);
    }
}

#[test]
fn an_export_asks_for_the_model_where_the_checkpoint_lacks_it() {
    let [model, output, export] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let export = |checkpoint: &Path, flags: &[&str]| {
        let paths = [checkpoint, export.path()].map(|it| it.to_str().unwrap());
        (run(&[&["export", paths[0], paths[1], "--overwrite"], flags].concat()), export.path())
    };
    let (fresh, first) = (model.path().to_str().unwrap(), data("run-v1/checkpoint"));
    let text = data("run-v1/text.txt");
    train_with(&format!(
        "{FRESH} data.shuffle=true train.steps=2 data.path={} train.output={fresh}",
        text.display()
    ))
    .unwrap();
    assert_says(export(&first, &[]).0.stderr, &["give --model"]);
    let (ended, folder) = export(&first, &["--model", fresh]);
    assert_says(ended.stdout, &["saved step 2"]);
    for (name, saved) in weights_in(folder, "model.safetensors") {
        let [saved, again] =
            [&saved, &weights_in(model.path(), "model.safetensors")[&name]].map(crate::nn::values);
        assert!(saved.iter().zip(again).all(|(one, other)| (one - other).abs() < 1e-4), "{name}");
    }

    let run_folder = output.path().display();
    train_with(&format!(
        "model.path={fresh} lora.rank=2 train.steps=1 train.resume=auto train.output={run_folder}"
    ))
    .unwrap();
    let moved = output.path().join("moved");
    std::fs::rename(fresh, &moved).unwrap();
    assert!(export(output.path(), &[]).0.status.success());
    assert_says(export(output.path(), &["--merge"]).0.stderr, &["--model can give"]);
    let other = export(output.path(), &["--merge", "--model", tiny_llama().to_str().unwrap()]).0;
    assert_says(other.stderr, &["not the model that the run began with"]);
    assert!(
        export(output.path(), &["--merge", "--model", moved.to_str().unwrap()]).0.status.success()
    );
}
