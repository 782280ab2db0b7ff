//! What sets and deployments have in common as objects.

use std::collections::BTreeSet;

use drover_api::{Machine, MachineDeployment, MachineSet, PoolSpec, PoolStatus, Role, Verdict, keys};
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::{Value, json};

use crate::{
    context::Context,
    runtime::{self, Error, Key, Next, Result, Store, api, finalizers},
    telemetry::Reported,
    wiring,
};

pub trait PoolKind: Reported {
    /// The label that carries its name on its Machines.
    const LABEL_KEY: &'static str;

    fn pool(&self) -> &PoolSpec;
    fn pool_status(&self) -> Option<&PoolStatus>;
    fn store(cx: &Context) -> &Store<Self>;

    /// Fails until the stores have all its Machines and their sets. After a move, the watches of the kinds race.
    async fn await_machines(&self, cx: &Context) -> Result<()> {
        let machines = Api::<Machine>::namespaced(cx.client.clone(), &self.namespace().unwrap_or_default());
        let own = ListParams::default().labels(&format!("{}={}", Self::LABEL_KEY, self.name_any()));
        let live = api(machines.list_metadata(&own)).await?;
        let staying = || live.iter().filter(|machine| machine.metadata.deletion_timestamp.is_none());
        if let Some(unseen) = staying().find(|machine| cx.machines.entry(&Key::of(&machine.metadata)).is_none()) {
            return Err(Error::Unanswered(format!("the watch has not told of Machine {} yet", unseen.name_any())));
        }
        // A set that the store lacks may also have been deleted, which only the API server can tell.
        let owners = BTreeSet::from_iter(staying().filter_map(|machine| wiring::owner(&machine.metadata)));
        for set in owners.iter().filter(|set| cx.sets.entry(set).is_none()) {
            cx.sets.refresh(set).await?;
        }
        Ok(())
    }

    fn is_paused(&self, cx: &Context) -> bool {
        let cluster = cx.clusters.get(&Key::beside(self.meta(), &self.pool().cluster_name));
        keys::is_marked(self.meta(), keys::PAUSED) || cluster.is_some_and(|cluster| cluster.is_paused())
    }

    /// The count for a pool whose `replicas` is left out.
    fn default_count(&self, last_count: Option<u32>) -> u32 {
        let minimum = || keys::annotation(self.meta(), keys::AUTOSCALER_MINIMUM)?.parse().ok();
        let count = last_count.or_else(minimum).unwrap_or(1);
        // A control plane has an odd number of members.
        if self.pool().template.spec.role == Role::ControlPlane { (count | 1).min(5) } else { count }
    }

    /// Does the little that a pause does not stop.
    async fn tend_while_paused(&self, cx: &Context, last_count: impl FnOnce() -> Option<u32>) -> Result<Next> {
        let (meta, store) = (self.meta(), Self::store(cx));
        if !self.is_paused(cx) {
            return Ok(Next::default());
        }
        // One pool without a count or a selector stops the autoscaler for its whole cluster.
        if self.pool().replicas.is_none() || self.pool().selector.is_none() {
            return store.patch(meta, self.spec_completion(last_count)).await.map(|()| Next::now());
        }
        if let Some(status) = self.pool_status().filter(|status| status.observed_generation != meta.generation) {
            let why = format!(
                "its last edit waits; unset the annotation {} on it, and the pause of its Cluster, to go on",
                keys::PAUSED
            );
            let conditions =
                Verdict::working("Paused", why).conditions(&status.conditions, meta.generation, runtime::now());
            store.patch_status(meta, json!({"conditions": conditions, "observedGeneration": meta.generation})).await?;
        }
        Ok(Next::default())
    }

    /// The merge patch that adds the finalizer and fills in what the user left out, if anything is missing.
    fn completion(&self, last_count: impl FnOnce() -> Option<u32>) -> Option<Value> {
        let (meta, pool) = (self.meta(), self.pool());
        let mut patch = self.spec_completion(last_count);
        if !keys::has_finalizer(meta, keys::FINALIZER) {
            patch["metadata"]["finalizers"] = json!(finalizers(meta, keys::FINALIZER, true));
        }
        if keys::label(meta, keys::CLUSTER_LABEL) != Some(&pool.cluster_name) {
            patch["metadata"]["labels"] = json!({keys::CLUSTER_LABEL: pool.cluster_name});
        }
        (!patch.is_null()).then_some(patch)
    }

    /// The merge patch that fills in the count and the selector, or null.
    fn spec_completion(&self, last_count: impl FnOnce() -> Option<u32>) -> Value {
        let (meta, pool) = (self.meta(), self.pool());
        let mut patch = Value::Null;
        if pool.replicas.is_none() {
            let count = self.default_count(last_count());
            patch["spec"]["replicas"] = json!(count);
            // A restore may yet bring it Machines.
            if !keys::has_finalizer(meta, keys::FINALIZER) {
                patch["metadata"]["annotations"] = json!({keys::ASSUMED_REPLICAS: count.to_string()});
            }
        }
        // A selector must find this pool's Machines and no others, even if it was copied from another pool.
        let selected = |key: &str| pool.selector.as_ref()?.match_labels.get(key).map(String::as_str);
        let mut wanted =
            vec![(keys::CLUSTER_LABEL, Some(pool.cluster_name.as_str())), (Self::LABEL_KEY, meta.name.as_deref())];
        if Self::LABEL_KEY == keys::SET_LABEL && selected(keys::DEPLOYMENT_LABEL).is_some() {
            wanted.push((keys::DEPLOYMENT_LABEL, keys::label(meta, keys::DEPLOYMENT_LABEL)));
        }
        for (key, value) in wanted.into_iter().filter(|(key, value)| selected(key) != *value) {
            patch["spec"]["selector"]["matchLabels"][key] = json!(value);
        }
        patch
    }
}

impl PoolKind for MachineSet {
    const LABEL_KEY: &'static str = keys::SET_LABEL;

    fn pool(&self) -> &PoolSpec {
        &self.spec.pool
    }

    fn pool_status(&self) -> Option<&PoolStatus> {
        self.status.as_ref()
    }

    fn store(cx: &Context) -> &Store<Self> {
        &cx.sets
    }
}

impl PoolKind for MachineDeployment {
    const LABEL_KEY: &'static str = keys::DEPLOYMENT_LABEL;

    fn pool(&self) -> &PoolSpec {
        &self.spec.pool
    }

    fn pool_status(&self) -> Option<&PoolStatus> {
        self.status.as_ref()
    }

    fn store(cx: &Context) -> &Store<Self> {
        &cx.deployments
    }
}
