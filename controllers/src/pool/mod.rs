//! The MachineDeployment and MachineSet controllers.
//!
//! One planner sees all the Machines of a pool, so two controllers never race over one. A deployment's pool spans
//! its sets; a set without a parent is a pool of one revision.
//!
//! ```text
//! observe ─▶ ownership ─▶ course (which revision, how fast) ─▶ plan (which Machines) ─▶ writes ─▶ report
//! ```

mod autoscaler;
pub mod capacity;
mod course;
mod kind;
mod member;
mod observe;
mod ownership;
mod plan;
pub mod preview;
#[cfg(test)]
mod properties;
mod recall;
mod report;
mod restore;
mod revisions;
mod run;
mod status;
mod tally;
mod template;
mod writes;

use std::sync::Arc;

use course::{Course, Decision, Facts};
use drover_api::{
    Budget, FailedRollout, MachineDeployment, MachineSet, RevisionRecord, SignedDuration, Verdict, keys, stored,
};
use kind::PoolKind;
use kube::{Resource, ResourceExt};
pub use observe::Memory;
use observe::Pool;
pub use ownership::{is_abandoned, orphan};
use plan::Mode;
use serde_json::json;

use crate::{
    context::Context,
    group,
    runtime::{Error, Key, Next, Result, keep_earliest},
};

/// How often a pool that waits for a restore looks at the Nodes again.
const RESTORE_RECHECK: SignedDuration = SignedDuration::from_secs(5);

pub async fn reconcile_set(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some(set) = cx.sets.get(&key) else { return Ok(Next::default()) };
    if !ownership::is_lone(&cx, &set).await? {
        return Ok(Next::default());
    }
    let last_count = || {
        let own = group::owner(Some(key.namespace()), set.meta().uid.as_deref());
        let staying = cx.machines.find_in(&own, |machine| machine.deletion_timestamp.is_none()).len() as u32;
        (staying > 0 || set.status.is_some()).then_some(staying)
    };
    let Some(pool) = Pool::open(&cx, set.as_ref(), vec![set.clone()]).await? else {
        return set.tend_while_paused(&cx, last_count).await;
    };
    if pool.recover().await? {
        return Ok(Next::now());
    }
    if let Some(next) = pool.prepare(last_count).await? {
        return Ok(next);
    }
    // Like a ReplicaSet, it applies a new template to new Machines only. Only a repair takes one that serves.
    let members = pool.members(Some(&set));
    let budget = if members.iter().any(|member| member.is_condemned && !member.leaving) {
        Budget { surge: 1, unavailable: 0 }
    } else {
        Budget { surge: usize::from(u16::MAX), unavailable: usize::MAX }
    };
    let (fallback, against_template, is_frozen, verdict, again) = Default::default();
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
    let last_count = || ownership::last_count(&cx, &deployment);
    let Some(pool) = Pool::open(&cx, deployment.as_ref(), entries.iter().flatten().cloned().collect()).await? else {
        return deployment.tend_while_paused(&cx, last_count).await;
    };
    if let Some(Err(unreadable)) = entries.iter().find(|entry| entry.is_err()) {
        let name = unreadable.metadata.name.as_deref().unwrap_or_default();
        return pool
            .stall("Unreadable", format!("MachineSet {name} cannot be read: {unreadable}; mend it with kubectl edit"))
            .await;
    }
    if pool.recover().await? {
        return Ok(Next::now());
    }
    if let Some(next) = pool.prepare(last_count).await? {
        return Ok(next);
    }
    if let Some(next) = pool.remove_marked_extras().await? {
        return Ok(next);
    }
    pool.steer().await
}

impl<P: PoolKind> Pool<'_, P> {
    /// The steps that come before any planning. `None` once the pool is ready for that.
    async fn prepare(&self, last_count: impl FnOnce() -> Option<u32>) -> Result<Option<Next>> {
        if let Some(verdict) = self.awaited() {
            self.report(&self.members(None), &verdict).await?;
            return Ok(Some(Next::at(self.now + RESTORE_RECHECK)));
        }
        if self.object.meta().deletion_timestamp.is_some() && self.kept_because().is_none() {
            return self.wind_up().await.map(Some);
        }
        match self.object.completion(last_count) {
            Some(patch) => P::store(self.cx).patch(self.object.meta(), patch).await.map(|()| Some(Next::now())),
            None => Ok(None),
        }
    }
}

impl Pool<'_, MachineDeployment> {
    /// Records the deployment's revisions in its sets, and moves its Machines towards the right one.
    async fn steer(&self) -> Result<Next> {
        let measure = |goal: &member::Goal| self.measure(goal);
        let facts = Facts {
            now: self.now,
            deployment: self.object,
            sets: &self.sets,
            machines: &self.machines,
            measure: &measure,
            cluster: self.cluster_facts(),
        };
        let mut progress = self.remember(|memory| memory.progress);
        let decision = course::decide(&facts, &mut progress);
        self.remember(|memory| memory.progress = progress);
        let recorded = match decision {
            Decision::Follow(course) => return self.follow(&course).await,
            Decision::Note(set, record) => self.note(set, &record).await,
            Decision::Begin(set, record) => self.begin(set, &record).await,
        };
        // While the rollout cannot be recorded, scaling and replacements go on.
        if recorded.as_ref().is_err_and(Error::is_refusal)
            && let Some(course) = course::hold(&facts)
        {
            self.publish_source(&course);
            self.run(&course).await?;
        }
        recorded
    }

    async fn note(&self, set: &MachineSet, record: &RevisionRecord) -> Result<Next> {
        if let Some(failure) = &record.failure {
            tracing::warn!(revision = set.revision(), failure, "the rollout has failed");
        }
        let patch = json!({"metadata": {"annotations": {keys::RECORD: stored::write(record)}}});
        self.cx.sets.patch(set.meta(), patch).await.map(|()| Next::now())
    }

    async fn begin(&self, set: Option<&MachineSet>, record: &RevisionRecord) -> Result<Next> {
        let (sets, deployment) = (&self.cx.sets, self.object);
        let annotations = revisions::annotations(deployment, &self.sets, record);
        let new = revisions::new_set(deployment, deployment.set_name(self.now), &deployment.spec.pool, &annotations);
        match set {
            Some(set) => sets.patch(set.meta(), json!({"metadata": {"annotations": annotations}})).await?,
            None if sets.entry(&Key::of(new.meta())).is_some() => {
                let why = format!(
                    "MachineSet {} exists and is not this deployment's; wait for it to go, or change the template",
                    new.name_any()
                );
                self.stall("Conflict", why).await?;
                return Ok(Next::at(self.now + SignedDuration::from_secs(2)));
            }
            None => sets.create(new.meta(), &new).await?,
        }
        Ok(Next::now())
    }

    async fn follow(&self, course: &Course<'_>) -> Result<Next> {
        self.publish_source(course);
        let newest = self.sets.iter().max_by_key(|set| set.revision());
        let failed = newest.and_then(|set| {
            let RevisionRecord { failure, retry, .. } = set.record();
            Some(FailedRollout { set: set.name_any(), failure: failure?, retry })
        });
        if failed != self.object.failed_rollout() {
            let patch =
                json!({"metadata": {"annotations": {keys::FAILED_ROLLOUT: failed.as_ref().map(stored::write)}}});
            let written = self.cx.deployments.patch(self.object.meta(), patch).await;
            if written.as_ref().is_err_and(Error::is_refusal) {
                self.run(course).await?;
            }
            return written.map(|()| Next::now());
        }
        let upkeep = revisions::upkeep(self.object, &self.sets, course, |set| self.size(set));
        if upkeep.is_empty() {
            return self.run(course).await;
        }
        if upkeep.iter().all(|change| change.is_progress) && !self.is_report_due() {
            let mut next = self.run(course).await?;
            keep_earliest(&mut next.at, self.now + report::PROGRESS);
            return Ok(next);
        }
        // New Machines need not wait for a set to note their number.
        let noted = self.sets.iter().filter_map(|set| set.spec.pool.replicas).sum::<u32>();
        let is_growth = upkeep.iter().all(|change| change.is_count) && self.object.spec.pool.replicas > Some(noted);
        let grown = if is_growth { self.run(course).await.map(drop) } else { Ok(()) };
        for revisions::Upkeep { set, patch, .. } in upkeep {
            let written = match patch {
                Some(patch) => self.cx.sets.patch(set.meta(), patch).await,
                None => self.cx.sets.delete(set.meta()).await,
            };
            if written.as_ref().is_err_and(Error::is_refusal) && !is_growth {
                self.run(course).await?;
            }
            written?;
        }
        grown.map(|()| Next::now())
    }
}

impl Course<'_> {
    fn verdict(&self, own: impl FnOnce() -> Verdict) -> Verdict {
        self.verdict.clone().unwrap_or_else(own)
    }
}
