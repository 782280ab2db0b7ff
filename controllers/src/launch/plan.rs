//! Decides which Machines share a new launch, and what each stored launch needs next.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use drover_api::{
    Capacity, ErrorCode, Fingerprint, Machine, MachineConfig, SignedDuration, State, Timestamp, names, to_json,
};
use drover_provider::{Error, Placement};

use super::Launch;
use crate::{
    bootstrap::token,
    runtime::{Backoff, keep_earliest},
};

/// The most Machines in one launch.
const LARGEST: usize = 500;
/// The longest that a Machine waits for its pool to create the rest.
const GATHER: SignedDuration = SignedDuration::from_secs(60);
/// A VM that has not joined by now never will, and its token is left to lapse.
const JOIN_WINDOW: SignedDuration = SignedDuration::from_hours(2);

/// The most that the API server's clock is taken to be ahead of the manager's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(2);

/// What the launcher remembers of its calls. Losing it costs a repeated call, and nothing else.
#[derive(Default)]
pub struct Memory {
    /// By launch id.
    pub progress: HashMap<String, Progress>,
    /// By shape.
    pub refusals: HashMap<String, Refusals>,
    /// Paces the launches of each shape while their type and image cannot be looked up.
    pub lookups: HashMap<String, Backoff>,
    /// Machines whose VM can never exist, by incarnation.
    pub rejected: HashMap<String, Error>,
    /// New launches wait until then, so that a trickle of Machines is still launched in batches.
    pub next_round: Timestamp,
}

#[derive(Clone, Default)]
pub struct Progress {
    /// We stored the launch ourselves, and no call can have made its VMs. After a restart that is never known.
    pub unsent: bool,
    /// When a call that may have made its VMs last ended, or else when this manager first saw the launch.
    pub in_doubt_since: Option<Timestamp>,
    pub retry: Backoff,
    pub token_extended: Timestamp,
    /// Its VMs that had no Machine, and are confirmed gone.
    pub ended: HashSet<String>,
}

#[derive(Default)]
pub struct Refusals {
    pub last: Option<Error>,
    pub cooling: HashMap<Placement, Backoff>,
}

impl Memory {
    /// Why the Machine has no VM yet, if the cloud gave a reason.
    pub fn trouble(&self, machine: &Machine) -> Option<Error> {
        let rejected = self.rejected.get(&machine.incarnation()).cloned();
        rejected.or_else(|| {
            (!self.refusals.is_empty()).then(|| self.refusals.get(&shape(&machine.spec.config))?.last.clone())?
        })
    }
}

/// What has become of a launch's member.
#[derive(Clone, Debug)]
pub enum Fate {
    /// The launch has no outcome, and the Machine has a VM or another launch.
    Contested,
    Gone,
    /// The Machine has vanished, and its Node still serves. A restore may bring it back.
    Lost,
    /// The Machine cannot be read, or it has gone and the cluster's Nodes cannot be seen.
    Unknown,
    Exists(Arc<Machine>),
}

/// A Machine that may be launched, and is in no launch.
pub struct Candidate {
    pub machine: Arc<Machine>,
    /// Where it may run, in order of preference.
    pub zones: Vec<String>,
}

pub struct Observed<'a> {
    pub now: Timestamp,
    pub launches: Vec<(Arc<Launch>, Vec<Fate>)>,
    pub candidates: Vec<Candidate>,
    pub pools_growing: bool,
    pub memory: &'a Memory,
}

#[derive(Debug)]
pub enum Action {
    Store {
        machines: Vec<Arc<Machine>>,
        placement: Placement,
    },
    Send(Arc<Launch>),
    /// Settles it by its tag alone.
    LookFor(Arc<Launch>),
    ExtendToken(Arc<Launch>),
    /// Ends VMs whose Machines have gone.
    End(Arc<Launch>, Vec<String>),
    /// Revokes the token and deletes the Secret.
    Retire(Arc<Launch>),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub actions: Vec<Action>,
    pub recheck: Option<Timestamp>,
}

pub fn plan(seen: &Observed) -> Plan {
    let mut plan = Plan::default();
    for (launch, fates) in &seen.launches {
        tend(seen, launch, fates, &mut plan);
    }
    gather(seen, &mut plan);
    plan
}

impl Plan {
    fn at(&mut self, now: Timestamp, due: Timestamp, action: Action) {
        if now >= due { self.actions.push(action) } else { keep_earliest(&mut self.recheck, due) }
    }
}

fn tend(seen: &Observed, launch: &Arc<Launch>, fates: &[Fate], plan: &mut Plan) {
    let progress = seen.memory.progress.get(&launch.frozen.request.id).cloned().unwrap_or_default();
    let Some(outcome) = &launch.outcome else {
        let unwanted = |fate: &Fate| !matches!(fate, Fate::Exists(machine) if !machine.is_deleting());
        if progress.unsent && fates.iter().any(unwanted) {
            return plan.at(seen.now, progress.retry.until, Action::Retire(launch.clone()));
        }
        // The write that stored it may have landed long after it was given up.
        if fates.iter().any(|fate| matches!(fate, Fate::Contested | Fate::Gone)) {
            return plan.at(seen.now, progress.retry.until, Action::LookFor(launch.clone()));
        }
        // Only the cloud's answer tells whether VMs exist, so it is asked even if every Machine is being deleted.
        return plan.at(seen.now, progress.retry.until, Action::Send(launch.clone()));
    };

    // A restore gives Machines new uids, so its launch knows none of them, and must not end their VMs.
    if launch.created() > outcome.launched_at + CLOCK_SKEW {
        return plan.at(seen.now, progress.retry.until, Action::Retire(launch.clone()));
    }
    let (mut surplus, mut joining) = (Vec::new(), false);
    for (index, id) in outcome.vms.iter().enumerate() {
        match fates.get(index).unwrap_or(&Fate::Gone) {
            Fate::Lost => {}
            Fate::Unknown => joining = true,
            Fate::Exists(machine) if machine.vm_id().is_none() => joining = true,
            Fate::Exists(machine) if machine.vm_id() == Some(id) => {
                joining |= matches!(machine.state(), None | Some(State::Pending));
            }
            Fate::Exists(_) | Fate::Gone | Fate::Contested => {
                surplus.extend((!progress.ended.contains(id)).then(|| id.clone()))
            }
        }
    }
    if !surplus.is_empty() {
        plan.actions.push(Action::End(launch.clone(), surplus));
    } else if !joining {
        plan.at(seen.now, progress.retry.until, Action::Retire(launch.clone()));
    }
    if joining && !launch.frozen.runs_init && seen.now < outcome.launched_at + JOIN_WINDOW {
        let due = progress.retry.until.max(progress.token_extended + token::LIFETIME / 3);
        plan.at(seen.now, due, Action::ExtendToken(launch.clone()));
    }
}

fn gather(seen: &Observed, plan: &mut Plan) {
    let mut candidates: Vec<_> = seen.candidates.iter().collect();
    candidates.sort_by_key(|candidate| &candidate.machine.metadata.creation_timestamp);
    let mut groups: BTreeMap<_, Vec<Arc<Machine>>> = BTreeMap::new();
    let mut last: Option<(&MachineConfig, String)> = None;
    for Candidate { machine, zones } in candidates {
        let config = &machine.spec.config;
        // Neighbours are nearly always alike, and comparing is cheaper than hashing.
        let shape = &last
            .insert(last.clone().filter(|(known, _)| *known == config).unwrap_or_else(|| (config, shape(config))))
            .1;
        let cooling = |placement: &Placement| Some(seen.memory.refusals.get(shape)?.cooling.get(placement)?.until);
        let open = placements(config, zones).find(|placement| match cooling(placement) {
            Some(until) if until > seen.now => {
                keep_earliest(&mut plan.recheck, until);
                false
            }
            _ => true,
        });
        if let Some(placement) = open {
            // Each set has its own pinned image.
            groups
                .entry((shape.clone(), placement, drover_api::keys::owner_uid(&machine.metadata)))
                .or_default()
                .push(machine.clone());
        }
    }
    for ((shape, placement, _), machines) in groups {
        let lookup = seen.memory.lookups.get(&shape).map_or(Timestamp::MIN, |backoff| backoff.until);
        for batch in machines.chunks(LARGEST) {
            let oldest = batch[0].metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
            let gathered = if seen.pools_growing && batch.len() < LARGEST { oldest + GATHER } else { Timestamp::MIN };
            let action = Action::Store { machines: batch.to_vec(), placement: placement.clone() };
            plan.at(seen.now, gathered.max(seen.memory.next_round).max(lookup), action);
        }
    }
}

/// The next type, then the next zone, and only then on-demand capacity in place of spot.
fn placements<'a>(config: &'a MachineConfig, zones: &'a [String]) -> impl Iterator<Item = Placement> + 'a {
    let or_default =
        |choices: &'a [String]| choices.iter().cloned().map(Some).chain(choices.is_empty().then_some(None));
    let markets: &[bool] = match config.vm.capacity {
        Capacity::OnDemand => &[false],
        Capacity::Spot => &[true],
        Capacity::PreferSpot => &[true, false],
    };
    markets.iter().flat_map(move |&spot| {
        or_default(zones).flat_map(move |zone| {
            or_default(&config.vm.types).map(move |vm_type| Placement { vm_type, zone: zone.clone(), spot })
        })
    })
}

/// Machines of one shape have the same user data, and can share a call.
pub fn shape(config: &MachineConfig) -> String {
    let rest = to_json(&(config.role, &config.vm, &config.node)).to_string();
    names::digest(&[&Fingerprint::of(config).checksum(), &rest], 16)
}

/// Whether a refusal shows that the launch has no VMs, and never will.
///
/// If an earlier call went unanswered, most refusals of a repeat say nothing about it. A lack of capacity does,
/// since a repeat of a launch that worked needs none; so does a launch whose VMs would be listed by now.
pub fn is_final_refusal(code: ErrorCode, unsent: bool, listed_by_now: bool) -> bool {
    match code {
        ErrorCode::Unavailable | ErrorCode::Throttled => false,
        ErrorCode::NoCapacity => true,
        ErrorCode::QuotaExceeded | ErrorCode::Unauthorized | ErrorCode::InvalidImage | ErrorCode::InvalidRequest => {
            unsent || listed_by_now
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::launch::{Frozen, Member, Outcome};

    const NOW: Timestamp = Timestamp::constant(1_000_000, 0);

    fn machine(name: &str, extra: serde_json::Value) -> Arc<Machine> {
        let mut object = json!({
            "metadata": {"name": name, "uid": name, "creationTimestamp": NOW},
            "spec": {"clusterName": "c", "version": "v1.34.3"},
        });
        crate::bootstrap::merge(&mut object, &extra);
        Arc::new(serde_json::from_value(object).unwrap())
    }

    fn launch(vms: Option<&[&str]>) -> Arc<Launch> {
        let members = ["a", "b"].map(|name| Member::of(&machine(name, json!({}))));
        let request = json!({
            "id": "id", "count": 2, "role": "Worker", "version": "v1.34.3", "kubeadmVersion": "v1.34.3",
            "placement": {"spot": false}, "userData": "", "vm": {}, "imageID": "i",
        });
        let token = crate::bootstrap::Token::generate();
        let frozen = json!({"request": request, "members": members, "shape": "", "applied": {"version": "v1.34.3"}, "token": token});
        let outcome = vms.map(|vms| json!({"vms": vms, "launchedAt": NOW, "type": "t", "imageID": "i"}));
        Arc::new(Launch {
            metadata: Default::default(),
            frozen: serde_json::from_value::<Frozen>(frozen).unwrap(),
            outcome: outcome.map(|outcome| serde_json::from_value::<Outcome>(outcome).unwrap()),
        })
    }

    fn steps(seen: &Observed) -> Vec<String> {
        let describe = |action: Action| match action {
            Action::Store { machines, placement } => {
                format!(
                    "store {} {}/{}",
                    machines.len(),
                    placement.vm_type.unwrap_or_default(),
                    placement.zone.unwrap_or_default()
                )
            }
            Action::Send(_) => "send".into(),
            Action::LookFor(_) => "look".into(),
            Action::ExtendToken(_) => "extend".into(),
            Action::End(_, ids) => format!("end {}", ids.join(" ")),
            Action::Retire(_) => "retire".into(),
        };
        plan(seen).actions.into_iter().map(describe).collect()
    }

    #[test]
    fn a_stored_launch_is_seen_through() {
        let waiting = || Fate::Exists(machine("a", json!({})));
        let has = |id: &str, state: &str| {
            Fate::Exists(machine("a", json!({"spec": {"providerID": id}, "status": {"state": state}})))
        };
        let both: Option<&[&str]> = Some(&["x", "y"]);
        let cases = [
            ("not answered", None, false, [waiting(), waiting()], "send"),
            ("may have been sent", None, false, [Fate::Gone, Fate::Gone], "look"),
            ("one is served by another", None, false, [waiting(), Fate::Contested], "look"),
            ("never sent", None, true, [waiting(), Fate::Gone], "retire"),
            ("one is joining", both, false, [has("x", "Running"), has("y", "Pending")], "extend"),
            ("one cannot be read", both, false, [has("x", "Running"), Fate::Unknown], "extend"),
            ("all have joined", both, false, [has("x", "Running"), has("y", "Running")], "retire"),
            ("one was left over", Some(&["x"]), false, [has("x", "Running"), waiting()], "retire"),
            ("one has gone", both, false, [has("x", "Running"), Fate::Gone], "end y"),
            ("one was lost", both, false, [has("x", "Running"), Fate::Lost], "retire"),
            ("one has another VM", both, false, [has("z", "Running"), has("y", "Running")], "end x"),
        ];
        for (case, vms, unsent, fates, wanted) in cases {
            let memory = Memory {
                progress: [("id".into(), Progress { unsent, ..Default::default() })].into(),
                ..Default::default()
            };
            let launches = vec![(launch(vms), fates.to_vec())];
            assert_eq!(
                steps(&Observed { now: NOW, launches, candidates: vec![], pools_growing: false, memory: &memory }),
                [wanted],
                "{case}"
            );
        }
    }

    #[test]
    fn like_machines_share_a_launch_and_move_on_when_there_is_no_capacity() {
        let typed = machine("m", json!({"spec": {"vm": {"types": ["big", "small"]}}}));
        let steps_with = |count: usize, full: &[(&str, &str)], pools_growing: bool| {
            let cooling = full.iter().map(|(vm_type, zone)| {
                let placement =
                    Placement { vm_type: Some(vm_type.to_string()), zone: Some(zone.to_string()), spot: false };
                (placement, Backoff { failures: 1, until: Timestamp::MAX })
            });
            let refusals = [(shape(&typed.spec.config), Refusals { last: None, cooling: cooling.collect() })].into();
            let candidates =
                (0..count).map(|_| Candidate { machine: typed.clone(), zones: vec!["a".into(), "b".into()] }).collect();
            steps(&Observed {
                now: NOW,
                launches: vec![],
                candidates,
                pools_growing,
                memory: &Memory { refusals, ..Default::default() },
            })
        };
        assert_eq!(steps_with(600, &[], false), ["store 500 big/a", "store 100 big/a"]);
        assert_eq!(steps_with(600, &[], true), ["store 500 big/a"]);
        assert_eq!(steps_with(2, &[("big", "a")], false), ["store 2 small/a"]);
        assert_eq!(steps_with(2, &[("big", "a"), ("small", "a")], false), ["store 2 big/b"]);
        assert!(steps_with(2, &[("big", "a"), ("small", "a"), ("big", "b"), ("small", "b")], false).is_empty());
    }
}
