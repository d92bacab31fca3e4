//! What the first release made of the data's paths, for the checkpoints that it has saved.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use rankwise_engine::mix::mix;

use super::fields::Columns;
use super::lines::each_line;
use super::record::Record;
use super::{Source, files, formats};

/// It ignored these keys, or passed their values to the template as they were.
const NEW_KEYS: [&str; 8] = [
    "\"weight\"",
    "\"completion_mask\"",
    "\"assistant_masks\"",
    "\"position_ids\"",
    "\"seq_lengths\"",
    "\"system\":",
    "\"tools\"",
    "\"tool_calls\"",
];

pub(in crate::train) struct Version1 {
    /// That of the files which it took.
    pub(in crate::train) digest: u64,
    /// Whether their rows may now have other tokens or labels.
    pub(in crate::train) has_other_rows: bool,
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

impl Version1 {
    /// `None` if it could not have read them.
    pub(in crate::train) fn read(paths: &[PathBuf], source: &Source) -> Option<Self> {
        let mut found = Self { digest: 0, has_other_rows: false };
        for path in paths {
            let is_taken =
                |it: &PathBuf| it.is_file() && has_ending(it, &["txt", "md", "jsonl", "ndjson"]);
            let files = match path.is_dir() {
                true => files::entries(path).ok()?.into_iter().filter(is_taken).collect(),
                false => vec![path.clone()],
            };
            files.iter().try_for_each(|file| found.add(file, source))?;
        }
        Some(found)
    }

    fn add(&mut self, path: &Path, source: &Source) -> Option<()> {
        let is_json = has_ending(path, &["jsonl", "ndjson", "json"]);
        let sum = formats::checksum(path).ok()?;
        self.digest = sum.into_iter().chain([is_json.into()]).fold(self.digest, mix);
        let is_new =
            |text: &str| source.tokenizer.as_ref().is_some_and(|it| it.differs_from_version1(text));
        let mut is_first = true;
        let check = |_: &[u8], line: &str| {
            self.has_other_rows = self.has_other_rows
                || match is_json.then(|| Record::parse(line, &Columns::new())) {
                    None => std::mem::take(&mut is_first) && is_new(line),
                    Some(Ok(Some(Record::Text(text) | Record::Completion([text, _])))) => {
                        is_new(&text)
                    }
                    Some(_) => NEW_KEYS.iter().any(|key| line.contains(key)) || is_new(""),
                };
            Ok(())
        };
        each_line(path, (BufReader::new(File::open(path).ok()?), 1), check).ok()
    }
}
