//! A fork or a snapshot with an `Idempotency-Key`, whose receipt stays on the node that served it.

use aenv_protocol::{api::idempotency_key, cluster::Sought};

use super::{Call, Front, Reply, Result};

impl Front {
    /// The answer to an earlier request with this key, where the sandbox's present node may not know of one.
    pub(super) async fn first_answer(&self, id: &str, call: &Call) -> Result<Option<Reply>> {
        let Some(key) = idempotency_key(&call.headers)? else { return Ok(None) };
        if let Ok(tracker) = self.find_owner(id).await
            && self.locate(id, &tracker.at).await.is_ok_and(|it| it.is_some_and(|it| it.epoch == 0))
        {
            return Ok(None);
        }
        // A node that was drained and turned off must not fail every new request about the sandboxes that it had.
        let Some((keeper, _)) = self.search(&Sought::Receipt { key }).await?.answers.pop() else {
            return Ok(None);
        };
        Ok(Some(self.ask(&keeper, call).await?).filter(|reply| !reply.is_not_found()))
    }

    pub(super) async fn take_snapshot(&self, id: &str, call: &Call) -> Result<Reply> {
        match self.first_answer(id, call).await? {
            Some(reply) => Ok(reply),
            None => self.find_owner(id).await?.ask(call).await,
        }
    }
}
