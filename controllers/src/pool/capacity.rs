//! Tells the cluster autoscaler what a pool's Nodes would be like, so that it can scale the pool up from zero.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::{NodeConfig, PoolSpec, keys, to_json};
use drover_provider::Offer;
use kube::core::ObjectMeta;
use serde_json::{Map, Value, json};

use super::kind::PoolKind;
use crate::{
    context::Context,
    launch,
    runtime::{Key, Next, Result},
};

const PREFIX: &str = "capacity.cluster-autoscaler.kubernetes.io";

pub fn is_autoscaled(meta: &ObjectMeta) -> bool {
    keys::annotation(meta, keys::AUTOSCALER_MAXIMUM).is_some()
}

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    describe::<drover_api::MachineDeployment>(&cx, &key).await?;
    describe::<drover_api::MachineSet>(&cx, &key).await.map(|()| Next::default())
}

async fn describe<P: PoolKind>(cx: &Context, key: &Key) -> Result<()> {
    let is_due = |meta: &ObjectMeta| {
        is_autoscaled(meta) && !keys::is_marked(meta, keys::PAUSED) && meta.deletion_timestamp.is_none()
    };
    let Some(pool) = P::store(cx).get(key).filter(|pool| is_due(pool.meta())) else { return Ok(()) };
    let cluster = cx.cluster(&Key::beside(pool.meta(), &pool.pool().cluster_name));
    let Some((cluster, site)) = cluster.filter(|(cluster, _)| !cluster.is_paused() && cluster.record().provisioned)
    else {
        return Ok(());
    };
    let vm = &pool.pool().template.spec.vm;
    let offer = launch::offer(cx, &cluster, &site, (vm.types.first().cloned(), vm.image.clone())).await?;
    let changes = changes(pool.meta(), annotations(pool.pool(), &offer));
    if changes.is_empty() {
        return Ok(());
    }
    P::store(cx).patch(pool.meta(), json!({"metadata": {"annotations": changes}})).await
}

fn annotations(pool: &PoolSpec, offer: &Offer) -> BTreeMap<String, String> {
    let (NodeConfig { labels, taints }, size) = (&pool.template.spec.node, offer.size);
    let mut labels = labels.clone();
    labels.insert("kubernetes.io/arch".into(), offer.architecture.to_string());
    if let [zone] = &pool.failure_domains[..] {
        labels.insert("topology.kubernetes.io/zone".into(), zone.clone());
    }
    let if_gpus = |text: String| if size.gpus > 0 { text } else { String::new() };
    let all = [
        ("cpu", size.cpus.to_string()),
        ("memory", format!("{}Mi", size.memory_mib)),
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
        keys::annotation(meta, keys::CAPACITY).and_then(|note| serde_json::from_str(note).ok()).unwrap_or_default();
    let is_due = |key: &&String| {
        let has = keys::annotation(meta, key);
        has != wanted.get(*key).map(String::as_str) && (has.is_none() || has == before.get(*key).map(String::as_str))
    };
    let values = before.keys().chain(wanted.keys()).filter(is_due).map(|key| (key.clone(), json!(wanted.get(key))));
    values.chain((before != wanted).then(|| (keys::CAPACITY.into(), json!(to_json(&wanted).to_string())))).collect()
}
