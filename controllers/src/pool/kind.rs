//! What sets and deployments have in common as objects.

use drover_api::{Machine, MachineDeployment, MachineSet, PoolSpec, PoolStatus, keys};
use kube::{Api, ResourceExt, api::ListParams, core::ObjectMeta};
use serde_json::{Value, json};

use crate::{
    context::Context,
    runtime::{Error, Key, Next, Result, Store, api, finalizers},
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

    fn is_paused(&self, cx: &Context) -> bool {
        let cluster = cx.clusters.get(&Key::beside(self.meta(), &self.pool().cluster_name));
        keys::is_marked(self.meta(), keys::PAUSED) || cluster.is_some_and(|cluster| cluster.is_paused())
    }

    /// The count for a pool whose `replicas` is left out.
    fn default_count(&self, last_count: Option<u32>) -> u32 {
        let minimum = || keys::annotation(self.meta(), keys::AUTOSCALER_MINIMUM)?.parse().ok();
        last_count.or_else(minimum).unwrap_or(1)
    }

    /// Fills in `replicas` even during a pause, since one pool without it stops the autoscaler for the whole cluster.
    async fn count_while_paused(&self, cx: &Context, last_count: impl FnOnce() -> Option<u32>) -> Result<Next> {
        if self.pool().replicas.is_none() && self.is_paused(cx) {
            let patch = json!({"spec": {"replicas": self.default_count(last_count())}});
            Self::store(cx).patch(self.meta(), patch).await?;
        }
        Ok(Next::default())
    }

    /// The merge patch that adds the finalizer and fills in what the user left out, if anything is missing.
    fn completion(&self, last_count: impl FnOnce() -> Option<u32>) -> Option<Value> {
        let (meta, pool) = (self.meta(), self.pool());
        let mut patch = Value::Null;
        if !keys::has_finalizer(meta, keys::FINALIZER) {
            patch["metadata"]["finalizers"] = json!(finalizers(meta, keys::FINALIZER, true));
        }
        if keys::label(meta, keys::CLUSTER_LABEL) != Some(&pool.cluster_name) {
            patch["metadata"]["labels"] = json!({keys::CLUSTER_LABEL: pool.cluster_name});
        }
        if pool.replicas.is_none() {
            patch["spec"]["replicas"] = json!(self.default_count(last_count()));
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
        (!patch.is_null()).then_some(patch)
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
