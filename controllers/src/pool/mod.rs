//! The MachineDeployment and MachineSet controllers.
//!
//! One planner sees all the Machines of a pool, so two controllers never race over one. A deployment's pool spans
//! its sets; a set without a parent is a pool of one revision.
//!
//! ```text
//! observe ─▶ course (which revision, how fast) ─▶ plan (which Machines) ─▶ writes ─▶ report
//! ```

pub mod capacity;
mod course;
mod kind;
mod member;
mod observe;
mod plan;
pub mod preview;
#[cfg(test)]
mod properties;
mod recall;
mod report;
mod revisions;
mod run;
mod status;
mod tally;
mod template;
mod writes;

use std::sync::Arc;

use course::{Course, Decision, Facts};
use drover_api::{Budget, MachineDeployment, SignedDuration, Verdict, keys, to_json};
use kind::PoolKind;
use kube::{Resource, ResourceExt};
pub use observe::Memory;
use observe::Pool;
use plan::Mode;
use serde_json::json;

use crate::{
    context::Context,
    group,
    runtime::{self, Key, Next, Result, finalizers},
};

pub async fn reconcile_set(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some(set) = cx.sets.get(&key).filter(|set| keys::owner_uid(set.meta()).is_none()) else {
        return Ok(Next::default());
    };
    let Some(pool) = Pool::open(&cx, set.as_ref(), vec![set.clone()]).await? else { return Ok(Next::default()) };
    let last_count = || Some(pool.size(&set).0).filter(|count| *count > 0 || set.status.is_some());
    if let Some(patch) = set.completion(last_count) {
        return cx.sets.patch(set.meta(), patch).await.map(|()| Next::now());
    }
    if set.meta().deletion_timestamp.is_some() {
        return pool.wind_up().await;
    }
    // Like a ReplicaSet, it applies a new template to new Machines only.
    let budget = Budget { surge: usize::from(u16::MAX), unavailable: usize::MAX };
    let (fallback, against_template, is_frozen, verdict, again) = Default::default();
    let members = pool.members(Some(&set));
    pool.run(&Course {
        goal: &set,
        mode: Mode::Hold,
        budget,
        members,
        fallback,
        against_template,
        is_frozen,
        verdict,
        again,
    })
    .await
}

pub async fn reconcile_deployment(cx: Arc<Context>, key: Key) -> Result<Next> {
    cx.sets.settle().await?;
    let Some(deployment) = cx.deployments.get(&key) else { return Ok(Next::default()) };
    let entries = cx.sets.entries_in(&group::owner(Some(key.namespace()), deployment.meta().uid.as_deref()));
    let sets: Vec<_> = entries.iter().flatten().cloned().collect();
    let Some(pool) = Pool::open(&cx, deployment.as_ref(), sets.clone()).await? else { return Ok(Next::default()) };
    if let Some(Err(unreadable)) = entries.iter().find(|entry| entry.is_err()) {
        let name = unreadable.metadata.name.as_deref().unwrap_or_default();
        return pool
            .stall("Unreadable", format!("MachineSet {name} cannot be read: {unreadable}; mend it with kubectl edit"))
            .await;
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

    let measure = |goal: &member::Goal| pool.measure(goal);
    let facts = Facts {
        now: pool.now,
        deployment: &deployment,
        sets: &sets,
        machines: &pool.machines,
        measure: &measure,
        cluster: pool.cluster_facts(),
    };
    let mut progress = pool.remember(|memory| memory.progress);
    let decision = course::decide(&facts, &mut progress);
    pool.remember(|memory| memory.progress = progress);
    let course = match decision {
        Decision::Follow(course) => course,
        Decision::Note(set, record) => {
            record
                .failure
                .iter()
                .for_each(|failure| tracing::warn!(revision = set.revision(), failure, "the rollout has failed"));
            return cx
                .sets
                .patch(set.meta(), json!({"metadata": {"annotations": {keys::RECORD: to_json(&record).to_string()}}}))
                .await
                .map(|()| Next::now());
        }
        Decision::Begin(set, record) => {
            let annotations = revisions::annotations(&deployment, &sets, &record);
            let new = revisions::new_set(&deployment, &annotations, pool.now);
            match set {
                Some(set) => cx.sets.patch(set.meta(), json!({"metadata": {"annotations": annotations}})).await?,
                None if cx.sets.entry(&Key::of(new.meta())).is_some() => {
                    pool.stall(
                        "Conflict",
                        format!(
                            "MachineSet {} exists and is not this revision; delete it, or wait for it to go",
                            new.name_any()
                        ),
                    )
                    .await?;
                    return Ok(Next::at(runtime::now() + SignedDuration::from_secs(2)));
                }
                None => cx.sets.create(new.meta(), &new).await?,
            }
            return Ok(Next::now());
        }
    };
    let upkeep = revisions::upkeep(&deployment, &sets, &course, |set| pool.size(set));
    if upkeep.iter().any(|change| !change.is_progress) || (!upkeep.is_empty() && pool.is_report_due()) {
        // New Machines need not wait for a set to note their number.
        let is_growth = upkeep.iter().all(|change| change.is_count) && deployment.spec.pool.replicas > last_count();
        let grown = if is_growth { pool.run(&course).await.map(drop) } else { Ok(()) };
        for revisions::Upkeep { set, patch, .. } in upkeep {
            match patch {
                Some(patch) => cx.sets.patch(set.meta(), patch).await?,
                None => cx.sets.delete(set.meta()).await?,
            }
        }
        return grown.map(|()| Next::now());
    }
    let next = pool.run(&course).await?;
    Ok(if upkeep.is_empty() {
        next
    } else {
        Next { at: next.at.into_iter().chain([pool.now + report::PROGRESS]).min(), ..next }
    })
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
        let metadata = json!({"ownerReferences": [deployment.controller_owner_ref(&())], "finalizers": finalizers(set.meta(), keys::FINALIZER, false)});
        cx.sets.patch(set.meta(), json!({"metadata": metadata})).await?;
    }
    Ok(!orphans.is_empty())
}

impl Course<'_> {
    fn verdict(&self, own: impl FnOnce() -> Verdict) -> Verdict {
        self.verdict.clone().unwrap_or_else(own)
    }
}
