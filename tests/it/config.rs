//! Settings from every source, good and bad.

use std::path::Path;
use std::time::Duration;

use rankwise::config::{Loader, LrSchedule, OptimizerConfig};
use rankwise::{CollectiveCommunication, CommunicationBackend, Config};

use crate::support::assert_says;
use crate::support::processes::{Process, role, this_test};

fn load(text: &str) -> rankwise::Result<Config> {
    Loader::new().text(text)?.load()
}

#[test]
fn names_ignore_case_and_dashes_and_values_take_units() {
    let config = load(
        "\u{feff}[Cluster]\r\nWorld-Size = 3\r\nbackend = 'In_Memory'\r\ntimeout = '1m 30s'\r\n\
         join_timeout = 2.5\r\n[data]\r\n[collective]\r\ncommunication = 'RING'\r\nbytes_per_pack = '64MiB'\r\n",
    );
    let Config { cluster, collective, .. } = config.unwrap();
    assert_eq!((cluster.world_size, cluster.backend), (3, CommunicationBackend::InMemory));
    assert_eq!(cluster.timeout, Some(Duration::from_secs(90)));
    assert_eq!(cluster.join_timeout, Duration::from_millis(2500));
    assert_eq!(collective.communication, CollectiveCommunication::RING);
    assert_eq!(collective.bytes_per_pack, 64 << 20);
    assert_eq!(load("cluster.timeout = 'none'").unwrap().cluster.timeout, None);
}

#[test]
fn an_unknown_key_gets_the_nearest_known_one() {
    for (text, nearest) in [
        ("cluster.word_size = 2", "cluster.world_size"),
        ("optimiser.lr = 1", "optimizer.lr"),
        ("train.lr = 1", "optimizer.lr"),
        ("steps = 1", "train.steps"),
        ("train.learning_rate = 1", "optimizer.lr"),
        ("[colective]", "collective."),
    ] {
        assert_says(load(text).unwrap_err(), &["unknown key", nearest]);
    }
}

#[test]
fn a_bad_value_gets_its_key_its_source_and_what_is_allowed() {
    for (assignment, allowed) in [
        ("cluster.world_size=2.6", "a whole number from 1 to 65536, but got 2.6"),
        ("cluster.world_size=yes", "a whole number"),
        ("cluster.world_size=-1", "a whole number"),
        ("train.seq_len=99999999999", "to 16777216"),
        ("cluster.backend=rdma", "in-memory, tcp, mpi, gloo, nccl"),
        ("cluster.timeout=soon", "\"30s\""),
        ("cluster.timeout=0", "from 1 ms"),
        ("collective.bytes_per_pack=900000000EiB", "\"64MiB\""),
        ("collective.bytes_per_pack=-1MiB", "a size"),
        ("data.shuffle=1", "true or false"),
        ("optimizer.lr=nan", "a number from 0"),
        ("optimizer.betas=[0.9, 1]", "a list of two"),
        ("optimizer.momentum=0.9", "only sgd"),
        ("version=2", "expected 1"),
    ] {
        let error = Loader::new().set(assignment).unwrap().load().unwrap_err();
        assert_says(error, &[assignment.split('=').next().unwrap(), "from --set", allowed]);
    }
    assert_says(load("[cluster\n").unwrap_err(), &["line 1"]);
    assert_says(load("train.seq_len = 8\ntrain.seq-len = 9").unwrap_err(), &["also given"]);
    assert_says(load("version = 2\nfuture.key = 1").unwrap_err(), &["version", "expected 1"]);
    assert_says(Config::from_file("missing.toml").unwrap_err(), &["missing.toml", "No such file"]);
}

#[test]
fn the_environment_beats_the_file_and_an_override_beats_both() {
    if role().is_none() {
        let variables = [("RANKWISE_TRAIN__STEPS", "2"), ("RANKWISE_TRAIN__SEQ_LEN", "20")];
        return Process::start(this_test("layers").envs(variables)).passes();
    }
    let file = Loader::new().text("[train]\nseed = 1\nsteps = 1\nseq_len = 10").unwrap();
    let layers = file.environment().unwrap().set("train.seq_len = 30").unwrap();
    let train = layers.set("train.output=2026").unwrap().load().unwrap().train;
    assert_eq!((train.seed, train.steps, train.seq_len), (1, Some(2), 30));
    assert_eq!(train.output.unwrap(), Path::new("2026"));
}

#[test]
fn settings_can_be_a_table_of_the_hosts_own() {
    #[derive(Debug, serde::Deserialize)]
    struct Host {
        ranks: Config,
    }
    let text = "port = 80\n[ranks.cluster]\nworld_size = 5\n[ranks.data]\npath = 'rows.jsonl'";
    assert_eq!(toml::from_str::<Host>(text).unwrap().ranks.cluster.world_size, 5);
    assert_says(toml::from_str::<Host>("ranks.cluster.size = 5").unwrap_err(), &["unknown key"]);

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("host.toml");
    std::fs::write(&file, text).unwrap();
    let config = Loader::new().table(&file, "ranks").unwrap().load().unwrap();
    assert_eq!(config.data.path, [folder.path().join("rows.jsonl")]);
    assert_says(Loader::new().table(&file, "other").unwrap_err(), &["no such table"]);
}

#[test]
fn the_ready_files_and_every_format_version_load() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for entry in std::fs::read_dir(root.join("config")).unwrap() {
        let config = Config::from_file(entry.unwrap().path()).unwrap();
        assert!(config.cluster.world_size > 1);
        let is_pattern = |path: &Path| path.ends_with("*.md") && path.with_file_name("").exists();
        assert!(config.data.path.iter().all(|path| path.exists() || is_pattern(path)));
    }
    let first = Config::from_file(root.join("tests/data/config-v1.toml")).unwrap();
    assert_eq!((first.cluster.shutdown_timeout.as_secs(), first.optimizer.min_lr), (7, 0.001));
    assert_eq!((first.sim.local_bandwidth, first.sim.faults[1].call), (96_000_000_000, Some(5)));
}

#[test]
fn the_learning_rate_warms_up_and_then_follows_a_cosine() {
    let mut optimizer = OptimizerConfig::default();
    (optimizer.lr, optimizer.min_lr, optimizer.warmup_steps) = (1.0, 0.2, 2);
    optimizer.schedule = LrSchedule::Cosine;
    let rates = (1..=5).map(|step| optimizer.lr_at(step, 5));
    assert!(rates.zip([0.5, 1.0, 1.0, 0.8, 0.4]).all(|(rate, exact)| (rate - exact).abs() < 1e-12));
}

#[test]
fn a_table_of_the_hosts_config_keeps_its_types_and_names_its_sources() {
    let load = |variables: &[(&str, &str)], ranks: config_rs::Value| {
        let variables = variables.iter().map(|&(name, text)| (name.to_owned(), text.to_owned()));
        let environment =
            config_rs::Environment::default().separator("__").source(Some(variables.collect()));
        let host = config_rs::Config::builder()
            .set_default("app.ranks.cluster.world-size", ranks)
            .unwrap();
        Loader::new()
            .host_config(&host.add_source(environment).build().unwrap(), "app.ranks")?
            .load()
    };
    let config =
        load(&[("APP__RANKS__ZERO__STAGE", "3"), ("APP__RANKS__CLUSTER__TOKEN", "007")], 4.into())
            .unwrap();
    assert_eq!(
        (config.cluster.world_size, config.zero.stage, config.cluster.token),
        (4, 3, Some("007".into()))
    );
    assert_says(load(&[], 2.6.into()).unwrap_err(), &["cluster.world_size", "2.6"]);
    let wrong = load(&[("APP__RANKS__ZERO__STAGE", "yes")], 4.into());
    assert_says(wrong.unwrap_err(), &["zero.stage (from the environment)"]);
    assert_says(
        Loader::new().host_config(&config_rs::Config::default(), "app").unwrap_err(),
        &["app", "missing"],
    );
}
