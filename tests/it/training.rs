//! Training against PyTorch's figures.

use crate::support::assert_says;
use crate::support::training::{assert_close, expected, figures, train};

const TOLERANCE: f64 = 2e-5;

#[test]
fn tiny_llama_matches_pytorch_on_one_to_four_ranks() {
    for ranks in (1..=4).map(|ranks| format!("cluster.world_size={ranks}")) {
        for (run, overrides) in [
            ("clipped", vec![]),
            ("unclipped", vec!["optimizer.clip_norm=0"]),
            ("clipped", vec!["train.micro_batch=1", "collective.bytes_per_pack=5000"]),
            (
                "clipped",
                vec!["train.micro_batch=2", "train.threads=2", "collective.communication=ring"],
            ),
        ] {
            let steps = train(&[&[ranks.as_str()], overrides.as_slice()].concat()).unwrap();
            assert_close(&figures(&steps), &expected("expected.json", run), TOLERANCE);
        }
    }
}

#[test]
fn sgd_with_momentum_and_a_schedule_matches_pytorch() {
    let steps = train(&[
        "optimizer.kind=sgd",
        "optimizer.lr=0.2",
        "optimizer.momentum=0.9",
        "optimizer.warmup_steps=3",
        "optimizer.schedule=cosine",
        "train.steps=11",
    ]);
    assert_close(&figures(&steps.unwrap()), &expected("expected-sgd.json", "sgd"), TOLERANCE);
}

#[test]
fn bucket_sizes_do_not_change_the_bits() {
    let run = |pack| figures(&train(&["cluster.world_size=3", pack]).unwrap());
    assert_eq!(run("collective.bytes_per_pack=0"), run("collective.bytes_per_pack=1GiB"));
}

#[test]
fn shuffled_rows_follow_the_seed_and_not_the_world_size() {
    let run = |ranks, seed| {
        figures(&train(&["data.shuffle=true", "train.global_batch=3", ranks, seed]).unwrap())
    };
    let one = run("cluster.world_size=1", "train.seed=1");
    // Two of these ranks have no row in any step.
    assert_close(&run("cluster.world_size=5", "train.seed=1"), &one, TOLERANCE);
    assert_ne!(run("cluster.world_size=1", "train.seed=2"), one);
}

#[test]
fn an_export_holds_the_trained_weights_and_replaces_nothing_unasked() {
    let folder = tempfile::tempdir().unwrap();
    let [output, model] =
        ["train.output", "model.path"].map(|key| format!("{key}={}", folder.path().display()));
    // The data has eight batches, so the ninth step sees the first one again.
    let ninth = figures(&train(&["train.steps=9"]).unwrap())[8];
    train(&[&output]).unwrap();
    assert_eq!(figures(&train(&[&model, "train.steps=1"]).unwrap()), [ninth]);

    assert_says(train(&[&output]).unwrap_err(), &["train.overwrite"]);
    let stale = folder.path().join("chat_template.jinja");
    std::fs::write(&stale, "of the replaced model").unwrap();
    train(&[&model, &output, "train.overwrite=true"]).unwrap();
    assert!(!stale.exists());
    assert!(figures(&train(&[&model, "train.steps=1"]).unwrap())[0][0] < ninth[0]);
}

#[test]
fn a_run_that_diverges_stops_with_an_error() {
    let error = train(&["optimizer.kind=sgd", "optimizer.lr=1e30"]).unwrap_err();
    assert_says(error, &["diverged in step"]);
}
