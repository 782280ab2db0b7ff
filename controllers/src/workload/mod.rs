//! The manager's link to a workload cluster: one client and one watch of its Nodes.

pub mod drain;
pub mod evict;
pub mod kubeconfig;
pub mod leftovers;
pub mod node;
mod session;
pub mod task;

use std::sync::{Arc, atomic::AtomicU64};

use drover_api::{Cluster, SignedDuration, Version, keys};
use kube::Client;
pub use node::Node;
use parking_lot::Mutex;
pub use session::Session;

use crate::{
    context::Context,
    runtime::{self, Backoff, Error, Key, Pace, Result, STEADY, Store, api_opt, outside, until},
    site::Site,
    wiring,
};

/// An API server that restarts within this time changes no Machine's status.
const GRACE: SignedDuration = SignedDuration::from_secs(15);

pub struct Workload {
    pub client: Client,
    pub nodes: Store<Node>,
    /// Takes a value that it never had whenever a Node ceases to be Ready.
    pub losses: Arc<AtomicU64>,
    pub version: Version,
    /// The uid of its namespace `kube-system`, if the kubeconfig may read that.
    pub uid: Option<String>,
    /// How the manager reaches the API server.
    pub url: String,
    /// How a new Node does.
    pub join: kubeconfig::Server,
}

impl Workload {
    pub fn node(&self, identity: &str) -> Option<Arc<Node>> {
        self.nodes.all_in(identity).into_iter().max_by_key(|node| node.is_ready)
    }

    /// The VM and the key of each Node, as the API server has them now.
    pub async fn live_nodes(&self) -> Result<Vec<(String, Key)>> {
        let mut found = Vec::new();
        let keep = |item: &str| {
            let Node { identity, metadata, .. } = runtime::parse(item)?;
            found.extend(identity.map(|identity| (identity, Key::of(&metadata))));
            Ok(())
        };
        runtime::list_live::<Node>(&self.client, None, Default::default(), keep).await?;
        Ok(found)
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

impl From<Error> for Outage {
    fn from(error: Error) -> Self {
        if error.code() == Some(401) {
            let cause = "has credentials that the cluster does not accept; put valid ones there".into();
            return Self { cause, needs_person: true };
        }
        Self { cause: error.to_string(), needs_person: matches!(error, Error::Invalid(_)) }
    }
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
    pub fn start(cx: Arc<Context>, site: &Site, cluster: &Cluster) -> Self {
        let own_id = cluster.spec.existing.is_none().then(|| cluster.record().id);
        let keeper = Keeper {
            cx,
            cluster: site.key.clone(),
            link: site.link.clone(),
            secret: cluster.kubeconfig_secret(),
            own_id,
        };
        Self(tokio::spawn(keeper.maintain()))
    }
}

struct Keeper {
    cx: Arc<Context>,
    cluster: Key,
    link: Arc<Mutex<Link>>,
    secret: String,
    /// The cluster's id, if the Secret must be the one that drover made for it.
    own_id: Option<String>,
}

impl Keeper {
    async fn maintain(self) {
        let (mut backoff, mut last_up) = (Backoff::default(), runtime::now());
        loop {
            let began = runtime::now();
            let Err(mut outage) = self.attempt().await;
            if outage.needs_person {
                outage.cause = format!("Secret {}/{} {}", self.cluster.namespace(), self.secret, outage.cause);
            }
            let (now, was) = (runtime::now(), self.link.lock().clone());
            if matches!(was, Link::Up(_)) {
                last_up = now;
                if now > began + STEADY {
                    backoff = Backoff::default();
                }
                *self.link.lock() = Link::Connecting;
            }
            // Causes name ports and addresses, and differ each time; only a new kind of outage is news.
            let known = matches!(&was, Link::Down(old) if !outage.needs_person && !old.needs_person || *old == outage);
            if !known && (outage.needs_person || now >= last_up + GRACE) {
                tracing::warn!(cluster = %self.cluster, error = outage.cause, "cannot reach the cluster");
                *self.link.lock() = Link::Down(outage);
                wiring::wake_cluster(&self.cx, &self.cluster);
            }
            let pace = if now < last_up + GRACE * 8 { Pace::millis(100, 2_000) } else { Pace::millis(100, 20_000) };
            backoff.fail(now, pace);
            outside::sleep(until(backoff.until)).await;
        }
    }

    /// The Secret is read on each attempt, so that a renewed kubeconfig is picked up when the old one fails.
    async fn attempt(&self) -> Result<std::convert::Infallible, Outage> {
        let kubeconfig = self.kubeconfig().await?;
        let session = if self.own_id.is_some() { Arc::default() } else { Session::shared(&self.cx, &kubeconfig) };
        let workload = session.open(&self.cx, &self.cluster, &kubeconfig).await?;
        let pinned = self.cx.clusters.get(&self.cluster).and_then(|cluster| cluster.record().cluster_uid);
        if let Some(pinned) = pinned.filter(|pinned| Some(pinned) != workload.uid.as_ref()) {
            let why = format!(
                "does not lead to this cluster, whose namespace kube-system has the uid {pinned}; put the right \
                 kubeconfig there"
            );
            return Err(Error::Invalid(why).into());
        }
        *self.link.lock() = Link::Up(workload.clone());
        tracing::info!(cluster = %self.cluster, "the manager has reached the cluster");
        wiring::wake_cluster(&self.cx, &self.cluster);
        Err(session.follow(&workload).await)
    }

    /// An error that needs a person completes a sentence about the Secret.
    async fn kubeconfig(&self) -> Result<String> {
        let invalid = |cause: &str| Error::Invalid(cause.into());
        let secret = api_opt(self.cx.secrets(self.cluster.namespace()).get(&self.secret)).await?;
        let secret =
            secret.ok_or_else(|| invalid("does not exist; create it, with the kubeconfig under the key `value`"))?;
        // Nobody has named this Secret, so nobody's right to read it has been checked.
        if self.own_id.as_deref().is_some_and(|id| keys::label(&secret.metadata, keys::CLUSTER_ID_LABEL) != Some(id)) {
            return Err(invalid("is not this cluster's; delete it, or name the Cluster differently"));
        }
        let text = secret.data.and_then(|mut data| data.remove(keys::KUBECONFIG_KEY));
        let text = text.ok_or_else(|| invalid("has no key `value`; put the kubeconfig there"))?;
        Ok(String::from_utf8_lossy(&text.0).into())
    }
}
