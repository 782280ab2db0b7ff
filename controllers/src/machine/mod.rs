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

use drover_api::{Cluster, Machine, MachineRecord, keys, names, to_json};
pub use errand::Look;
use plan::{Action, NodeView, Observed};
use serde_json::json;
pub use update::change;

use crate::{
    context::Context,
    launch,
    runtime::{self, Error, Key, Next, Result, cloud, finalizers},
    site::{Cloud, Site},
    vms,
    workload::{Link, task},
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
        let cluster = cx.cluster(&Key::beside(&machine.metadata, &machine.spec.cluster_name));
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
        let status = report.map(|report| report::status(&seen, report));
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
                let node = id.and_then(names::vm_identity).and_then(|identity| workload.node(&identity));
                node.map_or(NodeView::Absent, NodeView::Present)
            }
        },
        record,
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
        Action::Drain(node, cordoned) => (cordoned, errand::drain(workload()?.as_ref(), &node, cordoned).await),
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
        Action::DeleteNode(node) => return workload()?.nodes.delete(&node.metadata).await,
        Action::Release => {
            cx.machines.release(meta).await?;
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
        json!({"metadata": {"annotations": {keys::RECORD: to_json(record).to_string()}}, "spec": {"providerID": id}});
    // A pool's Machine takes another of the pool's zones when its own has no capacity.
    if machine.spec.failure_domain.is_some() && record.zone.is_some() && keys::owner_uid(&machine.metadata).is_some() {
        patch["spec"]["failureDomain"] = json!(record.zone);
    }
    cx.machines.patch(&machine.metadata, patch).await
}
