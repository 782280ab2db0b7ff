//! Which change wakes which controller.

use std::{collections::BTreeSet, sync::Arc};

use drover_api::{Cluster, Machine, MachineDeployment, MachineSet, keys, names};
use futures::FutureExt;
use kube::core::ObjectMeta;

use crate::{
    cluster::{self, NamedSecret},
    context::Context,
    failures,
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
    let own = cx.clone();
    cx.named_secrets.on_change(move |change| secret_changed(&own, change));
}

pub fn start(cx: &Arc<Context>) {
    /// The controller's errors show on the object in `store`, and `changed` wakes whoever reports on that.
    fn run<K: Reported, F>(
        cx: &Arc<Context>,
        queue: &Queue,
        reconcile: fn(Arc<Context>, Key) -> F,
        store: fn(&Context) -> &Store<K>,
        changed: fn(&Context, &Key),
    ) where
        F: Future<Output = Result<Next>> + Send + 'static,
    {
        let (cx, controller) = (cx.clone(), queue.name);
        queue.start(move |key| {
            let cx = cx.clone();
            async move {
                let run = Box::pin(reconcile(cx.clone(), key.clone()));
                failures::report(&cx.failures, store(&cx), &key, controller, run, || changed(&cx, &key)).await
            }
            .boxed()
        });
    }
    let queues = &cx.queues;
    let wake_cluster = |cx: &Context, key: &Key| cx.queues.cluster.wake(key);
    let wake_deployment = |cx: &Context, key: &Key| cx.queues.deployment.wake(key);
    let wake_set = |cx: &Context, key: &Key| cx.queues.set.wake(key);
    let wake_machine = |cx: &Context, key: &Key| cx.queues.machine.wake(key);
    let wake_waiting = |cx: &Context, key: &Key| {
        cx.queues.cluster.wake(key);
        wake_unbound(cx, key);
    };
    run(cx, &queues.cluster, cluster::reconcile, |cx| &cx.clusters, wake_cluster);
    run(cx, &queues.deployment, pool::reconcile_deployment, |cx| &cx.deployments, wake_deployment);
    run(cx, &queues.set, pool::reconcile_set, |cx| &cx.sets, wake_set);
    run(cx, &queues.machine, machine::reconcile, |cx| &cx.machines, wake_machine);
    run(cx, &queues.launch, launch::reconcile, |cx| &cx.clusters, wake_waiting);
    run(cx, &queues.vms, vms::reconcile, |cx| &cx.clusters, wake_cluster);
    run(cx, &queues.relist, crate::relist::reconcile, |cx| &cx.clusters, wake_cluster);
    run(cx, &queues.control_plane, crate::control_plane::reconcile, |cx| &cx.clusters, wake_cluster);
    run(cx, &queues.deployment_capacity, pool::capacity::of_deployment, |cx| &cx.deployments, wake_deployment);
    run(cx, &queues.set_capacity, pool::capacity::of_set, |cx| &cx.sets, wake_set);
    let own = cx.clone();
    queues.secret.start(move |key| cluster::release_unused(own.clone(), key).boxed());

    wake_all(&queues.secret, cx.named_secrets.keys());
    wake_all(&queues.cluster, cx.clusters.keys());
    wake_all(&queues.launch, cx.clusters.keys());
    wake_all(&queues.relist, cx.clusters.keys());
    wake_all(&queues.machine, cx.machines.keys());
    wake_all(&queues.set, cx.sets.keys());
    wake_all(&queues.deployment, cx.deployments.keys());
    wake_all(&queues.set_capacity, cx.sets.keys());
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
    wake_all(&cx.queues.set_capacity, cx.sets.keys_in(&members));
    wake_all(&cx.queues.deployment_capacity, cx.deployments.keys_in(&members));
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
    if change.after.is_none() {
        let mut secrets = cx.named_secrets.keys();
        secrets.retain(|secret| secret.namespace() == change.key.namespace());
        wake_all(&cx.queues.secret, secrets);
    }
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
    if has_gone(change) {
        let labelled = group::deployment(&change.key);
        wake_all(&cx.queues.set, cx.sets.keys_in(&labelled));
        wake_all(&cx.queues.machine, cx.machines.keys_in(&labelled));
    }
    pool_changed(cx, change, &cx.queues.deployment_capacity, |deployment| &deployment.spec.pool.cluster_name);
}

fn set_changed(cx: &Context, change: &Change<MachineSet>) {
    cx.queues.set.wake(&change.key);
    for meta in entries(change).map(entry_meta) {
        let deployments = owner(meta).into_iter().chain(labelled(meta, keys::DEPLOYMENT_LABEL));
        deployments.for_each(|key| cx.queues.deployment.wake(&key));
    }
    if let Some(before) = change.before.as_ref().filter(|_| has_gone(change)) {
        let own = group::owner(Some(change.key.namespace()), entry_meta(before).uid.as_deref());
        wake_all(&cx.queues.machine, cx.machines.keys_in(&own));
    }
    pool_changed(cx, change, &cx.queues.set_capacity, |set| &set.spec.pool.cluster_name);
}

/// Whether the object has gone, even if another has taken its name.
fn has_gone<K: Stored>(change: &Change<K>) -> bool {
    let [before, after] =
        [&change.before, &change.after].map(|entry| entry.as_ref().map(|entry| &entry_meta(entry).uid));
    before.is_some() && before != after
}

fn pool_changed<K: Stored>(cx: &Context, change: &Change<K>, capacity: &Arc<Queue>, cluster_name: fn(&K) -> &String) {
    if change.states().any(|pool| pool::capacity::is_autoscaled(pool.meta()))
        && change.alters(|pool| (pool.meta().generation, pool.meta().annotations.clone()))
    {
        capacity.wake(&change.key);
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
    for meta in entries(change).map(entry_meta) {
        let set = owner(meta).or_else(|| labelled(meta, keys::SET_LABEL));
        match set.as_ref().and_then(|set| owner(&cx.sets.get(set)?.metadata)) {
            Some(deployment) => cx.queues.deployment.wake(&deployment),
            None => {
                set.iter().for_each(|set| cx.queues.set.wake(set));
                labelled(meta, keys::DEPLOYMENT_LABEL).iter().for_each(|key| cx.queues.deployment.wake(key));
            }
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

/// A Secret that has been mended is used at once, even if the old value still half works.
fn secret_changed(cx: &Context, change: &Change<NamedSecret>) {
    if change.states().any(NamedSecret::is_deleting) {
        cx.queues.secret.wake(&change.key);
    }
    if change.before.is_none() || !change.alters(|secret| secret.digest.clone()) {
        return;
    }
    let neighbours = cx.clusters.keys().into_iter().filter(|cluster| cluster.namespace() == change.key.namespace());
    for (cluster, site) in neighbours.filter_map(|key| cx.cluster(&key)) {
        let is_kubeconfig = cluster.kubeconfig_secret() == change.key.name();
        if is_kubeconfig || cluster.credentials_secret() == Some(change.key.name()) {
            site.forget_credentials(cx);
        }
        if is_kubeconfig {
            site.reconnect(cx);
        }
    }
}

/// The pool that one of an object's labels names.
pub fn labelled(meta: &ObjectMeta, label: &str) -> Option<Key> {
    keys::label(meta, label).map(|name| Key::beside(meta, name))
}

fn entries<K>(change: &Change<K>) -> impl Iterator<Item = &Entry<K>> {
    change.before.iter().chain(&change.after)
}

pub fn owner(meta: &ObjectMeta) -> Option<Key> {
    let uid = keys::owner_uid(meta)?;
    let owner = meta.owner_references.iter().flatten().find(|owner| owner.uid == uid)?;
    Some(Key::beside(meta, &owner.name))
}
