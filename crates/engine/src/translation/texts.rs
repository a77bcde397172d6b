//! From texts of any length to their translations.

use std::ops::ControlFlow;

use portfire_text::{Languages, TranslationTokenizer};
use portfire_translate::{Decoding, Hypothesis, Job, fitting_parts, sentences};
use rayon::prelude::*;

use super::{Scored, TranslateSettings, Translation, Translator};
use crate::{Error, FinishReason, Result};

/// Longer text does not fit, and is not tokenised to find that out.
const MAX_BYTES_PER_TOKEN: usize = 100;

/// Told how many texts are done.
pub type Progress<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// What the parts of one call have in common.
struct Call {
    languages: Languages,
    /// For a text's first part, which alone has the prefix, and for the others.
    decodings: [Decoding; 2],
}

impl Translator {
    /// If `progress` breaks off, what this gives means nothing.
    pub(crate) fn translate_while(
        &mut self,
        texts: &[&str],
        settings: &TranslateSettings,
        progress: Progress,
    ) -> Result<Vec<Vec<Translation>>> {
        let languages = self.tokenizer()?.languages(settings.from.as_deref(), settings.to.as_deref())?;
        let bare = TranslateSettings { prefix: None, ..settings.clone() };
        let decodings = [self.decoding(settings, Some(&languages))?, self.decoding(&bare, Some(&languages))?];
        let call = Call { languages, decodings };
        let parts = self.parts(&call, texts.iter().map(|text| vec![text.trim()]).collect())?;
        let mut found = self.search(&call, &parts, progress)?;

        // A limit that the caller did not choose should not cost a text its end. A summary has a length of its own.
        let may_part = settings.max_tokens.is_none() && call.decodings[0].rules.min_length == 0;
        let is_cut =
            |at: &usize| matches!(&found[*at][..], [whole] if whole.first().is_some_and(|best| best.is_cut));
        let again = Vec::from_iter(
            (0..texts.len()).filter(|at| may_part && is_cut(at) && sentences(texts[*at]).len() > 1),
        );
        let parts = self.parts(&call, again.iter().map(|&at| sentences(texts[at])).collect())?;
        for (at, parts) in again.into_iter().zip(self.search(&call, &parts, &mut |_| progress(texts.len()))?)
        {
            found[at] = parts;
        }
        let ranks = |parts: &[Vec<Hypothesis>]| {
            parts.iter().map(Vec::len).min().unwrap_or(1).clamp(1, settings.n_best.unwrap_or(1))
        };
        found
            .iter()
            .map(|parts| (0..ranks(parts)).map(|rank| self.join(&call, parts, rank)).collect())
            .collect()
    }

    /// The sources that the pieces of each text make.
    fn parts(&self, call: &Call, texts: Vec<Vec<&str>>) -> Result<Vec<Vec<Vec<u32>>>> {
        let (tokenizer, languages, most) = (self.tokenizer()?, &call.languages, self.max_source());
        let of_text = |pieces: Vec<&str>| {
            let own = pieces.into_iter().filter(|piece| !piece.is_empty());
            Ok(own
                .map(|piece| sources(tokenizer, languages, piece, most))
                .collect::<Result<Vec<_>>>()?
                .concat())
        };
        texts.into_par_iter().map(of_text).collect()
    }

    /// For each part of each text, its hypotheses.
    fn search(
        &mut self,
        call: &Call,
        texts: &[Vec<Vec<u32>>],
        progress: Progress,
    ) -> Result<Vec<Vec<Vec<Hypothesis>>>> {
        let mut found = Vec::from_iter(texts.iter().map(|parts| vec![Vec::new(); parts.len()]));
        let mut left = Vec::from_iter(texts.iter().map(Vec::len));
        let has_prefix = call.decodings[0].prompt != call.decodings[1].prompt;
        for (kind, decoding) in call.decodings.iter().enumerate() {
            let places = texts
                .iter()
                .enumerate()
                .flat_map(|(text, parts)| (0..parts.len()).map(move |part| (text, part)));
            let places =
                Vec::from_iter(places.filter(|&(_, part)| usize::from(has_prefix && part > 0) == kind));
            let jobs = Vec::from_iter(
                places.iter().map(|&(text, part)| Job { source: texts[text][part].clone(), target: None }),
            );
            let mut note = |done: &[usize]| {
                done.iter().for_each(|&job| left[places[job].0] = left[places[job].0].saturating_sub(1));
                progress(left.iter().filter(|&&parts| parts == 0).count())
            };
            for (hypotheses, &(text, part)) in self.run(decoding, &jobs, &mut note)?.into_iter().zip(&places)
            {
                found[text][part] = hypotheses;
            }
        }
        Ok(found)
    }

    /// Each part's text of this rank, one after another.
    fn join(&self, call: &Call, parts: &[Vec<Hypothesis>], rank: usize) -> Result<Translation> {
        let mut whole = Translation {
            text: String::new(),
            tokens: Vec::new(),
            score: 0.0,
            finish_reason: FinishReason::Stop,
        };
        for part in parts.iter().filter_map(|part| part.get(rank)) {
            let mut tokens = part.tokens.clone();
            tokens.pop_if(|last| call.decodings[0].rules.ends.contains(last));
            let text = self.tokenizer()?.decode(&tokens)?;
            whole.text.extend([
                if whole.text.is_empty() || text.trim().is_empty() { "" } else { " " },
                text.trim(),
            ]);
            whole.tokens.append(&mut tokens);
            whole.score += part.score / parts.len() as f32;
            whole.finish_reason = if part.is_cut { FinishReason::Length } else { whole.finish_reason };
        }
        Ok(whole)
    }

    /// As [`translate_while`](Self::translate_while).
    pub(crate) fn score_while(
        &mut self,
        pairs: &[(&str, &str)],
        settings: &TranslateSettings,
        progress: Progress,
    ) -> Result<Vec<Scored>> {
        let tokenizer = self.tokenizer()?;
        let languages = tokenizer.languages(settings.from.as_deref(), settings.to.as_deref())?;
        let decoding = self.decoding(
            &TranslateSettings { beam_size: Some(1), ..TranslateSettings::default() },
            Some(&languages),
        )?;
        let (rules, longest) = (&decoding.rules, [self.max_source(), self.network.context()]);
        let job = |(&(source, target), number): (&(&str, &str), usize)| {
            let too_long = || {
                let [source, target] = longest;
                Error::Input(format!(
                    "pair {number} is too long to score: the limits are {source} and {target} tokens"
                ))
            };
            if source.len().max(target.len()) > MAX_BYTES_PER_TOKEN * longest[0].max(longest[1]) {
                return Err(too_long());
            }
            let words = tokenizer.encode_target(target.trim())?;
            let target = Vec::from_iter(
                rules.forced_first.into_iter().chain(words).chain(rules.ends.first().copied()),
            );
            let source = tokenizer.encode_source(source.trim(), &languages)?;
            let fits = source.len() <= longest[0] && (1..=longest[1]).contains(&target.len());
            if fits { Ok(Job { source, target: Some(target) }) } else { Err(too_long()) }
        };
        let (jobs, mut count) = (pairs.iter().zip(1..).map(job).collect::<Result<Vec<_>>>()?, 0);
        let found = self.run(&decoding, &jobs, &mut |done| {
            count += done.len();
            progress(count)
        })?;
        let scored =
            |Hypothesis { tokens, logprobs, .. }| Scored { logprob: logprobs.iter().sum(), tokens, logprobs };
        Ok(found.into_iter().flatten().map(scored).collect())
    }
}

/// Each has at `most` so many tokens, unless it cannot be parted.
fn sources(
    tokenizer: &TranslationTokenizer,
    languages: &Languages,
    text: &str,
    most: usize,
) -> Result<Vec<Vec<u32>>> {
    let encode = |text: &str| Ok::<_, Error>(tokenizer.encode_source(text, languages)?);
    let fitting = |text: &str| {
        let tokens = (text.len() <= MAX_BYTES_PER_TOKEN * most).then(|| encode(text)).transpose()?;
        Ok::<_, Error>(tokens.filter(|tokens| tokens.len() <= most))
    };
    if let Some(tokens) = fitting(text)? {
        return Ok(vec![tokens]);
    }
    fitting_parts(text, &|part| fitting(part).map(|tokens| tokens.is_some()))?
        .into_iter()
        .map(encode)
        .collect()
}
