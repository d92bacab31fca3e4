//! Downloads from a local server that answers as the Hugging Face hub does, or misbehaves.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::cli::{json_lines, rankwise};
use crate::support::assert_says;
use crate::support::processes::{Ended, Process};
use crate::support::training::{assert_close, expected, json_figures, tiny_llama};

const WEIGHTS: &str = "GET /owner/tiny/resolve/abc1/model.safetensors";

#[derive(Clone, Copy)]
enum Fault {
    Status(u16),
    /// After a thousand bytes of the body.
    Closes,
    Stalls,
    IgnoresRange,
}

#[derive(Default)]
struct State {
    /// Each is for one request whose line begins so.
    faults: Vec<(&'static str, Fault)>,
    /// Each request's line, and the first byte that it has asked for.
    requests: Vec<(String, usize)>,
}

/// It serves the reference model as `owner/tiny`, and with the right token as `owner/gated`.
struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let range = request.iter().find_map(|it| it.strip_prefix("range: bytes=")?.strip_suffix('-'));
    let mut start = range.map_or(0, |it| it.parse().unwrap());
    let mut state = state.lock().unwrap();
    state.requests.push((request[0].clone(), start));
    let due = state.faults.iter().position(|(line, _)| request[0].starts_with(line));
    let fault = due.map(|place| state.faults.remove(place).1);
    drop(state);

    let parts = Vec::from_iter(request[0].split(' ').nth(1).unwrap().splitn(6, '/'));
    let ["", "owner", model, "resolve", revision, file] = parts[..] else { panic!("{request:?}") };
    let has_token = request.iter().any(|line| line.ends_with("Bearer secret"));
    let commit = match revision {
        "main" | "abc1" => Some("abc1"),
        "refs%2Fpr%2F1" | "abc2" => Some("abc2"),
        _ => None,
    };
    let found = match (fault, model, commit) {
        (Some(Fault::Status(status)), ..) => Err((status, "")),
        (_, "gated", _) if !has_token => Err((401, "GatedRepo")),
        (_, "other", _) => Err((404, "RepoNotFound")),
        (.., None) => Err((404, "RevisionNotFound")),
        _ => std::fs::read(tiny_llama().join(file)).map_err(|_| (404, "EntryNotFound")),
    };
    let mut head = |status: u16, len: usize, more: String| {
        write!(
            stream,
            "HTTP/1.1 {status} -\r\ncontent-length: {len}\r\nconnection: close\r\n{more}\r\n\r\n"
        )
    };
    let body = match found {
        Ok(body) => body,
        Err((status, code)) => return head(status, 0, format!("x-error-code: {code}")),
    };
    if matches!(fault, Some(Fault::IgnoresRange)) {
        start = 0;
    }
    let (len, commit) = (body.len(), commit.unwrap());
    let more = format!(
        "x-repo-commit: {commit}\r\netag: \"e{len}\"\r\ncontent-range: bytes {start}-{}/{len}",
        len - 1
    );
    head(if start > 0 { 206 } else { 200 }, len - start, more)?;
    match fault {
        _ if request[0].starts_with("HEAD") => Ok(()),
        Some(Fault::Closes) => stream.write_all(&body[start..][..1000]),
        Some(Fault::Stalls) => {
            stream.write_all(&body[start..][..1000]).and_then(|()| stream.read_exact(&mut [0]))
        }
        _ => stream.write_all(&body[start..]),
    }
}

impl Hub {
    fn new(faults: &[(&'static str, Fault)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { faults: faults.to_vec(), ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                std::thread::spawn(move || answer(stream, &state));
            }
        });
        Self { endpoint, state, home: tempfile::tempdir().unwrap() }
    }

    fn train(&self, settings: &str, variables: &[(&str, &str)]) -> Ended {
        let mut command =
            rankwise(&["train", "train.toml", "--json", "--set=model.path=owner/tiny"]);
        command.args(settings.split_whitespace().map(|it| format!("--set={it}")));
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HOME", self.home.path());
        Process::start(command.env("HF_HOME", "~/hf").envs(variables.iter().copied())).end()
    }

    /// Trains to the reference figures, and gives the log.
    fn passes(&self, settings: &str, variables: &[(&str, &str)]) -> String {
        let ended = self.train(settings, variables);
        let figures = json_figures(&json_lines(&ended)[..8]);
        assert_close(&figures, &expected("expected.json", "clipped"), 2e-5);
        ended.stderr
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hf/hub/models--owner--tiny").join(path)
    }

    /// The first byte that each request of this kind has asked for, since the last call.
    fn requests(&self, kind: &str) -> Vec<usize> {
        let all = std::mem::take(&mut self.state.lock().unwrap().requests);
        all.into_iter().filter(|(line, _)| line.starts_with(kind)).map(|it| it.1).collect()
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_never_fails_over_the_network() {
    let (hub, offline) = (Hub::new(&[]), [("HF_HUB_OFFLINE", "1")]);
    assert_says(hub.train("", &offline).stderr, &["not cached"]);
    assert_eq!(hub.passes("", &[]).matches("downloading model.safetensors").count(), 1);
    assert_eq!(hub.requests(WEIGHTS), [0]);
    hub.passes("", &offline);
    assert!(hub.requests("").is_empty());
    for status in [401, 404, 429, 500] {
        hub.state.lock().unwrap().faults = vec![("", Fault::Status(status)); 99];
        assert_says(hub.passes("", &[]), &["using the cached copy"]);
    }
}

#[test]
fn a_model_that_cannot_be_had_is_named_with_the_cause() {
    let hub = Hub::new(&[]);
    assert_says(hub.train("model.path=owner/other", &[]).stderr, &["owner/other", "404"]);
    assert_says(hub.train("model.revision=v9", &[]).stderr, &["no such model.revision"]);
    assert_says(hub.train("model.path=owner/gated", &[]).stderr, &["it is gated", "set HF_TOKEN"]);
    std::fs::create_dir_all(hub.home.path().join("hf")).unwrap();
    std::fs::write(hub.home.path().join("hf/token"), "secret\n").unwrap();
    hub.passes("model.path=owner/gated", &[]);
}

#[test]
fn passing_faults_are_tried_again_and_a_download_goes_on_by_range() {
    let hub = Hub::new(&[
        ("HEAD /owner/tiny/resolve/main", Fault::Status(429)),
        ("GET /owner/tiny/resolve/abc1/config", Fault::Status(408)),
        (WEIGHTS, Fault::Closes),
        (WEIGHTS, Fault::Stalls),
        (WEIGHTS, Fault::Status(503)),
        (WEIGHTS, Fault::IgnoresRange),
    ]);
    assert_says(
        hub.passes("", &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]),
        &["429", "408", "503", "broke off"],
    );
    assert_eq!(hub.requests(WEIGHTS), [0, 1000, 2000, 2000]);

    let hub = Hub::new(&[(WEIGHTS, Fault::Closes), (WEIGHTS, Fault::Status(403))]);
    assert_says(hub.train("cluster.world_size=1", &[]).stderr, &["403"]);
    hub.passes("", &[]);
    assert_eq!(hub.requests(WEIGHTS), [0, 1000, 1000]);
}

#[test]
fn revisions_share_their_contents_in_the_layout_of_huggingface_hub() {
    let hub = Hub::new(&[]);
    hub.passes("", &[]);
    let len = tiny_llama().join("model.safetensors").metadata().unwrap().len();
    let link = hub.cached("snapshots/abc1/model.safetensors").read_link().unwrap();
    assert_eq!(link, PathBuf::from(format!("../../blobs/e{len}")));
    assert!(hub.cached(".no_exist/abc1/tokenizer.json").is_file());

    hub.requests("");
    hub.passes("cluster.world_size=1", &[]);
    assert_eq!(hub.requests("").len(), 1);
    hub.passes("model.revision=refs/pr/1", &[]);
    assert!(hub.requests("GET").is_empty());
    assert_eq!(std::fs::read_to_string(hub.cached("refs/refs/pr/1")).unwrap(), "abc2");

    hub.passes("train.output=~/out", &[]);
    let settings = std::fs::read_to_string(hub.home.path().join("out/rankwise-settings.toml"));
    assert_says(settings.unwrap(), &[r#"path = "owner/tiny""#, r#"revision = "abc1""#]);
}
