//! `train.reproducible`: the same bits on any data-parallel layout.

use rankwise::train::Step;

use crate::support::assert_says;
use crate::support::training::{assert_close, expected, figures, train_with};
use crate::tensor::spelled;
use crate::zero::PLACEMENTS;

/// All that a run reports and saves, but its speed.
#[derive(PartialEq)]
struct Run {
    figures: Vec<[f64; 2]>,
    eval_losses: Vec<Option<f64>>,
    weights: Vec<u8>,
}

fn run_in(output: &tempfile::TempDir, settings: &str) -> Run {
    let own = format!("train.reproducible=true train.output={}", output.path().display());
    let steps = train_with(&format!("train.steps=3 {} {own}", spelled(settings))).unwrap();
    let file = ["model.safetensors", "adapter_model.safetensors"].map(|it| output.path().join(it));
    Run {
        figures: figures(&steps),
        eval_losses: steps.iter().map(|step: &Step| step.eval_loss).collect(),
        weights: file.iter().find_map(|it| std::fs::read(it).ok()).unwrap(),
    }
}

fn run(settings: &str) -> Run {
    run_in(&tempfile::tempdir().unwrap(), settings)
}

#[track_caller]
fn assert_alike(settings: &str, layouts: &[&str]) {
    let first = run(&format!("{settings} {}", layouts[0]));
    for layout in &layouts[1..] {
        let other = run(&format!("{settings} {layout}"));
        assert_eq!(other.figures, first.figures, "{settings} {layout}");
        assert!(other == first, "{settings} {layout}");
    }
}

#[test]
fn one_to_seven_ranks_at_every_stage_export_the_same_bytes() {
    let alone = run("ranks=1");
    assert_close(&alone.figures, &expected("expected.json", "clipped")[..3], 2e-5);
    for (ranks, stage) in (1..=7).flat_map(|ranks| (0..4).map(move |stage| (ranks, stage))) {
        let other = run(&format!("ranks={ranks} zero.stage={stage} zero.keep_whole=256"));
        assert!(other == alone, "{ranks} ranks, stage {stage}: {:?}", other.figures);
    }
    // Or else the comparison would show nothing.
    assert!(run("ranks=1 train.micro_batch=2").weights != alone.weights);
}

#[test]
fn tiers_replicas_threads_and_transports_change_no_bit() {
    let [_, cpu, disk, _] = PLACEMENTS;
    let layouts = [
        "ranks=1",
        "ranks=2 train.threads=3 cluster.backend=tcp cluster.shared_memory=false",
        &format!("ranks=1 {disk}"),
        &format!("ranks=3 {cpu}"),
        "ranks=2 zero.stage=1 offload.optimizer=cpu collective.communication=ring",
        &format!("ranks=5 zero.stage=3 zero.keep_whole=0 {disk}"),
        &format!("ranks=6 zero.stage=3 zero.keep_whole=0 zero.shard_size=2 {cpu}"),
        "ranks=6 zero.stage=2 zero.shard_size=3",
        "ranks=3 zero.stage=3 zero.shard_size=1",
    ];
    assert_alike("train.micro_batch=5 data.eval_fraction=0.2", &layouts);
}

#[test]
fn bf16_dropout_short_batches_and_meshes_keep_their_bits_too() {
    let layouts = ["ranks=1", "ranks=3 zero.stage=3 zero.keep_whole=0", "ranks=4"];
    assert_alike("train.precision=bf16", &layouts);
    assert_alike("lora.rank=2 lora.dropout=0.3 train.micro_batch=2", &layouts);
    // The second step has six rows.
    assert_alike("train.epochs=1 train.global_batch=90 train.micro_batch=20", &layouts);
    assert_alike(
        "tp=2 sp=true train.micro_batch=3",
        &["ranks=2", "ranks=4", "ranks=6 zero.stage=3"],
    );
}

#[test]
fn a_run_that_changes_its_layout_at_each_resume_ends_as_one_that_ran_through() {
    let output = tempfile::tempdir().unwrap();
    let layouts = ["ranks=4 zero.stage=3", "ranks=3", "ranks=2 zero.stage=1"];
    let runs = (1..).zip(layouts).map(|(steps, layout)| {
        run_in(&output, &format!("train.resume=auto train.steps={steps} {layout}"))
    });
    assert!(Vec::from_iter(runs)[2].weights == run("ranks=1").weights);
}

#[test]
fn the_least_budget_of_the_plan_is_enough() {
    let plain = run("ranks=1");
    for layout in
        ["ranks=1", "ranks=3", "ranks=3 zero.stage=1", "ranks=4 zero.stage=3 zero.shard_size=2"]
    {
        for tiers in &PLACEMENTS[..2] {
            let settings = spelled(&format!("{layout} {tiers} train.reproducible=true"));
            let said = train_with(&format!("{settings} offload.device_budget=1")).unwrap_err();
            let said = said.to_string();
            let least = said.split("a rank needs ").nth(1).unwrap().split(' ').next().unwrap();
            assert!(
                run(&format!("{settings} offload.device_budget={least}")) == plain,
                "{settings}"
            );
        }
    }
}

#[test]
fn what_would_break_the_promise_is_refused_by_name() {
    for (setting, said) in [
        ("sync.compressor=horovod", "[sync]"),
        ("sync.builder=ps", "[sync]"),
        #[cfg(feature = "cuda")]
        ("cluster.backend=nccl tensor_parallel.tp_size=2", "collective.reproducible"),
    ] {
        let error = train_with(&format!("train.reproducible=true {setting}")).unwrap_err();
        assert_says(error, &["train.reproducible", said]);
    }
}
