//! Standing by a refusal, so that two creates with one key cannot start two sandboxes.
//!
//! A gateway that is refused takes the key to another node. A second request may be on its way here under the
//! old claim, and find room. So the requests of one claim take turns, and after a refusal none is served.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Write},
    mem,
    path::PathBuf,
    sync::Weak,
};

use aenv_protocol::{
    api::idempotency_key,
    cluster::{CLAIM_HEADER, CLAIM_SPENT},
};
use axum::{middleware::Next, response::Response};

use super::*;

/// At least so many spent claims are remembered. One matters only for as long as a request is under way.
const KEPT: usize = 50_000;

type Turn = tokio::sync::Mutex<()>;

/// Claims are known by their hashes, in hexadecimal.
pub(super) struct Refusals {
    turns: Mutex<HashMap<String, Weak<Turn>>>,
    /// The newer and the older.
    spent: Mutex<[HashSet<String>; 2]>,
    /// A line for each of those. A request can wait for the next node, but not for the host's next boot,
    /// so they are not synced.
    files: [PathBuf; 2],
}

impl Refusals {
    pub(super) fn open(path: PathBuf) -> Self {
        let files = [path.clone(), path.with_extension("old")];
        let read = |path| fs::read_to_string(path).unwrap_or_default().lines().map(String::from).collect();
        Self { turns: Mutex::default(), spent: Mutex::new(files.each_ref().map(read)), files }
    }

    fn turn(&self, claim: &str) -> Arc<Turn> {
        let mut turns = self.turns.lock();
        // Sweeping only a full table, and then leaving half of it free, costs each create a constant.
        if turns.len() == turns.capacity() {
            turns.retain(|_, turn| turn.strong_count() > 0);
            let live = turns.len();
            turns.reserve(live);
        }
        let turn = turns.get(claim).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(claim.into(), Arc::downgrade(&turn));
        turn
    }

    fn is_spent(&self, claim: &str) -> bool {
        self.spent.lock().iter().any(|claims| claims.contains(claim))
    }

    /// After an error, the claim is spent until this process ends. Blocks.
    fn spend(&self, claim: String) -> io::Result<()> {
        let ([newer, older], [file, old_file]) = (&mut *self.spent.lock(), &self.files);
        let is_full = newer.len() >= KEPT;
        if is_full {
            *older = mem::take(newer);
        }
        let line = format!("\n{claim}");
        newer.insert(claim);
        if is_full {
            fs::rename(file, old_file)?;
        }
        File::options().create(true).append(true).open(file)?.write_all(line.as_bytes())
    }
}

pub(in crate::api) async fn uphold(
    State(member): Part<Member>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let headers = request.headers();
    let Some((claim, key)) = headers.get(CLAIM_HEADER).zip(idempotency_key(headers).ok().flatten()) else {
        return Ok(next.run(request).await);
    };
    let claim =
        hex::encode(&Sha256::new_with_prefix(claim).chain_update([0]).chain_update(&key).finalize()[..16]);
    // A request whose client hangs up keeps its turn until it is decided.
    let serving = tokio::spawn(async move {
        let (refusals, is_served) = (&member.refusals, || member.engine.state().knows_key(&key));
        let turn = refusals.turn(&claim);
        let _turn = turn.lock().await;
        if refusals.is_spent(&claim) && !is_served() {
            return Err(
                ApiError::conflict("this node has refused the key under that claim").coded(CLAIM_SPENT)
            );
        }
        let response = next.run(request).await;
        // These are the statuses of a node that has no room, or lacks the template.
        if matches!(response.status().as_u16(), 400 | 404 | 429 | 503) && !is_served() {
            let member = member.clone();
            if let Err(error) = blocking(move || member.refusals.spend(claim)).await {
                tracing::warn!(%error, "cannot note a refused create for the next node");
            }
        }
        Ok(response)
    });
    serving.await.map_err(ApiError::internal)?
}
