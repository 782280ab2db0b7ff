//! The Machine controller. It calls no cloud itself: `launch` and `vms` do that for many Machines at once.

pub mod console;
mod errand;
mod join;
mod plan;
mod repair;
mod report;
mod retire;
#[cfg(test)]
mod tests;
mod update;

use std::sync::Arc;

use drover_api::{Cluster, Machine, MachineRecord, keys, names, stored};
pub use errand::Look;
use plan::{Action, NodeView, Observed, PoolView};
use serde_json::json;
pub use update::change;

use crate::{
    context::Context,
    launch, pool,
    runtime::{self, Error, Key, Next, Result, cloud, finalizers},
    site::{Cloud, Site},
    vms, wiring,
    workload::{
        Link,
        evict::{self, Left},
        task,
    },
};

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some(cluster_key) =
        cx.machines.get(&key).map(|machine| Key::beside(&machine.metadata, &machine.spec.cluster_name))
    else {
        return Ok(Next::default());
    };
    let site = cx.cluster(&cluster_key).map(|(_, site)| site);
    let _lane = match &site {
        Some(site) => Some(site.lanes.acquire().await),
        None => None,
    };
    // Boxed, so that the thousands of Machines that wait for a lane stay small.
    Box::pin(step(&cx, &key)).await
}

async fn step(cx: &Context, key: &Key) -> Result<Next> {
    loop {
        let Some(machine) = cx.machines.get(key) else { return Ok(Next::default()) };
        let cluster_key = Key::beside(&machine.metadata, &machine.spec.cluster_name);
        // A Cluster that has lost its id is no way to a VM.
        let cluster = cx
            .cluster(&cluster_key)
            .filter(|(cluster, _)| machine.vm_id().is_none() || cluster.known_record().is_some());
        let site = cluster.as_ref().map(|(_, site)| site.as_ref());
        if let Some((_, site)) = cluster.as_ref().filter(|(cluster, _)| machine.is_deleting() && cluster.is_protected())
        {
            site.look_at_namespace(cx).await?;
        }
        let link = site.map(Site::link).unwrap_or_default();
        let seen = observe(cx, &machine, cluster.as_ref(), &link);
        let plan = plan::plan(&seen);

        if let (Some(site), Some(id), Some(record)) = (site, machine.vm_id(), &seen.record) {
            match plan.vm {
                Some(want) => vms::ask(cx, site, id, want, record.launched_at),
                None if !seen.vm.is_gone() => site.vms.lock().forget(id),
                None => {}
            }
            if site.vms.lock().order(id, plan.order.as_ref()) {
                cx.queues.vms.wake(&site.key);
            }
        }
        let mut report = plan.report;
        let mut result = Ok(Next::at(plan.again));
        if let Some(action) = plan.action {
            match act(cx, &seen, cluster.as_ref(), &link, action).await {
                Ok(()) => continue,
                Err(error) if error.passes() => return Err(error),
                Err(error) => {
                    report.iter_mut().for_each(|report| report.verdict.message = error.to_string());
                    result = Err(error);
                }
            }
        }
        let status = report.map(|mut report| {
            let is_launching = report.doing.is_some_and(|(_, step)| step == drover_api::Step::Launch);
            if let Some(failure) =
                cx.failures.shown::<Cluster>(&cluster_key, cx.queues.launch.name).filter(|_| is_launching)
            {
                report.verdict = failure;
            }
            report.verdict = cx.failures.overlay::<Machine>(key, report.verdict);
            report::status(&seen, report)
        });
        if let Some(status) = status.filter(|status| machine.status.as_ref() != Some(status)) {
            cx.machines.set_status(&machine.metadata, &status).await?;
            if status.phase != machine.phase() {
                tracing::debug!(phase = ?status.phase, "changed phase");
            }
        }
        return result;
    }
}

fn observe<'a>(
    cx: &Context,
    machine: &'a Machine,
    cluster: Option<&(Arc<Cluster>, Arc<Site>)>,
    link: &Link,
) -> Observed<'a> {
    let site = cluster.map(|(_, site)| site);
    let record = machine.record();
    let id = machine.vm_id().filter(|_| record.is_some());
    let key = Key::of(&machine.metadata);
    Observed {
        now: runtime::now(),
        machine,
        order: site.zip(id).and_then(|(site, id)| site.vms.lock().outcome(id)),
        look: site.zip(machine.metadata.uid.as_ref()).and_then(|(site, uid)| site.looks.lock().get(uid).cloned()),
        cluster: cluster.map(|(cluster, site)| site.view(cx, cluster)),
        launch: launch::of_machine(cx, machine),
        trouble: site.filter(|_| id.is_none()).and_then(|site| site.launcher.lock().trouble(machine)),
        vm: site.zip(id).map(|(site, id)| site.vms.lock().sighting(id)).unwrap_or_default(),
        node: match link {
            Link::Connecting => NodeView::NotKnownYet,
            Link::Down(_) => NodeView::Unreachable,
            Link::Up(workload) => {
                let node = machine.vm_id().and_then(names::vm_identity).and_then(|identity| workload.node(&identity));
                node.map_or(NodeView::Absent, NodeView::Present)
            }
        },
        has_earlier_id: cluster.zip(record.as_ref().and_then(|record| record.cluster_id.as_ref())).is_some_and(
            |((cluster, _), id)| cluster.known_record().is_some_and(|now| now.id != *id) && cluster.owns_id(id),
        ),
        record,
        pool: pool_view(cx, machine),
        failing_since: cx.failures.since::<Machine>(&key),
    }
}

fn pool_view(cx: &Context, machine: &Machine) -> PoolView {
    let is_missing = pool::is_abandoned(cx, &machine.metadata);
    let Some(set) = wiring::owner(&machine.metadata).and_then(|set| cx.sets.get(&set)) else {
        return PoolView { is_missing, ..PoolView::default() };
    };
    let deployment = wiring::owner(&set.metadata).and_then(|deployment| cx.deployments.get(&deployment));
    let (meta, spec) =
        deployment.as_ref().map_or((&set.metadata, &set.spec.pool), |pool| (&pool.metadata, &pool.spec.pool));
    PoolView {
        is_missing,
        is_autoscaled: pool::capacity::is_autoscaled(meta),
        drain_limit: spec.template.spec.deletion.drain_limit(),
    }
}

async fn act(
    cx: &Context,
    seen: &Observed<'_>,
    cluster: Option<&(Arc<Cluster>, Arc<Site>)>,
    link: &Link,
    action: Action,
) -> Result<()> {
    let (machine, meta) = (seen.machine, &seen.machine.metadata);
    let silent = Error::silent_cluster;
    let (workload, cluster) = (|| link.workload().ok_or_else(silent), || cluster.ok_or_else(silent));
    let uid = meta.uid.clone().unwrap_or_default();
    let (subject, finding) = match action {
        Action::Drain(node, cordoned, order) => {
            (cordoned, errand::drain(workload()?.as_ref(), &node, cordoned, order).await)
        }
        Action::Apply { node, update, may_start } => (
            update.since,
            errand::apply(cx, cluster()?, workload()?.as_ref(), machine, &node, &update, may_start).await,
        ),
        Action::Adopt => {
            let labels = json!({keys::CLUSTER_LABEL: machine.spec.cluster_name});
            return cx
                .machines
                .patch(
                    meta,
                    json!({"metadata": {"finalizers": finalizers(meta, keys::FINALIZER, true), "labels": labels}}),
                )
                .await;
        }
        Action::Orphan => return pool::orphan(&cx.machines, meta, &cx.sets).await,
        Action::NoteVm(applied) => {
            let status =
                drover_api::MachineStatus { applied: Some(applied), ..machine.status.clone().unwrap_or_default() };
            return cx.machines.set_status(meta, &status).await;
        }
        Action::Record(record) => return store(cx, machine, &record).await,
        Action::ProvideThenRecord(version, record) => {
            cloud("provide", Cloud::of(cx, &cluster()?.0, &cluster()?.1).await?.provider.provide(version)).await?;
            return store(cx, machine, &record).await;
        }
        Action::EndTask(pod, record) => {
            task::remove(&workload()?.client, &pod).await?;
            return store(cx, machine, &record).await;
        }
        Action::Unbind => {
            let annotations = json!({keys::RECORD: null, keys::VMS_REPLACED: (machine.vms_replaced() + 1).to_string()});
            return cx
                .machines
                .patch(meta, json!({"metadata": {"annotations": annotations}, "spec": {"providerID": ""}}))
                .await;
        }
        Action::PatchNode(node, patch) => return workload()?.nodes.patch(&node.metadata, patch).await,
        Action::ReleaseVolumes(node) => {
            return workload()?.nodes.patch_status(&node.metadata, json!({"volumesInUse": null})).await;
        }
        Action::DeleteNode(node) => {
            // The Node goes first, or the pods' replacements could be scheduled on it.
            workload()?.nodes.delete(&node.metadata).await?;
            let is_drained =
                seen.look.as_ref().is_some_and(|look| look.finding == errand::Finding::Drain(Left::Nothing));
            return if is_drained { Ok(()) } else { evict::delete_pods(&workload()?.client, &node).await };
        }
        Action::Release => {
            crate::finalizers::release(&cx.machines, meta).await?;
            cluster().map(|(_, site)| site.looks.lock().remove(&uid)).ok();
            tracing::info!(vm = machine.vm_id(), "the Machine is gone");
            return Ok(());
        }
    };
    let (site, look) = (&cluster()?.1, Look::after(seen.look.as_ref(), subject, finding, runtime::now()));
    let is_held = look.finding == errand::Finding::Held;
    site.looks.lock().insert(uid, look);
    if is_held {
        cx.queues.control_plane.wake(&site.key);
    }
    Ok(())
}

async fn store(cx: &Context, machine: &Machine, record: &MachineRecord) -> Result<()> {
    // The API server lets an id change only by way of the empty one.
    let id = if machine.vm_id().is_some_and(|id| id != record.provider_id) { "" } else { &record.provider_id };
    let mut patch =
        json!({"metadata": {"annotations": {keys::RECORD: stored::write(record)}}, "spec": {"providerID": id}});
    // A pool's Machine takes another of the pool's zones when its own has no capacity.
    if machine.spec.failure_domain.is_some() && record.zone.is_some() && keys::owner_uid(&machine.metadata).is_some() {
        patch["spec"]["failureDomain"] = json!(record.zone);
    }
    cx.machines.patch(&machine.metadata, patch).await
}
