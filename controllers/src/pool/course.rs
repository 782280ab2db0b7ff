//! Decides which revision a deployment is heading for, how fast, and whether its rollout has failed.

use std::sync::Arc;

use drover_api::{
    Budget, Forbidden, Machine, MachineDeployment, MachineSet, OnFailure, RevisionRecord, Role, SignedDuration, Span,
    Timestamp, Verdict, Version, Waited, Wanted, keys,
};
use kube::ResourceExt;

use super::{
    member::{Goal, Health, Measured, Member, Updating},
    ownership,
    plan::Mode,
    status,
};
use crate::runtime::Entry;

pub struct Facts<'a> {
    pub now: Timestamp,
    pub deployment: &'a MachineDeployment,
    pub sets: &'a [Arc<MachineSet>],
    pub machines: &'a [Entry<Machine>],
    pub measure: &'a (dyn Fn(&Goal) -> Measured + Sync),
    pub cluster: ClusterFacts,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ClusterFacts {
    /// The control plane's version, as last seen.
    pub version: Option<Version>,
    /// It has answered before and does not now, so nobody can tell whether a Machine is healthy.
    pub is_silent: bool,
    pub oldest_worker: Option<Version>,
}

/// The furthest step that a rollout has reached, and when.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    step: usize,
    since: Timestamp,
}

impl Progress {
    /// Each Machine is two steps: it is tried, and it becomes available. Scaling a rollout that is stuck takes neither.
    fn after(known: Option<Self>, members: &[Member], now: Timestamp) -> Self {
        let done = members.iter().filter(|member| member.is_available() && member.needs.is_none()).count();
        let is_trying = members.iter().any(|member| member.is_trial && !member.leaving && !member.is_available());
        let step = 2 * done + usize::from(is_trying);
        known.filter(|known| known.step >= step).unwrap_or(Self { step, since: now })
    }
}

pub enum Decision<'a> {
    /// Makes this the newest revision, creating its set if there is none.
    Begin(Option<&'a MachineSet>, RevisionRecord),
    Note(&'a MachineSet, RevisionRecord),
    Follow(Course<'a>),
}

pub struct Course<'a> {
    pub goal: &'a MachineSet,
    pub fallback: Option<&'a MachineSet>,
    pub mode: Mode,
    pub budget: Budget,
    /// Measured against the goal.
    pub members: Vec<Member>,
    /// Measured against the deployment's template, where that is not the goal.
    pub against_template: Option<Vec<Member>>,
    /// Not even what applies live may be passed on.
    pub is_frozen: bool,
    /// What to report instead of the Machines' own state.
    pub verdict: Option<Verdict>,
    pub again: Option<Timestamp>,
}

impl<'a> Facts<'a> {
    pub fn template_goal(&self) -> Goal<'a> {
        let pool = &self.deployment.spec.pool;
        Goal {
            wanted: Wanted::new(&pool.template.spec, &pool.failure_domains, self.cluster.version),
            set: self.sets.iter().map(Arc::as_ref).find(|set| set.is_revision_of(self.deployment, self.now)),
            restart_after: self.deployment.restart_due(self.now),
            retry: keys::annotation(&self.deployment.metadata, keys::RETRY),
            min_ready: pool.min_ready.0,
        }
    }

    fn measure(&self, set: &'a MachineSet) -> Measured {
        let wanted = Wanted::new(&set.spec.pool.template.spec, &set.spec.pool.failure_domains, self.cluster.version);
        (self.measure)(&Goal {
            wanted,
            set: Some(set),
            restart_after: set.record().restart_after,
            ..self.template_goal()
        })
    }

    /// The skew rules that hold even where there is no Machine to change.
    pub fn skew(&self, newest: Option<&MachineSet>) -> Option<Forbidden> {
        let config = &self.deployment.spec.pool.template.spec;
        let from = Some(newest?.spec.pool.template.spec.version).filter(|from| *from != config.version)?;
        let why = match config.role {
            Role::Worker => config.version.skew_error(self.cluster.version?)?,
            Role::ControlPlane => format!(
                "it would leave workers behind, whose {}",
                self.cluster.oldest_worker?.skew_error(config.version)?
            ),
        };
        Some(Forbidden { reason: "VersionSkew", message: format!("version: {from} → {}: {why}", config.version) })
    }

    /// Keeps the count at `newest`, and passes nothing of the template on. `members` are measured against that template.
    fn frozen(&self, newest: &'a MachineSet, members: Vec<Member>) -> Course<'a> {
        let course = self.course(newest, self.measure(newest).0, Mode::Hold);
        Course { against_template: Some(members), is_frozen: true, ..course }
    }

    fn course(&self, goal: &'a MachineSet, members: Vec<Member>, mode: Mode) -> Course<'a> {
        let (spec, in_place) = (&self.deployment.spec, super::member::roll_in_place(&members));
        Course {
            goal,
            fallback: last_good(self.sets).filter(|good| good.metadata.uid != goal.metadata.uid && !goal.record().good),
            mode: if self.cluster.is_silent { Mode::Hold } else { mode },
            budget: spec.rollout.budget(spec.pool.replicas.unwrap_or_default() as usize, in_place),
            members,
            against_template: None,
            is_frozen: false,
            verdict: None,
            again: spec.rollout.restart_after.as_ref().map(|time| time.0).filter(|time| *time > self.now),
        }
    }
}

pub fn last_good(sets: &[Arc<MachineSet>]) -> Option<&MachineSet> {
    sets.iter().map(Arc::as_ref).filter(|set| set.record().good).max_by_key(|set| set.revision())
}

/// The course that only keeps the count, if there is a revision to keep it with.
pub fn hold<'a>(facts: &Facts<'a>) -> Option<Course<'a>> {
    let newest = facts.sets.iter().map(Arc::as_ref).max_by_key(|set| set.revision())?;
    Some(facts.frozen(newest, (facts.measure)(&facts.template_goal()).0))
}

pub fn decide<'a>(facts: &Facts<'a>, progress: &mut Option<Progress>) -> Decision<'a> {
    let (rollout, template) = (&facts.deployment.spec.rollout, facts.template_goal());
    let fresh = ownership::plan::first_record(facts.deployment, facts.now);
    let Some(newest) = facts.sets.iter().map(Arc::as_ref).max_by_key(|set| set.revision()) else {
        return Decision::Begin(None, fresh);
    };
    let (members, forbidden) = (facts.measure)(&template);

    let held = match forbidden.or_else(|| facts.skew(Some(newest))) {
        Some(Forbidden { reason, message }) => {
            Some(Verdict::stalled(reason, format!("{message}. No Machine is being changed")))
        }
        None => rollout
            .paused
            .then(|| Verdict::working("Paused", "changes are held back; go on with `drover rollout resume`")),
    };
    if let Some(verdict) = held {
        *progress = None;
        let is_idle = rollout.paused && template.set.is_some() && members.iter().all(|member| member.needs.is_none());
        return Decision::Follow(Course { verdict: (!is_idle).then_some(verdict), ..facts.frozen(newest, members) });
    }
    let Some(current) = template.set.filter(|set| set.metadata.uid == newest.metadata.uid) else {
        *progress = None;
        // Going back to the last good revision must not make an older one the last.
        let good =
            last_good(facts.sets).zip(template.set).is_some_and(|(good, set)| good.metadata.uid == set.metadata.uid);
        return Decision::Begin(template.set, RevisionRecord { good, ..fresh });
    };
    let record = current.record();
    match &record.failure {
        _ if record.retry != fresh.retry => {
            *progress = None;
            Decision::Note(current, RevisionRecord { failure: None, waited: None, retry: fresh.retry, ..record })
        }
        Some(failure) => Decision::Follow(after_failure(facts, current, members, failure)),
        None if record.good => Decision::Follow(facts.course(current, members, Mode::Roll)),
        None => roll_out(facts, facts.course(current, members, Mode::Roll), progress),
    }
}

fn roll_out<'a>(facts: &Facts<'a>, mut course: Course<'a>, progress: &mut Option<Progress>) -> Decision<'a> {
    let (spec, now, members, record) = (&facts.deployment.spec, facts.now, &course.members, course.goal.record());
    let left = members
        .iter()
        .filter(|member| member.is_outdated() || (member.is_trial && !member.leaving && !member.is_available()))
        .count();
    let works = members.iter().any(|member| member.is_available() && member.needs.is_none());
    let is_first = course.fallback.is_none() && !members.iter().any(Member::is_outdated);
    if works
        && (is_first
            || (left == 0
                && members.iter().filter(|member| !member.leaving).count() as u32
                    >= spec.pool.replicas.unwrap_or_default()))
    {
        return Decision::Note(course.goal, RevisionRecord { good: true, waited: None, ..record });
    }
    // A first revision has nothing to protect, and nothing to go back to.
    if is_first || facts.cluster.is_silent || members.is_empty() {
        *progress = None;
        return Decision::Follow(course);
    }

    let canary = spec.rollout.canary.0;
    let in_canary = canary.is_positive()
        && !record.canary_passed
        && members.iter().any(|member| member.is_outdated() && !member.leaving && !member.is_worthless());
    let proofs =
        members.iter().filter(|member| in_canary && member.is_trial && member.needs.is_none() && !member.leaving);
    // A condition's time is cut to the second.
    let proven_at =
        proofs.filter_map(|member| member.ready_since).min().map(|since| since + canary + SignedDuration::from_secs(1));
    if proven_at.is_some_and(|at| now >= at) {
        *progress = None;
        return Decision::Note(course.goal, RevisionRecord { canary_passed: true, waited: None, ..record });
    }

    let stored = record.waited.map(|waited| Progress { step: waited.step, since: now - waited.time.0 });
    let Progress { step, since } = *progress.insert(Progress::after(progress.or(stored), members, now));
    let due =
        since + spec.rollout.deadline().0 + spec.pool.min_ready.0 + if in_canary { canary } else { Default::default() };
    let culprit = |wanted: &dyn Fn(&Member) -> bool| {
        let roster: Vec<_> = facts.machines.iter().zip(members).filter(|(_, member)| wanted(member)).collect();
        status::blocker(&roster, true).map(|verdict| verdict.message)
    };
    let overdue = || {
        let cause = culprit(&|member| member.is_trial).or_else(|| culprit(&|_| true));
        format!(
            "it made no progress for {}{}",
            spec.rollout.deadline(),
            cause.map(|cause| format!("; {cause}")).unwrap_or_default()
        )
    };
    let failure =
        culprit(&|member| !member.leaving && (member.update == Updating::Failed || member.health == Health::Doomed));
    if let Some(failure) = failure.or_else(|| (now >= due && left > 0).then(overdue)) {
        return Decision::Note(course.goal, RevisionRecord { failure: Some(failure), ..record });
    }

    // The wait is stored each tenth of the deadline, so that a restart of the manager loses little of it.
    let noted = record.waited.filter(|waited| waited.step == step).map(|waited| waited.time.0).unwrap_or_default();
    let next_note = since + noted + (spec.rollout.deadline().0 / 10).max(SignedDuration::from_secs(1));
    let notes_wait = left > 0 && proven_at.is_none();
    if notes_wait && now >= next_note {
        let time = Span(SignedDuration::from_secs(now.duration_since(since).as_secs()));
        return Decision::Note(course.goal, RevisionRecord { waited: Some(Waited { step, time }), ..record });
    }

    let deadlines = [course.again, proven_at, (due > now).then_some(due), notes_wait.then_some(next_note)];
    course.again = deadlines.into_iter().flatten().min();
    if in_canary && course.mode == Mode::Roll {
        course.mode = Mode::Canary;
        let waiting = |at: Timestamp| {
            format!("the first new Machine is Ready; the rest follow if it still is at {}", at.strftime("%FT%TZ"))
        };
        course.verdict = proven_at.map(|at| Verdict::working("Canary", waiting(at)));
    }
    Decision::Follow(course)
}

fn after_failure<'a>(facts: &Facts<'a>, failed: &'a MachineSet, members: Vec<Member>, failure: &str) -> Course<'a> {
    let name = facts.deployment.name_any();
    let what = format!("revision {} failed: {failure}", failed.revision());
    let next = format!("Mend the template, or run `drover rollout undo|resume machinedeployment/{name}`");
    let mut why_not = String::new();
    if facts.deployment.spec.rollout.on_failure == OnFailure::Rollback {
        match last_good(facts.sets).map(|good| (good, facts.measure(good))) {
            Some((good, (back, None))) => {
                let wanted = facts.deployment.spec.pool.replicas.unwrap_or_default() as usize;
                let is_back =
                    back.len() == wanted && back.iter().all(|member| member.needs.is_none() && !member.leaving);
                let verdict = if is_back {
                    Verdict::stalled(
                        "RolledBack",
                        format!("{what}. All Machines are back at revision {}. {next}", good.revision()),
                    )
                } else {
                    Verdict::working("RollingBack", format!("{what}. Returning to revision {}", good.revision()))
                };
                return Course {
                    against_template: Some(members),
                    verdict: Some(verdict),
                    ..facts.course(good, back, Mode::Roll)
                };
            }
            Some((_, (_, Some(forbidden)))) => why_not = format!(" It cannot be rolled back: {}.", forbidden.message),
            None => why_not = " There is no good revision to roll back to.".into(),
        }
    }
    Course {
        verdict: Some(Verdict::stalled("RolloutHalted", format!("{what}.{why_not} {next}"))),
        ..facts.course(failed, members, Mode::Hold)
    }
}
