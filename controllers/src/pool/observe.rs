//! One pool as the stores have it now, and what the manager remembers of it.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use drover_api::{Cluster, Machine, MachineSet, Role, State, Timestamp, Wanted, keys, names};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;

use super::{
    course::{ClusterFacts, Progress},
    kind::PoolKind,
    member::{Goal, Measured, Member},
    preview::oldest_worker,
    recall::Recall,
    template::Origin,
};
use crate::{
    context::Context,
    group,
    runtime::{self, Backoff, Entry, Key, Result, entry_meta, last_editor},
    site::Site,
    workload::{Link, Node},
};

#[derive(Default)]
pub struct Memory {
    recall: Recall,
    pub replacements: Backoff,
    pub reported: Timestamp,
    pub progress: Option<Progress>,
    /// No restore is expected to bring it more Machines.
    pub is_whole: bool,
    /// The generation that lowered `replicas` for marked Machines, and when it was first seen.
    pub lowered: Option<(Option<i64>, Timestamp)>,
    /// When a count that the autoscaler had lowered too far was last put back.
    pub corrected: Option<Timestamp>,
    /// The set that a scale-up would make Machines from, and its generation.
    pub source: Option<(Key, Option<i64>)>,
}

pub struct Pool<'a, P> {
    pub cx: &'a Context,
    pub object: &'a P,
    pub site: Option<Arc<Site>>,
    pub cluster: Option<Arc<Cluster>>,
    pub link: Link,
    pub sets: Vec<Arc<MachineSet>>,
    pub machines: Vec<Entry<Machine>>,
    /// For each set, where its Machines are among them.
    places: Vec<Range<usize>>,
    memory: Arc<Mutex<Memory>>,
    pub now: Timestamp,
}

impl<'a, P: PoolKind> Pool<'a, P> {
    /// `None` if the pool must be left alone.
    pub async fn open(cx: &'a Context, object: &'a P, sets: Vec<Arc<MachineSet>>) -> Result<Option<Self>> {
        cx.machines.settle().await?;
        let (spec, now) = (object.pool(), runtime::now());
        let cluster_key = Key::beside(object.meta(), &spec.cluster_name);
        let (cluster, site) = cx.cluster(&cluster_key).unzip();
        let unreadable = cluster.is_none() && cx.clusters.entry(&cluster_key).is_some();
        if unreadable || object.is_paused(cx) {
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

    pub fn cluster_is_going(&self) -> bool {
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
        let node = machine.vm_id().and_then(names::vm_identity).and_then(|vm| workload.node(&vm));
        let is_booting = |node: &Node| {
            machine.state() == Some(State::Pending) && machine.record().is_some_and(|record| !node.has_booted(&record))
        };
        Some(node.is_some_and(|node| node.is_ready && !is_booting(&node)))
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

    pub fn machines_of(&self, set: &MachineSet) -> Vec<Arc<Machine>> {
        self.machines[self.place(set)].iter().flatten().cloned().collect()
    }

    fn place(&self, set: &MachineSet) -> Range<usize> {
        let index = self.sets.iter().position(|own| own.meta().uid == set.meta().uid);
        index.map_or(0..0, |index| self.places[index].clone())
    }

    pub fn roster<'m>(
        &'m self,
        members: &'m [Member],
        set: Option<&MachineSet>,
    ) -> Vec<(&'m Entry<Machine>, &'m Member)> {
        let place = set.map_or(0..members.len(), |set| self.place(set));
        self.machines[place.clone()].iter().zip(&members[place]).collect()
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin {
            requested_by: last_editor(self.object.meta()),
            retry: keys::annotation(self.object.meta(), keys::RETRY),
        }
    }

    pub fn remember<T>(&self, edit: impl FnOnce(&mut Memory) -> T) -> T {
        edit(&mut self.memory.lock())
    }
}
