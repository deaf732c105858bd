//! The assistant's message, piece by piece and as a whole.

use serde::Serialize;
use utoipa::ToSchema;

use super::envelope::{ChoiceWriter, Finish};
use super::random_id;
use super::reporting::{PromptReport, Reporting};
use crate::inference::{Output, Piece};
use crate::scheduler::TokenLogprobs;
use crate::text::{CALL_ID_LENGTH, ReplyPart, Vocabulary};

#[derive(Default, Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: AssistantMessage,
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    finish: Finish,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChunk {
    index: usize,
    delta: AssistantMessage,
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    finish: Finish,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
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
pub struct ChosenToken {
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

#[derive(Clone)]
pub struct ChatWriter {
    pub reporting: Reporting,
    pub shows_reasoning: bool,
    pub shows_prompt_text: bool,
    /// Goes before the answer.
    pub echo: Option<String>,
    pub call_count: usize,
}

impl ChoiceWriter for ChatWriter {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Chunk = ChatChunk;
    type Choice = ChatChoice;

    fn write(&mut self, piece: Piece, output: &Output, vocabulary: &Vocabulary) -> ChatChunk {
        let role = (output.token_count == 1).then_some("assistant");
        let mut delta = AssistantMessage { role, content: self.echo.take(), ..AssistantMessage::default() };
        for part in piece.parts.unwrap_or_else(|| vec![ReplyPart::Text(piece.text)]) {
            match part {
                ReplyPart::Reasoning(_) if !self.shows_reasoning => {}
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
        let token = &piece.token.scored;
        let logprobs = |count| ChatLogprobs {
            content: vec![ChosenToken::new(token, count, vocabulary, |id| self.reporting.id_name(id))],
        };
        ChatChunk {
            index: piece.sequence,
            delta,
            logprobs: self.reporting.logprobs.map(logprobs),
            finish: Finish::of(output),
            token_ids: self.reporting.token_ids.then(|| vec![token.id]),
        }
    }

    fn aborted(&self, index: usize) -> ChatChunk {
        let logprobs = self.reporting.logprobs.map(|_| ChatLogprobs::default());
        let token_ids = self.reporting.token_ids.then(Vec::new);
        ChatChunk { index, delta: AssistantMessage::default(), logprobs, finish: Finish::ABORTED, token_ids }
    }

    fn report_prompt(&self, output: &Output, vocabulary: &Vocabulary) -> PromptReport {
        let mut report = self.reporting.prompt(output, vocabulary);
        report.prompt_text = self.shows_prompt_text.then(|| output.prompt.text.clone());
        report
    }

    fn join(index: usize, chunks: Vec<ChatChunk>) -> ChatChoice {
        let message = AssistantMessage { role: Some("assistant"), ..AssistantMessage::default() };
        let mut choice = ChatChoice { index, message, ..ChatChoice::default() };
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
            if let Some(more) = chunk.token_ids {
                choice.token_ids.get_or_insert_default().extend(more);
            }
            choice.finish = chunk.finish;
        }
        for call in &mut choice.message.tool_calls {
            call.index = None;
        }
        choice.message.content =
            Some(text).filter(|text| !text.is_empty() || choice.message.tool_calls.is_empty());
        choice
    }
}

impl ChosenToken {
    /// With `count` of the likeliest. Unless `name` gives one, a token's name is its text.
    pub fn new(
        token: &TokenLogprobs,
        count: usize,
        vocabulary: &Vocabulary,
        name: impl Fn(u32) -> Option<String>,
    ) -> Self {
        let describe = |&(id, logprob): &(u32, f32)| TokenLogprob {
            token: name(id).unwrap_or_else(|| vocabulary.text(id).into()),
            logprob,
            bytes: vocabulary.bytes(id).into(),
        };
        let top_logprobs = token.top_logprobs.iter().take(count).map(describe).collect();
        Self { chosen: describe(&(token.id, token.logprob)), top_logprobs }
    }
}
