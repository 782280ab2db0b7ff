//! Gives a Cluster that has no record its id: the one that its VMs are tagged with, or else a new one.

use std::collections::{BTreeMap, BTreeSet};

use drover_api::{Cluster, ClusterRecord, MachineRecord, keys, names, newer_format};
use kube::{ResourceExt, core::ObjectMeta};

use crate::{
    context::Context,
    group, launch,
    runtime::{Error, Key, Result, api_opt, entry_meta},
};

/// What an earlier Cluster of this name has left behind.
#[derive(Default)]
struct Traces {
    /// Machines or launches of this cluster have VMs.
    has_vms: bool,
    /// One of those Machines may have been a Node.
    has_joined: bool,
    /// The status of one names its Node, which only a cluster that has answered can have told.
    has_node: bool,
    /// The id on its Secret of CAs, which exists once its control plane has answered.
    of_authorities: Option<String>,
    /// The ids on its Machines and on its launches. Other clusters' are among them.
    others: BTreeSet<String>,
    /// The ids on the Secrets that it names, each with a Secret that has it.
    marks: BTreeMap<String, String>,
}

pub async fn find_record(cx: &Context, cluster: &Cluster) -> Result<ClusterRecord> {
    if let Some(why) = newer_format(&cluster.metadata) {
        return Err(Error::Invalid(why));
    }
    choose(cluster, look_for_traces(cx, cluster).await?)
}

async fn look_for_traces(cx: &Context, cluster: &Cluster) -> Result<Traces> {
    let key = Key::of(&cluster.metadata);
    let secret = async |name: &str| -> Result<Option<ObjectMeta>> {
        Ok(api_opt(cx.secrets(key.namespace()).get_metadata(name)).await?.map(|secret| secret.metadata))
    };
    let id_on = |meta: &ObjectMeta| keys::label(meta, keys::CLUSTER_ID_LABEL).map(String::from);
    let launches = cx.launches.entries_in(&group::cluster(&key));
    let machines = cx.machines.all_in(&group::cluster(&key));
    let is_own = |record: MachineRecord| record.cluster_id.is_none_or(|id| cluster.owns_id(&id));
    let mut traces = Traces {
        has_vms: !launches.is_empty() || machines.iter().filter_map(|machine| machine.record()).any(is_own),
        has_joined: machines.iter().any(|machine| machine.has_joined() && launch::of_machine(cx, machine).is_none()),
        has_node: machines.iter().any(|machine| machine.node_name().is_some()),
        others: launches.iter().filter_map(|launch| id_on(entry_meta(launch))).collect(),
        ..Traces::default()
    };
    traces.others.extend(machines.iter().filter_map(|machine| machine.record()?.cluster_id));
    if cluster.spec.existing.is_none() {
        traces.of_authorities = secret(&names::ca_secret(&cluster.name_any())).await?.as_ref().and_then(id_on);
    }
    for name in [cluster.kubeconfig_secret().as_str()].into_iter().chain(cluster.credentials_secret()) {
        let named = secret(name).await?.unwrap_or_default();
        traces.marks.extend(keys::users(&named).map(|id| (id.to_owned(), name.to_owned())));
    }
    Ok(traces)
}

fn choose(cluster: &Cluster, traces: Traces) -> Result<ClusterRecord> {
    let new = cluster.record();
    // Its status has the id, and may only have been behind.
    if cluster.known_record().is_some() {
        return Ok(ClusterRecord {
            provisioned: new.provisioned || traces.has_vms,
            initialized: traces.has_node,
            ..new
        });
    }
    let of_authorities = traces.of_authorities.filter(|id| cluster.owns_id(id));
    // Once a control plane has answered, `kubeadm init` must never run for it again.
    let initialized = of_authorities.is_some() || traces.has_joined || cluster.spec.existing.is_some();
    // A named Secret may be a copy from another management cluster, so its marks count only beside VMs.
    let marks = traces.marks.keys().filter(|_| traces.has_vms).cloned();
    let ids = of_authorities.into_iter().chain(traces.others).chain(marks);
    let ids: BTreeSet<_> = ids.filter(|id| cluster.owns_id(id)).collect();
    match ids.first() {
        None if !traces.has_vms => match traces.marks.iter().find(|(id, _)| cluster.owns_id(id)) {
            None => Ok(new),
            Some((id, secret)) => Err(Error::Invalid(format!(
                "Secret {secret} was used by an earlier Cluster of this name, whose VMs may still run. To take them \
                 over, set this Cluster's annotation {} to {}. If another management cluster has them, remove the \
                 finalizer {} from the Secret",
                keys::RECORD,
                record_with(id),
                keys::used_by(id)
            ))),
        },
        Some(id) if ids.len() == 1 => Ok(ClusterRecord { id: id.clone(), provisioned: true, initialized, ..new }),
        _ => Err(Error::Invalid(format!(
            "its Machines have VMs, but it has lost the id that those are tagged with; restore it from a backup, or \
             set its annotation {} to {}",
            keys::RECORD,
            record_with("THE-TAG")
        ))),
    }
}

/// The least that a person must write to give a Cluster an id.
fn record_with(id: &str) -> serde_json::Value {
    serde_json::json!({"id": id, "initialized": true})
}
