//! The manager's link to a workload cluster: one client and one watch of its Nodes.

pub mod drain;
pub mod evict;
pub mod kubeconfig;
pub mod leftovers;
pub mod node;
pub mod task;

use std::sync::Arc;

use drover_api::{SignedDuration, Version, keys};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
pub use node::Node;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    context::Context,
    runtime::{self, Backoff, Error, Key, Pace, Result, STEADY, Store, api, api_opt, outside, until},
    site::Site,
    wiring,
};

/// An API server that restarts within this time changes no Machine's status.
const GRACE: SignedDuration = SignedDuration::from_secs(15);

pub struct Workload {
    pub client: Client,
    pub nodes: Store<Node>,
    pub version: Version,
    /// How the manager reaches the API server.
    pub url: String,
    /// How a new Node does.
    pub join: kubeconfig::Server,
}

impl Workload {
    pub fn node(&self, identity: &str) -> Option<Arc<Node>> {
        self.nodes.all_in(identity).into_iter().max_by_key(|node| node.is_ready)
    }
}

#[derive(Clone, Default)]
pub enum Link {
    /// Nothing is known yet, or the cluster answered a moment ago.
    #[default]
    Connecting,
    Up(Arc<Workload>),
    Down(Outage),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outage {
    pub cause: String,
    /// The kubeconfig is at fault, not the cluster.
    pub needs_person: bool,
}

impl Link {
    pub fn workload(&self) -> Option<Arc<Workload>> {
        if let Self::Up(workload) = self { Some(workload.clone()) } else { None }
    }
}

/// Keeps the link up until it is dropped.
pub struct LinkTask(tokio::task::JoinHandle<()>);

impl Drop for LinkTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl LinkTask {
    pub fn start(cx: Arc<Context>, site: &Site, secret: String) -> Self {
        Self(tokio::spawn(maintain(cx, site.key.clone(), site.link.clone(), secret)))
    }
}

async fn maintain(cx: Arc<Context>, cluster: Key, link: Arc<Mutex<Link>>, secret: String) {
    let mut backoff = Backoff::default();
    let mut last_up = runtime::now();
    loop {
        // The Secret is read on each attempt, so that a renewed kubeconfig is picked up when the old one fails.
        let began = runtime::now();
        let error = match connect(&cx, cluster.namespace(), &secret).await {
            Ok(workload) => follow(&cx, &cluster, workload, &link).await,
            Err(error) => error,
        };
        let now = runtime::now();
        let was = link.lock().clone();
        if matches!(was, Link::Up(_)) {
            last_up = now;
            if now > began + STEADY {
                backoff = Backoff::default();
            }
            *link.lock() = Link::Connecting;
        }
        let outage = Outage { cause: error.to_string(), needs_person: matches!(error, Error::Invalid(_)) };
        // Causes name ports and addresses, and differ each time; only a new kind of outage is news.
        let known = matches!(&was, Link::Down(old) if !outage.needs_person && !old.needs_person || *old == outage);
        if !known && (outage.needs_person || now >= last_up + GRACE) {
            tracing::warn!(%cluster, %error, "cannot reach the cluster");
            *link.lock() = Link::Down(outage);
            wiring::wake_cluster(&cx, &cluster);
        }
        let pace = if now < last_up + GRACE * 8 { Pace::millis(100, 2_000) } else { Pace::millis(100, 20_000) };
        backoff.fail(now, pace);
        outside::sleep(until(backoff.until)).await;
    }
}

async fn follow(cx: &Arc<Context>, cluster: &Key, workload: Arc<Workload>, link: &Mutex<Link>) -> Error {
    if let Err(error) = workload.nodes.list(None).await {
        return error;
    }
    let upgraded = Arc::new(Notify::new());
    let (listener, key, notify) = (cx.clone(), cluster.clone(), upgraded.clone());
    workload.nodes.on_change(move |change| {
        if change.alters(Node::essence) {
            change
                .states()
                .filter_map(|node| node.identity.as_ref())
                .for_each(|vm| wiring::wake_vm(&listener, &key, vm));
        }
        if change.states().filter(|node| node.is_control_plane()).count() == 2 && change.alters(|node| node.version) {
            notify.notify_one();
        }
    });
    *link.lock() = Link::Up(workload.clone());
    wiring::wake_cluster(cx, cluster);
    tokio::select! {
        biased;
        () = upgraded.notified() => Error::Unanswered("the control plane's version has changed".into()),
        Err(error) = workload.nodes.watch(None) => error,
    }
}

async fn connect(cx: &Context, namespace: &str, secret_name: &str) -> Result<Arc<Workload>> {
    let invalid = |cause: String| Error::Invalid(format!("Secret {namespace}/{secret_name} {cause}"));
    let secret = api_opt(cx.secrets(namespace).get(secret_name)).await?;
    let secret =
        secret.ok_or_else(|| invalid("does not exist; create it, with the kubeconfig under the key `value`".into()))?;
    let text = secret.data.and_then(|mut data| data.remove(keys::KUBECONFIG_KEY));
    let text = text.ok_or_else(|| invalid("has no key `value`; put the kubeconfig there".into()))?;
    let (client, server) = kubeconfig::open(&String::from_utf8_lossy(&text.0)).await.map_err(invalid)?;

    let version = api(client.apiserver_version()).await?.git_version.parse::<Version>();
    let version = version.map_err(|error| Error::Invalid(format!("the cluster's API server reports that {error}")))?;
    // kubeadm publishes the address for Nodes here. The kubeconfig's own may be a tunnel or a loopback port.
    let info = api_opt(Api::<ConfigMap>::namespaced(client.clone(), "kube-public").get("cluster-info")).await?;
    let published = info.and_then(|info| kubeconfig::Server::published(&info));
    let url = server.url.clone();
    Ok(Arc::new(Workload {
        nodes: Store::new(client.clone()),
        client,
        version,
        url,
        join: published.unwrap_or(server),
    }))
}
