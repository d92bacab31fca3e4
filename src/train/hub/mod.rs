//! Downloads a model from the Hugging Face hub into the cache that `transformers` uses.
//!
//! The `hf-hub` crate either trusts only bundled certificates, which fails behind a company's
//! proxy, or brings some 200 more crates.

mod cache;
mod client;
mod settings;

use std::io;
use std::path::{Path, PathBuf};

use cache::Repository;
use client::{Client, Entry, Metadata};

use super::source::{CONFIG_FILE, GENERATION_FILE, TOKENIZER_COMPANIONS, TOKENIZER_FILE};
use super::{Error, Result};
use crate::checkpoint::pretrained::{INDEX_FILE, WEIGHTS_FILE, shard_names};

/// Downloads the model `name` from the Hugging Face hub, unless it is already cached, and returns the folder of its
/// files. It uses the `main` revision and the same cache as `transformers`, and honours `HF_HUB_OFFLINE`.
pub fn download(name: &str) -> Result<PathBuf> {
    match crate::config::is_hub_name(name) {
        true => fetch(name, None, true, |_| Ok(())),
        false => Err(Error::model(name, "it is no name on the hub")),
    }
}

/// The snapshot of a revision, if the cache has all of it.
pub(super) fn cached(name: &str, revision: Option<&str>) -> Option<PathBuf> {
    Repository::new(&settings::cache_folder()?, name).cached(revision.unwrap_or("main"))
}

/// Does as [`download`] for a revision, and `check` sees its `config.json` before the weights are
/// downloaded.
pub(super) fn fetch(
    name: &str,
    revision: Option<&str>,
    with_weights: bool,
    check: impl Fn(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let cache = settings::cache_folder()
        .ok_or_else(|| Error::model(name, "set HF_HOME to a cache folder"))?;
    let (repository, revision) = (Repository::new(&cache, name), revision.unwrap_or("main"));
    let cached = repository.cached(revision);
    if settings::is_offline() {
        return cached
            .ok_or_else(|| Error::model(name, "it is not cached, and HF_HUB_OFFLINE is set"));
    }
    let download = Download { name, revision, repository, cached: cached.as_deref(), with_weights };
    match (download.run(check), cached.clone()) {
        (Err(error), Some(snapshot)) => {
            tracing::warn!("using the cached copy of {name}: {error}");
            Ok(snapshot)
        }
        (outcome, _) => outcome,
    }
}

struct Download<'a> {
    name: &'a str,
    revision: &'a str,
    repository: Repository,
    /// A snapshot of the revision that can be used as it is.
    cached: Option<&'a Path>,
    with_weights: bool,
}

impl Download<'_> {
    fn commit(&self, client: &Client) -> io::Result<String> {
        if self.revision.len() == 40 && self.revision.bytes().all(|it| it.is_ascii_hexdigit()) {
            return Ok(self.revision.to_owned());
        }
        match client.entry(self.revision, CONFIG_FILE)? {
            Entry::Present(Metadata { commit: Some(commit), .. }) => Ok(commit),
            _ => Err(io::Error::other("the hub named no commit")),
        }
    }

    fn run(&self, check: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
        let Self { name, revision, repository, cached, with_weights } = self;
        let failed = |error: io::Error| Error::model(name, error);
        let whole = cached.filter(|snapshot| repository.knows_tokenizer(snapshot));
        let mut client = Client::new(name, whole.is_none());
        let commit = self.commit(&client).map_err(failed)?;
        let snapshot = repository.snapshot(&commit);
        client.is_patient = whole != Some(&snapshot);
        let lock = match repository.lock() {
            // A cluster's shared cache is often read-only.
            Err(_) if *cached == Some(&snapshot) => return Ok(snapshot),
            lock => lock.map_err(|error| Error::model(&repository.folder, error))?,
        };
        if lock.is_none() && client.is_patient {
            tracing::warn!("each rank may download {name}, since its cache has no locks");
        }
        let try_get = |file: &str| repository.get(&client, &commit, file).map_err(failed);
        let get = |file: &str| match try_get(file)? {
            true => Ok(()),
            false => Err(Error::model(name, format!("the hub has no {file} for it"))),
        };
        get(CONFIG_FILE)?;
        check(&snapshot.join(CONFIG_FILE))?;
        // The weights come last, so a snapshot that has them is whole.
        for file in [TOKENIZER_FILE, GENERATION_FILE].iter().chain(&TOKENIZER_COMPANIONS) {
            try_get(file)?;
        }
        if !with_weights {
            return Ok(snapshot);
        }
        if !try_get(WEIGHTS_FILE)? {
            get(INDEX_FILE)?;
            shard_names(&snapshot.join(INDEX_FILE))?.iter().try_for_each(|shard| get(shard))?;
        }
        repository.remember(revision, &commit).map_err(failed).map(|()| snapshot)
    }
}
