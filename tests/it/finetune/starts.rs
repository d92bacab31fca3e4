//! What is checked before the first step.

use std::path::Path;
use std::sync::Arc;

use rankwise::train::Trainer;

use super::{FRESH, write};
use crate::cli::{json_lines, rankwise};
use crate::support::processes::{Ended, Process};
use crate::support::training::{
    assert_close, figures, json_figures, reference_settings, tiny_llama, train_with,
};
use crate::support::{assert_says, data, with_config};

#[test]
fn ranks_name_what_differs_between_them() {
    let [one, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let retrained = tempfile::tempdir().unwrap();
    train_with(&format!("train.steps=1 train.output={}", retrained.path().display())).unwrap();
    let rows = write(&one, "rows.jsonl", r#"{"input_ids": [1, 2]}"#);
    for (first, second, said) in [
        (String::new(), "train.global_batch=5".to_owned(), "train.global_batch"),
        (String::new(), "optimizer.lr=0.5".to_owned(), "lr: 0.5"),
        (String::new(), format!("data.path={}", rows.display()), "data.path"),
        (String::new(), format!("model.path={}", retrained.path().display()), "model's weights"),
        (
            format!("train.output={}", one.path().display()),
            format!("train.output={}", other.path().display()),
            "rank 1 cannot write",
        ),
    ] {
        let configs = Arc::new(
            [first, second]
                .map(|it| reference_settings(&Vec::from_iter(it.split_whitespace())).unwrap()),
        );
        with_config(configs[0].clone(), move |session| {
            assert_says(Trainer::new(&session, &configs[session.rank()]).unwrap_err(), &[said]);
        });
    }
}

#[test]
fn a_resume_refuses_changed_data_unless_it_is_told_otherwise() {
    let (folder, rows) = (
        tempfile::tempdir().unwrap(),
        std::fs::read_to_string(tiny_llama().join("data.jsonl")).unwrap(),
    );
    let output = folder.path().display();
    train_with(&format!("train.steps=2 train.checkpoint_every=2 train.output={output}")).unwrap();
    let resume = |more: &str| train_with(&format!("train.steps=3 train.resume={output} {more}"));
    let [moved, changed] = [("moved.jsonl", rows.clone()), ("changed.jsonl", rows + "\n")]
        .map(|(name, rows)| format!("data.path={}", write(&folder, name, rows).display()));
    assert_eq!(figures(&resume(&moved).unwrap()), figures(&resume("").unwrap()));
    for (change, key) in [
        (changed.as_str(), "data.path"),
        ("data.shuffle=true", "data.shuffle"),
        ("train.seq_len=9", "seq_len"),
    ] {
        assert_says(resume(change).unwrap_err(), &[key, "train.allow_changed_data"]);
    }
    let again = resume(&format!("{changed} train.allow_changed_data=true")).unwrap();
    let first_batch = train_with(&format!("model.path={output} train.steps=1")).unwrap();
    assert!(again[0].step == 3 && figures(&again) == figures(&first_batch));
}

/// It was saved after step 2 on two tensor-parallel ranks.
#[test]
fn a_runs_checkpoint_of_version_1_resumes() {
    let folder = data("run-v1");
    let settings = format!(
        "{FRESH} data.shuffle=true train.steps=4 data.path={}",
        folder.join("text.txt").display()
    );
    let resumed =
        train_with(&format!("{settings} train.resume={}", folder.join("checkpoint").display()));
    assert_close(&figures(&resumed.unwrap()), &figures(&train_with(&settings).unwrap())[2..], 2e-5);
}

fn resume_from(checkpoint: &Path, settings: &str) -> Ended {
    let mut command = rankwise(&["train", "train.toml", "--json"]);
    command.arg(format!("--set=train.resume={}", checkpoint.display()));
    command.args(settings.split_whitespace().map(|it| format!("--set={it}")));
    Process::start(&mut command).end()
}

/// The first release took only the README of this folder, which has the text that it was trained on.
#[test]
fn version_1_resumes_on_a_folder_whose_readme_is_no_longer_data() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(data("run-v1/text.txt"), folder.path().join("README.md")).unwrap();
    write(&folder, "train.csv", "text\nThe rows of the data set.\n");
    let settings =
        format!("{FRESH} data.shuffle=true train.steps=4 data.path={}", folder.path().display());
    let checkpoint = data("run-v1/checkpoint");
    let resumed = resume_from(&checkpoint, &settings);
    assert_says(&resumed.stderr, &["of an earlier release", "pass over the data starts again"]);
    let told =
        format!("{settings} train.allow_changed_data=true train.resume={}", checkpoint.display());
    assert_eq!(json_figures(&json_lines(&resumed)[..2]), figures(&train_with(&told).unwrap()));

    write(&folder, "README.md", "Another text.");
    assert_says(resume_from(&checkpoint, &settings).stderr, &["is of other data"]);
}

/// It was saved after step 2. Only the first row begins with the start token, so steps 3 and 4 have the rows
/// that they had in the first release, whose figures are in `unbroken.json`.
#[test]
fn version_1_resumes_on_text_that_had_two_start_tokens() {
    let folder = data("run-v1-start-token");
    let settings = format!(
        "{FRESH} train.steps=4 train.global_batch=1 data.path={} model.tokenizer={}",
        folder.join("rows.jsonl").display(),
        data("inputs/tokenizers/plain/tokenizer.json").display()
    );
    let resumed = resume_from(&folder.join("checkpoint"), &settings);
    assert_says(&resumed.stderr, &["of an earlier release", "goes on from the same row"]);
    let unbroken = std::fs::read_to_string(folder.join("unbroken.json")).unwrap();
    let unbroken = serde_json::from_str::<Vec<[f64; 2]>>(&unbroken).unwrap();
    assert_close(&json_figures(&json_lines(&resumed)[..2]), &unbroken[2..], 2e-5);
}
