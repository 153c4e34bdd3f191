//! When to ask again, and when to stop.

use std::time::{Duration, Instant};

use super::{Client, RegistryError};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// No wait ends later than this after the first failure, whatever `Retry-After` says.
const PATIENCE: Duration = Duration::from_secs(120);
/// The attempts of a caller that has another way, and for a fault that time is unlikely to mend.
const FEW: u32 = 6;

pub(super) struct Backoff {
    is_brief: bool,
    failures: u32,
    since: Option<Instant>,
}

impl Backoff {
    fn new(is_brief: bool) -> Self {
        Self { is_brief, failures: 0, since: None }
    }

    /// Waits until the next attempt is due, or gives `error` back if there is none.
    pub(super) async fn after(&mut self, error: RegistryError) -> Result<(), RegistryError> {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        let Some(wait) = self.next(&error, waited) else { return Err(error) };
        match self.failures {
            // A client may give up before the error reaches it.
            FEW => tracing::warn!(%error, "a registry keeps failing, and is asked for up to 2 minutes"),
            _ => tracing::debug!(%error, ?wait, "asking the registry again"),
        }
        // Readers that failed together should not come back together.
        let mut jitter = [0];
        let _ = rustix::rand::getrandom(&mut jitter, rustix::rand::GetRandomFlags::empty());
        tokio::time::sleep(wait + wait * u32::from(jitter[0]) / 1024).await;
        Ok(())
    }

    fn next(&mut self, error: &RegistryError, waited: Duration) -> Option<Duration> {
        let (attempts, asked) = match *error {
            RegistryError::Unreachable { retry_after, is_lasting, .. } => {
                (if self.is_brief || is_lasting { FEW } else { u32::MAX }, retry_after)
            }
            // A registry that sends the wrong bytes twice has the wrong bytes.
            RegistryError::Mismatch { .. } => (2, None),
            _ => return None,
        };
        let wait = LONGEST_WAIT.min(FIRST_WAIT * (1 << self.failures.min(16))).max(asked.unwrap_or_default());
        self.failures += 1;
        (self.failures < attempts && waited.saturating_add(wait) <= PATIENCE).then_some(wait)
    }
}

impl Client {
    pub(super) fn backoff(&self) -> Backoff {
        Backoff::new(self.is_brief)
    }

    pub(super) async fn retry<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T, RegistryError>
    where
        F: Future<Output = Result<T, RegistryError>>,
    {
        let mut backoff = self.backoff();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => backoff.after(error).await?,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds_waited(is_brief: bool, error: &RegistryError) -> u64 {
        let (mut backoff, mut waited) = (Backoff::new(is_brief), Duration::ZERO);
        while let Some(wait) = backoff.next(error, waited) {
            waited += wait;
        }
        waited.as_secs()
    }

    #[test]
    fn an_outage_is_waited_out_for_two_minutes_and_a_wrong_setting_is_not() {
        let outage = RegistryError::unreachable("", "");
        assert!((110..=120).contains(&seconds_waited(false, &outage)));
        assert_eq!(seconds_waited(true, &outage), 3);
        assert_eq!(seconds_waited(false, &RegistryError::lasting("", "")), 3);
        assert_eq!(seconds_waited(false, &RegistryError::refused("", "")), 0);
    }
}
