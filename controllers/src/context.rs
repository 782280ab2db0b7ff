//! What all the controllers share: the stores, their groups, and the queues.

use std::{collections::HashMap, sync::Arc};

use drover_api::{Cluster, Machine, MachineDeployment, MachineSet, keys, names};
use drover_provider::Connector;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, core::ObjectMeta};
use parking_lot::Mutex;

use crate::{
    launch::Launch,
    pool,
    runtime::{Key, Queue, Store, Stored},
    site::Site,
    telemetry::Events,
    workload::Sessions,
};

pub struct Context {
    pub client: Client,
    pub connector: Arc<dyn Connector>,
    pub clusters: Store<Cluster>,
    pub deployments: Store<MachineDeployment>,
    pub sets: Store<MachineSet>,
    pub machines: Store<Machine>,
    pub launches: Store<Launch>,
    pub queues: Queues,
    pub events: Events,
    pub sites: Mutex<HashMap<Key, Arc<Site>>>,
    pub sessions: Sessions,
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
    pub capacity: Arc<Queue>,
}

impl Context {
    pub fn new(client: Client, connector: Arc<dyn Connector>) -> Self {
        let [cluster, deployment, set, machine, launch, vms, relist, control_plane, capacity] =
            ["cluster", "deployment", "set", "machine", "launch", "vms", "relist", "control-plane", "capacity"]
                .map(Queue::new);
        Self {
            clusters: Store::new(client.clone()),
            deployments: Store::new(client.clone()),
            sets: Store::new(client.clone()),
            machines: Store::new(client.clone()),
            launches: Store::new(client.clone()),
            queues: Queues { cluster, deployment, set, machine, launch, vms, relist, control_plane, capacity },
            events: Events::start(client.clone()),
            sites: Mutex::default(),
            sessions: Mutex::default(),
            pools: Mutex::default(),
            client,
            connector,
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
        let machines = self.machines.all_in(&group::vm(&names::vm_identity(provider_id).unwrap_or_default()));
        machines.iter().any(|machine| Key::beside(&machine.metadata, &machine.spec.cluster_name) == *cluster)
    }

    pub fn secrets(&self, namespace: &str) -> Api<Secret> {
        Api::namespaced(self.client.clone(), namespace)
    }
}

/// The names of the groups that the stores index.
pub mod group {
    use super::Key;

    pub fn cluster(cluster: &Key) -> String {
        format!("cluster {cluster}")
    }

    /// Anyone can write any uid into an owner reference, so it counts only within a namespace.
    pub fn owner(namespace: Option<&str>, uid: Option<&str>) -> String {
        format!("owner {}/{}", namespace.unwrap_or_default(), uid.unwrap_or_default())
    }

    pub fn control_plane(cluster: &Key) -> String {
        format!("control-plane {cluster}")
    }

    pub fn workers(cluster: &Key) -> String {
        format!("workers {cluster}")
    }

    /// Machines that have no VM yet.
    pub fn unbound(cluster: &Key) -> String {
        format!("unbound {cluster}")
    }

    /// The Machines of any cluster that name this VM.
    pub fn vm(identity: &str) -> String {
        format!("vm {identity}")
    }

    /// The launches that name a Machine.
    pub fn member(namespace: Option<&str>, incarnation: &str) -> String {
        format!("member {}/{incarnation}", namespace.unwrap_or_default())
    }
}

/// The Cluster that an object belongs to: by its spec, or by its label if the spec cannot be read.
pub fn cluster_of(meta: &ObjectMeta, in_spec: Option<&String>) -> Option<Key> {
    let name = in_spec.map(String::as_str).or_else(|| keys::label(meta, keys::CLUSTER_LABEL))?;
    Some(Key::beside(meta, name))
}

fn family(meta: &ObjectMeta, cluster: Option<&Key>) -> Vec<String> {
    let owner = keys::owner_uid(meta).map(|uid| group::owner(meta.namespace.as_deref(), Some(uid)));
    cluster.map(group::cluster).into_iter().chain(owner).collect()
}

impl Stored for Cluster {}

impl Stored for MachineDeployment {
    fn groups(meta: &ObjectMeta, object: Option<&Self>) -> Vec<String> {
        family(meta, cluster_of(meta, object.map(|object| &object.spec.pool.cluster_name)).as_ref())
    }
}

impl Stored for MachineSet {
    fn groups(meta: &ObjectMeta, object: Option<&Self>) -> Vec<String> {
        family(meta, cluster_of(meta, object.map(|object| &object.spec.pool.cluster_name)).as_ref())
    }
}

impl Stored for Machine {
    fn groups(meta: &ObjectMeta, object: Option<&Self>) -> Vec<String> {
        let cluster = cluster_of(meta, object.map(|object| &object.spec.cluster_name));
        let mut groups = family(meta, cluster.as_ref());
        if let (Some(machine), Some(cluster)) = (object, &cluster) {
            groups.push(if machine.is_control_plane() {
                group::control_plane(cluster)
            } else {
                group::workers(cluster)
            });
            groups.push(match machine.vm_id().and_then(names::vm_identity) {
                Some(identity) => group::vm(&identity),
                None => group::unbound(cluster),
            });
        }
        groups
    }
}
