//! `rankwise sim`.

use serde_json::{Value, json};

use crate::cli::{json_lines, run};
use crate::support::assert_says;

const FAULTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/faults.toml");

fn sim(arguments: &[&str]) -> Value {
    json_lines(&run(&[&["sim", "--json"], arguments].concat())).remove(0)
}

#[test]
fn separate_runs_of_a_seed_have_one_digest() {
    let [first, again, other] = ["7", "7", "8"].map(|seed| sim(&[FAULTS, "--seed", seed]));
    assert_eq!(first, again);
    assert_ne!(first["digest"], other["digest"]);
}

#[test]
fn hundreds_of_seeds_with_random_faults_keep_every_promise() {
    let sweep = sim(&[FAULTS, "--seeds", "400", "--ranks", "2,3,4,5,7,9,12"]);
    assert_eq!((&sweep["seeds"], &sweep["failures"]), (&json!(400), &json!([])));
    for count in ["regroups", "finished", "gave_up", "crashed", "paused"] {
        assert!(sweep[count].as_u64().unwrap() > 40, "{sweep}");
    }
}

#[test]
fn hundreds_of_seeds_with_restarts_joins_and_leaves_keep_every_promise() {
    let settings = concat!(env!("CARGO_MANIFEST_DIR"), "/config/membership.toml");
    let sweep = sim(&[settings, "--membership", "--seeds", "300", "--ranks", "1,2,3,4,5,7"]);
    assert_eq!((&sweep["seeds"], &sweep["failures"]), (&json!(300), &json!([])));
    for count in ["regroups", "joined", "finished", "gave_up", "crashed"] {
        assert!(sweep[count].as_u64().unwrap() > 40, "{sweep}");
    }
}

#[test]
fn it_tells_each_ranks_story() {
    let told =
        run(&["sim", "--stats", "--set", "sim.faults=[{kind='crash', rank=3, call=4}]"]).stdout;
    let parts =
        ["crash rank 3", "finished 16 steps", "regrouped as ranks 0, 1, 2", "rank 3: crashed"];
    assert_says(&told, &parts);
    assert_says(&told, &["virtual time", "digest ", "p99"]);
}

#[test]
fn a_broken_promise_fails_it_and_gives_the_seed() {
    let stuck = ["--set=sim.time_limit=1s", "--set=sim.faults=[{kind='pause', rank=0, call=1}]"];
    for how in [&["sim", "--seed=9"][..], &["sim", "--seed=9", "--seeds=2"]] {
        let ended = run(&[how, &stuck].concat());
        assert!(!ended.status.success());
        assert_says(ended.stdout + &ended.stderr, &["BROKEN", "had not returned", "--seed 9"]);
    }
}

#[test]
fn it_estimates_an_all_reduce_for_both_families() {
    let estimate = sim(&["--estimate", "1GB", "--ranks", "64", "--bandwidth", "10 Gbps"]);
    let bound = 2.0 * 63.0 / 64.0 * 0.8;
    for key in ["bound_seconds", "auto_seconds", "ring_seconds"] {
        assert!((0.999..1.05).contains(&(estimate[key].as_f64().unwrap() / bound)), "{estimate}");
    }
}

#[test]
fn it_predicts_a_training_step_from_the_rates_of_a_gpu() {
    let data = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    std::fs::write(&data, format!("{}\n", json!({"input_ids": Vec::from_iter(0..23)})).repeat(36))
        .unwrap();
    let seconds = |rates: &str| {
        let mut command =
            crate::cli::rankwise(&["sim", "train.toml", "--train", "--json", "--ranks=1"]);
        command.args(
            ["cluster.device=cuda"]
                .into_iter()
                .chain(rates.split(' '))
                .map(|it| format!("--set={it}")),
        );
        command.arg(format!("--set=data.path={}", data.path().display()));
        let ended = crate::support::processes::Process::start(&mut command).end();
        json_lines(&ended)[0]["step_seconds"].as_f64().unwrap()
    };
    // 12 rows of 22 tokens. Each has six operations for each weight of a matrix, and attention has seven
    // products of half a square for each of two layers.
    let weights = 2 * (2 * 48 * 48 + 2 * 24 * 48 + 3 * 101 * 48) + 251 * 48;
    let operations = 12 * (22 * 6 * weights + 2 * 7 * 22 * 22 * 48);
    assert!((seconds("sim.flops=1e9") / (f64::from(operations) / 1e9) - 1.0).abs() < 1e-3);
    assert!(seconds("sim.flops=1e9 sim.memory_bandwidth=1Gbit/s") > 1.5 * seconds("sim.flops=1e9"));
    let refused = crate::cli::run(&["sim", "--train"]);
    assert_says(refused.stderr, &["--train needs sim.flops"]);
}
