//! The fields that every route but those for generation takes.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::http::App;
use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::{count, short};
use crate::http::openai::{Message, Prompts, for_template};
use crate::http::server::body::JsonBody;
use crate::inference::{Input, PoolingInput, PoolingJob};
use crate::text::{Conversation, ImageList, InputOptions, Instruction};
use crate::types::error::{Result, invalid};

pub const MAX_INPUTS: usize = 2048;
const OPENAI_MODELS: [&str; 3] =
    ["text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large"];

#[derive(Deserialize, ToSchema)]
pub struct PoolingFields {
    /// An adapter's id, or the base model's. An `adapter_id` wins over it.
    model: Option<String>,
    #[serde(flatten)]
    adapter: AdapterFields,
    /// LoRAX's place for the adapter's fields.
    parameters: Option<AdapterFields>,
    /// One of the prompts in the model's `config_sentence_transformers.json`, in place of its default.
    prompt_name: Option<String>,
    /// A prompt of the caller's own, in place of `prompt_name`.
    instruction: Option<String>,
    /// Truncates an input to this many tokens. With -1, to as many as an input may have.
    truncate_prompt_tokens: Option<i64>,
    /// True is the same as a `truncate_prompt_tokens` of -1.
    truncate: Option<bool>,
    /// `left` or `right`: where tokens are dropped. The default is the tokenizer's.
    truncation_side: Option<String>,
    /// TEI's name for `truncation_side`.
    truncation_direction: Option<String>,
    /// The default is true, but false where a chat template writes its own.
    add_special_tokens: Option<bool>,
    /// Only requests with the same salt share the prefix cache.
    cache_salt: Option<String>,
}

/// Either `input` or `messages`.
#[derive(Deserialize, ToSchema)]
pub struct InputFields {
    input: Option<Prompts>,
    /// One chat, which goes through the chat template.
    messages: Option<Vec<Message>>,
    /// Whether the chat ends with the start of the assistant's turn. The default is false.
    add_generation_prompt: Option<bool>,
    /// Whether the chat ends with the last message's text.
    continue_final_message: Option<bool>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

impl PoolingFields {
    /// serde forgets the path of a flattened field, so those are first read on their own.
    pub fn check(body: &JsonBody) -> Result<()> {
        body.parse::<AdapterFields>()?;
        body.parse::<Self>().map(drop)
    }

    /// `field` is the caller's name for the inputs.
    pub(in crate::http) fn into_job(
        self,
        field: &'static str,
        app: &App,
        body: JsonBody,
    ) -> Result<PoolingJob> {
        let caller = body.into_caller();
        let mut adapter =
            self.parameters.unwrap_or_default().or(self.adapter).into_choice(caller.bearer_token)?;
        if adapter.id.as_deref().is_none_or(str::is_empty) {
            adapter.id = short("model", self.model)?.filter(|id| !stands_for_the_base(app, id));
            adapter.may_be_path = true;
        }
        let instruction =
            match (short("prompt_name", self.prompt_name)?, short("instruction", self.instruction)?) {
                (Some(_), Some(_)) => {
                    return Err(invalid("instruction", "must be null when `prompt_name` is set"));
                }
                (Some(name), None) => Instruction::Named(name),
                (None, text) => text.map_or(Instruction::Default, Instruction::Text),
            };
        let longest = app.inference.limits.max_input_length as i64;
        let kept = self.truncate_prompt_tokens.or((self.truncate == Some(true)).then_some(-1));
        let kept = kept.map(|kept| if kept == -1 { longest } else { kept });
        let input = InputOptions {
            max_tokens: count("truncate_prompt_tokens", kept, 1..=longest)?,
            truncate_left: is_left("truncation_side", self.truncation_side)?
                .or(is_left("truncation_direction", self.truncation_direction)?),
            add_special_tokens: self.add_special_tokens,
            instruction,
            max_document_tokens: None,
        };
        let cache_salt = short("cache_salt", self.cache_salt)?.unwrap_or_default();
        Ok(PoolingJob { field, adapter, input, caller: caller.identity, cache_salt, ..PoolingJob::default() })
    }
}

impl InputFields {
    /// With the name of the field that held them.
    pub fn into_inputs(self) -> Result<(&'static str, Vec<PoolingInput>)> {
        let mut images = ImageList::default();
        let messages = match (self.input, self.messages) {
            (Some(input), None) => {
                let inputs = input.into_inputs("input", MAX_INPUTS)?;
                return Ok(("input", inputs.into_iter().map(PoolingInput::One).collect()));
            }
            (None, Some(messages)) => for_template(messages, &mut images)?,
            (None, None) => return Err(invalid("input", "is required")),
            (Some(_), Some(_)) => return Err(invalid("messages", "must be null when `input` is set")),
        };
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables
            .extend(self.add_generation_prompt.map(|adds| ("add_generation_prompt".into(), adds.into())));
        variables.entry("add_generation_prompt").or_insert(false.into());
        let continues_final_message = self.continue_final_message == Some(true);
        let conversation =
            Conversation { messages, images, variables, continues_final_message, ..Conversation::default() };
        Ok(("messages", vec![PoolingInput::One(Input::Chat(conversation.into()))]))
    }
}

fn is_left(field: &str, side: Option<String>) -> Result<Option<bool>> {
    match side.map(|side| side.to_lowercase()).as_deref() {
        None => Ok(None),
        Some(side @ ("left" | "right")) => Ok(Some(side == "left")),
        Some(_) => Err(invalid(field, "must be left or right")),
    }
}

/// LoRAX never read `model` on these routes, so its callers leave their client's default, or shorten the id.
fn stands_for_the_base(app: &App, id: &str) -> bool {
    let base = app.info.model_id.as_str();
    let is_base = id == base || base.trim_end_matches('/').rsplit('/').next() == Some(id);
    (is_base || OPENAI_MODELS.contains(&id)) && !app.inference.adapters.public_ids().contains(id)
}
