//! tiny-llama by each strategy, against PyTorch.

use rankwise::config::Loader;
use rankwise::sim::{Fault, Simulation};
use rankwise::train::{Preview, Result, Step, Trainer};
use rankwise::{Config, Session};

use super::data;
use super::strategies::REFERENCES;
use crate::support::training::{assert_close, expected, figures, tiny_llama, train};
use crate::support::{in_time, over_tcp, with_config};

const FOUR: &str = "cluster.world_size=4";

fn file(name: &str) -> String {
    format!("sync.strategy={}", data(&format!("autodist/{name}.pb")).display())
}

fn settings(overrides: &[&str]) -> Config {
    let loader = Loader::new().file(tiny_llama().join("train.toml")).unwrap();
    overrides.iter().try_fold(loader, |loader, set| loader.set(set)).unwrap().load().unwrap()
}

fn steps(trainer: &mut Trainer) -> Result<Vec<Step>> {
    std::iter::from_fn(|| trainer.step().transpose()).collect()
}

#[test]
fn each_lockstep_file_matches_pytorch() {
    for (name, _) in
        REFERENCES.into_iter().filter(|(name, _)| !["ps-async", "ps-stale-3"].contains(name))
    {
        let tolerance = if name.ends_with("-ef") { 1e-2 } else { 2e-5 };
        let steps = train(&[FOUR, &file(name)]).unwrap();
        assert_close(&figures(&steps), &expected("expected.json", "clipped"), tolerance);
    }
    let steps = train(&[FOUR, "sync.compressor=horovod"]).unwrap();
    assert_close(&figures(&steps), &expected("expected.json", "clipped"), 1e-2);
}

#[test]
fn one_stale_or_asynchronous_worker_matches_pytorch() {
    for mode in ["sync.staleness=3", "sync.sync=false"] {
        for (run, clip) in
            [("unclipped", "optimizer.clip_norm=0"), ("clipped", "optimizer.clip_norm=1")]
        {
            let steps = train(&["cluster.world_size=1", "sync.builder=partitioned-ps", mode, clip])
                .unwrap();
            assert_close(&figures(&steps), &expected("expected.json", run), 2e-5);
        }
    }
}

#[test]
fn four_stale_or_asynchronous_workers_lower_the_loss() {
    let untrained = expected("expected.json", "unclipped")[0][0];
    for name in ["ps-stale-3", "ps-async"] {
        let folder = tempfile::tempdir().unwrap();
        let [output, model] =
            ["train.output", "model.path"].map(|key| format!("{key}={}", folder.path().display()));
        let config = settings(&[FOUR, &file(name), &output]);
        with_config(config.clone(), move |session| {
            let mut trainer = Trainer::new(&session, &config).unwrap();
            assert_eq!(steps(&mut trainer).unwrap().len(), 8);
            trainer.save().unwrap();
        });
        let trained = train(&[&model, "train.steps=1"]).unwrap()[0].loss;
        assert!(trained < untrained - 0.3, "{name}: from {untrained} to {trained}");
    }
}

#[test]
fn rank_zero_has_a_loss_to_report_when_rows_are_few_and_it_waits_for_nobody() {
    let config = settings(&[FOUR, &file("ps-async"), "train.global_batch=1"]);
    let by_rank = with_config(config.clone(), move |session| {
        steps(&mut Trainer::new(&session, &config).unwrap()).unwrap()
    });
    assert!(by_rank[0].iter().all(|step| step.loss > 1.0 && step.grad_norm > 0.0));
}

#[test]
fn an_untied_embedding_travels_as_rows_and_ranks_may_have_no_tokens() {
    let fresh = [
        "model.path=none",
        "model.hidden_size=16",
        "model.num_hidden_layers=1",
        "model.num_attention_heads=2",
        "model.tie_word_embeddings=false",
        "train.global_batch=3",
        "optimizer.clip_norm=0",
        FOUR,
    ];
    let losses = |more: &[&str]| {
        Vec::from_iter(train(&[&fresh, more].concat()).unwrap().iter().map(|it| it.loss))
    };
    let dense = losses(&[]);
    for builder in ["all-reduce", "parallax", "uneven-partitioned-ps"] {
        let servers =
            if builder == "all-reduce" { "sync.servers=[]" } else { "sync.servers=[3, 1]" };
        assert_eq!(losses(&[&format!("sync.builder={builder}"), servers]), dense, "{builder}");
    }
}

/// What each rank's links sent and received in one step, and what the overview says that they will.
fn bytes_of_a_step(overrides: &[&str]) -> [Vec<[u64; 2]>; 2] {
    let config = over_tcp(settings(&[&[FOUR], overrides].concat()));
    let planned = Preview::new(&config).unwrap().overview.ranks;
    let measured = with_config(config.clone(), move |session| {
        let mut trainer = Trainer::new(&session, &config).unwrap();
        let so_far = |session: &Session| {
            session.world().blocking().barrier().unwrap();
            let stats = session.stats().wait().unwrap().total();
            session.world().blocking().barrier().unwrap();
            stats.rows().fold([0; 2], |[sent, received], (.., it)| {
                [sent + it.sent_bytes, received + it.received_bytes]
            })
        };
        let before = so_far(&session);
        trainer.step().unwrap();
        let after = so_far(&session);
        steps(&mut trainer).unwrap();
        [after[0] - before[0], after[1] - before[1]]
    });
    [measured, planned.iter().map(|rank| [rank.sent, rank.received]).collect()]
}

#[test]
fn compression_halves_the_bytes_and_the_overview_foretells_them() {
    let runs = [
        "sync.compressor=none",
        "sync.compressor=horovod",
        "sync.compressor=horovod-ef",
        &file("ps-load-balancing"),
    ];
    let runs = runs.map(|set| bytes_of_a_step(&[set]));
    for [measured, planned] in &runs {
        let mut pairs = measured.as_flattened().iter().zip(planned.as_flattened());
        assert!(
            pairs.all(|(&measured, &planned)| measured.abs_diff(planned) * 50 < planned),
            "{measured:?} {planned:?}"
        );
    }
    let [plain, halved, fed_back, _] =
        runs.map(|[measured, _]| measured.as_flattened().iter().sum::<u64>() as f64);
    assert!(
        [halved, fed_back].iter().all(|bytes| (0.495..0.51).contains(&(bytes / plain))),
        "{halved} of {plain}"
    );
}

#[test]
fn asynchronous_training_outlives_a_worker_and_saves() {
    let folder = tempfile::tempdir().unwrap();
    let config = settings(&[
        FOUR,
        &file("ps-async"),
        "train.checkpoint_every=7",
        &format!("train.output={}", folder.path().display()),
    ]);
    let simulation = Simulation::from_config(&config).fault(Fault::crash(2).at_call(150));
    let body = move |session: Session| {
        let mut trainer = Trainer::new(&session, &config).unwrap();
        steps(&mut trainer).and_then(|_| trainer.save()).unwrap();
        trainer.parameters().store().replica().unwrap().lost_workers()[0].0
    };
    let report = in_time(move || simulation.run_blocking(body)).unwrap();
    assert!(report.results().map(|(_, lost)| *lost).eq([2; 3]));
    assert!(folder.path().join("model.safetensors").exists());
}

#[cfg(feature = "cli")]
#[test]
fn the_program_builds_shows_and_trains_by_a_strategy() {
    use super::strategies::{REPLICAS, reference};
    use crate::cli::{RANKWISE, json_lines, run};
    use crate::support::assert_says;
    use crate::support::training::json_figures;

    let folder = tempfile::tempdir().unwrap();
    for name in ["built.pb", "built.toml"] {
        let path = folder.path().join(name).display().to_string();
        let replicas = format!("sync.{REPLICAS}");
        let build = [
            "strategy",
            "build",
            "train.toml",
            "--set",
            FOUR,
            "--set=sync.builder=partitioned-ps",
            "--set",
            &replicas,
            "-o",
            &path,
        ];
        assert_says(run(&build).stdout, &["20 variables on 4 ranks"]);
        let built = rankwise::sync::Strategy::from_file(&path).unwrap();
        assert!(built.node_config == reference("partitioned-ps").node_config);
        assert_says(run(&build).stderr, &["--overwrite"]);

        let shown = run(&["strategy", "show", "train.toml", &path, "--set", FOUR]).stdout;
        assert_says(
            shown,
            &[
                "model.embed_tokens.weight",
                "126 parts: server on rank 0; 125 parts: server on rank 2",
                "KiB",
            ],
        );
        let strategy = format!("sync.strategy={path}");
        assert_says(
            run(&["train", "train.toml", "--set", &strategy]).stderr,
            &[name, "4 replicas", "world size is 2"],
        );
        let lines = json_lines(&run(&[
            "run",
            "-n",
            "4",
            "--",
            RANKWISE,
            "train",
            "train.toml",
            "--json",
            "--set",
            &strategy,
        ]));
        assert_close(&json_figures(&lines[..8]), &expected("expected.json", "clipped"), 2e-5);
    }
}
