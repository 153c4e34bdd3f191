//! The nodes behind a Kubernetes Service, from its EndpointSlices.
//!
//! Kubernetes says only where nodes are. One that is not ready, or is terminating, still has
//! sandboxes, so it is followed like any other and is given nothing new. While the API server is
//! away, the last list stands.
//!
//! A node without a pod has sandboxes too, and is in no slice. Only its DaemonSet tells that it is missing.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::{Stream, StreamExt};
use k8s_openapi::api::{apps::v1::DaemonSet, discovery::v1::EndpointSlice};
use kube::{
    Api, Client, Resource,
    runtime::{
        reflector,
        watcher::{self, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, task::JoinSet};

use super::follow::{Endpoint, Endpoints};
use super::trouble::Trouble;
use crate::{ServeError, config::discovery::Kubernetes};

/// A watch is made again this often, which bounds how long a dead connection goes unnoticed.
const WATCH_SECS: u32 = 30;
const RETRY: Duration = Duration::from_secs(1);

/// Watches with the pod's service account.
pub(super) fn start(
    settings: &Kubernetes,
    tasks: &mut JoinSet<()>,
) -> Result<watch::Receiver<Endpoints>, ServeError> {
    // `kube` takes its cryptography from the process. An error means that it has some already.
    let _ = crate::nodes::provider().install_default();
    let config = kube::Config::incluster().map_err(|error| ServeError::NotInPod(error.to_string()))?;
    let namespace = settings.namespace.clone().unwrap_or_else(|| config.default_namespace.trim().into());
    let client = Client::try_from(config).map_err(|error| ServeError::NotInPod(error.to_string()))?;
    let watching = || watcher::Config::default().timeout(WATCH_SECS);
    let of_service = watching().labels(&format!("kubernetes.io/service-name={}", settings.service_name));
    let named = watching().fields(&format!("metadata.name={}", settings.daemon_set_name));
    let slices =
        lists(Api::namespaced(client.clone(), &namespace), of_service, "watch the nodes' EndpointSlices");
    let sets = lists(Api::namespaced(client, &namespace), named, "watch the nodes' DaemonSet");
    let (sender, receiver) = watch::channel(Endpoints::default());
    tasks.spawn(publish(slices, sets, settings.clone(), sender));
    Ok(receiver)
}

/// All the objects that `config` selects, after each change.
fn lists<K>(api: Api<K>, config: watcher::Config, task: &'static str) -> impl Stream<Item = Vec<Arc<K>>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    async_stream::stream! {
        let mut events = pin!(watcher::watcher(api, config));
        let ((objects, mut store), mut trouble) = (reflector::store(), Trouble::new(task, RETRY));
        while let Some(event) = events.next().await {
            match event.inspect(|event| store.apply_watcher_event(event)) {
                // A new list takes the old one's place only when it is whole.
                Ok(Event::Init | Event::InitApply(_)) => {}
                Ok(_) => {
                    trouble.succeeded();
                    yield objects.state();
                }
                Err(error) => trouble.failed(error.to_string()).await,
            }
        }
    }
}

async fn publish(
    slices: impl Stream<Item = Vec<Arc<EndpointSlice>>>,
    sets: impl Stream<Item = Vec<Arc<DaemonSet>>>,
    settings: Kubernetes,
    sender: watch::Sender<Endpoints>,
) {
    let (mut slices, mut sets) = (pin!(slices), pin!(sets));
    // Until the DaemonSet has been read, any number may be missing.
    let (mut found, mut wanted) = (Endpoints::default(), usize::MAX);
    loop {
        tokio::select! {
            Some(slices) = slices.next() => found = endpoints(slices.iter().map(AsRef::as_ref), &settings),
            Some(sets) = sets.next() => {
                let desired = sets.first().and_then(|set| Some(set.status.as_ref()?.desired_number_scheduled));
                wanted = desired.and_then(|it| it.try_into().ok()).unwrap_or(0);
            }
            else => return,
        }
        found.absent =
            (found.listed.len() < wanted).then(|| format!("daemonset/{}", settings.daemon_set_name));
        sender.send_replace(found.clone());
    }
}

/// One for each pod. A pod is in two slices if the Service has both families, or while it is moved.
fn endpoints<'a>(slices: impl Iterator<Item = &'a EndpointSlice>, settings: &Kubernetes) -> Endpoints {
    let mut pods = BTreeMap::<String, (IpAddr, bool)>::new();
    for endpoint in slices.flat_map(|slice| &slice.endpoints) {
        // Kubernetes gives a meaning only to the first address, and none to a name.
        let Some(Ok(address)) = endpoint.addresses.first().map(|text| text.parse::<IpAddr>()) else {
            continue;
        };
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let schedulable = conditions.ready != Some(false) && conditions.terminating != Some(true);
        let pod = endpoint.target_ref.as_ref().and_then(|pod| pod.uid.clone());
        let known = pods.entry(pod.unwrap_or_else(|| address.to_string())).or_insert((address, true));
        *known = (known.0.min(address), known.1 && schedulable);
    }
    // On the host's network, a pod and the one that replaces it have one address.
    let mut addresses = BTreeMap::<IpAddr, bool>::new();
    for (address, schedulable) in pods.into_values() {
        *addresses.entry(address).or_default() |= schedulable;
    }
    let url = |address| format!("{}://{}", settings.scheme, SocketAddr::new(address, settings.port.get()));
    addresses.into_iter().map(|(address, schedulable)| Endpoint { url: url(address), schedulable }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn found(slices: &[Value]) -> Vec<(String, bool)> {
        let slice = |endpoints| json!({"metadata": {}, "addressType": "IPv4", "endpoints": endpoints});
        let slices: Vec<EndpointSlice> =
            slices.iter().map(|it| serde_json::from_value(slice(it)).unwrap()).collect();
        endpoints(slices.iter(), &Kubernetes::default())
            .listed
            .into_iter()
            .map(|it| (it.url, it.schedulable))
            .collect()
    }

    #[test]
    fn unready_and_terminating_nodes_are_followed_but_not_scheduled() {
        let slice = json!([
            {"addresses": ["10.0.0.1"]},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": false}},
            {"addresses": ["10.0.0.3"], "conditions": {"ready": true, "terminating": true}},
        ]);
        let url = |host| format!("http://10.0.0.{host}:8000");
        assert_eq!(found(&[slice, Value::Null]), [(url(1), true), (url(2), false), (url(3), false)]);
    }

    #[test]
    fn pod_in_several_slices_is_one_node() {
        let pod = |uid, address| json!({"addresses": [address], "targetRef": {"uid": uid}});
        let slices = [json!([pod("a", "fd00::1"), pod("b", "fd00::2")]), json!([pod("a", "10.0.0.1")])];
        let expected = [("http://10.0.0.1:8000".into(), true), ("http://[fd00::2]:8000".into(), true)];
        assert_eq!(found(&slices), expected);
    }
}
