//! Layers the sources of settings, and remembers where each value came from.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use rankwise_engine::error;
use toml::{Table, Value};

use super::rules::{Rule, plain_name};
use super::{Config, keys};
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;
const VARIABLE_PREFIX: &str = "RANKWISE_";

/// What other trainers call some keys, as plain names. They only guide the suggestion.
const OTHER_TRAINERS_NAMES: [(&str, &str); 4] = [
    ("learningrate", "lr"),
    ("batchsize", "globalbatch"),
    ("maxgradnorm", "clipnorm"),
    ("outputdir", "output"),
];

/// A value, and where it came from.
#[derive(Clone)]
struct Given {
    /// The key as it was written.
    key: String,
    value: Value,
    /// A variable's or override's text, for a setting that wants text and not what it looks like.
    text: Option<String>,
    origin: String,
    base: PathBuf,
}

/// Builds a [`Config`] from several sources. Later ones win.
///
/// ```
/// use rankwise::config::Loader;
///
/// let config = Loader::new()
///     .text("cluster.world_size = 4")?
///     .environment()?
///     .set("cluster.timeout=30s")?
///     .load()?;
/// assert_eq!(config.cluster.timeout, Some(std::time::Duration::from_secs(30)));
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Loader {
    /// By plain name.
    given: BTreeMap<String, Given>,
}

impl Loader {
    /// A loader with only the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a TOML file. Paths in it are relative to it.
    pub fn file(self, path: impl AsRef<Path>) -> Result<Self> {
        self.table(path, "")
    }

    /// Adds one table of the host's own TOML file, such as `"service.rankwise"`.
    pub fn table(self, path: impl AsRef<Path>, name: &str) -> Result<Self> {
        let path = path.as_ref();
        let origin = path.display().to_string();
        let text =
            read_text(path).map_err(|problem| error::config("settings", &origin, problem))?;
        let mut table = parse(&text, &origin)?;
        for part in name.split_terminator('.') {
            let Some(Value::Table(inner)) = table.remove(part) else {
                return Err(error::config(name, origin, "the file has no such table"));
            };
            table = inner;
        }
        self.add_table(table, &origin, path.parent().unwrap_or(Path::new("")))
    }

    /// Adds TOML text.
    pub fn text(self, toml: &str) -> Result<Self> {
        self.add_table(parse(toml, "TOML text")?, "TOML text", Path::new(""))
    }

    /// Adds every `RANKWISE_SECTION__KEY` variable.
    pub fn environment(mut self) -> Result<Self> {
        for (name, text) in std::env::vars_os().collect::<BTreeMap<_, _>>() {
            let name = name.to_string_lossy();
            let Some(key) = name.strip_prefix(VARIABLE_PREFIX).filter(|key| key.contains("__"))
            else {
                continue;
            };
            let (key, origin) = (key.replace("__", ".").to_lowercase(), format!("variable {name}"));
            let text =
                text.to_str().ok_or_else(|| error::config(&key, &origin, "it is not UTF-8"))?;
            self.add_text(&key, text, origin);
        }
        Ok(self)
    }

    /// Adds one `KEY=VALUE`, such as `train.steps=10`. Text needs no quotes.
    pub fn set(mut self, assignment: &str) -> Result<Self> {
        let malformed = || error::config(assignment, "--set", "expected KEY=VALUE");
        let (key, text) = assignment.split_once('=').ok_or_else(malformed)?;
        self.add_text(key.trim(), text.trim(), "--set".to_owned());
        Ok(self)
    }

    /// Checks every key and value.
    pub fn load(self) -> Result<Config> {
        self.load_over(Config::default())
    }

    pub(super) fn load_over(self, mut config: Config) -> Result<Config> {
        let mut reader = Reader { given: self.given, known: Vec::new(), error: None };
        keys::read_all(&mut reader, &mut config);
        reader.finish().map(|()| config)
    }

    fn add_text(&mut self, key: &str, text: &str, origin: String) {
        let value = text.parse().unwrap_or_else(|_| Value::String(text.to_owned()));
        let (key, text) = (key.to_owned(), Some(text.to_owned()));
        self.given
            .insert(plain_name(&key), Given { key, value, text, origin, base: PathBuf::new() });
    }

    pub(super) fn add_table(mut self, table: Table, origin: &str, base: &Path) -> Result<Self> {
        let entries = table.into_iter().flat_map(|(section, value)| match value {
            Value::Table(keys) if !keys.is_empty() => {
                keys.into_iter().map(|(key, value)| (format!("{section}.{key}"), value)).collect()
            }
            value => vec![(section, value)],
        });
        let mut added = BTreeMap::<_, Given>::new();
        for (key, value) in entries {
            if let Some(twin) = added.get(&plain_name(&key)) {
                return Err(error::config(
                    key,
                    origin,
                    format!("it is also given as {}", twin.key),
                ));
            }
            let (origin, base) = (origin.to_owned(), base.to_owned());
            added.insert(plain_name(&key), Given { key, value, text: None, origin, base });
        }
        self.given.extend(added);
        Ok(self)
    }
}

/// The values are left out, since one may be the token.
impl std::fmt::Debug for Loader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.given.values().map(|given| &given.key)).finish()
    }
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).map_err(|error| error.to_string())?;
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("the file is larger than 1 MiB".to_owned());
    }
    String::from_utf8(bytes).map_err(|error| format!("the file is not UTF-8: {error}"))
}

fn parse(text: &str, origin: &str) -> Result<Table> {
    let text = text.trim_start_matches('\u{feff}');
    text.parse().map_err(|error: toml::de::Error| {
        // The parser's own message would quote the line, which may hold the token.
        let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&&byte| byte == b'\n').count();
        error::config("settings", origin, format!("line {line}: {}", error.message()))
    })
}

/// Stores given values in their fields, and keeps the first problem.
pub(super) struct Reader {
    given: BTreeMap<String, Given>,
    known: Vec<&'static str>,
    error: Option<Error>,
}

impl Reader {
    pub(super) fn read<R: Rule>(&mut self, key: &'static str, field: &mut R::Value, rule: R) {
        self.known.push(key);
        let shown = match self.given.get(&plain_name(key)) {
            None if rule.accepts(field) => return,
            None => format!("{field:?}"),
            Some(Given { value, text, base, .. }) => {
                let as_text = || rule.parse(&Value::String(text.clone()?), base);
                match rule.parse(value, base).or_else(as_text).filter(|value| rule.accepts(value)) {
                    Some(value) => return *field = value,
                    None if R::IS_SECRET => "something else".to_owned(),
                    None => value.to_string(),
                }
            }
        };
        let shown: String = shown.chars().take(100).collect();
        self.refuse(key, &format!("expected {}, but got {shown}", rule.allowed()));
    }

    pub(super) fn refuse(&mut self, key: &str, problem: &str) {
        let origin = self.given.get(&plain_name(key)).map_or("the program", |given| &given.origin);
        self.error.get_or_insert_with(|| error::config(key, origin, problem));
    }

    fn finish(mut self) -> Result<()> {
        // A newer file has keys that this build does not know, and its version explains them.
        if let Some(error) =
            self.error.take_if(|e| matches!(e, Error::Config { key, .. } if key == "version"))
        {
            return Err(error);
        }
        for (name, given) in &self.given {
            let is_empty_table = given.value.as_table().is_some_and(Table::is_empty);
            let names_it = |key: &&str| {
                let section = key.split('.').next().filter(|_| is_empty_table);
                plain_name(section.unwrap_or(key)) == *name
            };
            if !self.known.iter().any(names_it) {
                let problem =
                    format!("unknown key; the nearest known one is {}", self.nearest(name));
                return Err(error::config(&given.key, &given.origin, problem));
            }
        }
        self.error.map_or(Ok(()), Err)
    }

    /// A right key in the wrong section is nearer than any misspelling.
    fn nearest(&self, name: &str) -> &'static str {
        let mut name: String = name.chars().take(100).collect();
        for (theirs, ours) in OTHER_TRAINERS_NAMES {
            name = name.replace(theirs, ours);
        }
        let last_part = |name: &str| name.rsplit('.').next().map(str::to_owned);
        let distance = |key: &&str| {
            let key = plain_name(key);
            // A name with no dot may be a section's.
            let section = key.split('.').next().filter(|_| !name.contains('.'));
            let edits = strsim::damerau_levenshtein(section.unwrap_or(&key), &name);
            let is_cut_short = key.starts_with(&name) || name.starts_with(&key);
            (last_part(&key) != last_part(&name), !is_cut_short, edits)
        };
        self.known.iter().copied().min_by_key(distance).unwrap_or_default()
    }
}
