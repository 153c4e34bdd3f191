//! Idempotency keys that gateways have bound to nodes, in a cluster without etcd.
//!
//! Claims are kept in memory. A key that this node has served is in its journal, and needs none.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use aenv_protocol::cluster::Claim;
use sha2::{Digest, Sha256};

use super::*;

/// As long as a journal remembers a key.
const KEPT_FOR: Duration = Duration::from_secs(24 * 60 * 60);
const MOST_CLAIMS: usize = 200_000;
const LONGEST_KEY: usize = 255;
const LONGEST_NODE: usize = 128;

/// Takes the same room for a key of any length.
type KeyHash = [u8; 16];

#[derive(Default)]
pub(super) struct Claims {
    holders: HashMap<KeyHash, Box<str>>,
    /// When each was first claimed, oldest first.
    ages: VecDeque<(Instant, KeyHash)>,
}

impl Claims {
    /// Returns the node that holds the key.
    fn settle(&mut self, claim: &Claim, now: Instant, most: usize) -> String {
        while self.ages.front().is_some_and(|(at, _)| now.duration_since(*at) > KEPT_FOR) {
            self.forget_oldest();
        }
        let digest = Sha256::digest(&claim.key);
        let key = std::array::from_fn(|index| digest[index]);
        match self.holders.get(&key) {
            Some(holder) if claim.replaces.as_deref() != Some(holder) => return holder.to_string(),
            Some(_) => {}
            None => {
                if self.ages.len() == most {
                    self.forget_oldest();
                }
                self.ages.push_back((now, key));
            }
        }
        self.holders.insert(key, claim.node.as_str().into());
        claim.node.clone()
    }

    fn forget_oldest(&mut self) {
        if let Some((_, key)) = self.ages.pop_front() {
            self.holders.remove(&key);
        }
    }
}

pub(in crate::api) async fn post(
    InCluster(member): InCluster,
    Body(claim): Body<Claim, false>,
) -> Result<Json<Claim>> {
    for (name, text, longest) in [("key", &claim.key, LONGEST_KEY), ("node", &claim.node, LONGEST_NODE)] {
        if !(1..=longest).contains(&text.len()) {
            return Err(ApiError::invalid(format!("a claim's {name} must be 1 to {longest} bytes")));
        }
    }

    let is_served_here = member.engine.state().knows_key(&claim.key);
    let node = if is_served_here {
        member.storage.snapshots.node_id().into()
    } else {
        member.membership.claims.lock().settle(&claim, Instant::now(), MOST_CLAIMS)
    };
    Ok(Json(Claim { key: claim.key, node, replaces: None }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(key: &str, node: &str, replaces: Option<&str>) -> Claim {
        Claim { key: key.into(), node: node.into(), replaces: replaces.map(String::from) }
    }

    #[test]
    fn first_claim_holds_until_its_own_node_is_replaced() {
        let (mut claims, now) = (Claims::default(), Instant::now());
        let asked = [("a", None), ("b", None), ("b", Some("c")), ("b", Some("a")), ("c", Some("a"))];
        let holders = asked.map(|(node, replaces)| claims.settle(&claim("k", node, replaces), now, 9));
        assert_eq!(holders, ["a", "a", "a", "b", "b"]);
    }

    #[test]
    fn oldest_claims_go_when_there_are_too_many_or_after_a_day() {
        let (mut claims, now) = (Claims::default(), Instant::now());
        for key in ["1", "2", "3"] {
            claims.settle(&claim(key, "a", None), now, 2);
        }
        assert_eq!(claims.settle(&claim("2", "b", None), now + KEPT_FOR, 2), "a");
        assert_eq!(claims.settle(&claim("1", "b", None), now, 2), "b");
        assert_eq!((claims.holders.len(), claims.ages.len()), (2, 2));
        assert_eq!(claims.settle(&claim("3", "b", None), now + KEPT_FOR * 2, 2), "b");
        assert_eq!((claims.holders.len(), claims.ages.len()), (1, 1));
    }
}
