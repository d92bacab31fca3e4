//! Downloads a model from the Hugging Face hub into the cache that `transformers` uses.
//!
//! The `hf-hub` crate either trusts only bundled certificates, which fails behind a company's
//! proxy, or brings some 200 more crates.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, RequestBuilder};

use super::source::{CONFIG_FILE, GENERATION_FILE, TOKENIZER_COMPANIONS, TOKENIZER_FILE};
use super::{Error, Result};
use crate::checkpoint::pretrained::{INDEX_FILE, WEIGHTS_FILE, shard_names};

const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const PROGRESS_EVERY: Duration = Duration::from_secs(3);
/// The client has no limit on silence, so one file's whole download has a generous one.
const DOWNLOAD_LIMIT: Duration = Duration::from_hours(6);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || {
        variable("XDG_CACHE_HOME").map(PathBuf::from).or(Some(std::env::home_dir()?.join(".cache")))
    };
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn cache_folder() -> Option<PathBuf> {
    variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")))
}

/// `HF_TOKEN`, or else what `hf auth login` has stored.
fn token() -> Option<String> {
    let file =
        || variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(file()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// The folder that holds the files of the model with this name on the Hugging Face hub. They are
/// downloaded unless they are in the cache already.
pub fn download(name: &str) -> Result<PathBuf> {
    match crate::config::is_hub_name(name) {
        true => fetch(name, |_| Ok(())),
        false => Err(Error::model(name, "it is no name on the hub")),
    }
}

/// Does as [`download`], and `check` sees its `config.json` before the weights are
/// downloaded.
pub(super) fn fetch(name: &str, check: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let failed = |error: io::Error| Error::model(name, error);
    let cache =
        cache_folder().ok_or_else(|| Error::model(name, "set HF_HOME to a cache folder"))?;
    let repository = cache.join(format!("models--{}", name.replace('/', "--")));
    let (main, snapshots) = (repository.join("refs/main"), repository.join("snapshots"));
    let cached =
        || Some(snapshots.join(fs::read_to_string(&main).ok()?.trim())).filter(|s| s.is_dir());
    if variable("HF_HUB_OFFLINE")
        .is_some_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase()))
    {
        return cached()
            .ok_or_else(|| Error::model(name, "it is not cached, and HF_HUB_OFFLINE is set"));
    }
    let mut hub = Hub::new(name);
    let commit = match (hub.newest_commit(), cached()) {
        (Ok(commit), _) => commit,
        (Err(error), Some(snapshot)) => {
            tracing::warn!("using the cached copy of {name}: {error}");
            return Ok(snapshot);
        }
        (Err(error), None) => return Err(failed(error)),
    };

    let snapshot = snapshots.join(&commit);
    let lock =
        fs::create_dir_all(&snapshot).and_then(|()| File::create(repository.join("rankwise.lock")));
    let lock = match lock {
        // A cluster's shared cache is often read-only.
        Err(_) if cached().as_ref() == Some(&snapshot) => return Ok(snapshot),
        lock => lock.map_err(|error| Error::model(&repository, error))?,
    };
    // Ranks that share the cache take turns, and all but the first find the files there.
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => lock.lock().map_err(failed)?,
        Err(TryLockError::Error(cause)) => {
            tracing::warn!("each rank may download {name}, since its cache has no locks: {cause}");
            hub.partial = format!("{:016x}.partial", rand::random::<u64>());
        }
        Ok(()) => {}
    }
    let try_get = |file: &str| hub.download(&commit, file, &snapshot).map_err(failed);
    let get = |file: &str| match try_get(file)? {
        true => Ok(()),
        false => Err(Error::model(name, format!("the hub has no {file} for it"))),
    };
    get(CONFIG_FILE)?;
    check(&snapshot.join(CONFIG_FILE))?;
    for file in [TOKENIZER_FILE, GENERATION_FILE].iter().chain(&TOKENIZER_COMPANIONS) {
        try_get(file)?;
    }
    if !try_get(WEIGHTS_FILE)? {
        get(INDEX_FILE)?;
        shard_names(&snapshot.join(INDEX_FILE))?.iter().try_for_each(|shard| get(shard))?;
    }
    if cached().as_ref() != Some(&snapshot) {
        fs::create_dir_all(repository.join("refs"))
            .and_then(|()| fs::write(&main, commit))
            .map_err(failed)?;
    }
    Ok(snapshot)
}

struct Hub {
    agent: Agent,
    /// The address under which each revision's files are.
    base: String,
    /// The end of the name of a file that is being downloaded.
    partial: String,
}

impl Hub {
    fn new(name: &str) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(ANSWER_LIMIT))
            .timeout_connect(Some(ANSWER_LIMIT))
            .timeout_global(Some(DOWNLOAD_LIMIT));
        let endpoint =
            variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self {
            agent: config.build().into(),
            partial: "partial".to_owned(),
            base: format!("{}/{name}/resolve", endpoint.trim_end_matches('/')),
        }
    }

    fn newest_commit(&self) -> io::Result<String> {
        let request = authorized(self.agent.head(format!("{}/main/{CONFIG_FILE}", self.base)));
        let response = request.config().timeout_global(Some(ANSWER_LIMIT)).build().call();
        let response = response.map_err(unreachable_hub)?;
        if !response.status().is_success() {
            return Err(refusal(&response, CONFIG_FILE));
        }
        let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        let commit =
            commit.filter(|id| !id.is_empty() && id.bytes().all(|b| b.is_ascii_hexdigit()));
        commit.map(str::to_owned).ok_or_else(|| io::Error::other("the hub named no commit"))
    }

    /// Says whether the model has this file.
    fn download(&self, commit: &str, file: &str, snapshot: &Path) -> io::Result<bool> {
        let path = snapshot.join(file);
        if path.exists() {
            return Ok(true);
        }
        let request = authorized(self.agent.get(format!("{}/{commit}/{file}", self.base)));
        let response = request.call().map_err(unreachable_hub)?;
        match response.status().as_u16() {
            200 => tracing::info!("downloading {file}"),
            404 => return Ok(false),
            _ => return Err(refusal(&response, file)),
        }
        let partial = snapshot.join(format!("{file}.{}", self.partial));
        let mut target = File::create(&partial)?;
        let (size, mut body) =
            (response.body().content_length(), response.into_body().into_reader());
        let (mut done, mut shown) = (0, Instant::now());
        while let bytes @ 1.. = io::copy(&mut (&mut body).take(1 << 20), &mut target)? {
            done += bytes;
            if shown.elapsed() >= PROGRESS_EVERY || done > 1 << 20 && Some(done) == size {
                let of = size
                    .map(|size| format!(" of {}, {}%", ByteSize(size), 100 * done / size.max(1)));
                tracing::info!("{file}: {}{}", ByteSize(done), of.unwrap_or_default());
                shown = Instant::now();
            }
        }
        target.sync_all()?;
        fs::rename(partial, path).map(|()| true)
    }
}

fn authorized<B>(request: RequestBuilder<B>) -> RequestBuilder<B> {
    match token() {
        Some(token) => request.header("authorization", format!("Bearer {token}")),
        None => request,
    }
}

fn refusal(response: &ureq::http::Response<ureq::Body>, file: &str) -> io::Error {
    let code = response.headers().get("x-error-code").and_then(|code| code.to_str().ok());
    let access = match token() {
        Some(_) => "check that HF_TOKEN is of an account with access",
        None => "set HF_TOKEN to a token of an account with access",
    };
    let cause = match (code, response.status().as_u16()) {
        (Some("GatedRepo"), _) => {
            format!("it is gated; accept its terms on its page, and {access}")
        }
        (Some("EntryNotFound"), _) => "it is not a model in the format of transformers".to_owned(),
        (_, 401 | 403 | 404) => {
            format!(
                "there is no such folder or model, or else it is private or gated; check the name, or {access}"
            )
        }
        _ => "try again later".to_owned(),
    };
    io::Error::other(format!("the hub answers {} for {file}: {cause}", response.status()))
}

fn unreachable_hub(error: ureq::Error) -> io::Error {
    io::Error::other(format!("it is no folder, and the hub cannot be reached: {error}"))
}
