//! Tells the cluster autoscaler what a pool's Nodes would be like, so that it can scale the pool up from zero.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::{MachineDeployment, NodeConfig, PoolSpec, keys, stored};
use drover_provider::{DEFAULT_DISK_GIB, Offer};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use serde_json::{Map, Value, json};

use super::{course::Course, kind::PoolKind, observe::Pool, plan::Mode};
use crate::{
    context::Context,
    launch,
    runtime::{Key, Next, Result},
};

const PREFIX: &str = "capacity.cluster-autoscaler.kubernetes.io";

pub fn is_autoscaled(meta: &ObjectMeta) -> bool {
    keys::annotation(meta, keys::AUTOSCALER_MAXIMUM).is_some()
}

impl Pool<'_, MachineDeployment> {
    /// Notes which set a scale-up would make Machines from. While a rollout is held, that is not the newest.
    pub fn publish_source(&self, course: &Course) {
        if !is_autoscaled(self.object.meta()) {
            return;
        }
        let set = if course.mode == Mode::Roll { course.goal } else { course.fallback.unwrap_or(course.goal) };
        let source = Some((Key::of(set.meta()), set.meta().generation));
        if self.remember(|memory| std::mem::replace(&mut memory.source, source.clone())) != source {
            self.cx.queues.deployment_capacity.wake(&Key::of(self.object.meta()));
        }
    }
}

pub async fn of_deployment(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some(deployment) = cx.deployments.get(&key) else { return Ok(Next::default()) };
    let memory = cx.pools.lock().get(&deployment.uid().unwrap_or_default()).cloned();
    let source = memory.and_then(|memory| memory.lock().source.clone());
    match source.and_then(|(set, _)| cx.sets.get(&set)) {
        Some(set) => describe(&cx, deployment.as_ref(), &set.spec.pool).await,
        None => Ok(Next::default()),
    }
}

pub async fn of_set(cx: Arc<Context>, key: Key) -> Result<Next> {
    match cx.sets.get(&key) {
        Some(set) => describe(&cx, set.as_ref(), &set.spec.pool).await,
        None => Ok(Next::default()),
    }
}

/// Annotates `pool` with what a Machine made from `source` would offer.
async fn describe<P: PoolKind>(cx: &Context, pool: &P, source: &PoolSpec) -> Result<Next> {
    let meta = pool.meta();
    let is_due = is_autoscaled(meta) && !pool.is_paused(cx) && meta.deletion_timestamp.is_none();
    let cluster = cx.cluster(&Key::beside(meta, &source.cluster_name));
    let Some((cluster, site)) = cluster.filter(|(cluster, _)| is_due && cluster.record().provisioned) else {
        return Ok(Next::default());
    };
    let vm = &source.template.spec.vm;
    let offer = launch::offer(cx, &cluster, &site, (vm.types.first().cloned(), vm.image.clone())).await?;
    let changes = changes(meta, annotations(source, &offer));
    if !changes.is_empty() {
        P::store(cx).patch(meta, json!({"metadata": {"annotations": changes}})).await?;
    }
    Ok(Next::default())
}

fn annotations(pool: &PoolSpec, offer: &Offer) -> BTreeMap<String, String> {
    let (NodeConfig { labels, taints }, size) = (&pool.template.spec.node, offer.size);
    let mut labels = labels.clone();
    labels.insert("kubernetes.io/arch".into(), offer.architecture.to_string());
    labels.entry(keys::INSTANCE_TYPE_LABEL.into()).or_insert_with(|| offer.vm_type.clone());
    if let [zone] = &pool.failure_domains[..] {
        labels.insert("topology.kubernetes.io/zone".into(), zone.clone());
    }
    let if_gpus = |text: String| if size.gpus > 0 { text } else { String::new() };
    let all = [
        ("cpu", size.cpus.to_string()),
        ("memory", format!("{}Mi", size.memory_mib)),
        ("ephemeral-disk", format!("{}Gi", pool.template.spec.vm.disk_gib.unwrap_or(DEFAULT_DISK_GIB))),
        ("gpu-count", if_gpus(size.gpus.to_string())),
        ("gpu-type", if_gpus("nvidia.com/gpu".into())),
        ("maxPods", pool.template.spec.bootstrap.kubelet_args.get("max-pods").cloned().unwrap_or_default()),
        ("labels", Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")),
        ("taints", Vec::from_iter(taints.iter().map(ToString::to_string)).join(",")),
    ];
    all.into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (format!("{PREFIX}/{name}"), value))
        .collect()
}

/// A value that is not the one that drover last worked out is the user's, and stays.
fn changes(meta: &ObjectMeta, wanted: BTreeMap<String, String>) -> Map<String, Value> {
    let before: BTreeMap<String, String> =
        keys::annotation(meta, keys::CAPACITY).and_then(|note| stored::read_map(note).ok()).unwrap_or_default();
    let is_due = |key: &&String| {
        let has = keys::annotation(meta, key);
        has != wanted.get(*key).map(String::as_str) && (has.is_none() || has == before.get(*key).map(String::as_str))
    };
    let values = before.keys().chain(wanted.keys()).filter(is_due).map(|key| (key.clone(), json!(wanted.get(key))));
    values.chain((before != wanted).then(|| (keys::CAPACITY.into(), json!(stored::write(&wanted))))).collect()
}
