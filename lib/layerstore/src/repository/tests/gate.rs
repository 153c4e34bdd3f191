//! Stands before every request of one node, to count, fail or delay it.

use std::{io, sync::Arc};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Pass,
    /// The request is not sent.
    Refuse,
    /// The request takes effect, and its caller sees an error.
    LoseReply,
}

type Rule = Arc<dyn Fn(&str) -> BoxFuture<'static, Verdict> + Send + Sync>;

#[derive(Default)]
pub(in crate::repository) struct Gate {
    rule: Mutex<Option<Rule>>,
    log: Mutex<Vec<String>>,
}

impl Gate {
    /// `rule` is given each request as its action and key, as in `write withdrawn/ID`.
    pub(super) fn set<F>(&self, rule: impl Fn(&str) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Verdict> + Send + 'static,
    {
        *self.rule.lock() = Some(Arc::new(move |request| Box::pin(rule(request))));
    }

    pub(super) fn open(&self) {
        *self.rule.lock() = None;
    }

    /// The requests since the last call.
    pub(super) fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock())
    }

    pub(in crate::repository) async fn pass<T>(
        &self,
        action: &str,
        key: &str,
        request: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let line = format!("{action} {key}");
        let rule = self.rule.lock().clone();
        self.log.lock().push(line.clone());
        let verdict = match rule {
            Some(rule) => rule(&line).await,
            None => Verdict::Pass,
        };
        match verdict {
            Verdict::Pass => return request.await,
            Verdict::Refuse => {}
            Verdict::LoseReply => drop(request.await),
        }
        Err(io::Error::other("the test failed this request"))
    }
}
