//! A table with a header, whose cells are divided by commas, semicolons or tabs.

use std::io::{BufRead, Read};
use std::path::Path;

use csv::{ReaderBuilder, StringRecord};
use serde_json::value::RawValue;

use super::{Columns, MAX_LINE_BYTES, TOO_LONG, TakeRow};
use crate::train::data::record;

/// The parser ends an open quote at the end of the input. This last record is then within a cell.
const END: &str = "\0";
/// The cells of these keys are text even if they look like JSON.
const TEXT_KEYS: [&str; 5] = ["text", "system", "instruction", "input", "output"];

/// A column that rows are made from.
struct Column {
    place: usize,
    name: String,
    /// Ours, which `data.columns` may give this name.
    key: String,
}

pub(super) fn each_row(
    mut reader: impl BufRead,
    path: &Path,
    columns: &Columns,
    take: TakeRow<'_>,
) -> Result<(), String> {
    let delimiter = delimiter(reader.fill_buf().map_err(|it| it.to_string())?, path, columns);
    let end = format!("\n{END}\n");
    let input = reader.chain(end.as_bytes()).take(MAX_LINE_BYTES);
    let mut table = builder(delimiter).from_reader(input);
    let (mut cells, mut header) = (StringRecord::new(), None);
    while table.read_record(&mut cells).map_err(|it| it.to_string())? {
        if table.get_ref().limit() == 0 {
            return Err(TOO_LONG.to_owned());
        }
        table.get_mut().set_limit(MAX_LINE_BYTES);
        if cells.as_slice().ends_with(&end) {
            return Err("a quote is never closed".to_owned());
        } else if cells.iter().eq([END]) || cells.as_slice().trim().is_empty() {
            continue;
        } else if cells.as_slice().contains(END) {
            return Err("it has a zero byte, so it is not UTF-8 text; it may be UTF-16".to_owned());
        }
        match &header {
            None => header = Some((read_header(&cells, columns)?, cells.len())),
            Some((used, width)) if *width == cells.len() => take(&object(used, &cells))?,
            Some((_, width)) => {
                let (count, line) = (cells.len(), cells.position().map_or(0, |it| it.line()));
                return Err(format!("line {line} has {count} cells, and the header has {width}"));
            }
        }
    }
    Ok(())
}

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

/// The one that gives a header with a row's keys, or else the one that gives the most names.
fn delimiter(start: &[u8], path: &Path, columns: &Columns) -> u8 {
    let merit = |&delimiter: &u8| {
        let mut records = builder(delimiter).from_reader(start).into_records().flatten();
        let header = records.find(|it| !it.as_slice().trim().is_empty()).unwrap_or_default();
        (read_header(&header, columns).is_ok(), header.len())
    };
    // A header of one name has no delimiter, and then the last of these counts.
    let is_tsv =
        path.file_name().is_some_and(|it| it.to_string_lossy().to_lowercase().contains(".tsv"));
    let all = if is_tsv { b",;\t" } else { b"\t;," };
    all.iter().copied().max_by_key(merit).unwrap_or(b',')
}

fn read_header(header: &StringRecord, columns: &Columns) -> Result<Vec<Column>, String> {
    let mut used = Vec::<Column>::new();
    let mut names = Vec::from_iter(header.iter().map(str::trim));
    for (place, given) in names.iter_mut().enumerate() {
        let Some((name, key)) = record::known_name(given, columns) else { continue };
        if used.iter().any(|it| it.name == name) {
            return Err(format!("the header has {name:?} twice"));
        }
        used.push(Column { place, name: name.to_owned(), key: key.to_owned() });
        *given = name;
    }
    record::check_names(&names, columns).map(|()| used)
}

fn object(used: &[Column], cells: &StringRecord) -> String {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let pairs = used.iter().map(|Column { place, name, key }| {
        let cell = &cells[*place];
        let is_text = match key.as_str() {
            "prompt" | "completion" => !is_chat(cell),
            key => TEXT_KEYS.contains(&key),
        };
        let json = || serde_json::from_str::<&RawValue>(cell).ok();
        let value = match cell.trim() {
            _ if is_text => quoted(cell),
            "" => "null".to_owned(),
            // Python and spreadsheets write these with capitals.
            flag if flag.eq_ignore_ascii_case("false") => "false".to_owned(),
            _ => json().map_or_else(|| quoted(cell), |it| it.get().replace(['\n', '\r'], "")),
        };
        format!("{}:{value}", quoted(name))
    });
    format!("{{{}}}", Vec::from_iter(pairs).join(","))
}

/// Whether a prompt or a completion is a list of messages.
fn is_chat(cell: &str) -> bool {
    let list = cell.starts_with('[').then(|| serde_json::from_str::<Vec<serde_json::Value>>(cell));
    list.and_then(Result::ok).is_some_and(|all| {
        !all.is_empty()
            && all.iter().all(|it| it["role"].is_string() && it.get("content").is_some())
    })
}
