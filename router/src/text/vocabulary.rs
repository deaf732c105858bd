//! The bytes that each token adds to a text.

use std::borrow::Cow;
use std::collections::HashMap;

use llguidance::token_bytes_from_tokenizer_json;
use serde_json::json;
use tokenizers::{Decoder, DecoderWrapper, Tokenizer};

pub struct Vocabulary {
    bytes: Vec<Box<[u8]>>,
    special: Vec<bool>,
    special_ids: HashMap<String, u32>,
    /// As SentencePiece does, since it spells a text's first word with a space too.
    pub drops_first_space: bool,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let pieces = tokenizer.get_vocab(true);
        let size = pieces.values().max().map_or(0, |&id| id as usize + 1);
        let decoder = tokenizer.get_decoder();
        let mut vocabulary = Self {
            bytes: vec![Box::default(); size],
            special: vec![false; size],
            special_ids: HashMap::new(),
            drops_first_space: decoder
                .is_some_and(|it| it.decode(vec!["▁a".into()]).is_ok_and(|text| text == "a")),
        };
        for (piece, id) in pieces {
            vocabulary.bytes[id as usize] = token_bytes(piece, decoder).into();
        }
        for (id, added) in tokenizer.get_added_tokens_decoder() {
            if added.special {
                vocabulary.special[id as usize] = true;
                vocabulary.bytes[id as usize] = added.content.as_bytes().into();
                vocabulary.special_ids.insert(added.content, id);
            }
        }
        vocabulary
    }

    /// Empty for the ids that pad a model's vocabulary beyond its tokenizer's.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], |bytes| bytes)
    }

    /// The token on its own, where part of a character becomes U+FFFD.
    pub fn text(&self, token: u32) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(token))
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.get(token as usize).is_some_and(|&special| special)
    }

    pub fn find_special(&self, text: &str) -> Option<u32> {
        self.special_ids.get(text).copied()
    }
}

fn token_bytes(piece: String, decoder: Option<&DecoderWrapper>) -> Vec<u8> {
    let Some(decoder) = decoder else { return format!(" {piece}").into_bytes() };
    // Decoders drop the space at the start of a text, so the piece is decoded after another.
    let text = decoder.decode(vec!["a".into(), piece.clone()]).unwrap_or_default();
    let raw = text.contains(char::REPLACEMENT_CHARACTER).then(|| raw_bytes(&piece, decoder)).flatten();
    raw.unwrap_or_else(|| text.strip_prefix('a').unwrap_or(&text).into())
}

/// For a token with part of a character, which a decoder cannot return. llguidance is not asked for the
/// others, since it knows neither Unigram nor WordPiece, and takes added tokens for plain text.
fn raw_bytes(piece: &str, decoder: &DecoderWrapper) -> Option<Vec<u8>> {
    let decoder = json!(decoder);
    // It finds a byte-level decoder only outside a sequence.
    decoder["decoders"].as_array().into_iter().flatten().chain([&decoder]).find_map(|stage| {
        let file = json!({"decoder": stage, "added_tokens": [], "model": {"vocab": {piece: 0}}});
        token_bytes_from_tokenizer_json(&file).ok()?.pop()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::text::Detokenizer;

    fn tokenizer(pieces: Vec<String>, pre_tokenizer: Value, decoder: Value) -> Tokenizer {
        let vocab: HashMap<_, _> = pieces.into_iter().zip(0..).collect();
        let model = json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true});
        let file = json!({"model": model, "pre_tokenizer": pre_tokenizer, "decoder": decoder});
        file.to_string().parse().unwrap()
    }

    fn byte_level() -> Tokenizer {
        let letters = tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet();
        let mut pieces: Vec<String> = letters.into_iter().map(String::from).collect();
        pieces.sort();
        pieces.extend(["Ġthe", "Ã©", "aÃ", "©b", "ðŁ", "ĺĢ"].map(String::from));
        let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        tokenizer(pieces, stage.clone(), stage)
    }

    fn sentence_piece() -> Tokenizer {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let stages = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        tokenizer(
            bytes.chain(["▁", "a", "b", "é"].map(String::from)).collect(),
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"}),
            json!({"type": "Sequence", "decoders": stages}),
        )
    }

    fn stream(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
        let vocabulary = Vocabulary::new(tokenizer);
        let mut detokenizer = Detokenizer::default();
        let text: String = tokens.iter().map(|&token| detokenizer.push(vocabulary.bytes(token))).collect();
        text + detokenizer.finish()
    }

    proptest! {
        #[test]
        fn any_byte_level_tokens_stream_as_the_library_decodes_them(
            tokens in prop::collection::vec(0..270_u32, 0..60),
        ) {
            let tokenizer = byte_level();
            prop_assert_eq!(stream(&tokenizer, &tokens), tokenizer.decode(&tokens, false).unwrap());
        }

        #[test]
        fn a_continuation_keeps_its_spaces_and_its_split_characters(text in "[ abé😀語\n]{0,20}") {
            for tokenizer in [sentence_piece(), byte_level()] {
                let encoding = tokenizer.encode(text.as_str(), false).unwrap();
                prop_assert_eq!(&stream(&tokenizer, encoding.get_ids()), &text);
            }
        }
    }
}
