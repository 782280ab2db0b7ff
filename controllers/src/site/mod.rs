//! What the manager holds in memory for one cluster. All of it can be learnt again after a restart.

mod connection;
mod view;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

pub use connection::Cloud;
use connection::Connection;
use drover_api::Timestamp;
use drover_provider::Infrastructure;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
pub use view::ClusterView;

use crate::{
    cluster,
    context::Context,
    control_plane, launch, machine,
    runtime::{self, Key, since},
    vms,
    workload::{Link, LinkTask},
};

/// How many of a cluster's Machines are reconciled at once. Each cluster has its own, so a slow one delays no other.
const LANES: usize = 24;

pub struct Site {
    pub key: Key,
    pub uid: Option<String>,
    pub lanes: Semaphore,
    pub infrastructure: Mutex<Option<Arc<Infrastructure>>>,
    pub link: Arc<Mutex<Link>>,
    pub link_task: Mutex<Option<LinkTask>>,
    /// The pools that are in the middle of creating Machines, which are worth waiting for to launch them together.
    pub growing: Mutex<HashSet<Key>>,
    pub cluster: Mutex<cluster::Memory>,
    pub launcher: Mutex<launch::Memory>,
    pub vms: Mutex<vms::Memory>,
    pub relist: Mutex<crate::relist::Memory>,
    pub offers: Mutex<launch::Offers>,
    pub pinning: tokio::sync::Mutex<()>,
    /// By the Machine's uid.
    pub looks: Mutex<HashMap<String, machine::Look>>,
    pub etcd: Mutex<control_plane::Memory>,
    /// Whether the namespace is being deleted, and when that was read. It is asked only for a protected cluster.
    pub namespace_is_going: Mutex<Option<(bool, Timestamp)>>,
    connection: Mutex<Option<Connection>>,
}

impl Site {
    pub fn new(key: Key, uid: Option<String>) -> Self {
        let (infrastructure, link, link_task, growing, cluster, launcher, vms, looks) = Default::default();
        let (relist, offers, pinning, connection, etcd, namespace_is_going) = Default::default();
        Self {
            relist,
            offers,
            pinning,
            connection,
            etcd,
            namespace_is_going,
            key,
            uid,
            lanes: Semaphore::new(LANES),
            infrastructure,
            link,
            link_task,
            growing,
            cluster,
            launcher,
            vms,
            looks,
        }
    }

    pub fn link(&self) -> Link {
        self.link.lock().clone()
    }

    pub fn console_is_free(&self) -> bool {
        self.infrastructure.lock().as_ref().is_some_and(|made| made.boot.console_is_free)
    }

    /// Drops the link's connections, and has the cluster controller make new ones.
    pub fn reconnect(&self, cx: &Context) {
        *self.link_task.lock() = None;
        *self.link.lock() = Link::Connecting;
        cx.queues.cluster.wake(&self.key);
    }

    /// Has the cluster controller read the Cluster's Secrets again, and use them without waiting for its next retry.
    pub fn forget_credentials(&self, cx: &Context) {
        *self.connection.lock() = None;
        let mut memory = self.cluster.lock();
        memory.refresh();
        memory.end_wait();
        cx.queues.cluster.wake(&self.key);
    }

    /// Kubernetes waits five seconds between marking a namespace and deleting what is in it, so a recent answer holds.
    pub async fn look_at_namespace(&self, cx: &Context) -> crate::runtime::Result<()> {
        if self.namespace_is_going.lock().is_none_or(|(_, read)| since(read) > Duration::from_secs(1)) {
            let (namespaces, asked) =
                (kube::Api::<k8s_openapi::api::core::v1::Namespace>::all(cx.client.clone()), runtime::now());
            let namespace = crate::runtime::api(namespaces.get_metadata(self.key.namespace())).await?;
            *self.namespace_is_going.lock() = Some((namespace.metadata.deletion_timestamp.is_some(), asked));
        }
        Ok(())
    }
}
