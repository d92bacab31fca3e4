//! A run's record in its output: the settings in force, and each step's figures as JSON and for TensorBoard.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde_json::Value;

use super::tensorboard;

const SETTINGS_FILE: &str = "rankwise-settings.toml";
const METRICS_FILE: &str = "metrics.jsonl";
/// For a folder whose `metrics.jsonl` is the user's own.
const OTHER_METRICS_FILE: &str = "rankwise-metrics.jsonl";
const EVENTS_FOLDER: &str = "tensorboard";
const EVENTS_ENDING: &str = ".rankwise";
/// Each key of a line with its curve, which has the name that `transformers` gives it.
const CURVES: [(&str, &str); 6] = [
    ("loss", "train/loss"),
    ("grad_norm", "train/grad_norm"),
    ("lr", "train/learning_rate"),
    ("epoch", "train/epoch"),
    ("tokens_per_s", "train/tokens_per_s"),
    ("eval_loss", "eval/loss"),
];

pub(super) struct Metrics {
    output: PathBuf,
    settings: String,
    lines: File,
    events: File,
    /// The step of the last line.
    last: Option<u64>,
}

fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn metrics_in(output: &Path) -> PathBuf {
    let has = |name| output.join(name).exists();
    let is_taken = has(OTHER_METRICS_FILE) || has(METRICS_FILE) && !has(SETTINGS_FILE);
    output.join(if is_taken { OTHER_METRICS_FILE } else { METRICS_FILE })
}

/// Whether this file has a run's figures, which are no data.
pub(super) fn is_record(path: &Path) -> bool {
    let is_named = path.ends_with(METRICS_FILE) || path.ends_with(OTHER_METRICS_FILE);
    is_named && path.with_file_name(SETTINGS_FILE).exists()
}

fn event(line: &Value) -> Vec<u8> {
    // A step with no labels has a loss of 0, which is no point of the curve.
    let has_no_loss = line["skipped"] == true && line["loss"] == 0.0;
    let curves = CURVES.into_iter().skip(if has_no_loss { 2 } else { 0 });
    let scalars = curves.filter_map(|(key, tag)| Some((tag, line[key].as_f64()?)));
    tensorboard::scalars(
        line["time"].as_f64().unwrap_or(0.0),
        line["step"].as_u64().unwrap_or(0),
        scalars,
    )
}

impl Metrics {
    /// A run that is `resumed` after a step of some output's checkpoint takes over that output's figures up to
    /// that step.
    pub(super) fn start(
        output: &Path,
        settings: String,
        resumed: Option<(&Path, u64)>,
    ) -> io::Result<Self> {
        let earlier = resumed.map(|(output, step)| (metrics_in(output), step));
        let history = match earlier.filter(|(path, _)| is_record(path) && path.exists()) {
            Some((path, step)) => Some((File::open(path)?, step)),
            None => None,
        };
        Self::with_history(output, settings, history)
    }

    fn with_history(
        output: &Path,
        settings: String,
        history: Option<(File, u64)>,
    ) -> io::Result<Self> {
        let (path, folder) = (metrics_in(output), output.join(EVENTS_FOLDER));
        if !path.ends_with(METRICS_FILE) {
            tracing::warn!(
                "the figures go to {}, since {METRICS_FILE} there is not a run's",
                path.display()
            );
        }
        fs::create_dir_all(&folder)?;
        for entry in fs::read_dir(&folder)? {
            let old = entry?.path();
            if old.as_os_str().as_encoded_bytes().ends_with(EVENTS_ENDING.as_bytes()) {
                // A running TensorBoard would not go on from a file that has been removed.
                File::create(old)?;
            }
        }
        let events =
            File::create(folder.join(format!("events.out.tfevents.{:.6}{EVENTS_ENDING}", now())))?;
        let draft = path.with_extension("partial");
        let lines =
            File::options().read(true).write(true).create(true).truncate(true).open(&draft)?;
        let (mut writers, mut last) = ([&lines, &events].map(BufWriter::new), None);
        writers[1].write_all(&tensorboard::header(now()))?;
        for (file, done) in history.iter() {
            for text in BufReader::new(file).split(b'\n') {
                // A kill may have cut the last line short.
                let text = text?;
                let line = serde_json::from_slice::<Value>(&text).unwrap_or_default();
                if let Some(step) =
                    line["step"].as_u64().filter(|&step| step <= *done && Some(step) > last)
                {
                    writers[0].write_all(&[&text[..], b"\n"].concat())?;
                    writers[1].write_all(&event(&line))?;
                    last = Some(step);
                }
            }
        }
        writers.into_iter().try_for_each(|mut writer| writer.flush())?;
        lines.sync_all()?;
        // Whichever a kill leaves of these two, the next start chooses the same name.
        if !path.ends_with(METRICS_FILE) {
            File::options().append(true).create(true).open(&path)?;
        }
        fs::write(output.join(SETTINGS_FILE), &settings)?;
        fs::rename(draft, path)?;
        Ok(Self { output: output.to_owned(), settings, lines, events, last })
    }

    /// Takes an object with a `step`, unless that has a line already.
    pub(super) fn add(&mut self, mut line: Value) -> io::Result<()> {
        if line["step"].as_u64() <= self.last {
            return Ok(());
        }
        (self.last, line["time"]) = (line["step"].as_u64(), now().into());
        self.lines.write_all(format!("{line}\n").as_bytes())?;
        self.events.write_all(&event(&line))
    }

    /// Puts the figures so far on the disk, and back in a folder that has been removed and made again.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        if self.lines.metadata()?.nlink() == 0 {
            self.lines.rewind()?;
            let history = Some((self.lines.try_clone()?, u64::MAX));
            *self = Self::with_history(&self.output, self.settings.clone(), history)?;
        }
        self.lines.sync_data()
    }
}
