//! What sets and deployments have in common as objects.

use drover_api::{MachineDeployment, MachineSet, PoolSpec, PoolStatus, keys};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    context::Context,
    runtime::{Store, Stored, finalizers},
};

pub trait PoolKind: Stored {
    /// The label that carries its name on its Machines.
    const LABEL_KEY: &'static str;

    fn pool(&self) -> &PoolSpec;
    fn pool_status(&self) -> Option<&PoolStatus>;
    fn store(cx: &Context) -> &Store<Self>;

    /// The merge patch that adds the finalizer and fills in what the user left out, if anything is missing.
    fn completion(&self, last_count: impl FnOnce() -> Option<u32>) -> Option<Value> {
        const AUTOSCALER_MINIMUM: &str = "cluster.drover.dev/cluster-api-autoscaler-node-group-min-size";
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
            let minimum = || keys::annotation(meta, AUTOSCALER_MINIMUM)?.parse().ok();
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
