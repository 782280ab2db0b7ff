//! What sets and deployments have in common as objects.

use drover_api::{Machine, MachineDeployment, MachineSet, PoolSpec, PoolStatus, keys};
use kube::{Api, ResourceExt, api::ListParams, core::ObjectMeta};
use serde_json::{Value, json};

use crate::{
    context::Context,
    runtime::{Error, Key, Result, Store, Stored, api, finalizers},
    wiring,
};

pub trait PoolKind: Stored {
    /// The label that carries its name on its Machines.
    const LABEL_KEY: &'static str;

    fn pool(&self) -> &PoolSpec;
    fn pool_status(&self) -> Option<&PoolStatus>;
    fn store(cx: &Context) -> &Store<Self>;

    /// Fails until the stores have all its Machines and their sets. After a move, the watches of the kinds race.
    async fn await_machines(&self, cx: &Context) -> Result<()> {
        let machines = Api::<Machine>::namespaced(cx.client.clone(), &self.namespace().unwrap_or_default());
        let own = ListParams::default().labels(&format!("{}={}", Self::LABEL_KEY, self.name_any()));
        let is_known = |meta: &ObjectMeta| {
            cx.machines.entry(&Key::of(meta)).is_some()
                && wiring::owner(meta).is_none_or(|set| cx.sets.entry(&set).is_some())
        };
        let live = api(machines.list_metadata(&own)).await?;
        match live.iter().find(|machine| machine.metadata.deletion_timestamp.is_none() && !is_known(&machine.metadata))
        {
            Some(unseen) => {
                Err(Error::Unanswered(format!("the watch has not told of Machine {} yet", unseen.name_any())))
            }
            None => Ok(()),
        }
    }

    /// The merge patch that adds the finalizer and fills in what the user left out, if anything is missing.
    fn completion(&self, last_count: impl FnOnce() -> Option<u32>) -> Option<Value> {
        let (meta, pool) = (self.meta(), self.pool());
        let has_selector = pool.selector.as_ref().is_some_and(|selector| !selector.match_labels.is_empty());
        let labelled = keys::label(meta, keys::CLUSTER_LABEL) == Some(&pool.cluster_name);
        let complete =
            keys::has_finalizer(meta, keys::FINALIZER) && pool.replicas.is_some() && has_selector && labelled;
        if complete || meta.deletion_timestamp.is_some() {
            return None;
        }
        let labels = json!({keys::CLUSTER_LABEL: pool.cluster_name});
        let mut patch = json!({"metadata": {"finalizers": finalizers(meta, keys::FINALIZER, true), "labels": labels}});
        if pool.replicas.is_none() {
            let minimum = || keys::annotation(meta, keys::AUTOSCALER_MINIMUM)?.parse().ok();
            patch["spec"]["replicas"] = json!(last_count().or_else(minimum).unwrap_or(1));
        }
        if !has_selector {
            patch["spec"]["selector"] =
                json!({"matchLabels": {keys::CLUSTER_LABEL: pool.cluster_name, Self::LABEL_KEY: self.name_any()}});
        }
        Some(patch)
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
