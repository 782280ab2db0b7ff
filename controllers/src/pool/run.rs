//! Carries out one round of a pool's plan.

use drover_api::{Role, SignedDuration, Verdict, keys};
use kube::{Resource, ResourceExt};

use super::{
    course::Course,
    kind::PoolKind,
    member::{Health, Member},
    observe::Pool,
    plan::{self, Action, Observed},
    status,
    writes::{WRITES_A_ROUND, Write},
};
use crate::{
    finalizers,
    runtime::{Key, Next, Pace, Result, keep_earliest, since},
};

const REPLACEMENTS: Pace = Pace::millis(5_000, 600_000);
/// A pool that has replaced nothing for this long starts its backoff afresh.
const CALM: SignedDuration = SignedDuration::from_mins(15);

impl<P: PoolKind> Pool<'_, P> {
    pub async fn run(&self, course: &Course<'_>) -> Result<Next> {
        let (spec, members) = (self.object.pool(), &course.members);
        let (wanted, replacements) = (spec.replicas.unwrap_or_default(), self.remember(|memory| memory.replacements));
        let mut actions = plan::plan(&Observed {
            replicas: wanted as usize,
            budget: course.budget,
            mode: course.mode,
            zones: [course.goal, course.fallback.unwrap_or(course.goal)].map(|set| &set.spec.pool.failure_domains[..]),
            order: spec.deletion.order,
            has_fallback: course.fallback.is_some(),
            one_at_a_time: spec.template.spec.role == Role::ControlPlane,
            // While a control plane is silent, its dead members are the evidence, and may be all that there is to restore.
            may_replace: replacements.is_due(self.now)
                && !(spec.template.spec.role == Role::ControlPlane && self.cluster_facts().is_silent),
            members,
        });
        if self.cluster_is_going() {
            actions.clear();
        }
        // A round takes only so many, and moves can wait.
        actions.sort_by_key(|action| matches!(action, Action::Move(_)));
        if actions
            .iter()
            .any(|action| matches!(action, Action::Delete(index) if members[*index].health == Health::Failed))
        {
            let failures = if self.now > replacements.until + CALM { 0 } else { replacements.failures };
            self.remember(|memory| {
                memory.replacements.failures = failures;
                memory.replacements.fail(self.now, REPLACEMENTS);
            });
        }
        let writes = if actions.is_empty() { self.live_writes(members) } else { self.writes(&actions, course) };
        let reported = course.against_template.as_ref().unwrap_or(members);
        let rolls = course.goal.meta().uid != self.object.meta().uid;
        let verdict = match course.verdict(|| status::verdict(wanted, &self.roster(reported, None), rolls)) {
            verdict if verdict == Verdict::ready() && !writes.is_empty() => {
                Verdict::working("RollingOut", "passing a change on to the Machines")
            }
            verdict => verdict,
        };
        let mut next = self.finish(writes, reported, &verdict).await?;
        course.again.into_iter().for_each(|again| keep_earliest(&mut next.at, again));
        for member in members.iter().filter(|member| !member.leaving) {
            match (member.health, member.ready_since) {
                (Health::Ready, Some(since)) => keep_earliest(&mut next.at, since + spec.min_ready.0),
                (Health::Failed, _) if !replacements.is_due(self.now) => {
                    keep_earliest(&mut next.at, replacements.until)
                }
                _ => {}
            }
        }
        Ok(next)
    }

    /// Deletes the Machines of a pool that is being deleted, then its sets, then lets it go.
    pub async fn wind_up(&self) -> Result<Next> {
        let meta = self.object.meta();
        if !keys::has_finalizer(meta, keys::FINALIZER) {
            return Ok(Next::default());
        }
        let orphaning = keys::has_finalizer(meta, "orphan");
        if self.machines.is_empty() || orphaning {
            for set in self.sets.iter().filter(|set| !orphaning && set.meta().deletion_timestamp.is_none()) {
                self.cx.sets.delete(set.meta()).await?;
                finalizers::name_others(&self.cx.sets, &Key::of(set.meta())).await?;
            }
            return finalizers::release(P::store(self.cx), meta).await.map(|()| Next::default());
        }
        // The garbage collector may have orphaned a set, and lifted its own finalizer, before our watch of the sets has told.
        for set in self.sets.iter().filter(|set| self.size(set).0 > 0) {
            let key = Key::of(set.meta());
            self.cx.sets.refresh(&key).await?;
            if self.cx.sets.get(&key).is_none_or(|now| now.owner_references() != set.owner_references()) {
                return Ok(Next::now());
            }
        }
        let members = self.members(None);
        let roster = self.roster(&members, None);
        let doomed = roster.iter().filter(|(_, member)| !member.leaving && !member.untouchable);
        let writes = doomed.map(|(entry, _)| Write::Delete(entry)).take(WRITES_A_ROUND).collect();
        self.finish(writes, &members, &status::verdict(0, &roster, false)).await
    }

    /// Why a pool that has been deleted goes on as before, if it does.
    pub fn kept_because(&self) -> Option<Verdict> {
        let (meta, spec) = (self.object.meta(), self.object.pool());
        let is_deleted = meta.deletion_timestamp.is_some()
            && keys::has_finalizer(meta, keys::FINALIZER)
            && !keys::has_finalizer(meta, "orphan");
        let cluster = self.cluster.as_ref().filter(|cluster| is_deleted && !cluster.is_going())?;
        if !self.machines.iter().flatten().any(|machine| machine.vm_id().is_some()) {
            return None;
        }
        let name = &spec.cluster_name;
        if spec.template.spec.role == Role::ControlPlane {
            let why = format!("it keeps its Machines for as long as Cluster {name} lives; delete the Cluster");
            let is_needed = cluster.record().initialized && cluster.spec.existing.is_none();
            return is_needed.then(|| Verdict::stalled("ClusterNeedsControlPlane", why));
        }
        let why = format!(
            "it has been deleted, but keeps running, since Cluster {name} is protected. Scale it to zero to let it go. \
             To keep it, remove its finalizer and apply it again"
        );
        (cluster.is_protected() && spec.replicas != Some(0)).then(|| Verdict::stalled("DeletionProtected", why))
    }

    pub async fn stall(&self, reason: &str, why: String) -> Result<Next> {
        self.report(&self.members(None), &Verdict::stalled(reason, why)).await
    }

    async fn finish(&self, writes: Vec<Write<'_>>, members: &[Member], verdict: &Verdict) -> Result<Next> {
        let scan = since(self.now);
        if writes.is_empty() {
            self.set_growing(false);
            return Ok(self.report(members, verdict).await?.after_scan(scan));
        }
        let creates = writes.iter().any(|write| matches!(write, Write::Create(_)));
        let is_last_round = writes.len() < WRITES_A_ROUND;
        self.set_growing(creates);
        let result = self.write(writes).await;
        if is_last_round || result.is_err() {
            self.set_growing(false);
        }
        match result {
            // The next round has the sets' counts after these writes.
            Ok(()) if is_last_round => self.report_with(&[], members, verdict).await.map(|_| Next::now()),
            Ok(()) => self.report(members, verdict).await.map(|_| Next::now()),
            Err(error) if error.is_refusal() => self.report(members, verdict).await.and(Err(error)),
            Err(error) => Err(error),
        }
    }

    fn set_growing(&self, growing: bool) {
        let (Some(site), key) = (&self.site, Key::of(self.object.meta())) else { return };
        if growing {
            site.growing.lock().insert(key);
        } else if site.growing.lock().remove(&key) {
            self.cx.queues.launch.wake(&site.key);
        }
    }
}
