//! Plans the repairs that a Machine's spec asks for.

use drover_api::{
    MachineRecord, Method, OperationKind as Kind, Purpose, RepairAction, SignedDuration, Step, Update, UpdatePolicy,
    Verdict, keys,
};

use super::{
    plan::{Action, NodeView, Observed, Plan, unreachable},
    retire,
    update::routine,
};
use crate::vms::Order;

/// How long a Node that was Ready is given to show that it has booted again.
const BOOT_WITHIN: SignedDuration = SignedDuration::from_mins(10);

/// Whether this is a control plane Machine of a cluster whose API is down anyway, so that a reboot can do no harm.
pub fn is_api_down(seen: &Observed) -> bool {
    let Some(cluster) = &seen.cluster else { return false };
    seen.machine.is_control_plane()
        && matches!(seen.node, NodeView::Unreachable)
        && (cluster.control_plane_vms <= 1 || cluster.etcd.is_api_down)
}

/// Begins the repair that is pending, if it is this controller's to carry out, and its time has come.
pub fn begin(seen: &Observed, record: &MachineRecord, has_joined: bool) -> Option<Plan> {
    let machine = seen.machine;
    let asked = machine.spec.repair.filter(|asked| asked.requests > record.repairs)?;
    let boot = seen.node.present().filter(|node| node.is_ready).map(|node| node.boot_id.clone());
    let has_pool = keys::owner_uid(&machine.metadata).is_some();
    let keeps_vm = has_joined && machine.spec.config.policy() == UpdatePolicy::InPlace;
    let method = match asked.action {
        // It may be serving, and cannot be drained.
        _ if matches!(seen.node, NodeView::Unreachable) && !is_api_down(seen) => return None,
        // Taking a Machine that serves out of service is for its pool's budget to allow.
        RepairAction::Reboot
            if has_pool
                && boot.is_some()
                && keys::annotation(&machine.metadata, keys::REBOOT_GRANTED) != Some(&asked.requests.to_string()) =>
        {
            return None;
        }
        RepairAction::Reboot => Method::InPlace,
        RepairAction::Recreate if keeps_vm || has_pool || machine.is_control_plane() => return None,
        RepairAction::Recreate => Method::Recreate,
    };
    let update = routine(seen, record, Purpose::Repair { request: asked.requests, boot }, method);
    Some(Action::Record(Box::new(MachineRecord { update: Some(update), ..record.clone() })).into())
}

pub fn reboot(seen: &Observed, record: &MachineRecord, update: &Update) -> Plan {
    let Purpose::Repair { request, boot } = &update.purpose else { return Plan::default() };
    let done = || Action::Record(Box::new(MachineRecord { update: None, repairs: *request, ..record.clone() })).into();
    let rebooting = || {
        retire::report(
            Kind::Repair,
            Step::Reboot,
            Verdict::working("Rebooting", format!("rebooting VM {}", record.provider_id)),
        )
    };
    let node = seen.node.present();
    let has_booted = boot.as_ref().zip(node).is_some_and(|(before, node)| *before != node.boot_id);
    let (order, due) = (Order::Reboot(*request), update.since + BOOT_WITHIN);
    let outcome = seen.order.as_ref().filter(|(given, _)| *given == order).map(|(_, outcome)| outcome);
    match outcome {
        _ if has_booted && node.is_some_and(|node| node.is_ready) => done(),
        // Whether it helped is for the repairer to judge.
        Some(Ok(_)) if boot.is_none() || seen.now >= due => done(),
        _ if has_booted && seen.now >= due => done(),
        // After a restart, a boot id that has changed is all that tells that the call was made.
        _ if has_booted => Plan::from(rebooting()).again_at(Some(due)),
        // It may have been rebooted before a restart, and be serving again.
        _ if matches!(seen.node, NodeView::NotKnownYet) => Plan::default(),
        _ if matches!(seen.node, NodeView::Unreachable) && !is_api_down(seen) => {
            retire::report(Kind::Repair, Step::Reboot, unreachable(seen.machine)).into()
        }
        _ => {
            let error = outcome.and_then(|outcome| outcome.as_ref().err());
            Plan { order: Some(order), ..rebooting().failing(error).into() }
                .again_at(Some(due).filter(|due| *due > seen.now))
        }
    }
}
