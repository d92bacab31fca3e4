//! The formats of data files. Each gives lines, which are plain text or one JSON object each.

mod arrow;
mod cells;
mod csv;
mod json_array;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::fields::Columns;
use super::lines::{MAX_LINE_BYTES, TOO_LONG, each_line};
use super::{Error, Result, problem};

const BUFFER_BYTES: usize = 64 << 10;
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Format {
    JsonLines,
    /// One array of objects, or else JSON Lines.
    Json,
    Parquet,
    Arrow,
    Csv,
    Text,
}

const ENDINGS: [(&str, Format); 10] = [
    ("jsonl", Format::JsonLines),
    ("ndjson", Format::JsonLines),
    ("json", Format::Json),
    ("parquet", Format::Parquet),
    ("arrow", Format::Arrow),
    ("feather", Format::Arrow),
    ("csv", Format::Csv),
    ("tsv", Format::Csv),
    ("txt", Format::Text),
    ("md", Format::Text),
];

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Zstd,
}

const COMPRESSIONS: [(&str, Compression); 4] = [
    ("gz", Compression::Gzip),
    ("gzip", Compression::Gzip),
    ("zst", Compression::Zstd),
    ("zstd", Compression::Zstd),
];

/// What a file's name says.
pub(super) struct Name {
    /// In lower case, and without the endings that are known.
    pub(super) stem: String,
    pub(super) format: Option<Format>,
    compression: Option<Compression>,
}

impl Name {
    pub(super) fn of(path: &Path) -> Self {
        fn strip<T: Copy>(name: &mut String, endings: &[(&str, T)]) -> Option<T> {
            let (stem, own) = name.rsplit_once('.')?;
            let &(_, meaning) = endings.iter().find(|(ending, _)| *ending == own)?;
            name.truncate(stem.len());
            Some(meaning)
        }
        let mut stem = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let compression = strip(&mut stem, &COMPRESSIONS);
        let format = strip(&mut stem, &ENDINGS);
        Self { stem, format, compression }
    }

    /// For an error.
    pub(super) fn endings() -> String {
        ENDINGS.map(|(ending, _)| format!(".{ending}")).join(", ")
    }
}

/// How the lines of a file relate to its bytes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) is_json: bool,
    /// Whether they are the file's own bytes, which can be read again from any place.
    pub(super) is_seekable: bool,
    /// Whether they stand for the rows of a table or an array, and not for lines of the file.
    is_table: bool,
}

impl Layout {
    /// Makes an error at a line name the row instead, if that is what the file has.
    pub(super) fn locate(self, error: Error) -> Error {
        match error {
            Error::Data { path, line: Some(row), problem: what } if self.is_table => {
                problem(&path, None, format!("row {row}: {what}"))
            }
            error => error,
        }
    }
}

enum Content {
    Lines(Box<dyn BufRead>),
    JsonArray(Box<dyn BufRead>),
    Csv(Box<dyn BufRead>),
    Parquet(File),
    Arrow(File),
}

/// A data file that is read once, from its start to its end.
pub(super) struct Reader<'a> {
    path: &'a Path,
    content: Content,
    pub(super) layout: Layout,
}

/// Takes one row, which is a JSON object with no line end in it.
type TakeRow<'a> = &'a mut dyn FnMut(&str) -> Result<(), String>;

impl<'a> Reader<'a> {
    pub(super) fn open(path: &'a Path) -> Result<Self> {
        let Name { format, compression, .. } = Name::of(path);
        let format = format.unwrap_or(Format::Text);
        let content = content(path, format, compression).map_err(|it| problem(path, None, it))?;
        let is_table = !matches!(content, Content::Lines(_));
        let layout = Layout {
            is_json: format != Format::Text,
            is_seekable: !is_table && compression.is_none(),
            is_table,
        };
        Ok(Self { path, content, layout })
    }

    /// Calls `take` with each line's bytes and its text.
    pub(super) fn each_line(
        self,
        columns: &Columns,
        mut take: impl FnMut(&[u8], &str) -> Result<(), String>,
    ) -> Result<()> {
        let Self { path, content, .. } = self;
        let (mut rows, mut line) = (0, String::new());
        let mut take_row = |row: &str| {
            if row.len() as u64 >= MAX_LINE_BYTES {
                return Err(TOO_LONG.to_owned());
            }
            line.clear();
            line.extend([row, "\n"]);
            take(line.as_bytes(), &line).map(|()| rows += 1)
        };
        let outcome = match content {
            Content::Lines(reader) => return each_line(path, (reader, 1), take),
            Content::JsonArray(reader) => json_array::each_row(reader, &mut take_row),
            Content::Csv(reader) => csv::each_row(reader, path, columns, &mut take_row),
            Content::Parquet(file) => arrow::each_parquet_row(file, columns, &mut take_row),
            Content::Arrow(file) => arrow::each_ipc_row(file, columns, &mut take_row),
        };
        outcome.map_err(|what| problem(path, None, format!("row {}: {what}", rows + 1)))
    }
}

fn content(path: &Path, format: Format, compression: Option<Compression>) -> io::Result<Content> {
    let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
    if file.fill_buf()?.starts_with(LFS_POINTER) {
        return Err(io::Error::other("it only points to the data; fetch that with `git lfs pull`"));
    }
    let buffered = |it: Box<dyn Read>| Box::new(BufReader::with_capacity(BUFFER_BYTES, it));
    let mut reader: Box<dyn BufRead> = match (format, compression) {
        (Format::Parquet, None) => return File::open(path).map(Content::Parquet),
        (Format::Arrow, None) => return File::open(path).map(Content::Arrow),
        // pandas advises this name for a Parquet file that is compressed within.
        (Format::Parquet, Some(_)) if file.buffer().starts_with(b"PAR1") => {
            return File::open(path).map(Content::Parquet);
        }
        (Format::Parquet | Format::Arrow, Some(_)) => {
            return Err(io::Error::other("decompress it first, since it is not read in order"));
        }
        (_, None) => Box::new(file),
        (_, Some(Compression::Gzip)) => {
            buffered(Box::new(flate2::bufread::MultiGzDecoder::new(file)))
        }
        (_, Some(Compression::Zstd)) => buffered(Box::new(zstd::Decoder::with_buffer(file)?)),
    };
    let start = reader.fill_buf()?;
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
    let (mark, is_array) = (start.len() - text.len(), text.trim_ascii_start().starts_with(b"["));
    Ok(match format {
        Format::Json if is_array => {
            reader.consume(mark);
            Content::JsonArray(reader)
        }
        Format::Csv => Content::Csv(reader),
        _ => Content::Lines(reader),
    })
}

/// The length and the CRC-32 of a file.
pub(super) fn checksum(path: &Path) -> Result<[u64; 2]> {
    let sum = || {
        let mut reader = flate2::CrcReader::new(File::open(path)?);
        let len = io::copy(&mut reader, &mut io::sink())?;
        Ok([len, reader.crc().sum().into()])
    };
    sum().map_err(|error: io::Error| problem(path, None, error))
}
