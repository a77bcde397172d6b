//! How each family writes a call to a tool.

use std::collections::HashMap;

use serde_json::json;
use serde_json::value::RawValue;

use super::Call;
use crate::json::RawJson;
use crate::state::new_id;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>` for each. Granite 4 has it too.
    Qwen,
    /// The whole reply is `{"name": …, "parameters": …}`.
    Llama,
    /// `<|tool_call|>[{"name": …, "arguments": …}, …]`
    Granite,
    /// `[TOOL_CALLS][{"name": …, "arguments": …}, …]`
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{…}` for each, in some models with `[CALL_ID]id` after the name.
    Mistral,
}

const CLOSER: &str = "</tool_call>";

impl Format {
    /// The one that a template's own text shows. `None` if it is none of these.
    pub fn of(template: &str) -> Option<Self> {
        let signs = [
            ("<function=", None),
            ("<arg_key>", None),
            ("[ARGS]", Some(Self::Mistral)),
            ("[TOOL_CALLS]", Some(Self::MistralList)),
            ("<|tool_call|>", Some(Self::Granite)),
            ("<tool_call>", Some(Self::Qwen)),
            ("<|start_header_id|>", Some(Self::Llama)),
        ];
        signs.into_iter().find(|(sign, _)| template.contains(sign))?.1
    }

    /// What begins the calls. The first is the proper one.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Qwen => &["<tool_call>"],
            Self::Llama => &["<|python_tag|>"],
            // Granite 3.1 mostly writes the second.
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::MistralList | Self::Mistral => &["[TOOL_CALLS]"],
        }
    }

    /// For a template that leaves earlier calls out.
    pub fn write(self, calls: &[Call]) -> String {
        let object =
            |call: &Call, key| format!(r#"{{"name": {}, "{key}": {}}}"#, json!(call.name), call.arguments);
        let each = calls.iter().map(|call| match self {
            Self::Qwen => format!("<tool_call>\n{}\n{CLOSER}", object(call, "arguments")),
            Self::Llama => object(call, "parameters"),
            Self::Granite | Self::MistralList => object(call, "arguments"),
            Self::Mistral => format!("[TOOL_CALLS]{}[ARGS]{}", call.name, call.arguments),
        });
        let each: Vec<String> = each.collect();
        match self {
            Self::Granite | Self::MistralList => format!("{}[{}]", self.openers()[0], each.join(", ")),
            _ => each.join("\n"),
        }
    }

    /// The calls in `text`, and what is left of it, without markup.
    pub fn read(self, mut text: &str) -> (Vec<Call>, String) {
        let (mut calls, mut others) = (Vec::new(), String::new());
        let markup = || self.openers().iter().chain(&[CLOSER]);
        loop {
            text = text.trim_start_matches(|letter: char| letter.is_whitespace() || letter == ';');
            if let Some(rest) = markup().find_map(|mark| text.strip_prefix(mark)) {
                text = rest;
            } else if let Some((found, rest)) = self.read_first(text) {
                calls.extend(found);
                text = rest;
            } else if text.is_empty() {
                return (calls, others.replace("[ARGS]", " ").replace("[CALL_ID]", " ").trim_end().into());
            } else {
                let (other, rest) =
                    text.split_at(markup().filter_map(|mark| text.find(mark)).min().unwrap_or(text.len()));
                others += other;
                text = rest;
            }
        }
    }

    fn read_first(self, text: &str) -> Option<(Vec<Call>, &str)> {
        if self == Self::Mistral {
            let (head, rest) = text.split_once("[ARGS]")?;
            let name = head.split("[CALL_ID]").next().filter(|name| !name.contains('['))?;
            let (arguments, rest) = first_value(rest)?;
            return Some((vec![call(name.trim().into(), Some(arguments))?], rest));
        }
        let (value, rest) = first_value(text)?;
        let is_list = value.get().starts_with('[');
        let objects = if is_list { serde_json::from_str(value.get()).ok()? } else { vec![value] };
        let read = |object: &RawValue| {
            let fields: HashMap<String, &RawValue> = serde_json::from_str(object.get()).ok()?;
            let arguments = fields.get("arguments").or(fields.get("parameters")).copied();
            // Nothing marks Llama's calls, so other JSON is only an answer.
            let name = fields.get("name").filter(|_| self != Self::Llama || arguments.is_some())?;
            call(serde_json::from_str(name.get()).ok()?, arguments)
        };
        Some((
            objects.into_iter().map(read).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())?,
            rest,
        ))
    }
}

fn first_value(text: &str) -> Option<(&RawValue, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

fn call(name: String, arguments: Option<&RawValue>) -> Option<Call> {
    let arguments =
        RawJson::parse(arguments.map(RawValue::get).filter(|&json| json != "null").unwrap_or("{}")).ok()?;
    let arguments = arguments.string().map_or(Ok(arguments), |text| RawJson::parse(&text)).ok()?;
    (!name.is_empty() && arguments.is_object()).then(|| Call { id: new_id("call_"), name, arguments })
}
