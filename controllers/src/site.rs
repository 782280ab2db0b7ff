//! What the manager holds in memory for one cluster. All of it can be learnt again after a restart.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use drover_api::{Cluster, Version};
use drover_provider::{ClusterRef, Infrastructure, Provider};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    cluster,
    context::{Context, group},
    launch, machine,
    runtime::{Key, cloud},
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
    connection: Mutex<Option<Connection>>,
}

#[derive(Clone)]
struct Connection {
    provider: Arc<dyn Provider>,
    /// Of the spec that it was made for.
    generation: Option<i64>,
    made: Instant,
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
            .filter(|known| known.generation == generation && known.made.elapsed() < REREAD_SECRET);
        if let Some(Connection { provider, .. }) = known {
            return Ok(Self { provider, cluster: cluster.into() });
        }
        let secret = cluster::Secrets::of(cx, cluster).credentials().await?;
        let provider = cloud(cx.connector.connect(cluster, &secret)).await?;
        *site.connection.lock() = Some(Connection { provider: provider.clone(), generation, made: Instant::now() });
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
    /// The control plane's version, while its API server answers.
    pub version: Option<Version>,
    /// A control plane Machine that has a VM or a launch.
    pub control_plane: Option<String>,
    /// The control plane Machine that is starting, or is next to. They start one at a time.
    pub starting: Option<String>,
    /// It is being deleted, and its own controllers still have things in the cloud to delete first.
    pub is_clearing: bool,
    pub has_workers: bool,
}

impl Site {
    pub fn new(key: Key, uid: Option<String>) -> Self {
        let (infrastructure, link, link_task, growing, cluster, launcher, vms, looks) = Default::default();
        let (relist, offers, pinning, connection) = Default::default();
        Self {
            relist,
            offers,
            pinning,
            connection,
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

    pub fn view(&self, cx: &Context, cluster: &Cluster) -> ClusterView {
        let record = cluster.record();
        let mut members = cx.machines.all_in(&group::control_plane(&self.key));
        members.retain(|machine| machine.state() != Some(drover_api::State::Failed));
        let launched =
            |machine: &drover_api::Machine| machine.vm_id().is_some() || launch::of_machine(cx, machine).is_some();
        members.retain(|machine| launched(machine) || !machine.is_deleting());
        let has_joined = |machine: &drover_api::Machine| {
            machine.vm_id().is_some() && machine.state() != Some(drover_api::State::Pending)
        };
        let starting = members.iter().filter(|machine| !record.initialized || !has_joined(machine));
        let starting = starting.min_by_key(|machine| (!launched(machine), machine.metadata.creation_timestamp.clone()));
        let deleting = cluster.metadata.deletion_timestamp.is_some();
        let is_external =
            cluster.spec.cloud_provider == drover_api::CloudProvider::External && cluster.spec.existing.is_none();
        ClusterView {
            paused: cluster.is_paused(),
            deleting,
            is_clearing: deleting && is_external && record.initialized && !self.cluster.lock().is_cleared,
            existing: cluster.spec.existing.is_some(),
            provisioned: record.provisioned,
            initialized: record.initialized,
            version: self.link().workload().map(|workload| workload.version),
            control_plane: members
                .iter()
                .find(|machine| launched(machine))
                .and_then(|machine| machine.metadata.name.clone()),
            starting: starting.and_then(|machine| machine.metadata.name.clone()),
            has_workers: cx.machines.has_any(&group::workers(&self.key)),
        }
    }
}
