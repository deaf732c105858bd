//! How models write their reasoning and their tool calls. Each format's grammar and parser follow from its
//! description here, in the notation of [`super::words`]. A probe of the chat template chooses the format.

use std::sync::LazyLock;

use super::words::{Word, markers, words};

pub struct ReasoningFormat {
    pub open: Vec<Word>,
    pub close: Vec<Word>,
    /// For models that write in channels: what begins an answer in words. Calls begin in its place.
    pub answer: Vec<Word>,
}

pub static REASONING_FORMATS: LazyLock<[ReasoningFormat; 7]> = LazyLock::new(|| {
    [
        ("<think>", "</think>", ""),
        // Mistral
        ("[THINK]", "[/THINK]", ""),
        // Command R
        ("<|START_THINKING|>", "<|END_THINKING|>", ""),
        // Gemma 4
        ("<|channel> thought", "<channel|>", ""),
        // gpt-oss
        (
            "<|channel|> analysis <|message|>",
            "<|end|> <|start|> assistant",
            "<|channel|> final OR commentary [[ <|constrain|> json ]] <|message|>",
        ),
        // Muse
        ("to=self <|message|>", "<|eom|> <|start|> assistant", "[[ to=user ]] <|message|>"),
        // Inkling
        ("<|content_thinking|>", "<|end_message|> <|message_model|>", "<|content_text|>"),
    ]
    .map(|(open, close, answer)| ReasoningFormat {
        open: words(open),
        close: words(close),
        answer: words(answer),
    })
});

pub struct CallFormat {
    /// Its first word ends any text. If that is optional, a call is told from text by the function's name.
    pub open: Vec<Word>,
    /// The ways to write one call.
    pub calls: Vec<Vec<Word>>,
    /// `None` if a reply has one call at most.
    pub between: Option<Vec<Word>>,
    pub close: Vec<Word>,
    pub arguments: Arguments,
}

impl CallFormat {
    pub fn is_bare(&self) -> bool {
        markers(&self.open).is_empty()
    }
}

pub enum Arguments {
    Object(Notation),
    /// Each after its `key` and before `close`. A string has no quotes, so only the schema tells its type.
    Tagged {
        key: Vec<Word>,
        padding: &'static str,
        close: &'static str,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    Json,
    /// `(key=value)`, with JSON's literals or Python's.
    Python,
    /// JSON with bare keys, and with [`GEMMA_QUOTE`] around strings, which have no escapes.
    Gemma,
}

pub const GEMMA_QUOTE: &str = "<|\"|>";

const JSON_CALLS: &[&str] = &[
    r#"{ [[ "type" : "function" , ]] [[ "id" OR "tool_call_id" : " ID " , ]] "name" OR "tool_name" : "NAME" ,
       [[ "type" : "function" , ]] "arguments" OR "parameters" : ARGUMENTS
       [[ , "id" OR "type" : " ID " ]] }"#,
    r#"{ "arguments" OR "parameters" : ARGUMENTS , "name" : "NAME" [[ , "id" OR "type" : " ID " ]] }"#,
];

fn format(
    [open, between, close]: [&'static str; 3],
    calls: &[&'static str],
    arguments: Arguments,
) -> CallFormat {
    CallFormat {
        open: words(open),
        calls: calls.iter().map(|call| words(call)).collect(),
        between: Some(words(between)),
        close: words(close),
        arguments,
    }
}

fn tagged(key: &'static str, padding: &'static str, close: &'static str) -> Arguments {
    Arguments::Tagged { key: words(key), padding, close }
}

/// JSON objects with no marker, as Llama 3 writes them. Models with no format of their own are taught this one.
pub static BARE_CALLS: LazyLock<CallFormat> = LazyLock::new(|| {
    let around = [
        "[[ ```json ]] [[ [ ]]",
        "[[ ```json OR ``` ]] [[ ; OR , ]] [[ ```json OR <|python_tag|> ]]",
        "[[ ] ]] [[ ``` ]]",
    ];
    format(around, JSON_CALLS, Arguments::Object(Notation::Json))
});
/// The texts with which those can begin.
pub const BARE_BEGINNINGS: &[&str] = &["{", "[", "```json"];

pub static MARKED_CALLS: LazyLock<Vec<CallFormat>> = LazyLock::new(|| {
    use Arguments::Object;
    use Notation::{Gemma, Json, Python};
    const TAGS: [&str; 3] = ["<tool_call>", "</tool_call> <tool_call>", "</tool_call>"];
    vec![
        // Hermes, Qwen 2.5 and Qwen 3
        format(TAGS, JSON_CALLS, Object(Json)),
        // Mistral, up to 3.1
        format(["[TOOL_CALLS] [", ",", "]"], JSON_CALLS, Object(Json)),
        // Granite 3, which often writes the plain tag
        format(["<|tool_call|> OR <tool_call> [", ",", "]"], JSON_CALLS, Object(Json)),
        // Command R, in its two generations
        format(["<|START_ACTION|> [", ",", "] <|END_ACTION|>"], JSON_CALLS, Object(Json)),
        format(["Action: ```json [", ",", "] ```"], JSON_CALLS, Object(Json)),
        // Mistral, from 3.2
        format(
            ["[TOOL_CALLS]", "[TOOL_CALLS]", ""],
            &["NAME [[ [CALL_ID] ID ]] [ARGS] ARGUMENTS"],
            Object(Json),
        ),
        // Qwen 3 Coder, Qwen 3.5 and Nemotron 3
        format(
            TAGS,
            &["<function=NAME> ARGUMENTS </function>"],
            tagged("<parameter= KEY >", "\n", "</parameter>"),
        ),
        // GLM
        format(TAGS, &["NAME ARGUMENTS"], tagged("<arg_key> KEY </arg_key> <arg_value>", "", "</arg_value>")),
        // DeepSeek V3 and V3.1
        format(
            ["<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"],
            &["<｜tool▁call▁begin｜> [[ function <｜tool▁sep｜> ]] NAME <｜tool▁sep｜> OR ```json ARGUMENTS
               [[ ``` ]] <｜tool▁call▁end｜>"],
            Object(Json),
        ),
        // LFM2 and OLMo 3
        format(["<|tool_call_start|> [", ",", "] <|tool_call_end|>"], &["NAME ARGUMENTS"], Object(Python)),
        format(["<function_calls>", "", "</function_calls>"], &["NAME ARGUMENTS"], Object(Python)),
        // Gemma 4
        format(
            ["<|tool_call>", "<tool_call|> <|tool_call>", "<tool_call|>"],
            &["call:NAME ARGUMENTS"],
            Object(Gemma),
        ),
        // gpt-oss, whose call ends with an end token
        CallFormat {
            between: None,
            ..format(
                ["<|start|> assistant", "", ""],
                &[
                    "to=functions.NAME <|channel|> commentary [[ <|constrain|> ]] [[ json ]] <|message|> ARGUMENTS",
                    "<|channel|> commentary to=functions.NAME [[ <|constrain|> ]] [[ json ]] <|message|> ARGUMENTS",
                ],
                Object(Json),
            )
        },
        // Muse
        format(
            ["<|start|> assistant", "<|eom|> <|start|> assistant", ""],
            &[
                r#"to=NAME <|message|> <atem:function_calls> <atem:invoke name="NAME"> ARGUMENTS </atem:invoke>
                 </atem:function_calls>"#,
            ],
            tagged(r#"<atem:parameter name=" KEY ">"#, "", "</atem:parameter>"),
        ),
        // Inkling
        format(
            ["<|message_model|>", "<|message_model|>", ""],
            &[
                r#"NAME <|content_invoke_tool_json|> { "name" : "NAME" , "args" : ARGUMENTS } <|end_message|>"#,
            ],
            Object(Json),
        ),
    ]
});
