//! Waiting for a node that is restarting, where no other will do.
//!
//! A request that is sent to such a node waits in its front. But meanwhile the scheduler places nothing there,
//! and cannot tell whether it has a sandbox that no binding names.

use std::time::Duration;

use aenv_protocol::{
    api::{RESTARTING, routes::GetStatus},
    cluster::Address,
};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Front;
use crate::scheduler::SchedulerError;

/// How long the scheduler may take to hear of a node that is back.
pub(super) const FEED_LAG: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

#[derive(PartialEq)]
pub(super) enum Absence {
    Restarting,
    Over,
    Lasting,
}

impl Front {
    /// Asks the scheduler again for as long as a node that it counts as dead, and that is not `avoided`, is only
    /// restarting. That wait ends with the one in the node's own front.
    pub(super) async fn across_restarts<T, Asking: Future<Output = Result<T, SchedulerError>>>(
        &self,
        avoided: &[String],
        ask: impl Fn() -> Asking,
    ) -> Result<T, SchedulerError> {
        let (mut last_restarting, mut has_waited) = (Instant::now(), false);
        loop {
            let error = match ask().await {
                Err(error) if !matches!(error, SchedulerError::NotFound) => error,
                answer => return answer,
            };
            let nodes = self.scheduler.nodes().await.unwrap_or_default();
            let away = nodes.iter().filter(|it| !it.alive && !avoided.contains(&it.address.node));
            let absences = join_all(away.map(|it| self.absence(&it.address))).await;
            if absences.contains(&Absence::Restarting) {
                last_restarting = Instant::now();
            } else if !absences.contains(&Absence::Over) || last_restarting.elapsed() > FEED_LAG {
                // It may have come back just now.
                let is_news = has_waited
                    || (absences.is_empty() && !nodes.is_empty() && !matches!(error, SchedulerError::NoRoom));
                return if is_news { ask().await } else { Err(error) };
            }
            has_waited = true;
            sleep(POLL).await;
        }
    }

    pub(super) async fn absence(&self, node: &Address) -> Absence {
        if !self.liveness.may_have_revived(&node.url).await {
            return Absence::Lasting;
        }
        match self.cluster(node, GetStatus, &[], &()).await {
            Ok(_) => Absence::Over,
            Err(error) if error.error_code.as_deref() == Some(RESTARTING) => Absence::Restarting,
            Err(_) => Absence::Lasting,
        }
    }
}
