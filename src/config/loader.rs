//! Layers the sources of settings, and remembers where each value came from.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use rankwise_engine::error;
use toml::{Table, Value};

use super::reader::{Given, Reader};
use super::rules::plain_name;
use super::{Config, keys};
use crate::Result;

const MAX_FILE_BYTES: u64 = 1 << 20;
const VARIABLE_PREFIX: &str = "RANKWISE_";
pub(super) const HOST: &str = "the host's settings";

/// Builds a [`Config`] from several sources. A source that is added later overrides earlier ones.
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
    /// Creates a loader that has only the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a TOML file of at most 1 MiB. Paths in the file are relative to the file's folder.
    pub fn file(self, path: impl AsRef<Path>) -> Result<Self> {
        self.table(path, "")
    }

    /// Adds the table `name`, such as `"service.rankwise"`, from your application's own TOML file. It fails if the file
    /// has no such table.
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

    /// Adds the table `name`, such as `"service.rankwise"`, from your application's own
    /// [`config::Config`](config_rs::Config), with all the sources that were layered into it. Values keep their types,
    /// errors name a value's source, and a path is relative to the file that gave it.
    pub fn host_config(mut self, host: &config_rs::Config, name: &str) -> Result<Self> {
        let table = host.get_table(name).map_err(|problem| error::config(name, HOST, problem))?;
        let entries = table.into_iter().flat_map(|(section, value)| match value.kind {
            config_rs::ValueKind::Table(keys) => {
                keys.into_iter().map(|(key, value)| (format!("{section}.{key}"), value)).collect()
            }
            _ => vec![(section, value)],
        });
        let mut spellings = BTreeMap::new();
        for (key, value) in BTreeMap::from_iter(entries) {
            let origin = value.origin().unwrap_or(HOST).to_owned();
            // That crate takes two spellings for two keys, so which of them should win is no longer known.
            if let Some(twin) = spellings.insert(plain_name(&key), key.clone()) {
                return Err(error::config(key, origin, format!("it is also given as {twin}")));
            }
            let unusable = |problem| error::config(&key, &origin, problem);
            // A variable is text, whatever that crate has made of it.
            if origin == "the environment" && !matches!(value.kind, config_rs::ValueKind::Array(_))
            {
                self.add_text(&key, &value.into_string().map_err(unusable)?, origin.clone());
                continue;
            }
            let value = value.try_deserialize().map_err(unusable)?;
            let base = Path::new(&origin).parent().unwrap_or(Path::new("")).to_owned();
            self.given.insert(plain_name(&key), Given { key, value, text: None, origin, base });
        }
        Ok(self)
    }

    /// Adds settings from a string of TOML.
    pub fn text(self, toml: &str) -> Result<Self> {
        self.add_table(parse(toml, "TOML text")?, "TOML text", Path::new(""))
    }

    /// Adds every environment variable of the form `RANKWISE_SECTION__KEY`, such as `RANKWISE_CLUSTER__WORLD_SIZE`.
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

    /// Adds one `KEY=VALUE` override, such as `train.steps=10`. A string value needs no quotes.
    pub fn set(mut self, assignment: &str) -> Result<Self> {
        let malformed = || error::config(assignment, "--set", "expected KEY=VALUE");
        let (key, text) = assignment.split_once('=').ok_or_else(malformed)?;
        self.add_text(key.trim(), text.trim(), "--set".to_owned());
        Ok(self)
    }

    /// Checks every key and value, and returns the settings. An unknown key, a bad value or a conflict between keys is
    /// an error that names the key and its source.
    pub fn load(self) -> Result<Config> {
        self.load_over(Config::default())
    }

    pub(super) fn load_over(self, mut config: Config) -> Result<Config> {
        let mut reader = Reader::new(self.given);
        keys::read_all(&mut reader, &mut config);
        reader.finish().map(|()| config)
    }

    fn add_text(&mut self, key: &str, text: &str, origin: String) {
        let mut value = text.parse().unwrap_or_else(|_| Value::String(text.to_owned()));
        let mut key = key;
        // One entry of this table can be set alone.
        if let Some((table, entry)) =
            key.rsplit_once('.').filter(|it| plain_name(it.0) == "data.columns")
        {
            let given = self.given.get("data.columns").and_then(|it| it.value.as_table());
            let mut names = given.cloned().unwrap_or_default();
            names.insert(entry.to_owned(), value.as_str().unwrap_or(text).into());
            (key, value) = (table, names.into());
        }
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

pub(crate) fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).map_err(|error| error.to_string())?;
    file.take(limit + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > limit {
        return Err(format!("the file is larger than {} MiB", limit >> 20));
    }
    Ok(bytes)
}

fn read_text(path: &Path) -> Result<String, String> {
    let bytes = read_at_most(path, MAX_FILE_BYTES)?;
    String::from_utf8(bytes).map_err(|error| format!("the file is not UTF-8: {error}"))
}

pub(crate) fn parse(text: &str, origin: &str) -> Result<Table> {
    let text = text.trim_start_matches('\u{feff}');
    text.parse().map_err(|error: toml::de::Error| {
        // The parser's own message would quote the line, which may hold the token.
        let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&&byte| byte == b'\n').count();
        error::config("settings", origin, format!("line {line}: {}", error.message()))
    })
}
