//! Starts for which no node has room. They wait here and not at a node, so that the first node with room gets them.

use std::time::Duration;

use aenv_protocol::cluster::NO_WAIT_HEADER;
use aenv_statemachine::{Millis, Retry};
use axum::response::Response;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep_until},
};

use super::{ApiError, Call, Front, Result};

const MOST_WAITING: usize = 1024;

pub(super) struct Waiting {
    patience: Duration,
    places: Semaphore,
    /// Traffic shows no key, so it must not take the places of calls.
    pub(super) places_for_traffic: Semaphore,
}

impl Waiting {
    pub(super) fn new(patience: Duration) -> Self {
        Self {
            patience,
            places: Semaphore::new(MOST_WAITING),
            places_for_traffic: Semaphore::new(MOST_WAITING),
        }
    }
}

/// One request's wait for room.
pub(super) struct Wait<'a> {
    front: &'a Front,
    places: &'a Semaphore,
    deadline: Instant,
    pause: Option<Millis>,
    place: Option<SemaphorePermit<'a>>,
}

impl Wait<'_> {
    /// After a refusal: pauses, and says whether to ask again.
    pub(super) async fn goes_on(&mut self) -> bool {
        self.place = self.place.take().or_else(|| self.places.try_acquire().ok());
        if self.place.is_none() || Instant::now() >= self.deadline {
            return false;
        }
        let Millis(pause) = *self.pause.insert(Retry::ROOM.wait(self.pause));
        let rest = sleep_until(self.deadline.min(Instant::now() + Duration::from_millis(pause)));
        self.front.closing.run_until_cancelled(rest).await.is_some()
    }
}

impl Front {
    /// Has nodes refuse the request at once, and takes its waiting over, unless its client wants none.
    pub(super) fn wait_for_room<'a>(&'a self, places: &'a Semaphore, headers: &mut HeaderMap) -> Wait<'a> {
        let is_hurried = headers.insert(NO_WAIT_HEADER, HeaderValue::from_static("1")).is_some();
        let patience = if is_hurried { Duration::ZERO } else { self.waiting.patience };
        Wait { front: self, places, deadline: Instant::now() + patience, pause: None, place: None }
    }

    /// Repeats `start` while it is refused with 429, which means that nothing was done.
    pub(super) async fn start_patiently<F: Future<Output = Result<Response>>>(
        &self,
        mut call: Call,
        start: impl Fn(Call) -> F,
    ) -> Result<Response> {
        let mut wait = self.wait_for_room(&self.waiting.places, &mut call.headers);
        loop {
            let answer = start(call.clone()).await;
            let status = answer.as_ref().map_or_else(ApiError::status, Response::status);
            if status != StatusCode::TOO_MANY_REQUESTS || !wait.goes_on().await {
                return answer;
            }
        }
    }
}
