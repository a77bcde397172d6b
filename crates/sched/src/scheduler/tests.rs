use std::collections::{HashMap, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A model whose next token depends on every earlier one, in order.
fn next_token(history: &[u32]) -> u32 {
    history.iter().fold(7u32, |hash, &token| hash.wrapping_mul(31).wrapping_add(token) % 1009) % 3
}

/// Runs steps against a cache of tokens, so that a wrong page or position gives a wrong reply.
struct Card {
    limits: Limits,
    /// Each token, and whether it was written as a long sequence's.
    cache: Vec<(u32, bool)>,
    /// Each token with its position, in the shortest ring that the window allows.
    rings: Vec<Vec<(u32, usize)>>,
    drawn: Vec<u32>,
}

impl Card {
    fn new(limits: Limits) -> Self {
        let rings = vec![vec![(99, 0); limits.ring_window.unwrap_or(0) + limits.rows]; limits.sequences];
        Self { limits, cache: vec![(99, false); limits.pages * PAGE], rings, drawn: Vec::new() }
    }

    fn check(&self, span: &Span) {
        assert!(span.draws_for.is_none() || span.is_long == self.limits.is_long(span.end()));
        assert!((0..span.end()).all(|at| self.cache[span.slot(at)].1 == span.is_long));
        let Some(window) = self.limits.ring_window else { return };
        let ring = &self.rings[span.ring.unwrap() as usize];
        for at in (span.start + 1).saturating_sub(window)..span.end() {
            assert_eq!(ring[at % ring.len()], (self.cache[span.slot(at)].0, at));
        }
    }

    fn run(&mut self, batch: &Batch) -> Vec<(Id, u32)> {
        for (index, span) in batch.spans.iter().enumerate() {
            let others = batch.spans.iter().enumerate().filter(|&(other, _)| other != index);
            let mut theirs = others.flat_map(|(_, other)| &other.pages);
            assert!(
                !theirs.any(|page| span.pages[span.start / PAGE..].contains(page)),
                "a writer shares its page"
            );
            for (position, token) in (span.start..).zip(&span.tokens) {
                let token = match *token {
                    Token::Known(token) => token,
                    Token::Drawn(span) => self.drawn[span],
                };
                self.cache[span.slot(position)] = (token, span.is_long);
                if let Some(ring) = span.ring.map(|ring| &mut self.rings[ring as usize]) {
                    let length = ring.len();
                    ring[position % length] = (token, position);
                }
            }
        }
        batch.spans.iter().for_each(|span| self.check(span));
        let history = |span: &Span| (0..span.end()).map(|at| self.cache[span.slot(at)].0).collect::<Vec<_>>();
        self.drawn = batch.spans.iter().map(|span| next_token(&history(span))).collect();
        batch
            .spans
            .iter()
            .zip(&self.drawn)
            .filter_map(|(span, &token)| Some((span.draws_for?, token)))
            .collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_sequence_gets_the_reply_that_it_would_get_alone(
        requests in prop::collection::vec((0..70usize, prop::collection::vec(0..3u32, 1..20), 1..40usize, 0..45usize, any::<bool>()), 1..10),
        (pages, rows, sequences, depth) in (4..12usize, 1..80usize, 1..5usize, 1..=2usize),
        (ring_window, short_length) in (prop::option::of(1..50usize), prop::option::of(1..100usize)),
        wipes in prop::collection::vec(0..100, 0..3),
    ) {
        let limits = Limits { pages, rows, sequences, ring_window, short_length };
        let (mut scheduler, mut card) = (Scheduler::new(limits), Card::new(limits));
        let mut waiting = requests.into_iter();
        let mut running = HashMap::new();
        let mut in_flight = VecDeque::new();
        for tick in 0.. {
            prop_assert!(tick < 20_000, "no progress");
            if tick % 5 == 0 && let Some((shared, own, max_tokens, stop_after, is_steered)) = waiting.next() {
                let prompt = [vec![1; shared], own].concat();
                let id = scheduler.submit(&prompt, max_tokens, Sampling::GREEDY, is_steered);
                running.insert(id, (prompt, max_tokens.min(stop_after), is_steered));
            }
            // Some are cancelled while they wait or prefill.
            for (id, _) in running.extract_if(|_, (_, left, _)| *left == 0 && tick % 5 == 1) {
                scheduler.finish(id);
            }
            while in_flight.len() < depth && let Some(batch) = scheduler.plan() {
                prop_assert!(batch.rows() <= rows && batch.spans.len() <= sequences);
                in_flight.push_back(card.run(&batch));
            }
            for (id, token) in in_flight.pop_front().unwrap_or_default() {
                prop_assert_eq!(scheduler.reused(id).is_some(), running.contains_key(&id));
                let Some((history, left, is_steered)) = running.get_mut(&id) else { continue };
                prop_assert_eq!(token, next_token(history));
                let token = token + u32::from(*is_steered);
                scheduler.accept(id, token);
                history.push(token);
                *left = left.saturating_sub(1);
                if *left == 0 {
                    running.remove(&id);
                    scheduler.finish(id);
                }
            }
            if wipes.contains(&tick) {
                scheduler.forget_cache();
                (card, in_flight) = (Card::new(limits), VecDeque::new());
            }
            if running.is_empty() && waiting.len() == 0 {
                break;
            }
        }
        prop_assert_eq!(scheduler.census().used_pages, 0);
        let mut holders: Vec<Held> = (0..sequences).map(|_| Held::default()).collect();
        prop_assert!(holders.iter_mut().all(|held| scheduler.pages.grow(held, 0)), "every ring comes back");
        prop_assert!(!scheduler.pages.grow(&mut holders[0], pages * PAGE + 1));
        let mut all = holders.remove(0).pages;
        all.sort_unstable();
        prop_assert_eq!(all, (0..pages as u32).collect::<Vec<_>>(), "every page comes back, once");
    }
}

fn scheduler(pages: usize, ring_window: Option<usize>) -> Scheduler {
    Scheduler::new(Limits { pages, rows: 512, sequences: 4, ring_window, short_length: None })
}

/// Runs a prompt to a reply of `6, 7`, and gives how much of it was in the cache.
fn answer(scheduler: &mut Scheduler, prompt: &[u32]) -> usize {
    let id = scheduler.submit(prompt, 2, Sampling::GREEDY, false);
    for token in [6, 7] {
        scheduler.plan().unwrap();
        scheduler.accept(id, token);
    }
    let reused = scheduler.reused(id).unwrap();
    scheduler.finish(id);
    reused
}

#[test]
fn a_new_turn_prefills_only_its_own_tokens_whoever_came_between() {
    for ring_window in [None, Some(4)] {
        let mut scheduler = scheduler(8, ring_window);
        assert_eq!(answer(&mut scheduler, &[5; 40]), 0);
        answer(&mut scheduler, &[5, 5, 5, 9, 9]);
        assert_eq!(answer(&mut scheduler, &[&[5; 40][..], &[6, 7, 8]].concat()), 41);
    }
}

#[test]
fn the_least_recently_used_prefix_goes_first() {
    let mut scheduler = scheduler(6, None);
    let reused = [1, 2, 3, 1, 4, 1, 3, 2].map(|token| answer(&mut scheduler, &[token; 40]));
    assert_eq!(reused, [0, 0, 0, 39, 0, 39, 39, 0]);
}

#[test]
fn prompts_that_come_together_share_their_pages() {
    let mut scheduler = scheduler(6, None);
    let ids =
        [1, 2, 3].map(|own| scheduler.submit(&[&[5; 100][..], &[own]].concat(), 9, Sampling::GREEDY, false));
    assert_eq!([0; 2].map(|_| scheduler.plan().unwrap().rows()), [101, 1 + 5 + 5]);
    assert_eq!(ids.map(|id| scheduler.reused(id).unwrap()), [0, 96, 96]);
}

#[test]
fn a_long_prompt_leaves_room_in_each_step_for_those_that_decode() {
    let mut scheduler = scheduler(100, None);
    let first = scheduler.submit(&[1], 99, Sampling::GREEDY, false);
    scheduler.submit(&[2; 2000], 1, Sampling::GREEDY, false);
    for _ in 0..4 {
        let batch = scheduler.plan().unwrap();
        assert_eq!((batch.spans[0].draws_for, batch.spans.len()), (Some(first), 2));
        scheduler.accept(first, 3);
    }
}
