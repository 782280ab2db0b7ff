//! The Machine controller. It calls no cloud itself: `launch` and `vms` do that for many Machines at once.

mod plan;
mod report;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use drover_api::{Cluster, Machine, Timestamp, keys, names, to_json};
use plan::{Action, NodeView, Observed};
use serde_json::json;

use crate::{
    context::Context,
    launch,
    runtime::{Error, Key, Next, Result, finalizers},
    site::Site,
    vms,
    workload::Link,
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
        let link = site.map(Site::link).unwrap_or_default();
        let seen = observe(cx, &machine, cluster.as_ref(), &link);
        let plan = plan::plan(&seen);

        if let (Some(site), Some(id), Some(record)) = (site, machine.vm_id(), &seen.record) {
            match plan.vm {
                Some(want) => vms::ask(cx, site, id, want, record.launched_at),
                None if !seen.vm.is_gone() => site.vms.lock().forget(id),
                None => {}
            }
        }
        let mut report = plan.report;
        let mut result = Ok(Next::default());
        if let Some(action) = plan.action {
            match act(cx, &machine, &link, action).await {
                Ok(()) => continue,
                Err(error) if error.is_stale() || error.may_have_landed() => return Err(error),
                Err(error) => {
                    report.iter_mut().for_each(|report| report.verdict.message = error.to_string());
                    result = Err(error);
                }
            }
        }
        let status = report.map(|report| report::status(&seen, report, Timestamp::now()));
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
        machine,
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

async fn act(cx: &Context, machine: &Machine, link: &Link, action: Action) -> Result<()> {
    let meta = &machine.metadata;
    let workload =
        || link.workload().ok_or_else(|| Error::Unanswered("the cluster's API server does not answer".into()));
    match action {
        Action::Adopt => {
            let labels = json!({keys::CLUSTER_LABEL: machine.spec.cluster_name});
            cx.machines
                .patch(
                    meta,
                    json!({"metadata": {"finalizers": finalizers(meta, keys::FINALIZER, true), "labels": labels}}),
                )
                .await
        }
        Action::Bind(id, record) => {
            let mut patch = json!({"metadata": {"annotations": {keys::RECORD: to_json(&record).to_string()}}, "spec": {"providerID": id}});
            // A pool's Machine takes another of the pool's zones when its own has no capacity.
            if machine.spec.failure_domain.is_some() && record.zone.is_some() && keys::owner_uid(meta).is_some() {
                patch["spec"]["failureDomain"] = json!(record.zone);
            }
            cx.machines.patch(meta, patch).await
        }
        Action::PatchNode(node, patch) => workload()?.nodes.patch(&node.metadata, patch).await,
        Action::DeleteNode(node) => workload()?.nodes.delete(&node.metadata).await,
        Action::Release => {
            cx.machines.release(meta).await?;
            tracing::info!(vm = machine.vm_id(), "the Machine is gone");
            Ok(())
        }
    }
}
