//! The settings that name files and folders.

use std::path::{Path, PathBuf};

use toml::Value;

use super::Resume;
use super::rules::Rule;

pub(super) struct OnePath;

impl Rule for OnePath {
    type Value = PathBuf;

    fn parse(&self, value: &Value, base: &Path) -> Option<PathBuf> {
        let path = value.as_str().filter(|path| !path.is_empty())?;
        let in_home =
            path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        Some(in_home.unwrap_or_else(|| base.join(path)))
    }

    fn show(&self, value: &PathBuf) -> Option<Value> {
        Some(std::path::absolute(value).ok()?.to_str()?.into())
    }

    fn allowed(&self) -> String {
        "a path".to_owned()
    }
}

/// A folder, or else a name on the hub, which is kept as it is.
pub(super) struct ModelPath;

impl Rule for ModelPath {
    type Value = PathBuf;

    fn parse(&self, value: &Value, base: &Path) -> Option<PathBuf> {
        let (path, name) = (OnePath.parse(value, base)?, value.as_str()?);
        Some(if !path.exists() && is_hub_name(name) { name.into() } else { path })
    }

    fn show(&self, value: &PathBuf) -> Option<Value> {
        let name = value.to_str().filter(|name| !value.exists() && is_hub_name(name));
        name.map(Value::from).or_else(|| OnePath.show(value))
    }

    fn allowed(&self) -> String {
        "a folder, or a name on the hub such as \"HuggingFaceTB/SmolLM2-135M\"".to_owned()
    }
}

/// Whether `name` has the form `owner/model`.
pub(crate) fn is_hub_name(name: &str) -> bool {
    name.split_once('/').is_some_and(|(owner, model)| is_plain(owner) && is_plain(model))
}

pub(crate) fn is_revision(revision: &str) -> bool {
    revision.split('/').all(is_plain)
}

fn is_plain(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// A branch, a tag or a commit on the hub. It becomes part of an address, and of a path in the cache.
pub(super) struct Revision;

impl Rule for Revision {
    type Value = String;

    fn parse(&self, value: &Value, _: &Path) -> Option<String> {
        value.as_str().map(str::to_owned)
    }

    fn accepts(&self, revision: &String) -> bool {
        is_revision(revision)
    }

    fn show(&self, value: &String) -> Option<Value> {
        Some(value.as_str().into())
    }

    fn allowed(&self) -> String {
        "the name of a branch, a tag or a commit, in quotes".to_owned()
    }
}

pub(super) struct ResumeFrom;

impl Rule for ResumeFrom {
    type Value = Resume;

    fn parse(&self, value: &Value, base: &Path) -> Option<Resume> {
        match value.as_str()?.trim().eq_ignore_ascii_case("auto") {
            true => Some(Resume::Auto),
            false => OnePath.parse(value, base).map(Resume::From),
        }
    }

    fn show(&self, value: &Resume) -> Option<Value> {
        match value {
            Resume::Auto => Some("auto".into()),
            Resume::From(folder) => OnePath.show(folder),
        }
    }

    fn allowed(&self) -> String {
        "a run's output folder, or \"auto\"".to_owned()
    }
}
