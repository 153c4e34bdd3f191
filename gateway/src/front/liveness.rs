//! Telling a node that is slow from one that is cut off.
//!
//! A request may rightly take an hour, and a connection to a host that has vanished fails only
//! after minutes. So while a request waits, its node is asked for its status. All who wait on one
//! node share each probe.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aenv_protocol::api::routes::GetStatus;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::nodes::{NodeError, Nodes};

/// Between probes, and before a request's first.
const INTERVAL: Duration = Duration::from_secs(1);
/// How long a node that is in doubt may take to clear itself.
const SECOND_CHANCE: Duration = Duration::from_secs(1);
const REMEMBERED: Duration = Duration::from_secs(600);

type Probe = Shared<BoxFuture<'static, bool>>;

pub(super) struct Liveness {
    nodes: Nodes,
    patience: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    probes: HashMap<String, Probe>,
    /// When the last probe of each URL failed, if it did.
    silent: HashMap<String, Instant>,
}

impl Liveness {
    pub(super) fn new(nodes: Nodes, patience: Duration) -> Self {
        Self { nodes, patience, state: Arc::default() }
    }

    /// Ends once the node has left a probe unanswered.
    pub(super) async fn silence(&self, url: &str) {
        loop {
            sleep(INTERVAL).await;
            if !self.probe(url).await {
                return;
            }
        }
    }

    /// Whether a request is worth sending. Only a node that was silent is asked first.
    pub(super) async fn may_answer(&self, url: &str) -> bool {
        !self.was_silent(url) || self.clears_itself(url).await
    }

    /// The same for a node that the scheduler counts as dead. One that was silent too costs no wait.
    pub(super) async fn may_have_revived(&self, url: &str) -> bool {
        if self.was_silent(url) {
            drop(self.probe(url));
            return false;
        }
        self.clears_itself(url).await
    }

    fn was_silent(&self, url: &str) -> bool {
        self.state.lock().silent.contains_key(url)
    }

    async fn clears_itself(&self, url: &str) -> bool {
        timeout(SECOND_CHANCE, self.probe(url)).await.unwrap_or(false)
    }

    /// The probe runs to its end, whoever waits for it.
    fn probe(&self, url: &str) -> Probe {
        let begin = || {
            let (nodes, patience) = (self.nodes.clone(), self.patience);
            let (state, url) = (self.state.clone(), url.to_owned());
            let probe = tokio::spawn(async move {
                let answered = match timeout(patience, nodes.call(&url, GetStatus, &[], &())).await {
                    // A node that has closed its port may still be finishing its requests.
                    Ok(Err(NodeError::Unsent { cause, .. })) => cause.contains("refused"),
                    answer => answer.is_ok(),
                };
                let mut state = state.lock();
                state.probes.remove(&url);
                state.silent.retain(|other, since| *other != url && since.elapsed() < REMEMBERED);
                state.silent.extend((!answered).then(|| (url, Instant::now())));
                answered
            });
            probe.map(|answered| answered.unwrap_or(true)).boxed().shared()
        };
        self.state.lock().probes.entry(url.into()).or_insert_with(begin).clone()
    }
}
