//! Plans how a Machine that has a VM comes to have what its spec asks for.

use std::ops::ControlFlow::{Break, Continue};

use drover_api::{
    Actual, Fingerprint, Forbidden, Machine, MachineRecord, Method, Need, OperationKind as Kind, Phase, Purpose,
    SignedDuration, Step, Timestamp, Update, Verdict, Version, Wanted, keys,
};

use super::{
    errand::{Finding, task_name},
    plan::{Action, NodeView, Observed, Plan, unreachable},
    report::Report,
    retire::{self, Stage},
};
use crate::{site::ClusterView, vms::Want, workload::task::Progress};

/// The longest that the work on a node may take. An upgrade of a control plane node takes a few minutes.
const APPLY_WITHIN: SignedDuration = SignedDuration::from_mins(20);
/// After a restart or a wait at the gate the work may only just have begun, so it gets at least this long.
const WATCHED_FOR: SignedDuration = SignedDuration::from_mins(7);
/// A member whose update has not begun by then asks the gate again, since another may have failed meanwhile.
const TURN_LASTS: SignedDuration = SignedDuration::from_secs(30);

const RENEW_BEFORE: SignedDuration = SignedDuration::from_hours(90 * 24);

/// What a Machine's own spec asks of its VM.
pub fn change(
    machine: &Machine,
    record: &MachineRecord,
    has_joined: bool,
    control_plane: Option<Version>,
) -> Result<drover_api::Change, Forbidden> {
    let wanted = Wanted::new(&machine.spec.config, machine.spec.failure_domain.as_slice(), control_plane);
    let change = wanted.change(&Actual::of(record.clone(), has_joined))?;
    if change.method == Method::Recreate && machine.is_control_plane() {
        let message = format!(
            "{} needs a new VM, which only a MachineDeployment gives a control plane; undo the change",
            change.differences[0]
        );
        return Err(Forbidden { reason: "NeedsNewVm", message });
    }
    Ok(change)
}

/// An operation that leaves the VM's settings as they are.
pub fn routine(seen: &Observed, record: &MachineRecord, purpose: Purpose, method: Method) -> Update {
    let (kubelet_args, kubeadm, retry, failure) = Default::default();
    Update {
        to: record.applied.clone(),
        method,
        purpose,
        kubelet_args,
        kubeadm,
        retry,
        step: Step::Drain,
        since: seen.now,
        failure,
    }
}

/// When a control plane node's certificates are next to be renewed.
pub fn renewal_due(seen: &Observed, record: &MachineRecord) -> Option<Timestamp> {
    let node = seen.node.present()?;
    // kubeadm's last a year, which is the best guess if the node has not said.
    let expires = node.certificates_expire().unwrap_or(record.launched_at + SignedDuration::from_hours(365 * 24));
    let failed = record
        .update
        .as_ref()
        .filter(|update| update.purpose == Purpose::RenewCertificates)
        .map(|update| update.since + SignedDuration::from_hours(1));
    (seen.machine.is_control_plane() && node.is_ready)
        .then(|| (expires - RENEW_BEFORE).max(failed.unwrap_or(Timestamp::MIN)))
}

/// Begins an update if one is due. `Continue` holds the reason, if one is wanted and cannot begin.
pub fn begin(
    seen: &Observed,
    record: &MachineRecord,
    cluster: &ClusterView,
    has_joined: bool,
) -> std::ops::ControlFlow<Plan, Option<Verdict>> {
    let (machine, config) = (seen.machine, &seen.machine.spec.config);
    let store = |record: MachineRecord| Break(Action::Record(Box::new(record)).into());
    let change = match change(machine, record, has_joined, cluster.version) {
        Ok(change) => change,
        Err(Forbidden { reason, message }) => return Continue(Some(Verdict::stalled(reason, message))),
    };
    let to = Fingerprint::of(config);
    if change.method == Method::Live {
        if let Some(due) = renewal_due(seen, record).filter(|_| record.applied == to) {
            if seen.now >= due && cluster.version.is_some() {
                return store(MachineRecord {
                    update: Some(routine(seen, record, Purpose::RenewCertificates, Method::InPlace)),
                    ..record.clone()
                });
            }
            if let Some(Update { purpose: Purpose::RenewCertificates, failure: Some(why), .. }) = &record.update {
                return Continue(Some(Verdict::stalled(
                    "RenewalFailed",
                    format!("renewing the certificates failed, and is tried again each hour: {why}"),
                )));
            }
        }
        let is_recorded = record.applied == to && record.update.is_none();
        return if is_recorded {
            Continue(None)
        } else {
            store(MachineRecord { applied: to, update: None, ..record.clone() })
        };
    }
    let retry = keys::annotation(&machine.metadata, keys::RETRY).map(String::from);
    if let Some(Update { failure: Some(why), .. }) =
        record.update.as_ref().filter(|failed| failed.to == to && failed.retry == retry)
    {
        return Continue(Some(Verdict::stalled(
            "UpdateFailed",
            format!("the update ({}) failed: {why}", change.differences[0]),
        )));
    }
    // In a pool the budget decides, and new VMs come as new Machines.
    let granted = keys::annotation(&machine.metadata, keys::UPDATE_GRANTED) == Some(&to.checksum())
        && change.method == Method::InPlace;
    if keys::owner_uid(&machine.metadata).is_some() && !granted {
        let why = format!("{} is for its pool to make; edit the pool's template", change.differences[0]);
        return Continue(Some(Verdict::working("WaitingForPool", why)));
    }
    // Without the cluster there is no drain, and no telling whether the version is allowed.
    if cluster.version.is_none() {
        return Continue(None);
    }
    let (kubelet_args, kubeadm) = (config.bootstrap.kubelet_args.clone(), config.bootstrap.kubeadm.clone());
    let update = Update { to, kubelet_args, kubeadm, retry, ..routine(seen, record, Purpose::Change, change.method) };
    let needs_programs = change.method == Method::InPlace
        && change.differences.iter().any(|difference| difference.need == Need::NodeUpdate);
    let record = Box::new(MachineRecord { update: Some(update), ..record.clone() });
    let plan = Plan::from(Report::during(
        Phase::Updating,
        Kind::Update,
        Step::Drain,
        Verdict::working("Updating", "preparing"),
    ));
    Break(plan.after(if needs_programs {
        Action::ProvideThenRecord(config.version, record)
    } else {
        Action::Record(record)
    }))
}

/// Takes an update that has begun one step further. `Continue` means that the VM has been given up.
pub fn advance(seen: &Observed, record: &MachineRecord, update: &Update, cluster: &ClusterView) -> Stage {
    let store =
        |update: Option<Update>| Break(Action::Record(Box::new(MachineRecord { update, ..record.clone() })).into());
    let step = |step| store(Some(Update { step, since: seen.now, ..update.clone() }));
    let kind = if matches!(update.purpose, Purpose::Repair { .. }) { Kind::Repair } else { Kind::Update };
    // Until the work on the node begins, nothing has been done that cannot be undone, so a further edit need not wait.
    let is_called_off = || match &update.purpose {
        Purpose::Change => {
            Fingerprint::of(&seen.machine.spec.config) != update.to
                || change(seen.machine, record, true, cluster.version).is_ok_and(|change| change.method == Method::Live)
        }
        Purpose::RenewCertificates => seen.machine.pending_repair().is_some(),
        Purpose::Repair { request, .. } => seen.machine.spec.repair.is_none_or(|asked| asked.requests != *request),
    };
    let is_reboot = kind == Kind::Repair && update.method == Method::InPlace;
    // It was down when the reboot was asked for, and has recovered, perhaps by a reboot from before a restart.
    if let Purpose::Repair { request, boot: None } = update.purpose
        && is_reboot
        && seen.node.present().is_some_and(|node| node.is_ready)
    {
        return Break(
            Action::Record(Box::new(MachineRecord { update: None, repairs: request, ..record.clone() })).into(),
        );
    }
    match update.step {
        Step::Terminate => retire::terminate(seen, cluster, kind),
        Step::Apply => Break(apply(seen, record, update, cluster)),
        _ if is_called_off() => store(None),
        Step::Reboot => Break(super::repair::reboot(seen, record, update)),
        _ if is_reboot && super::repair::is_api_down(seen) => step(Step::Reboot),
        _ => {
            if seen.machine.is_control_plane()
                && cluster.initialized
                && cluster.etcd.may_go != seen.machine.metadata.name
            {
                let serves = seen.node.present().is_some_and(|node| node.is_ready && !node.is_cordoned);
                return Break(retire::waiting(kind, Step::WaitForCluster, cluster.etcd.obstacle().with_ready(serves)));
            }
            // A renewal stops no pod. Nor can a Node that is down, and a reboot may bring its pods back.
            let skips_drain = matches!(
                (&update.purpose, update.method),
                (Purpose::RenewCertificates, _) | (Purpose::Repair { boot: None, .. }, Method::InPlace)
            );
            if !skips_drain {
                retire::drain(seen, cluster, kind, update.since)?;
            }
            if update.method == Method::InPlace {
                return step(if kind == Kind::Repair { Step::Reboot } else { Step::Apply });
            }
            retire::before_terminating(seen, kind)?;
            step(Step::Terminate)
        }
    }
}

fn apply(seen: &Observed, record: &MachineRecord, update: &Update, cluster: &ClusterView) -> Plan {
    let working = |verdict| Plan::from(Report::during(Phase::Updating, Kind::Update, Step::Apply, verdict));
    let end = |record: MachineRecord| Plan::from(Action::EndTask(task_name(seen.machine, update), Box::new(record)));
    let succeed = || end(MachineRecord { applied: update.to.clone(), update: None, ..record.clone() });
    let fail = |why: &str| {
        end(MachineRecord { update: Some(Update { failure: Some(why.into()), ..update.clone() }), ..record.clone() })
    };
    let watch = Want::Watch(seen.now + SignedDuration::from_mins(1));
    let node = match &seen.node {
        NodeView::Present(node) => node,
        NodeView::Absent => return fail("the Node has been deleted"),
        NodeView::NotKnownYet => return Plan::default(),
        // An update of the only control plane node takes the API server away for a while.
        NodeView::Unreachable => return working(unreachable(seen.machine)).wanting(watch),
    };
    let is_renewal = update.purpose == Purpose::RenewCertificates;
    let is_renewed = !is_renewal || node.certificates_expire().is_some_and(|expires| expires > seen.now + RENEW_BEFORE);
    if !is_renewal && !update.to.needs_work_on_node(&record.applied) {
        return succeed();
    }
    let look = seen.look.as_ref().filter(|look| look.subject == update.since);
    let what = match look.map(|look| &look.finding) {
        Some(Finding::Task(Progress::Failed(why))) => return fail(why),
        Some(Finding::Task(Progress::Succeeded))
            if is_renewed && node.is_ready && node.version == Some(update.to.version) =>
        {
            return succeed();
        }
        Some(Finding::Task(Progress::Succeeded)) => {
            format!("waiting for Node {} to be Ready at {}", node.name(), update.to.version)
        }
        Some(Finding::Task(Progress::Running(what)) | Finding::Unavailable(what)) => what.clone(),
        Some(Finding::Held) => cluster.etcd.obstacle().message,
        Some(Finding::Drain(_)) | None => "starting the update on the Node".into(),
    };
    // The result is looked at before the clock, so that a success is never missed for being seen late.
    if look.is_some_and(|look| matches!(look.finding, Finding::Task(_)) && seen.now > look.since + WATCHED_FOR)
        && seen.now > update.since + APPLY_WITHIN
    {
        return fail(&format!("it took over {APPLY_WITHIN:#}, {what}"));
    }
    let plan = Plan { vm: (!node.is_ready).then_some(watch), ..working(Verdict::working("Updating", what)) };
    let may_start = !seen.machine.is_control_plane()
        || seen.now < update.since + TURN_LASTS
        || cluster.etcd.may_go == seen.machine.metadata.name;
    match look {
        Some(look) if !look.again.is_due(seen.now) => plan.again_at(Some(look.again.until)),
        _ => plan.after(Action::Apply { node: node.clone(), update: Box::new(update.clone()), may_start }),
    }
}
