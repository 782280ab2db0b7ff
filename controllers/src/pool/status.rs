//! What a pool reports.

use drover_api::{Activity, Machine, PoolSpec, PoolStatus, Timestamp, Verdict};
use kube::core::ObjectMeta;

use super::member::{Health, Member};
use crate::runtime::{Entry, entry_meta};

pub type Roster<'a> = [(&'a Entry<Machine>, &'a Member)];

pub fn counts(roster: &Roster) -> PoolStatus {
    let count = |holds: fn(&Member) -> bool| {
        roster.iter().filter(|(_, member)| !member.leaving && holds(member)).count() as u32
    };
    PoolStatus {
        replicas: roster.len() as u32,
        ready_replicas: count(|member| matches!(member.health, Health::Available | Health::Ready(_))),
        available_replicas: count(|member| member.health == Health::Available),
        up_to_date_replicas: count(|member| member.up_to_date),
        ..PoolStatus::default()
    }
}

pub fn verdict(wanted: u32, roster: &Roster) -> Verdict {
    let counts = counts(roster);
    if counts.replicas == wanted && counts.available_replicas == wanted {
        return Verdict::ready();
    }
    let tally = format!("{} of {wanted} Machines are available", counts.available_replicas);
    let blockers = roster.iter().filter(|(_, member)| member.leaving || member.health != Health::Available).filter_map(
        |(entry, member)| {
            let verdict = match entry {
                Err(unreadable) => Verdict::stalled(
                    "Unreadable",
                    format!("it cannot be read: {unreadable}; mend it with kubectl edit"),
                ),
                Ok(_) if matches!(member.health, Health::Ready(_)) && !member.leaving => {
                    Verdict::working("WaitingForMinReady", "it has not been Ready for minReady yet")
                }
                Ok(machine) => machine.verdict().filter(|verdict| !verdict.message.is_empty())?,
            };
            let name = entry_meta(entry).name.as_deref().unwrap_or_default();
            Some((verdict.activity == Activity::Stalled && member.health != Health::Failed, name, verdict))
        },
    );
    match blockers.min_by_key(|(stalled, name, _)| (!stalled, *name)) {
        Some((true, name, verdict)) => Verdict::stalled(verdict.reason, format!("Machine {name}: {}", verdict.message)),
        Some((false, name, verdict)) => {
            Verdict::working(verdict.reason, format!("{tally}; Machine {name}: {}", verdict.message))
        }
        None => Verdict::working("Scaling", tally),
    }
}

pub fn status(
    meta: &ObjectMeta,
    spec: &PoolSpec,
    before: Option<&PoolStatus>,
    roster: &Roster,
    verdict: &Verdict,
    now: Timestamp,
) -> PoolStatus {
    let labels = spec.selector.iter().flat_map(|selector| &selector.match_labels);
    PoolStatus {
        selector: labels.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","),
        conditions: verdict.conditions(before.map_or(&[], |status| &status.conditions), meta.generation, now),
        observed_generation: meta.generation,
        ..counts(roster)
    }
}

/// Whether a change is one that someone may be waiting for, and not just progress.
pub fn is_news(before: Option<&PoolStatus>, after: &PoolStatus) -> bool {
    let gist = |status: &PoolStatus| {
        (status.observed_generation, Verdict::read(&status.conditions).map(|verdict| (verdict.ready, verdict.activity)))
    };
    before.map(gist) != Some(gist(after))
}
