//! The trainer on each mesh, against PyTorch.

use candle_core::Device;
use rankwise::train::{Result, Setup, Step};

use super::{FOUR_AXES, family};
use crate::support::training::{
    assert_close, assert_close_in_bf16, expected, figures, reference_settings, train_with,
};
use crate::support::{assert_says, data};
use crate::tensor::spelled;

const FAMILIES: [&str; 6] = ["six-layers", "llama3", "mistral", "qwen2", "qwen3", "qwen3-window"];
const OFFLOADED: &str =
    "offload.params=cpu offload.grads=disk offload.optimizer=cpu zero.keep_whole=256";

fn train(short: &str) -> Result<Vec<Step>> {
    train_with(&spelled(short))
}

fn run(short: &str) -> Vec<[f64; 2]> {
    println!("{short}");
    figures(&train(short).expect(short))
}

fn of_family(name: &str) -> Vec<[f64; 2]> {
    expected("../families/expected.json", name)
}

fn check_every_model(layout: &str) {
    assert_close(&run(layout), &expected("expected.json", "clipped"), 2e-5);
    for name in FAMILIES {
        assert_close(&run(&format!("{} {layout}", family(name))), &of_family(name), 2e-5);
    }
}

#[test]
fn both_methods_of_context_parallelism_match_pytorch() {
    for (size, method) in (2..=4).flat_map(|size| ["ring", "ulysses"].map(|it| (size, it))) {
        check_every_model(&format!("ranks={size} cp={size} method={method} level={}", size % 4));
    }
}

#[test]
fn both_pipeline_schedules_match_pytorch() {
    for (size, schedule) in (2..=3).flat_map(|size| ["1f1b", "interleaved"].map(|it| (size, it))) {
        check_every_model(&format!(
            "ranks={size} pp={size} schedule={schedule} train.micro_batch=3"
        ));
    }
}

#[test]
fn any_number_of_micro_batches_and_stages_works() {
    for layout in [
        "ranks=3 pp=3 train.micro_batch=12",
        "ranks=3 pp=3 schedule=interleaved train.micro_batch=7",
        "ranks=5 pp=5 schedule=interleaved level=2",
        "ranks=2 pp=2 schedule=interleaved pipeline_parallel.virtual_stages=3 train.micro_batch=5",
        "ranks=8 pp=8 level=3",
        // Some data ranks have a micro-batch less.
        "ranks=10 pp=2 schedule=interleaved train.micro_batch=1",
    ] {
        assert_close(
            &run(&format!("{} {layout}", family("six-layers"))),
            &of_family("six-layers"),
            2e-5,
        );
    }
}

#[test]
fn all_axes_combine_with_shards_and_offloading() {
    for (name, layout) in [
        ("six-layers", FOUR_AXES),
        (
            "six-layers",
            &format!("{FOUR_AXES} sp=true schedule=interleaved zero.stage=3 {OFFLOADED} level=3"),
        ),
        (
            "qwen3-window",
            &format!("{FOUR_AXES} sp=true method=ulysses zero.stage=1 train.micro_batch=3"),
        ),
        ("six-layers", "ranks=4 pp=2 schedule=interleaved zero.stage=2"),
        ("six-layers", &format!("ranks=4 pp=2 schedule=interleaved zero.stage=1 {OFFLOADED}")),
        (
            "six-layers",
            &format!(
                "ranks=4 pp=2 schedule=interleaved zero.stage=3 {OFFLOADED} offload.grads=cpu"
            ),
        ),
        (
            "qwen2",
            "ranks=8 pp=2 cp=2 zero.stage=3 zero.shard_size=2 zero.keep_whole=0 train.threads=2",
        ),
        ("qwen2", "ranks=6 cp=3 zero.stage=3 zero.shard_size=2 collective.max_queued_bytes=4KiB"),
        ("llama3", "ranks=4 cp=2 sync.builder=partitioned-ps"),
        ("six-layers", "ranks=3 pp=3 schedule=interleaved collective.max_queued_bytes=4KiB"),
    ] {
        assert_close(&run(&format!("{} {layout}", family(name))), &of_family(name), 2e-5);
    }
    for method in ["ring", "ulysses"] {
        let layout = format!("ranks=4 cp=2 pp=2 method={method} train.precision=bf16");
        assert_close_in_bf16(&run(&format!("{} {layout}", family("qwen3"))), &of_family("qwen3"));
    }
}

#[test]
fn an_adapter_trains_as_in_peft_and_draws_the_masks_of_one_stage() {
    let [model, adapter] =
        ["families/qwen2", "lora/qwen2"].map(|it| data(it).display().to_string());
    let adapted = format!("model.path={model} lora.path={adapter} train.steps=5");
    for layout in
        ["ranks=3 cp=3", "ranks=4 pp=4", "ranks=8 tp=2 cp=2 pp=2 schedule=interleaved zero.stage=3"]
    {
        assert_close(
            &run(&format!("{adapted} {layout}")),
            &expected("../lora/expected.json", "qwen2"),
            2e-5,
        );
    }
    let dropping =
        "lora.rank=2 lora.dropout=0.5 train.micro_batch=4 optimizer.lr=0.03 train.steps=3";
    assert_close(
        &run(&format!("{dropping} ranks=2 pp=2")),
        &run(&format!("{dropping} ranks=1")),
        2e-5,
    );
}

#[test]
fn short_packed_and_masked_rows_and_fresh_models_give_the_figures_of_one_rank() {
    let folder = tempfile::tempdir().unwrap();
    let row = |len: usize| {
        let ids = Vec::from_iter((0..len).map(|at| (at * at + len) % 251));
        let labels =
            ids.iter().enumerate().map(|(at, &id)| if at < len / 2 { -100 } else { id as i64 });
        serde_json::json!({"input_ids": ids, "labels": Vec::from_iter(labels)}).to_string()
    };
    let [file, held_out] = ["rows.jsonl", "eval.jsonl"].map(|it| folder.path().join(it));
    std::fs::write(&held_out, [7, 2, 30, 11].map(row).join("\n")).unwrap();
    std::fs::write(&file, [2, 3, 150, 5, 2, 67, 9, 4].map(row).join("\n")).unwrap();
    let rows = format!(
        "data.path={} data.eval_path={} train.seq_len=160 train.global_batch=3",
        file.display(),
        held_out.display()
    );
    let fresh = "model.path=none model.hidden_size=56 model.num_hidden_layers=3 model.num_attention_heads=7 \
                 model.tie_word_embeddings=false";
    for model in [fresh, &family("mistral"), &format!("{} data.pack=true", family("qwen3-window"))]
    {
        let with_evaluation = |layout: &str| {
            let steps = train(&format!("{model} {rows} train.steps=3 {layout}")).unwrap();
            [figures(&steps), vec![[steps[2].eval_loss.unwrap(); 2]]].concat()
        };
        let whole = with_evaluation("ranks=1");
        for layout in [
            "ranks=7 cp=7 method=ring",
            "ranks=6 cp=3 method=ulysses",
            "ranks=8 cp=2 pp=2 tp=2 sp=true",
        ] {
            assert_close(&with_evaluation(layout), &whole, 2e-5);
        }
        assert_close(
            &with_evaluation("ranks=6 pp=3 schedule=interleaved zero.stage=3 zero.keep_whole=0"),
            &whole,
            2e-5,
        );
    }
}

#[test]
fn a_checkpoint_moves_between_meshes_and_the_export_is_whole() {
    let (model, expected) = (family("six-layers"), of_family("six-layers"));
    let export = |layout: &str, folder: &tempfile::TempDir| {
        let output = format!("train.output={} train.resume=auto", folder.path().display());
        let steps = run(&format!("{model} {layout} {output}"));
        (
            steps,
            candle_core::safetensors::load(folder.path().join("model.safetensors"), &Device::Cpu)
                .unwrap(),
        )
    };
    let whole = export("ranks=1", &tempfile::tempdir().unwrap()).1;
    for [saver, loader] in [
        [FOUR_AXES, "ranks=1"],
        ["ranks=4 tp=2 pp=2", "ranks=1 sync.compressor=horovod-ef"],
        ["ranks=1", &format!("{FOUR_AXES} schedule=interleaved zero.stage=3")],
        ["ranks=4 pp=2 schedule=interleaved zero.stage=1", "ranks=3 pp=3"],
    ] {
        let folder = tempfile::tempdir().unwrap();
        export(&format!("{saver} train.steps=2"), &folder);
        let (steps, weights) = export(loader, &folder);
        // Compression rounds the gradients.
        let slack = if loader.contains("compressor") { 100.0 } else { 1.0 };
        assert_close(&steps, &expected[2..], 2e-5 * slack);
        assert_eq!(weights.len(), whole.len());
        for (name, weight) in weights {
            let error =
                (weight - &whole[&name]).and_then(|it| it.abs()?.mean_all()?.to_scalar::<f32>());
            assert!(f64::from(error.unwrap()) < 1e-5 * slack, "{name} from {loader}");
        }
    }
}

#[test]
fn a_reproducible_run_has_the_same_bits_on_any_number_of_data_ranks() {
    let layout = format!(
        "{} train.steps=3 train.reproducible=true cp=2 pp=2 schedule=interleaved",
        family("six-layers")
    );
    let first = run(&format!("{layout} ranks=4"));
    assert_close(&first, &of_family("six-layers")[..3], 2e-5);
    for more in [
        "ranks=8",
        &format!("ranks=12 zero.stage=3 {OFFLOADED}"),
        "ranks=8 zero.stage=1 zero.shard_size=2",
    ] {
        assert_eq!(run(&format!("{layout} {more}")), first);
    }
}

#[test]
fn a_rank_holds_only_its_stage_and_its_tokens() {
    let plan = |layout: &str| {
        let settings = spelled(&format!("{} train.micro_batch=1 {layout}", family("six-layers")));
        let config = reference_settings(&Vec::from_iter(settings.split_whitespace())).unwrap();
        let of_rank = |session| -> Result<_> {
            let setup = Setup::new(&session, &config)?;
            let plan = setup.plan().ranks[session.rank()];
            let names =
                Vec::from_iter(setup.start()?.parameters().iter().map(|it| it.name().to_owned()));
            Ok((plan, names))
        };
        rankwise::run(&config, of_rank).unwrap()
    };
    let ((alone, all), stages) = (plan("ranks=1").remove(0), plan("ranks=2 pp=2"));
    // The tied embedding is on both.
    assert_eq!(stages[0].1.len() + stages[1].1.len(), all.len() + 1);
    assert!(stages[1].1.iter().all(|name| !name.starts_with("model.layers.0.")));
    assert!(stages.iter().all(|(it, _)| it.device < alone.device) && stages[0].0.logits == 0);
    assert!(plan("ranks=2 cp=2")[1].0.activations < alone.activations * 6 / 10);
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    for (layout, words) in [
        ("ranks=6 tp=2 cp=2", ["context_parallel.cp_size", "world size 6"]),
        ("ranks=4 pp=3", ["pipeline_parallel.pp_size", "world size 4"]),
        ("ranks=5 pp=5", ["pipeline_parallel.pp_size", "only 2 layers"]),
        ("ranks=7 cp=7 method=ulysses", ["context_parallel.method", "use \"ring\""]),
        ("pp=2 sync.builder=ps", ["pipeline_parallel.pp_size", "[sync]"]),
        ("cp=2 sync.builder=ps sync.staleness=2", ["context_parallel.cp_size", "lockstep"]),
        ("pipeline_parallel.virtual_stages=2", ["virtual_stages", "interleaved"]),
        ("schedule=gpipe", ["pipeline_parallel.schedule", "1f1b"]),
    ] {
        assert_says(train(layout).unwrap_err(), &words);
    }
}
