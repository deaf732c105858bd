//! Outputs in the models' own formats must pass the grammar, and parse wherever they are cut.

use proptest::prelude::*;
use serde_json::json;
use tokenizers::{AddedToken, Tokenizer};

use super::*;
use crate::text::grammar::{Constraint, GrammarCompiler};

const END: &str = "<end>";
const ARGUMENTS: &str = r#"{"text": "} \" {"}"#;

/// One token for each ASCII character, and the given special ones.
fn tokenizer(special: &[&str]) -> Tokenizer {
    let vocab: Map<String, Value> = (0..128_u8).map(|byte| (char::from(byte).into(), byte.into())).collect();
    let file = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "decoder": {"type": "Fuse"}});
    let mut tokenizer: Tokenizer = file.to_string().parse().unwrap();
    tokenizer
        .add_special_tokens(special.iter().chain([&END]).map(|text| AddedToken::from(*text, true)))
        .unwrap();
    tokenizer
}

fn rules(template: &str, allow_text: bool) -> CallRules {
    let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]});
    let function = |index, name: &str| Function {
        index,
        name: name.into(),
        parameters: schema.as_object().unwrap().clone(),
    };
    let functions = vec![function(0, "say"), function(1, "shout")];
    CallRules { format: CallFormat::of_template(template), functions, allow_text, allow_several: true }
}

/// The output's text and its calls, or `None` if the grammar forbids it.
fn read(rules: &CallRules, special: &[&str], output: &str) -> Option<(String, Vec<(String, String)>)> {
    let tokenizer = tokenizer(special);
    let vocabulary = Vocabulary::new(&tokenizer);
    let end = tokenizer.token_to_id(END).unwrap();
    let compiler = GrammarCompiler::new(&vocabulary, end as usize + 1, &[end]).unwrap();
    let mut grammar = compiler.compile(Constraint::ToolCalls(rules.clone()), &vocabulary).unwrap();
    let mut mask = grammar.first_mask.clone();
    let mut parser = CallParser::new(rules.clone());
    let mut parts = Vec::new();
    for &id in tokenizer.encode(format!("{output}{END}"), false).unwrap().get_ids() {
        if mask[id as usize / 8] >> (id % 8) & 1 == 0 {
            return None;
        } else if vocabulary.is_special(id) {
            parts.extend(parser.push_special(&vocabulary.text(id)));
        } else {
            parts.extend(parser.push(&vocabulary.text(id)));
        }
        if id != end {
            mask = grammar.mask_after(id).unwrap();
        }
    }
    parts.extend(parser.finish());
    let reading = join(parts);
    if special.is_empty() {
        let mut parser = CallParser::new(rules.clone());
        let at_once = parser.push(output).into_iter().chain(parser.finish());
        assert_eq!(join(at_once.collect()), reading);
    }
    Some(reading)
}

fn join(parts: Vec<ReplyPart>) -> (String, Vec<(String, String)>) {
    let (mut text, mut calls) = (String::new(), Vec::new());
    for part in parts {
        match part {
            ReplyPart::Text(more) => text += &more,
            ReplyPart::Call { name } => calls.push((name, String::new())),
            ReplyPart::Arguments(more) => calls.last_mut().unwrap().1 += &more,
        }
    }
    (text, calls)
}

fn call(name: &str) -> String {
    format!(r#"{{"name": "{name}", "arguments": {ARGUMENTS}}}"#)
}

fn reading(text: &str, names: &[&str]) -> Option<(String, Vec<(String, String)>)> {
    Some((text.into(), names.iter().map(|name| (name.to_string(), ARGUMENTS.into())).collect()))
}

#[test]
fn tagged_calls_may_follow_text() {
    let tagged = |name| format!("<tool_call>\n{}\n</tool_call>", call(name));
    let two = format!("{}\n{}", tagged("shout"), tagged("say"));
    let (auto, required) = (rules("<tool_call>", true), rules("<tool_call>", false));
    for special in [&[][..], &TAGS] {
        assert_eq!(
            read(&auto, special, &format!("One <moment. {two}")),
            reading("One <moment. ", &["shout", "say"])
        );
        assert_eq!(read(&auto, special, &tagged("say")), reading("", &["say"]));
        assert_eq!(read(&auto, special, "No <tool"), reading("No <tool", &[]));
        assert_eq!(read(&auto, special, &tagged("whisper")), None);
        assert_eq!(read(&required, special, &two), reading("", &["shout", "say"]));
        assert_eq!(read(&required, special, "No"), None);
        assert_eq!(read(&CallRules { allow_several: false, ..required.clone() }, special, &two), None);
    }
}

#[test]
fn listed_calls_follow_their_marker() {
    for marker in ["[TOOL_CALLS]", "<|tool_call|>"] {
        let output = format!("{marker} [{}, {}]", call("say"), call("shout"));
        for special in [&[][..], &[marker]] {
            assert_eq!(read(&rules(marker, true), special, &output), reading("", &["say", "shout"]));
            assert_eq!(read(&rules(marker, false), special, &output), reading("", &["say", "shout"]));
            assert_eq!(read(&rules(marker, true), special, &format!("{marker} []")), None);
        }
    }
}

#[test]
fn granite_may_write_a_plain_tag_for_its_marker() {
    let (auto, special) = (rules("<|tool_call|>", true), ["<|tool_call|>"]);
    assert_eq!(read(&auto, &special, &format!("<tool_call>[{}]", call("say"))), reading("", &["say"]));
    assert_eq!(read(&auto, &special, &format!("So <tool_call>[{}]", call("say"))), reading("So ", &["say"]));
    assert_eq!(read(&auto, &special, "<tool_call>no call"), None);
}

#[test]
fn a_bare_call_is_told_from_other_json_by_its_name() {
    let auto = rules("", true);
    assert_eq!(read(&auto, &[], &call("say")), reading("", &["say"]));
    assert_eq!(read(&auto, &[], &call("Ada")), reading(&call("Ada"), &[]));
    assert_eq!(read(&auto, &[], r#"{"name": "say", "arguments": {"text": 1}}"#), None);
    let llama = rules(r#"{"name": function name, "parameters": dictionary}"#, false);
    assert_eq!(read(&llama, &[], &call("shout").replace("arguments", "parameters")), reading("", &["shout"]));
}

proptest! {
    #[test]
    fn any_output_parses_the_same_however_it_is_cut(
        template in r"|<tool_call>|<\|tool_call\|>",
        allow_text: bool,
        pieces in prop::collection::vec(r#"<tool_call>|<tool|_call>|\{"name": "say", "arguments": |[{}"\\é\[ ]{0,3}"#, 0..12),
    ) {
        let parse = |pieces: &[String]| {
            let mut parser = CallParser::new(rules(&template, allow_text));
            let parts: Vec<_> = pieces.iter().flat_map(|piece| parser.push(piece)).collect();
            join(parts.into_iter().chain(parser.finish()).collect())
        };
        prop_assert_eq!(parse(&pieces), parse(&[pieces.concat()]));
    }
}
