//! The containers that data comes in, and the files that a folder or a pattern stands for.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use super::data::{lines, marked, rows_at, rows_of};
use super::{FRESH, show_rows, write};
use crate::cli::json_lines;
use crate::support::training::{assert_close, figures, train_with};
use crate::support::{assert_says, data};

fn gzip(content: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content.as_bytes()).and_then(|()| encoder.finish()).unwrap()
}

fn texts(path: &Path, more: &str) -> rankwise::train::Result<Vec<String>> {
    rows_at(path, &format!("{FRESH} {more}")).map(|rows| rows.iter().map(marked).collect())
}

/// The rows in `expected.json` are those of `transformers`.
#[test]
fn every_sample_input_gives_its_rows() {
    let expected = std::fs::read_to_string(data("inputs/expected.json")).unwrap();
    for (name, case) in expected.parse::<Value>().unwrap().as_object().unwrap() {
        let tokenizer = case["tokenizer"].as_str().unwrap();
        let ended = show_rows(&format!("data.path={name} model.tokenizer={tokenizer}"));
        let both = |row: &Value| [row["input_ids"].clone(), row["labels"].clone()];
        let rows = case["rows"].as_array().unwrap();
        assert!(json_lines(&ended).iter().map(both).eq(rows.iter().map(both)), "{name}");
        let drops = ended.stderr.matches("drops the text of a message with the role system");
        assert_eq!(drops.count(), usize::from(name == "template-drops-system.jsonl"), "{name}");
    }
}

#[test]
fn each_container_gives_the_same_rows() {
    let rows = json!([
        {"prompt": "a,\"b\";\tc\n", "completion": "1"},
        {"prompt": "é", "completion": "[2]"},
    ]);
    let (jsonl, array) = (lines(&rows), format!("\u{feff}\n{rows:#}"));
    let table = |it: char| {
        format!(
            "\u{feff}Id{it}PROMPT{it}Completion\r\n7{it}\"a,\"\"b\"\";\tc\n\"{it}1\r\n\r\n8{it}é{it}[2]"
        )
    };
    let (first, second) = jsonl.split_at(9);
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [
        ("a.json", array.clone().into_bytes()),
        ("b.json", jsonl.clone().into_bytes()),
        ("a.json.gz", gzip(&array)),
        ("a.JSONL.GZ", [gzip(first), gzip(second)].concat()),
        ("a.jsonl.zst", zstd::encode_all(jsonl.as_bytes(), 1).unwrap()),
        ("a.csv", table(',').into_bytes()),
        ("b.csv.gz", gzip(&table(';'))),
        ("a.tsv", table('\t').into_bytes()),
    ] {
        let found = texts(&write(&folder, name, content), "").unwrap();
        assert_eq!(found, ["a,\"b\";\tc\n«1\0»", "é«[2]\0»"], "{name}");
    }
}

#[test]
fn a_large_compressed_file_gives_the_rows_of_the_plain_one_in_any_order() {
    let rows = (0..4000).map(|at| match at % 3 {
        0 => json!({"text": format!("{at:t<90}")}),
        _ => json!({"prompt": format!("{at:p<50}"), "completion": at.to_string()}),
    });
    let (content, folder) = (lines(&rows.collect()), tempfile::tempdir().unwrap());
    let settings = format!("{FRESH} train.seq_len=64 data.shuffle=true");
    let packed = write(&folder, "rows.jsonl.gz", gzip(&content));
    assert!(
        rows_at(&packed, &settings).unwrap() == rows_of("a.jsonl", &content, &settings).unwrap()
    );
}

/// `tests/data/make_tables.py` has written these.
#[test]
fn json_and_bytes_within_a_table_keep_their_meaning() {
    assert_eq!(texts(&data("tables/bytes.parquet"), "").unwrap(), ["«hi\0»"]);
    let model = super::data::chat_model("plain");
    let turns = "{{ tools | tojson }}{% for m in messages %}|{{ m.content }}{% endfor %}{{ '|' * add_generation_prompt | int }}";
    write(&model, "chat_template.jinja", turns);
    let settings = format!("model.path={} train.seq_len=99", model.path().display());
    let rows = rows_at(&data("tables/json.parquet"), &settings).unwrap();
    assert_eq!(
        marked(&rows[0]),
        r#"[{"name": "f", "properties": {"x": {"type": "integer"}}}]|a|«b»"#
    );
}

#[test]
fn a_damaged_container_is_refused_with_its_cause() {
    let parquet = std::fs::read(data("inputs/chats.parquet")).unwrap();
    let packed = gzip(&"{\"text\": \"a\"}\n".repeat(100));
    let folder = tempfile::tempdir().unwrap();
    for (name, content, said) in [
        ("a.parquet", &parquet[..parquet.len() / 2], "Parquet"),
        ("b.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", &packed[..packed.len() - 9], "a.jsonl.gz"),
        ("a.json", br#"[{"text": "a"}, {"txt": "b"}]"#, "row 2"),
        ("b.json", br#"[{"text": "a"}"#, "EOF"),
        ("a.csv", b"question,answer\na,b\n", r#"it has ["answer", "question"]"#),
        ("b.csv", b"prompt,completion\na,b\na,b,c\n", "line 3 has 3 cells"),
        ("c.csv", b"prompt,completion\na,\"b\nc,d\n", "a quote is never closed"),
    ] {
        assert_says(texts(&write(&folder, name, content), "").unwrap_err(), &[name, said]);
    }
}

/// Each file has one row, whose prompt is its own name.
fn folder_of(names: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names.split(' ') {
        std::fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        write(&folder, name, json!({"prompt": name, "completion": ""}).to_string());
    }
    folder
}

fn taken(names: &str, path: &str, eval_path: Option<&str>) -> rankwise::train::Result<String> {
    let folder = folder_of(names);
    let held_out =
        eval_path.map(|it| format!("data.eval_path={}", folder.path().join(it).display()));
    let settings = format!("train.seq_len=999 {}", held_out.unwrap_or_default());
    Ok(texts(&folder.path().join(path), &settings)?.join(" ").replace("«\0»", ""))
}

#[test]
fn a_folder_stands_for_its_training_split_and_a_pattern_for_its_matches() {
    for (names, path, expected) in [
        ("README.md LICENSE.txt train.jsonl test.jsonl dev.jsonl", "", "train.jsonl"),
        ("README.md a.jsonl b.jsonl a_test.jsonl .c.jsonl", "", "a.jsonl b.jsonl"),
        (
            "data/train-0.jsonl data/train-1.jsonl data/test-0.jsonl",
            "",
            "data/train-0.jsonl data/train-1.jsonl",
        ),
        ("train/a.jsonl validation/a.jsonl dataset_dict.json", "", "train/a.jsonl"),
        ("train/a.jsonl train/web_dev.jsonl", "", "train/a.jsonl train/web_dev.jsonl"),
        ("data/a.jsonl requirements.txt", "", "data/a.jsonl"),
        ("data/train-0-of-1.jsonl train_args.json", "", "data/train-0-of-1.jsonl"),
        ("latest.jsonl contest.jsonl", "", "contest.jsonl latest.jsonl"),
        ("a1.jsonl a2.jsonl b.jsonl", "a*.jsonl", "a1.jsonl a2.jsonl"),
        ("README.md x/y/a.jsonl b.jsonl", "**/*", "b.jsonl x/y/a.jsonl"),
        ("a[1].jsonl a1.jsonl", "a[1].jsonl", "a[1].jsonl"),
    ] {
        assert_eq!(taken(names, path, None).unwrap(), expected);
    }
    for (names, path, said) in [
        ("README.md", "", "no file ends in"),
        ("README.md test.jsonl", "", "no training split"),
        ("en/train.jsonl fr/train.jsonl", "", r#"the subsets ["en", "fr"]"#),
        ("a.jsonl", "*.csv", "no data file matches"),
    ] {
        assert_says(taken(names, path, None).unwrap_err(), &[said]);
    }
}

#[test]
fn text_files_are_told_apart_by_their_names_and_a_bad_shard_is_never_skipped() {
    for (names, count) in [("train_data.txt test_data.txt", 1), ("intro.md training.md", 2)] {
        assert_eq!(taken(names, "", None).unwrap().matches("prompt").count(), count);
    }
    let folder = folder_of("a.json");
    write(&folder, "settings.json", r#"{"seed": 1}"#);
    assert_eq!(texts(folder.path(), "").unwrap().len(), 1);
    write(&folder, "b.json", r#"[{"messages": [{"role": "usr", "content": ""}]}]"#);
    assert_says(texts(folder.path(), "").unwrap_err(), &["b.json", "unknown role"]);
}

#[test]
fn a_file_of_the_evaluation_is_never_trained_on() {
    let names = "a.jsonl b.jsonl";
    for path in ["", "*.jsonl"] {
        assert_eq!(taken(names, path, Some("./b.jsonl")).unwrap(), "a.jsonl");
    }
    assert_says(taken(names, "b.jsonl", Some("b*")).unwrap_err(), &["also in data.eval_path"]);
    assert_eq!(taken("train.jsonl test.jsonl", "", Some("")).unwrap(), "train.jsonl");
}

#[test]
fn ranks_that_tokenize_only_their_own_rows_train_as_one_rank_does() {
    let folder = tempfile::tempdir().unwrap();
    let rows =
        (1..12).map(|at| json!({"prompt": "p".repeat(at), "completion": "c".repeat(at % 5)}));
    let file = write(&folder, "rows.jsonl", lines(&rows.collect()));
    let run = |layout: &str| {
        let base = "train.steps=4 train.global_batch=5 train.seq_len=10";
        let steps =
            train_with(&format!("{FRESH} {base} data.path={} {layout}", file.display())).unwrap();
        (Vec::from_iter(steps.iter().map(|it| [it.tokens, it.cut_rows])), figures(&steps))
    };
    let alone = run("cluster.world_size=1");
    for layout in
        ["cluster.world_size=3 zero.stage=3", "cluster.world_size=4 tensor_parallel.tp_size=2"]
    {
        let (counts, figures) = run(layout);
        assert_eq!(counts, alone.0);
        assert_close(&figures, &alone.1, 2e-5);
    }
}
