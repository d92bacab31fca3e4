//! `rankwise train` with `cluster.device = "cuda"`, against PyTorch's figures.

use std::path::Path;
use std::process::Command;

use candle_core::{Device, Tensor};
use rankwise::nn::{Attention, Form, Heads};
use rankwise::train::Trainer;
use serde_json::Value;

use super::on_gpus;
use crate::cli::{json_lines, rankwise};
use crate::finetune::lora::{MODELS, adapted, of_peft};
use crate::support::processes::{Ended, Process, role, this_test};
use crate::support::stand_ins::StandIns;
use crate::support::training::{
    assert_close, assert_close_in_bf16, expected, json_figures, reference_settings,
};
use crate::support::{assert_says, data, with_config};

const CUDA: &str = "cluster.device=cuda";

/// Trains the reference model with overrides that spaces separate.
pub(super) fn train(overrides: &str) -> Command {
    let mut command = rankwise(&["train", "train.toml", "--json"]);
    command.args(overrides.split_whitespace().map(|setting| format!("--set={setting}")));
    command
}

pub(super) fn figures(ended: &Ended) -> Vec<[f64; 2]> {
    json_figures(&Vec::from_iter(json_lines(ended).into_iter().filter(|it| it["step"].is_u64())))
}

fn summary(ended: &Ended) -> Value {
    json_lines(ended).pop().unwrap()["summary"].take()
}

pub(super) fn on_cpu(overrides: &str) -> Vec<[f64; 2]> {
    figures(&Process::start(&mut train(overrides)).end())
}

fn on_cuda(overrides: &str) -> Vec<[f64; 2]> {
    let ended = on_gpus(train(&format!("{CUDA} {overrides}")), &[("STANDIN_GPUS", "4")]);
    assert!(summary(&ended)["gpu_memory"]["allocated"].as_u64() > Some(0));
    figures(&ended)
}

/// Each model's settings, and PyTorch's figures for it.
fn models() -> Vec<(String, Vec<[f64; 2]>)> {
    let families = ["llama3", "mistral", "qwen2", "qwen3"].map(|family| {
        let settings =
            format!("model.path={} train.steps=5", data("families").join(family).display());
        (settings, expected("../families/expected.json", family))
    });
    [(String::new(), expected("expected.json", "clipped"))].into_iter().chain(families).collect()
}

const LAYOUTS: [&str; 2] = ["cluster.world_size=1", "cluster.world_size=2 cluster.backend=nccl"];

#[test]
fn every_model_matches_pytorch_in_f32() {
    for ((model, expected), layout) in
        models().iter().flat_map(|it| LAYOUTS.map(|layout| (it, layout)))
    {
        assert_close(&on_cuda(&format!("{model} {layout}")), expected, 2e-5);
    }
}

#[test]
fn lora_matches_peft_and_its_dropout_the_cpus() {
    let divided = "cluster.world_size=4 cluster.backend=nccl tensor_parallel.tp_size=2 \
                   tensor_parallel.sequence_parallel=true zero.stage=3 zero.keep_whole=0";
    for (model, layout) in [(MODELS[2], LAYOUTS[0]), (MODELS[1], divided)] {
        let settings = format!("{} {layout} train.steps=3", adapted(model));
        assert_close(&on_cuda(&settings), &of_peft(model.0)[..3], 2e-5);
    }
    let settings = format!("{} {} train.steps=2 lora.dropout=0.2", adapted(MODELS[1]), LAYOUTS[0]);
    assert_close(&on_cuda(&settings), &on_cpu(&settings), 2e-5);
    assert_close_in_bf16(&on_cuda(&format!("{settings} train.precision=bf16")), &on_cpu(&settings));
}

#[test]
fn generating_gives_the_greedy_tokens_of_peft() {
    let Some(adapter) = role() else {
        let output = tempfile::tempdir().unwrap();
        on_cpu(&format!("{} train.output={}", adapted(MODELS[2]), output.path().display()));
        let ended = on_gpus(this_test(output.path().to_str().unwrap()), &[]);
        return assert!(ended.stdout.contains("1 passed"), "{}{}", ended.stdout, ended.stderr);
    };
    for layout in [LAYOUTS[0], &format!("{} tensor_parallel.tp_size=2", LAYOUTS[1])] {
        crate::finetune::generate::assert_tokens_of_peft(
            MODELS[2].0,
            adapter.as_ref(),
            &format!("{CUDA} {layout}"),
        );
    }
}

#[test]
fn every_model_stays_near_pytorch_in_bf16() {
    for ((model, expected), layout) in
        models().iter().flat_map(|it| LAYOUTS.map(|layout| (it, layout)))
    {
        assert_close_in_bf16(&on_cuda(&format!("{model} {layout} train.precision=bf16")), expected);
    }
}

#[test]
fn shards_and_meshes_also_run_through_the_host_without_nccl() {
    let (model, expected) = models().swap_remove(3);
    for layout in [
        "zero.stage=3 zero.shard_size=2 cluster.world_size=4 offload.optimizer=cpu",
        "zero.stage=2 zero.keep_whole=0 offload.grads=disk offload.params=cpu",
        "tensor_parallel.tp_size=2 tensor_parallel.sequence_parallel=true",
    ] {
        assert_close(&on_cuda(&format!("{model} train.steps=2 {layout}")), &expected[..2], 2e-5);
    }
}

#[test]
fn checkpoints_move_between_the_cpu_and_a_gpu() {
    let output = tempfile::tempdir().unwrap();
    let run = format!("train.output={} train.resume=auto", output.path().display());
    let mut steps = on_cpu(&format!("{run} train.steps=3"));
    steps.extend(on_cuda(&format!("{run} train.steps=6 zero.stage=1 offload.optimizer=cpu")));
    steps.extend(on_cpu(&format!("{run} cluster.world_size=3")));
    assert_close(&steps, &expected("expected.json", "clipped"), 2e-5);
}

#[test]
fn a_run_gives_the_same_bits_twice_and_allocates_nothing_after_its_first_step() {
    let run = |steps: usize| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let command =
            train(&format!("{CUDA} train.precision=bf16 train.micro_batch=4 train.steps={steps}"));
        let ended = on_gpus(command, &[("STANDIN_ALLOCATIONS", log.path().to_str().unwrap())]);
        let mut allocations =
            Vec::from_iter(std::fs::read_to_string(&log).unwrap().lines().map(str::to_owned));
        allocations.sort();
        (figures(&ended), allocations)
    };
    let [(_, of_one), (once, of_all), (again, _)] = [1, 5, 5].map(run);
    assert_eq!(once, again);
    assert!(!of_one.is_empty());
    assert_eq!(of_one, of_all);
}

#[test]
fn a_rank_that_is_alone_brings_only_its_figures_to_the_host() {
    let ended = on_gpus(train(&format!("{CUDA} cluster.world_size=1 train.steps=2")), &[]);
    // A loss and a norm for each step.
    assert_eq!(summary(&ended)["stats"]["ranks"]["0"]["transfers"]["GpuToCpu"]["bytes"], 32);
}

#[test]
fn a_pass_of_your_own_takes_the_parameters_of_a_trainer_on_a_gpu() {
    if role().is_none() {
        return Process::start(StandIns::new().give_to(&mut this_test("alone"))).passes();
    }
    let run = |device: &str, form: Form| {
        let config = reference_settings(&["cluster.world_size=1", device]).unwrap();
        let mut by_rank = with_config(config.clone(), move |session| {
            let trainer = Trainer::new(&session, &config).unwrap();
            let (model, tokens) = (trainer.parameters(), [5, 9, 5, 2]);
            let (pass, table) = (model.pass(form.clone()).unwrap(), model.iter().next().unwrap());
            let rows = pass.embed(&table, &tokens, None).unwrap();
            let heads = Heads::new(1, 1, table.shape()[1]).unwrap();
            let all = Tensor::cat(&[&rows; 3], 1).unwrap();
            let attended =
                pass.attention(&all, &Attention::new(heads, 100.0, &[3, 1]).unwrap()).unwrap();
            let loss = pass.cross_entropy(&attended, &table, &tokens).unwrap();
            pass.backward(&(&loss * 3.0).unwrap()).unwrap();
            [
                f64::from(loss.to_scalar::<f32>().unwrap()),
                model.store().step(0.1).unwrap().grad_norm,
            ]
        });
        [by_rank.swap_remove(0)]
    };
    assert_close(
        &run(CUDA, Form::Fused),
        &run("cluster.device=host", Form::Plain(Device::Cpu)),
        2e-5,
    );
}

#[test]
fn what_is_old_missing_or_too_small_is_an_error_with_a_remedy() {
    let large = "model.path=none model.hidden_size=512 model.num_hidden_layers=4 model.num_attention_heads=4";
    for (settings, variable, says) in [
        ("", ("STANDIN_CAPABILITY", "75"), ["compute capability is 7.5", "cluster.device"]),
        ("", ("STANDIN_DRIVER", "11080"), ["CUDA 11.8", "install driver 525"]),
        (large, ("STANDIN_MEMORY", "100000000"), ["of its GPU", "zero.stage"]),
        (
            &format!("{large} cluster.device=cuda:0"),
            ("STANDIN_MEMORY", "450000000"),
            ["share one GPU", "are free"],
        ),
        ("", ("STANDIN_MEMORY", "1000000"), ["OUT_OF_MEMORY", "end other programs"]),
    ] {
        let ended = on_gpus(train(&format!("{CUDA} {settings}")), &[variable]);
        assert_eq!(ended.status.code(), Some(1));
        assert_says(ended.stderr, &says);
    }
}

#[test]
fn cublas_is_found_in_cuda_home_and_its_lack_is_named() {
    let (stand_ins, home) = (StandIns::new(), tempfile::tempdir().unwrap());
    let moved = home.path().join("lib64/libcublas.so.12");
    std::fs::create_dir(home.path().join("lib64")).unwrap();
    std::fs::rename(stand_ins.folder().join("libcublas.so.13"), moved).unwrap();
    // With no Python on the path, none of its packages is found. The kernels have been compiled by then.
    on_cuda("train.steps=1");
    let run = |settings: &str, home: &Path| {
        let mut command = train(&format!("train.steps=1 {settings}"));
        Process::start(
            stand_ins
                .give_to(command.env("PATH", "").env("CUDA_HOME", home).env_remove("CUDA_PATH")),
        )
        .end()
    };
    assert!(summary(&run(CUDA, home.path()))["gpu_memory"].is_object());
    let asked = run(CUDA, "".as_ref());
    if !asked.status.success() {
        assert_says(
            asked.stderr,
            &["could not load cuBLAS", "pip install nvidia-cublas", "CUDA_HOME"],
        );
        let found = run("cluster.backend=nccl", "".as_ref());
        assert!(summary(&found)["gpu_memory"].is_null());
        assert_says(found.stderr, &["trains on the CPU", "pip install nvidia-cublas"]);
    }
}

#[test]
fn init_chooses_bf16_and_the_gpus_that_can_train() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run.toml");
    for (gpus, capability, expected) in [
        ("0", "80", "2 Auto InMemory F32 16"),
        ("1", "75", "2 Auto InMemory F32 16"),
        ("1", "80", "1 Cuda(None) InMemory BF16 16"),
        ("3", "80", "3 Cuda(None) NCCL BF16 18"),
    ] {
        let ended = on_gpus(
            rankwise(&["init", file.to_str().unwrap(), "--overwrite"]),
            &[("STANDIN_GPUS", gpus), ("STANDIN_CAPABILITY", capability)],
        );
        assert!(ended.status.success(), "{}", ended.stderr);
        assert_eq!(ended.stdout.contains("the settings are for the CPU"), capability == "75");
        let rankwise::Config { cluster, train, .. } = rankwise::Config::from_file(&file).unwrap();
        assert_eq!(
            format!(
                "{} {:?} {:?} {:?} {}",
                cluster.world_size,
                cluster.device,
                cluster.backend,
                train.precision,
                train.global_batch
            ),
            expected
        );
    }
}

#[test]
#[ignore = "it downloads a model and needs 6 GiB, so scripts/check_release.sh runs it"]
fn a_bf16_step_of_smollm2_agrees_with_the_cpus() {
    let step = |device: &str| {
        let mut command = rankwise(&[
            "train",
            concat!(env!("CARGO_MANIFEST_DIR"), "/config/smollm2.toml"),
            "--json",
        ]);
        let settings = "cluster.world_size=1 train.global_batch=1 train.seq_len=24 train.steps=1 train.output=none train.precision=bf16";
        command.args(settings.split(' ').chain([device]).map(|setting| format!("--set={setting}")));
        figures(&on_gpus(command, &[]))
    };
    assert_close_in_bf16(&step(CUDA), &step("cluster.device=host"));
}
