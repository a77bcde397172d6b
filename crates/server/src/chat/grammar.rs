//! Token masks from llguidance, which hold a reply to a schema or to a call.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use portfire_sched::Steer;
use portfire_text::{Piece, Tokenizer};
use serde_json::{Value, json};

use super::calls::Format;
use super::{Chat, Choice, Parser, Tool};
use crate::Generator;
use crate::error::{Error, Result, require};
use crate::limits::MAX_SCHEMA_BYTES;

/// A level of a schema takes ten bytes or more, and a few KiB of stack.
const STACK_PER_BYTE: usize = 2048;

/// A model's vocabulary, as llguidance needs it.
pub struct Masks {
    factory: ParserFactory,
    special: HashMap<String, u32>,
}

impl Masks {
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, stop_tokens: &[u32]) -> Result<Self> {
        require!(
            !stop_tokens.is_empty(),
            "this model has no stop token, so a reply under a schema could not end"
        );
        let mut special = HashMap::new();
        let spell = |token: u32| match tokenizer.piece(token, false) {
            Ok(Piece::Text(bytes)) if !bytes.is_empty() && !stop_tokens.contains(&token) => bytes,
            piece => {
                if let Ok(Piece::Special(spelling)) = piece {
                    special.insert(spelling, token);
                }
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat()
            }
        };
        let words: Vec<Vec<u8>> = (0..vocabulary as u32).map(spell).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, stop_tokens[0]), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(stop_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(Error::internal)?;
        // Its logs would quote requests.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, special })
    }

    /// llguidance recurses along `$ref`s with no limit, so its stack grows with the grammar.
    fn compile(&self, grammar: String) -> Result<Matcher> {
        let builder = thread::Builder::new().stack_size((2 << 20) + STACK_PER_BYTE * grammar.len());
        let compile = || {
            let compiled = self.factory.create_parser(TopLevelGrammar::from_lark(grammar));
            let mut matcher = Matcher::new(Ok(compiled.map_err(unenforceable)?));
            matcher.compute_mask().map_err(unenforceable)?;
            Ok(matcher)
        };
        thread::scope(|scope| {
            let compiling = builder.spawn_scoped(scope, compile).map_err(Error::internal)?;
            compiling.join().map_err(|_| Error::internal("an internal fault"))?
        })
    }

    /// A rule for `text`, which may be a special token.
    fn literal(&self, text: &str) -> String {
        self.special.get(text).map_or_else(|| json!(text).to_string(), |token| format!("<[{token}]>"))
    }

    /// The rule `calls`, and those that it needs.
    fn calls(&self, format: Format, tools: &[&Tool], allows_one_call: bool) -> Result<String> {
        let mut rules = String::new();
        for (index, tool) in tools.iter().enumerate() {
            let key = if format == Format::Llama { "parameters" } else { "arguments" };
            let nothing = json!({"type": "object", "additionalProperties": false});
            let mut schema = tool.parameters.clone().unwrap_or(nothing);
            require!(schema.is_object(), "the parameters of a tool must be a JSON Schema object");
            schema["type"] = "object".into();
            let arguments = rule(&schema, tool.strict == Some(true))?;
            let call = match format {
                Format::Mistral => {
                    format!("{} {} arguments_{index}", json!(tool.name), self.literal("[ARGS]"))
                }
                _ => format!(
                    r#"{} arguments_{index} "}}""#,
                    json!(format!(r#"{{"name": {}, "{key}": "#, json!(tool.name)))
                ),
            };
            rules += &format!("call_{index}: {call}\narguments_{index}: {arguments}\n");
        }
        let open = self.literal(format.openers()[0]);
        let (before, call, between, after) = match format {
            Format::Qwen => (
                String::new(),
                format!(r#"{open} "\n" call "\n" {}"#, self.literal("</tool_call>")),
                r#""\n""#,
                "",
            ),
            Format::Llama => (String::new(), "call".into(), "", ""),
            Format::Granite | Format::MistralList => {
                (format!(r#"{open} "[""#), "call".into(), r#"", ""#, r#""]""#)
            }
            Format::Mistral => (String::new(), format!("{open} call"), "", ""),
        };
        // Llama's templates take one call in a turn.
        let more = if allows_one_call || format == Format::Llama {
            String::new()
        } else {
            format!("({between} {call})*")
        };
        let names: Vec<String> = (0..tools.len()).map(|index| format!("call_{index}")).collect();
        Ok(format!("calls: {before} {call} {more} {after}\ncall: {}\n{rules}", names.join(" | ")))
    }
}

/// Unless it `is_strict`, keywords that llguidance lacks are passed over.
fn rule(schema: &Value, is_strict: bool) -> Result<String> {
    require!(schema.is_object(), "a JSON Schema must be an object");
    let mut schema = schema.clone();
    // With free white space, a weak model may write nothing else.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "lenient": !is_strict,
    });
    Ok(format!("%json {schema}"))
}

#[derive(Clone, Copy)]
enum Reasoning {
    /// The first token may open it.
    Possible {
        open: u32,
        close: u32,
    },
    Until(u32),
    Over,
}

pub struct Constraint {
    matcher: Matcher,
    /// The grammar holds only for what follows it.
    reasoning: Reasoning,
    stop_tokens: Vec<u32>,
}

impl Constraint {
    /// `None` where the reply is free.
    pub fn new(model: &Generator, chat: &Chat, parser: &Parser) -> Result<Option<Self>> {
        let must_call = matches!(chat.choice, Choice::Any | Choice::Named(_));
        if !must_call && chat.schema.is_none() {
            return Ok(None);
        }
        require!(chat.opening.is_empty(), "a reply that is begun cannot be held to a schema or a call");
        let is_offered = |tool: &&Tool| !matches!(&chat.choice, Choice::Named(name) if *name != tool.name);
        let (masks, tools) = (model.masks()?, chat.tools.iter().filter(is_offered).collect::<Vec<_>>());
        let (mut forms, mut rules) = (Vec::new(), String::new());
        if let Some(schema) = chat.schema.as_ref().filter(|_| !must_call) {
            // Both would begin with a brace, and llguidance's lexer must choose there.
            require!(
                parser.format != Some(Format::Llama),
                "this model cannot be offered tools and held to a schema at once"
            );
            forms.push("answer");
            rules += &format!("answer: {}\n", rule(schema, true)?);
        }
        if let Some(format) = parser.format {
            forms.push("calls");
            rules += &masks.calls(
                format,
                &tools,
                chat.allows_one_call || matches!(chat.choice, Choice::Named(_)),
            )?;
        }
        require!(
            rules.len() <= MAX_SCHEMA_BYTES,
            "the schemas are larger than the limit of {} KiB",
            MAX_SCHEMA_BYTES >> 10
        );
        // SentencePiece begins with a space, and a blank line follows reasoning.
        let space = if parser.thinking.is_some() { r#"(" " | "\n\n")?"# } else { r#"" "?"# };
        let grammar = format!("start: {space} ({})\n{rules}", forms.join(" | "));
        let matcher = masks.compile(grammar)?;
        let stop_tokens = model.defaults.stop_tokens.clone();
        Ok(Some(Self { matcher, reasoning: reasoning(model.tokenizer()?, parser)?, stop_tokens }))
    }

    pub fn copy(&self) -> Self {
        Self {
            matcher: self.matcher.deep_clone(),
            reasoning: self.reasoning,
            stop_tokens: self.stop_tokens.clone(),
        }
    }
}

fn reasoning(tokenizer: &Tokenizer, parser: &Parser) -> Result<Reasoning> {
    let token = |tag| <[u32; 1]>::try_from(tokenizer.encode_verbatim(tag).ok()?).ok();
    Ok(match parser.thinking.map(|tags| tags.map(token)) {
        Some([_, Some([close])]) if parser.is_reasoning() => Reasoning::Until(close),
        Some([Some([open]), Some([close])]) => Reasoning::Possible { open, close },
        _ => {
            require!(
                !parser.is_reasoning(),
                "this model ends its reasoning with several tokens, so no schema can follow it"
            );
            Reasoning::Over
        }
    })
}

/// llguidance's errors go on to quote the whole grammar.
fn first_line(error: impl ToString) -> String {
    format!("the schema cannot be enforced: {}", error.to_string().lines().next().unwrap_or_default())
}

fn unenforceable(error: impl ToString) -> Error {
    Error::bad(first_line(error))
}

impl Steer for Constraint {
    fn adjust(&mut self, logits: &mut [f32]) -> std::result::Result<(), String> {
        if let Reasoning::Until(_) = self.reasoning {
            self.stop_tokens.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
            return Ok(());
        }
        let mut mask = self.matcher.compute_mask_or_eos().map_err(first_line)?;
        if let Reasoning::Possible { open, .. } = self.reasoning {
            mask.allow_token(open);
        }
        portfire_sched::keep_only(mask.as_slice(), logits);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> std::result::Result<(), String> {
        self.reasoning = match self.reasoning {
            Reasoning::Possible { open, close } if token == open => Reasoning::Until(close),
            Reasoning::Until(close) if token != close => Reasoning::Until(close),
            Reasoning::Until(_) => Reasoning::Over,
            _ if self.stop_tokens.contains(&token) => Reasoning::Over,
            _ => self.matcher.consume_token(token).map(|()| Reasoning::Over).map_err(first_line)?,
        };
        Ok(())
    }
}
