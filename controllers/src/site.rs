//! What the manager holds in memory for one cluster. All of it can be learnt again after a restart.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use drover_api::{Cluster, Timestamp, Version};
use drover_provider::{ClusterRef, Infrastructure, Provider};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    cluster,
    context::{Context, group},
    control_plane, launch, machine,
    runtime::{self, Key, cloud, since},
    vms,
    workload::{Link, LinkTask},
};

/// How many of a cluster's Machines are reconciled at once. Each cluster has its own, so a slow one delays no other.
const LANES: usize = 24;
/// A rotated Secret is picked up by the first cloud call after this long.
const REREAD_SECRET: Duration = Duration::from_secs(10);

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

#[derive(Clone)]
struct Connection {
    provider: Arc<dyn Provider>,
    /// Of the spec that it was made for.
    generation: Option<i64>,
    made: Timestamp,
}

/// A provider, and the cluster that it is called for.
pub struct Cloud {
    pub provider: Arc<dyn Provider>,
    pub cluster: ClusterRef,
}

impl Cloud {
    pub async fn of(cx: &Context, cluster: &Cluster, site: &Site) -> drover_provider::Result<Self> {
        let generation = cluster.metadata.generation;
        let known = site
            .connection
            .lock()
            .clone()
            .filter(|known| known.generation == generation && since(known.made) < REREAD_SECRET);
        if let Some(Connection { provider, .. }) = known {
            return Ok(Self { provider, cluster: cluster.into() });
        }
        let secret = cluster::Secrets::of(cx, cluster).credentials().await?;
        let provider = cloud("connect", cx.connector.connect(cluster, &secret)).await?;
        *site.connection.lock() = Some(Connection { provider: provider.clone(), generation, made: runtime::now() });
        Ok(Self { provider, cluster: cluster.into() })
    }
}

/// A cluster as the plans for its Machines see it.
#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    pub paused: bool,
    pub deleting: bool,
    pub existing: bool,
    pub provisioned: bool,
    pub initialized: bool,
    /// It is not initialized, and may be about to be, so its first VM must not be ended.
    pub is_claiming: bool,
    /// The control plane's version, while its API server answers.
    pub version: Option<Version>,
    /// A control plane Machine that has a VM or a launch.
    pub control_plane: Option<String>,
    /// The control plane Machine that is starting, or is next to. They start one at a time.
    pub starting: Option<String>,
    /// It is being deleted, and its own controllers still have things in the cloud to delete first.
    pub is_clearing: bool,
    pub has_workers: bool,
    /// How many control plane Machines have a VM, or had one.
    pub control_plane_vms: usize,
    /// Some control plane Machine is not being deleted.
    pub expects_control_plane: bool,
    pub etcd: control_plane::Clearance,
    /// It is protected, and its namespace is being deleted.
    pub must_outlive_namespace: bool,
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

    /// Drops the link's connections, and has the cluster controller make new ones.
    pub fn reconnect(&self, cx: &Context) {
        *self.link_task.lock() = None;
        *self.link.lock() = Link::Connecting;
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

    pub fn view(&self, cx: &Context, cluster: &Cluster) -> ClusterView {
        let record = cluster.record();
        let mut members = cx.machines.all_in(&group::control_plane(&self.key));
        let control_plane_vms = members.iter().filter(|machine| machine.vm_id().is_some()).count();
        let expects_control_plane = members.iter().any(|machine| !machine.is_deleting());
        members.retain(|machine| machine.state() != Some(drover_api::State::Failed));
        let launched =
            |machine: &drover_api::Machine| machine.vm_id().is_some() || launch::of_machine(cx, machine).is_some();
        members.retain(|machine| launched(machine) || !machine.is_deleting());
        let has_joined = |machine: &drover_api::Machine| {
            machine.vm_id().is_some() && machine.state() != Some(drover_api::State::Pending)
        };
        let starting = members.iter().filter(|machine| !record.initialized || !has_joined(machine));
        let starting = starting.min_by_key(|machine| (!launched(machine), machine.metadata.creation_timestamp.clone()));
        let deleting = cluster.is_going();
        let is_external =
            cluster.spec.cloud_provider == drover_api::CloudProvider::External && cluster.spec.existing.is_none();
        let cluster::Memory { is_claiming, is_cleared, .. } = *self.cluster.lock();
        ClusterView {
            control_plane_vms,
            expects_control_plane,
            paused: cluster.is_paused(),
            deleting,
            is_clearing: deleting && is_external && record.initialized && !is_cleared,
            existing: cluster.spec.existing.is_some(),
            provisioned: record.provisioned,
            initialized: record.initialized,
            is_claiming: !record.initialized && is_claiming,
            version: self.link().workload().map(|workload| workload.version),
            control_plane: members
                .iter()
                .find(|machine| launched(machine))
                .and_then(|machine| machine.metadata.name.clone()),
            starting: starting.and_then(|machine| machine.metadata.name.clone()),
            etcd: self.etcd.lock().clearance.clone(),
            must_outlive_namespace: cluster.is_protected()
                && self.namespace_is_going.lock().is_some_and(|(is_going, _)| is_going),
            has_workers: cx.machines.has_any(&group::workers(&self.key)),
        }
    }
}
