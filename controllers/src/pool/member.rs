//! A Machine as its pool's planner sees it.

use drover_api::{
    Actual, Change, Fingerprint, Forbidden, Machine, MachineSet, Method, READY, RepairAction, STALLED, SignedDuration,
    State, Step, Timestamp, Truth, UpdatePolicy, Wanted, find_condition, keys,
};

use crate::{
    launch::shape,
    runtime::{Entry, entry_meta},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub created: Timestamp,
    pub zone: Option<String>,
    pub health: Health,
    /// When it last became Ready.
    pub ready_since: Option<Timestamp>,
    pub leaving: bool,
    /// It is leaving, and its VM has gone already.
    pub has_lost_vm: bool,
    /// Picked for the next scale-down.
    pub marked: bool,
    /// Stands in while others are updated in place.
    pub spare: bool,
    /// Paused, or unreadable.
    pub untouchable: bool,
    /// What it takes to bring it to the goal. `None` if it is in the goal's set, and has all that the goal asks for.
    pub needs: Option<Method>,
    pub update: Updating,
    /// A repair asks for a new VM.
    pub is_condemned: bool,
    /// The goal's rollout made it or updated it, so it shows whether the goal works.
    pub is_trial: bool,
    pub is_stalled: bool,
    /// Its controller has passed what applies live on to the Node and the VM.
    pub has_caught_up: bool,
    /// It is available and needs nothing, and time alone will not change that.
    pub is_settled: bool,
    /// It is known to have all that its set passes on live.
    pub is_stamped: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Available,
    /// Ready, but not yet for long enough.
    Ready,
    /// It has served, and may again.
    Unready,
    /// It has never served.
    Joining,
    /// It has a VM, and no status, or none that tells its health.
    Unobserved,
    Failed,
    /// Failed, and a replacement from the goal would fail in the same way.
    Doomed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Updating {
    #[default]
    No,
    /// It may still be called off.
    Draining,
    Applying,
    /// Its update to the goal failed.
    Failed,
}

/// What the Machines are measured against.
pub struct Goal<'a> {
    pub wanted: Wanted<'a>,
    /// The set that records it, once there is one.
    pub set: Option<&'a MachineSet>,
    pub restart_after: Option<Timestamp>,
    pub retry: Option<&'a str>,
    pub min_ready: SignedDuration,
}

/// Whether the Machine's Node is Ready, where that can be seen.
pub type NodeCheck<'a> = &'a (dyn Fn(&Machine) -> Option<bool> + Sync);

/// One member for each entry, and the first reason, if any, for which the goal must not be pursued.
pub type Measured = (Vec<Member>, Option<Forbidden>);

impl Goal<'_> {
    fn owns(&self, machine: &Machine) -> bool {
        self.set.is_some_and(|set| keys::owner_uid(&machine.metadata) == set.metadata.uid.as_deref())
    }

    fn allows_zone(&self, zone: Option<&String>) -> bool {
        self.wanted.zones.is_empty() || zone.is_none_or(|zone| self.wanted.zones.contains(zone))
    }

    fn allows(&self, applied: &drover_api::Applied) -> bool {
        let types = &self.wanted.config.vm.types;
        (types.is_empty() || types.contains(&applied.vm_type)) && self.allows_zone(applied.failure_domain.as_ref())
    }

    pub fn change(&self, machine: &Machine) -> Result<Change, Forbidden> {
        let has_joined = machine.has_joined();
        let mut actual = match machine.record().filter(|record| !record.is_lost) {
            Some(record) => Actual::of(record, has_joined && machine.state() != Some(State::Failed)),
            None => Actual {
                applied: Fingerprint::of(&machine.spec.config),
                vm_type: None,
                zone: None,
                has_joined,
                restart: None,
            },
        };
        actual.zone = actual.zone.or_else(|| machine.spec.failure_domain.clone());
        let created = machine.metadata.creation_timestamp.as_ref().map(|time| time.0);
        // The goal's own Machines are never too old, whatever the clocks say.
        actual.restart =
            self.restart_after.filter(|time| !self.owns(machine) && created < Some(*time)).map(|time| time.to_string());
        self.wanted.change(&actual)
    }

    pub fn measure(&self, machines: &[Entry<Machine>], node_is_ready: NodeCheck, now: Timestamp) -> Measured {
        let (checksum, mut forbidden) = (self.wanted.fingerprint.checksum(), None);
        let revision = self.set.map(|set| set.revision().to_string());
        let member = |entry: &Entry<Machine>| {
            let meta = entry_meta(entry);
            let mut member = Member {
                created: meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default(),
                health: Health::Unready,
                leaving: meta.deletion_timestamp.is_some(),
                marked: keys::is_marked(meta, keys::DELETE_MACHINE),
                spare: keys::is_marked(meta, keys::SPARE),
                untouchable: entry.is_err() || keys::is_marked(meta, keys::PAUSED),
                ..Member::default()
            };
            let Ok(machine) = entry else { return member };
            let (status, owned) = (machine.status.as_ref(), self.owns(machine));
            let applied = status.and_then(|status| status.applied.as_ref());
            let stalled = status.and_then(|status| find_condition(&status.conditions, STALLED));
            member.is_stalled = stalled.is_some_and(|stalled| stalled.status == Truth::True);
            member.has_caught_up = status.is_some_and(|status| status.observed_generation == meta.generation);
            member.zone = machine.spec.failure_domain.clone().or_else(|| applied?.failure_domain.clone());
            member.has_lost_vm = member.leaving && machine.deletion_step() == Some(Step::DeleteNode);
            member.is_trial = owned && keys::annotation(meta, keys::REVISION) == revision.as_deref();
            (member.health, member.ready_since) = self.health(machine, node_is_ready, now);
            // Nearly all Machines are settled, and their status shows it without their record being parsed.
            let is_settled = owned
                && status.is_some_and(|status| status.in_progress.is_none())
                && applied
                    .map_or(machine.vm_id().is_none(), |applied| applied.checksum == checksum && self.allows(applied));
            if !is_settled {
                // It cannot be updated, and cannot be relied on to be what its spec says.
                if member.ready_since.is_some() && machine.record().is_some_and(|record| record.is_lost) {
                    (member.health, member.ready_since) = (Health::Unready, None);
                }
                member.update = self.updating(machine, &checksum);
                member.needs = match self.change(machine) {
                    Ok(change) => Some(change.method).filter(|method| !(owned && *method == Method::Live)),
                    Err(why) => {
                        forbidden = forbidden.take().or((!member.leaving).then_some(why));
                        Some(Method::Recreate)
                    }
                };
            }
            // A canary whose update failed proves nothing to a rollout that is tried again.
            member.is_trial &= member.needs != Some(Method::InPlace)
                || member.is_busy()
                || keys::annotation(meta, keys::RETRY) == self.retry;
            let repair = machine.pending_repair();
            member.is_settled = is_settled && member.is_available() && repair.is_none();
            match repair.filter(|_| !member.has_failed()) {
                Some(RepairAction::Recreate)
                    if member.is_worthless() || machine.spec.config.policy() != UpdatePolicy::InPlace =>
                {
                    (member.is_condemned, member.needs) = (true, Some(Method::Recreate));
                }
                Some(RepairAction::Reboot)
                    if keys::annotation(meta, keys::REBOOT_GRANTED).and_then(|granted| granted.parse().ok())
                        == machine.spec.repair.map(|asked| asked.requests) =>
                {
                    member.update = Updating::Applying;
                }
                Some(RepairAction::Reboot) if member.is_available() && member.needs.is_none() => {
                    member.needs = Some(Method::InPlace)
                }
                _ => {}
            }
            // A retried rollout starts afresh with the Machines that never came up.
            let is_stillborn = matches!(member.health, Health::Joining | Health::Doomed);
            if member.is_trial && is_stillborn && keys::annotation(meta, keys::RETRY) != self.retry {
                (member.needs, member.is_trial, member.health) = (Some(Method::Recreate), false, Health::Joining);
            }
            // A reboot that began while the Node was down needed no grant, and the Node may seem Ready in the middle of it.
            let is_rebooting = repair.is_some() && machine.record().is_some_and(|record| record.updating().is_some());
            if (is_rebooting || matches!(member.update, Updating::Draining | Updating::Applying))
                && matches!(member.health, Health::Available | Health::Ready)
            {
                (member.health, member.ready_since) = (Health::Unready, None);
            }
            member
        };
        (machines.iter().map(member).collect(), forbidden)
    }

    fn updating(&self, machine: &Machine, checksum: &str) -> Updating {
        let (meta, Some(record)) = (&machine.metadata, machine.record().filter(|record| !record.is_lost)) else {
            return Updating::No;
        };
        let retry = keys::annotation(meta, keys::RETRY);
        let granted =
            keys::annotation(meta, keys::UPDATE_GRANTED).filter(|granted| *granted != record.applied.checksum());
        let is_reported = machine.status.as_ref().is_none_or(|status| status.in_progress.is_none());
        match &record.update {
            Some(update) if matches!(update.purpose, drover_api::Purpose::Repair { .. }) => Updating::No,
            Some(update) if update.failure.is_none() => {
                if update.step == Step::Drain {
                    Updating::Draining
                } else {
                    Updating::Applying
                }
            }
            // It has ended, and its status is about to say how.
            _ if !is_reported => Updating::Applying,
            Some(failed)
                if failed.retry.as_deref() == retry
                    && granted.is_none_or(|granted| granted == failed.to.checksum()) =>
            {
                if failed.to.checksum() == checksum && retry == self.retry { Updating::Failed } else { Updating::No }
            }
            _ if granted.is_some() => Updating::Draining,
            _ => Updating::No,
        }
    }

    fn health(&self, machine: &Machine, node_is_ready: NodeCheck, now: Timestamp) -> (Health, Option<Timestamp>) {
        let Some(status) = machine.status.as_ref().filter(|status| status.state.is_some()) else {
            let health = match machine.vm_id() {
                None => Health::Joining,
                Some(_) if keys::is_marked(&machine.metadata, keys::PAUSED) => Health::Unready,
                Some(_) => Health::Unobserved,
            };
            return (health, None);
        };
        let ready = find_condition(&status.conditions, READY);
        if ready.is_some_and(|ready| ready.status == Truth::Unknown)
            && !keys::is_marked(&machine.metadata, keys::PAUSED)
        {
            return (Health::Unobserved, None);
        }
        let ready = ready.filter(|ready| ready.status == Truth::True);
        // A status can be behind the Node, as it is just after the manager has started.
        let since = ready.map(|ready| ready.last_transition_time.0).filter(|_| node_is_ready(machine) != Some(false));
        let health = match (status.state, since) {
            (Some(State::Failed), _) => {
                let refused = status
                    .last_operation
                    .as_ref()
                    .and_then(|last| last.error_code)
                    .is_some_and(|code| code.is_permanent());
                let is_alike = self.owns(machine) && self.allows_zone(machine.spec.failure_domain.as_ref());
                if refused && is_alike && shape(&machine.spec.config) == shape(self.wanted.config) {
                    Health::Doomed
                } else {
                    Health::Failed
                }
            }
            (Some(State::Pending), _) if node_is_ready(machine) != Some(true) => Health::Joining,
            (_, None) => Health::Unready,
            (_, Some(since)) if now >= since + self.min_ready => Health::Available,
            (_, Some(_)) => Health::Ready,
        };
        (health, since)
    }
}

/// The one Machine that may be down by default is for updates in place, and no recreation may take its place.
pub fn roll_in_place(members: &[Member]) -> bool {
    let staying = || members.iter().filter(|member| !member.leaving);
    staying().any(|member| member.needs == Some(Method::InPlace) || member.is_busy())
        && !staying().any(|member| member.needs == Some(Method::Recreate) && member.is_available())
}

impl Member {
    /// It needs more than can be applied live.
    pub fn is_outdated(&self) -> bool {
        self.needs > Some(Method::Live)
    }

    pub fn is_available(&self) -> bool {
        !self.leaving && self.health == Health::Available
    }

    /// It is Ready, though perhaps not yet for `minReady`.
    pub fn serves(&self) -> bool {
        !self.leaving && matches!(self.health, Health::Available | Health::Ready)
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.update, Updating::Draining | Updating::Applying)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.health, Health::Failed | Health::Doomed)
    }

    /// Losing it takes nothing from anyone.
    pub fn is_worthless(&self) -> bool {
        self.health == Health::Joining || self.has_failed()
    }

    /// The lowest goes first in a scale-down.
    pub fn worth(&self) -> u8 {
        match self.health {
            _ if self.marked => 0,
            Health::Failed | Health::Doomed => 1,
            Health::Joining => 2,
            _ if self.spare => 3,
            Health::Unready | Health::Unobserved => 4,
            Health::Ready => 5,
            Health::Available if self.is_outdated() => 6,
            Health::Available => 7,
        }
    }
}
