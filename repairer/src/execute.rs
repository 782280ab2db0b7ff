//! Stores the requests. Each write names the version that was read, so runs that overlap cannot both ask.

use anyhow::{Context, Result};
use drover_api::{Machine, RepairAction, Timestamp, keys, patch_as, stored, warning};
use k8s_openapi::api::{core::v1::ObjectReference, events::v1::Event};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DynamicObject, Patch, PostParams},
};
use serde_json::{Value, json};

use crate::{Decision, Finding, observe::Pool, plan::Plan};

const NAME: &str = "drover-repairer";

pub async fn ask(client: &Client, pool: &Pool, plan: &mut Plan, now: Timestamp) -> Result<()> {
    let overtaken = || Decision::Wait("it has changed since it was read, so the next run decides".into());
    // The streak first, so that a run that is cut short cannot recreate without counting.
    let longest = plan.streaks.iter().flatten().max_by_key(|streak| streak.count);
    let counted = match (&pool.owner, longest) {
        (Some(owner), Some(streak)) => {
            patch(client, owner, json!({"metadata": {"annotations": {keys::RECREATIONS: stored::write(streak)}}})).await
        }
        _ => Ok(true),
    };
    let may_recreate = matches!(counted, Ok(true));
    // A write that is refused keeps no other Machine from being repaired.
    let mut outcome = counted.map(drop);
    for ((machine, finding), streak) in pool.down.iter().zip(&mut plan.findings).zip(&plan.streaks) {
        let action = match finding.decision {
            Decision::Reboot => RepairAction::Reboot,
            Decision::Recreate => RepairAction::Recreate,
            Decision::Wait(_) | Decision::Hold(_) => continue,
        };
        let mut annotations = json!({keys::REPAIR_ASKED: now});
        streak
            .iter()
            .filter(|_| pool.owner.is_none())
            .for_each(|streak| annotations[keys::RECREATIONS] = json!(stored::write(streak)));
        let requests = machine.next_repair_request();
        let request = json!({"metadata": {"annotations": annotations}, "spec": {"repair": {"action": action, "requests": requests}}});
        let target = ObjectReference { resource_version: machine.resource_version(), ..machine.object_ref(&()) };
        let may_ask = may_recreate || action == RepairAction::Reboot;
        match if may_ask { patch(client, &target, request).await } else { Ok(false) } {
            Ok(true) => tell(client, machine, finding, action, now).await,
            Ok(false) => finding.decision = overtaken(),
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    outcome
}

/// Returns whether the object was still as it was read.
async fn patch(client: &Client, object: &ObjectReference, mut patch: Value) -> Result<bool> {
    let [kind, namespace, name] =
        [&object.kind, &object.namespace, &object.name].map(|part| part.as_deref().unwrap_or_default());
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &drover_api::resource(kind));
    patch["metadata"]["resourceVersion"] = json!(object.resource_version);
    match api.patch(name, &patch_as(NAME), &Patch::Merge(patch)).await {
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => Ok(false),
        result => result.map(|_| true).with_context(|| format!("cannot change {kind} {namespace}/{name}")),
    }
}

/// An Event is only for people to read, so a repair goes on without it.
async fn tell(client: &Client, machine: &Machine, finding: &Finding, action: RepairAction, now: Timestamp) {
    let event = warning(machine, NAME, &format!("{action:?}Requested"), &finding.finding, now);
    let _ = Api::<Event>::namespaced(client.clone(), &finding.namespace).create(&PostParams::default(), &event).await;
}
