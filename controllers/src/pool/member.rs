//! A Machine as its pool's planner sees it.

use drover_api::{Machine, PoolSpec, READY, State, Timestamp, Truth, find_condition, keys, names};

use crate::{
    runtime::{Entry, entry_meta},
    workload::Workload,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub created: Timestamp,
    pub zone: Option<String>,
    pub health: Health,
    pub leaving: bool,
    /// Picked for the next scale-down.
    pub marked: bool,
    /// Paused, or unreadable.
    pub untouchable: bool,
    pub up_to_date: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Available,
    /// Ready, and available from this time on.
    Ready(Timestamp),
    Unready,
    /// It has a VM, and its status is missing or behind.
    Unobserved,
    Failed,
    /// Failed, and a replacement would fail in the same way.
    Doomed,
}

impl Member {
    pub fn of(
        entry: &Entry<Machine>,
        pool: &PoolSpec,
        checksum: &str,
        workload: Option<&Workload>,
        now: Timestamp,
    ) -> Self {
        let meta = entry_meta(entry);
        let known = Self {
            created: meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default(),
            zone: None,
            health: Health::Unready,
            leaving: meta.deletion_timestamp.is_some(),
            marked: keys::is_marked(meta, keys::DELETE_MACHINE),
            untouchable: entry.is_err() || keys::is_marked(meta, keys::PAUSED),
            up_to_date: false,
        };
        let Ok(machine) = entry else { return known };
        let applied = machine.status.as_ref().and_then(|status| status.applied.as_ref());
        let up_to_date = match applied {
            Some(applied) => applied.checksum == checksum,
            None => drover_api::Fingerprint::of(&machine.spec.config).checksum() == checksum,
        };
        Self {
            zone: machine.spec.failure_domain.clone(),
            health: health(machine, pool, workload, now),
            up_to_date,
            ..known
        }
    }

    /// The lowest goes first in a scale-down.
    pub fn worth(&self) -> u8 {
        match self.health {
            _ if self.marked => 0,
            Health::Failed | Health::Doomed => 1,
            Health::Unready | Health::Unobserved => 2,
            Health::Ready(_) => 3,
            Health::Available if !self.up_to_date => 4,
            Health::Available => 5,
        }
    }
}

fn health(machine: &Machine, pool: &PoolSpec, workload: Option<&Workload>, now: Timestamp) -> Health {
    let Some(status) = machine.status.as_ref().filter(|status| status.state.is_some()) else {
        let will_report = machine.vm_id().is_some() && !keys::is_marked(&machine.metadata, keys::PAUSED);
        return if will_report { Health::Unobserved } else { Health::Unready };
    };
    if status.state == Some(State::Failed) {
        let refused =
            status.last_operation.as_ref().and_then(|last| last.error_code).is_some_and(|code| code.is_permanent());
        let same = || crate::launch::shape(&machine.spec.config) == crate::launch::shape(&pool.template.spec);
        return if refused && same() { Health::Doomed } else { Health::Failed };
    }
    let Some(ready) = find_condition(&status.conditions, READY).filter(|ready| ready.status == Truth::True) else {
        return Health::Unready;
    };
    let node = |workload: &Workload| workload.node(&names::vm_identity(machine.vm_id()?)?);
    if workload.is_some_and(|workload| !node(workload).is_some_and(|node| node.is_ready)) {
        return Health::Unready;
    }
    let available = ready.last_transition_time.0 + pool.min_ready.0;
    if now >= available { Health::Available } else { Health::Ready(available) }
}
