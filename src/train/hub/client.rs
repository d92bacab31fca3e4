//! Requests to the hub, which are tried again after a fault that may pass.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::settings;

/// Each waits twice as long as the one before. A download that gets further has them all again.
const RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The most that the hub may ask us to wait. Its rate limits are over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(301);
const REDIRECTS: u32 = 5;
const PROGRESS_EVERY: Duration = Duration::from_secs(3);

pub(super) struct Client {
    agent: Agent,
    /// The model's.
    name: String,
    /// Whether a fault is tried again. A run that has a cached copy does not wait to learn of a newer one.
    pub(super) is_patient: bool,
    /// A hub that was never reached is not waited for.
    has_answered: Cell<bool>,
}

/// What the hub says of a file.
pub(super) enum Entry {
    Present(Metadata),
    /// It is not certain if a mirror may only lack it.
    Absent {
        is_certain: bool,
    },
}

pub(super) struct Metadata {
    pub(super) commit: Option<String>,
    /// The name of its content in the cache.
    pub(super) etag: Option<String>,
    pub(super) size: Option<u64>,
}

enum Fault {
    /// With the time that the hub asks us to wait.
    Passing(String, Option<Duration>),
    Lasting(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Lasting(error)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Client {
    pub(super) fn new(name: &str, is_patient: bool) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .accept_encoding("identity")
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost);
        Self {
            agent: config.build().into(),
            name: name.to_owned(),
            is_patient,
            has_answered: Cell::new(false),
        }
    }

    fn address(&self, revision: &str, file: &str) -> String {
        format!(
            "{}/{}/resolve/{}/{file}",
            settings::endpoint(),
            self.name,
            revision.replace('/', "%2F")
        )
    }

    fn send(
        &self,
        mut request: RequestBuilder<WithoutBody>,
        silence: Duration,
        redirects: u32,
    ) -> Result<Response<Body>, Fault> {
        if let Some(token) = settings::token() {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let limit = Some(silence);
        let config = request.config().timeout_resolve(limit).timeout_connect(limit);
        let config = config.timeout_per_read(limit).timeout_per_write(limit);
        let config = config.max_redirects(redirects).max_redirects_will_error(redirects > 0);
        let response = config.build().call().map_err(|error| {
            let cause = format!("it is no folder, and the hub cannot be reached: {error}");
            let was_connected = match &error {
                ureq::Error::Io(error) => {
                    use io::ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
                    matches!(error.kind(), ConnectionAborted | ConnectionReset | UnexpectedEof)
                }
                ureq::Error::Timeout(what) => {
                    !matches!(what, ureq::Timeout::Resolve | ureq::Timeout::Connect)
                }
                _ => false,
            };
            match was_connected || self.has_answered.get() {
                true => Fault::Passing(cause, None),
                false => Fault::Lasting(io::Error::other(cause)),
            }
        })?;
        self.has_answered.set(true);
        Ok(response)
    }

    /// Calls `attempt` with the number of failures since `progress` last reached a new height.
    fn retry<T>(
        &self,
        progress: impl Fn() -> u64,
        attempt: impl Fn(u32) -> Result<T, Fault>,
    ) -> io::Result<T> {
        let (mut failures, mut furthest) = (0, progress());
        loop {
            let (cause, asked) = match attempt(failures) {
                Ok(value) => return Ok(value),
                Err(Fault::Lasting(error)) => return Err(error),
                Err(Fault::Passing(cause, asked)) => (cause, asked),
            };
            if progress() > furthest {
                (failures, furthest) = (0, progress());
            }
            if failures == RETRIES || !self.is_patient {
                return Err(io::Error::other(cause));
            }
            let wait =
                (FIRST_WAIT * (1 << failures)).max(asked.unwrap_or_default().min(LONGEST_WAIT));
            tracing::warn!("{}: {cause}; trying again in {wait:?}", self.name);
            std::thread::sleep(wait);
            failures += 1;
        }
    }

    pub(super) fn entry(&self, revision: &str, file: &str) -> io::Result<Entry> {
        self.retry(|| 0, |failures| self.try_entry(revision, file, failures))
    }

    fn try_entry(&self, revision: &str, file: &str, failures: u32) -> Result<Entry, Fault> {
        let silence = settings::timeout("HF_HUB_ETAG_TIMEOUT", failures);
        let head =
            |address: &str, redirects| self.send(self.agent.head(address), silence, redirects);
        // A redirect to the content has the hub's own headers, which the store behind it lacks.
        let mut address = self.address(revision, file);
        let mut response = head(&address, 0)?;
        let is_only_redirect = |it: &Response<Body>| {
            it.status().is_redirection() && header(it, "x-linked-etag").is_none()
        };
        for _ in 0..REDIRECTS {
            let within_hub = header(&response, "location").filter(|it| it.starts_with('/'));
            let Some(path) = within_hub.filter(|_| is_only_redirect(&response)) else { break };
            let endpoint = settings::endpoint();
            address = format!("{}{path}", Vec::from_iter(endpoint.split('/').take(3)).join("/"));
            response = head(&address, 0)?;
        }
        if is_only_redirect(&response) && header(&response, "x-repo-commit").is_none() {
            response = head(&address, REDIRECTS)?;
        }
        let is_content = response.status().is_success();
        let code = header(&response, "x-error-code");
        if response.status() == 404 && file != crate::train::source::CONFIG_FILE {
            return Ok(Entry::Absent { is_certain: code == Some("EntryNotFound") });
        } else if !is_content && !response.status().is_redirection() {
            return Err(refusal(&response, file));
        }
        let either = |linked, own| {
            header(&response, linked).or(header(&response, own).filter(|_| is_content))
        };
        // These become names of files.
        let name = |it: &str| {
            let is_plain =
                !it.is_empty() && it.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
            is_plain.then(|| it.to_owned())
        };
        Ok(Entry::Present(Metadata {
            commit: header(&response, "x-repo-commit").and_then(name),
            etag: either("x-linked-etag", "etag")
                .and_then(|it| name(it.trim_start_matches("W/").trim_matches('"'))),
            size: either("x-linked-size", "content-length").and_then(|it| it.parse().ok()),
        }))
    }

    /// Appends to `target` what it lacks of the file, which has `size` bytes.
    pub(super) fn download(
        &self,
        commit: &str,
        file: &str,
        size: Option<u64>,
        target: &File,
    ) -> io::Result<()> {
        tracing::info!("downloading {file}");
        let done = || target.metadata().map_or(0, |it| it.len());
        self.retry(done, |failures| {
            if size.is_some_and(|size| done() > size) {
                target.set_len(0)?;
            }
            if size == Some(done()) {
                return Ok(());
            }
            let mut request = self.agent.get(self.address(commit, file));
            if done() > 0 {
                request = request.header("range", format!("bytes={}-", done()));
            }
            let silence = settings::timeout("HF_HUB_DOWNLOAD_TIMEOUT", failures);
            let response = self.send(request, silence, REDIRECTS)?;
            let is_rest = header(&response, "content-range")
                .is_some_and(|it| it.starts_with(&format!("bytes {}-", done())));
            match response.status().as_u16() {
                206 if is_rest => {}
                200 => target.set_len(0)?,
                206 | 416 => {
                    target.set_len(0)?;
                    return Err(Fault::Passing(
                        format!("the hub sends another range of {file}"),
                        None,
                    ));
                }
                _ => return Err(refusal(&response, file)),
            }
            copy(response.into_body().into_reader(), target, file, size)?;
            match size.filter(|&size| size != done()) {
                Some(size) => Err(Fault::Passing(
                    format!("{file} has {} bytes, and not {size}", done()),
                    None,
                )),
                None => Ok(()),
            }
        })
    }
}

fn copy(
    mut body: impl Read,
    mut target: &File,
    file: &str,
    size: Option<u64>,
) -> Result<(), Fault> {
    let (mut done, mut shown, mut buffer) =
        (target.metadata()?.len(), Instant::now(), vec![0; 1 << 20]);
    let broken = |error| Fault::Passing(format!("the download of {file} broke off: {error}"), None);
    while let read @ 1.. = body.read(&mut buffer).map_err(broken)? {
        target.write_all(&buffer[..read])?;
        done += read as u64;
        if size.is_some_and(|size| done > size) {
            break;
        }
        if shown.elapsed() >= PROGRESS_EVERY || done > 1 << 20 && Some(done) == size {
            let of =
                size.map(|size| format!(" of {}, {}%", ByteSize(size), 100 * done / size.max(1)));
            tracing::info!("{file}: {}{}", ByteSize(done), of.unwrap_or_default());
            shown = Instant::now();
        }
    }
    Ok(())
}

fn refusal(response: &Response<Body>, file: &str) -> Fault {
    let access = match settings::token() {
        Some(_) => "check that HF_TOKEN is of an account with access",
        None => "set HF_TOKEN to a token of an account with access",
    };
    let answer = format!("the hub answers {} for {file}", response.status());
    let cause = match (header(response, "x-error-code"), response.status().as_u16()) {
        (_, 408 | 429 | 500..) => {
            let is_spent = |limit: &&str| limit.split(';').any(|it| it.trim() == "r=0");
            let reset =
                header(response, "ratelimit").filter(is_spent).and_then(|it| it.rsplit_once("t="));
            let seconds = reset
                .map(|it| it.1)
                .or(header(response, "retry-after"))
                .and_then(|it| it.trim().parse().ok());
            return Fault::Passing(answer, seconds.map(Duration::from_secs));
        }
        (Some("GatedRepo"), _) => {
            format!("it is gated; accept its terms on its page, and {access}")
        }
        (Some("RevisionNotFound"), _) => "it has no such model.revision".to_owned(),
        (Some("EntryNotFound"), _) => "it is not a model in the format of transformers".to_owned(),
        (_, 401 | 403 | 404) => format!(
            "there is no such folder, model or revision, or else it is private or gated; check the name, or {access}"
        ),
        _ => "try again later".to_owned(),
    };
    Fault::Lasting(io::Error::other(format!("{answer}: {cause}")))
}
