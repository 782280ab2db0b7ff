//! Looks after a cluster's etcd membership. It asks etcd only while some control plane Machine is waiting to join,
//! leave or be disrupted, or is not known to have become a voter. The Machines read the answer from the site.

mod etcd;
mod gate;
pub mod settings;

use std::{collections::BTreeSet, sync::Arc};

use drover_api::{Cluster, Machine, SignedDuration, State, Step, Verdict, Version, keys, names};
use drover_provider::VmState;
use etcd::Etcd;
pub use gate::Clearance;
use gate::{Action, Intent, Observed, Seat};
use kube::ResourceExt;

use crate::{
    context::Context,
    group, launch,
    runtime::{self, Backoff, Key, Next, Pace, Result, cloud},
    site::{Cloud, Site},
    wiring,
    workload::{Link, Workload},
};

#[derive(Default)]
pub struct Memory {
    pub clearance: Clearance,
    removed: BTreeSet<String>,
    /// The members that were no learners at the last look.
    promoted: BTreeSet<String>,
    /// Looks slow down while nothing changes.
    again: Backoff,
    proxy_version: Option<Version>,
    /// The API server answered when etcd last could not be asked.
    failed_while_up: bool,
}

/// A Node is named after the last part of its provider id, and its member after the Node.
fn member_name(provider_id: &str) -> &str {
    provider_id.rsplit('/').next().unwrap_or_default()
}

fn seat(cx: &Context, site: &Site, machine: &Machine) -> Seat {
    let is_held =
        |update| site.looks.lock().get(&machine.uid().unwrap_or_default()).is_some_and(|look| look.is_held(update));
    let record = machine.record();
    let step = machine.deletion_step();
    let intent = match record.as_ref().map(|record| record.updating()) {
        _ if keys::is_marked(&machine.metadata, keys::PAUSED) => Intent::Stay,
        Some(_) if machine.is_deleting() && step >= Some(Step::LeaveEtcd) => Intent::Drained,
        Some(_) if machine.is_deleting() => Intent::Leave,
        Some(Some(_)) if machine.state() == Some(State::Failed) => Intent::Stay,
        Some(Some(update)) if update.step == Step::Drain || is_held(update) => Intent::Disrupt,
        Some(Some(_)) => Intent::Disrupted,
        None if !machine.is_deleting() && machine.state() != Some(State::Failed) => Intent::Join,
        _ => Intent::Stay,
    };
    let has_joined = matches!(machine.state(), Some(State::Running | State::Failed))
        || (machine.is_deleting() && machine.node_name().is_some());
    let joining_since = match (&record, launch::of_machine(cx, machine)) {
        (Some(record), _) if !has_joined => Some(record.launched_at),
        (None, Some(_)) => Some(runtime::now()),
        _ => None,
    };
    let launched_at = record.as_ref().map(|record| record.launched_at).unwrap_or_default();
    let member = record.map(|record| machine.node_name().unwrap_or(member_name(&record.provider_id)).to_owned());
    Seat {
        machine: machine.name_any(),
        intent: if member.is_none() && joining_since.is_some() { Intent::Stay } else { intent },
        member,
        joining_since,
        launched_at,
        unserved: None,
    }
}

/// The Machines that have a VM, or may have one.
fn launched(seats: &[Seat]) -> BTreeSet<&str> {
    let launched = seats.iter().filter(|seat| seat.member.is_some() || seat.joining_since.is_some());
    launched.map(|seat| seat.machine.as_str()).collect()
}

/// Notes on each seat whether the load balancers send it traffic. They are asked only when a member wants to stop.
async fn ask_load_balancers(
    cx: &Context,
    cluster: &Cluster,
    site: &Site,
    machines: &[Arc<Machine>],
    seats: &mut [Seat],
) {
    let wants_to_stop = |seat: &Seat| matches!(seat.intent, Intent::Drained | Intent::Leave | Intent::Disrupt);
    let ids = Vec::from_iter(machines.iter().filter_map(|machine| machine.vm_id().map(String::from)));
    if ids.len() < 2 || !seats.iter().any(wants_to_stop) {
        return;
    }
    let ask = async {
        let Cloud { provider, cluster } = Cloud::of(cx, cluster, site).await?;
        provider.unserved_api_servers(&cluster, &ids).await
    };
    let answer = cloud("unserved_api_servers", ask).await;
    if let Err(error) = &answer {
        tracing::warn!(%error, "cannot ask the load balancers");
    }
    for (seat, machine) in seats.iter_mut().zip(machines) {
        seat.unserved = match &answer {
            Ok(unserved) if unserved.iter().any(|id| Some(id.as_str()) == machine.vm_id()) => Some(format!(
                "waiting for the load balancers to send traffic to Machine {}; if this lasts, check its API server",
                seat.machine
            )),
            Ok(_) => None,
            // Without an answer, the one that wants to stop may be the only one that they use.
            Err(_) if wants_to_stop(seat) => None,
            Err(error) => Some(format!("the load balancers cannot be asked ({}); see the manager's log", error.code)),
        };
    }
}

/// Whether the load balancers send traffic to no member at all.
async fn is_api_down(cx: &Context, cluster: &Cluster, site: &Site, machines: &[Arc<Machine>]) -> bool {
    let ids = Vec::from_iter(machines.iter().filter_map(|machine| machine.vm_id().map(String::from)));
    let ask = async {
        let Cloud { provider, cluster } = Cloud::of(cx, cluster, site).await?;
        provider.unserved_api_servers(&cluster, &ids).await
    };
    !ids.is_empty() && cloud("unserved_api_servers", ask).await.is_ok_and(|unserved| unserved.len() == ids.len())
}

/// How many members the control plane's pool asks for. Lone Machines ask for themselves.
fn wanted(cx: &Context, machines: &[Arc<Machine>]) -> usize {
    let replicas = |machine: &Arc<Machine>| {
        let set = cx.sets.get(&wiring::owner(&machine.metadata)?)?;
        wiring::owner(&set.metadata)
            .and_then(|deployment| cx.deployments.get(&deployment))
            .map_or(set.spec.pool.replicas, |deployment| deployment.spec.pool.replicas)
    };
    machines.iter().filter_map(replicas).max().map_or(1, |replicas| replicas as usize)
}

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    let is_active = |cluster: &Cluster| {
        !cluster.is_paused() && !cluster.is_going() && cluster.spec.existing.is_none() && cluster.record().initialized
    };
    let Some((cluster, site)) = cx.cluster(&key).filter(|(cluster, _)| is_active(cluster)) else {
        return Ok(Next::default());
    };
    let machines = cx.machines.all_in(&group::control_plane(&key));
    let mut seats: Vec<_> = machines.iter().map(|machine| seat(&cx, &site, machine)).collect();
    for (seat, machine) in seats.iter_mut().zip(&machines) {
        seat.joining_since.take_if(|_| machine.vm_id().is_some_and(|id| site.vms.lock().sighting(id).is_gone()));
    }
    let link = site.link();
    let (workload, is_silent) = (link.workload(), matches!(link, Link::Down(_)));
    let joined = seats.iter().filter(|seat| seat.joining_since.is_none()).filter_map(|seat| seat.member.clone());
    let joined = Vec::from_iter(joined);
    let may_be_learning = joined.iter().any(|name| !site.etcd.lock().promoted.contains(name));
    if !is_silent
        && !may_be_learning
        && seats.iter().all(|seat| matches!(seat.intent, Intent::Stay | Intent::Disrupted))
    {
        publish(&cx, &site, Clearance::default());
        site.etcd.lock().removed.clear();
        return follow_version(&cx, &site, workload.as_deref(), &machines).await.map(|()| Next::default());
    }

    let surveyed = match &workload {
        Some(workload) => Etcd::survey(&workload.client, &askable(workload, &machines)).await,
        None => Err(crate::runtime::Error::silent_cluster()),
    };
    // A member that was launched while etcd was being asked has no seat yet, and would pass for a stray.
    let newest = cx.machines.all_in(&group::control_plane(&key));
    let newest = Vec::from_iter(newest.iter().map(|machine| seat(&cx, &site, machine)));
    if !launched(&newest).is_subset(&launched(&seats)) {
        return Ok(Next::now());
    }
    let removed = site.etcd.lock().removed.clone();
    let (mut clearance, action) = match &surveyed {
        Ok(etcd) => {
            let is_learner =
                |name: &String| etcd.members.iter().any(|member| member.is_learner && member.name == *name);
            site.etcd.lock().promoted = joined.into_iter().filter(|name| !is_learner(name)).collect();
            let vm_is_gone = confirm_gone(&cx, &cluster, &site, etcd, &seats).await?;
            ask_load_balancers(&cx, &cluster, &site, &machines, &mut seats).await;
            gate::plan(&Observed {
                now: runtime::now(),
                members: &etcd.members,
                seats: &seats,
                wanted: wanted(&cx, &machines),
                vm_is_gone: &vm_is_gone,
                removed: &removed,
            })
        }
        Err(error) => {
            const REASON: &str = "EtcdUnreachable";
            let why = match link {
                Link::Up(_) => format!("etcd cannot be asked, so no member is changed: {error}"),
                _ => format!(
                    "etcd cannot be asked, so no member is changed; see the conditions of Cluster {}",
                    key.name()
                ),
            };
            // An error's words differ each time, so the first stands for as long as the cluster's link stays as it is.
            let was_up = std::mem::replace(&mut site.etcd.lock().failed_while_up, workload.is_some());
            let said = site.etcd.lock().clearance.hold.clone();
            let said = said.filter(|said| said.reason == REASON && was_up == workload.is_some());
            let hold = Some(said.unwrap_or_else(|| Verdict::working(REASON, why)));
            let is_api_down = is_silent && is_api_down(&cx, &cluster, &site, &machines).await;
            (Clearance { hold, is_api_down, ..Clearance::default() }, None)
        }
    };
    clearance.have_left.extend(removed);
    publish(&cx, &site, clearance);
    match (action, &surveyed) {
        (Some(Action::MoveLeader { from, to }), Ok(etcd)) => etcd.move_leader(from, to).await?,
        (Some(Action::Promote(id)), Ok(etcd)) => etcd.promote(id).await?,
        (Some(Action::Remove(id, machine)), Ok(etcd)) => {
            etcd.remove(id).await?;
            tracing::info!(member = format!("{id:x}"), machine, "removed an etcd member");
            site.etcd.lock().removed.extend(machine);
            // Our connections may lead to the API server that has just lost its etcd.
            site.reconnect(&cx);
        }
        _ => {
            let mut memory = site.etcd.lock();
            memory.again.fail(runtime::now(), Pace::millis(1_000, 20_000));
            return Ok(Next { rest: std::time::Duration::from_millis(200), ..Next::at(memory.again.until) });
        }
    }
    Ok(Next::at(runtime::now() + SignedDuration::from_millis(200)))
}

/// The Nodes on which to run etcdctl: those that are Ready, and first those that stay.
fn askable(workload: &Workload, machines: &[Arc<Machine>]) -> Vec<String> {
    let mut machines: Vec<_> = machines.iter().collect();
    machines.sort_by_key(|machine| (machine.is_deleting(), machine.state() != Some(State::Running)));
    let nodes = machines.into_iter().filter_map(|machine| workload.node(&names::vm_identity(machine.vm_id()?)?));
    nodes.filter(|node| node.is_ready).map(|node| node.name().to_owned()).collect()
}

/// The names of the dead members that have neither a Machine, nor a Node, nor a VM.
async fn confirm_gone(
    cx: &Context,
    cluster: &Cluster,
    site: &Site,
    etcd: &Etcd,
    seats: &[Seat],
) -> Result<BTreeSet<String>> {
    let has_seat = |name: &String| seats.iter().any(|seat| seat.member.as_ref() == Some(name));
    let mut suspects: BTreeSet<_> = etcd
        .members
        .iter()
        .filter(|member| !member.is_healthy && !member.name.is_empty() && !has_seat(&member.name))
        .map(|member| member.name.clone())
        .collect();
    // One that somebody joined by hand has a Node, and never had a VM of ours.
    let is_foreign = |name: &String| {
        site.link()
            .workload()
            .is_none_or(|workload| workload.nodes.get(&Key::new("", name)).is_some_and(|node| node.identity.is_none()))
    };
    suspects.retain(|name| !is_foreign(name));
    if !suspects.is_empty() {
        let Cloud { provider, cluster } = Cloud::of(cx, cluster, site).await?;
        for vm in
            cloud("list", provider.list(&cluster, None)).await?.iter().filter(|vm| vm.state != VmState::Terminated)
        {
            suspects.remove(member_name(&vm.provider_id));
        }
    }
    Ok(suspects)
}

fn publish(cx: &Context, site: &Site, clearance: Clearance) {
    let mut memory = site.etcd.lock();
    if memory.clearance != clearance {
        (memory.clearance, memory.again) = (clearance, Backoff::default());
        drop(memory);
        cx.queues.launch.wake(&site.key);
        wiring::wake_control_plane(cx, &site.key);
    }
}

async fn follow_version(
    cx: &Context,
    site: &Site,
    workload: Option<&Workload>,
    machines: &[Arc<Machine>],
) -> Result<()> {
    let oldest = machines.iter().filter_map(|machine| Some(machine.record()?.applied.version)).min();
    let known = site.etcd.lock().proxy_version;
    if let (Some(workload), Some(oldest)) = (workload, oldest.filter(|oldest| Some(*oldest) != known)) {
        settings::upgrade_proxy(&workload.client, oldest).await?;
        site.etcd.lock().proxy_version = Some(oldest);
        // A link learns the version when it is made, and an upgrade on new VMs changes that of no Node.
        if workload.version < oldest {
            site.reconnect(cx);
        }
    }
    Ok(())
}
