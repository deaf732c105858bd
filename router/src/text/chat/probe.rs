//! Finds out what a chat template does by rendering small conversations, in which each text is a mark.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::ChatTemplates;
use super::history::Adaptation;
use crate::text::reply::{
    BARE_CALLS, CallChoice, CallFormat, CallRules, Function, MARKED_CALLS, REASONING_FORMATS,
    ReasoningFormat, ReplyParser, ReplyPart, ReplyRules, markers, spell,
};
use crate::types::error::Result;

const MARK: &str = "probe7mark";
const MARK_COUNT: usize = 8;
const FUNCTION: &str = "probe7function";

pub struct Traits {
    pub adaptation: Adaptation,
    pub shows_tools: bool,
    /// Whether it fails on a tool with no `description` or no `parameters`, which OpenAI allows.
    pub needs_full_tools: bool,
    /// `None` if the template writes calls in an unknown format.
    pub call_format: Option<&'static CallFormat>,
    pub reasoning: Option<&'static ReasoningFormat>,
    pub heeds_reasoning_effort: bool,
    pub can_skip_reasoning: bool,
    pub shows_documents: bool,
}

/// A template with a request's variables, which may change all that it does.
pub struct Probe<'a> {
    templates: &'a ChatTemplates,
    has_tools: bool,
    variables: &'a Map<String, Value>,
}

fn mark(number: usize) -> String {
    format!("{MARK}{number}")
}

fn says(role: &str, number: usize) -> Value {
    json!({"role": role, "content": mark(number)})
}

fn parameters() -> Value {
    let properties =
        json!({"count": {"type": "integer"}, "text": {"type": "string", "description": "A text"}});
    json!({"type": "object", "properties": properties, "required": ["text"]})
}

fn arguments(number: usize) -> Value {
    json!({"count": 7, "text": mark(number)})
}

/// A message with a call for each number, and the results, whose marks are the numbers after those.
fn exchange(numbers: &[usize], id_prefix: &str) -> Vec<Value> {
    let id = |number| format!("{id_prefix}{number}");
    let call = |&number: &usize| json!({"type": "function", "id": id(number), "function": {"name": FUNCTION, "arguments": arguments(number)}});
    let result =
        |&number: &usize| json!({"role": "tool", "tool_call_id": id(number), "content": mark(number + 1)});
    let calls =
        json!({"role": "assistant", "content": "", "tool_calls": Vec::from_iter(numbers.iter().map(call))});
    [says("user", 0), calls].into_iter().chain(numbers.iter().map(result)).collect()
}

fn short_exchange(numbers: &[usize]) -> Vec<Value> {
    exchange(numbers, "probeId0")
}

impl<'a> Probe<'a> {
    pub fn new(
        templates: &'a ChatTemplates,
        has_tools: bool,
        variables: &'a Map<String, Value>,
    ) -> Result<Self> {
        templates.check(has_tools, variables).map(|()| Self { templates, has_tools, variables })
    }

    pub fn traits(&self) -> Arc<Traits> {
        let key = blake3::hash(json!([self.has_tools, self.variables]).to_string().as_bytes());
        self.templates.remembered_traits(key, || self.find_traits())
    }

    /// Whether the template shows the role, and treats it otherwise than one that is made up.
    pub fn knows_role(&self, role: &str, adaptation: &Adaptation) -> bool {
        let made_up = mark(MARK_COUNT);
        let is_known = |messages: fn(&str) -> Vec<Value>| {
            let render = |role| self.render(adaptation, &messages(role), json!({}));
            self.shows(adaptation, &messages(role))
                && render(&made_up).replace(&made_up, role) != render(role)
        };
        is_known(|role| vec![says(role, 0), says("user", 1)])
            || is_known(|role| vec![says("user", 0), says("assistant", 1), says(role, 2)])
    }

    /// Empty if the template rejects the messages.
    pub fn render(&self, adaptation: &Adaptation, messages: &[Value], more_variables: Value) -> String {
        let tool = json!({"name": FUNCTION, "description": "A probe", "parameters": parameters()});
        let tools = self.has_tools.then(|| vec![json!({"type": "function", "function": tool})]);
        let mut variables = self.variables.clone();
        variables.extend(more_variables.as_object().cloned().unwrap_or_default());
        self.templates.render(adaptation.apply(messages.into()), tools, &variables).unwrap_or_default()
    }

    /// What follows the first message, with no new turn after the last.
    fn render_reply(&self, adaptation: &Adaptation, messages: &[Value]) -> String {
        let rendered = self.render(adaptation, messages, json!({"add_generation_prompt": false}));
        rendered.rsplit(&mark(0)).next().unwrap_or_default().into()
    }

    fn shows(&self, adaptation: &Adaptation, messages: &[Value]) -> bool {
        let (given, rendered) = (json!(messages).to_string(), self.render(adaptation, messages, json!({})));
        (0..MARK_COUNT).map(mark).all(|mark| !given.contains(&mark) || rendered.contains(&mark))
    }

    /// Makes the first of the changes with which the messages show, unless they show already.
    fn mend(&self, adaptation: &mut Adaptation, messages: &[Value], changes: &[&dyn Fn(&mut Adaptation)]) {
        if self.shows(adaptation, messages) {
            return;
        }
        let mut changed = changes.iter().map(|change| {
            let mut changed = adaptation.clone();
            change(&mut changed);
            changed
        });
        if let Some(mended) = changed.find(|changed| self.shows(changed, messages)) {
            *adaptation = mended;
        }
    }

    fn find_traits(&self) -> Traits {
        let mut adaptation = self.plain_adaptation();
        let question = [says("user", 0)];
        let render = |variables| self.render(&adaptation, &question, variables);
        let prompt = render(json!({}));
        let effort =
            |thinks: bool, effort| render(json!({"enable_thinking": thinks, "reasoning_effort": effort}));
        let heeds_reasoning_effort = effort(true, "high") != effort(false, "none");
        // Some templates only print the level, which means nothing to their model.
        let can_skip_reasoning =
            effort(false, "none") != effort(true, "graft7level").replace("graft7level", "none");
        let documents = json!({"documents": [{"title": "A probe", "text": mark(1)}]});
        let shows_documents = render(documents).contains(&mark(1));

        // A template that writes no calls may still tell the model how to.
        let is_asked_for = |format: &&CallFormat| {
            format.calls == BARE_CALLS.calls && prompt.contains(markers(&format.open)[0])
        };
        let asked_for = MARKED_CALLS.iter().find(is_asked_for).unwrap_or(&BARE_CALLS);
        self.adapt_to_tools(&mut adaptation, asked_for);
        let called = self.render_reply(&adaptation, &short_exchange(&[1])[..2]);
        let writes_calls = adaptation.calls_as_text.is_none() && called.contains(&mark(1));
        let bare_tool = json!({"type": "function", "function": {"name": FUNCTION}});
        let with_bare_tool = || {
            self.templates.render(adaptation.apply(question.into()), Some(vec![bare_tool]), self.variables)
        };
        Traits {
            needs_full_tools: self.has_tools && with_bare_tool().is_err(),
            shows_tools: prompt.contains(FUNCTION),
            call_format: if writes_calls { self.call_format(&adaptation, &called) } else { Some(asked_for) },
            reasoning: self.reasoning_format(&adaptation, &prompt),
            heeds_reasoning_effort,
            can_skip_reasoning,
            shows_documents,
            adaptation,
        }
    }

    fn plain_adaptation(&self) -> Adaptation {
        let mut found = Adaptation::default();
        self.mend(&mut found, &[says("user", 0)], &[&|it| it.content_as_parts = true]);
        self.mend(&mut found, &[says("user", 0), says("user", 1)], &[&|it| it.join_repeated_roles = true]);
        self.mend(&mut found, &[says("system", 0), says("user", 1)], &[&|it| it.first_system_as_user = true]);
        let later = [says("user", 0), says("assistant", 1), says("system", 2), says("user", 3)];
        self.mend(&mut found, &later, &[&|it| it.later_system_as_user = true]);
        found.developer_as_system = !self.knows_role("developer", &found);
        found
    }

    fn adapt_to_tools(&self, found: &mut Adaptation, asked_for: &'static CallFormat) {
        let answered = [short_exchange(&[1]), vec![says("assistant", 3)], short_exchange(&[4])].concat();
        self.mend(
            found,
            &answered,
            &[
                &|it| it.arguments_as_text = true,
                &|it| it.null_beside_calls = true,
                &|it| (it.arguments_as_text, it.null_beside_calls) = (true, true),
                &|it| it.results_as_user = true,
                &|it| it.calls_as_text = Some(asked_for),
                &|it| (it.calls_as_text, it.results_as_user) = (Some(asked_for), true),
            ],
        );
        self.mend(found, &exchange(&[1], "call_with_a_long_id_"), &[&|it| it.short_call_ids = true]);
        self.mend(found, &short_exchange(&[1, 3]), &[&|it| it.one_call_a_message = true]);
        let mut with_text = short_exchange(&[1]);
        with_text[1]["content"] = mark(3).into();
        self.mend(found, &with_text, &[&|it| it.text_apart_from_calls = true]);
    }

    /// The first whose parser reads the probe's call back from `called`.
    fn call_format(&self, adaptation: &Adaptation, called: &str) -> Option<&'static CallFormat> {
        let marked = MARKED_CALLS.iter().find(|format| {
            called.match_indices(markers(&format.open)[0]).any(|(at, _)| reads_call(format, &called[at..]))
        });
        // A bare call stands just where an answer would.
        let answered = self.render_reply(adaptation, &[says("user", 0), says("assistant", 1)]);
        let in_place =
            answered.split_once(&mark(1)).and_then(|(before, _)| called.strip_prefix(before.trim_end()));
        marked.or(Some(&*BARE_CALLS).filter(|bare| in_place.is_some_and(|text| reads_call(bare, text))))
    }

    fn reasoning_format(&self, adaptation: &Adaptation, prompt: &str) -> Option<&'static ReasoningFormat> {
        let reasoned = |mut message: Value| {
            for key in ["reasoning_content", "reasoning", "thinking"] {
                message[key] = mark(2).into();
            }
            self.render_reply(adaptation, &[says("user", 0), message])
        };
        let new_turn = prompt.rsplit(&mark(0)).next().unwrap_or_default();
        let written =
            [new_turn.into(), reasoned(says("assistant", 1)), reasoned(short_exchange(&[1]).remove(1))];
        let written: String = written.concat().split_whitespace().collect();
        REASONING_FORMATS.iter().find(|format| {
            let (open, close) = (spell(&format.open), spell(&format.close));
            // Some templates only take reasoning out of the turns that are over.
            let past =
                json!({"role": "assistant", "content": format!("{open}{}{close}{}", mark(2), mark(1))});
            let is_taken_out = || {
                let rendered = self.render(adaptation, &[says("user", 0), past, says("user", 3)], json!({}));
                rendered.contains(&mark(1)) && !rendered.contains(&mark(2))
            };
            written.contains(&open)
                || (format.answer.is_empty() && written.contains(&close))
                || is_taken_out()
        })
    }
}

fn reads_call(format: &'static CallFormat, text: &str) -> bool {
    let function = Function { index: 0, name: FUNCTION.into(), parameters: parameters(), is_strict: false };
    let choice = CallChoice { functions: vec![function], is_required: true, allows_several: false };
    let rules = ReplyRules { calls: Some(CallRules::new(format, choice)), ..ReplyRules::default() };
    let mut parser = ReplyParser::new(Arc::new(rules));
    let parts = parser.push(text, false).into_iter();
    let json: String =
        parts.filter_map(|it| if let ReplyPart::Arguments(json) = it { Some(json) } else { None }).collect();
    parser.has_whole_calls() && serde_json::from_str::<Value>(&json).is_ok_and(|read| read == arguments(1))
}
