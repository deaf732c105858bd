//! Whatever a model writes, the parser must not depend on where its tokens cut the text.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use super::*;

fn joined(parts: impl Iterator<Item = ReplyPart>) -> Vec<ReplyPart> {
    let mut whole = Vec::new();
    for part in parts {
        match (whole.last_mut(), part) {
            (Some(ReplyPart::Text(text)), ReplyPart::Text(more))
            | (Some(ReplyPart::Reasoning(text)), ReplyPart::Reasoning(more))
            | (Some(ReplyPart::Arguments(text)), ReplyPart::Arguments(more)) => *text += &more,
            (_, part) => whole.push(part),
        }
    }
    whole
}

const FRAGMENTS: [&str; 24] = [
    "<think>",
    "</think>",
    "\n",
    "é ",
    "<tool_call>",
    "</tool_call>",
    r#"{"name": "say", "arguments": "#,
    r#"{"text": "} \" {"}"#,
    "}",
    "[TOOL_CALLS]",
    "[",
    "]",
    ",",
    "say",
    "[ARGS]",
    "<function=say>\n",
    "<parameter=text>\n",
    "<parameter=n>",
    "[1, True]",
    "\n</parameter>",
    "</function>",
    "<|tool_call_start|>[say",
    "(text='it\\'s', n=None)",
    "<|tool_call>call:say{text:<|\"|>a\\<|\"|>}",
];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]
    #[test]
    fn any_output_parses_the_same_however_it_is_cut(
        format in 0..=MARKED_CALLS.len(),
        (is_required, is_reasoning) in any::<(bool, bool)>(),
        fragments in prop::collection::vec(select(&FRAGMENTS[..]), 0..12),
    ) {
        let parameters = json!({"properties": {"text": {"type": "string"}}});
        let functions = vec![Function { index: 0, name: "say".into(), parameters, is_strict: false }];
        let choice = CallChoice { functions, is_required, allows_several: true };
        let rules = Arc::new(ReplyRules {
            reasoning: Some(&REASONING_FORMATS[0]),
            beginning: if is_reasoning { Beginning::InReasoning } else { Beginning::MayReason },
            calls: Some(CallRules::new(MARKED_CALLS.get(format).unwrap_or(&BARE_CALLS), choice)),
            has_constraint: false,
        });
        let parse = |pieces: Vec<String>| {
            let mut parser = ReplyParser::new(rules.clone());
            let parts: Vec<_> = pieces.iter().flat_map(|piece| parser.push(piece, false)).collect();
            joined(parts.into_iter().chain(parser.finish()))
        };
        let whole = fragments.concat();
        prop_assert_eq!(parse(whole.chars().map(String::from).collect()), parse(vec![whole]));
    }
}
