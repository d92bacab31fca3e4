//! Generating, against PEFT's greedy tokens.

use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;

use rankwise::config::Loader;
use rankwise::train::{Generator, Prompt, Sampling};
use serde_json::{Value, json};

use super::data::lines;
use super::lora::{MODELS, adapted};
use super::write;
use crate::cli::{RANKWISE, json_lines, run};
use crate::support::processes::Process;
use crate::support::training::train_with;
use crate::support::{assert_says, data, with_config};

/// Checks the tokens that a model gives with the adapter that `rankwise train` has left in `adapter`.
pub(crate) fn assert_tokens_of_peft(name: &str, adapter: &Path, layout: &str) {
    let reference: Value =
        std::fs::read_to_string(data("lora/expected.json")).unwrap().parse().unwrap();
    let [prompt, tokens] = ["prompt", &format!("{name} tokens")]
        .map(|key| serde_json::from_value::<Vec<u32>>(reference[key].clone()).unwrap());
    let settings = format!("lora.path={} {layout}", adapter.display());
    let config =
        settings.split_whitespace().try_fold(Loader::new(), Loader::set).unwrap().load().unwrap();
    with_config(config.clone(), move |session| {
        let mut generator = Generator::new(&session, &config).unwrap();
        let mut go_on = |prompt: &[u32], count: usize| {
            let mut sampling = Sampling::default();
            sampling.max_new_tokens = count;
            generator.generate(&Prompt::Tokens(prompt.to_vec()), &sampling, |_| {
                ControlFlow::Continue(())
            })
        };
        assert_eq!(go_on(&prompt, 12).unwrap().tokens, tokens);
        assert_says(go_on(&[9999], 1).unwrap_err(), &["token 9999"]);
        // These find a part of their prompt in the cache.
        go_on(&[&prompt[..4], &[3, 3]].concat(), 2).unwrap();
        let known = tokens.len() / 2;
        assert_eq!(
            go_on(&[&prompt, &tokens[..known]].concat(), 12 - known).unwrap().tokens,
            tokens[known..]
        );
    });
}

#[test]
fn a_trained_adapter_gives_the_greedy_tokens_of_peft() {
    for model in MODELS {
        let output = tempfile::tempdir().unwrap();
        train_with(&format!("{} train.output={}", adapted(model), output.path().display()))
            .unwrap();
        for layout in ["", "cluster.world_size=3 tensor_parallel.tp_size=3"] {
            assert_tokens_of_peft(model.0, output.path(), layout);
        }
    }
}

#[test]
fn the_program_answers_a_prompt_and_holds_a_chat() {
    let folder = tempfile::tempdir().unwrap();
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let chat =
        json!([say("user", "a"), say("assistant", "né"), say("user", "a"), say("assistant", "so")]);
    let (rows, model) = (
        write(&folder, "rows.jsonl", lines(&json!([{"messages": chat}]))),
        folder.path().join("model"),
    );
    let settings = format!(
        "{} model.hidden_size=32 model.tokenizer={} data.path={} train.output={} cluster.world_size=1 \
         train.global_batch=1 train.seq_len=64 train.steps=200 optimizer.lr=0.01",
        super::FRESH,
        data("inputs/tokenizers/plain/tokenizer.json").display(),
        rows.display(),
        model.display()
    );
    train_with(&settings).unwrap();
    let generate = |flags: &[&str]| run(&[&["generate", model.to_str().unwrap()], flags].concat());
    assert_eq!(generate(&["--prompt", "a"]).stdout, "né\n");
    assert_eq!(
        generate(&["--raw", "--prompt", "<|turn|>user:a<|end|><|turn|>assistant:n"]).stdout,
        "é\n"
    );
    let cut = json_lines(&generate(&[
        "--prompt",
        "a",
        "--json",
        "--max-new-tokens=1",
        "--set=tensor_parallel.tp_size=2",
    ]));
    assert_eq!((&cut[0]["text"], &cut[0]["is_finished"]), (&json!("n"), &json!(false)));
    let drawn = ["1", "1", "2"].map(|seed| {
        generate(&["--prompt=a", "--temperature=9", "--max-new-tokens=20", "--seed", seed]).stdout
    });
    assert!(drawn[0] == drawn[1] && drawn[1] != drawn[2]);
    assert_says(generate(&["--prompt=a", "--temperature=1", "--top-p=2"]).stderr, &["top_p"]);

    let script = r#"printf 'a\n\na\n' | "$0" run -n 2 -- "$0" generate "$1""#;
    let ended = Process::start(Command::new("sh").args(["-c", script, RANKWISE]).arg(&model)).end();
    assert_eq!(ended.stdout, "né\nso\n", "{}", ended.stderr);
}
