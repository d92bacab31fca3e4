//! The spellings of a row, its masks, and the rows that are refused.

use serde_json::{Value, json};

use super::data::{chat_model, lines, marked, rows_of};
use super::{FRESH, write};
use crate::support::assert_says;
use crate::support::training::{assert_close, figures, tiny_llama, train_with};

fn texts(rows: &Value, overrides: &str) -> Vec<String> {
    rows_of("rows.jsonl", &lines(rows), overrides).unwrap().iter().map(marked).collect()
}

#[test]
fn each_spelling_of_a_chat_gives_the_same_row() {
    let model = chat_model("plain");
    let settings = format!("model.path={} train.seq_len=999", model.path().display());
    let chat = |system: Value, ask: Value| {
        json!([
            {"role": "system", "content": system, "tool_calls": []},
            {"role": "user", "content": ask},
            {"role": "assistant", "content": "c", "weight": 1.0},
        ])
    };
    let plain = chat(json!("s"), json!("a\n\nb"));
    let parts = json!([{"type": "text", "text": "a\n"}, {"type": "text", "text": "\nb"}]);
    let sharegpt = json!([{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]);
    let rows = json!([
        {"messages": plain},
        {"messages": chat(json!([{"type": "text", "text": "s"}]), parts)},
        {"messages": plain, "chosen": plain, "rejected": [], "label": true},
        {"system": "s", "conversations": sharegpt, "tools": ""},
        {"system": "s", "instruction": "a", "input": "b", "output": "c", "history": []},
        {"system": "s", "instruction": "a\n\nb", "input": "", "output": "c"},
    ]);
    let found = texts(&rows, &settings);
    assert!(found[0].ends_with("s\n[user]\na\n\nb\n[assistant]\n«c</s>\n»"), "{}", found[0]);
    assert_eq!(found, vec![found[0].clone(); 6]);

    let renamed =
        json!([{"text": "t", "rules": "s", "prompt": "a\n\nb", "chosen": "c", "rejected": "d"}]);
    let columns =
        r#"data.columns={system="rules",instruction="prompt"} data.columns.output=chosen"#;
    assert_eq!(texts(&renamed, &format!("{settings} {columns}")), found[..1]);
    assert_says(
        train_with("data.columns.question=prompt").unwrap_err(),
        &["data.columns", "completion"],
    );
}

#[test]
fn arguments_within_a_string_are_an_object_and_a_weight_of_0_has_no_loss() {
    let model = chat_model("plain");
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% if 'tool_calls' in m %}\
        {{ m.tool_calls[0].function.arguments | tojson }}{% endif %};{% endfor %}\
        {% if add_generation_prompt %}a:{% endif %}";
    write(&model, "chat_template.jinja", template);
    let call = json!({"function": {"name": "f", "arguments": r#"{"z":1,"a":"b"}"#}});
    let rows = json!([{"messages": [
        {"role": "user", "content": "x", "tool_calls": []},
        {"role": "assistant", "content": "no", "weight": 0},
        {"role": "user", "content": "y"},
        {"role": "assistant", "tool_calls": [call]},
    ]}]);
    let found = texts(&rows, &format!("model.path={} train.seq_len=999", model.path().display()));
    assert_eq!(found, [r#"u:x;a:no;u:y;a:«{"z": 1, "a": "b"};»"#]);
    // This one needs the string.
    write(&model, "chat_template.jinja", template.replace("| tojson", "+ ''"));
    let found = texts(&rows, &format!("model.path={} train.seq_len=999", model.path().display()));
    assert_eq!(found, [r#"u:x;a:no;u:y;a:«{"z":1,"a":"b"};»"#]);
}

#[test]
fn a_token_has_a_loss_only_if_every_mask_allows_it() {
    let ids = b"abcd";
    let rows = json!([
        {"input_ids": ids, "completion_mask": [0, 0, 1, 1]},
        {"input_ids": ids, "assistant_masks": [false, true, false, true]},
        {"input_ids": ids, "labels": [97, -100, 99, 100], "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 1, 0]},
        {"input_ids": ids, "attention_mask": [0, 1, 1, 1], "position_ids": [1, 0, 1, 0]},
    ]);
    assert_eq!(texts(&rows, ""), ["ab«cd»", "a«b»c«d»", "ab«c»d", "«bc»d"]);
}

#[test]
fn packed_documents_train_as_rows_of_their_own() {
    let folder = tempfile::tempdir().unwrap();
    let run = |rows: Value, more: &str| {
        let file = write(&folder, "rows.jsonl", lines(&rows));
        figures(
            &train_with(&format!(
                "data.path={} train.steps=3 optimizer.kind=sgd optimizer.lr=0.1 {more}",
                file.display()
            ))
            .unwrap(),
        )
    };
    let documents = [&[5, 9, 2, 7][..], &[3], &[8, 1, 4], &[6]];
    let apart = run(
        documents.iter().map(|ids| json!({"input_ids": ids})).collect(),
        "train.global_batch=4",
    );
    let ids = documents.concat();
    for (row, layout) in [
        (json!({"input_ids": ids, "position_ids": [0, 1, 2, 3, 0, 0, 1, 2, 0]}), ""),
        (
            json!({"input_ids": ids, "seq_lengths": [4, 1, 3, 1]}),
            "cluster.world_size=2 tensor_parallel.tp_size=2 tensor_parallel.sequence_parallel=true",
        ),
    ] {
        assert_close(&run(json!([row]), &format!("train.global_batch=1 {layout}")), &apart, 2e-5);
    }
}

#[test]
fn a_step_with_no_labels_is_skipped_and_moves_no_weight() {
    let folder = tempfile::tempdir().unwrap();
    let (full, empty) =
        (json!({"input_ids": [5, 9, 2]}), json!({"input_ids": [5, 9], "completion_mask": [0, 0]}));
    for layout in [
        "",
        "zero.stage=3 offload.optimizer=cpu",
        "sync.builder=partitioned-ps",
        "cluster.world_size=1 sync.builder=ps sync.staleness=1",
    ] {
        let run = |rows: Value| {
            let file = write(&folder, "rows.jsonl", lines(&rows));
            let base = "train.steps=4 train.global_batch=1 optimizer.schedule=constant optimizer.warmup_steps=0";
            train_with(&format!("data.path={} {base} {layout}", file.display())).unwrap()
        };
        let mut steps = run(json!([full, empty, full, full]));
        assert!(steps.iter().map(|step| step.skipped).eq([false, true, false, false]), "{layout}");
        steps.remove(1);
        assert_eq!(figures(&steps), figures(&run(json!([full])))[..3], "{layout}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let chat =
        |message: Value| json!({"messages": [message, {"role": "assistant", "content": "b"}]});
    for (row, said) in [
        (json!({"prompt": "a", "completion": "b", "label": false}), "\"label\": false"),
        (json!({"prompt": "a", "completion": "b", "text": "c", "label": 0}), "\"label\": 0"),
        (json!({"text": "a", "weight": 0}), "\"weight\": 0"),
        (
            chat(json!({"role": "user", "content": "", "function_call": {"name": "f"}})),
            "function_call",
        ),
        (json!({"prompt": "a", "chosen": "b", "rejected": "c"}), "preference pair"),
        (json!({"question": "a", "answer": "b"}), r#"it has ["answer", "question"]"#),
        (json!({"Text": "a"}), r#""Text" must be written "text""#),
        (json!({"input_ids": [1, 2], "Labels": [1, -100]}), r#""Labels" must be written "labels""#),
        (json!({"input_ids": [1, 2], "completion_mask": [1]}), "as long as input_ids"),
        (json!({"input_ids": [1, 2], "position_ids": [0, 5]}), "rise by one"),
        (json!({"input_ids": [1, 2], "seq_lengths": [4_000_000_000_u32]}), "add up"),
        (chat(json!({"role": "asistant", "content": "a"})), "unknown role asistant"),
        (chat(json!({"from": "Human", "value": "a"})), r#"must be written "human""#),
        (chat(json!({"role": "user", "content": "a", "Weight": 0})), r#"must be written "weight""#),
        (chat(json!({"role": "user", "content": "a", "weight": 0.5})), "weight must be 0 or 1"),
        (chat(json!({"role": "user", "content": [{"type": "image"}]})), "the type image"),
        (chat(json!({"speaker": "user"})), r#"the keys ["speaker"]"#),
    ] {
        assert_says(rows_of("a.jsonl", &row.to_string(), FRESH).unwrap_err(), &["line 1", said]);
    }
    for (name, said) in [
        ("Mask", r#""mask" must be written "Mask""#),
        ("masks", r#"no row of data.path has "masks""#),
    ] {
        let (row, columns) = (
            r#"{"input_ids": [1, 2], "mask": [0, 1]}"#,
            format!("data.columns.completion_mask={name}"),
        );
        assert_says(rows_of("a.jsonl", row, &columns).unwrap_err(), &[said]);
    }
    let model = tempfile::tempdir().unwrap();
    let config = std::fs::read_to_string(tiny_llama().join("config.json")).unwrap();
    write(&model, "config.json", config.replace("rms_norm_eps", "RMS_norm_eps"));
    let refused = train_with(&format!("model.path={}", model.path().display()));
    assert_says(refused.unwrap_err(), &["config.json", r#"must be written "rms_norm_eps""#]);
}
