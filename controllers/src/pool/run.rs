//! Observes one pool, and carries out its plan.

use std::{sync::Arc, time::Instant};

use drover_api::{Fingerprint, Machine, MachineSet, PoolStatus, Role, SignedDuration, Timestamp, Verdict, keys, names};
use futures::{StreamExt, stream};
use kube::{Resource, ResourceExt};
use serde_json::Value;

use super::{
    kind::PoolKind,
    member::{Health, Member},
    plan::{self, Action, Observed},
    status::{self, Roster},
    template::Stamp,
};
use crate::{
    context::{Context, group},
    runtime::{Backoff, Entry, Key, Next, Pace, Result, entry_meta, keep_earliest, last_editor},
    site::Site,
};

/// A long scale-up looks again this often, so that an edit made meanwhile is obeyed.
const WRITES_A_ROUND: usize = 250;
const WRITES_AT_ONCE: usize = 16;
/// Counts that are merely moving are written at most this often.
const PROGRESS: SignedDuration = SignedDuration::from_secs(1);
const REPLACEMENTS: Pace = Pace::millis(5_000, 600_000);
/// A pool that has replaced nothing for this long starts its backoff afresh.
const CALM: SignedDuration = SignedDuration::from_mins(15);

#[derive(Clone, Copy, Default)]
pub struct Memory {
    replacements: Backoff,
    reported: Timestamp,
}

pub struct Pool<'a, P> {
    cx: &'a Context,
    object: &'a P,
    site: Option<Arc<Site>>,
    cluster_lives: bool,
    sets: Vec<Arc<MachineSet>>,
    machines: Vec<Entry<Machine>>,
    /// One for each of `machines`.
    members: Vec<Member>,
    now: Timestamp,
    began: Instant,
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
        let (spec, now, began) = (object.pool(), Timestamp::now(), Instant::now());
        let cluster_key = Key::beside(object.meta(), &spec.cluster_name);
        let (cluster, site) = cx.cluster(&cluster_key).unzip();
        let unreadable = cluster.is_none() && cx.clusters.entry(&cluster_key).is_some();
        if unreadable
            || keys::is_marked(object.meta(), keys::PAUSED)
            || cluster.as_ref().is_some_and(|cluster| cluster.is_paused())
        {
            return Ok(None);
        }
        let owned = |set: &Arc<MachineSet>| {
            cx.machines.entries_in(&group::owner(set.meta().uid.as_deref().unwrap_or_default()))
        };
        let mut machines: Vec<_> = sets.iter().flat_map(owned).collect();
        // Anyone can write any uid into an owner reference.
        machines.retain(|entry| entry_meta(entry).namespace == object.meta().namespace);
        let workload = site.as_ref().and_then(|site| site.link().workload());
        let checksum = Fingerprint::of(&spec.template.spec).checksum();
        let members =
            machines.iter().map(|entry| Member::of(entry, spec, &checksum, workload.as_deref(), now)).collect();
        let cluster_lives = cluster.is_some_and(|cluster| cluster.meta().deletion_timestamp.is_none());
        Ok(Some(Self { cx, object, site, cluster_lives, sets, machines, members, now, began }))
    }

    pub fn staying(&self) -> u32 {
        self.members.iter().filter(|member| !member.leaving).count() as u32
    }

    pub fn staying_in(&self, set: &MachineSet) -> u32 {
        self.roster(Some(set)).iter().filter(|(_, member)| !member.leaving).count() as u32
    }

    fn roster(&self, set: Option<&MachineSet>) -> Vec<(&Entry<Machine>, &Member)> {
        let belongs = |entry: &Entry<Machine>| {
            set.is_none_or(|set| keys::owner_uid(entry_meta(entry)) == set.meta().uid.as_deref())
        };
        self.machines.iter().zip(&self.members).filter(|(entry, _)| belongs(entry)).collect()
    }

    fn remember<T>(&self, edit: impl FnOnce(&mut Memory) -> T) -> T {
        edit(self.cx.pools.lock().entry(self.object.uid().unwrap_or_default()).or_default())
    }

    /// Scales the pool, making new Machines in `current`.
    pub async fn run(&self, current: &MachineSet) -> Result<Next> {
        let spec = self.object.pool();
        let (wanted, replacements) = (spec.replicas.unwrap_or_default(), self.remember(|memory| memory.replacements));
        let mut actions = plan::plan(&Observed {
            replicas: wanted as usize,
            zones: &spec.failure_domains,
            order: spec.deletion.order,
            waits_for_leavers: spec.template.spec.role == Role::ControlPlane,
            may_replace: replacements.is_due(self.now),
            members: &self.members,
        });
        if self.site.is_some() && !self.cluster_lives {
            actions.clear();
        }
        if actions
            .iter()
            .any(|action| matches!(action, Action::Delete(index) if self.members[*index].health == Health::Failed))
        {
            let failures = if self.now > replacements.until + CALM { 0 } else { replacements.failures };
            self.remember(|memory| {
                memory.replacements.failures = failures;
                memory.replacements.fail(self.now, REPLACEMENTS);
            });
        }
        let writes = self.writes(&actions, current);
        let verdict = status::verdict(wanted, &self.roster(None));
        let mut next = self.finish(writes, &verdict).await?;
        for member in &self.members {
            match member.health {
                Health::Ready(available) => keep_earliest(&mut next.at, available),
                Health::Failed if !member.leaving && !replacements.is_due(self.now) => {
                    keep_earliest(&mut next.at, replacements.until)
                }
                _ => {}
            }
        }
        Ok(next)
    }

    fn writes(&self, actions: &[Action], current: &MachineSet) -> Vec<Write<'_>> {
        let (stamp, mut names) = (Stamp::of(current), self.free_names(current));
        let mut writes: Vec<_> = (actions.iter().take(WRITES_A_ROUND))
            .filter_map(|action| match action {
                Action::Create { zone } => Some(Write::Create(Box::new(stamp.machine(
                    names.next()?,
                    zone.clone(),
                    last_editor(self.object.meta()),
                )))),
                Action::Delete(index) => Some(Write::Delete(&self.machines[*index])),
            })
            .collect();
        // Live changes wait until the membership is right, so that no Machine is written twice in a round.
        for set in self.sets.iter().filter(|_| actions.is_empty()) {
            let stamp = Stamp::of(set);
            let open = self.roster(Some(set)).into_iter().filter(|(_, member)| !member.leaving && !member.untouchable);
            let machines = open.filter_map(|(entry, _)| entry.as_deref().ok());
            writes.extend(
                machines
                    .filter_map(|machine| Some(Write::Patch(machine, stamp.live_patch(machine)?)))
                    .take(WRITES_A_ROUND),
            );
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
        if spec.template.spec.role == Role::ControlPlane && self.cluster_lives && self.holds_cluster() {
            let why =
                format!("it keeps its Machines for as long as Cluster {} lives; delete the Cluster", spec.cluster_name);
            return self.report(&Verdict::stalled("ClusterNeedsControlPlane", why)).await;
        }
        let doomed = self.roster(None).into_iter().filter(|(_, member)| !member.leaving && !member.untouchable);
        let writes = doomed.map(|(entry, _)| Write::Delete(entry)).take(WRITES_A_ROUND).collect();
        self.finish(writes, &status::verdict(0, &self.roster(None))).await
    }

    fn holds_cluster(&self) -> bool {
        let cluster = self.site.as_ref().and_then(|site| self.cx.clusters.get(&site.key));
        cluster.is_some_and(|cluster| cluster.record().initialized && cluster.spec.existing.is_none())
            && self.machines.iter().flatten().any(|machine| machine.vm_id().is_some())
    }

    async fn finish(&self, writes: Vec<Write<'_>>, verdict: &Verdict) -> Result<Next> {
        let scan = self.began.elapsed();
        if writes.is_empty() {
            self.set_growing(false);
            return Ok(self.report(verdict).await?.after_scan(scan));
        }
        let (creates, is_last_round) = (matches!(writes.last(), Some(Write::Create(_))), writes.len() < WRITES_A_ROUND);
        self.set_growing(creates);
        let result = self.write(writes).await;
        if is_last_round || result.is_err() {
            self.set_growing(false);
        }
        match result {
            Ok(()) => self.report(verdict).await.map(|_| Next::now()),
            Err(error) if error.is_stale() || error.may_have_landed() => Err(error),
            Err(error) => {
                // The server's message names the Machine, which differs each time.
                let known = self.object.pool_status().and_then(|status| Verdict::read(&status.conditions));
                let known = known.filter(|verdict| verdict.reason == "Refused");
                self.report(&known.unwrap_or_else(|| {
                    Verdict::stalled("Refused", format!("the API server refused a Machine: {error}"))
                }))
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
        let failure = parking_lot::Mutex::new(None);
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

    /// Writes the statuses that differ: news at once, and mere progress now and then.
    pub async fn report(&self, verdict: &Verdict) -> Result<Next> {
        let (meta, before) = (self.object.meta(), self.object.pool_status());
        let own = status::status(meta, self.object.pool(), before, &self.roster(None), verdict, self.now);
        let children = self
            .sets
            .iter()
            .filter(|set| set.meta().uid != meta.uid)
            .map(|set| (set, self.set_status(set, &self.roster(Some(set)))));
        let children: Vec<_> = children.filter(|(set, status)| set.status.as_ref() != Some(status)).collect();
        if children.is_empty() && before == Some(&own) {
            return Ok(Next::default());
        }
        let due = self.remember(|memory| memory.reported) + PROGRESS;
        if Timestamp::now() < due && !status::is_news(before, &own) {
            return Ok(Next::at(due));
        }
        self.remember(|memory| memory.reported = Timestamp::now());
        for (set, status) in children {
            self.cx.sets.set_status(set.meta(), &status).await?;
        }
        if before != Some(&own) {
            P::store(self.cx).set_status(meta, &own).await?;
        }
        Ok(Next::default())
    }

    fn set_status(&self, set: &MachineSet, roster: &Roster) -> PoolStatus {
        let verdict = status::verdict(set.spec.pool.replicas.unwrap_or_default(), roster);
        status::status(set.meta(), &set.spec.pool, set.status.as_ref(), roster, &verdict, self.now)
    }
}
