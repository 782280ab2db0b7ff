//! The MachineDeployment and MachineSet controllers.
//!
//! One planner sees all the Machines of a pool, so two controllers never race over one. A deployment's pool spans
//! its sets; a set without a parent is a pool of one revision.

mod kind;
mod member;
mod plan;
mod revisions;
mod run;
mod status;
mod template;

use std::sync::Arc;

use drover_api::{MachineDeployment, MachineSet, Verdict, keys, to_json};
use kind::PoolKind;
use kube::{Resource, ResourceExt};
pub use run::Memory;
use run::Pool;
use serde_json::json;

use crate::{
    context::{Context, group},
    runtime::{Key, Next, Result},
};

pub async fn reconcile_set(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some(set) = cx.sets.get(&key).filter(|set| keys::owner_uid(set.meta()).is_none()) else {
        return Ok(Next::default());
    };
    let Some(pool) = Pool::open(&cx, set.as_ref(), vec![set.clone()]).await? else { return Ok(Next::default()) };
    let last_count = || set.status.as_ref().map(|_| pool.staying()).or((pool.staying() > 0).then(|| pool.staying()));
    if let Some(patch) = set.completion(last_count) {
        return cx.sets.patch(set.meta(), patch).await.map(|()| Next::now());
    }
    if set.meta().deletion_timestamp.is_some() {
        return pool.wind_up().await;
    }
    pool.run(&set).await
}

pub async fn reconcile_deployment(cx: Arc<Context>, key: Key) -> Result<Next> {
    cx.sets.settle().await?;
    let Some(deployment) = cx.deployments.get(&key) else { return Ok(Next::default()) };
    let entries = cx.sets.entries_in(&group::owner(&deployment.uid().unwrap_or_default()));
    let sets: Vec<_> =
        entries.iter().flatten().filter(|set| set.namespace() == deployment.namespace()).cloned().collect();
    let Some(pool) = Pool::open(&cx, deployment.as_ref(), sets.clone()).await? else { return Ok(Next::default()) };
    if let Some(Err(unreadable)) = entries.iter().find(|entry| entry.is_err()) {
        let name = unreadable.metadata.name.as_deref().unwrap_or_default();
        let why = format!("MachineSet {name} cannot be read: {unreadable}; mend it with kubectl edit");
        return pool.report(&Verdict::stalled("Unreadable", why)).await;
    }
    let last_count = || (!sets.is_empty()).then(|| sets.iter().filter_map(|set| set.spec.pool.replicas).sum());
    if let Some(patch) = deployment.completion(last_count) {
        return cx.deployments.patch(deployment.meta(), patch).await.map(|()| Next::now());
    }
    if deployment.meta().deletion_timestamp.is_some() {
        return pool.wind_up().await;
    }
    if adopt_orphans(&cx, &deployment).await? {
        return Ok(Next::now());
    }
    let name = revisions::current_name(&deployment);
    let Some(current) = sets.iter().find(|set| set.name_any() == name) else {
        if cx.sets.entry(&Key::beside(deployment.meta(), &name)).is_some() {
            let why = format!("MachineSet {name} exists and is not this deployment's; delete it, or wait for it to go");
            let next = pool.report(&Verdict::stalled("Conflict", why)).await?;
            return Ok(Next {
                at: Some(drover_api::Timestamp::now() + drover_api::SignedDuration::from_secs(2)),
                ..next
            });
        }
        let set = revisions::new_set(&deployment);
        return cx.sets.create(set.meta(), &set).await.map(|()| Next::now());
    };
    if record_revisions(&cx, &deployment, &pool, &sets, current).await? {
        return Ok(Next::now());
    }
    pool.run(current).await
}

/// Takes back the sets that a deployment of this name left behind with `--cascade=orphan`.
async fn adopt_orphans(cx: &Context, deployment: &MachineDeployment) -> Result<bool> {
    let cluster = Key::beside(deployment.meta(), &deployment.spec.pool.cluster_name);
    let mut orphans = cx.sets.all_in(&group::cluster(&cluster));
    orphans.retain(|set| {
        keys::label(set.meta(), keys::DEPLOYMENT_LABEL) == deployment.meta().name.as_deref()
            && set.owner_references().is_empty()
            && set.meta().deletion_timestamp.is_none()
            && set.spec.pool.template.spec.role == deployment.spec.pool.template.spec.role
    });
    for set in &orphans {
        let finalizers = crate::runtime::finalizers(set.meta(), keys::FINALIZER, false);
        cx.sets.patch(set.meta(), json!({"metadata": {"ownerReferences": [deployment.controller_owner_ref(&())], "finalizers": finalizers}})).await?;
    }
    Ok(!orphans.is_empty())
}

/// Brings each set's spec into line. Their counts add up to the deployment's, which is how that count is remembered.
async fn record_revisions(
    cx: &Context,
    deployment: &MachineDeployment,
    pool: &Pool<'_, MachineDeployment>,
    sets: &[Arc<MachineSet>],
    current: &Arc<MachineSet>,
) -> Result<bool> {
    let mut unassigned = deployment.spec.pool.replicas.unwrap_or_default();
    let mut wrote = false;
    for set in sets.iter().filter(|set| !Arc::ptr_eq(set, current)).chain([current]) {
        let replicas = if Arc::ptr_eq(set, current) { unassigned } else { pool.staying_in(set).min(unassigned) };
        unassigned -= replicas;
        let wanted = revisions::set_spec(&deployment.spec.pool, &set.name_any(), &set.spec.pool, replicas);
        if wanted != set.spec.pool {
            cx.sets
                .patch(set.meta(), json!({"spec": template::difference(&to_json(&set.spec.pool), &to_json(&wanted))}))
                .await?;
            wrote = true;
        }
    }
    Ok(wrote)
}
