//! What all the controllers share: the stores and the queues.

use std::{collections::HashMap, sync::Arc};

use drover_api::{Cluster, Machine, MachineDeployment, MachineSet, names};
use drover_provider::{Connector, programs::NodePrograms};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use parking_lot::Mutex;

use crate::{
    cluster::NamedSecret,
    failures::Failures,
    group,
    launch::Launch,
    pool,
    runtime::{Key, Queue, Shared, Store},
    site::Site,
    telemetry::Events,
    workload::Session,
};

pub struct Context {
    pub client: Client,
    pub connector: Arc<dyn Connector>,
    pub programs: NodePrograms,
    pub clusters: Store<Cluster>,
    pub deployments: Store<MachineDeployment>,
    pub sets: Store<MachineSet>,
    pub machines: Store<Machine>,
    pub launches: Store<Launch>,
    pub named_secrets: Store<NamedSecret>,
    pub failures: Failures,
    pub queues: Queues,
    pub events: Events,
    pub sites: Mutex<HashMap<Key, Arc<Site>>>,
    /// By a digest of the kubeconfig.
    pub sessions: Shared<String, Session>,
    /// Who may change a Secret that clusters borrow.
    pub secret_turns: Shared<Key, tokio::sync::Mutex<()>>,
    /// By the pool's uid.
    pub pools: Mutex<HashMap<String, Arc<Mutex<pool::Memory>>>>,
}

pub struct Queues {
    pub cluster: Arc<Queue>,
    pub deployment: Arc<Queue>,
    pub set: Arc<Queue>,
    pub machine: Arc<Queue>,
    pub launch: Arc<Queue>,
    pub vms: Arc<Queue>,
    pub relist: Arc<Queue>,
    pub control_plane: Arc<Queue>,
    pub deployment_capacity: Arc<Queue>,
    pub set_capacity: Arc<Queue>,
    pub secret: Arc<Queue>,
}

impl Context {
    pub fn new(client: Client, connector: Arc<dyn Connector>, programs: NodePrograms) -> Self {
        let queues = Queues {
            cluster: Queue::new("cluster"),
            deployment: Queue::new("deployment"),
            set: Queue::new("set"),
            machine: Queue::new("machine"),
            launch: Queue::new("launch"),
            vms: Queue::new("vms"),
            relist: Queue::new("relist"),
            control_plane: Queue::new("control-plane"),
            deployment_capacity: Queue::new("capacity"),
            set_capacity: Queue::new("capacity"),
            secret: Queue::new("secret"),
        };
        Self {
            clusters: Store::new(client.clone()),
            deployments: Store::new(client.clone()),
            sets: Store::new(client.clone()),
            machines: Store::new(client.clone()),
            launches: Store::new(client.clone()),
            named_secrets: Store::new(client.clone()),
            failures: Failures::default(),
            queues,
            events: Events::start(client.clone()),
            sites: Mutex::default(),
            sessions: Shared::new(),
            secret_turns: Shared::new(),
            pools: Mutex::default(),
            client,
            connector,
            programs,
        }
    }

    /// A Cluster that can be read, and what we hold in memory for it.
    pub fn cluster(&self, key: &Key) -> Option<(Arc<Cluster>, Arc<Site>)> {
        let mut sites = self.sites.lock();
        let cluster = self.clusters.get(key)?;
        if sites.get(key).is_none_or(|site| site.uid != cluster.metadata.uid) {
            sites.insert(key.clone(), Arc::new(Site::new(key.clone(), cluster.metadata.uid.clone())));
        }
        Some((cluster, sites.get(key)?.clone()))
    }

    pub fn has_machine_for(&self, cluster: &Key, provider_id: &str) -> bool {
        !self.machines_for(cluster, provider_id).is_empty()
    }

    /// Whether a Machine has this VM in its record, which a mere copy of a Machine has not.
    pub fn is_recorded(&self, cluster: &Key, provider_id: &str) -> bool {
        self.machines_for(cluster, provider_id).iter().any(|machine| machine.record().is_some())
    }

    fn machines_for(&self, cluster: &Key, provider_id: &str) -> Vec<Arc<Machine>> {
        let mut machines = self.machines.all_in(&group::vm(&names::vm_identity(provider_id).unwrap_or_default()));
        machines.retain(|machine| Key::beside(&machine.metadata, &machine.spec.cluster_name) == *cluster);
        machines
    }

    pub fn secrets(&self, namespace: &str) -> Api<Secret> {
        Api::namespaced(self.client.clone(), namespace)
    }
}
