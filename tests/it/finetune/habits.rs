//! Held-out data, packed chats, rows as text, and the settings of other trainers.

use std::collections::BTreeSet;

use serde_json::json;

use super::data::{lines, marked, rows_of};
use super::{FRESH, show_rows_with, write};
use crate::support::assert_says;
use crate::support::training::{assert_close, figures, reference_settings, train_with};

#[test]
fn a_held_out_share_is_evaluated_on_and_never_trained_on() {
    let folder = tempfile::tempdir().unwrap();
    // Each fills one row.
    let kinds: [fn(usize) -> _; 2] = [
        |at| json!({"prompt": "p", "completion": format!("{at:03}")}),
        |at| json!({"text": format!("t{at:03}")}),
    ];
    for row in kinds {
        let (all, settings) =
            (Vec::from_iter((0..50).map(row)), format!("{FRESH} train.seq_len=5 train.steps=2"));
        let (content, fraction) =
            (lines(&json!(all)), format!("{settings} data.eval_fraction=0.09"));
        let numbers = |more: &str| {
            let rows = rows_of("rows.jsonl", &content, &format!("{fraction} {more}")).unwrap();
            BTreeSet::from_iter(rows.iter().map(|it| {
                marked(it).replace(|c: char| !c.is_ascii_digit(), "").parse::<usize>().unwrap()
            }))
        };
        let kept = numbers("");
        assert_eq!((kept.len(), &kept), (45, &numbers("data.shuffle=true train.seed=7")));
        let [trained, held] = [true, false].map(|is_kept| {
            let own = Vec::from_iter((0..50).filter(|at| kept.contains(at) == is_kept).map(row));
            write(&folder, &format!("{is_kept}.jsonl"), lines(&json!(own)))
        });
        let apart =
            format!("{settings} data.path={} data.eval_path={}", trained.display(), held.display());
        let together =
            format!("{fraction} data.path={}", write(&folder, "all.jsonl", &content).display());
        let [apart, together] = [apart, together].map(|it| train_with(&it).unwrap().pop().unwrap());
        assert_eq!(
            (apart.loss, apart.eval_loss.unwrap()),
            (together.loss, together.eval_loss.unwrap())
        );
    }
    let settings = format!("{FRESH} data.eval_fraction=0.25");
    assert_eq!(marked(&rows_of("a.txt", "one two three four", &settings).unwrap()[0]), "«one two»");
    assert_says(
        rows_of("a.jsonl", r#"{"input_ids": [1, 2]}"#, &settings).unwrap_err(),
        &["only one row"],
    );
    let rows = [1, 99].map(|len| json!({"prompt": "p".repeat(len), "completion": "c"}));
    let outcomes = [[0, 1], [1, 0]]
        .map(|order| rows_of("a.jsonl", &lines(&json!(order.map(|at| &rows[at]))), &settings));
    assert_says(outcomes.into_iter().find_map(Result::err).unwrap(), &["no row that it holds out"]);
    assert_says(reference_settings(&["data.eval_fraction=1"]).unwrap_err(), &["below 1"]);
}

#[test]
fn packed_rows_train_as_they_do_apart() {
    let rows = [1, 7, 4, 2, 12, 3]
        .map(|len| json!({"prompt": "p".repeat(len), "completion": len.to_string()}));
    let (content, settings) = (lines(&json!(rows)), format!("{FRESH} train.seq_len=14"));
    let packed = rows_of("rows.jsonl", &content, &format!("{settings} data.pack=true")).unwrap();
    let texts = ["pppppppppppp«12»", "ppppppp«7\0»ppp«3\0»", "pppp«4\0»pp«2\0»p«1\0»"];
    assert_eq!(Vec::from_iter(packed.iter().map(marked)), texts);

    let folder = tempfile::tempdir().unwrap();
    let settings = format!(
        "{settings} train.steps=none train.epochs=3 data.path={}",
        write(&folder, "rows.jsonl", content).display()
    );
    let [apart, packed] = ["train.global_batch=6", "train.global_batch=3 data.pack=true"]
        .map(|it| figures(&train_with(&format!("{settings} {it}")).unwrap()));
    assert_close(&packed, &apart, 2e-5);
}

#[test]
fn rows_are_shown_as_text_with_their_losses_marked() {
    let shown = show_rows_with(&["--text"], "data.path=weight-zero.jsonl").stdout;
    assert_says(&shown, &["--- row 1", "<|turn|>assistant:⟦Say \"both\".<|end|>⟧"]);
    assert_eq!(shown.matches('⟦').count(), 1);
}

/// The rates are those of `get_linear_schedule_with_warmup`, whose warm-up starts one step later, from 0.
#[test]
fn a_linear_schedule_follows_a_warm_up_of_a_share_of_the_steps() {
    let settings = ["optimizer.lr=1", "optimizer.schedule=linear", "optimizer.warmup_ratio=0.3"];
    let optimizer = reference_settings(&settings).unwrap().optimizer;
    assert_eq!(
        Vec::from_iter((1..=6).map(|step| optimizer.lr_at(step, 6))),
        [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
    );
    assert_says(
        reference_settings(&[settings[2], "optimizer.warmup_steps=1"]).unwrap_err(),
        &["one of them"],
    );
}

#[test]
fn another_trainers_key_is_answered_with_ours() {
    for (theirs, ours) in [
        ("train.gradient_accumulation_steps=4", "train.micro_batch"),
        ("gradient_checkpointing=true", "memory_optimization_level = 2"),
        ("zero_optimization.stage=2", "zero.stage"),
        ("zero_optimization.offload_optimizer.device=cpu", "offload.optimizer"),
        ("bf16.enabled=true", "train.precision"),
        ("lora.r=8", "lora.rank"),
        ("lora.target_modules=q_proj", "lora.targets"),
    ] {
        assert_says(reference_settings(&[theirs]).unwrap_err(), &["unknown key", ours]);
    }
}
