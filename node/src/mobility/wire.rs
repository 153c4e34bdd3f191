//! What nodes say to each other about a move, under `/aenv/cluster/arrivals`.
//!
//! A release may wait across an upgrade of either node, so a [`Delivery`] is as good as a stored
//! format: see `fixtures/delivery-v1.json`. Images, environments and contexts go by the repository.

use aenv_statemachine::{Failure, Machine, OpId, Passport, Release, SandboxId, Seconds, VmmStamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub(super) const VERSION: u32 = 1;

pub(crate) trait Message: Serialize {
    const PATH: &'static str;
    type Answer: DeserializeOwned;
}

/// Asks whether a node would take a sandbox. It may be asked again, and commits nobody to a move.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(super) version: u32,
    /// The ID that the node must have.
    pub(super) to: String,
    pub(super) op: OpId,
    pub(super) repository: String,
    pub(super) seed_mark: String,
    #[serde(with = "crate::portable")]
    pub(super) passport: Passport,
    #[serde(with = "crate::portable")]
    pub(super) machine: Machine,
    #[serde(with = "crate::portable")]
    pub(super) vmm: Option<VmmStamp>,
    /// Whether the parcel is in the repository, and the release comes next.
    pub(super) packed: bool,
}

impl Message for Offer {
    const PATH: &'static str = "/aenv/cluster/arrivals/offer";
    type Answer = ();
}

/// Says that an offer has come to nothing. If it is lost, the offer lapses.
#[derive(Serialize, Deserialize)]
pub(crate) struct Retraction {
    pub(crate) sandbox: SandboxId,
    pub(crate) op: OpId,
}

impl Message for Retraction {
    const PATH: &'static str = "/aenv/cluster/arrivals/retraction";
    type Answer = ();
}

/// Says that a sandbox has been released to a node.
#[derive(Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub(super) version: u32,
    pub(super) to: String,
    pub(super) op: OpId,
    #[serde(with = "crate::portable")]
    pub(super) release: Release,
    #[serde(with = "crate::portable")]
    pub(crate) passport: Passport,
}

impl Message for Delivery {
    const PATH: &'static str = "/aenv/cluster/arrivals";
    type Answer = Confirmation;
}

/// Says that a delivery is in a node's journal. The source forgets the sandbox on this word, so it
/// names both, and no other server's 200 passes for it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Confirmation {
    pub(super) node: String,
    pub(super) serial: u64,
    /// Why a fork's child did not start.
    #[serde(with = "crate::portable")]
    pub(crate) failure: Option<Failure>,
}

/// Says that a fork is about to be answered, so that its children's lifetimes begin.
#[derive(Serialize, Deserialize)]
pub(crate) struct Lifetimes {
    pub(crate) sandboxes: Vec<SandboxId>,
    pub(crate) ttl: Seconds,
}

impl Message for Lifetimes {
    const PATH: &'static str = "/aenv/cluster/arrivals/lifetimes";
    type Answer = ();
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn delivery_of_version_1_is_read_whole_and_a_rule_from_a_newer_release_is_refused() {
        let mut fixture: Value =
            serde_json::from_str(include_str!("../../fixtures/delivery-v1.json")).unwrap();
        let delivery: Delivery = serde_json::from_value(fixture.clone()).unwrap();
        assert_eq!(serde_json::to_value(delivery).unwrap(), fixture);
        fixture["passport"]["spec"]["egress"]["deny_ports"] = Value::from([25]);
        assert!(serde_json::from_value::<Delivery>(fixture).is_err());
    }

    #[test]
    fn offer_and_confirmation_keep_their_json_and_no_secret_is_sent() {
        let delivery: Value = serde_json::from_str(include_str!("../../fixtures/delivery-v1.json")).unwrap();
        let mut passport = delivery["passport"].clone();
        passport["afterwards"] = "resume".into();
        passport["spec"] = json!({
            "metadata": {}, "env": null, "on_timeout": "pause", "secure": false, "offline": false, "recipe": null,
        });
        let sent = json!({
            "version": 1, "to": "b", "op": delivery["op"], "repository": "r", "seed_mark": "m",
            "passport": passport, "machine": { "vcpus": 2, "memory_mib": 512 }, "packed": true,
            "vmm": { "kind": "qemu-tcg", "version": "7.2.0", "cpu": "Westmere" },
        });
        let mut offer: Offer = serde_json::from_value(sent.clone()).unwrap();
        offer.passport.spec.env = Some(aenv_statemachine::Sealed(vec![1]));
        offer.passport.spec.context = Some(Box::default());
        assert_eq!(json!(offer), sent);

        for failure in [Value::Null, json!({ "kind": "no_room", "message": "it is full" })] {
            let sent = json!({ "node": "b", "serial": 7, "failure": failure });
            assert_eq!(json!(serde_json::from_value::<Confirmation>(sent.clone()).unwrap()), sent);
        }
    }
}
