//! Calls as Qwen3-Coder and Qwen3.5 write them: `<function=f><parameter=a>1</parameter></function>`.
//! A string has no quotes there, so only a tool's schema tells `1` from `"1"`.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::{Call, RawJson, Tool, new_id};

pub const FUNCTION: [&str; 2] = ["<function=", "</function>"];
pub const PARAMETER: [&str; 2] = ["<parameter=", "</parameter>"];

/// How a parameter's value is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// Any string, as it is.
    Bare,
    /// A string that more is asked of. Masks have it written as JSON; a free model leaves the quotes out.
    Quotable { is_nullable: bool },
    /// As JSON, or else it is a string.
    Json,
}

impl Spelling {
    pub fn of(schema: &Value) -> Self {
        let branches = schema["anyOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice);
        let kinds = branches.iter().map(|branch| &branch["type"]);
        let kinds: Vec<_> = kinds
            .flat_map(|kind| kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice))
            .collect();
        let asks_more =
            ["$ref", "allOf", "anyOf", "oneOf", "not", "pattern", "format", "minLength", "maxLength"]
                .iter()
                .any(|keyword| schema.get(keyword).is_some());
        if schema["type"] == "string" && !asks_more {
            Self::Bare
        } else if kinds.iter().all(|&kind| kind == "string" || kind == "null") {
            Self::Quotable { is_nullable: kinds.iter().any(|&kind| kind == "null") }
        } else {
            Self::Json
        }
    }

    fn read(self, text: &str) -> String {
        // The templates print these as Python does.
        let python = [("True", "true"), ("False", "false"), ("None", "null")];
        let json = python.iter().find(|(own, _)| *own == text.trim()).map_or(text, |(_, json)| json);
        let is_meant = |json: &RawJson| match self {
            Self::Bare => false,
            Self::Quotable { is_nullable } => json.string().is_some() || is_nullable && json.get() == "null",
            Self::Json => true,
        };
        RawJson::parse(json)
            .ok()
            .filter(is_meant)
            .map_or_else(|| json!(text).to_string(), |json| json.to_string())
    }
}

/// Of each tool's parameters.
#[derive(Default)]
pub struct Spellings(HashMap<String, HashMap<String, Spelling>>);

impl Spellings {
    pub fn of(tools: &[Tool]) -> Self {
        let of_tool = |tool: &Tool| {
            let schema: Value = serde_json::from_str(tool.parameters.as_ref()?.get()).ok()?;
            let spell = |(name, schema): (&String, _)| (name.clone(), Spelling::of(schema));
            Some((tool.name.clone(), schema["properties"].as_object()?.iter().map(spell).collect()))
        };
        Self(tools.iter().filter_map(of_tool).collect())
    }

    /// The call with which `text` begins, and the rest.
    pub fn read<'a>(&self, text: &'a str) -> Option<(Call, &'a str)> {
        let (name, mut rest) =
            text.strip_prefix(FUNCTION[0])?.split_once('>').filter(|(name, _)| !name.is_empty())?;
        let mut arguments = Vec::new();
        while let Some(parameter) = rest.trim_start().strip_prefix(PARAMETER[0]) {
            let (key, inside) = parameter.split_once('>')?;
            // A value may itself mention the tag.
            let (value, after) = inside.match_indices(PARAMETER[1]).find_map(|(at, tag)| {
                let after = inside[at + tag.len()..].trim_start();
                (after.starts_with(PARAMETER[0]) || after.starts_with(FUNCTION[1]))
                    .then_some((&inside[..at], after))
            })?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            let spelling = self.0.get(name).and_then(|tool| tool.get(key)).unwrap_or(&Spelling::Json);
            arguments.push(format!(
                "{}:{}",
                json!(key),
                spelling.read(value.strip_suffix('\n').unwrap_or(value))
            ));
            rest = after;
        }
        let arguments = RawJson::parse(&format!("{{{}}}", arguments.join(","))).ok()?;
        Some((
            Call { id: new_id("call_"), name: name.into(), arguments },
            rest.trim_start().strip_prefix(FUNCTION[1])?,
        ))
    }
}

pub fn write(Call { name, arguments, .. }: &Call) -> String {
    // One gives their order, and the other their digits.
    let order: Map<_, _> = serde_json::from_str(arguments.get()).unwrap_or_default();
    let values: HashMap<String, &RawValue> = serde_json::from_str(arguments.get()).unwrap_or_default();
    let parameter = |(key, value): (&String, &Value)| {
        format!("{}{key}>\n{}\n{}\n", PARAMETER[0], value.as_str().unwrap_or(values[key].get()), PARAMETER[1])
    };
    format!("{}{name}>\n{}{}", FUNCTION[0], order.iter().map(parameter).collect::<String>(), FUNCTION[1])
}
