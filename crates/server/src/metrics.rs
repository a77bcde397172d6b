//! `/metrics`, for Prometheus.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use tokio::sync::oneshot;

use crate::error::{Error, Result};
use crate::state::Server;
use crate::{Counts, Job};

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    pub tokens: IntCounterVec,
    pub first_token: HistogramVec,
    sequences: IntGaugeVec,
    pages: IntGaugeVec,
    preemptions: IntCounterVec,
    experts: IntCounterVec,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let counter = |name, help, labels| IntCounterVec::new(Opts::new(name, help), labels);
        let gauge = |name, help| IntGaugeVec::new(Opts::new(name, help), &["model", "state"]);
        let first_token =
            HistogramOpts::new("first_token_seconds", "From joining the queue to the first token")
                .buckets(prometheus::exponential_buckets(0.005, 2.0, 16)?);
        let metrics = Self {
            registry: Registry::new_custom(Some("portfire".into()), None)?,
            requests: counter("requests_total", "Responses that were begun", &["route", "status"][..])?,
            tokens: counter(
                "tokens_total",
                "Tokens prefilled, taken from the cache, or generated",
                &["model", "kind"],
            )?,
            first_token: HistogramVec::new(first_token, &["model"])?,
            sequences: gauge("sequences", "Replies that are running or waiting")?,
            pages: gauge("cache_pages", "Pages of 32 tokens: free, cached or used")?,
            preemptions: counter("preemptions_total", "Times that a reply gave up its pages", &["model"])?,
            experts: counter(
                "offloaded_experts_total",
                "Experts that a step found on the card, or missed",
                &["model", "outcome"],
            )?,
        };
        for counter in [&metrics.requests, &metrics.tokens, &metrics.preemptions, &metrics.experts] {
            metrics.registry.register(Box::new(counter.clone()))?;
        }
        for gauge in [&metrics.sequences, &metrics.pages] {
            metrics.registry.register(Box::new(gauge.clone()))?;
        }
        metrics.registry.register(Box::new(metrics.first_token.clone()))?;
        Ok(metrics)
    }

    pub fn count(&self, route: &str, status: StatusCode) {
        self.requests.with_label_values(&[route, status.as_str()]).inc();
    }
}

pub async fn report(State(server): State<Arc<Server>>) -> Result<impl IntoResponse> {
    let metrics = &server.metrics;
    for model in &server.models.generators {
        let (name, (sender, counts)) = (model.name.as_str(), oneshot::channel());
        server.send(Job::Count(model.number, sender))?;
        let Counts { census, expert_hits, expert_misses } = counts.await.map_err(|_| Error::stopping())?;
        for (gauge, state, count) in [
            (&metrics.sequences, "running", census.running),
            (&metrics.sequences, "waiting", census.waiting),
            (&metrics.pages, "free", census.free_pages),
            (&metrics.pages, "cached", census.cached_pages),
            (&metrics.pages, "used", census.used_pages),
        ] {
            gauge.with_label_values(&[name, state]).set(count as i64);
        }
        for (counter, total) in [
            (metrics.preemptions.with_label_values(&[name]), census.preemptions),
            (metrics.experts.with_label_values(&[name, "hit"]), expert_hits),
            (metrics.experts.with_label_values(&[name, "miss"]), expert_misses),
        ] {
            counter.inc_by(total.saturating_sub(counter.get()));
        }
    }
    let text = TextEncoder::new().encode_to_string(&metrics.registry.gather()).map_err(Error::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
