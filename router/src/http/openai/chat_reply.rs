//! The assistant's message, piece by piece and as a whole.

use serde::Serialize;
use utoipa::ToSchema;

use super::envelope::{ChoiceWriter, FinishReason};
use super::random_id;
use crate::inference::{Output, Piece};
use crate::scheduler::TokenLogprobs;
use crate::text::{CALL_ID_LENGTH, ReplyPart, Vocabulary};

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: AssistantMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChunk {
    index: usize,
    delta: AssistantMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Default, Serialize, ToSchema)]
struct AssistantMessage {
    /// In a stream, only in a choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    /// The same, since clients read one or the other.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ToolCall>,
}

/// In a stream, only a call's first chunk has its id, type and name.
#[derive(Default, Serialize, ToSchema)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionCall,
}

#[derive(Default, Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// A JSON object, as text.
    arguments: String,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<ChosenToken>,
}

#[derive(Serialize, ToSchema)]
struct ChosenToken {
    #[serde(flatten)]
    chosen: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    logprob: f32,
    /// The token's UTF-8, which may be part of a character.
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

impl AssistantMessage {
    fn add_reasoning(&mut self, text: &str) {
        for reasoning in [&mut self.reasoning, &mut self.reasoning_content] {
            *reasoning.get_or_insert_default() += text;
        }
    }

    /// Arguments join the call that they continue.
    fn add_call(&mut self, call: ToolCall) {
        match self.tool_calls.last_mut() {
            Some(last) if last.index == call.index => last.function.arguments += &call.function.arguments,
            _ => self.tool_calls.push(call),
        }
    }
}

pub struct ChatWriter {
    logprobs: bool,
    call_count: usize,
}

impl ChatWriter {
    pub fn new(logprobs: bool) -> Self {
        Self { logprobs, call_count: 0 }
    }
}

impl ChoiceWriter for ChatWriter {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Chunk = ChatChunk;
    type Choice = ChatChoice;

    fn write(&mut self, piece: Piece, output: &Output, vocabulary: &Vocabulary) -> ChatChunk {
        let role = (output.token_count == 1).then_some("assistant");
        let mut delta = AssistantMessage { role, ..AssistantMessage::default() };
        for part in piece.parts.unwrap_or_else(|| vec![ReplyPart::Text(piece.text)]) {
            match part {
                ReplyPart::Reasoning(text) => delta.add_reasoning(&text),
                ReplyPart::Text(text) => *delta.content.get_or_insert_default() += &text,
                ReplyPart::Call { name } => {
                    delta.add_call(ToolCall {
                        index: Some(self.call_count),
                        id: Some(random_id(CALL_ID_LENGTH)),
                        r#type: Some("function"),
                        function: FunctionCall { name: Some(name), arguments: String::new() },
                    });
                    self.call_count += 1;
                }
                ReplyPart::Arguments(arguments) => delta.add_call(ToolCall {
                    index: self.call_count.checked_sub(1),
                    function: FunctionCall { name: None, arguments },
                    ..ToolCall::default()
                }),
            }
        }
        ChatChunk {
            index: piece.sequence,
            delta,
            logprobs: self.logprobs.then(|| logprobs(&piece.token.scored, vocabulary)),
            finish_reason: if output.has_called() {
                Some(FinishReason::ToolCalls)
            } else {
                piece.ending.map(Into::into)
            },
        }
    }

    fn join(index: usize, chunks: Vec<ChatChunk>) -> ChatChoice {
        let message = AssistantMessage { role: Some("assistant"), ..AssistantMessage::default() };
        let mut choice = ChatChoice { index, message, logprobs: None, finish_reason: None };
        let mut text = String::new();
        for chunk in chunks {
            text.extend(chunk.delta.content);
            if let Some(reasoning) = &chunk.delta.reasoning {
                choice.message.add_reasoning(reasoning);
            }
            for call in chunk.delta.tool_calls {
                choice.message.add_call(call);
            }
            if let Some(more) = chunk.logprobs {
                choice.logprobs.get_or_insert_default().content.extend(more.content);
            }
            choice.finish_reason = chunk.finish_reason;
        }
        for call in &mut choice.message.tool_calls {
            call.index = None;
        }
        choice.message.content =
            Some(text).filter(|text| !text.is_empty() || choice.message.tool_calls.is_empty());
        choice
    }
}

fn logprobs(token: &TokenLogprobs, vocabulary: &Vocabulary) -> ChatLogprobs {
    let describe = |&(id, logprob): &(u32, f32)| TokenLogprob {
        token: vocabulary.text(id).into(),
        logprob,
        bytes: vocabulary.bytes(id).into(),
    };
    let top_logprobs = token.top_logprobs.iter().map(describe).collect();
    ChatLogprobs { content: vec![ChosenToken { chosen: describe(&(token.id, token.logprob)), top_logprobs }] }
}
