//! Gives a pool back its sets and Machines before anything is counted.
//!
//! An admission policy keeps the garbage collector from deleting them meanwhile.

pub mod plan;

use std::sync::Arc;

use drover_api::{Machine, MachineDeployment, MachineSet, PoolSpec, keys, newer_format};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use plan::SetFix;
use serde_json::json;

use super::{kind::PoolKind, observe::Pool, writes::WRITES_A_ROUND};
use crate::{
    context::Context,
    group,
    runtime::{Error, Key, Result, Store, Stored, entry_meta},
    wiring,
};

const ADOPTIONS_AT_ONCE: usize = 16;

/// Whether the object's owner reference names an object that the store has.
fn has_owner_in<K: Stored>(owners: &Store<K>, meta: &ObjectMeta) -> bool {
    let owner = wiring::owner(meta).and_then(|owner| owners.entry(&owner));
    owner.is_some_and(|owner| entry_meta(&owner).uid.as_deref() == keys::owner_uid(meta))
}

fn exists_by_label<K: PoolKind>(cx: &Context, meta: &ObjectMeta) -> bool {
    wiring::labelled(meta, K::LABEL_KEY).is_some_and(|pool| K::store(cx).entry(&pool).is_some())
}

/// Whether a Machine's set is gone, and its labels name no pool that would take it back.
pub fn is_abandoned(cx: &Context, machine: &ObjectMeta) -> bool {
    keys::owner_uid(machine).is_some()
        && !has_owner_in(&cx.sets, machine)
        && !exists_by_label::<MachineDeployment>(cx, machine)
        && !exists_by_label::<MachineSet>(cx, machine)
}

/// Removes the reference to an owner that is gone, as `--cascade=orphan` would have.
pub async fn orphan<K: Stored, O: Stored>(store: &Store<K>, meta: &ObjectMeta, owners: &Store<O>) -> Result<()> {
    // The watch of the owners may be behind.
    if let Some(owner) = wiring::owner(meta) {
        owners.refresh(&owner).await?;
    }
    if has_owner_in(owners, meta) {
        return Ok(());
    }
    let others = meta.owner_references.iter().flatten().filter(|owner| owner.controller != Some(true));
    store.patch(meta, json!({"metadata": {"ownerReferences": Vec::from_iter(others)}})).await
}

/// Whether a set is a pool of its own. One whose deployment is gone is made so.
pub async fn is_lone(cx: &Context, set: &MachineSet) -> Result<bool> {
    let meta = set.meta();
    let deployment = wiring::labelled(meta, keys::DEPLOYMENT_LABEL).and_then(|name| cx.deployments.get(&name));
    if has_owner_in(&cx.deployments, meta) || deployment.is_some_and(|deployment| plan::claims(&deployment, set)) {
        return Ok(false);
    }
    if keys::owner_uid(meta).is_none() {
        return Ok(true);
    }
    if meta.deletion_timestamp.is_none() && !set.is_paused(cx) {
        orphan(&cx.sets, meta, &cx.deployments).await?;
    }
    Ok(false)
}

/// How many Machines a deployment last had, by the sets and Machines that carry its name.
pub fn last_count(cx: &Context, deployment: &MachineDeployment) -> Option<u32> {
    let labelled = group::deployment(&Key::of(deployment.meta()));
    let mut sets = cx.sets.all_in(&labelled);
    sets.retain(|set| set.spec.pool.cluster_name == deployment.spec.pool.cluster_name);
    let noted = sets.iter().filter_map(|set| set.spec.pool.replicas).reduce(|sum, count| sum + count);
    let machines = cx.machines.find_in(&labelled, |machine| machine.deletion_timestamp.is_none());
    // A set that was made again knows only of the Machines that had arrived by then.
    let is_new = !keys::has_finalizer(deployment.meta(), keys::FINALIZER);
    let counts = |machine: &&Arc<Machine>| noted.is_none() || (is_new && predates(machine, deployment));
    let found = machines.iter().flatten().filter(counts).count() as u32;
    noted.max((found > 0).then_some(found))
}

/// Whether a Machine's VM is older than its pool, as after a restore.
fn predates(machine: &Machine, pool: &impl ResourceExt) -> bool {
    machine.record().zip(pool.creation_timestamp()).is_some_and(|(record, created)| record.launched_at < created.0)
}

impl<P: PoolKind> Pool<'_, P> {
    /// The Machines in a group that carry the name of `pool`, and have no owner that exists.
    fn strays<K: PoolKind>(&self, group: &str, pool: &K) -> Vec<Arc<Machine>> {
        let (meta, PoolSpec { cluster_name, template, .. }) = (self.object.meta(), self.object.pool());
        let is_own = |uid: &str| self.sets.iter().any(|set| set.meta().uid.as_deref() == Some(uid));
        let found = self.cx.machines.find_in(group, |machine| match keys::owner_uid(machine) {
            Some(uid) => !is_own(uid),
            // A pool that is being deleted may have orphaned it on purpose.
            None => meta.deletion_timestamp.is_none(),
        });
        let belongs = |machine: &Arc<Machine>| {
            keys::label(machine.meta(), K::LABEL_KEY) == pool.meta().name.as_deref()
                && machine.spec.cluster_name == *cluster_name
                && machine.spec.config.role == template.spec.role
                && !has_owner_in(&self.cx.sets, machine.meta())
        };
        found.into_iter().flatten().filter(belongs).collect()
    }

    /// Whether the pool has changed since it was read. Orphans must not be taken for one that is being deleted.
    async fn is_stale(&self) -> Result<bool> {
        let (store, meta) = (P::store(self.cx), self.object.meta());
        store.refresh(&Key::of(meta)).await?;
        Ok(store
            .get(&Key::of(meta))
            .is_none_or(|now| (&now.meta().uid, now.meta().generation) != (&meta.uid, meta.generation)))
    }

    /// The count that makes room for Machines from before this pool, if nobody has ever asked for the present one.
    fn count_with(&self, adoptions: &[(Arc<Machine>, Arc<MachineSet>)]) -> Option<usize> {
        let replicas = self.object.pool().replicas?;
        let is_assumed = keys::annotation(self.object.meta(), keys::ASSUMED_REPLICAS) == Some(&replicas.to_string());
        let arriving = || adoptions.iter().map(|(machine, _)| machine);
        let all = self.machines.iter().flatten().chain(arriving());
        let count = all.filter(|machine| machine.vm_id().is_some() && !machine.is_deleting()).count();
        (is_assumed && arriving().any(|machine| predates(machine, self.object)) && count > replicas as usize)
            .then_some(count)
    }

    async fn adopt(&self, adoptions: Vec<(Arc<Machine>, Arc<MachineSet>)>) -> Result<()> {
        if let Some(count) = self.count_with(&adoptions) {
            let count = self.object.default_count(Some(count as u32));
            let annotations = json!({keys::ASSUMED_REPLICAS: count.to_string()});
            let patch = json!({"metadata": {"annotations": annotations}, "spec": {"replicas": count}});
            P::store(self.cx).patch(self.object.meta(), patch).await?;
        }
        let adopt = |(machine, set): (Arc<Machine>, Arc<MachineSet>)| async move {
            let owners = plan::owned_by(machine.as_ref(), set.as_ref());
            self.cx.machines.patch(machine.meta(), json!({"metadata": {"ownerReferences": owners}})).await
        };
        stream::iter(adoptions).take(WRITES_A_ROUND).map(Ok).try_for_each_concurrent(ADOPTIONS_AT_ONCE, adopt).await
    }
}

impl Pool<'_, MachineSet> {
    /// Returns whether there was anything to recover, in which case the pool must be read again.
    pub async fn recover(&self) -> Result<bool> {
        let meta = self.object.meta();
        let group = match wiring::labelled(meta, keys::DEPLOYMENT_LABEL) {
            Some(deployment) => group::deployment(&deployment),
            None => group::set(&Key::of(meta)),
        };
        let strays = self.strays(&group, self.object);
        if strays.is_empty() {
            return Ok(false);
        }
        if !self.is_stale().await? {
            self.adopt(strays.into_iter().map(|machine| (machine, self.sets[0].clone())).collect()).await?;
        }
        Ok(true)
    }
}

impl Pool<'_, MachineDeployment> {
    /// Returns whether there was anything to recover, in which case the pool must be read again.
    pub async fn recover(&self) -> Result<bool> {
        let (cx, deployment) = (self.cx, self.object);
        if keys::has_finalizer(deployment.meta(), "orphan") {
            return Ok(false);
        }
        if let Some((set, why)) = self.sets.iter().find_map(|set| Some((set, newer_format(set.meta())?))) {
            return Err(Error::Invalid(format!("MachineSet {}: {why}", set.name_any())));
        }
        let labelled = group::deployment(&Key::of(deployment.meta()));
        let mut loose_sets = cx.sets.all_in(&labelled);
        loose_sets.retain(|set| {
            !self.sets.iter().any(|own| own.meta().uid == set.meta().uid) && plan::claims(deployment, set)
        });
        let mut fixes = Vec::from_iter(loose_sets.into_iter().map(|set| plan::adopt(deployment, set)));

        let mut adoptions = Vec::new();
        if fixes.is_empty() {
            let mut homeless = Vec::new();
            // One that has lost the deployment's label is still told by its set's.
            let by_set = |set: &Arc<MachineSet>| self.strays(&group::set(&Key::of(set.meta())), set.as_ref());
            for machine in self.strays(&labelled, deployment).into_iter().chain(self.sets.iter().flat_map(by_set)) {
                let name = plan::set_name(deployment, &machine, self.now);
                match self.sets.iter().find(|set| set.name_any() == name) {
                    Some(set) => adoptions.push((machine, set.clone())),
                    None if cx.sets.entry(&Key::beside(deployment.meta(), &name)).is_none() => homeless.push(machine),
                    None => {}
                }
            }
            fixes = plan::rebuild(deployment, &homeless, self.now);
        }
        if fixes.is_empty() && adoptions.is_empty() && deployment.meta().deletion_timestamp.is_none() {
            let put_back = |set| plan::put_back(deployment, set, || self.machines_of(set), self.now);
            fixes = self.sets.iter().filter_map(put_back).collect();
        }
        if fixes.is_empty() && adoptions.is_empty() {
            return Ok(false);
        }
        if self.is_stale().await? {
            return Ok(true);
        }
        for fix in fixes {
            match fix {
                SetFix::Patch(set, patch) => cx.sets.patch(set.meta(), patch).await?,
                SetFix::Create(set) => cx.sets.create(set.meta(), &set).await?,
                SetFix::Delete(set) => cx.sets.delete(set.meta()).await?,
            }
        }
        self.adopt(adoptions).await.map(|()| true)
    }
}
