//! Text to tokens.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::source::read_json;
use super::{Error, Result};

/// The tokenizer keeps some hundred bytes for each byte of its input, so long texts go in pieces.
const PIECE_BYTES: usize = 1 << 20;
/// How byte 0 is spelled in a byte-level vocabulary.
const BYTE_ZERO: &str = "\u{100}";

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The `tokenizer.json` that it was made from.
    pub(super) json: String,
}

/// A tokenizer whose 256 tokens are the bytes. Byte 0 ends a document.
pub(super) fn of_bytes() -> Result<Tokenizer> {
    // The byte-level format spells bytes that do not print with the characters from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => stand_ins.next().unwrap_or_default(),
    };
    let vocab: Map<_, _> = (0..=255).map(|byte| (spell(byte).to_string(), json!(byte))).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    let definition = json!({
        "version": "1.0", "added_tokens": [], "model": model, "pre_tokenizer": bytes, "decoder": bytes,
    });
    Tokenizer::new(&definition).map_err(|error| Error::model(super::source::TOKENIZER_FILE, error))
}

impl Tokenizer {
    pub(super) fn from_file(path: &Path) -> Result<Self> {
        Self::new(&read_json(path)?).map_err(|error| Error::model(path, error))
    }

    fn new(definition: &Value) -> tokenizers::Result<Self> {
        let json = definition.to_string();
        let mut inner: tokenizers::Tokenizer = json.parse()?;
        inner.with_padding(None).with_truncation(None)?;
        Ok(Self { inner, json })
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// The token that ends a document, if it has one of the usual ones.
    pub(super) fn end_of_text(&self) -> Option<u32> {
        let usual = ["<|endoftext|>", "<|end_of_text|>", "</s>", BYTE_ZERO];
        usual.into_iter().find_map(|token| self.inner.token_to_id(token))
    }

    /// The tokens of a document, with those that the tokenizer puts at its start.
    pub(super) fn encode(&self, mut text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let (piece, rest) = text.split_at(piece_end(text));
            tokens.extend(self.inner.encode_fast(piece, tokens.is_empty())?.get_ids());
            text = rest;
        }
        Ok(tokens)
    }
}

/// Tokens rarely reach across the start of a line that is not indented, so a piece ends there.
fn piece_end(text: &str) -> usize {
    if text.len() <= PIECE_BYTES {
        return text.len();
    }
    let starts_line = |pair: &[u8]| pair[0] == b'\n' && !pair[1].is_ascii_whitespace();
    let newline = text.as_bytes()[..PIECE_BYTES].windows(2).rposition(starts_line);
    newline.map_or(text.floor_char_boundary(PIECE_BYTES), |newline| newline + 1)
}
