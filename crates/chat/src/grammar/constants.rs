//! Rules for the part of a schema that leads to a constant which llguidance would round. It gets all the rest.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::MAX_SCHEMA_BYTES;
use super::schema::{self, Keywords, has_long_constant, long_number};
use super::unenforceable;
use crate::error::{Error, Result};
use crate::json::lexemes;

/// Keywords that say nothing of a constant, an object or an array.
pub const ANNOTATIONS: [&str; 14] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "discriminator",
    "example",
    "examples",
    "format",
    "readOnly",
    "title",
];
const COMMA: &str = r#"", ""#;

/// The body of a rule for `schema`, and then any rules that it needs, whose names begin with `prefix`.
pub fn rules(mut schema: Value, is_strict: bool, prefix: &str) -> Result<String> {
    if !has_anywhere(&mut schema, has_long_constant) {
        return Ok(schema::rule(schema, is_strict));
    }
    let mut writer = Writer { is_strict, prefix, ..Writer::default() };
    let start = writer.reference("#");
    while let Some((name, path)) = writer.unwritten.pop() {
        let target = path.strip_prefix('#').and_then(|pointer| schema.pointer(pointer));
        let target = target.ok_or_else(|| unenforceable(format!("`$ref` finds nothing at `{path}`")))?;
        let body = writer.rule(target.clone())?;
        writer.rules += &format!("\n{name}: {body}");
    }
    Ok(start + &writer.rules)
}

fn has_anywhere(schema: &mut Value, test: fn(&Keywords) -> bool) -> bool {
    let mut is_found = false;
    schema::visit(schema, &mut |keywords| is_found = is_found || test(keywords));
    is_found
}

/// It could not follow a `$ref` out of the part that it is given.
fn is_beyond_llguidance(keywords: &Keywords) -> bool {
    has_long_constant(keywords) || keywords.contains_key("$ref")
}

#[derive(Default)]
struct Writer<'a> {
    is_strict: bool,
    prefix: &'a str,
    rules: String,
    count: usize,
    /// The rule for each `$ref`, and those of them that are still to be written.
    references: HashMap<String, String>,
    unwritten: Vec<(String, String)>,
}

impl Writer<'_> {
    fn new_name(&mut self) -> String {
        self.count += 1;
        format!("{}_{}", self.prefix, self.count)
    }

    fn define(&mut self, body: &str) -> Result<String> {
        let name = self.new_name();
        self.rules += &format!("\n{name}: {body}");
        if self.rules.len() > 4 * MAX_SCHEMA_BYTES {
            return Err(unenforceable("it is too large to hold a long constant"));
        }
        Ok(name)
    }

    fn reference(&mut self, path: &str) -> String {
        if !self.references.contains_key(path) {
            let name = self.new_name();
            self.references.insert(path.into(), name.clone());
            self.unwritten.push((name, path.into()));
        }
        self.references[path].clone()
    }

    fn rule(&mut self, mut schema: Value) -> Result<String> {
        let is_ours = has_anywhere(&mut schema, is_beyond_llguidance);
        let body = match schema {
            Value::Object(keywords) if is_ours => self.options(keywords)?.join(" | "),
            Value::Object(_) => schema::rule(schema, self.is_strict),
            Value::Bool(true) => schema::rule(json!({}), self.is_strict),
            _ => return Err(unenforceable(format!("`{schema}` is not supported beside a long constant"))),
        };
        self.define(&body)
    }

    /// Each keyword that is enforced is taken out, so that those which are left can be refused.
    fn options(&mut self, mut keywords: Keywords) -> Result<Vec<String>> {
        let constant = keywords.shift_remove("const").map(|constant| json!([constant]));
        let options = if let Some(Value::Array(members)) = constant.or_else(|| keywords.shift_remove("enum"))
        {
            let kinds = keywords.shift_remove("type");
            members.iter().filter(|member| is_of(member, kinds.as_ref())).map(literal).collect()
        } else if let Some(Value::String(path)) = keywords.shift_remove("$ref") {
            vec![self.reference(&path)]
        } else if let Some(Value::Array(schemas)) = keywords.shift_remove("anyOf") {
            schemas.into_iter().map(|schema| self.rule(schema)).collect::<Result<_>>()?
        } else {
            let kinds = keywords.shift_remove("type");
            let mut options = Vec::new();
            if keywords.contains_key("properties") && is_of(&json!({}), kinds.as_ref()) {
                options.push(self.object(&mut keywords)?);
            }
            if keywords.contains_key("items") && is_of(&json!([]), kinds.as_ref()) {
                options.push(self.array(&mut keywords)?);
            }
            if options.is_empty() {
                keywords.extend(kinds.map(|kinds| ("type".into(), kinds)));
                return Ok(vec![self.plain_part(keywords)?]);
            }
            if kinds.is_some() && is_of(&Value::Null, kinds.as_ref()) {
                options.push(literal(&Value::Null));
            }
            options
        };
        match keywords.keys().find(|keyword| !is_annotation(keyword)) {
            Some(keyword) if self.is_strict => Err(unsupported(keyword)),
            _ if options.is_empty() => Err(unenforceable("no constant has the `type` that is asked for")),
            _ => Ok(options),
        }
    }

    /// Of a schema whose long constants are in definitions, or under keywords that have no rules here.
    fn plain_part(&self, keywords: Keywords) -> Result<String> {
        let mut kept = Keywords::new();
        for (keyword, value) in keywords {
            let mut alone = json!({&keyword: value});
            if !has_anywhere(&mut alone, is_beyond_llguidance) {
                kept.insert(keyword.clone(), alone[&keyword].take());
            } else if self.is_strict && !is_annotation(&keyword) {
                return Err(unsupported(&keyword));
            }
        }
        Ok(schema::rule(kept.into(), self.is_strict))
    }

    /// It has only the properties that are named, in their order.
    fn object(&mut self, keywords: &mut Keywords) -> Result<String> {
        let Some(Value::Object(properties)) = keywords.shift_remove("properties") else {
            return Err(unenforceable("`properties` must be an object"));
        };
        let required = keywords.shift_remove("required").unwrap_or_default();
        let required: HashSet<&str> =
            required.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        if self.is_strict && !required.iter().all(|&name| properties.contains_key(name)) {
            return Err(unsupported("required"));
        }
        keywords.shift_remove("additionalProperties");
        // The properties from one on: as the object's first, and after another.
        let (mut first, mut later) = (r#""}""#.to_owned(), r#""}""#.to_owned());
        for (name, schema) in properties.into_iter().rev() {
            let (key, value) = (json!(format!("{}: ", json!(name))), self.rule(schema)?);
            let present = self.define(&format!("{key} {value} {later}"))?;
            (first, later) = if required.contains(name.as_str()) {
                (present.clone(), format!("{COMMA} {present}"))
            } else {
                let later = self.define(&format!("{COMMA} {present} | {later}"))?;
                (self.define(&format!("{present} | {first}"))?, later)
            };
        }
        Ok(format!(r#""{{" {first}"#))
    }

    fn array(&mut self, keywords: &mut Keywords) -> Result<String> {
        let item = self.rule(keywords.shift_remove("items").unwrap_or_default())?;
        let mut count = |keyword| {
            let count = keywords.shift_remove(keyword).map(|count| count.as_u64().ok_or(keyword));
            count.transpose().map_err(unsupported)
        };
        let (least, most) = (count("minItems")?.unwrap_or(0), count("maxItems")?);
        let more = match most {
            Some(most) if most < least => return Err(unenforceable("`maxItems` is less than `minItems`")),
            Some(0) => return Ok(r#""[" "]""#.into()),
            Some(1) => String::new(),
            Some(most) => format!("({COMMA} {item}){{{},{}}}", least.saturating_sub(1), most - 1),
            None => format!("({COMMA} {item}){{{},}}", least.saturating_sub(1)),
        };
        Ok(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
    }
}

fn is_annotation(keyword: &str) -> bool {
    ANNOTATIONS.contains(&keyword) || keyword.starts_with("x-")
}

fn unsupported(keyword: &str) -> Error {
    unenforceable(format!("this `{keyword}` is not supported beside a long constant"))
}

/// Whether `kinds`, the value of `type`, allows `value`.
fn is_of(value: &Value, kinds: Option<&Value>) -> bool {
    let number = |digits: &str| if digits.contains(['.', 'e', 'E']) { "number" } else { "integer" };
    let own = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(digits) => number(&digits.to_string()),
        Value::String(text) => long_number(text).map_or("string", number),
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let allows = |kind: &Value| kind == own || (kind == "number" && own == "integer");
    kinds.is_none_or(|kinds| kinds.as_array().map_or(allows(kinds), |kinds| kinds.iter().any(allows)))
}

/// A rule for `value` alone, spaced as the rest of the reply is.
fn literal(value: &Value) -> String {
    fn spell(lexeme: &str) -> &str {
        match lexeme {
            "," => ", ",
            ":" => ": ",
            _ => lexeme.strip_prefix('"').and_then(long_number).map_or(lexeme, |it| it.trim_end_matches('"')),
        }
    }
    json!(lexemes(&value.to_string()).map(spell).collect::<String>()).to_string()
}
