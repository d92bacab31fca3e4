//! Tokens to text, one at a time. Special tokens have their text too.

use tokenizers::{
    DecodeStream, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Tokenizer,
};

use super::source::TOKENIZER_FILE;
use super::{Error, Result};

/// A character has at most so many bytes, which may each be a token.
const CHARACTER_TOKENS: usize = 4;

type Stream<'a> = DecodeStream<
    'a,
    ModelWrapper,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub(super) struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    stream: Stream<'a>,
    /// The tokens whose text has not been given, since it ends within a character.
    held: Vec<u32>,
}

fn failed(cause: tokenizers::Error) -> Error {
    Error::model(TOKENIZER_FILE, cause)
}

impl<'a> Decoder<'a> {
    /// A tokenizer may drop the space before a text's first word, so it is given the last character `before`.
    pub(super) fn new(tokenizer: &'a Tokenizer, before: &[u32]) -> Result<Self> {
        let mut stream = tokenizer.decode_stream(false);
        for count in 1..=before.len().min(CHARACTER_TOKENS) {
            let last = &before[before.len() - count..];
            let text = tokenizer.decode(last, false).map_err(failed)?;
            if !text.ends_with(char::REPLACEMENT_CHARACTER) {
                last.iter().try_for_each(|&token| stream.step(token).map(drop)).map_err(failed)?;
                break;
            }
        }
        Ok(Self { tokenizer, stream, held: Vec::new() })
    }

    /// The text that this token completes.
    pub(super) fn step(&mut self, token: u32) -> Result<String> {
        self.held.push(token);
        match self.stream.step(token) {
            Ok(None) => Ok(String::new()),
            Ok(Some(text)) => {
                self.held.clear();
                Ok(text)
            }
            // A model may give bytes that are no UTF-8, which can spoil text that has been given already.
            Err(_) => self.flush(),
        }
    }

    /// The text of what it holds, with U+FFFD for bytes that are no character.
    pub(super) fn flush(&mut self) -> Result<String> {
        let held = std::mem::take(&mut self.held);
        *self = Self::new(self.tokenizer, &held)?;
        self.tokenizer.decode(&held, false).map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Decoder, Tokenizer};

    #[test]
    fn characters_of_several_tokens_and_invalid_bytes_spoil_no_other_text() {
        let vocab = json!({"▁a": 0, "<0x0A>": 1, "<0xC3>": 2, "<0xA9>": 3});
        let decoders = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let definition = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "decoder": {"type": "Sequence", "decoders": decoders},
        });
        let tokenizer: Tokenizer = definition.to_string().parse().unwrap();
        let text = |before: &[u32], tokens: &[u32]| {
            let mut decoder = Decoder::new(&tokenizer, before).unwrap();
            let given = String::from_iter(tokens.iter().map(|&it| decoder.step(it).unwrap()));
            given + &decoder.flush().unwrap()
        };
        assert_eq!(text(&[0, 2, 3], &[2, 3, 0]), "é a");
        assert_eq!(text(&[0], &[0, 1, 2, 0, 0]), " a\n\u{fffd} a a");
        assert_eq!(text(&[], &[0, 2]), "a\u{fffd}");
    }
}
