//! Chats, completions, packed text, epochs and evaluation.

use std::collections::BTreeSet;
use std::path::Path;

use rankwise::train::{Result, Row, Setup, Trainer};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{FRESH, write};
use crate::support::training::{assert_close, expected, figures, reference_settings, train_with};
use crate::support::{assert_says, data, with_config};

pub(super) fn on_one_rank<T: Send + 'static>(
    overrides: &str,
    body: impl Fn(Setup) -> Result<T> + Send + Sync + 'static,
) -> Result<T> {
    let overrides = format!("cluster.world_size=1 {overrides}");
    let config = reference_settings(&Vec::from_iter(overrides.split_whitespace()))?;
    with_config(config.clone(), move |session| body(Setup::new(&session, &config)?)).remove(0)
}

/// One pass over a file with this name and content.
pub(super) fn rows_of(name: &str, content: &str, overrides: &str) -> Result<Vec<Row>> {
    let folder = tempfile::tempdir().unwrap();
    rows_at(&write(&folder, name, content), overrides)
}

pub(super) fn rows_at(path: &Path, overrides: &str) -> Result<Vec<Row>> {
    let overrides = format!("data.path={} {overrides}", path.display());
    on_one_rank(&overrides, |setup| setup.first_rows(usize::MAX))
}

/// The row's bytes, with its targets between « and ».
pub(super) fn marked(row: &Row) -> String {
    let all = Vec::from_iter(row.tokens.iter().zip(&row.is_target));
    let runs = all.chunk_by(|one, next| one.1 == next.1).map(|run| {
        let text = String::from_utf8(run.iter().map(|it| *it.0 as u8).collect()).unwrap();
        if *run[0].1 { format!("«{text}»") } else { text }
    });
    runs.collect()
}

/// A model of bytes with one of the templates.
pub(super) fn chat_model(template: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    train_with(&format!("{FRESH} train.steps=1 train.output={}", folder.path().display())).unwrap();
    let template =
        std::fs::read_to_string(data("templates").join(format!("{template}.jinja"))).unwrap();
    let config =
        json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template});
    write(&folder, "tokenizer_config.json", config.to_string());
    folder
}

pub(super) fn lines(rows: &Value) -> String {
    rows.as_array().unwrap().iter().map(|row| format!("{row}\n")).collect()
}

#[test]
fn chats_have_the_text_of_transformers_and_a_loss_on_replies_only() {
    let text = std::fs::read_to_string(data("templates/chats.json")).unwrap();
    // Through a type that keeps the order of keys, which `tojson` shows.
    let chats = serde_json::from_str::<minijinja::Value>(&text).unwrap().get_attr("chats").unwrap();
    let chats = String::from_iter(
        chats.try_iter().unwrap().map(|it| serde_json::to_string(&it).unwrap() + "\n"),
    );
    let reference: Value = text.parse().unwrap();
    for (template, second) in [
        (
            "plain",
            "[assistant]\n«<think>\nIt is.\n</think>\n\nYes</s>\n»[user]\nYes?\n[assistant]\n«Yes</s>\n»",
        ),
        (
            "thinking",
            "[assistant]\n«Yes</s>\n»[user]\nYes?</s>\n[assistant]\n«<think></think>\nYes</s>\n»",
        ),
    ] {
        let model = chat_model(template);
        let rows = rows_of(
            "chats.jsonl",
            &chats,
            &format!("model.path={} train.seq_len=999", model.path().display()),
        );
        let texts = Vec::from_iter(rows.unwrap().iter().map(marked));
        assert_eq!(
            json!(Vec::from_iter(texts.iter().map(|it| it.replace(['«', '»'], "")))),
            reference[template]
        );
        assert!(texts[1].ends_with(second), "{}", texts[1]);
        assert_eq!(Vec::from_iter(texts.iter().map(|it| it.matches('«').count())), [1, 2, 4]);
        assert_says(
            &texts[2],
            &["»[tool]", "[assistant]\n«Done</s>\n»[user]", "«One.</s>\n»[assistant]"],
        );
    }
}

#[test]
fn other_spellings_of_data_mean_the_same_or_are_refused() {
    let masked = |mask| format!("\u{feff}{{\"input_ids\":[65,66,67],\"attention_mask\":{mask}}}\n");
    let rows = rows_of(
        "a.jsonl",
        &["[1,1,0]", "[true,true,false]", "[1.0,1.0,0.0]"].map(masked).concat(),
        "",
    );
    assert_eq!(Vec::from_iter(rows.unwrap().iter().map(|row| row.tokens.clone())), [[65, 66]; 3]);
    let [lf, cr] =
        ["a\nb\n", "a\rb\r"].map(|text| rows_of("a.txt", text, FRESH).unwrap().remove(0).tokens);
    assert_eq!(lf, cr);

    let chat = r#"{"messages":[{"role":"user","content":"a"},{"role":"Assistant","content":"b"}]}"#;
    for (name, content, said) in [
        ("a.jsonl", masked(r#"["1","1","0"]"#).as_str(), "attention_mask must hold"),
        ("a.jsonl", chat, "must be written \"assistant\""),
        ("a.txt", "H\0i\0", "UTF-16"),
    ] {
        assert_says(rows_of(name, content, FRESH).unwrap_err(), &["line 1", said]);
    }
}

#[test]
fn prompts_have_no_loss_and_an_export_keeps_the_template() {
    let (model, output) = (chat_model("plain"), tempfile::tempdir().unwrap());
    let [ask, answer] = ["user", "assistant"].map(|role| json!({"role": role, "content": "x"}));
    let content = lines(&json!([
        {"prompt": "2+2=", "completion": "4"},
        {"prompt": [ask, answer, ask], "completion": [answer]},
        {"input_ids": [97, 98, 99, 0], "labels": [-100, -100, 99, -100], "attention_mask": [1, 1, 1, 0]},
    ]));
    let (model, output) = (model.path().display(), output.path().display());
    train_with(&format!("model.path={model} train.steps=1 train.output={output}")).unwrap();
    let rows =
        rows_of("rows.jsonl", &content, &format!("model.path={output} train.seq_len=999")).unwrap();
    let chat = "<s>\n[user]\nx\n[assistant]\nx</s>\n[user]\nx\n[assistant]\n«x</s>\n»";
    assert_eq!(Vec::from_iter(rows.iter().map(marked)), ["2+2=«4\0»", chat, "ab«c»"]);

    let strange = lines(
        &json!([{"messages": [ask, answer]}, {"messages": [{"role": "cat", "content": ""}, answer]}]),
    );
    assert_says(
        rows_of("rows.jsonl", &strange, &format!("model.path={model}")).unwrap_err(),
        &["line 2", "unknown role cat"],
    );
    assert_says(
        rows_of("rows.jsonl", &strange, FRESH).unwrap_err(),
        &["line 1", "need a chat template"],
    );
}

#[test]
fn the_loss_of_replies_is_that_of_the_whole_less_that_of_the_prompt() {
    let folder = tempfile::tempdir().unwrap();
    let loss = |row: Value| {
        let file = write(&folder, "row.jsonl", row.to_string());
        train_with(&format!("data.path={} train.steps=1 train.global_batch=1", file.display()))
            .unwrap()[0]
            .loss
    };
    let [whole, prompt] =
        [json!([5, 9, 2, 7, 8]), json!([5, 9, 2])].map(|ids| loss(json!({"input_ids": ids})));
    let reply = loss(json!({"input_ids": [5, 9, 2, 7, 8], "labels": [-100, -100, -100, 7, 8]}));
    assert!((2.0 * reply - (4.0 * whole - 2.0 * prompt)).abs() < 1e-4);
}

#[test]
fn a_pass_over_a_large_mixed_file_has_every_row_and_all_text_once() {
    let rows = (0..3000).flat_map(|at| {
        [
            json!({"input_ids": [1, at / 200 + 1, at % 200 + 1]}),
            json!({"text": format!("{at:a<400}")}),
        ]
    });
    let content = lines(&rows.collect());
    let [plain, shuffled] = [false, true].map(|shuffle| {
        let all = rows_of(
            "mixed.jsonl",
            &content,
            &format!("{FRESH} train.seq_len=401 data.shuffle={shuffle}"),
        );
        Vec::from_iter(all.unwrap().into_iter().map(|row| row.tokens))
    });
    // Each document with its end fills one row.
    assert_eq!((plain.len(), plain[2999].clone()), (6000, vec![1, 15, 200]));
    assert!(
        plain[3000..]
            .iter()
            .zip(0..)
            .all(|(row, at)| row.iter().map(|&it| it as u8).eq(format!("{at:a<400}\0").bytes()))
    );
    assert!(
        plain != shuffled
            && shuffled.len() == 6000
            && BTreeSet::from_iter(&plain) == BTreeSet::from_iter(&shuffled)
    );

    let book = "A line of a long book.\n".repeat(7000);
    let rows = rows_of("book.txt", &book, &format!("{FRESH} train.seq_len=64")).unwrap();
    assert!(
        rows.iter().flat_map(|row| &row.tokens).map(|&it| it as u8).eq(book.bytes().chain([0]))
    );
}

#[test]
fn each_epoch_has_a_new_order_and_ends_with_a_short_batch() {
    let folder = tempfile::tempdir().unwrap();
    // Row n has 2ⁿ tokens, so a batch's count says which rows it has. The text gives one of 256.
    let rows = (1..8)
        .map(|n| json!({"input_ids": vec![7; 1 << n]}))
        .chain([json!({"text": "a".repeat(255)})]);
    let file = write(&folder, "rows.jsonl", lines(&rows.collect()));
    let run = |more: &str| {
        let base = "train.steps=none train.epochs=3 train.global_batch=3 train.seq_len=256 data.shuffle=true";
        train_with(&format!("{FRESH} {base} data.path={} {more}", file.display())).unwrap()
    };
    let steps = run("");
    let batches = Vec::from_iter(steps.iter().map(|step| step.tokens));
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step.epoch)), [1, 1, 1, 2, 2, 2, 3, 3, 3]);
    for epoch in batches.chunks(3) {
        assert_eq!(
            (epoch.iter().sum::<usize>(), epoch[0].count_ones(), epoch[2].count_ones()),
            (510, 3, 2)
        );
    }
    assert!(batches[..3] != batches[3..6] && batches[3..6] != batches[6..]);
    assert_close(&figures(&run("cluster.world_size=3 zero.stage=3")), &figures(&steps), 2e-5);

    let output = format!("train.resume=auto train.output={}", folder.path().display());
    assert_eq!(run(&format!("{output} train.steps=4")).len(), 4);
    assert_eq!(figures(&run(&output)), figures(&steps[4..]));
    assert_eq!(
        run("train.seq_len=100 train.epochs=1").iter().map(|step| step.cut_rows).sum::<usize>(),
        1
    );
}

#[test]
fn evaluation_gives_the_loss_of_pytorch_and_leaves_training_alone() {
    let (folder, reference) = (tempfile::tempdir().unwrap(), expected("expected.json", "clipped"));
    // The batch of the third step, whose loss is that after two updates.
    let file = super::batch_file(&folder, 2);
    for layout in [
        "cluster.world_size=1",
        "cluster.world_size=5 zero.stage=3 train.micro_batch=2 offload.params=disk",
        "cluster.world_size=4 tensor_parallel.tp_size=2 tensor_parallel.sequence_parallel=true sync.builder=parallax",
    ] {
        let steps = train_with(&format!(
            "data.eval_path={} train.eval_every=2 train.steps=5 {layout}",
            file.display()
        ))
        .unwrap();
        assert_close(&figures(&steps), &reference[..5], 2e-5);
        assert!(
            steps.iter().map(|step| step.eval_loss.is_some()).eq([false, true, false, true, true])
        );
        assert!((steps[1].eval_loss.unwrap() / reference[2][0] - 1.0).abs() < 2e-5, "{layout}");
    }
}

#[test]
fn a_file_that_changes_during_a_run_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(&folder, "rows.jsonl", r#"{"input_ids": [1, 2]}"#);
    let changed = on_one_rank(&format!("data.path={}", file.display()), move |setup| {
        let mut trainer: Trainer = setup.start()?;
        trainer.step().unwrap();
        write(&folder, "rows.jsonl", r#"{"input_ids": [1, 3]}"#);
        trainer.step()
    });
    assert_says(changed.unwrap_err(), &["rows.jsonl", "has changed"]);
}

#[test]
fn the_tokenizers_own_end_ends_texts_and_the_export_stops_at_it() {
    let (model, output) = (chat_model("plain"), tempfile::tempdir().unwrap());
    write(&model, "tokenizer_config.json", r#"{"eos_token": "!"}"#);
    write(&model, "generation_config.json", r#"{"eos_token_id": 0}"#);
    let settings = format!("model.path={} train.steps=1", model.path().display());
    assert_eq!(marked(&rows_of("text.txt", "Hi", &settings).unwrap()[0]), "«Hi!»");

    let settings = format!("{settings} train.output={}", output.path().display());
    let own = write(&output, "vocab.json", "the user's");
    assert_says(train_with(&settings).unwrap_err(), &["vocab.json", "train.overwrite"]);
    std::fs::remove_file(own).unwrap();
    train_with(&settings).unwrap();
    let saved = std::fs::read_to_string(output.path().join("generation_config.json")).unwrap();
    assert_eq!(saved.parse::<Value>().unwrap()["eos_token_id"], json!([33, 0]));
}
