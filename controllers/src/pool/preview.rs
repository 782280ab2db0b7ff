//! What applying a spec would do, worked out by the controllers' own planners. It does no I/O.

use std::sync::Arc;

use drover_api::{
    Budget, Cluster, Difference, Forbidden, Machine, MachineDeployment, MachineSet, Method, Need, Timestamp, keys,
    merge_patch, to_json,
};
use kube::ResourceExt;
use serde::Serialize;

use super::{
    course::{ClusterFacts, Facts},
    kind::PoolKind,
    member::{Health, Member, Updating},
    ownership::plan::claims,
    plan::{Action, Mode, Observed, Source, plan},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Fate {
    Unchanged,
    Live,
    InPlace,
    Recreate,
    Delete,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prospect {
    pub name: String,
    pub node: Option<String>,
    pub action: Fate,
    /// The differences that rule out anything gentler.
    pub forced_by: Vec<Difference>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub forbidden: Option<Forbidden>,
    pub paused: bool,
    pub budget: Option<Budget>,
    /// New Machines, beside those that replace others.
    pub added: usize,
    pub machines: Vec<Prospect>,
}

fn prospect(machine: &Machine, action: Fate, mut differences: Vec<Difference>) -> Prospect {
    let worst =
        differences.first().map(|worst| worst.need).filter(|need| *need > Need::Nothing && action != Fate::Delete);
    differences.retain(|difference| Some(difference.need) == worst);
    Prospect { name: machine.name_any(), node: machine.node_name().map(String::from), action, forced_by: differences }
}

fn fate(method: Method, changes_live: bool) -> Fate {
    match method {
        Method::Live if changes_live => Fate::Live,
        Method::Live => Fate::Unchanged,
        Method::InPlace => Fate::InPlace,
        Method::Recreate => Fate::Recreate,
    }
}

/// `machine` has the new spec, and `stored` is the Machine as it is.
pub fn lone_machine(machine: &Machine, stored: &Machine, cluster: &Cluster) -> Preview {
    let version = cluster.status.as_ref().and_then(|status| status.version);

    let change = stored
        .record()
        .map(|record| crate::machine::change(machine, &record, stored.has_joined(), version))
        .transpose();
    let (method, differences) =
        change.clone().ok().flatten().map_or((Method::Live, Vec::new()), |change| (change.method, change.differences));
    let action = fate(method, change.is_ok() && machine.spec != stored.spec);
    Preview { forbidden: change.err(), machines: vec![prospect(stored, action, differences)], ..Preview::default() }
}

/// `deployment` has the new spec. `sets` and `machines` are all those of its cluster.
pub fn deployment(
    deployment: &MachineDeployment,
    sets: &[MachineSet],
    machines: &[Machine],
    cluster: &Cluster,
    now: Timestamp,
) -> Preview {
    let oldest_worker = oldest_worker(machines.iter());
    let uid = deployment.metadata.uid.as_deref();
    let is_own =
        |set: &&MachineSet| (uid.is_some() && keys::owner_uid(&set.metadata) == uid) || claims(deployment, set);
    let all_sets = sets;
    let sets: Vec<_> = all_sets.iter().filter(is_own).cloned().map(Arc::new).collect();
    let is_in = |set: &MachineSet, machine: &Machine| keys::owner_uid(&machine.metadata) == set.metadata.uid.as_deref();
    let owner = |machine: &Machine| sets.iter().find(|set| is_in(set, machine));
    let is_adopted = |machine: &Machine| {
        keys::label(&machine.metadata, keys::DEPLOYMENT_LABEL) == deployment.metadata.name.as_deref()
            && !all_sets.iter().any(|set| is_in(set, machine))
    };
    let machines: Vec<_> = machines
        .iter()
        .filter(|machine| (owner(machine).is_some() || is_adopted(machine)) && !machine.is_deleting())
        .cloned()
        .map(Arc::new)
        .collect();
    let entries: Vec<_> = machines.iter().cloned().map(Ok).collect();
    let cluster = ClusterFacts {
        version: cluster.status.as_ref().and_then(|status| status.version),
        is_silent: false,
        oldest_worker,
    };
    let measure = |goal: &super::member::Goal| goal.measure(&entries, &|_| None, now);
    let facts = Facts { now, deployment, sets: &sets, machines: &entries, measure: &measure, cluster };

    let (goal, spec) = (facts.template_goal(), &deployment.spec);
    let (members, forbidden) = measure(&goal);
    let forbidden = forbidden.or_else(|| facts.skew(sets.iter().map(Arc::as_ref).max_by_key(|set| set.revision())));
    let is_held = forbidden.is_some() || spec.rollout.paused;
    let noted = sets.iter().filter_map(|set| set.spec.pool.replicas).reduce(|sum, count| sum + count);
    let last_count = noted.or((!machines.is_empty()).then_some(machines.len() as u32));
    let replicas = spec.pool.replicas.unwrap_or_else(|| deployment.default_count(last_count)) as usize;
    let budget = spec.rollout.budget(replicas, super::member::roll_in_place(&members));
    let (deleted, mut added) =
        rehearse(deployment, replicas, members.clone(), budget, if is_held { Mode::Hold } else { Mode::Roll });

    let mut prospects = Vec::new();
    for (index, machine) in deleted
        .iter()
        .copied()
        .chain((0..machines.len()).filter(|index| !deleted.contains(index)))
        .map(|index| (index, &machines[index]))
    {
        let change = goal.change(machine).ok().filter(|_| !is_held);
        let template = &spec.pool.template;
        let changes_live = !is_held
            && (merge_patch(&to_json(&machine.spec.config), &to_json(&template.spec)) != serde_json::json!({})
                || owner(machine).is_some_and(|set| set.spec.pool.template.metadata != template.metadata));
        let (method, differences) =
            change.map_or((Method::Live, Vec::new()), |change| (change.method, change.differences));
        let action = if deleted.contains(&index) { Fate::Delete } else { fate(method, changes_live) };
        prospects.push((members[index].needs == Some(Method::Recreate) && !is_held, machine, action, differences));
    }
    // The first to go are those that a scale-down takes; each of the others has a successor.
    for (is_replaced, _, action, _) in prospects.iter_mut().rev() {
        if *is_replaced && *action == Fate::Delete && added > 0 {
            (*action, added) = (Fate::Recreate, added - 1);
        }
    }
    let mut machines: Vec<_> =
        prospects.into_iter().map(|(_, machine, action, differences)| prospect(machine, action, differences)).collect();
    machines.sort_by(|a, b| a.name.cmp(&b.name));
    Preview { forbidden, paused: spec.rollout.paused, budget: Some(budget), added, machines }
}

pub fn oldest_worker<'a>(machines: impl Iterator<Item = &'a Machine>) -> Option<drover_api::Version> {
    let version = |machine: &Machine| machine.status.as_ref()?.applied.as_ref().map(|applied| applied.version);
    machines.filter(|machine| !machine.is_control_plane()).filter_map(version).min()
}

/// Runs the planner as if every step worked at once. Returns the Machines that go, in order, and how many new ones stay.
fn rehearse(
    deployment: &MachineDeployment,
    replicas: usize,
    mut members: Vec<Member>,
    budget: Budget,
    mode: Mode,
) -> (indexmap::IndexSet<usize>, usize) {
    let pool = &deployment.spec.pool;
    // The budget sets the pace and not the outcome, so it is widened here, and a large pool takes a few rounds.
    let budget = Budget {
        surge: if budget.surge > 0 { replicas } else { 0 },
        unavailable: if budget.unavailable > 0 { replicas } else { 0 },
    };
    let (mut origins, mut deleted): (Vec<_>, _) = ((0..members.len()).map(Some).collect(), indexmap::IndexSet::new());
    for _ in 0..8 {
        let (zones, order) = ([&pool.failure_domains[..]; 2], pool.deletion.order);
        let seen = Observed {
            replicas,
            budget,
            mode,
            zones,
            order,
            has_fallback: false,
            one_at_a_time: false,
            may_replace: true,
            members: &members,
        };
        for action in plan(&seen) {
            match action {
                Action::Create(source, zone) => {
                    members.push(Member {
                        created: Timestamp::MAX,
                        zone,
                        spare: source == Source::Spare,
                        ..Member::default()
                    });
                    origins.push(None);
                }
                Action::Delete(index) => {
                    members[index].leaving = true;
                    deleted.extend(origins[index]);
                }
                Action::Move(index) | Action::Update(index) => members[index].needs = None,
            }
        }
        (members, origins) = members.into_iter().zip(origins).filter(|(member, _)| !member.leaving).unzip();
        for member in members
            .iter_mut()
            .filter(|member| member.is_busy() || matches!(member.health, Health::Ready | Health::Unobserved))
        {
            (member.health, member.update) = (Health::Available, Updating::No);
        }
    }
    (deleted, origins.iter().filter(|origin| origin.is_none()).count())
}
