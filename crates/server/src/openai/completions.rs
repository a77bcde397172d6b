//! `/v1/completions`.

use std::slice::from_ref;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Common, Shape, Strings, finish_reason, spell};
use crate::Generator;
use crate::chat::{Parser, Part};
use crate::error::{Result, require};
use crate::guard::Body;
use crate::models::Named;
use crate::replies::{self, Prompt, Update};
use crate::state::Server;

/// The API's own.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
pub struct Request {
    prompt: Prompts,
    logprobs: Option<usize>,
    echo: Option<bool>,
    suffix: Option<String>,
    best_of: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, token ids, or a list of either")]
enum Prompts {
    Texts(Strings),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

pub async fn answer(
    State(server): State<Arc<Server>>,
    Body(request, mut common): Body<Request, Common>,
) -> Result<Response> {
    let Request { prompt, logprobs, echo, suffix, best_of } = request;
    let (texts, token_lists) = match prompt {
        Prompts::Texts(texts) => (texts.into(), Vec::new()),
        Prompts::Tokens(tokens) => (Vec::new(), vec![tokens]),
        Prompts::TokenLists(lists) => (Vec::new(), lists),
    };
    let (n, echoes) = (common.n.unwrap_or(1), echo == Some(true));
    require!(suffix.is_none_or(|suffix| suffix.is_empty()), "`suffix` is not supported");
    require!(best_of.is_none_or(|best_of| best_of <= n), "`best_of` is not supported");
    require!(
        !echoes || (logprobs.is_none() && token_lists.is_empty()),
        "`echo` is supported only for text, without `logprobs`"
    );
    let (model, mut options) = (server.models.generator(common.model.as_deref())?, common.options()?);
    (options.logprobs, options.max_tokens) = (logprobs, options.max_tokens.or(Some(DEFAULT_MAX_TOKENS)));

    let (count, shown) = (texts.len() + token_lists.len(), texts.clone());
    let make = move |model: &Generator| {
        let encoded = texts
            .iter()
            .map(|text| model.check_text(text).and_then(|()| Ok(model.tokenizer()?.encode(text)?)));
        let prompt = |tokens: Result<Vec<u32>>| {
            let tokens = tokens?;
            model.check_tokens(&tokens)?;
            Ok(Prompt { tokens, parser: Parser::default(), constraint: None })
        };
        encoded.chain(token_lists.into_iter().map(Ok)).map(prompt).collect()
    };
    let replies = replies::start(server, model.clone(), options, count, make).await?;
    let progress = |choice: usize| {
        let prompt = shown.get(choice / n).map_or("", String::as_str);
        Progress {
            unsent: if echoes { prompt.into() } else { String::new() },
            offset: prompt.chars().count(),
        }
    };
    let progress = (0..replies.choices).map(progress).collect();
    common
        .respond(
            &model.name,
            replies,
            Choices { model: model.clone(), has_logprobs: logprobs.is_some(), progress },
        )
        .await
}

struct Choices {
    model: Arc<Named<Generator>>,
    has_logprobs: bool,
    progress: Vec<Progress>,
}

struct Progress {
    /// The prompt, if it is yet to be echoed.
    unsent: String,
    /// In characters, from the prompt's start.
    offset: usize,
}

impl Choices {
    fn logprobs(&mut self, updates: &[Update]) -> Value {
        let [mut tokens, mut logprobs, mut best, mut offsets] = <[Vec<Value>; 4]>::default();
        let offset = &mut self.progress[updates[0].choice].offset;
        for drawn in updates.iter().filter_map(|update| update.drawn.as_ref()) {
            let text = spell(&self.model.inner, drawn.token).0;
            offsets.push(json!(offset));
            *offset += text.chars().count();
            tokens.push(text.into());
            logprobs.push(json!(drawn.logprob));
            let entry = |&(token, logprob): &(u32, f32)| (spell(&self.model.inner, token).0, json!(logprob));
            best.push(drawn.most_likely.iter().map(entry).collect::<Map<_, _>>().into());
        }
        json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": best, "text_offset": offsets})
    }
}

impl Shape for Choices {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn whole(&mut self, updates: &[Update]) -> Value {
        let choice = updates[0].choice;
        let mut text = std::mem::take(&mut self.progress[choice].unsent);
        for part in updates.iter().flat_map(|update| &update.parts) {
            if let Part::Text(more) = part {
                text += more;
            }
        }
        let logprobs = self.has_logprobs.then(|| self.logprobs(updates));
        json!({"index": choice, "text": text, "logprobs": logprobs, "finish_reason": finish_reason(updates)})
    }

    fn chunks(&mut self, update: &Update) -> Vec<Value> {
        vec![self.whole(from_ref(update))]
    }
}
