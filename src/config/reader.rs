//! Stores given values in their fields, and explains those that do not fit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rankwise_engine::error;
use toml::{Table, Value};

use super::equivalents;
use super::rules::{Many, OrNone, Rule, one_or_many, plain_name};
use crate::{Error, Result};

/// A value, and where it came from.
#[derive(Clone)]
pub(super) struct Given {
    /// The key as it was written.
    pub(super) key: String,
    pub(super) value: Value,
    /// A variable's or override's text, for a setting that wants text and not what it looks like.
    pub(super) text: Option<String>,
    pub(super) origin: String,
    pub(super) base: PathBuf,
}

/// It keeps the first problem.
pub(crate) struct Reader {
    given: BTreeMap<String, Given>,
    known: Vec<&'static str>,
    error: Option<Error>,
    /// Where its table came from, if it reads one of a list.
    table_origin: Option<String>,
    /// If it is set, it gets each setting that is not given, by section.
    pub(super) shown: Option<BTreeMap<&'static str, Table>>,
}

impl Reader {
    /// `given` is by plain name.
    pub(super) fn new(given: BTreeMap<String, Given>) -> Self {
        Self { given, known: Vec::new(), error: None, table_origin: None, shown: None }
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.given.contains_key(&plain_name(key))
    }

    pub(crate) fn read<R: Rule>(&mut self, key: &'static str, field: &mut R::Value, rule: R) {
        self.known.push(key);
        if let (Some(sections), Some((section, name))) = (&mut self.shown, key.split_once('.'))
            && let Some(value) = rule.show(field)
        {
            sections.entry(section).or_default().insert(name.to_owned(), value);
        }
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

    /// Reads a list that "none" empties.
    pub(super) fn read_list<R: Rule>(
        &mut self,
        key: &'static str,
        list: &mut Vec<R::Value>,
        rule: Many<R>,
    ) {
        let mut given = Some(std::mem::take(list));
        self.read(key, &mut given, OrNone(rule));
        *list = given.unwrap_or_default();
    }

    /// Reads a key that a table of a list must have.
    pub(crate) fn require<R: Rule>(&mut self, key: &'static str, field: &mut R::Value, rule: R) {
        if self.table_origin.is_some() && !self.has(key) {
            self.refuse(key, &format!("it is missing; expected {}", rule.allowed()));
        }
        self.read(key, field, rule);
    }

    /// Reads a list of tables, each with `read`, in place of the list that was there.
    pub(super) fn read_tables<T>(
        &mut self,
        key: &'static str,
        list: &mut Vec<T>,
        blank: fn() -> T,
        read: impl Fn(&mut Self, &mut T),
    ) {
        self.known.push(key);
        let readers = match self.given.get(&plain_name(key)) {
            None => list.iter().map(|_| Self::new(BTreeMap::new())).collect(),
            Some(given) => {
                let tables = one_or_many(&given.value).iter().map(|value| {
                    Some(Self::of_table(value.as_table()?, &given.origin, &given.base))
                });
                let Some(readers) = tables.collect::<Option<Vec<_>>>() else {
                    return self
                        .refuse(key, &format!("expected a list of tables, as in [[{key}]]"));
                };
                *list = readers.iter().map(|_| blank()).collect();
                readers
            }
        };
        for (index, (mut reader, item)) in readers.into_iter().zip(list).enumerate() {
            read(&mut reader, item);
            if let Err(Error::Config { key: inner, origin, problem, .. }) = reader.finish() {
                self.error.get_or_insert(error::config(
                    format!("{key}[{index}].{inner}"),
                    origin,
                    problem,
                ));
            }
        }
    }

    pub(crate) fn of_table(table: &Table, origin: &str, base: &Path) -> Self {
        let mut reader =
            Self { table_origin: Some(origin.to_owned()), ..Self::new(BTreeMap::new()) };
        for (key, value) in table {
            let given = Given {
                key: key.clone(),
                value: value.clone(),
                text: None,
                origin: origin.to_owned(),
                base: base.to_owned(),
            };
            if let Some(twin) = reader.given.insert(plain_name(key), given) {
                reader.refuse(key, &format!("it is also given as {}", twin.key));
            }
        }
        reader
    }

    pub(crate) fn refuse(&mut self, key: &str, problem: &str) {
        let origin = self.given.get(&plain_name(key)).map(|given| given.origin.as_str());
        let origin = origin.or(self.table_origin.as_deref()).unwrap_or("the program");
        self.error.get_or_insert_with(|| error::config(key, origin, problem));
    }

    pub(crate) fn finish(mut self) -> Result<()> {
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
                let problem = match equivalents::of(name).filter(|_| self.table_origin.is_none()) {
                    Some(advice) => format!("unknown key; {advice}"),
                    None => format!("unknown key; the nearest known one is {}", self.nearest(name)),
                };
                return Err(error::config(&given.key, &given.origin, problem));
            }
        }
        self.error.map_or(Ok(()), Err)
    }

    /// A right key in the wrong section is nearer than any misspelling.
    fn nearest(&self, name: &str) -> &'static str {
        let name: String = name.chars().take(100).collect();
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
