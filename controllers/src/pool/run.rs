//! Observes one pool, and carries out its plan.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use drover_api::{
    Cluster, Machine, MachineSet, PoolStatus, Role, SignedDuration, Timestamp, Verdict, Wanted, keys, names,
};
use futures::{
    StreamExt,
    future::{OptionFuture, join_all},
    stream,
};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    course::{ClusterFacts, Course, Progress},
    kind::PoolKind,
    member::{Goal, Health, Measured, Member},
    plan::{self, Action, Observed, Source},
    preview::oldest_worker,
    recall::Recall,
    status,
    template::{Origin, Stamp},
};
use crate::{
    context::{Context, group},
    runtime::{self, Backoff, Entry, Key, Next, Pace, Result, entry_meta, keep_earliest, last_editor, since},
    site::Site,
    workload::Link,
};

/// A long scale-up looks again this often, so that an edit made meanwhile is obeyed.
const WRITES_A_ROUND: usize = 250;
const WRITES_AT_ONCE: usize = 16;
/// Counts that are merely moving are written at most this often.
pub const PROGRESS: SignedDuration = SignedDuration::from_secs(1);
const REPLACEMENTS: Pace = Pace::millis(5_000, 600_000);
/// A pool that has replaced nothing for this long starts its backoff afresh.
const CALM: SignedDuration = SignedDuration::from_mins(15);

#[derive(Default)]
pub struct Memory {
    recall: Recall,
    replacements: Backoff,
    reported: Timestamp,
    pub progress: Option<Progress>,
}

pub struct Pool<'a, P> {
    cx: &'a Context,
    object: &'a P,
    site: Option<Arc<Site>>,
    cluster: Option<Arc<Cluster>>,
    link: Link,
    sets: Vec<Arc<MachineSet>>,
    pub machines: Vec<Entry<Machine>>,
    /// For each set, where its Machines are among them.
    places: Vec<Range<usize>>,
    memory: Arc<Mutex<Memory>>,
    pub now: Timestamp,
}

enum Write<'a> {
    Create(Box<Machine>),
    Patch(&'a Machine, Value),
    Delete(&'a Entry<Machine>),
}

impl<'a, P: PoolKind> Pool<'a, P> {
    /// `None` if the pool must be left alone.
    pub async fn open(cx: &'a Context, object: &'a P, sets: Vec<Arc<MachineSet>>) -> Result<Option<Self>> {
        cx.machines.settle().await?;
        let (spec, now) = (object.pool(), runtime::now());
        let cluster_key = Key::beside(object.meta(), &spec.cluster_name);
        let (cluster, site) = cx.cluster(&cluster_key).unzip();
        let unreadable = cluster.is_none() && cx.clusters.entry(&cluster_key).is_some();
        if unreadable
            || keys::is_marked(object.meta(), keys::PAUSED)
            || cluster.as_ref().is_some_and(|cluster| cluster.is_paused())
        {
            // The time that it is left alone is not held against its rollout.
            cx.pools.lock().remove(object.meta().uid.as_deref().unwrap_or_default());
            return Ok(None);
        }
        let (mut machines, mut places) = (Vec::new(), Vec::new());
        for set in &sets {
            let start = machines.len();
            machines.extend(
                cx.machines.entries_in(&group::owner(Some(cluster_key.namespace()), set.meta().uid.as_deref())),
            );
            places.push(start..machines.len());
        }
        let link = site.as_ref().map(|site| site.link()).unwrap_or_default();
        // The Machines' health is about to be known again.
        if matches!(link, Link::Connecting) && cluster.as_ref().is_some_and(|cluster| cluster.record().initialized) {
            return Ok(None);
        }
        let is_first_look = !cx.pools.lock().contains_key(object.meta().uid.as_deref().unwrap_or_default());
        if is_first_look && object.pool_status().is_some_and(|status| status.replicas as usize > machines.len()) {
            object.await_machines(cx).await?;
            // What was gathered above may be older than the stores are now.
            cx.pools.lock().entry(object.uid().unwrap_or_default()).or_default();
            let queue = if sets.iter().any(|set| set.meta().uid == object.meta().uid) {
                &cx.queues.set
            } else {
                &cx.queues.deployment
            };
            queue.wake(&Key::of(object.meta()));
            return Ok(None);
        }
        let memory = cx.pools.lock().entry(object.uid().unwrap_or_default()).or_default().clone();
        Ok(Some(Self { cx, object, site, cluster, link, sets, machines, places, memory, now }))
    }

    fn cluster_is_going(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.is_going())
    }

    pub fn cluster_facts(&self) -> ClusterFacts {
        let workers = self.site.iter().filter(|_| self.object.pool().template.spec.role == Role::ControlPlane);
        let workers: Vec<_> = workers.flat_map(|site| self.cx.machines.all_in(&group::workers(&site.key))).collect();
        let last_seen = self.cluster.as_ref().and_then(|cluster| cluster.status.as_ref()?.version);
        ClusterFacts {
            version: self.link.workload().map(|workload| workload.version).or(last_seen),
            is_silent: matches!(self.link, Link::Down(_))
                && self.cluster.as_ref().is_some_and(|cluster| cluster.record().initialized),
            oldest_worker: oldest_worker(workers.iter().map(Arc::as_ref)),
        }
    }

    pub fn measure(&self, goal: &Goal) -> Measured {
        let losses = self.link.workload().map(|workload| workload.losses.load(SeqCst));
        self.memory.lock().recall.measure(
            goal,
            &self.machines,
            &|machine| self.node_is_ready(machine),
            losses,
            self.now,
        )
    }

    fn node_is_ready(&self, machine: &Machine) -> Option<bool> {
        let Link::Up(workload) = &self.link else { return None };
        Some(
            machine
                .vm_id()
                .and_then(names::vm_identity)
                .and_then(|vm| workload.node(&vm))
                .is_some_and(|node| node.is_ready),
        )
    }

    /// The Machines, measured against the pool's own template.
    pub fn members(&self, set: Option<&MachineSet>) -> Vec<Member> {
        let spec = self.object.pool();
        let wanted = Wanted::new(&spec.template.spec, &spec.failure_domains, None);
        let goal = Goal { wanted, set, restart_after: None, retry: self.origin().retry, min_ready: spec.min_ready.0 };
        self.measure(&goal).0
    }

    /// How many of a set's Machines stay, and how many it has.
    pub fn size(&self, set: &MachineSet) -> (u32, u32) {
        let own = self.machines[self.place(set)].iter().map(entry_meta);
        own.fold((0, 0), |(staying, all), meta| (staying + u32::from(meta.deletion_timestamp.is_none()), all + 1))
    }

    fn place(&self, set: &MachineSet) -> Range<usize> {
        let index = self.sets.iter().position(|own| own.meta().uid == set.meta().uid);
        index.map_or(0..0, |index| self.places[index].clone())
    }

    fn roster<'m>(&'m self, members: &'m [Member], set: Option<&MachineSet>) -> Vec<(&'m Entry<Machine>, &'m Member)> {
        let place = set.map_or(0..members.len(), |set| self.place(set));
        self.machines[place.clone()].iter().zip(&members[place]).collect()
    }

    fn origin(&self) -> Origin<'_> {
        Origin {
            requested_by: last_editor(self.object.meta()),
            retry: keys::annotation(self.object.meta(), keys::RETRY),
        }
    }

    pub fn remember<T>(&self, edit: impl FnOnce(&mut Memory) -> T) -> T {
        edit(&mut self.memory.lock())
    }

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

    fn writes(&self, actions: &[Action], course: &Course) -> Vec<Write<'_>> {
        let mut sources =
            [course.goal, course.fallback.unwrap_or(course.goal)].map(|set| (Stamp::of(set), self.free_names(set)));
        let origin = self.origin();
        let write = |action: &Action| {
            let machine = |index: &usize| self.machines[*index].as_deref().ok();
            Some(match action {
                Action::Create(source, zone) => {
                    let (stamp, names) = &mut sources[usize::from(*source == Source::LastGood)];
                    Write::Create(Box::new(stamp.machine(
                        names.next()?,
                        zone.clone(),
                        &origin,
                        *source == Source::Spare,
                    )))
                }
                Action::Delete(index) => Write::Delete(&self.machines[*index]),
                Action::Move(index) => Write::Patch(machine(index)?, sources[0].0.move_patch(machine(index)?, None)),
                Action::Update(index) => {
                    Write::Patch(machine(index)?, sources[0].0.move_patch(machine(index)?, Some(&origin)))
                }
            })
        };
        actions.iter().take(WRITES_A_ROUND).filter_map(write).collect()
    }

    /// These wait until the membership is right, so that no Machine is written twice in a round.
    fn live_writes<'m>(&'m self, members: &'m [Member]) -> Vec<Write<'m>> {
        let is_over = members.iter().all(|member| member.needs.is_none() && member.is_available());
        let mut writes = Vec::new();
        for set in &self.sets {
            let stamp = Stamp::of(set);
            // A hook that its controller has just removed from a busy Machine must not be put back.
            let open = self.roster(members, Some(set)).into_iter().filter(|(_, member)| {
                (member.spare || !member.is_stamped)
                    && !(member.leaving || member.untouchable || member.is_busy() || member.has_failed())
            });
            let patches = open.filter_map(|(entry, member)| {
                let machine = entry.as_deref().ok()?;
                // A spare that has taken a lost Machine's place is a spare no more.
                let promotion =
                    || (member.spare && is_over).then(|| json!({"metadata": {"annotations": {keys::SPARE: null}}}));
                Some(Write::Patch(machine, stamp.live_patch(machine).or_else(promotion)?))
            });
            writes.extend(patches.take(WRITES_A_ROUND));
        }
        writes
    }

    /// The names follow from the pool's resource version, which moves only after a round's creates are answered.
    /// So a round that is cut short is repeated under the same names, and a create that lands late is not doubled.
    fn free_names(&self, set: &MachineSet) -> impl Iterator<Item = String> {
        let (meta, parent) = (self.object.meta(), set.name_any());
        let salt = [&meta.uid, &meta.resource_version].map(|part| part.as_deref().unwrap_or_default());
        let names = (0_u64..)
            .map(move |serial| names::child(&parent, &names::digest(&[salt[0], salt[1], &serial.to_string()], 5)));
        let mut handed_out = std::collections::HashSet::new();
        names.filter(move |name| {
            self.cx.machines.entry(&Key::beside(meta, name)).is_none() && handed_out.insert(name.clone())
        })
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
            }
            return P::store(self.cx).release(meta).await.map(|()| Next::default());
        }
        let spec = self.object.pool();
        if spec.template.spec.role == Role::ControlPlane && self.holds_cluster() {
            let why =
                format!("it keeps its Machines for as long as Cluster {} lives; delete the Cluster", spec.cluster_name);
            return self.stall("ClusterNeedsControlPlane", why).await;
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

    fn holds_cluster(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.record().initialized && cluster.spec.existing.is_none())
            && !self.cluster_is_going()
            && self.machines.iter().flatten().any(|machine| machine.vm_id().is_some())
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
        let (creates, is_last_round) = (matches!(writes.last(), Some(Write::Create(_))), writes.len() < WRITES_A_ROUND);
        self.set_growing(creates);
        let result = self.write(writes).await;
        if is_last_round || result.is_err() {
            self.set_growing(false);
        }
        match result {
            // The next round has the sets' counts after these writes.
            Ok(()) if is_last_round => self.report_with(&[], members, verdict).await.map(|_| Next::now()),
            Ok(()) => self.report(members, verdict).await.map(|_| Next::now()),
            Err(error) if error.passes() => Err(error),
            Err(error) => {
                // The server's message names the Machine, which differs each time.
                let known = self.object.pool_status().and_then(|status| Verdict::read(&status.conditions));
                let known = known.filter(|verdict| verdict.reason == "Refused");
                self.report(
                    members,
                    &known.unwrap_or_else(|| {
                        Verdict::stalled("Refused", format!("the API server refused a Machine: {error}"))
                    }),
                )
                .await?;
                Err(error)
            }
        }
    }

    async fn write(&self, writes: Vec<Write<'_>>) -> Result<()> {
        let machines = &self.cx.machines;
        let write = async |write: Write<'_>| match write {
            Write::Create(machine) => machines.create(machine.meta(), &machine).await,
            Write::Patch(machine, patch) => machines.patch(machine.meta(), patch).await,
            Write::Delete(entry) => machines.delete(entry_meta(entry)).await,
        };
        // After a failure no more are begun, but those in flight are seen to their end, so that the store learns of them.
        let failure = Mutex::new(None);
        let attempts: Vec<_> = writes
            .into_iter()
            .map(|next| async {
                if failure.lock().is_none()
                    && let Err(error) = write(next).await
                {
                    failure.lock().get_or_insert(error);
                }
            })
            .collect();
        stream::iter(attempts).buffer_unordered(WRITES_AT_ONCE).count().await;
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn set_growing(&self, growing: bool) {
        let (Some(site), key) = (&self.site, Key::of(self.object.meta())) else { return };
        if growing {
            site.growing.lock().insert(key);
        } else if site.growing.lock().remove(&key) {
            self.cx.queues.launch.wake(&site.key);
        }
    }

    async fn report(&self, members: &[Member], verdict: &Verdict) -> Result<Next> {
        self.report_with(&self.sets, members, verdict).await
    }

    /// Writes the statuses that differ: news at once, and mere progress now and then.
    async fn report_with(&self, sets: &[Arc<MachineSet>], members: &[Member], verdict: &Verdict) -> Result<Next> {
        let (meta, before) = (self.object.meta(), self.object.pool_status());
        let newest = self.sets.iter().max_by_key(|set| set.revision());
        let newer_image = self.site.as_ref().zip(newest).and_then(|(site, set)| crate::launch::newer_image(site, set));
        let mut own = status::status(meta, self.object.pool(), before, &self.roster(members, None), verdict, self.now);
        own.newer_image = newer_image.unwrap_or_else(|| before?.newer_image.clone());
        let children =
            sets.iter().filter(|set| set.meta().uid != meta.uid).map(|set| (set, self.set_status(set, members)));
        let children: Vec<_> = children.filter(|(set, status)| set.status.as_ref() != Some(status)).collect();
        if children.is_empty() && before == Some(&own) {
            return Ok(Next::default());
        }
        let due = self.remember(|memory| memory.reported) + PROGRESS;
        if runtime::now() < due && !status::is_news(before, &own) {
            return Ok(Next::at(due));
        }
        self.remember(|memory| memory.reported = runtime::now());
        let of_sets = join_all(children.iter().map(|(set, status)| self.cx.sets.set_status(set.meta(), status)));
        let of_pool = OptionFuture::from((before != Some(&own)).then(|| P::store(self.cx).set_status(meta, &own)));
        let (of_sets, of_pool) = tokio::join!(of_sets, of_pool);
        of_sets.into_iter().chain(of_pool).collect::<Result<()>>().map(|()| Next::default())
    }

    pub fn is_report_due(&self) -> bool {
        self.now >= self.remember(|memory| memory.reported) + PROGRESS
    }

    fn set_status(&self, set: &MachineSet, members: &[Member]) -> PoolStatus {
        let roster = &self.roster(members, Some(set));
        let verdict = status::verdict(set.spec.pool.replicas.unwrap_or_default(), roster, false);
        status::status(set.meta(), &set.spec.pool, set.status.as_ref(), roster, &verdict, self.now)
    }
}
