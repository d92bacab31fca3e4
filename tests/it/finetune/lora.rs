//! LoRA and frozen parameters against PEFT and PyTorch. `tests/data/make_lora.py` makes the references.

use std::path::Path;

use candle_core::DType;
use serde_json::{Value, json};

use super::{FRESH, weights_in, write};
use crate::support::training::{assert_close, assert_close_in_bf16, expected, figures, train_with};
use crate::support::{assert_says, data};

pub(crate) const MODELS: [(&str, &str); 4] = [
    ("llama", "tiny-llama"),
    ("qwen2", "families/qwen2"),
    ("qwen3", "families/qwen3-window"),
    ("mistral", "families/mistral"),
];
const DIVIDED: &str =
    "cluster.world_size=4 tensor_parallel.tp_size=2 zero.stage=3 zero.keep_whole=0";

/// The settings that train a model's adapter as its reference was trained.
pub(crate) fn adapted((adapter, model): (&str, &str)) -> String {
    let (model, adapter) = (data(model), data("lora").join(adapter));
    format!("model.path={} lora.path={} train.steps=5", model.display(), adapter.display())
}

pub(crate) fn of_peft(run: &str) -> Vec<[f64; 2]> {
    expected("../lora/expected.json", run)
}

fn run(settings: &str) -> Vec<[f64; 2]> {
    figures(&train_with(settings).unwrap())
}

fn json_in(folder: &Path, name: &str) -> Value {
    std::fs::read_to_string(folder.join(name)).unwrap().parse().unwrap()
}

#[test]
fn an_adapter_trains_as_in_peft_on_any_layout() {
    let recomputed =
        "tensor_parallel.sequence_parallel=true tensor_parallel.memory_optimization_level=3";
    for model in MODELS {
        for layout in ["cluster.world_size=1", DIVIDED, &format!("{DIVIDED} {recomputed}")] {
            assert_close(&run(&format!("{} {layout}", adapted(model))), &of_peft(model.0), 2e-5);
        }
    }
    for layout in [
        "cluster.world_size=3 train.micro_batch=2",
        "cluster.world_size=3 zero.stage=1",
        "zero.stage=2 offload.optimizer=cpu offload.params=disk zero.keep_whole=0",
        "cluster.world_size=4 zero.stage=3 zero.shard_size=2 zero.keep_whole=400",
        "cluster.world_size=3 tensor_parallel.tp_size=3 tensor_parallel.sequence_parallel=true \
         tensor_parallel.memory_optimization_level=0",
        "sync.builder=partitioned-ps",
    ] {
        assert_close(&run(&format!("{} {layout}", adapted(MODELS[1]))), &of_peft("qwen2"), 2e-5);
    }
    let narrow = run(&format!("{} {DIVIDED} train.precision=bf16", adapted(MODELS[2])));
    assert_close_in_bf16(&narrow, &of_peft("qwen3"));
}

#[test]
fn a_fresh_adapter_changes_nothing_at_first_and_its_dropout_follows_from_the_seed() {
    let output = tempfile::tempdir().unwrap();
    let settings = "lora.rank=4 train.steps=4 cluster.world_size=1";
    let plain = run(settings);
    assert!((plain[0][0] / expected("expected.json", "clipped")[0][0] - 1.0).abs() < 2e-5);

    let settings = format!("{settings} lora.dropout=0.3");
    let dropped = run(&settings);
    assert!(dropped[0][0] == plain[0][0] && (dropped[0][1] / plain[0][1] - 1.0).abs() > 1e-3);
    let divided = "cluster.world_size=2 tensor_parallel.tp_size=2 tensor_parallel.sequence_parallel=true \
                   tensor_parallel.memory_optimization_level=2";
    assert_close(&run(&format!("{settings} {divided}")), &dropped, 2e-5);
    let settings = format!("{settings} train.resume=auto train.output={}", output.path().display());
    run(&format!("{settings} train.steps=2"));
    assert_says(
        train_with(&format!("{settings} lora.alpha=1")).unwrap_err(),
        &["lora: rank 4, scale 2"],
    );
    assert_eq!(run(&settings), dropped[2..]);
}

/// With SGD, a small step lowers the loss by the rate times the squared norm of its true gradient.
#[test]
fn the_gradient_with_dropout_is_that_of_its_loss() {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!(
        "{} train.steps=1 lora.dropout=0.5 optimizer.kind=sgd optimizer.clip_norm=0 optimizer.weight_decay=0 \
         optimizer.lr=0.002",
        adapted(MODELS[1])
    );
    let [loss, norm] = run(&format!("{settings} train.output={}", folder.path().display()))[0];
    let after = run(&format!("{settings} lora.path={}", folder.path().display()))[0][0];
    assert!(((loss - after) / (0.002 * norm * norm) - 1.0).abs() < 0.02, "{loss} {after} {norm}");
}

#[test]
fn the_output_is_an_adapter_or_the_model_with_it_merged_in() {
    for model in [MODELS[1], MODELS[3]] {
        let output = tempfile::tempdir().unwrap();
        let (folder, first) = (output.path(), data("lora").join(model.0));
        let settings = format!(
            "{} {DIVIDED} train.steps=4 train.overwrite=true train.output={}",
            adapted(model),
            folder.display()
        );
        // The fifth batch, on which PEFT has the loss that four steps leave.
        let fifth = format!("data.eval_path={}", super::batch_file(&output, 4).display());
        let loss_of = |model: String| {
            let steps =
                train_with(&format!("{model} {fifth} train.steps=1 optimizer.lr=0")).unwrap();
            [steps[0].eval_loss.unwrap(); 2]
        };
        let reference = [[of_peft(model.0)[4][0]; 2]];

        run(&format!("{settings} train.checkpoint_every=4"));
        let shapes = |folder: &Path| {
            let all = weights_in(folder, "adapter_model.safetensors").into_iter();
            std::collections::BTreeMap::from_iter(all.map(|(name, it)| (name, it.dims().to_vec())))
        };
        assert_eq!(shapes(folder), shapes(&first));
        let manifest = json_in(folder, "checkpoints/checkpoint-000001/manifest.json");
        assert_eq!(manifest["contents"]["shapes"].as_object().unwrap().len(), shapes(folder).len());
        assert_close(
            &[loss_of(format!("model.path=none lora.path={}", folder.display()))],
            &reference,
            2e-5,
        );
        let targets = json_in(folder, "adapter_config.json")["target_modules"][0].clone();
        assert_eq!(
            targets,
            if model.0 == "qwen2" { "down_proj" } else { "model.layers.1.mlp.up_proj" }
        );

        run(&format!("{settings} lora.merge=true train.export_dtype=f32"));
        assert!(!folder.join("adapter_config.json").exists());
        assert_close(&[loss_of(format!("model.path={}", folder.display()))], &reference, 2e-5);
    }
    let output = tempfile::tempdir().unwrap();
    run(&format!("{FRESH} lora.rank=1 train.steps=1 train.output={}", output.path().display()));
    let settings = format!(
        "lora.rank=1 train.overwrite=true model.path={0} train.output={0}",
        output.path().display()
    );
    for merges in [false, true] {
        let refused = train_with(&format!("{settings} lora.merge={merges}")).unwrap_err();
        assert_says(refused, &["would replace its own model"]);
    }
}

#[test]
fn what_we_lack_of_peft_is_refused_by_name() {
    let (first, folder) = (data("lora/llama"), tempfile::tempdir().unwrap());
    write(
        &folder,
        "adapter_model.safetensors",
        std::fs::read(first.join("adapter_model.safetensors")).unwrap(),
    );
    let settings = format!("lora.path={}", folder.path().display());
    for (key, value, said) in [
        ("use_dora", json!(true), "use_dora"),
        ("peft_type", json!("IA3"), "IA3"),
        ("bias", json!("all"), "bias"),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("alpha_pattern", json!({"q_proj": 1}), "alpha_pattern"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("a_later_option", json!(true), "a_later_option"),
        ("a_later_mode", json!("on"), "a_later_mode"),
        ("target_modules", json!(["q_proj"]), "target_modules does not name"),
        ("r", json!(3), "has the shape"),
    ] {
        let mut config = json_in(&first, "adapter_config.json");
        config[key] = value;
        write(&folder, "adapter_config.json", config.to_string());
        assert_says(train_with(&settings).unwrap_err(), &[said]);
    }
    for (settings, said) in [
        (format!("{} lora.rank=9", adapted(MODELS[0])), "the adapter in lora.path has 2"),
        ("lora.rank=2 lora.targets=lm_head".to_owned(), "names none of a block's layers"),
        ("lora.alpha=2".to_owned(), "lora.rank"),
        ("train.freeze=embedding".to_owned(), "names no parameter"),
        ("train.freeze=*".to_owned(), "nothing to train"),
        (format!("model.path={}", first.display()), "give it as lora.path"),
    ] {
        assert_says(train_with(&settings).unwrap_err(), &[said]);
    }
}

#[test]
fn frozen_parameters_stay_in_their_files_and_their_type() {
    let source = data("families/qwen2");
    let frozen = r#"train.freeze=["lm_head","layers.0","model.norm.weight"]"#;
    for layout in ["cluster.world_size=1", "zero.stage=2", DIVIDED] {
        let output = tempfile::tempdir().unwrap();
        let settings = format!(
            "model.path={} {frozen} train.resume=auto train.export_dtype=f32 train.output={}",
            source.display(),
            output.path().display()
        );
        let steps = [
            run(&format!("{settings} train.steps=2")),
            run(&format!("{settings} {layout} train.steps=5")),
        ];
        assert_close(&steps.concat(), &of_peft("frozen"), 2e-5);
        let [before, after] =
            [&source, output.path()].map(|it| weights_in(it, "model.safetensors"));
        for (name, weight) in before {
            let is_same = crate::nn::values(&weight) == crate::nn::values(&after[&name]);
            assert_eq!(
                (is_same, after[&name].dtype()),
                (!name.contains("layers.1"), DType::F32),
                "{name}"
            );
        }
        let more = format!(r#"{settings} train.steps=6 train.freeze=["lm_head","layers"]"#);
        assert_says(train_with(&more).unwrap_err(), &["frozen weights", "train.freeze"]);
    }

    let settings = format!("cluster.world_size=1 model.path={} lora.rank=1", source.display());
    let stored = weights_in(&source, "model.safetensors");
    super::data::on_one_rank(&settings, move |setup| {
        let planned = setup.plan().ranks[0].device as usize;
        let trainer = setup.start()?;
        let sizes =
            trainer.parameters().iter().map(|it| (it.variable().size(), it.variable().is_frozen));
        assert_eq!(
            planned,
            sizes.map(|(size, is_frozen)| size * if is_frozen { 2 } else { 16 }).sum::<usize>()
        );
        let kept = trainer.parameters().store().master_weights(0)?;
        assert_eq!(*kept, crate::nn::values(&stored["model.embed_tokens.weight"]));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_run_goes_on_from_its_own_export_only_with_its_own_frozen_weights() {
    for (model, dtype, is_kept) in [(FRESH, "bf16", true), ("", "f32", true), ("", "bf16", false)] {
        let output = tempfile::tempdir().unwrap();
        let (folder, frozen) = (output.path().display(), "train.freeze=embed_tokens");
        let saved = format!("{frozen} train.resume=auto train.output={folder}");
        run(&format!("{model} {saved} train.steps=2 train.export_dtype={dtype}"));
        let resumed = train_with(&format!("{saved} train.steps=3 model.path={folder}"));
        if is_kept {
            let unbroken = run(&format!("{model} {frozen} train.steps=3"));
            assert_eq!(figures(&resumed.unwrap()), unbroken[2..]);
        } else {
            assert_says(resumed.unwrap_err(), &["frozen weights"]);
        }
    }
}
