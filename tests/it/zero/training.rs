//! tiny-llama at every stage and placement, against PyTorch.

use super::PLACEMENTS;
use crate::support::assert_says;
use crate::support::training::{assert_close, expected, figures, train_with as train};

#[test]
fn every_stage_and_placement_matches_pytorch_and_has_the_same_losses() {
    for ranks in (1..=4).map(|ranks| format!("cluster.world_size={ranks}")) {
        let losses = |layout: &str| {
            let steps =
                figures(&train(&format!("{ranks} optimizer.clip_norm=0 {layout}")).unwrap());
            assert_close(&steps, &expected("expected.json", "unclipped"), 2e-5);
            Vec::from_iter(steps.iter().map(|[loss, _]| loss.to_bits()))
        };
        let plain = losses("");
        for layout in
            (0..4).flat_map(|stage| PLACEMENTS.map(|it| format!("zero.stage={stage} {it}")))
        {
            assert_eq!(losses(&layout), plain, "{ranks} {layout}");
            let steps = train(&format!("{ranks} train.micro_batch=2 {layout}")).unwrap();
            assert_close(&figures(&steps), &expected("expected.json", "clipped"), 2e-5);
        }
    }
}

#[test]
fn groups_of_shards_match_pytorch_and_resume_on_other_layouts() {
    let run = |layout: &str| figures(&train(layout).unwrap());
    let losses = |layout: &str| {
        let steps = run(&format!("cluster.world_size=4 optimizer.clip_norm=0 {layout}"));
        Vec::from_iter(steps.iter().map(|[loss, _]| loss.to_bits()))
    };
    let (plain, expected) = (losses(""), expected("expected.json", "clipped"));
    for (stage, size) in [(1, 2), (2, 2), (3, 2), (3, 1)] {
        assert_eq!(losses(&format!("zero.stage={stage} zero.shard_size={size}")), plain);
    }
    let folder = tempfile::tempdir().unwrap();
    let saved = format!(
        "zero.stage=3 train.micro_batch=1 train.resume=auto train.output={}",
        folder.path().display()
    );
    let layouts = [
        "train.steps=3 cluster.world_size=6 zero.shard_size=3 offload.optimizer=disk",
        "train.steps=6 cluster.world_size=8 zero.shard_size=2 tensor_parallel.tp_size=2",
        "cluster.world_size=3",
    ];
    assert_close(
        &layouts.map(|layout| run(&format!("{saved} {layout}"))).concat(),
        &expected,
        2e-5,
    );
    assert_says(
        train("cluster.world_size=3 zero.stage=3 zero.shard_size=2").unwrap_err(),
        &["zero.shard_size", "the 3 ranks"],
    );
    assert_says(train("zero.shard_size=2").unwrap_err(), &["zero.shard_size", "zero.stage 0"]);
}

#[test]
fn ranks_may_have_fewer_micro_batches_than_others_or_none() {
    let fresh = "model.path=none model.hidden_size=48 model.num_hidden_layers=1 model.num_attention_heads=2 \
                 model.tie_word_embeddings=false train.micro_batch=1 train.threads=2";
    for (batch, stage) in [(2, 3), (4, 3), (4, 2), (2, 1)] {
        let run = |layout: &str| {
            figures(&train(&format!("{fresh} train.global_batch={batch} {layout}")).unwrap())
        };
        assert_close(
            &run(&format!("cluster.world_size=3 zero.stage={stage}")),
            &run("cluster.world_size=1"),
            2e-5,
        );
    }
}

#[test]
fn narrow_weights_stay_close_and_a_run_whose_weights_overflow_stops() {
    for (dtype, tolerance) in [("bf16", 2e-2), ("f16", 2e-3)] {
        let run = |stage| {
            figures(
                &train(&format!(
                    "zero.param_dtype={dtype} zero.stage={stage} optimizer.clip_norm=0"
                ))
                .unwrap(),
            )
        };
        assert_close(&run(3), &expected("expected.json", "unclipped"), tolerance);
        assert!(run(3).iter().zip(run(1)).all(|(one, other)| one[0] == other[0]));
    }
    let overflowed = train("zero.param_dtype=f16 zero.stage=3 optimizer.kind=sgd optimizer.lr=1e9");
    assert_says(overflowed.unwrap_err(), &["diverged in step 2"]);
}

#[test]
fn a_run_resumes_on_other_ranks_and_with_the_same_bits_on_its_own() {
    let own = "cluster.world_size=3 zero.stage=3 offload.optimizer=disk";
    for shuffle in ["data.shuffle=false", "data.shuffle=true train.global_batch=31"] {
        let folder = tempfile::tempdir().unwrap();
        let (folder, whole) =
            (folder.path().display(), figures(&train(&format!("{own} {shuffle}")).unwrap()));
        train(&format!(
            "{own} {shuffle} train.steps=4 train.checkpoint_every=3 train.output={folder}"
        ))
        .unwrap();
        let resumed = |layout: &str| {
            figures(&train(&format!("{layout} {shuffle} train.resume={folder}")).unwrap())
        };
        assert_eq!(resumed(own), whole[4..]);
        for layout in [
            "cluster.world_size=2 zero.stage=1",
            "cluster.world_size=4 zero.stage=2 offload.grads=cpu",
            "sync.builder=partitioned-ps",
        ] {
            assert_close(&resumed(layout), &whole[4..], 2e-5);
        }
    }
}

#[test]
fn an_earlier_run_is_replaced_only_by_going_on_from_it_or_when_asked() {
    let folder = tempfile::tempdir().unwrap();
    let run = |more: &str| {
        train(&format!(
            "zero.stage=3 train.checkpoint_every=2 train.output={} {more}",
            folder.path().display()
        ))
    };
    assert_says(
        run(&format!("train.resume={}", folder.path().display())).unwrap_err(),
        &["train.resume", "no checkpoint"],
    );
    assert_eq!(run("train.steps=5 train.resume=auto").unwrap().len(), 5);
    assert_says(run("").unwrap_err(), &["has checkpoints", "train.overwrite"]);
    assert_says(run("train.resume=auto train.steps=4").unwrap_err(), &["train.steps", "step 5"]);
    assert_eq!(run("train.resume=auto").unwrap()[0].step, 6);
    assert_eq!(run("train.resume=auto").unwrap(), []);
    assert_eq!(std::fs::read_dir(folder.path().join("checkpoints")).unwrap().count(), 2);

    // The data has eight batches, so the ninth step sees the first one again.
    let exported = train(&format!("model.path={} train.steps=1", folder.path().display())).unwrap();
    assert_close(&figures(&exported), &figures(&train("train.steps=9").unwrap())[8..], 2e-5);

    // The newest checkpoint is always that of the model beside it.
    assert_eq!(
        run("train.resume=auto train.checkpoint_every=none train.steps=9").unwrap().len(),
        1
    );
    assert_says(run("train.resume=auto").unwrap_err(), &["step 9"]);
    assert_eq!(run("train.overwrite=true train.checkpoint_every=none").unwrap().len(), 8);
    assert_says(run("train.resume=auto").unwrap_err(), &["model.safetensors", "train.overwrite"]);

    let held = std::fs::File::open(folder.path().join(".rankwise.lock")).unwrap();
    held.lock().unwrap();
    assert_says(run("train.overwrite=true").unwrap_err(), &["another run is using it"]);
}

#[test]
fn a_run_that_cannot_fit_names_the_setting_to_change() {
    let huge = "model.path=none model.hidden_size=65536 model.num_hidden_layers=200 model.num_attention_heads=64";
    for (more, key) in [
        (huge.to_owned(), "zero.stage"),
        (format!("{huge} zero.stage=3"), "offload.optimizer"),
        (format!("{huge} zero.stage=3 offload.optimizer=disk"), "offload.grads"),
        (format!("{huge} sync.builder=ps"), "sync"),
        ("train.global_batch=16000000".to_owned(), "train.micro_batch"),
        ("zero.stage=3 offload.device_budget=1KiB".to_owned(), "offload.device_budget"),
    ] {
        let error = train(&more).unwrap_err().to_string();
        assert!(error.starts_with(key) || error.contains(&format!("aborted: {key}")), "{error}");
    }
}
