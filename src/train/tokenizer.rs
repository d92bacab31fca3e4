//! Text to tokens.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{Encoding, NormalizerWrapper, PreTokenizerWrapper};

use super::decoder::Decoder;
use super::source::{CONFIG_FILE, TOKENIZER_COMPANIONS, TOKENIZER_FILE, read_json};
use super::template::Template;
use super::{Error, Result};

/// The tokenizer keeps some hundred bytes for each byte of its input, so long texts go in pieces.
const PIECE_BYTES: usize = 256 << 10;
/// How byte 0 is spelled in a byte-level vocabulary.
const BYTE_ZERO: &str = "\u{100}";

/// The class for which `transformers` takes `tokenizer.json` as it is.
pub(super) const PLAIN_CLASS: &str = "PreTrainedTokenizerFast";

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The `tokenizer.json` that it was made from.
    pub(super) json: String,
    /// Where its other files are.
    pub(super) folder: Option<PathBuf>,
    /// Only chats need it, so only they are told what is wrong with it.
    template: Result<Template, String>,
    /// The `eos_token` of its config.
    pub(super) named_end: Option<u32>,
    /// If the model beside it has overridden its class: its config for a folder that has no model.
    pub(super) config_without_class: Option<Map<String, Value>>,
    /// One more than its largest id.
    vocabulary: usize,
    /// Whether its config has changed where the file marks the start of a word.
    has_other_prefixes: bool,
    /// If it marks the start of a text as that of a word: itself without that, for a text's later pieces.
    within: OnceLock<Option<tokenizers::Tokenizer>>,
}

/// What a text begins.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    /// It gets the tokens that the tokenizer puts there, once.
    Document,
    /// Its template has written those.
    Chat,
    /// It goes on from another piece.
    Nothing,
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
    Tokenizer::new(&definition).map_err(|error| Error::model(TOKENIZER_FILE, error))
}

impl Tokenizer {
    pub(super) fn from_file(path: &Path) -> Result<Self> {
        let mut tokenizer =
            Self::new(&read_json(path)?).map_err(|error| Error::model(path, error))?;
        // Under another name, the files beside it may be another tokenizer's.
        let Some(folder) = path.parent().filter(|_| path.ends_with(TOKENIZER_FILE)) else {
            return Ok(tokenizer);
        };
        let read = |name| {
            let path = Some(folder.join(name)).filter(|path| path.exists());
            path.as_deref().map(read_json::<Value>).transpose().map(Option::unwrap_or_default)
        };
        let mut config = read(TOKENIZER_COMPANIONS[0])?;
        // `transformers` ignores the class that these models name.
        if matches!(read(CONFIG_FILE)?["model_type"].as_str(), Some("mistral" | "ministral"))
            && let Some(keys) = config.as_object_mut()
        {
            keys.insert("tokenizer_class".to_owned(), PLAIN_CLASS.into());
            tokenizer.config_without_class = Some(keys.clone());
        }
        // `transformers` 5 splits words for this class in GPT-2's way, whatever the file says. SmolLM2's
        // says otherwise for white space before a digit.
        let class = config["tokenizer_class"].as_str().unwrap_or_default();
        if class.starts_with("GPT2Tokenizer") {
            let split = ByteLevel::default().add_prefix_space(config["add_prefix_space"] == true);
            tokenizer.inner.with_pre_tokenizer(Some(split));
        }
        // Some byte-level tokenizers name this class too, and their files are right.
        if class.trim_start_matches("Code").starts_with("LlamaTokenizer")
            && tokenizer.inner.token_to_id("▁").is_some()
        {
            let scheme = match (&config["add_prefix_space"], &config["legacy"]) {
                (Value::Bool(false), _) => PrependScheme::Never,
                (_, Value::Bool(true)) if !class.starts_with("Code") => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            let split = Metaspace::new('▁', scheme, false);
            let inner = &mut tokenizer.inner;
            tokenizer.has_other_prefixes = inner.get_normalizer().is_some()
                || inner.get_pre_tokenizer() != Some(&split.clone().into());
            inner.with_pre_tokenizer(Some(split));
            inner
                .with_normalizer(None::<NormalizerWrapper>)
                .map_err(|error| Error::model(path, error))?;
        }
        let end = config["eos_token"].get("content").unwrap_or(&config["eos_token"]).as_str();
        tokenizer.named_end = end.and_then(|end| tokenizer.inner.token_to_id(end));
        let added = tokenizer.inner.get_added_vocabulary().get_vocab().keys().map(String::as_str);
        let template =
            Template::open(folder, &Vec::from_iter(added.filter(|it| !it.trim().is_empty())));
        Ok(Self { template, folder: Some(folder.to_owned()), ..tokenizer })
    }

    fn new(definition: &Value) -> tokenizers::Result<Self> {
        let json = definition.to_string();
        let mut inner: tokenizers::Tokenizer = json.parse()?;
        inner.with_padding(None).with_truncation(None)?;
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        Ok(Self {
            inner,
            json,
            folder: None,
            named_end: None,
            config_without_class: None,
            template: Err(Template::missing()),
            vocabulary,
            has_other_prefixes: false,
            within: OnceLock::new(),
        })
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    pub(super) fn template(&self) -> Result<&Template, String> {
        self.template.as_ref().map_err(String::clone)
    }

    /// Whether it has one, sound or not.
    pub(super) fn has_template(&self) -> bool {
        !self.template.as_ref().is_err_and(|problem| *problem == Template::missing())
    }

    pub(super) fn digest(&self) -> u64 {
        let template = self.template.as_ref().map_or(0, |template| template.digest);
        u64::from(crc32fast::hash(self.json.as_bytes())) << 32 | u64::from(template)
    }

    /// The token that ends a document, if its config names one or it has a usual one.
    pub(super) fn end_of_text(&self) -> Option<u32> {
        let usual = ["<|endoftext|>", "<|end_of_text|>", "</s>", BYTE_ZERO];
        self.named_end.or_else(|| usual.into_iter().find_map(|token| self.inner.token_to_id(token)))
    }

    /// The token that ends a reply in its chat template.
    pub(super) fn end_of_turn(&self) -> Option<u32> {
        self.inner.token_to_id(self.template.as_ref().ok()?.end_of_turn()?)
    }

    /// Whether the first release may have given other tokens to a document that begins so.
    pub(super) fn differs_from_version1(&self, text: &str) -> bool {
        let start = self.inner.encode_fast(&text[..text.floor_char_boundary(64)], true);
        self.has_other_prefixes || start.is_ok_and(|it| repeated_start(&it) > 0)
    }

    /// What tokenizes the piece at this offset of a text, and whether it adds the tokens of a start.
    fn for_piece(&self, start: Start, offset: usize) -> (&tokenizers::Tokenizer, bool) {
        if offset == 0 && start != Start::Nothing {
            return (&self.inner, start == Start::Document);
        }
        let within = self.within.get_or_init(|| {
            let PreTokenizerWrapper::Metaspace(mut split) = self.inner.get_pre_tokenizer()?.clone()
            else {
                return None;
            };
            split.set_prepend_scheme(PrependScheme::Never);
            let mut within = self.inner.clone();
            within.with_pre_tokenizer(Some(split));
            Some(within)
        });
        (within.as_ref().unwrap_or(&self.inner), false)
    }

    pub(super) fn encode(&self, text: &str, start: Start) -> tokenizers::Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for (offset, piece) in pieces(text) {
            let (tokenizer, adds) = self.for_piece(start, offset);
            let encoding = tokenizer.encode_fast(piece, adds)?;
            tokens.extend(&encoding.get_ids()[repeated_start(&encoding)..]);
        }
        Ok(tokens)
    }

    /// For the tokens that follow those `before`.
    pub(super) fn decoder(&self, before: &[u32]) -> Result<Decoder<'_>> {
        Decoder::new(&self.inner, before)
    }

    /// Tokenizes a text until it has `enough` tokens, and gives each token's bytes too.
    pub(super) fn locate(
        &self,
        text: &str,
        start: Start,
        enough: usize,
    ) -> tokenizers::Result<(Vec<u32>, Vec<Range<usize>>)> {
        let (mut tokens, mut places) = (Vec::new(), Vec::new());
        for (offset, piece) in pieces(text) {
            let (tokenizer, adds) = self.for_piece(start, offset);
            let encoding = tokenizer.encode(piece, adds)?;
            let first = repeated_start(&encoding);
            tokens.extend(&encoding.get_ids()[first..]);
            let offsets = encoding.get_offsets()[first..].iter();
            places.extend(offsets.map(|(start, end)| offset + start..offset + end));
            if tokens.len() >= enough {
                break;
            }
        }
        Ok((tokens, places))
    }
}

/// The number of tokens that the tokenizer has put before a text, if the text itself begins with the same.
fn repeated_start(encoding: &Encoding) -> usize {
    let added = encoding.get_special_tokens_mask().iter().take_while(|&&it| it == 1).count();
    let (start, text) = encoding.get_ids().split_at(added);
    if text.starts_with(start) { added } else { 0 }
}

/// Each with its offset.
fn pieces(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        end += piece_end(&text[start..]);
        (start < end).then(|| (start, &text[start..end]))
    })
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
