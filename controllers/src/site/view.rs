//! What the plans for a cluster's Machines are told of it.

use drover_api::{Cluster, Version};

use super::Site;
use crate::{cluster, context::Context, control_plane, group, launch};

/// A cluster as the plans for its Machines see it.
#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    pub id: String,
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
    /// The control plane Machine that is starting, or is to run `kubeadm init`. They start one at a time.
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
    /// It has been deleted, and only its protection keeps it.
    pub is_deleted_but_protected: bool,
    pub console_is_free: bool,
    /// How many Nodes its pod range holds, where drover knows that.
    pub most_nodes: Option<usize>,
    /// How many of its Machines have a VM.
    pub vms: usize,
}

impl Site {
    pub fn view(&self, cx: &Context, cluster: &Cluster) -> ClusterView {
        let record = cluster.record();
        let mut members = cx.machines.all_in(&group::control_plane(&self.key));
        let most_nodes =
            members.first().and_then(|first| cluster.spec.most_nodes(&first.spec.config.bootstrap.kubeadm));
        let unbound = cx.machines.count_in(&group::unbound(&self.key));
        let control_plane_vms = members.iter().filter(|machine| machine.vm_id().is_some()).count();
        let expects_control_plane = members.iter().any(|machine| !machine.is_deleting());
        members.retain(|machine| machine.state() != Some(drover_api::State::Failed));
        let launched =
            |machine: &drover_api::Machine| machine.vm_id().is_some() || launch::of_machine(cx, machine).is_some();
        members.retain(|machine| launched(machine) || !machine.is_deleting());
        let has_started = |machine: &drover_api::Machine| {
            machine.vm_id().is_some() && machine.state() != Some(drover_api::State::Pending)
        };
        // Once etcd runs, its gate alone picks who is next. Two choosers would wait for each other.
        let starting =
            members.iter().filter(|machine| !record.initialized || (launched(machine) && !has_started(machine)));
        let starting = starting.min_by_key(|machine| (!launched(machine), machine.metadata.creation_timestamp.clone()));
        let deleting = cluster.is_going();
        let is_external =
            cluster.spec.cloud_provider == drover_api::CloudProvider::External && cluster.spec.existing.is_none();
        let cluster::Memory { is_claiming, is_cleared, .. } = *self.cluster.lock();
        ClusterView {
            control_plane_vms,
            most_nodes,
            vms: cx.machines.count_in(&group::cluster(&self.key)).saturating_sub(unbound),
            console_is_free: self.console_is_free(),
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
            is_deleted_but_protected: cluster.metadata.deletion_timestamp.is_some() && !deleting,
            has_workers: cx.machines.has_any(&group::workers(&self.key)),
            id: record.id,
        }
    }
}
