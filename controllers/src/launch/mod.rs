//! Gives waiting Machines their VMs, many to a call, and never two to a Machine.
//!
//! ```text
//! store the launch ─▶ send it ─▶ note its VMs ─▶ Machines bind them ─▶ all joined: retire it
//!                        ▲─ no answer: look for its tag, then send it again
//! ```

mod execute;
pub mod gate;
mod offers;
mod plan;
mod record;

use std::{collections::HashSet, sync::Arc};

use drover_api::{Cluster, Machine, State, keys, names};
use futures::{StreamExt, stream};
use kube::core::ObjectMeta;
pub use offers::{Offers, newer_image, offer, refresh_offers};
use plan::{Action, Candidate, Fate, Observed};
pub use plan::{Memory, shape};
pub use record::*;

use crate::{
    context::Context,
    group,
    runtime::{self, Key, Next, Result, since},
    site::{ClusterView, Site},
    wiring,
};

const CALLS_AT_ONCE: usize = 8;

fn naming(cx: &Context, machine: &Machine) -> Vec<Arc<Launch>> {
    cx.launches.all_in(&group::member(machine.metadata.namespace.as_deref(), &machine.incarnation()))
}

/// The Machine's place in a stored launch.
pub fn of_machine(cx: &Context, machine: &Machine) -> Option<Slot> {
    naming(cx, machine).iter().max_by_key(|launch| launch.outcome.is_some())?.slot(&machine.incarnation())
}

/// Deletes a launch's Secret, and takes drover's finalizer off it.
pub async fn delete(cx: &Context, launch: &ObjectMeta) -> Result<()> {
    if launch.deletion_timestamp.is_none() {
        cx.launches.delete(launch).await?;
    }
    match cx.launches.get(&Key::of(launch)) {
        Some(deleting) => cx.launches.release(&deleting.metadata).await,
        None => Ok(()),
    }
}

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some((cluster, site)) = cx.cluster(&key).filter(|(cluster, _)| !cluster.is_paused()) else {
        return Ok(Next::default());
    };
    cx.launches.settle().await?;
    let began = runtime::now();
    let launcher = Launcher { view: site.view(&cx, &cluster), cx: &cx, cluster: &cluster, site: &site };
    let plan = launcher.plan();
    let scan = since(began);

    let acts = plan.actions.iter().any(|action| !matches!(action, Action::End(..)));
    let results = stream::iter(plan.actions).map(|action| launcher.act(action)).buffer_unordered(CALLS_AT_ONCE);
    results.collect::<Vec<_>>().await.into_iter().collect::<Result<()>>()?;
    // Each write to a new Machine wakes it, and few of them give it anything to do.
    Ok(if acts { Next::now() } else { Next::at(plan.recheck).after_scan(scan * 4) })
}

struct Launcher<'a> {
    cx: &'a Context,
    cluster: &'a Cluster,
    site: &'a Site,
    view: ClusterView,
}

impl Launcher<'_> {
    fn plan(&self) -> plan::Plan {
        let (cx, now) = (self.cx, runtime::now());
        let entries = cx.launches.entries_in(&group::cluster(&self.site.key));
        let launches: Vec<_> = entries.iter().flatten().map(|launch| (launch.clone(), self.fates(launch))).collect();
        // These are read together, or a pool could create its last Machine in between, which would be launched alone.
        let growing = self.site.growing.lock();
        let (unbound, pools_growing) = (cx.machines.all_in(&group::unbound(&self.site.key)), !growing.is_empty());
        drop(growing);
        // A launch that cannot be read may name any of the waiting Machines.
        let mut candidates = if launches.len() == entries.len() { self.candidates(&unbound) } else { Vec::new() };
        if let Some(most) = self.view.most_nodes {
            // Counted after the Machines were read, so that one that is bound meanwhile is not missed.
            let launched = unbound.iter().filter(|machine| of_machine(cx, machine).is_some()).count();
            let vms = cx.machines.count_in(&group::cluster(&self.site.key)).saturating_sub(unbound.len()) + launched;
            candidates.truncate(most.saturating_sub(vms));
            if self.view.vms >= most {
                wiring::wake_unbound(cx, &self.site.key);
            }
        }

        let mut memory = self.site.launcher.lock();
        let waiting: HashSet<_> = unbound.iter().map(|machine| machine.incarnation()).collect();
        memory.rejected.retain(|incarnation, _| waiting.contains(incarnation));
        memory.refusals.retain(|_, _| !waiting.is_empty());
        memory.lookups.retain(|_, _| !waiting.is_empty());
        memory.progress.retain(|id, _| launches.iter().any(|(launch, _)| launch.frozen.request.id == *id));
        candidates.retain(|candidate| !memory.rejected.contains_key(&candidate.machine.incarnation()));
        plan::plan(&Observed { now, launches, candidates, pools_growing, memory: &memory })
    }

    fn fates(&self, launch: &Launch) -> Vec<Fate> {
        let fate = |(index, member): (usize, &Member)| {
            let vm = launch.outcome.as_ref().map(|outcome| outcome.vms[index].as_str());
            match self.cx.machines.entry(&Key::beside(&launch.metadata, &member.name)) {
                Some(Ok(machine)) if machine.incarnation() == member.incarnation => {
                    let is_served = || machine.vm_id().is_some() || naming(self.cx, &machine).len() > 1;
                    if vm.is_none() && is_served() { Fate::Contested } else { Fate::Exists(machine) }
                }
                // A restore has given it a new uid.
                Some(Ok(machine)) if vm.is_some() && machine.vm_id() == vm => Fate::Exists(machine),
                Some(Err(_)) => Fate::Unknown,
                Some(Ok(_)) | None => vm.map_or(Fate::Gone, |vm| self.fate_without_machine(vm)),
            }
        };
        launch.claimed().iter().enumerate().map(fate).collect()
    }

    /// A Node that outlives its Machine was never drained, so that Machine was lost, and not deleted.
    fn fate_without_machine(&self, vm: &str) -> Fate {
        if self.view.deleting || !self.view.initialized {
            return Fate::Gone;
        }
        let Some(workload) = self.site.link().workload() else { return Fate::Unknown };
        let node = names::vm_identity(vm).and_then(|identity| workload.node(&identity));
        let had_machine = node.is_some_and(|node| keys::annotation(&node.metadata, keys::NODE_MACHINE).is_some());
        if had_machine { Fate::Lost } else { Fate::Gone }
    }

    fn candidates(&self, unbound: &[Arc<Machine>]) -> Vec<Candidate> {
        let Some(infrastructure) = self.site.infrastructure.lock().clone() else { return Vec::new() };
        let uploads_in_use = self
            .cx
            .launches
            .all_in(&group::cluster(&self.site.key))
            .iter()
            .any(|launch| launch.frozen.certificate_key.is_some());
        let may_launch = |machine: &&Arc<Machine>| {
            let meta = &machine.metadata;
            keys::has_finalizer(meta, keys::FINALIZER)
                && !(machine.is_deleting() || keys::is_marked(meta, keys::PAUSED) || machine.state() == Some(State::Failed))
                && !self.cx.launches.has_any(&group::member(meta.namespace.as_deref(), &machine.incarnation()))
                // A launch is retired once its Machines are bound, and this one may have been since it was read.
                && self.cx.machines.get(&Key::of(meta)).is_some_and(|newest| newest.vm_id().is_none())
                && machine.record().is_none()
                && gate::obstacle(machine, Some(&self.view)).is_none()
                // There is one upload of the CAs, which the last control plane launch deletes when it is retired.
                && !(machine.is_control_plane() && uploads_in_use)
        };
        let candidate = |machine: &Arc<Machine>| {
            let zones = match &machine.spec.failure_domain {
                None if machine.is_control_plane() => {
                    let peers = self.cx.machines.all_in(&group::control_plane(&self.site.key));
                    let taken: Vec<_> = peers
                        .iter()
                        .filter(|peer| !peer.is_deleting())
                        .filter_map(|peer| peer.record()?.zone)
                        .collect();
                    let mut zones = infrastructure.zones.clone();
                    zones.sort_by_key(|zone| taken.iter().filter(|taken| *taken == zone).count());
                    zones
                }
                None => infrastructure.zones.clone(),
                Some(own) => {
                    let set = wiring::owner(&machine.metadata).and_then(|set| self.cx.sets.get(&set));
                    let others = set.iter().flat_map(|set| &set.spec.pool.failure_domains).filter(|zone| *zone != own);
                    std::iter::once(own).chain(others).cloned().collect()
                }
            };
            Candidate { machine: machine.clone(), zones }
        };
        unbound.iter().filter(may_launch).map(candidate).collect()
    }
}
