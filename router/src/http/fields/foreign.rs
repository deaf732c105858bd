//! The fields of OpenAI, vLLM, SGLang, TGI, TEI and llama.cpp that change an answer, and that Graft does not
//! read on every route. `name=VALUE` gives, as JSON, the values with which a field changes nothing.

use serde_json::Value;

pub enum Scope {
    /// At a body's top or in its `parameters`, as are the next two.
    Anywhere,
    Generation,
    /// On the routes that tokenize, embed or classify.
    Encoding,
    /// In this field's object or list of objects.
    Within(&'static str),
}

pub struct Group {
    pub scope: Scope,
    names: &'static str,
    pub way_out: &'static str,
}

impl Group {
    /// `None` if the field is not in this group.
    pub fn is_neutral(&self, name: &str, value: &Value) -> Option<bool> {
        let mut neutral = self
            .names
            .split_whitespace()
            .map(|entry| entry.split('='))
            .find_map(|mut parts| (parts.next() == Some(name)).then_some(parts))?;
        let is_same = |text: &str| {
            let same_number = value.as_f64().is_some_and(|number| text.parse() == Ok(number));
            same_number || serde_json::from_str::<Value>(text).is_ok_and(|parsed| parsed == *value)
        };
        Some(neutral.any(is_same))
    }
}

const fn group(scope: Scope, way_out: &'static str, names: &'static str) -> Group {
    Group { scope, names, way_out }
}

const LEAVE_OUT: &str = "Leave it out";

pub const FOREIGN_FIELDS: &[Group] = &[
    group(
        Scope::Anywhere,
        "Name an adapter with `adapter_id`, or with `model` on OpenAI's routes",
        r#"model lora=[] lora_path="" lora_name="" lora_id lora_request adapter="" adapter_name="" adapters=[]"#,
    ),
    group(
        Scope::Anywhere,
        "Only text and images are supported",
        r#"modalities=["text"] audio audio_data=[] video_data=[] prompt_embeds input_embeds"#,
    ),
    group(
        Scope::Anywhere,
        "Send an image as an `image_url` part of a message, or as ![](URL) in a prompt",
        "image_data=[] images=[] multimodal_data=[]",
    ),
    group(Scope::Anywhere, "The model's own processor settings apply", "mm_processor_kwargs={} media_io_kwargs={}"),
    group(
        Scope::Anywhere,
        "Give the adapter a template of its own, or start with --tokenizer-config-path",
        "chat_template",
    ),
    group(Scope::Anywhere, "Put its fields in the body itself, as OpenAI's client does", "extra_body={}"),
    group(Scope::Anywhere, LEAVE_OUT, "stream=false input_ids apply_chat_template=false add_special_tokens=true"),
    group(
        Scope::Generation,
        "Use `response_format`, with a schema or a pattern",
        r#"grammar="" guided_grammar ebnf structural_tag guided_whitespace_pattern grammar_lazy=false
           grammar_triggers=[] structured_outputs guided_json guided_regex guided_choice json_schema regex"#,
    ),
    group(Scope::Generation, "Use `tools` and `tool_choice` in a chat", r#"functions=[] function_call="none"="auto""#),
    group(
        Scope::Generation,
        "Use `max_tokens`, or `max_new_tokens` in the native API",
        "n_predict=-1 num_predict=-1 max_length max_output_tokens max_new_tokens max_tokens max_completion_tokens
         max_time t_max_predict_ms=0=-1",
    ),
    group(Scope::Generation, "Use `stop`", "stop_sequences=[] stop_regex=[] stop_token_ids=[] stop_strings=[] eos_token_id"),
    group(Scope::Generation, "Use `repetition_penalty`", "repeat_penalty=1 repeat_last_n=-1 no_repeat_ngram_size=0"),
    group(
        Scope::Generation,
        "Use `logit_bias`, on OpenAI's routes",
        "allowed_token_ids bad_words=[] bad_words_ids=[] logit_bias={}=[] suppress_tokens=[]",
    ),
    group(
        Scope::Generation,
        "Use `logprobs`, or `details` and `return_k_alternatives` in the native API",
        "n_probs=0 top_n_tokens=0 prompt_logprobs return_logprob=false top_logprobs_num=0 token_ids_logprob
         logprob_token_ids logprobs=false top_logprobs=0 post_sampling_probs=false logprob_start_len=-1",
    ),
    group(
        Scope::Generation,
        "Use `reasoning_effort` or `chat_template_kwargs`, in a chat",
        r#"enable_thinking thinking think reasoning thinking_token_budget thinking_budget reasoning_budget
           thinking_budget_tokens reasoning_budget_tokens max_thinking_tokens chat_template_args={}
           include_reasoning=true separate_reasoning=true stream_reasoning=true thinking_forced_open=false
           reasoning_format="auto"="deepseek" verbosity="medium""#,
    ),
    // Ways to choose tokens.
    group(
        Scope::Generation,
        LEAVE_OUT,
        "use_beam_search=false num_beams=1 length_penalty=1 early_stopping=false logits_processors=[]
         custom_logit_processor custom_params={} vllm_xargs={} sampling_params={} sampling_seed
         repetition_detection mirostat=0 dynatemp_range=0 dry_multiplier=0 xtc_probability=0 top_n_sigma=-1=0
         tfs_z=1 top_a=0 typ_p=1 samplers min_keep=0 n_indent=0 n_keep=0 penalty_alpha=0 adaptive_target=-1
         min_tokens=0 min_new_tokens=0 min_length=0 n=1 n_cmpl=1 best_of=1 num_return_sequences=1
         watermark=false watermarking=false ignore_eos=false guidance_scale=1 epsilon_cutoff=0 eta_cutoff=0
         encoder_repetition_penalty=1 num_beam_groups=1 diversity_penalty=0 generation_config={}",
    ),
    // What the prompt and the reply hold.
    group(
        Scope::Generation,
        LEAVE_OUT,
        r#"skip_special_tokens=true no_stop_trim=false
           include_stop_str_in_output=false return_token_ids=false return_tokens_as_token_ids=false
           return_tokens=false return_hidden_states=false return_routed_experts=false response_fields=[]
           preserved_tokens=[] parse_tool_calls=true truncation_side="left" echo=false suffix="" input_prefix=""
           input_suffix="" system_prompt="" system="" instructions="" web_search_options moderation session_params
           kv_transfer_params truncation="disabled" continue_final_message=false tools=[] tool_choice="none"="auto"
           details=false decoder_input_details=false return_full_text=false"#,
    ),
    group(
        Scope::Encoding,
        LEAVE_OUT,
        r#"truncate=false truncate_prompt_tokens truncation_direction truncation_side normalize embd_normalize
           use_activation softmax activation raw_scores=false prompt_name pooling pooling_type dimensions
           embed_dtype="float32" endianness="native"="little" messages prompt content add_special=true
           parse_special=true with_pieces=false return_token_strs=false aggregation_strategy="simple"
           ignore_labels=["O"] stride max_chunks_per_doc max_tokens_per_query=0 rank_fields=["text"]"#,
    ),
    group(
        Scope::Within("structured_outputs"),
        "Use `json`, `regex`, `choice` or `grammar`",
        "structural_tag whitespace_pattern disable_additional_properties=false",
    ),
    group(
        Scope::Generation,
        "Graft stores no responses, so send the whole conversation in `input`",
        "previous_response_id conversation background=false",
    ),
    group(Scope::Generation, "Run tools in the client", "mcp_servers=[] container max_tool_calls"),
    group(
        Scope::Within("messages"),
        "A message has `content` and `tool_calls`, and `continue_final_message` goes on with the last",
        "function_call audio images=[] prefix=false partial=false tools=[]",
    ),
];
