//! Refreshes what the provider offers, and compares its VMs with the Machines.

use std::{collections::HashSet, sync::Arc};

use drover_api::{
    Cluster, ErrorCode, Machine, RelistBehavior, RelistStatus, SignedDuration, Span, Timestamp, keys, list, names,
};
use drover_provider::{Vm, VmState};
use kube::api::ListParams;

use crate::{
    context::Context,
    launch,
    runtime::{self, Backoff, Key, Next, Pace, Result, api, cloud, outside},
    site::{Cloud, Site},
    vms::{self, Want},
    wiring,
};

/// A younger VM may belong to a manager that is in the middle of a move.
const GRACE: SignedDuration = SignedDuration::from_hours(1);
const MOST_NAMED: usize = 20;

#[derive(Default)]
pub struct Memory {
    last: Option<Timestamp>,
    retry: Backoff,
    failure: Option<ErrorCode>,
    /// The cluster controller stores it.
    pub result: Option<RelistStatus>,
}

/// What live reads showed of the VMs' possible owners.
#[derive(Default)]
struct Owners {
    launches: HashSet<String>,
    machines: HashSet<String>,
    /// `None` if the cluster cannot be asked.
    nodes: Option<HashSet<String>>,
}

#[derive(Debug, PartialEq)]
enum Fate {
    Owned,
    Report,
    End,
}

fn judge(vm: &Vm, owners: &Owners, prune: bool, now: Timestamp) -> Fate {
    let identity = names::vm_identity(&vm.provider_id).unwrap_or_default();
    let is_no_node = owners.nodes.as_ref().is_some_and(|nodes| !nodes.contains(&identity));
    match () {
        () if owners.launches.contains(&vm.launch) || owners.machines.contains(&identity) => Fate::Owned,
        () if prune || (is_no_node && now > vm.launched_at + GRACE) => Fate::End,
        () => Fate::Report,
    }
}

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    let is_active = |cluster: &Cluster| !cluster.is_paused() && !cluster.is_going() && cluster.record().provisioned;
    let Some((cluster, site)) = cx.cluster(&key).filter(|(cluster, _)| is_active(cluster)) else {
        return Ok(Next::default());
    };
    let (settings, now) = (&cluster.spec.relist, runtime::now());
    let period = settings.duration.unwrap_or(Span::minutes(15)).0.max(SignedDuration::from_secs(1));
    let (is_requested, due) = {
        let mut memory = site.relist.lock();
        let answered = memory.result.as_ref().map_or(cluster.record().relisted, |result| result.requests);
        // Clusters that started together must not all relist together. One whose last relist failed need not wait.
        let has_failed = cluster.status.iter().flat_map(|status| &status.relist).any(|last| last.error.is_some());
        let age = if has_failed { 1.0 } else { outside::chance() / 4.0 };
        let last = *memory.last.get_or_insert_with(|| now - period.mul_f64(age));
        let timed = (settings.behavior == RelistBehavior::Duration).then(|| last + period);
        (
            settings.requests > answered,
            if settings.requests > answered { Some(now) } else { timed }.map(|due| due.max(memory.retry.until)),
        )
    };
    if due.is_none_or(|due| due > now) {
        return Ok(Next::at(due));
    }
    let before =
        site.relist.lock().result.clone().or_else(|| cluster.status.as_ref()?.relist.clone()).unwrap_or_default();
    let confirmed = (is_requested && settings.prune_request == Some(settings.requests)).then_some(&before);
    let found = relist(&cx, &cluster, &site, confirmed).await;
    let mut memory = site.relist.lock();
    memory.result = Some(match found {
        Ok(found) => {
            (memory.last, memory.retry) = (Some(now), Backoff::default());
            RelistStatus { requests: settings.requests, ..found }
        }
        Err(error) => {
            tracing::warn!(%error, "the relist failed");
            memory.retry.fail(now, Pace::millis(1_000, 900_000));
            // A cloud words the same error anew each time.
            let code = if let runtime::Error::Provider(error) = &error { Some(error.code) } else { None };
            let is_repeat = std::mem::replace(&mut memory.failure, code) == code;
            RelistStatus {
                requests: before.requests.max(cluster.record().relisted),
                error: before.error.clone().filter(|_| is_repeat).or(Some(error.to_string())),
                ..before
            }
        }
    });
    drop(memory);
    cx.queues.cluster.wake(&key);
    wiring::wake_pools(&cx, &key);
    Ok(Next::now())
}

fn report<'a>(strays: impl Iterator<Item = &'a Vm>) -> RelistStatus {
    let mut ids = Vec::from_iter(strays.map(|vm| vm.provider_id.as_str()));
    ids.sort_unstable();
    ids.dedup();
    RelistStatus {
        stray_count: ids.len() as u32,
        digest: (!ids.is_empty()).then(|| names::digest(&ids, 16)),
        strays: ids.into_iter().take(MOST_NAMED).map(String::from).collect(),
        ..Default::default()
    }
}

/// Returns the strays that it leaves running. It prunes only if they are still the `confirmed` ones.
async fn relist(
    cx: &Context,
    cluster: &Cluster,
    site: &Site,
    confirmed: Option<&RelistStatus>,
) -> Result<RelistStatus> {
    let Cloud { provider, cluster: reference } = Cloud::of(cx, cluster, site).await?;
    site.cluster.lock().refresh();
    launch::refresh_offers(cx, cluster, site).await;

    let mut suspects = cloud("list", provider.list(&reference, None)).await?;
    suspects.retain(|vm| {
        matches!(vm.state, VmState::Running | VmState::Stopped) && !cx.has_machine_for(&site.key, &vm.provider_id)
    });
    if suspects.is_empty() {
        return Ok(RelistStatus::default());
    }
    let (owners, now) = (read_owners(cx, site).await?, runtime::now());
    let left = |prune| report(suspects.iter().filter(|vm| judge(vm, &owners, prune, now) == Fate::Report));
    let prune = confirmed.is_some_and(|confirmed| confirmed.digest == left(false).digest);
    for vm in suspects.iter().filter(|vm| judge(vm, &owners, prune, now) == Fate::End) {
        tracing::warn!(vm = vm.provider_id, "ending a VM that has no Machine");
        vms::ask(cx, site, &vm.provider_id, Want::Terminate, vm.launched_at);
    }
    Ok(left(prune))
}

/// Launches are read before Machines, since a VM passes from the one to the other.
async fn read_owners(cx: &Context, site: &Site) -> Result<Owners> {
    let launches =
        api(cx.secrets(site.key.namespace()).list_metadata(&ListParams::default().labels(keys::LAUNCH_LABEL))).await?;
    let launches = launches.iter().filter_map(|launch| keys::label(&launch.metadata, keys::LAUNCH_LABEL));
    let mut owners = Owners { launches: launches.map(String::from).collect(), ..Owners::default() };
    // Untyped, so that a Machine that cannot be decoded still keeps its VM.
    let keep = |item: &str| {
        let machine: serde_json::Value = runtime::parse(item)?;
        owners.machines.extend(machine["spec"]["providerID"].as_str().and_then(names::vm_identity));
        Ok(())
    };
    let own = list::of_cluster(site.key.name());
    runtime::list_live::<Machine>(&cx.client, Some(site.key.namespace()), own, keep).await?;
    if let Some(workload) = site.link().workload() {
        owners.nodes = Some(workload.live_nodes().await?.into_iter().map(|(identity, _)| identity).collect());
    }
    Ok(owners)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vm(id: &str) -> Vm {
        let vm = serde_json::json!({"providerID": id, "state": "Running", "launch": "l", "type": "", "imageID": "", "launchedAt": Timestamp::UNIX_EPOCH, "tags": {}});
        serde_json::from_value(vm).unwrap()
    }

    #[test]
    fn a_stray_that_takes_the_place_of_an_unnamed_one_was_not_confirmed() {
        let with = |last: &str| {
            let named = (0..MOST_NAMED).map(|index| vm(&format!("sim://{index}")));
            report(Vec::from_iter(named.chain([vm(last)])).iter())
        };
        let (confirmed, found) = (with("sim://y"), with("sim://z"));
        assert_eq!((confirmed.stray_count, &confirmed.strays), (found.stray_count, &found.strays));
        assert_ne!(confirmed.digest, found.digest);
    }

    #[test]
    fn only_an_old_vm_that_is_known_to_be_nobodys_is_ended() {
        let (vm, it) = (vm("sim://a"), || HashSet::from(["sim://a".to_owned()]));
        let nobody = || Owners { nodes: Some(HashSet::new()), ..Owners::default() };
        let cases = [
            (nobody(), 61, false, Fate::End),
            (nobody(), 59, false, Fate::Report),
            (nobody(), 1, true, Fate::End),
            (Owners { nodes: None, ..nobody() }, 61, false, Fate::Report),
            (Owners { nodes: Some(it()), ..nobody() }, 61, false, Fate::Report),
            (Owners { machines: it(), ..nobody() }, 61, true, Fate::Owned),
            (Owners { launches: ["l".into()].into(), ..nobody() }, 61, true, Fate::Owned),
        ];
        for (index, (owners, minutes, prune, wanted)) in cases.into_iter().enumerate() {
            assert_eq!(
                judge(&vm, &owners, prune, Timestamp::UNIX_EPOCH + SignedDuration::from_mins(minutes)),
                wanted,
                "case {index}"
            );
        }
    }
}
