//! Decides the next repairs for one pool. No I/O, and no clock of its own.

use drover_api::{
    API_SERVER_DOWN, Fingerprint, Machine, READY, RepairAction, SignedDuration, Span, State, Timestamp, Truth,
    UpdatePolicy, find_condition, keys, stored,
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::observe::{Count, Pool, zone};

/// After this many recreations in a row whose results failed too, a person must look.
const MOST_RECREATIONS: u32 = 4;
/// A VM that served for this long was a sound replacement, whatever befell it later.
const PROVEN: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "action", content = "reason")]
pub enum Decision {
    Reboot,
    Recreate,
    /// Something will happen by itself.
    Wait(String),
    /// The repairer holds back.
    Hold(String),
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub namespace: String,
    pub cluster: String,
    pub machine: String,
    pub finding: String,
    #[serde(flatten)]
    pub decision: Decision,
}

/// Recreations in a row, each of a VM that the one before had led to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Streak {
    pub count: u32,
    pub last: Timestamp,
    template: String,
}

pub struct Plan {
    /// One for each of the pool's Machines that are down.
    pub findings: Vec<Finding>,
    /// For each that is to be recreated, the streak that this makes.
    pub streaks: Vec<Option<Streak>>,
}

pub enum Symptom {
    Unhealthy { since: Timestamp, what: String },
    NeverJoined { launched: Timestamp },
    Failed,
}

pub fn symptom(machine: &Machine, pool: &Pool, now: Timestamp) -> Option<Symptom> {
    let status = machine.status.as_ref()?;
    match status.state? {
        State::Terminating => None,
        State::Failed => Some(Symptom::Failed),
        State::Pending => {
            let launched = machine.record()?.launched_at;
            (now >= later(launched.max(pool.answers_since), pool.policy.join_timeout.0))
                .then_some(Symptom::NeverJoined { launched })
        }
        // An update takes a Machine out of service on purpose, and ends by itself.
        State::Running if status.in_progress.is_some() => None,
        State::Running => {
            let unready = find_condition(&status.conditions, READY).filter(|ready| ready.status != Truth::True);
            let unready = unready.map(|ready| (ready.last_transition_time.0, ready.reason.clone()));
            let named = status.node_conditions.iter().filter(|found| pool.policy.conditions.contains(&found.state));
            let named = named.map(|found| (found.since.0, format!("{}={:?}", found.state.kind, found.state.status)));
            unready
                .into_iter()
                .chain(named)
                .min()
                .map(|(since, what)| Symptom::Unhealthy { since: since.max(pool.answers_since), what })
        }
    }
}

/// Users can write any time into an annotation, and one pool's must not end the run for all.
fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

fn rounded(duration: SignedDuration) -> Span {
    Span(SignedDuration::from_secs(duration.as_secs().max(0)))
}

/// Says so if too many Machines are down together. They probably share a cause, which new machines would not cure.
fn outage(pool: &Pool, count: Count, place: &str) -> Option<String> {
    let (Count { size, down }, most) = (count, pool.policy.max_unhealthy);
    (down > most.rounded_down(size).max(1))
        .then(|| format!("{down} of {size} Machines{place} are down, which is more than maxUnhealthy ({most})"))
}

/// Why a Machine is left as it is, whatever its symptom.
fn hold(machine: &Machine, pool: &Pool) -> Option<String> {
    let paused = keys::is_marked(&machine.metadata, keys::PAUSED).then(|| "the Machine is paused".into());
    let in_pool = || outage(pool, Count { size: pool.size, down: pool.down.len() }, "");
    let in_zone = || {
        let zone = zone(machine)?;
        outage(pool, *pool.census.zones.get(zone)?, &format!(" in zone {zone}"))
    };
    let in_cluster = || outage(pool, pool.census.cluster, " in the cluster");
    let own = pool.hold.clone().or(paused);
    match &pool.unreachable {
        // The rest of the cluster is unknown because of this Machine.
        Some(_) if is_api_server_down(machine) => own.or_else(in_pool),
        unreachable => own.or(unreachable.clone()).or_else(in_pool).or_else(in_zone).or_else(in_cluster),
    }
}

fn is_api_server_down(machine: &Machine) -> bool {
    machine.verdict().is_some_and(|said| said.reason == API_SERVER_DOWN)
}

pub fn plan(pool: &Pool, now: Timestamp) -> Plan {
    let decide = |machine: &Machine| {
        let symptom = symptom(machine, pool, now).unwrap_or(Symptom::Failed);
        let finding = match &symptom {
            Symptom::Unhealthy { since, what } => format!("{what} for {}", rounded(now.duration_since(*since))),
            Symptom::NeverJoined { launched } => format!("not joined after {}", rounded(now.duration_since(*launched))),
            Symptom::Failed => "Failed".into(),
        };
        let (decision, streak) = match hold(machine, pool)
            .map_or_else(|| next_step(machine, &symptom, pool, now), Decision::Hold)
        {
            Decision::Recreate if is_api_server_down(machine) => {
                (Decision::Hold("it has the only copy of the cluster's data; see docs/control-plane.md".into()), None)
            }
            Decision::Recreate => pace(machine, &symptom, pool, now)
                .map_or_else(|held| (held, None), |streak| (Decision::Recreate, Some(streak))),
            other => (other, None),
        };
        let (namespace, cluster) = (machine.namespace().unwrap_or_default(), machine.spec.cluster_name.clone());
        (Finding { namespace, cluster, machine: machine.name_any(), finding, decision }, streak)
    };
    let (findings, streaks) = pool.down.iter().map(decide).unzip();
    Plan { findings, streaks }
}

fn next_step(machine: &Machine, symptom: &Symptom, pool: &Pool, now: Timestamp) -> Decision {
    let (policy, has_pool) = (&pool.policy, pool.owner.is_some());
    let pending = machine.pending_repair();
    if pending == Some(RepairAction::Recreate) {
        return Decision::Wait("a new VM has been asked for".into());
    }
    let (since, untried) = match symptom {
        Symptom::Failed if has_pool => return Decision::Wait("its pool replaces it".into()),
        Symptom::Failed => return Decision::Hold("it has no VM; delete it, and create it again".into()),
        // The boot script runs only once, so a reboot cannot help.
        Symptom::NeverJoined { .. } if policy.steps.contains(&RepairAction::Recreate) => {
            return recreate(machine, has_pool);
        }
        Symptom::NeverJoined { .. } => return Decision::Hold("repair.steps has no Recreate".into()),
        Symptom::Unhealthy { since, .. } => {
            let asked =
                keys::annotation(&machine.metadata, keys::REPAIR_ASKED).and_then(|time| time.parse::<Timestamp>().ok());
            // A step helped if the Machine was then well for as long as it may be ill.
            let tried = machine.spec.repair.zip(asked).filter(|(last, asked)| {
                last.action == RepairAction::Reboot && *since < later(*asked, policy.unhealthy_after.0)
            });
            let done = tried
                .and_then(|(last, _)| policy.steps.iter().position(|step| *step == last.action))
                .map_or(0, |index| index + 1);
            (tried.map_or(*since, |(_, asked)| asked.max(*since)), &policy.steps[done..])
        }
    };
    let left = later(since, policy.unhealthy_after.0).duration_since(now);
    match untried.first() {
        None if policy.steps.is_empty() => Decision::Hold("repair.steps is empty".into()),
        _ if left.is_positive() => {
            Decision::Wait(format!("it has {} more to recover", rounded(left + SignedDuration::from_secs(1))))
        }
        None => Decision::Hold("every step has been tried".into()),
        Some(RepairAction::Reboot) => Decision::Reboot,
        Some(RepairAction::Recreate) if machine.spec.config.policy() == UpdatePolicy::InPlace => {
            Decision::Hold("a reboot has not helped, and updatePolicy InPlace allows no new VM".into())
        }
        Some(RepairAction::Recreate) => recreate(machine, has_pool),
    }
}

fn recreate(machine: &Machine, has_pool: bool) -> Decision {
    if machine.is_control_plane() && !has_pool {
        Decision::Hold("only a MachineDeployment replaces a control plane Machine".into())
    } else {
        Decision::Recreate
    }
}

/// Slows down, and then stops, recreations whose results fail in their turn.
fn pace(machine: &Machine, symptom: &Symptom, pool: &Pool, now: Timestamp) -> Result<Streak, Decision> {
    let (noted, template) = match &pool.owner {
        Some(_) => (pool.streak.as_deref(), pool.template.clone()),
        None => {
            (keys::annotation(&machine.metadata, keys::RECREATIONS), Fingerprint::of(&machine.spec.config).checksum())
        }
    };
    let before = noted
        .and_then(|text| stored::read::<Streak>(text).ok())
        .filter(|streak| streak.template == template)
        .unwrap_or_default();
    let launched = machine.record().map(|record| record.launched_at).unwrap_or_default();
    let was_proven = matches!(symptom, Symptom::Unhealthy { since, .. } if *since > later(launched, PROVEN));
    if was_proven || launched < before.last {
        // Its failure says nothing about replacements.
        let is_recent = now < later(before.last, PROVEN);
        return Ok(Streak {
            count: if is_recent { before.count.max(1) } else { 1 },
            last: if is_recent { before.last } else { now },
            template,
        });
    }
    if before.count >= MOST_RECREATIONS {
        let why = format!(
            "{} replacements in a row have failed; mend the template, or remove the annotation {}",
            before.count,
            keys::RECREATIONS
        );
        return Err(Decision::Hold(why));
    }
    let left = later(before.last, pool.policy.join_timeout.0 * (1 << before.count)).duration_since(now);
    if before.count > 0 && left.is_positive() {
        return Err(Decision::Wait(format!(
            "its predecessor failed too, so the next try is in {}",
            rounded(left + SignedDuration::from_secs(1))
        )));
    }
    Ok(Streak { count: before.count + 1, last: now, template })
}

#[cfg(test)]
mod tests {
    use drover_api::to_json;
    use serde_json::{Value, json};

    use super::*;
    use crate::Policy;

    fn at(minutes: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_mins(10_000 + minutes)
    }

    fn machine(state: &str, launched: i64, unready_since: i64) -> Value {
        let record = json!({"machine": "m", "providerID": "sim://m", "launchedAt": at(launched), "type": "", "imageID": "", "applied": {"version": "v1.34.3"}, "repairs": 1});
        json!({
            "metadata": {"name": "m", "annotations": {keys::RECORD: record.to_string()}},
            "spec": {"clusterName": "c", "version": "v1.34.3", "providerID": "sim://m"},
            "status": {"state": state, "conditions": [{"type": READY, "status": "False", "reason": "NodeNotReady", "lastTransitionTime": at(unready_since)}]},
        })
    }

    fn rebooted(unready_since: i64, asked: i64) -> Value {
        let mut machine = machine("Running", -500, unready_since);
        machine["spec"]["repair"] = json!({"action": "Reboot", "requests": 1});
        machine["metadata"]["annotations"][keys::REPAIR_ASKED] = json!(at(asked));
        machine
    }

    fn pool(size: usize, down: &[Value]) -> Pool {
        let down = down.iter().map(|machine| serde_json::from_value(machine.clone()).unwrap()).collect();
        Pool {
            owner: Some(Default::default()),
            streak: None,
            template: "t".into(),
            policy: Policy::default(),
            hold: None,
            unreachable: None,
            census: Default::default(),
            answers_since: at(-1000),
            size,
            down,
        }
    }

    fn action(pool: &Pool, now: i64) -> String {
        to_json(&plan(pool, at(now)).findings[0])["action"].as_str().unwrap().into()
    }

    #[test]
    fn repair_escalates_unless_the_outage_is_wide() {
        let ill = |since| machine("Running", -500, since);
        let mut in_place = rebooted(-20, -10);
        in_place["spec"]["updatePolicy"] = json!("InPlace");
        let cases = [
            ("within its grace", pool(3, &[ill(-4)]), "Wait"),
            ("overdue", pool(3, &[ill(-6)]), "Reboot"),
            ("alone in its pool", pool(1, &[ill(-6)]), "Reboot"),
            ("just rebooted", pool(3, &[rebooted(-20, -2)]), "Wait"),
            ("the reboot did not help", pool(3, &[rebooted(-20, -10)]), "Recreate"),
            ("it helped for a minute", pool(3, &[rebooted(-9, -10)]), "Recreate"),
            ("it helped for an hour", pool(3, &[rebooted(-9, -70)]), "Reboot"),
            ("its VM must be kept", pool(3, &[in_place]), "Hold"),
            ("never joined", pool(3, &[machine("Pending", -16, -16)]), "Recreate"),
            ("two of five", pool(5, &[ill(-6), ill(-1)]), "Reboot"),
            ("six of nine", pool(9, &vec![ill(-60); 6]), "Hold"),
            ("the cluster has only just answered", Pool { answers_since: at(-1), ..pool(3, &[ill(-60)]) }, "Wait"),
        ];
        for (case, pool, wanted) in cases {
            assert_eq!(action(&pool, 0), wanted, "{case}");
        }
    }

    #[test]
    fn an_outage_of_a_zone_or_of_the_cluster_is_not_repaired() {
        let mut ill = machine("Running", -500, -6);
        ill["status"]["applied"] =
            json!({"version": "v1.34.3", "imageID": "", "type": "", "failureDomain": "a", "checksum": ""});
        let action_with = |in_zone: (usize, usize), in_cluster: (usize, usize)| {
            let [zone, cluster] = [in_zone, in_cluster].map(|(down, size)| Count { size, down });
            let census = crate::observe::Census { cluster, zones: [("a".into(), zone)].into() }.into();
            action(&Pool { census, ..pool(9, std::slice::from_ref(&ill)) }, 0)
        };
        assert_eq!(action_with((1, 1), (1, 9)), "Reboot");
        assert_eq!(action_with((3, 3), (3, 9)), "Hold");
        assert_eq!(action_with((1, 3), (5, 9)), "Hold");
    }

    #[test]
    fn the_join_clock_starts_only_once_the_cluster_answers() {
        let early = Pool { answers_since: at(-1), ..pool(3, &[machine("Pending", -30, -30)]) };
        assert!(symptom(&early.down[0], &early, at(0)).is_none());
        assert!(symptom(&early.down[0], &early, at(14)).is_some());
    }

    #[test]
    fn replacements_that_keep_failing_slow_down_and_stop() {
        let (mut streak, mut launched, mut recreations) = (None, 0, Vec::new());
        for now in 0..2_000 {
            let pool = Pool { streak: streak.clone(), ..pool(3, &[machine("Pending", launched, launched)]) };
            if symptom(&pool.down[0], &pool, at(now)).is_some()
                && let Some(next) = plan(&pool, at(now)).streaks.remove(0)
            {
                (streak, launched) = (Some(stored::write(&next)), now + 1);
                recreations.push(now);
            }
        }
        assert_eq!(recreations, [15, 45, 105, 225]);
        assert_eq!(
            action(&Pool { streak, template: "mended".into(), ..pool(3, &[machine("Pending", 300, 300)]) }, 2_000),
            "Recreate"
        );
    }
}
