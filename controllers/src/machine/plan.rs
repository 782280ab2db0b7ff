//! Decides one Machine's next step, and what it reports.

use std::sync::Arc;

use drover_api::{
    Fingerprint, Machine, MachineRecord, OperationKind as Kind, Phase, SignedDuration, State, Step, Timestamp, Truth,
    Verdict, keys,
};
use drover_provider::{Error, VmState};
use serde_json::Value;

use super::report::Report;
use crate::{
    launch::{Slot, gate},
    site::ClusterView,
    vms::{Sighting, Want},
    workload::Node,
};

/// Most VMs that fail to start do so at once, but asking sooner would cost calls for all those that join.
const FIRST_LOOK: SignedDuration = SignedDuration::from_secs(10);

pub struct Observed<'a> {
    pub machine: &'a Machine,
    pub record: Option<MachineRecord>,
    pub cluster: Option<ClusterView>,
    pub launch: Option<Slot>,
    /// Why the cloud has not launched it.
    pub trouble: Option<Error>,
    pub vm: Sighting,
    pub node: NodeView,
}

#[derive(Clone, Debug)]
pub enum NodeView {
    /// The cluster has not been asked yet, or answered a moment ago.
    NotKnownYet,
    Unreachable,
    Absent,
    Present(Arc<Node>),
}

/// One write.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Adds the finalizer and the cluster's label.
    Adopt,
    /// Stores the VM's id and its record.
    Bind(String, Box<MachineRecord>),
    PatchNode(Arc<Node>, Value),
    DeleteNode(Arc<Node>),
    Release,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub action: Option<Action>,
    pub vm: Option<Want>,
    /// Written if there is no action, or if it fails. `None` leaves the status as it is.
    pub report: Option<Report>,
}

impl From<Report> for Plan {
    fn from(report: Report) -> Self {
        Self { report: Some(report), ..Self::default() }
    }
}

impl From<Action> for Plan {
    fn from(action: Action) -> Self {
        Self { action: Some(action), ..Self::default() }
    }
}

impl Plan {
    fn wanting(self, want: Want) -> Self {
        Self { vm: Some(want), ..self }
    }

    fn after(self, action: impl Into<Option<Action>>) -> Self {
        Self { action: action.into(), ..self }
    }
}

pub fn plan(seen: &Observed) -> Plan {
    let (machine, meta) = (seen.machine, &seen.machine.metadata);
    if keys::is_marked(meta, keys::PAUSED) || seen.cluster.as_ref().is_some_and(|cluster| cluster.paused) {
        return Plan::default();
    }
    let held = keys::has_finalizer(meta, keys::FINALIZER);
    match (machine.is_deleting(), held) {
        (true, false) => return Plan::default(),
        (false, _) if !held || keys::label(meta, keys::CLUSTER_LABEL) != Some(&machine.spec.cluster_name) => {
            return Action::Adopt.into();
        }
        _ => {}
    }
    match (machine.vm_id(), &seen.record, &seen.launch) {
        (None, _, Some(Slot::Launched(id, record))) => Action::Bind(id.clone(), record.clone()).into(),
        (Some(id), Some(record), _) if machine.stored_record().is_none() => {
            Action::Bind(id.into(), Box::new(record.clone())).into()
        }
        (Some(_), Some(_), _) if machine.is_deleting() => delete(seen),
        (Some(_), Some(record), _) => run(seen, record),
        (_, _, Some(Slot::Pending)) if machine.is_deleting() => {
            let verdict = Verdict::working("Deleting", "waiting for the cloud to say whether its launch made a VM");
            Report::during(Phase::Deleting, Kind::Delete, Step::Launch, verdict).failing(seen.trouble.as_ref()).into()
        }
        _ if machine.is_deleting() => Action::Release.into(),
        (Some(id), None, _) => {
            let why = format!(
                "spec.providerID names {id}, which drover did not launch for this Machine; create it without that field"
            );
            Report::failed("ForeignProviderID", why).into()
        }
        (None, ..) => create(seen),
    }
}

fn create(seen: &Observed) -> Plan {
    if seen.machine.state() == Some(State::Failed) {
        return Plan::default();
    }
    let launching = Report::during(
        Phase::Provisioning,
        Kind::Create,
        Step::Launch,
        Verdict::working("Provisioning", "launching a VM"),
    );
    if seen.launch.is_some() {
        return launching.failing(seen.trouble.as_ref()).into();
    }
    if let Some(error) = seen.trouble.as_ref().filter(|error| error.code.is_permanent()) {
        return Report { phase: Phase::Failed, ..launching.failing(Some(error)) }.into();
    }
    match gate::obstacle(seen.machine, seen.cluster.as_ref()) {
        // After a restart or a blip, the cluster is about to answer again.
        Some(_)
            if matches!(seen.node, NodeView::NotKnownYet) && seen.cluster.as_ref().is_some_and(|c| c.initialized) =>
        {
            Plan::default()
        }
        Some(verdict) => Report::during(Phase::Waiting, Kind::Create, Step::WaitForCluster, verdict).into(),
        None => launching.failing(seen.trouble.as_ref()).into(),
    }
}

fn run(seen: &Observed, record: &MachineRecord) -> Plan {
    let machine = seen.machine;
    let id = machine.vm_id().unwrap_or_default();
    if seen.vm.is_gone() || machine.state() == Some(State::Failed) {
        let report = Report::failed("VmGone", format!("VM {id} no longer exists; delete this Machine to replace it"));
        // Only the cloud's own word ends a Node: a status can be edited.
        let plan = Plan::from(report);
        return match &seen.node {
            NodeView::Present(node) if node.metadata.deletion_timestamp.is_some() => plan,
            NodeView::Present(node) if seen.vm.is_gone() => plan.after(Action::DeleteNode(node.clone())),
            NodeView::Present(_) => plan.wanting(Want::Watch(Timestamp::UNIX_EPOCH)),
            _ => plan,
        };
    }
    let Some(cluster) = &seen.cluster else {
        return Report::running(Phase::Unknown, cluster_missing(machine)).into();
    };
    // A launch is kept until all its Machines have joined.
    let has_joined = seen.launch.is_none() || machine.state() == Some(State::Running);
    let joining = |what: String| {
        let report = Report::during(Phase::Joining, Kind::Create, Step::Join, Verdict::working("Joining", what));
        Plan::from(report).wanting(Want::Watch(record.launched_at + FIRST_LOOK))
    };
    let ailing =
        |phase, verdict| Plan::from(Report::running(phase, verdict)).wanting(Want::Watch(Timestamp::UNIX_EPOCH));
    match &seen.node {
        NodeView::Present(node) => {
            let patch = node.patch_for(&machine.spec.config.node).map(|patch| Action::PatchNode(node.clone(), patch));
            let plan = match (node.is_ready, has_joined) {
                (true, _) if patch.is_none() || has_joined => {
                    Report::running(Phase::Ready, serving(machine, record)).into()
                }
                (_, false) => joining(format!("waiting for VM {id} to become a Ready Node")),
                (_, true) if seen.vm.state == Some(VmState::Stopped) => ailing(
                    Phase::Unhealthy,
                    Verdict::working("VmStopped", format!("VM {id} is stopped; start it, or delete this Machine")),
                ),
                (_, true) => {
                    let why = format!("Node {} is not Ready: {}", node.name(), node.trouble);
                    ailing(Phase::Unhealthy, Verdict::working("NodeNotReady", why))
                }
            };
            plan.after(patch)
        }
        NodeView::NotKnownYet if cluster.initialized => Plan::default(),
        _ if !has_joined => joining(format!("waiting for VM {id} to become a Ready Node")),
        NodeView::Absent => {
            let why = format!("no Node has the provider id {id}; restart its kubelet, or delete this Machine");
            ailing(Phase::Unhealthy, Verdict::working("NodeMissing", why))
        }
        NodeView::NotKnownYet | NodeView::Unreachable => {
            ailing(Phase::Unknown, unreachable(machine).with_ready(Truth::Unknown))
        }
    }
}

fn serving(machine: &Machine, record: &MachineRecord) -> Verdict {
    if Fingerprint::of(&machine.spec.config) == record.applied {
        return Verdict::ready();
    }
    Verdict::stalled(
        "NeedsNewVm",
        "the spec has changed since the VM was launched; delete this Machine and create it again",
    )
    .with_ready(true)
}

fn delete(seen: &Observed) -> Plan {
    let machine = seen.machine;
    let report = |step, verdict| Report::during(Phase::Deleting, Kind::Delete, step, verdict);
    let Some(cluster) = &seen.cluster else {
        return report(Step::Terminate, cluster_missing(machine)).into();
    };
    if !seen.vm.is_gone() {
        if let Some(hold) = control_plane_hold(machine, cluster) {
            return Plan::from(report(Step::WaitForCluster, hold)).wanting(Want::Watch(Timestamp::UNIX_EPOCH));
        }
        let verdict = Verdict::working("Deleting", format!("terminating VM {}", machine.vm_id().unwrap_or_default()));
        let error = seen.vm.error.as_ref().filter(|error| error.code != drover_api::ErrorCode::Throttled);
        return Plan::from(report(Step::Terminate, verdict).failing(error)).wanting(Want::Terminate);
    }
    // The Nodes of a cluster that is going, or that has no API server left, go with it.
    let nodes_go_too = !cluster.existing && (cluster.deleting || !cluster.initialized || machine.is_control_plane());
    match &seen.node {
        _ if nodes_go_too => Action::Release.into(),
        NodeView::Absent => Action::Release.into(),
        NodeView::Unreachable if cluster.deleting => Action::Release.into(),
        NodeView::Unreachable => report(Step::DeleteNode, unreachable(machine)).into(),
        NodeView::NotKnownYet => Plan::default(),
        NodeView::Present(node) => {
            let verdict = Verdict::working("Deleting", format!("deleting Node {}", node.name()));
            let delete = node.metadata.deletion_timestamp.is_none().then(|| Action::DeleteNode(node.clone()));
            Plan::from(report(Step::DeleteNode, verdict)).after(delete)
        }
    }
}

/// Whoever deletes a control plane Machine, it stays for as long as its cluster needs it.
fn control_plane_hold(machine: &Machine, cluster: &ClusterView) -> Option<Verdict> {
    if !machine.is_control_plane() || !cluster.initialized {
        None
    } else if !cluster.deleting {
        let name = &machine.spec.cluster_name;
        let why = format!(
            "this Machine holds the only copy of Cluster {name}'s data, and keeps running; delete the Cluster to end it"
        );
        Some(Verdict::stalled("LastControlPlaneMachine", why))
    } else {
        cluster.has_workers.then(|| Verdict::working("Deleting", "waiting for the workers to go first"))
    }
}

fn cluster_missing(machine: &Machine) -> Verdict {
    let why = format!(
        "Cluster {} is missing or cannot be read, so the VM cannot be reached; restore it",
        machine.spec.cluster_name
    );
    Verdict::stalled("ClusterMissing", why).with_ready(Truth::Unknown)
}

fn unreachable(machine: &Machine) -> Verdict {
    let why = format!("the API server of Cluster {} does not answer; see its conditions", machine.spec.cluster_name);
    Verdict::working("ClusterUnreachable", why)
}
