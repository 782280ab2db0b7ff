//! What the manager holds in memory for one cluster. All of it can be learnt again after a restart.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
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
    /// By the Machine's uid.
    pub looks: Mutex<HashMap<String, machine::Look>>,
}

/// A provider, and the cluster that it is called for.
pub struct Cloud {
    pub provider: Arc<dyn Provider>,
    pub cluster: ClusterRef,
}

impl Cloud {
    pub async fn of(cx: &Context, cluster: &Cluster) -> drover_provider::Result<Self> {
        Ok(Self { provider: cloud(cx.connector.connect(cluster)).await?, cluster: cluster.into() })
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
    /// The control plane Machine that has a VM, or is next to get one.
    pub control_plane: Option<String>,
    pub has_workers: bool,
}

impl Site {
    pub fn new(key: Key, uid: Option<String>) -> Self {
        let (infrastructure, link, link_task, growing, cluster, launcher, vms, looks) = Default::default();
        Self {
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
        members.retain(|machine| launched(machine) || !(record.initialized || machine.is_deleting()));
        let first =
            members.iter().min_by_key(|machine| (!launched(machine), machine.metadata.creation_timestamp.clone()));
        ClusterView {
            paused: cluster.is_paused(),
            deleting: cluster.metadata.deletion_timestamp.is_some(),
            existing: cluster.spec.existing.is_some(),
            provisioned: record.provisioned,
            initialized: record.initialized,
            version: self.link().workload().map(|workload| workload.version),
            control_plane: first.and_then(|machine| machine.metadata.name.clone()),
            has_workers: cx.machines.has_any(&group::workers(&self.key)),
        }
    }
}
