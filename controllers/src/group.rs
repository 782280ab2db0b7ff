//! The groups by which the stores index their objects.

use drover_api::{Cluster, Machine, MachineDeployment, MachineSet, NOT_OBSERVED, keys, names};
use kube::core::ObjectMeta;

use crate::runtime::{Key, Stored};

pub fn cluster(cluster: &Key) -> String {
    format!("cluster {cluster}")
}

/// Anyone can write any uid into an owner reference, so it counts only within a namespace.
pub fn owner(namespace: Option<&str>, uid: Option<&str>) -> String {
    format!("owner {}/{}", namespace.unwrap_or_default(), uid.unwrap_or_default())
}

/// The sets and Machines whose labels name this deployment, whatever their owner references say.
pub fn deployment(deployment: &Key) -> String {
    format!("deployment {deployment}")
}

/// The group in which a set or a Machine is found by its labels: that of its deployment, or else of its set.
pub fn labelled(meta: &ObjectMeta) -> Option<String> {
    match keys::label(meta, keys::DEPLOYMENT_LABEL) {
        Some(name) => Some(deployment(&Key::beside(meta, name))),
        None => Some(set(&Key::beside(meta, keys::label(meta, keys::SET_LABEL)?))),
    }
}

/// The Machines whose labels name this set, and no deployment.
pub fn set(set: &Key) -> String {
    format!("set {set}")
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

/// The Cluster that an object belongs to: by its spec, or by its label if the spec cannot be read.
pub fn cluster_of(meta: &ObjectMeta, in_spec: Option<&String>) -> Option<Key> {
    let name = in_spec.map(String::as_str).or_else(|| keys::label(meta, keys::CLUSTER_LABEL))?;
    Some(Key::beside(meta, name))
}

fn family(meta: &ObjectMeta, cluster: Option<&Key>) -> Vec<String> {
    let owner = keys::owner_uid(meta).map(|uid| self::owner(meta.namespace.as_deref(), Some(uid)));
    cluster.map(self::cluster).into_iter().chain(owner).chain(labelled(meta)).collect()
}

/// The API server's default stands for no status at all.
macro_rules! trim_default_status {
    () => {
        fn trim(&mut self) {
            self.status.take_if(|status| status.observed_generation == Some(NOT_OBSERVED));
        }
    };
}

impl Stored for Cluster {
    trim_default_status!();
}

impl Stored for MachineDeployment {
    trim_default_status!();

    fn groups(meta: &ObjectMeta, object: Option<&Self>) -> Vec<String> {
        family(meta, cluster_of(meta, object.map(|object| &object.spec.pool.cluster_name)).as_ref())
    }
}

impl Stored for MachineSet {
    trim_default_status!();

    fn groups(meta: &ObjectMeta, object: Option<&Self>) -> Vec<String> {
        family(meta, cluster_of(meta, object.map(|object| &object.spec.pool.cluster_name)).as_ref())
    }
}

impl Stored for Machine {
    trim_default_status!();

    fn groups(meta: &ObjectMeta, object: Option<&Self>) -> Vec<String> {
        // drover has finished with it, and only somebody else's finalizer keeps it.
        if meta.deletion_timestamp.is_some() && !keys::has_finalizer(meta, keys::FINALIZER) {
            return Vec::new();
        }
        let cluster = cluster_of(meta, object.map(|object| &object.spec.cluster_name));
        let mut groups = family(meta, cluster.as_ref());
        if let (Some(machine), Some(cluster)) = (object, &cluster) {
            groups.push(if machine.is_control_plane() { control_plane(cluster) } else { workers(cluster) });
            groups.push(match machine.vm_id().and_then(names::vm_identity) {
                Some(identity) => vm(&identity),
                None => unbound(cluster),
            });
        }
        groups
    }
}
