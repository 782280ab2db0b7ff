//! Deletes a cluster's objects in order: the workers, then the control plane.

use std::sync::Arc;

use drover_api::{Machine, MachineDeployment, MachineSet, Role, Verdict, keys};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Resource, ResourceExt};

use super::plan::Remains;
use crate::{
    context::Context,
    group,
    runtime::{Key, Result, Store, Stored, entry_meta},
};

/// The objects whose turn it is, and that nobody has asked to delete yet.
pub struct Due {
    deployments: Vec<Arc<MachineDeployment>>,
    sets: Vec<Arc<MachineSet>>,
    machines: Vec<Arc<Machine>>,
}

impl Due {
    pub fn of(cx: &Context, cluster: &Key) -> Self {
        let members = group::cluster(cluster);
        let workers_left = cx.machines.has_any(&group::workers(cluster));
        let due = |meta: &kube::core::ObjectMeta, role: Role| {
            meta.deletion_timestamp.is_none()
                && !keys::is_marked(meta, keys::PAUSED)
                && (role == Role::Worker || !workers_left)
        };
        let mut found = Self {
            deployments: cx.deployments.all_in(&members),
            sets: cx.sets.all_in(&members),
            machines: cx.machines.all_in(&members),
        };
        found.deployments.retain(|pool| due(pool.meta(), pool.spec.pool.template.spec.role));
        // A deployment deletes its own sets.
        found
            .sets
            .retain(|set| keys::owner_uid(set.meta()).is_none() && due(set.meta(), set.spec.pool.template.spec.role));
        // And a pool its own Machines.
        let has_pool =
            |machine: &Machine| crate::wiring::owner(machine.meta()).is_some_and(|set| cx.sets.entry(&set).is_some());
        found.machines.retain(|machine| due(machine.meta(), machine.spec.config.role) && !has_pool(machine));
        found
    }

    pub async fn delete(self, cx: &Context) -> Result<()> {
        delete_all(&cx.deployments, self.deployments).await?;
        delete_all(&cx.sets, self.sets).await?;
        delete_all(&cx.machines, self.machines).await
    }
}

async fn delete_all<K: Stored>(store: &Store<K>, objects: Vec<Arc<K>>) -> Result<()> {
    stream::iter(objects)
        .map(Ok)
        .try_for_each_concurrent(16, |object| async move { store.delete(object.meta()).await })
        .await
}

pub fn remains(cx: &Context, cluster: &Key) -> Remains {
    let (due, members) = (Due::of(cx, cluster), group::cluster(cluster));
    let machines = cx.machines.all_in(&members);
    let stalled =
        machines.iter().filter(|machine| machine.state() == Some(drover_api::State::Terminating)).find_map(|machine| {
            let verdict = machine.verdict().filter(|verdict| verdict.activity == drover_api::Activity::Stalled)?;
            Some(Verdict::stalled(verdict.reason, format!("Machine {}: {}", machine.name_any(), verdict.message)))
        });
    let blocker = stalled
        .or_else(|| waiting_for(&cx.machines, &members))
        .or_else(|| waiting_for(&cx.deployments, &members))
        .or_else(|| waiting_for(&cx.sets, &members))
        .or_else(|| waiting_for(&cx.launches, &members));
    Remains { undeleted: !(due.deployments.is_empty() && due.sets.is_empty() && due.machines.is_empty()), blocker }
}

fn waiting_for<K: Stored>(store: &Store<K>, members: &str) -> Option<Verdict> {
    let (entries, kind) = (store.entries_in(members), K::kind(&()));
    let stuck = entries.iter().find_map(|entry| {
        let name = entry_meta(entry).name.as_deref().unwrap_or_default();
        match entry {
            Err(unreadable) => {
                Some(Verdict::stalled("Unreadable", format!("{kind} {name} cannot be read: {unreadable}; mend it")))
            }
            Ok(object) if keys::is_marked(object.meta(), keys::PAUSED) => Some(Verdict::stalled(
                "Paused",
                format!("{kind} {name} is paused; remove its annotation {}", keys::PAUSED),
            )),
            Ok(_) => None,
        }
    });
    stuck.or_else(|| {
        (!entries.is_empty()).then(|| Verdict::working("Deleting", format!("waiting for its {kind}s to go")))
    })
}
