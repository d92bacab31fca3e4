//! Strategies' files and builders, against AutoDist's.

use std::fmt::Write;

use rankwise::CollectiveCommunication::{AUTO, NCCL, RING};
use rankwise::config::Loader;
use rankwise::sync::{
    AllReduceSynchronizer, Compressor, Node, PSSynchronizer, Strategy, Synchronizer, Variable,
};

use super::{data, sgd};
use crate::support::assert_says;

/// Each of AutoDist's files, and the settings that it was built with.
pub(super) const REFERENCES: [(&str, &str); 11] = [
    ("all-reduce", "builder = 'all-reduce', chunk_size = 8"),
    (
        "all-reduce-ring-ef",
        "builder = 'all-reduce', chunk_size = 8, spec = 'ring', compressor = 'horovod-ef'",
    ),
    ("parallax", "builder = 'parallax', chunk_size = 8"),
    ("partitioned-ar", "builder = 'partitioned-ar', chunk_size = 8"),
    ("partitioned-ps", "builder = 'partitioned-ps'"),
    ("ps", "builder = 'ps'"),
    ("ps-async", "builder = 'ps', sync = false"),
    ("ps-load-balancing", "builder = 'ps-load-balancing'"),
    ("ps-stale-3", "builder = 'ps', staleness = 3, local_replication = true"),
    ("random-axis-partition-ar", "builder = 'random-axis-partition-ar', chunk_size = 8"),
    ("uneven-partitioned-ps", "builder = 'uneven-partitioned-ps'"),
];
pub(super) const REPLICAS: &str =
    "replicas = ['node-a:GPU:0', 'node-a:GPU:1', 'node-b:GPU:0', 'node-b:GPU:1']";

pub(super) fn reference(name: &str) -> Strategy {
    Strategy::from_file(data(&format!("autodist/{name}.pb"))).unwrap()
}

fn variables() -> Vec<Variable> {
    let text = std::fs::read_to_string(data("tiny-llama/variables.json")).unwrap();
    let variable = |(name, shape): (&str, &str)| {
        let shape: Vec<usize> = serde_json::from_str(shape.trim_end_matches(',')).unwrap();
        let make = if name.contains("embed") { Variable::sparse } else { Variable::dense };
        make(name.trim().trim_matches('"').to_owned(), shape)
    };
    text.lines().filter_map(|line| line.split_once(": ")).map(variable).collect()
}

fn build(settings: &str, variables: &[Variable]) -> rankwise::Result<Strategy> {
    let config = Loader::new().text(&format!("sync = {{ {settings}, {REPLICAS} }}"))?.load()?;
    Strategy::for_hosts(&config.sync, variables, &[0; 4])
}

/// Protobuf's text format with no white space. It leaves out a field that has its default value.
fn text_of(key: &str, node: &Node) -> String {
    let field = |key: &str, value: String, default: &str| {
        if value == default { String::new() } else { format!("{key}:{value}") }
    };
    let mut text = format!("{key}{{var_name:{:?}", node.var_name);
    match &node.synchronizer {
        Some(Synchronizer::PS(it)) => write!(
            text,
            "PSSynchronizer{{reduction_destination:{:?}{}{}{}}}",
            it.reduction_destination,
            field("local_replication", it.local_replication.to_string(), "false"),
            field("sync", it.sync.to_string(), "false"),
            field("staleness", it.staleness.to_string(), "0"),
        ),
        Some(Synchronizer::AllReduce(it)) => write!(
            text,
            "AllReduceSynchronizer{{{}{}{}}}",
            field("spec", format!("{:?}", it.spec), "AUTO"),
            field("compressor", format!("{:?}", it.compressor), "NoneCompressor"),
            field("group", it.group.to_string(), "0"),
        ),
        None => write!(text, "partitioner:{:?}", node.partitioner),
    }
    .unwrap();
    text.extend(node.part_config.iter().map(|part| text_of("part_config", part)));
    text + "}"
}

#[test]
fn autodists_files_decode_to_their_text_and_are_written_back_equal() {
    let folder = tempfile::tempdir().unwrap();
    for (name, _) in REFERENCES {
        let strategy = reference(name);
        let nodes =
            String::from_iter(strategy.node_config.iter().map(|node| text_of("node_config", node)));
        let replicas =
            String::from_iter(strategy.replicas.iter().map(|it| format!("replicas:{it:?}")));
        let text = std::fs::read_to_string(data(&format!("autodist/{name}.txtpb"))).unwrap();
        let ours = format!("id:{:?}{nodes}graph_config{{{replicas}}}", strategy.id);
        assert!(ours == String::from_iter(text.split_whitespace()), "{name}");

        let [binary, toml] = ["copy", "copy.toml"].map(|file| folder.path().join(file));
        strategy.to_file(&toml).unwrap();
        Strategy::from_file(&toml).unwrap().to_file(&binary).unwrap();
        let original = std::fs::read(data(&format!("autodist/{name}.pb"))).unwrap();
        assert!(
            strategy.encode().unwrap() == original && std::fs::read(binary).unwrap() == original
        );
    }
}

#[test]
fn each_synchronizer_encodes_and_decodes_alone() {
    let server = PSSynchronizer {
        reduction_destination: "7".into(),
        local_replication: true,
        sync: true,
        staleness: 300,
    };
    let bytes = [0x0a, 1, b'7', 0x10, 1, 0x18, 1, 0x20, 0xac, 2];
    assert_eq!(
        (server.encode(), PSSynchronizer::decode(&bytes).unwrap()),
        (bytes.to_vec(), server)
    );
    for (spec, compressor, group, bytes) in [
        (AUTO, Compressor::NoneCompressor, 0, &[][..]),
        (NCCL, Compressor::HorovodCompressorEF, 0, &[0x08, 1, 0x10, 2]),
        (RING, Compressor::HorovodCompressor, 5, &[0x08, 2, 0x10, 1, 0x18, 5]),
    ] {
        let reduce = AllReduceSynchronizer { spec, compressor, group };
        assert_eq!(
            (reduce.encode(), AllReduceSynchronizer::decode(bytes).unwrap()),
            (bytes.to_vec(), reduce)
        );
    }
    assert_says(AllReduceSynchronizer::decode(&[0x10, 3]).unwrap_err(), &["compressor", "3"]);
}

#[test]
fn our_builders_give_autodists_strategies() {
    for (name, settings) in REFERENCES.into_iter().filter(|(name, _)| !name.starts_with("random")) {
        let (ours, theirs) = (build(settings, &variables()).unwrap(), reference(name));
        assert_eq!(
            (ours.node_config.len(), ours.replicas),
            (theirs.node_config.len(), theirs.replicas)
        );
        ours.node_config
            .iter()
            .zip(&theirs.node_config)
            .for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{name}"));
    }
}

#[test]
fn the_random_axis_follows_the_seed_and_the_rest_is_autodists() {
    let theirs = reference("random-axis-partition-ar");
    let random = |seed, variables: &[Variable]| {
        build(
            &format!("builder = 'random-axis-partition-ar', chunk_size = 8, seed = {seed}"),
            variables,
        )
        .unwrap()
    };
    assert!(
        random(1, &variables()) == random(1, &variables())
            && random(1, &variables()) != random(2, &variables())
    );
    // With only the axis that AutoDist drew left to choose, all else must be equal.
    let mut narrowed = variables();
    for (variable, node) in narrowed.iter_mut().zip(&theirs.node_config).skip(1) {
        variable
            .shape
            .iter_mut()
            .zip(node.partitioner.split(','))
            .filter(|(_, count)| *count == "1")
            .for_each(|(len, _)| *len = 1);
    }
    assert!((0..4).all(|seed| random(seed, &narrowed).node_config == theirs.node_config));
}

#[test]
fn a_name_wins_over_a_pattern_and_a_pattern_over_the_default() {
    let strategy = Strategy::from_file(data("strategy-v1.toml")).unwrap();
    assert_eq!(Strategy::from_toml(&strategy.to_toml()).unwrap(), strategy);
    assert_says(strategy.encode().unwrap_err(), &["patterns"]);
    let spelled =
        Strategy::decode(&strategy.spelled_out(&variables(), 4).unwrap().encode().unwrap())
            .unwrap();
    let overview = strategy.overview(&variables(), 4, &sgd(), 10).unwrap();
    assert_eq!(spelled.overview(&variables(), 4, &sgd(), 10).unwrap(), overview);
    let places = |index: usize| {
        Vec::from_iter(overview.variables[index].places.iter().map(|(place, _)| place.as_str()))
    };
    assert_eq!(places(1), ["server on rank 0", "server on rank 3", "all-reduce in group 0"]);
    assert_eq!(places(2), ["all-reduce in group 4, ring, horovod-ef"]);
    assert_eq!(places(8), ["server on rank 2, staleness 2, replicated"]);
    assert_eq!(places(19), ["server on rank 1, asynchronous"]);

    let alike = Strategy::from_toml(
        "variables = [{ name = '*', synchronizer = 'all-reduce', partitioner = '2' }]",
    );
    let spelled = alike.unwrap().spelled_out(&[Variable::dense("w", [5])], 1).unwrap();
    let parts = [(); 2].map(|()| AllReduceSynchronizer::default().into());
    assert_eq!(spelled.node_config, [Node::partitioned("w:0", "2", parts)]);
}

#[test]
fn errors_name_the_variable_and_the_cause() {
    let variables = [Variable::dense("weight", [4, 6]), Variable::dense("bias", [4])];
    let check = |toml: &str| Strategy::from_toml(toml)?.spelled_out(&variables, 2);
    let head =
        "replicas = ['a:GPU:0', 'b:GPU:0']\ndefault.synchronizer = 'all-reduce'\n[[variables]]";
    let served = "synchronizer = 'ps'\nreduction_destination";
    let reduced = "synchronizer = 'all-reduce'";
    for (keys, said) in [
        (format!("{reduced}\n[[variables]]\nname = 'weight:0'\n{reduced}"), "listed twice"),
        (format!("{served} = 2"), "not a rank of a job of 2"),
        (format!("{served} = 'c:CPU:0'"), "no replica's host"),
        (format!("{served} = -1"), "neither a rank nor a device"),
        ("synchronizer = 'ps'".to_owned(), "reduction_destination"),
        (format!("{served} = 0\nstaleness = -1"), "negative"),
        (format!("{served} = 0\nstaleness = 2\nsync = false"), "needs sync = true"),
        (format!("{served} = 0\nstaleness = 1.5"), "whole number"),
        (format!("{served} = 0\nstalness = 1"), "nearest known one is staleness"),
        (format!("{served} = 0\ncompressor = 'horovod'"), "needs synchronizer = \"all-reduce\""),
        (String::new(), "no synchronizer"),
        (format!("{reduced}\npartitioner = '2'"), "each axis"),
        (format!("{reduced}\npartitioner = '2,3'"), "exactly one axis"),
        (format!("{reduced}\npartitioner = '1,1'"), "exactly one axis"),
        (format!("{reduced}\npartitioner = '5,1'"), "more parts than axis 0"),
        (format!("{reduced}\npartitioner = '0,x'"), "not a list of counts"),
        (format!("{reduced}\npartitioner = [1, 3]\nparts = [{{}}, {{}}]"), "lists 2 parts"),
        (
            format!("{served} = 0\npartitioner = '2,1'\nparts = [{{}}, {{ staleness = -2 }}]"),
            "weight/part_1",
        ),
    ] {
        assert_says(
            check(&format!("{head}\nname = 'weight'\n{keys}")).unwrap_err(),
            &["variable \"weight", said],
        );
    }
    for (toml, said) in [
        (
            format!("{head}\nname = 'wieght'\n{reduced}"),
            &["\"wieght\"", "no such variable", "nearest is \"weight\""][..],
        ),
        (format!("{head}\nname = '*.norm'\n{reduced}"), &["\"*.norm\"", "no such variable"]),
        (format!("[[variables]]\nname = 'weight'\n{reduced}"), &["\"bias\"", "missing"]),
        (format!("{head}\n{reduced}"), &["variables[0]", "name"]),
        (
            format!("{head}\nname = '*'\n{reduced}\n[[variables]]\nname = 'b*'\n{reduced}"),
            &["\"b*\"", "patterns before it"],
        ),
        (format!("{head}\nname = '{}'", "x".repeat(600)), &["up to 512 bytes"]),
        (format!("[default]\n{served} = 9\n[[variables]]\nname = '*'\n{reduced}"), &["not a rank"]),
        ("replicas = 'a:GPU:0'".to_owned(), &["1 replicas", "world size is 2"]),
        ("replicas = ['a', 'b']".to_owned(), &["replica \"a\""]),
        ("version = 2\nnovelty = 1".to_owned(), &["version"]),
        ("[default".to_owned(), &["line 1"]),
    ] {
        assert_says(check(&toml).unwrap_err(), said);
    }
}

#[test]
fn a_damaged_file_is_named_and_never_taken_for_a_strategy() {
    let (folder, variables) = (tempfile::tempdir().unwrap(), variables());
    let (file, whole) = (folder.path().join("cut.pb"), reference("parallax").encode().unwrap());
    for len in 0..whole.len() {
        assert_says(Strategy::decode(&whole[..len]).unwrap_err(), &["damaged"]);
        let mut flipped = whole.clone();
        flipped[len] ^= 1 << (len % 8);
        if let Ok(spelled) = Strategy::decode(&flipped).and_then(|it| it.spelled_out(&variables, 4))
        {
            assert_eq!(spelled.node_config.len(), variables.len());
        }
    }
    std::fs::write(&file, &whole[..500]).unwrap();
    assert_says(Strategy::from_file(&file).unwrap_err(), &["cut.pb", "damaged"]);
    assert_says(
        Strategy::from_file(data("autodist/ps.txtpb")).unwrap_err(),
        &["ps.txtpb", "binary protobuf"],
    );
    assert_says(Strategy::from_file("/dev/zero").unwrap_err(), &["larger than 16 MiB"]);
}

#[test]
fn an_option_that_would_do_nothing_is_refused() {
    for (settings, said) in [
        ("builder = 'ps', compressor = 'horovod'", ["sync.compressor", "builder ps has no use"]),
        ("builder = 'all-reduce', staleness = 1", ["sync.staleness", "no use"]),
        ("builder = 'parallax', local_replication = true", ["sync.local_replication", "no use"]),
        ("builder = 'ps', staleness = 1, sync = false", ["sync.staleness", "nobody waits"]),
        ("builder = 'ps', strategy = 'x.pb'", ["sync.builder", "sync.strategy"]),
        ("builder = 'ps', servers = [4]", ["sync.servers", "rank 4"]),
        ("staleness = 1", ["sync.staleness", "needs a sync.builder"]),
    ] {
        assert_says(build(settings, &variables()).unwrap_err(), &said);
    }
}
