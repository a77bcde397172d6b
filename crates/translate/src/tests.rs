use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;

use portfire_sched::{PAGE, Token};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

const VOCABULARY: usize = 12;

/// Plays the cache's part with a token in the place of each key. Its logits follow from all that a span reads.
struct Hashing {
    room: Room,
    cache: Vec<u32>,
    sources: Vec<u32>,
}

fn known(token: &Token) -> u32 {
    let Token::Known(id) = token else { panic!("the host has seen every token") };
    *id
}

impl Network for Hashing {
    type Error = Error;

    fn room(&self) -> Room {
        self.room
    }

    fn encode(&mut self, batch: &Batch) -> Result<(), Error> {
        assert!(batch.rows() <= self.room.source_tokens);
        for span in &batch.spans {
            span.tokens.iter().enumerate().for_each(|(at, token)| self.sources[span.slot(at)] = known(token));
        }
        Ok(())
    }

    fn start(&mut self, batch: &Batch, apart: &[Vec<u32>], count: usize) -> Result<Pending<Error>, Error> {
        assert!(batch.spans.len() <= self.room.rows);
        for (span, from) in batch.spans.iter().filter_map(|span| Some((span, span.fork? as usize * PAGE))) {
            self.cache.copy_within(from..from + PAGE, span.slot(span.start) / PAGE * PAGE);
        }
        batch.spans.iter().for_each(|span| self.cache[span.slot(span.start)] = known(&span.tokens[0]));
        let mut logits = Vec::new();
        for span in &batch.spans {
            let source =
                &self.sources[span.source.first_page as usize * PAGE..][..span.source.length as usize];
            logits.extend(logits_after(
                source,
                &Vec::from_iter((0..span.end()).map(|at| self.cache[span.slot(at)])),
            ));
        }
        let lists = portfire_cpu::shortlists(&mut logits, apart, count);
        Ok(Box::new(|| Ok(lists)))
    }
}

fn logits_after(source: &[u32], tokens: &[u32]) -> Vec<f32> {
    let logit = |token: usize| {
        let mut hasher = DefaultHasher::new();
        (source, tokens, token).hash(&mut hasher);
        (hasher.finish() % 100_003) as f32 / 25_000.0 - if token == 1 { 1.2 } else { 0.0 }
    };
    (0..VOCABULARY).map(logit).collect()
}

fn translate(jobs: &[Job], steps: usize, rows: usize, pages: usize) -> Result<Vec<Vec<Hypothesis>>, Error> {
    let config = json!({ "eos_token_id": 1, "min_length": 30, "no_repeat_ngram_size": 3, "bad_words_ids": [[4], [5, 6]] });
    let decoding = Decoding {
        prompt: vec![0, 7],
        rules: GenerationConfig::new(config.as_object().unwrap().clone())?.rules(2, 80),
        choice: Choice::Beams(3, EarlyStopping::Hopeless),
        length_penalty: 1.0,
        most_likely: 0,
        vocabulary: VOCABULARY,
    };
    let room = Room { steps, rows, pages, source_pages: 7, source_tokens: 100 };
    let mut network = Hashing { room, cache: vec![99; pages * PAGE], sources: vec![99; 7 * PAGE] };
    run(&mut network, &decoding, jobs, &mut |_| ControlFlow::Continue(()))
}

fn tokens(texts: &[Hypothesis]) -> Vec<&[u32]> {
    texts.iter().map(|text| &text.tokens[..]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 48, ..Default::default() })]

    #[test]
    fn a_crowded_batch_gives_each_source_what_it_would_get_alone(
        sources in prop::collection::vec(prop::collection::vec(0..9u32, 1..100), 1..9),
        steps in 1..3usize,
        rows in 3..16usize,
        pages in 12..24usize,
    ) {
        let jobs = Vec::from_iter(sources.into_iter().map(|source| Job { source, target: None }));
        for (job, texts) in jobs.iter().zip(translate(&jobs, steps, rows, pages).unwrap()) {
            let alone = translate(std::slice::from_ref(job), 1, 3, 99).unwrap();
            prop_assert_eq!(tokens(&texts), tokens(&alone[0]));
            for text in &texts {
                let all = [&[0][..], &text.tokens].concat();
                let logprob = |at: usize| {
                    let logits = logits_after(&job.source, &all[..at]);
                    logits[all[at] as usize] - portfire_sched::log_sum_exp(&logits)
                };
                let mean = (2..all.len()).map(logprob).sum::<f32>() / (all.len() - 2) as f32;
                prop_assert!((text.score - mean).abs() < 1e-4 && all.len() > 30 && text.is_cut != (all[all.len() - 1] == 1));
                prop_assert!(!all.contains(&4) && !all.windows(2).any(|pair| pair == [5, 6]));
                prop_assert!(all.windows(3).all(|own| all.windows(3).filter(|other| *other == own).count() == 1));
            }
        }
    }

    #[test]
    fn parts_fit_and_lose_nothing(text in "([A-Za-zé語]{1,30}[ ,]{0,2}[.?。]? ?){0,30}", most in 4..80usize) {
        let parts = fitting_parts(text.trim(), &|part| Ok::<_, Infallible>(part.len() <= most)).unwrap();
        prop_assert!(parts.iter().all(|part| part.len() <= most));
        prop_assert_eq!(parts.concat().replace(' ', ""), text.replace(' ', ""));
    }
}

#[test]
fn a_long_text_is_parted_at_its_sentences() {
    let parts = fitting_parts("It is 3.5 m long. Is it? Yes, said he, it is.", &|part| {
        Ok::<_, Infallible>(part.len() < 19)
    });
    assert_eq!(parts.unwrap(), ["It is 3.5 m long.", "Is it?", "Yes, said", "he, it is."]);
}

#[test]
fn a_search_that_outgrows_the_cache_is_an_error() {
    assert!(matches!(translate(&[Job { source: vec![1], target: None }], 2, 3, 4), Err(Error::Full(3))));
}

#[test]
fn a_setting_that_is_not_obeyed_is_refused() {
    let config = |value: serde_json::Value| GenerationConfig::new(value.as_object().unwrap().clone());
    assert!(config(json!({ "num_beam_groups": 1, "sequence_bias": null })).is_ok());
    assert!(config(json!({ "num_beam_groups": 2 })).unwrap_err().to_string().contains("num_beam_groups"));
}
