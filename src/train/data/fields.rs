//! The keys of a JSON object, whose values are parsed only if they are needed.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

type Result<T> = std::result::Result<T, String>;

/// `data.columns`: for some of our keys, the data's own name.
pub(in crate::train) type Columns = BTreeMap<String, String>;

/// A null counts as absent.
pub(super) struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub(super) fn parse(line: &'a str, columns: &Columns) -> Result<Self> {
        if !line.trim_start().starts_with('{') {
            return Err("it is not a JSON object; each row must be one".to_owned());
        }
        let mut all: BTreeMap<String, &RawValue> = serde_json::from_str(line).map_err(|error| {
            let (cause, column) = (cause(&error), error.column());
            format!(
                "it is not a JSON object: {cause} at column {column}; each line must be a whole one"
            )
        })?;
        all.retain(|_, value| value.get() != "null");
        let check = |name: &String| crate::train::check_case(name, all.keys().map(String::as_str));
        columns.values().try_for_each(check)?;
        let renamed = columns.iter().filter_map(|(key, name)| Some((key.clone(), *all.get(name)?)));
        let renamed = Vec::from_iter(renamed);
        all.retain(|key, _| !columns.iter().any(|(ours, theirs)| key == ours || key == theirs));
        all.extend(renamed);
        Ok(Self(all))
    }

    /// Whether it has the key in any letter case.
    pub(super) fn has(&self, key: &str) -> bool {
        self.raw_in_any_case(key).is_some()
    }

    pub(super) fn raw_in_any_case(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| value.get())
    }

    /// The JSON text of a value.
    pub(super) fn raw(&self, key: &str) -> Result<Option<&'a str>> {
        crate::train::check_case(key, self.0.keys().map(String::as_str))?;
        Ok(self.0.get(key).map(|value| value.get()))
    }

    /// An error says what the value `must` be or do.
    pub(super) fn get<T: DeserializeOwned>(&self, key: &str, must: &str) -> Result<Option<T>> {
        let value = self.raw(key)?.map(serde_json::from_str).transpose();
        value.map_err(|error| format!("{key} must {must}: {}", cause(&error)))
    }

    pub(super) fn require<T: DeserializeOwned>(&self, key: &str, must: &str) -> Result<T> {
        self.get(key, must)?.ok_or_else(|| format!("{key} is missing"))
    }

    /// For an error.
    pub(super) fn keys(&self) -> String {
        let first = self.0.keys().take(20).map(|key| String::from_iter(key.chars().take(40)));
        format!("{:?}", Vec::from_iter(first))
    }
}

fn cause(error: &serde_json::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().chars().take(100).collect()
}
