//! A process's Prometheus metrics. Code records through the `metrics` crate, and [`scrape`] shows it all.
//!
//! Anybody may scrape, so no label holds an ID, a name or anything else that a client chose.

use std::{
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use axum::{
    extract::{MatchedPath, Request},
    http::{Method, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

/// From a journal's commit on a fast disk to a build.
const SECONDS: [f64; 19] = [
    1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60.,
    300.,
];
/// Samples wait in memory until they are sorted into their buckets.
const SORT_EVERY: Duration = Duration::from_secs(5);

static RECORDER: LazyLock<PrometheusHandle> = LazyLock::new(|| {
    let recorder =
        PrometheusBuilder::new().set_buckets(&SECONDS).expect("there are buckets").build_recorder();
    let handle = recorder.handle();
    // A program that embeds us may have a recorder of its own, which then gets the metrics.
    if metrics::set_global_recorder(recorder).is_ok() {
        let sort = || {
            loop {
                thread::sleep(SORT_EVERY);
                RECORDER.run_upkeep();
            }
        };
        // Without it, each scrape sorts.
        let _ = thread::Builder::new().name("metrics".into()).spawn(sort);
    }
    handle
});

/// Starts keeping what is recorded. Until then it is dropped.
pub fn install() {
    LazyLock::force(&RECORDER);
}

/// The answer to `GET /metrics`.
pub fn scrape() -> Response {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], RECORDER.render()).into_response()
}

/// A middleware that times each route, up to the head of its answer.
pub async fn time_request(request: Request, next: Next) -> Response {
    const USUAL: [Method; 6] =
        [Method::GET, Method::POST, Method::DELETE, Method::PUT, Method::PATCH, Method::HEAD];
    let method =
        if USUAL.contains(request.method()) { request.method().as_str() } else { "other" }.to_owned();
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let start = Instant::now();
    let response = next.run(request).await;
    let status = response.status().as_str().to_owned();
    metrics::histogram!("aenv_http_request_duration_seconds", "method" => method, "route" => route, "status" => status)
        .record(start.elapsed());
    response
}

/// Times the stages of a step, each from the end of the one before.
pub struct Stages {
    step: &'static str,
    since: Instant,
}

impl Stages {
    /// The first stage starts now.
    pub fn of(step: &'static str) -> Self {
        Self { step, since: Instant::now() }
    }

    /// Records a stage that has succeeded, and starts the next.
    pub fn end(&mut self, stage: &'static str) {
        let start = std::mem::replace(&mut self.since, Instant::now());
        metrics::histogram!("aenv_stage_duration_seconds", "step" => self.step, "stage" => stage)
            .record(self.since - start);
    }
}
