//! What all of the server's services share.

use aenv_protocol::agent::Setup;
use aenv_protocol::connect::Error;

use crate::accounts::{Accounts, User};
use crate::history::History;
use crate::identity::IdentityCell;
use crate::metrics::Meter;
use crate::settings::Settings;
use crate::sys::random::Generator;

pub(crate) struct Agent {
    pub(crate) settings: Settings,
    pub(crate) identity: IdentityCell,
    /// Held for the whole of an `/init`.
    pub(crate) init_turn: tokio::sync::Mutex<()>,
    pub(crate) meter: Meter,

    pub(crate) history: History,
    /// Present in a guest. Elsewhere, the clock and the generator are not ours to set.
    pub(crate) generator: Option<Generator>,
}

impl Agent {
    /// Reads the accounts, and finds the named one or the default. This blocks.
    pub(crate) fn user(&self, name: Option<&str>) -> Result<(User, Accounts), Error> {
        let accounts = Accounts::read(&self.settings.accounts)?;
        let user = match self.identity.get() {
            Some(identity) => accounts.user(name, &identity.setup),
            None => accounts.user(name, &Setup::default()),
        };
        Ok((user?, accounts))
    }
}

/// Runs work that may block on a filesystem. It finishes even if its caller is dropped.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}
