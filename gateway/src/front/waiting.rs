//! Starts for which no node has room. They wait here and not at a node, so that the first node with room gets them.

use std::time::Duration;

use aenv_protocol::cluster::NO_WAIT_HEADER;
use axum::response::Response;
use http::{HeaderValue, StatusCode};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{ApiError, Call, Result};

const MOST_WAITING: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Waiting {
    patience: Duration,
    places: Semaphore,
}

impl Waiting {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, places: Semaphore::new(MOST_WAITING) }
    }

    /// Repeats `start` while it is refused with 429, which means that nothing was done, until `given_up`.
    pub(super) async fn for_room<F: Future<Output = Result<Response>>>(
        &self,
        mut call: Call,
        given_up: CancellationToken,
        start: impl Fn(Call) -> F,
    ) -> Result<Response> {
        let is_hurried = call.headers.insert(NO_WAIT_HEADER, HeaderValue::from_static("1")).is_some();
        let (deadline, mut pause, mut place) = (Instant::now() + self.patience, FIRST_PAUSE, None);
        loop {
            let answer = start(call.clone()).await;
            let status = answer.as_ref().map_or_else(ApiError::status, Response::status);
            if status != StatusCode::TOO_MANY_REQUESTS || is_hurried || Instant::now() >= deadline {
                return answer;
            }
            place = place.or_else(|| self.places.try_acquire().ok());
            let rest = sleep_until(deadline.min(Instant::now() + pause));
            if place.is_none() || given_up.run_until_cancelled(rest).await.is_none() {
                return answer;
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}
