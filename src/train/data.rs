//! Reads text and JSON Lines files into rows of tokens.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::source::Source;
use super::{Error, Result};

const MAX_LINE_BYTES: u64 = 64 << 20;
const MAX_TEXT_BYTES: u64 = 4 << 30;
const JSON_LINES: [&str; 3] = ["jsonl", "ndjson", "json"];
/// What is taken from a folder.
const IN_FOLDERS: [&str; 4] = ["txt", "md", "jsonl", "ndjson"];

/// Rows of at most `seq_len` tokens.
#[derive(Default, Hash)]
pub(super) struct Rows {
    tokens: Vec<u32>,
    ends: Vec<usize>,
    /// How many rows of `input_ids` were longer, and lost their ends.
    pub(super) cut: usize,
}

impl Rows {
    pub(super) fn read(paths: &[PathBuf], source: &Source, seq_len: usize) -> Result<Self> {
        let Some(first) = paths.first() else {
            return Err(Error::setting("data.path", "training needs data"));
        };
        let mut reader = Reader { rows: Self::default(), unpacked: Vec::new(), source, seq_len };
        for path in paths {
            files_at(path)?.iter().try_for_each(|file| reader.read_file(file))?;
        }
        let Reader { mut rows, unpacked, .. } = reader;
        if unpacked.len() > 1 {
            rows.push(&unpacked);
        }
        if (0..rows.len()).all(|row| rows.get(row).len() < 2) {
            return Err(problem(
                first,
                None,
                "no row has two tokens, so there is nothing to predict",
            ));
        }
        Ok(rows)
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn get(&self, row: usize) -> &[u32] {
        &self.tokens[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    pub(super) fn mean_len(&self) -> usize {
        self.tokens.len() / self.len()
    }

    fn push(&mut self, row: &[u32]) {
        self.tokens.extend(row);
        self.ends.push(self.tokens.len());
    }
}

fn problem(path: &Path, line: Option<usize>, problem: impl Display) -> Error {
    Error::Data { path: path.to_owned(), line, problem: problem.to_string() }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension()
        .is_some_and(|own| extensions.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

/// The file itself, or a folder's data files by name.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let list =
        || fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>();
    let mut files: Vec<PathBuf> = list().map_err(|error| problem(path, None, error))?;
    files.sort();
    let is_skipped = |file: &mut PathBuf| file.is_dir() || !has_extension(file, &IN_FOLDERS);
    let skipped: Vec<_> = files.extract_if(.., is_skipped).collect();
    if let Some(first) = skipped.first() {
        let (count, first) = (skipped.len(), first.display());
        tracing::warn!("skipped {count} entries of a data folder, such as {first}");
    }
    if files.is_empty() {
        return Err(problem(path, None, format!("no file ends in .{}", IN_FOLDERS.join(" or ."))));
    }
    Ok(files)
}

struct Reader<'a> {
    rows: Rows,
    /// Tokens of documents that do not yet fill a row.
    unpacked: Vec<u32>,
    source: &'a Source,
    seq_len: usize,
}

impl Reader<'_> {
    fn read_file(&mut self, path: &Path) -> Result<()> {
        let is_json = has_extension(path, &JSON_LINES);
        let file = File::open(path).map_err(|error| problem(path, None, error))?;
        if !is_json && file.metadata().is_ok_and(|metadata| metadata.len() > MAX_TEXT_BYTES) {
            return Err(problem(path, None, "a text file may have at most 4 GiB"));
        }
        let (mut file, mut bytes, mut document) = (BufReader::new(file), Vec::new(), String::new());
        for number in 1.. {
            let at_line = |what: &dyn Display| problem(path, Some(number), what);
            bytes.clear();
            match (&mut file).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes) {
                Ok(0) => break,
                Ok(read) if read as u64 > MAX_LINE_BYTES => {
                    return Err(at_line(&"it is longer than 64 MiB"));
                }
                read => read.map_err(|error| at_line(&error))?,
            };
            let line = str::from_utf8(&bytes).map_err(|_| at_line(&"it is not UTF-8"))?;
            let line = line.strip_prefix('\u{feff}').filter(|_| number == 1).unwrap_or(line);
            if !is_json {
                // The same text gives the same tokens, whichever system wrote the file.
                document.push_str(&line.replace("\r\n", "\n"));
            } else if !line.trim().is_empty() {
                self.read_row(line).map_err(|what| at_line(&what))?;
            }
        }
        self.add_document(&document).map_err(|what| problem(path, None, what))
    }

    fn read_row(&mut self, line: &str) -> Result<(), String> {
        let row: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default().chars().take(100);
            format!(
                "it is not a JSON object: {} at column {}",
                String::from_iter(cause),
                error.column()
            )
        })?;
        let field = |name| row.get(name).filter(|value| !value.is_null());
        match (field("input_ids"), field("text")) {
            (Some(Value::Array(ids)), _) => {
                let ids = ids.iter().map(|id| {
                    let whole = id.as_u64().ok_or("input_ids must hold whole numbers from 0 up")?;
                    self.known_token(whole)
                });
                let ids = ids.collect::<Result<Vec<_>, _>>()?;
                self.rows.cut += usize::from(ids.len() > self.seq_len);
                self.rows.push(&ids[..ids.len().min(self.seq_len)]);
                Ok(())
            }
            (Some(_), _) => Err("input_ids must be a list".to_owned()),
            (None, Some(Value::String(text))) => self.add_document(text),
            (None, Some(_)) => Err("text must be a string".to_owned()),
            (None, None) => Err("the row has neither text nor input_ids".to_owned()),
        }
    }

    fn known_token(&self, id: u64) -> Result<u32, String> {
        let vocabulary = self.source.architecture.vocabulary;
        let known = (id < vocabulary as u64).then_some(id as u32);
        known.ok_or_else(|| format!("token {id} is not in the model's vocabulary of {vocabulary}"))
    }

    /// Documents end in the end-of-text token, and are packed into full rows.
    fn add_document(&mut self, text: &str) -> Result<(), String> {
        if text.trim().is_empty() {
            return Ok(());
        }
        let missing = "text needs a tokenizer, and the model has none; set model.tokenizer";
        let tokenizer = self.source.tokenizer.as_ref().ok_or(missing)?;
        let mut tokens = tokenizer.encode(text).map_err(|error| error.to_string())?;
        let end = self.source.architecture.end_of_text.filter(|end| tokens.last() != Some(end));
        tokens.extend(end);
        for token in tokens {
            self.unpacked.push(self.known_token(token.into())?);
            if self.unpacked.len() == self.seq_len {
                self.rows.push(&self.unpacked);
                self.unpacked.clear();
            }
        }
        Ok(())
    }
}
