//! The TOML form of a strategy.

use std::fmt::Write;
use std::path::Path;

use rankwise_engine::error;
use toml::{Table, Value};

use super::{
    AllReduceSynchronizer, MAX_NAME, MAX_PARTS, Node, PSSynchronizer, Strategy, Synchronizer,
    part_name,
};
use crate::config::reader::Reader;
use crate::config::rules::{Choice, Flag, Many, Rule, Text, Whole};
use crate::config::{COMMUNICATIONS, COMPRESSORS, parse_toml, same_name};
use crate::{Error, Result};

/// The version of the format that this build reads and writes.
const VERSION: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllReduce,
    Server,
}

const KINDS: Choice<Option<Kind>> = Choice(&[
    ("all-reduce", Some(Kind::AllReduce)),
    ("ps", Some(Kind::Server)),
    ("AllReduceSynchronizer", Some(Kind::AllReduce)),
    ("PSSynchronizer", Some(Kind::Server)),
]);
const KEYS: [(Kind, &[&str]); 2] = [
    (Kind::AllReduce, &["spec", "compressor", "group"]),
    (Kind::Server, &["reduction_destination", "local_replication", "sync", "staleness"]),
];

/// A rule that takes what a function can read, and says what that is.
struct Read<T>(fn(&Value) -> Option<T>, &'static str);

impl<T: std::fmt::Debug> Rule for Read<T> {
    type Value = T;

    fn parse(&self, value: &Value, _: &Path) -> Option<T> {
        self.0(value)
    }

    fn show(&self, _: &T) -> Option<Value> {
        None
    }

    fn allowed(&self) -> String {
        self.1.to_owned()
    }
}

const TABLE: Read<Table> = Read(|value| value.as_table().cloned(), "a table");
const INTEGER: Read<i32> = Read(|value| value.as_integer()?.try_into().ok(), "a whole number");
const NAME: Read<String> = Read(short_text, "a name or a pattern of up to 512 bytes");
const DESTINATION: Read<String> = Read(
    |value| short_text(value).or_else(|| Some(value.as_integer()?.to_string())),
    "a rank, or a device such as \"node-a:CPU:0\"",
);
const PARTITIONER: Read<String> = Read(
    |value| {
        let counts = |counts: &Vec<Value>| Vec::from_iter(counts.iter().map(Value::to_string));
        value.as_str().map(str::to_owned).or_else(|| Some(counts(value.as_array()?).join(",")))
    },
    "a count for each axis, as in \"1,3\"",
);

/// Each part gets a copy of its variable's name and destination.
fn short_text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| text.len() <= MAX_NAME).map(str::to_owned)
}

/// The keys of both synchronizers. A part starts from those of its variable.
#[derive(Clone)]
struct Fields {
    kind: Option<Kind>,
    reduce: AllReduceSynchronizer,
    server: PSSynchronizer,
}

impl Fields {
    fn blank() -> Self {
        let server =
            PSSynchronizer { reduction_destination: String::new(), ..PSSynchronizer::on_rank(0) };
        Self { kind: None, reduce: AllReduceSynchronizer::default(), server }
    }

    fn read(mut self, reader: &mut Reader) -> Self {
        let Self { kind, reduce, server } = &mut self;
        reader.read("synchronizer", kind, KINDS);
        reader.read("spec", &mut reduce.spec, COMMUNICATIONS);
        reader.read("compressor", &mut reduce.compressor, COMPRESSORS);
        reader.read("group", &mut reduce.group, INTEGER);
        reader.read("reduction_destination", &mut server.reduction_destination, DESTINATION);
        reader.read("local_replication", &mut server.local_replication, Flag);
        reader.read("sync", &mut server.sync, Flag);
        reader.read("staleness", &mut server.staleness, INTEGER);
        for (owner, keys) in KEYS.into_iter().filter(|(owner, _)| Some(*owner) != *kind) {
            if let Some(key) = keys.iter().find(|key| reader.has(key)) {
                let problem = format!("it needs synchronizer = {:?}", KINDS.name_of(Some(owner)));
                reader.refuse(key, &problem);
            }
        }
        self
    }

    fn synchronizer(self) -> Option<Synchronizer> {
        self.kind.map(|kind| match kind {
            Kind::AllReduce => self.reduce.into(),
            Kind::Server => self.server.into(),
        })
    }
}

/// What `read` takes from a table, or the first problem of that table.
fn read_table<T>(table: &Table, read: impl FnOnce(&mut Reader) -> T) -> Result<T, String> {
    let mut reader = Reader::of_table(table, "", Path::new(""));
    let value = read(&mut reader);
    reader.finish().map(|()| value).map_err(|error| match error {
        Error::Config { key, problem, .. } => format!("{key}: {problem}"),
        other => other.to_string(),
    })
}

fn read_node(index: usize, table: &Table, parts_left: &mut usize) -> Result<Node> {
    let (mut node, mut parts) = (Node::default(), Vec::new());
    let fields = read_table(table, |reader| {
        reader.require("name", &mut node.var_name, NAME);
        reader.read("partitioner", &mut node.partitioner, PARTITIONER);
        reader.read("parts", &mut parts, Many(TABLE));
        Fields::blank().read(reader)
    });
    let fields = fields.map_err(|problem| match node.var_name.as_str() {
        "" => error::strategy(format!("variables[{index}]: {problem}")),
        name => error::variable(name, problem),
    })?;
    let too_many =
        || error::variable(&node.var_name, format!("a file lists at most {MAX_PARTS} parts"));
    *parts_left = parts_left.checked_sub(parts.len()).ok_or_else(too_many)?;
    for (index, table) in parts.iter().enumerate() {
        let var_name = part_name(&node.var_name, index);
        let part = read_table(table, |reader| fields.clone().read(reader).synchronizer());
        let synchronizer = part.map_err(|problem| error::variable(&var_name, problem))?;
        node.part_config.push(Node { var_name, synchronizer, ..Node::default() });
    }
    Ok(Node { synchronizer: fields.synchronizer().filter(|_| parts.is_empty()), ..node })
}

impl Strategy {
    /// Parses a strategy from the TOML format that `docs/synchronizers.md` describes.
    pub fn from_toml(text: &str) -> Result<Self> {
        let table = parse_toml(text, "").map_err(|error| match error {
            Error::Config { problem, .. } => error::strategy(problem),
            other => other,
        })?;
        let (mut strategy, mut default, mut nodes) =
            (Self::new(Vec::new()), Table::new(), Vec::new());
        let outline = read_table(&table, |reader| {
            reader.read("version", &mut { VERSION }, Whole(1..=VERSION));
            reader.read("id", &mut strategy.id, Text);
            reader.read("path", &mut strategy.path, Text);
            reader.read("replicas", &mut strategy.replicas, Many(Text));
            reader.read("default", &mut default, TABLE);
            reader.read("variables", &mut nodes, Many(TABLE));
        });
        outline.map_err(error::strategy)?;
        if table.keys().any(|key| same_name(key, "default")) {
            let fields = read_table(&default, |reader| {
                reader.require("synchronizer", &mut None, KINDS);
                Fields::blank().read(reader)
            });
            strategy.default = fields
                .map_err(|problem| error::strategy(format!("default.{problem}")))?
                .synchronizer();
        }
        let mut parts_left = MAX_PARTS;
        let nodes =
            (0..).zip(&nodes).map(|(index, table)| read_node(index, table, &mut parts_left));
        Ok(Self { node_config: nodes.collect::<Result<_>>()?, ..strategy })
    }

    /// Returns the strategy as TOML. Keys that have their default values are left out.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = {VERSION}\n");
        let labels = [("id", &self.id), ("path", &self.path)];
        let labels = labels.into_iter().filter(|(_, label)| !label.is_empty());
        text.extend(labels.map(|(key, label)| line(key, label.as_str()) + "\n"));
        if !self.replicas.is_empty() {
            let _ = writeln!(text, "{}", line("replicas", self.replicas.clone()));
        }
        if self.default.is_some() {
            let _ = writeln!(text, "\n[default]\n{}", lines(self.default.as_ref()).join("\n"));
        }
        for node in &self.node_config {
            let mut own = vec![line("name", node.var_name.as_str())];
            own.extend(lines(node.synchronizer.as_ref()));
            if !node.partitioner.is_empty() {
                own.push(line("partitioner", node.partitioner.as_str()));
            }
            if !node.part_config.is_empty() {
                let part = |part: &Node| {
                    format!("    {{ {} }},", lines(part.synchronizer.as_ref()).join(", "))
                };
                own.push("parts = [".to_owned());
                own.extend(node.part_config.iter().map(part).chain(["]".to_owned()]));
            }
            let _ = writeln!(text, "\n[[variables]]\n{}", own.join("\n"));
        }
        text
    }
}

fn line(key: &str, value: impl Into<Value>) -> String {
    format!("{key} = {}", value.into())
}

fn lines(synchronizer: Option<&Synchronizer>) -> Vec<String> {
    let all = |Fields { kind, reduce, server }: Fields| {
        [
            line("synchronizer", KINDS.name_of(kind)),
            line("spec", COMMUNICATIONS.name_of(reduce.spec)),
            line("compressor", COMPRESSORS.name_of(reduce.compressor)),
            line("group", reduce.group),
            line("reduction_destination", server.reduction_destination),
            line("local_replication", server.local_replication),
            line("sync", server.sync),
            line("staleness", server.staleness),
        ]
    };
    let mut fields = Fields::blank();
    match synchronizer.cloned() {
        Some(Synchronizer::AllReduce(it)) => {
            (fields.kind, fields.reduce) = (Some(Kind::AllReduce), it)
        }
        Some(Synchronizer::PS(it)) => (fields.kind, fields.server) = (Some(Kind::Server), it),
        None => {}
    }
    let pairs = all(fields).into_iter().zip(all(Fields::blank()));
    pairs.filter(|(line, usual)| line != usual).map(|(line, _)| line).collect()
}
