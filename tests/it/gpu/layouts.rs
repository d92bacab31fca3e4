//! Every stage, tier and mesh on NCCL, with streams that run late, against PyTorch.

use super::on_gpus;
use super::training::{figures, train};
use crate::parallel::family;
use crate::support::training::{assert_close, assert_close_in_bf16, expected};
use crate::tensor::spelled;

const STEPS: usize = 3;
const TIERS: [&str; 5] = [
    "",
    "offload.params=cpu offload.grads=cpu offload.optimizer=cpu",
    "offload.params=disk offload.grads=disk offload.optimizer=disk",
    "offload.optimizer=cpu offload.grads=disk",
    "offload.params=cpu",
];
const PRECISIONS: [&str; 2] = ["f32", "bf16"];

fn run(layout: &str) -> Vec<[f64; 2]> {
    let command = train(&spelled(&format!("cluster.backend=nccl train.steps={STEPS} {layout}")));
    let ended = on_gpus(command, &[("STANDIN_GPUS", "6"), ("STANDIN_LATE", "1")]);
    assert!(ended.status.success(), "{layout}: {}", ended.stderr);
    figures(&ended)
}

/// Compares a run with PyTorch's of that name, and gives the bits of its losses.
fn check(layout: &str, precision: &str, reference: &str) -> Vec<u64> {
    println!("{layout} in {precision}");
    let steps = run(&format!("{layout} train.precision={precision}"));
    let expected = &expected("expected.json", reference)[..STEPS];
    match precision {
        "f32" => assert_close(&steps, expected, 2e-5),
        _ => assert_close_in_bf16(&steps, expected),
    }
    steps.iter().map(|[loss, _]| loss.to_bits()).collect()
}

/// Checks that each stage and tier on so many ranks has the losses of plain replicas.
fn check_shards(
    ranks: usize,
    precision: &str,
    layouts: impl Iterator<Item = (usize, &'static str)>,
) {
    let losses = |layout: &str| {
        let exact = "collective.reproducible=true optimizer.clip_norm=0";
        check(&format!("ranks={ranks} {exact} {layout}"), precision, "unclipped")
    };
    let plain = losses("");
    for (stage, tiers) in layouts {
        assert_eq!(
            losses(&format!("zero.stage={stage} {tiers}")),
            plain,
            "{ranks}, {stage}, {tiers}"
        );
    }
}

/// Each stage meets each tier on some number of ranks.
#[test]
fn stages_and_tiers_match_pytorch_and_have_the_same_losses() {
    for ranks in 1..=4 {
        let layouts = (0..4).map(|stage| (stage, TIERS[(stage + ranks) % TIERS.len()]));
        check_shards(ranks, PRECISIONS[ranks / 2 % 2], layouts);
    }
}

#[test]
fn meshes_match_pytorch() {
    let sharded = format!("ranks=4 tp=2 zero.stage=3 {}", TIERS[1]);
    for (number, layout) in [
        "ranks=2 tp=2 level=0",
        "ranks=2 tp=2 sp=true level=3",
        "ranks=3 tp=3 sp=true level=2",
        "ranks=3 tp=3 overlap=false",
        &format!("{sharded} sp=true level=3 offload.activations=disk"),
        &format!("{sharded} train.micro_batch=2"),
        "ranks=4 zero.stage=3 zero.shard_size=2 zero.keep_whole=0 train.micro_batch=2",
    ]
    .into_iter()
    .enumerate()
    {
        check(layout, PRECISIONS[number % 2], "clipped");
    }
}

#[test]
fn context_and_pipeline_parallelism_match_pytorch() {
    let sharded = format!("zero.stage=3 zero.keep_whole=0 {}", TIERS[1]);
    for (layout, precision) in [
        ("ranks=3 cp=3 method=ring", "f32"),
        ("ranks=2 cp=2 method=ulysses level=2", "f32"),
        ("ranks=3 pp=3 train.micro_batch=4", "f32"),
        (&format!("ranks=4 pp=2 schedule=interleaved train.micro_batch=2 {sharded}"), "f32"),
        ("ranks=4 pp=2 cp=2 method=ring train.micro_batch=6 zero.stage=1", "bf16"),
        ("ranks=4 pp=2 tp=2 sp=true train.micro_batch=4 schedule=interleaved", "f32"),
    ] {
        check(layout, precision, "clipped");
    }
    let windowed =
        run(&format!("{} train.steps={STEPS} ranks=2 cp=2 method=ring", family("mistral")));
    assert_close(&windowed, &expected("../families/expected.json", "mistral")[..STEPS], 2e-5);
}

#[test]
fn a_reproducible_run_exports_the_same_bytes_on_any_number_of_gpus() {
    let export = |layout: &str| {
        let output = tempfile::tempdir().unwrap();
        let own = format!(
            "train.reproducible=true train.micro_batch=3 train.output={}",
            output.path().display()
        );
        let losses = check(&format!("{own} {layout}"), "f32", "clipped");
        (losses, std::fs::read(output.path().join("model.safetensors")).unwrap())
    };
    let alone = export("ranks=1");
    for layout in [
        "ranks=2 train.checkpoint_every=1 train.async_save=true",
        &format!("ranks=3 zero.stage=3 zero.keep_whole=256 {}", TIERS[1]),
        "ranks=4 zero.stage=2 zero.shard_size=2",
    ] {
        assert!(export(layout) == alone, "{layout}");
    }
}

#[test]
#[ignore = "it takes many minutes, so scripts/check_release.sh runs it"]
fn every_layout_on_the_stand_ins_matches_pytorch() {
    for precision in PRECISIONS {
        for ranks in 1..=4 {
            check_shards(
                ranks,
                precision,
                (0..4).flat_map(|stage| TIERS.map(|tiers| (stage, tiers))),
            );
        }
        for (sp, level) in [false, true].into_iter().flat_map(|sp| (0..4).map(move |it| (sp, it))) {
            let sharded = format!("ranks=4 tp=2 zero.stage=3 {}", TIERS[1 + level]);
            for mesh in ["ranks=2 tp=2", "ranks=3 tp=3", &sharded] {
                check(&format!("{mesh} sp={sp} level={level}"), precision, "clipped");
            }
        }
    }
}

#[test]
fn compressors_servers_and_narrow_weights_give_the_figures_of_the_cpu() {
    for (layout, tolerance) in [
        ("ranks=4 tp=2 sp=true sync.compressor=horovod-ef", 1e-3),
        ("ranks=4 tp=2 sync.builder=partitioned-ps sync.servers=[0,1]", 2e-5),
        ("sync.builder=parallax", 2e-5),
        ("zero.stage=3 zero.param_dtype=f16", 1e-3),
        ("zero.stage=2 zero.param_dtype=bf16 offload.optimizer=cpu", 1e-2),
    ] {
        let on_cpu = super::training::on_cpu(&spelled(&format!("train.steps={STEPS} {layout}")));
        assert_close(&run(layout), &on_cpu, tolerance);
    }
}

#[test]
fn chunks_of_offloaded_state_are_saved_and_resumed_between_evaluations() {
    let (output, held_out) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let rows = crate::finetune::batch_file(&held_out, 0);
    let evaluated = format!("data.eval_path={} train.eval_every=2", rows.display());
    let saved = format!("train.output={} train.resume=auto", output.path().display());
    let on_cpu = |layout: &str| super::training::on_cpu(&spelled(layout));
    let steps = [
        run(&format!("{saved} {evaluated} zero.stage=3 offload.optimizer=disk")),
        run(&format!(
            "{saved} train.steps=5 ranks=3 zero.stage=1 offload.optimizer=cpu offload.params=cpu"
        )),
        run(&format!("{saved} {evaluated} train.steps=7 zero.stage=2 offload.params=disk")),
        on_cpu(&saved),
    ];
    assert_close(&steps.concat(), &expected("expected.json", "clipped"), 2e-5);
}

/// Ranks with no rows, 9 tokens on 2 ranks, 7 heads on 4, and a vocabulary of 7 on 3.
#[test]
fn uneven_shares_give_the_figures_of_one_rank() {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("ids.jsonl");
    std::fs::write(&data, "{\"input_ids\": [1, 6, 0, 3, 3, 5, 2, 4, 6, 1]}\n".repeat(2 * STEPS))
        .unwrap();
    let model = format!(
        "model.path=none model.hidden_size=56 model.num_hidden_layers=1 model.num_attention_heads=7 \
         model.vocab_size=7 model.tie_word_embeddings=false train.global_batch=2 train.micro_batch=1 data.path={}",
        data.display()
    );
    let whole = super::training::on_cpu(&spelled(&format!("{model} train.steps={STEPS} ranks=1")));
    for layout in [
        "ranks=2 tp=2 sp=true",
        "ranks=4 tp=4",
        "ranks=3 tp=3 sp=true",
        "ranks=3",
        "ranks=3 zero.stage=3 offload.grads=cpu",
    ] {
        assert_close(&run(&format!("{model} {layout}")), &whole, 2e-5);
    }
}
