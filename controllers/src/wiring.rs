//! Which change wakes which controller.

use std::{collections::BTreeSet, sync::Arc};

use drover_api::{Cluster, Machine, MachineDeployment, MachineSet, names};
use futures::FutureExt;
use kube::core::ObjectMeta;

use crate::{
    cluster,
    context::Context,
    group::{self, cluster_of},
    launch::{self, Launch},
    machine, pool,
    runtime::{Change, Entry, Key, Next, Queue, Result, Store, Stored, entry_meta},
    telemetry::{METRICS, Reported},
    vms,
};

pub fn connect(cx: &Arc<Context>) {
    fn listen<K: Reported>(cx: &Arc<Context>, store: &Store<K>, react: fn(&Context, &Change<K>)) {
        let cx = cx.clone();
        store.on_change(move |change| {
            METRICS.count_stalls(change);
            cx.events.notice(change);
            react(&cx, change);
        });
    }
    listen(cx, &cx.clusters, cluster_changed);
    listen(cx, &cx.deployments, deployment_changed);
    listen(cx, &cx.sets, set_changed);
    listen(cx, &cx.machines, machine_changed);
    let own = cx.clone();
    cx.launches.on_change(move |change| launch_changed(&own, change));
}

pub fn start(cx: &Arc<Context>) {
    fn run<F>(cx: &Arc<Context>, queue: &Queue, reconcile: fn(Arc<Context>, Key) -> F)
    where
        F: Future<Output = Result<Next>> + Send + 'static,
    {
        let cx = cx.clone();
        queue.start(move |key| reconcile(cx.clone(), key).boxed());
    }
    let queues = &cx.queues;
    run(cx, &queues.cluster, cluster::reconcile);
    run(cx, &queues.deployment, pool::reconcile_deployment);
    run(cx, &queues.set, pool::reconcile_set);
    run(cx, &queues.machine, machine::reconcile);
    run(cx, &queues.launch, launch::reconcile);
    run(cx, &queues.vms, vms::reconcile);
    run(cx, &queues.relist, crate::relist::reconcile);
    run(cx, &queues.control_plane, crate::control_plane::reconcile);
    run(cx, &queues.capacity, pool::capacity::reconcile);

    wake_all(&queues.cluster, cx.clusters.keys());
    wake_all(&queues.launch, cx.clusters.keys());
    wake_all(&queues.relist, cx.clusters.keys());
    wake_all(&queues.machine, cx.machines.keys());
    wake_all(&queues.set, cx.sets.keys());
    wake_all(&queues.deployment, cx.deployments.keys());
    wake_all(&queues.capacity, [cx.deployments.keys(), cx.sets.keys()].concat());
}

fn wake_all(queue: &Arc<Queue>, keys: Vec<Key>) {
    keys.iter().for_each(|key| queue.wake(key));
}

/// Something has changed that all the cluster's objects depend on.
pub fn wake_cluster(cx: &Context, cluster: &Key) {
    [&cx.queues.cluster, &cx.queues.launch, &cx.queues.vms, &cx.queues.relist, &cx.queues.control_plane]
        .iter()
        .for_each(|queue| queue.wake(cluster));
    wake_all(&cx.queues.machine, cx.machines.keys_in(&group::cluster(cluster)));
    wake_pools(cx, cluster);
}

pub fn wake_pools(cx: &Context, cluster: &Key) {
    let members = group::cluster(cluster);
    wake_all(&cx.queues.set, cx.sets.keys_in(&members));
    wake_all(&cx.queues.deployment, cx.deployments.keys_in(&members));
    wake_all(&cx.queues.capacity, [cx.deployments.keys_in(&members), cx.sets.keys_in(&members)].concat());
}

pub fn wake_control_plane(cx: &Context, cluster: &Key) {
    wake_all(&cx.queues.machine, cx.machines.keys_in(&group::control_plane(cluster)));
}

pub fn wake_unbound(cx: &Context, cluster: &Key) {
    wake_all(&cx.queues.machine, cx.machines.keys_in(&group::unbound(cluster)));
}

/// Wakes the Machine that has this VM, or else whoever looks after VMs that have no Machine.
pub fn wake_vm(cx: &Context, cluster: &Key, provider_id: &str) {
    if !cx.has_machine_for(cluster, provider_id) {
        cx.queues.vms.wake(cluster);
        cx.queues.launch.wake(cluster);
    }
    wake_all(&cx.queues.machine, cx.machines.keys_in(&group::vm(&names::vm_identity(provider_id).unwrap_or_default())));
}

/// A Node has changed that may be of any of these clusters. One without a Machine may be that of a VM just ended.
pub fn wake_node(cx: &Context, clusters: &BTreeSet<Key>, identity: &str) {
    let machines = cx.machines.keys_in(&group::vm(identity));
    if machines.is_empty() {
        let sites: Vec<_> = clusters.iter().filter_map(|cluster| cx.sites.lock().get(cluster).cloned()).collect();
        sites.iter().filter(|site| !site.vms.lock().is_idle()).for_each(|site| cx.queues.vms.wake(&site.key));
    }
    wake_all(&cx.queues.machine, machines);
}

fn cluster_changed(cx: &Context, change: &Change<Cluster>) {
    let shared = |cluster: &Cluster| (cluster.metadata.generation, cluster.is_paused(), cluster.stored_record());
    if change.alters(shared) {
        wake_cluster(cx, &change.key);
    }
    cx.queues.cluster.wake(&change.key);
}

fn deployment_changed(cx: &Context, change: &Change<MachineDeployment>) {
    cx.queues.deployment.wake(&change.key);
    for control_plane in
        change.states().filter(|deployment| deployment.spec.pool.template.spec.role == drover_api::Role::ControlPlane)
    {
        cx.queues.control_plane.wake(&Key::beside(&control_plane.metadata, &control_plane.spec.pool.cluster_name));
    }
    pool_changed(cx, change, |deployment| &deployment.spec.pool.cluster_name);
}

fn set_changed(cx: &Context, change: &Change<MachineSet>) {
    cx.queues.set.wake(&change.key);
    entries(change).filter_map(|entry| owner(entry_meta(entry))).for_each(|key| cx.queues.deployment.wake(&key));
    pool_changed(cx, change, |set| &set.spec.pool.cluster_name);
}

fn pool_changed<K: Stored>(cx: &Context, change: &Change<K>, cluster_name: fn(&K) -> &String) {
    if change.states().any(|pool| pool::capacity::is_autoscaled(pool.meta()))
        && change.alters(|pool| (pool.meta().generation, pool.meta().annotations.clone()))
    {
        cx.queues.capacity.wake(&change.key);
    }
    declaration_changed(cx, change, cluster_name);
    let ((None, Some(entry)) | (Some(entry), None)) = (&change.before, &change.after) else { return };
    let meta = entry_meta(entry);
    cx.pools.lock().remove(meta.uid.as_deref().unwrap_or_default());
    if let Some(cluster) = cluster_of(meta, entry.as_deref().ok().map(cluster_name)) {
        cx.queues.cluster.wake(&cluster);
    }
}

/// An edit by the user may be the cure for a cluster that has failed its preflight.
fn declaration_changed<K: Stored>(cx: &Context, change: &Change<K>, cluster_name: fn(&K) -> &String) {
    let Some(object) = change.states().last().filter(|object| owner(object.meta()).is_none()) else { return };
    let Some((cluster, site)) = cx.cluster(&Key::beside(object.meta(), cluster_name(object))) else { return };
    if change.alters(|object| object.meta().generation) && !cluster.record().has_passed_preflight() {
        site.cluster.lock().end_wait();
        cx.queues.cluster.wake(&site.key);
    }
}

fn machine_changed(cx: &Context, change: &Change<Machine>) {
    METRICS.count_machine(change);
    declaration_changed(cx, change, |machine| &machine.spec.cluster_name);
    cx.queues.machine.wake(&change.key);
    for set in entries(change).filter_map(|entry| owner(entry_meta(entry))) {
        match cx.sets.get(&set).and_then(|set| owner(&set.metadata)) {
            Some(deployment) => cx.queues.deployment.wake(&deployment),
            None => cx.queues.set.wake(&set),
        }
    }
    let Some(entry) = entries(change).last() else { return };
    let Some(cluster) = cluster_of(entry_meta(entry), entry.as_deref().ok().map(|machine| &machine.spec.cluster_name))
    else {
        return;
    };
    cx.queues.launch.wake(&cluster);
    let control_plane = change.states().any(Machine::is_control_plane);
    if control_plane || change.before.is_none() || change.after.is_none() {
        cx.queues.cluster.wake(&cluster);
    }
    // Control plane Machines wait for each other, and for the last worker to go.
    if control_plane || (change.after.is_none() && !cx.machines.has_any(&group::workers(&cluster))) {
        wake_control_plane(cx, &cluster);
        cx.queues.control_plane.wake(&cluster);
    }
}

fn launch_changed(cx: &Context, change: &Change<Launch>) {
    let Some(entry) = entries(change).last() else { return };
    if let Some(cluster) = cluster_of(entry_meta(entry), None) {
        cx.queues.launch.wake(&cluster);
        cx.queues.cluster.wake(&cluster);
    }
    if let Ok(launch) = entry {
        launch
            .frozen
            .members
            .iter()
            .for_each(|member| cx.queues.machine.wake(&Key::beside(&launch.metadata, &member.name)));
    }
}

fn entries<K>(change: &Change<K>) -> impl Iterator<Item = &Entry<K>> {
    change.before.iter().chain(&change.after)
}

pub fn owner(meta: &ObjectMeta) -> Option<Key> {
    let uid = drover_api::keys::owner_uid(meta)?;
    let owner = meta.owner_references.iter().flatten().find(|owner| owner.uid == uid)?;
    Some(Key::beside(meta, &owner.name))
}
