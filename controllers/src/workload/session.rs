//! One connection to a workload cluster, from its opening to its first failure.
//!
//! Clusters that bring the very same kubeconfig share one, so that the same Nodes are not watched many times over.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use drover_api::{Version, names};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::Api;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell};

use super::{Node, Outage, Workload, kubeconfig};
use crate::{
    context::Context,
    runtime::{Error, Key, Result, Store, api, api_opt},
    wiring,
};

/// Whichever of its clusters' tasks comes first does the work. If that one is stopped, another takes over.
#[derive(Default)]
pub struct Session {
    opened: OnceCell<Result<Arc<Workload>, Outage>>,
    ended: OnceCell<Outage>,
    clusters: Arc<Mutex<BTreeSet<Key>>>,
    upgraded: Arc<Notify>,
}

impl Session {
    pub fn shared(cx: &Context, kubeconfig: &str) -> Arc<Self> {
        let is_open =
            |session: &Arc<Self>| !session.ended.initialized() && session.opened.get().is_none_or(Result::is_ok);
        cx.sessions.share_if(names::digest(&[kubeconfig], 32), is_open)
    }

    pub async fn open(&self, cx: &Arc<Context>, cluster: &Key, kubeconfig: &str) -> Result<Arc<Workload>, Outage> {
        self.clusters.lock().insert(cluster.clone());
        let open = async || {
            let workload = connect(kubeconfig).await?;
            workload.nodes.list(None).await?;
            self.listen(cx.clone(), &workload);
            Ok(workload)
        };
        self.opened.get_or_init(open).await.clone()
    }

    /// Watches the Nodes until something fails.
    pub async fn follow(&self, workload: &Workload) -> Outage {
        let watch = async || {
            Outage::from(tokio::select! {
                biased;
                () = self.upgraded.notified() => Error::Unanswered("the control plane's version has changed".into()),
                Err(error) = workload.nodes.watch(None) => error,
            })
        };
        self.ended.get_or_init(watch).await.clone()
    }

    fn listen(&self, cx: Arc<Context>, workload: &Workload) {
        let (clusters, upgraded, losses) = (self.clusters.clone(), self.upgraded.clone(), workload.losses.clone());
        workload.nodes.on_change(move |change| {
            let was_ready = matches!(&change.before, Some(Ok(node)) if node.is_ready);
            if was_ready && change.alters(|node| (node.is_ready, node.identity.clone())) {
                losses.store(fresh_number(), SeqCst);
            }
            if change.alters(Node::essence) {
                for identity in change.states().filter_map(|node| node.identity.as_ref()) {
                    wiring::wake_node(&cx, &clusters.lock(), identity);
                }
            }
            if change.states().filter(|node| node.is_control_plane()).count() == 2 && change.alters(|node| node.version)
            {
                upgraded.notify_one();
            }
        });
    }
}

fn fresh_number() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, SeqCst)
}

async fn connect(kubeconfig: &str) -> Result<Arc<Workload>> {
    let (client, server) = kubeconfig::open(kubeconfig).await.map_err(Error::Invalid)?;
    let version = Version::reported(&api(client.apiserver_version()).await?.git_version);
    let version =
        version.map_err(|error| Error::Invalid(format!("leads to an API server that reports that {error}")))?;
    // kubeadm publishes the address for Nodes here. The kubeconfig's own may be a tunnel or a loopback port.
    let info = api_opt(Api::<ConfigMap>::namespaced(client.clone(), "kube-public").get("cluster-info")).await?;
    let published = info.and_then(|info| kubeconfig::Server::published(&info));
    let uid = match api_opt(Api::<Namespace>::all(client.clone()).get_metadata("kube-system")).await {
        Err(error) if error.code() == Some(403) => None,
        answer => answer?.and_then(|namespace| namespace.metadata.uid),
    };
    let (url, losses) = (server.url.clone(), Arc::new(fresh_number().into()));
    Ok(Arc::new(Workload {
        nodes: Store::new(client.clone()),
        client,
        version,
        uid,
        url,
        losses,
        join: published.unwrap_or(server),
    }))
}
