//! Builds that would make the same template, of which only one runs at a time.
//!
//! The second is refused, as at E2B, and Harbor then waits for the first. For a client that cannot
//! do so, the node waits.

use aenv_statemachine::{Actor, BuildId, Command, Product, Refusal, State};

use super::{BuildError, log::Log};
use crate::{api::Api, engine::EngineError, secrets::new_id};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Identity {
    /// A keyed hash of all that the client asked of the build.
    pub(crate) fingerprint: [u8; 32],
    /// Whether it takes the result of an identical build in flight, instead of being refused.
    pub(crate) shares: bool,
}

pub(super) fn is_in_flight(state: &State, build: BuildId) -> bool {
    state.build(build).is_some_and(|it| !it.status.has_ended())
}

/// Waits for `twin`, and finishes `build` with its result. Returns false if it has left none.
pub(super) async fn share(api: &Api, build: BuildId, twin: BuildId, log: &Log) -> Result<bool, BuildError> {
    log.info("Waiting for an identical build");
    api.engine.until(|state| (!is_in_flight(state, twin)).then_some(())).await;
    loop {
        let product = api.engine.state().snapshots().find(|it| it.build == Some(twin)).map(Product::of);
        let Some(product) = product else { return Ok(false) };
        let finish = Command::FinishBuild { build, seed: new_id(), product };
        match api.engine.submit(Actor::Node, finish).await {
            // Another that waited has moved the tag, and the result now has another ID.
            Err(EngineError::Refused(Refusal::NoSnapshot(_))) => {}
            reply => return Ok(reply.map(|_| true)?),
        }
    }
}
