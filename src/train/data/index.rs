//! Where in the files the records and the text are. It has an entry for each few KiB, not for each row.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rankwise_engine::mix::mix;

use super::fields::Columns;
use super::lines::{each_line, files_at, is_json};
use super::record::{self, Record};
use super::{Error, Result, Row, Source, problem};

/// Finding a record parses up to this much before it.
const RECORD_EXTENT_BYTES: u64 = 8 << 10;
/// Chats and completions are tokenized at the start for this many bytes, to learn their lengths.
const SAMPLE_BYTES: u64 = 512 << 10;

/// Long enough that few rows reach from one extent into another.
pub(super) fn text_extent_bytes(seq_len: usize) -> u64 {
    (16 * seq_len as u64).max(64 << 10)
}

/// Some whole lines of a file.
pub(super) struct Extent {
    pub(super) file: usize,
    pub(super) start: u64,
    len: u64,
    first_line: usize,
    /// The records that are one row each, in all earlier extents.
    pub(super) rows_before: u64,
    crc32: u32,
}

/// Of the records that have been made into rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Measured {
    pub(super) rows: usize,
    pub(super) tokens: usize,
    pub(super) longest: usize,
    pub(super) cut: usize,
    has_target: bool,
    sampled_bytes: u64,
}

#[derive(Default)]
pub(super) struct Index {
    pub(super) files: Vec<PathBuf>,
    pub(super) columns: Columns,
    pub(super) records: Vec<Extent>,
    pub(super) text: Vec<Extent>,
    pub(super) rows: u64,
    pub(super) text_bytes: u64,
    pub(super) measured: Measured,
    pub(super) digest: u64,
}

/// An extent that still grows.
struct Open(Extent, crc32fast::Hasher);

impl Open {
    fn close(open: &mut Option<Self>, is_due: impl FnOnce(u64) -> bool) -> Option<Extent> {
        let Self(extent, sum) = open.take_if(|it| is_due(it.0.len))?;
        Some(Extent { crc32: sum.finalize(), ..extent })
    }
}

impl Index {
    pub(super) fn build(
        paths: &[PathBuf],
        columns: &Columns,
        source: &Source,
        seq_len: usize,
    ) -> Result<Self> {
        let first =
            paths.first().ok_or_else(|| Error::setting("data.path", "training needs data"))?;
        let files = paths.iter().map(|path| files_at(path)).collect::<Result<Vec<_>>>()?.concat();
        let names = columns.iter().flat_map(|(key, name)| [key, name]);
        let digest = names.map(|it| crc32fast::hash(it.as_bytes()).into()).fold(0, mix);
        let mut index = Self { files, columns: columns.clone(), digest, ..Self::default() };
        (0..index.files.len()).try_for_each(|file| index.add_file(file, source, seq_len))?;
        let Measured { rows, has_target, .. } = index.measured;
        if !has_target && rows as u64 == index.rows && index.text_bytes == 0 {
            let cause = match index.rows {
                0 => "it has no rows and no text",
                _ => "no row has a target after its first token and within train.seq_len",
            };
            return Err(problem(first, None, format!("there is nothing to predict: {cause}")));
        }
        Ok(index)
    }

    fn add_file(&mut self, file: usize, source: &Source, seq_len: usize) -> Result<()> {
        let path = &self.files[file].clone();
        let reader = File::open(path).map_err(|error| problem(path, None, error))?;
        let (mut records, mut text, mut whole) = (None, None, crc32fast::Hasher::new());
        let (mut start, mut first_line, is_json) = (0, 1, is_json(path));
        let (limit, before) = (text_extent_bytes(seq_len), (self.text.len(), self.text_bytes));
        each_line(path, (BufReader::with_capacity(1 << 16, reader), 1), |bytes, line| {
            let rows_before = self.rows;
            let begun = || {
                Open(
                    Extent { file, start, len: 0, first_line, rows_before, crc32: 0 },
                    Default::default(),
                )
            };
            // Tokens rarely reach across the start of a line that is not indented.
            let is_seam = is_json || !line.starts_with(char::is_whitespace);
            self.records.extend(Open::close(&mut records, |len| len >= RECORD_EXTENT_BYTES));
            self.text.extend(Open::close(&mut text, |len| {
                len >= if is_seam { limit } else { 4 * limit }
            }));
            let record = if is_json { Record::parse(line, &self.columns)? } else { None };
            if !is_json
                && first_line == 1
                && matches!(Record::parse(line, &self.columns), Ok(Some(_)))
            {
                tracing::warn!(
                    "{} is read as plain text; JSON lines need the ending .jsonl",
                    path.display()
                );
            }
            let words = match &record {
                Some(Record::Text(words)) => words,
                Some(record) => {
                    self.add_record(record, bytes.len() as u64, source, seq_len)?;
                    records.get_or_insert_with(begun);
                    ""
                }
                None => line,
            };
            let has_words = !words.trim().is_empty();
            if has_words {
                record::tokenizer(source)?;
                self.text_bytes += words.len() as u64;
            }
            if has_words || !is_json {
                text.get_or_insert_with(begun);
            }
            for Open(extent, sum) in [&mut records, &mut text].into_iter().flatten() {
                extent.len += bytes.len() as u64;
                sum.update(bytes);
            }
            whole.update(bytes);
            (start, first_line) = (start + bytes.len() as u64, first_line + 1);
            Ok(())
        })?;
        self.records.extend(Open::close(&mut records, |_| true));
        self.text.extend(Open::close(&mut text, |_| true));
        if self.text_bytes == before.1 {
            self.text.truncate(before.0);
        }
        self.digest =
            [start, whole.finalize().into(), is_json.into()].into_iter().fold(self.digest, mix);
        Ok(())
    }

    fn add_record(
        &mut self,
        record: &Record,
        bytes: u64,
        source: &Source,
        seq_len: usize,
    ) -> Result<(), String> {
        self.rows += 1;
        let measured = &mut self.measured;
        if !matches!(record, Record::Ids(..)) && !source.has_unknown_tokens() {
            measured.sampled_bytes += bytes;
            if measured.sampled_bytes > SAMPLE_BYTES {
                return record.check(source);
            }
        }
        let row @ Row { tokens, is_cut, .. } = &record.row(source, seq_len)?;
        measured.rows += 1;
        measured.tokens += tokens.len();
        measured.longest = tokens.len().max(measured.longest);
        measured.cut += usize::from(*is_cut);
        measured.has_target |= row.predicted() > 0;
        Ok(())
    }

    /// Calls `take` with each of its lines.
    pub(super) fn read(
        &self,
        extent: &Extent,
        mut take: impl FnMut(&str) -> Result<(), String>,
    ) -> Result<()> {
        let (path, mut bytes) = (&self.files[extent.file], vec![0; extent.len as usize]);
        match File::open(path).and_then(|file| file.read_exact_at(&mut bytes, extent.start)) {
            Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => {
                Err(problem(path, None, error))
            }
            Ok(()) if crc32fast::hash(&bytes) == extent.crc32 => {
                each_line(path, (&bytes[..], extent.first_line), |_, line| take(line))
            }
            _ => Err(problem(path, None, "it has changed since the run began")),
        }
    }
}
