//! When to ask again, and when to stop.

use std::time::{Duration, Instant};

use super::RegistryError;

const ATTEMPTS: u32 = 6;
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// No wait ends later than this after the first failure, whatever `Retry-After` says.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Backoff {
    failures: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Waits until the next attempt is due, or gives `error` back if there is none.
    pub(super) async fn after(&mut self, error: RegistryError) -> Result<(), RegistryError> {
        let asked = match &error {
            RegistryError::Unreachable { retry_after, .. } => retry_after.unwrap_or_default(),
            _ => Duration::ZERO,
        };
        let wait = asked.max(FIRST_WAIT * (1 << self.failures));
        self.failures += 1;
        // A registry that sends the wrong bytes twice has the wrong bytes.
        let attempts = if matches!(error, RegistryError::Mismatch { .. }) { 2 } else { ATTEMPTS };
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if error.is_permanent() || self.failures >= attempts || waited.saturating_add(wait) > PATIENCE {
            return Err(error);
        }
        tracing::debug!(%error, ?wait, "asking the registry again");
        // Readers that failed together should not come back together.
        let mut jitter = [0];
        let _ = rustix::rand::getrandom(&mut jitter, rustix::rand::GetRandomFlags::empty());
        tokio::time::sleep(wait + wait * u32::from(jitter[0]) / 1024).await;
        Ok(())
    }
}

pub(super) async fn retry<T, F>(mut attempt: impl FnMut() -> F) -> Result<T, RegistryError>
where
    F: Future<Output = Result<T, RegistryError>>,
{
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => backoff.after(error).await?,
        }
    }
}
