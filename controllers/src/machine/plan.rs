//! Decides one Machine's next step, and what it reports.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use drover_api::{
    API_SERVER_DOWN, Applied, ErrorCode, Machine, MachineRecord, OperationKind as Kind, Phase, SignedDuration, State,
    Step, Timestamp, Truth, Update, VM_GONE, Verdict, Version, keys,
};
use drover_provider::{Error, TagChange, VmState};
use serde_json::{Value, json};

use super::{errand::Look, join, repair, report::Report, retire, update};
use crate::{
    launch::{Slot, gate},
    site::ClusterView,
    vms::{Order, Sighting, Want},
    workload::{Node, drain::EvictionOrder},
};

pub struct Observed<'a> {
    pub now: Timestamp,
    pub machine: &'a Machine,
    pub record: Option<MachineRecord>,
    pub cluster: Option<ClusterView>,
    pub launch: Option<Slot>,
    /// Why the cloud has not launched it.
    pub trouble: Option<Error>,
    pub vm: Sighting,
    /// The VM's last order, and how it went.
    pub order: Option<(Order, Result<String, Error>)>,
    pub node: NodeView,
    pub look: Option<Look>,
    pub pool: PoolView,
    /// Since when this controller's writes for the Machine have been failing.
    pub failing_since: Option<Timestamp>,
    /// Its VM was launched for a Cluster of this namespace and name, which had another id than this one has.
    pub has_earlier_id: bool,
}

/// What a Machine's plan is told of its pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolView {
    /// Its owner reference names a set that is gone, and no pool is about to take it back.
    pub is_missing: bool,
    pub is_autoscaled: bool,
    /// From the pool's present template, which a Machine that is draining is no longer given.
    pub drain_limit: Option<SignedDuration>,
}

/// In an autoscaled pool, a Machine that has found no capacity for this long tells the autoscaler to try another pool.
const CAPACITY_PATIENCE: SignedDuration = SignedDuration::from_secs(30);

#[derive(Clone, Debug)]
pub enum NodeView {
    /// The cluster has not been asked yet, or answered a moment ago.
    NotKnownYet,
    Unreachable,
    Absent,
    Present(Arc<Node>),
}

impl NodeView {
    pub fn present(&self) -> Option<&Arc<Node>> {
        if let Self::Present(node) = self { Some(node) } else { None }
    }
}

/// One write, or one look at work that is under way.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Adds the finalizer and the cluster's label.
    Adopt,
    /// Removes the reference to an owner that is gone.
    Orphan,
    /// Notes in status that the VM is this Machine's, although its record is lost.
    NoteVm(Applied),
    /// Stores the VM's id and its record.
    Record(Box<MachineRecord>),
    ProvideThenRecord(Version, Box<MachineRecord>),
    /// Removes the pod of this name, and stores how it went.
    EndTask(String, Box<MachineRecord>),
    /// Forgets a VM that has gone, so that the Machine gets another.
    Unbind,
    /// One pass of the drain that began at this time.
    Drain(Arc<Node>, Timestamp, EvictionOrder),
    Apply {
        node: Arc<Node>,
        update: Box<Update>,
        may_start: bool,
    },
    PatchNode(Arc<Node>, Value),
    /// Tells Kubernetes that a VM which is gone has no volume mounted. It would wait six minutes to detach them.
    ReleaseVolumes(Arc<Node>),
    /// With its pods.
    DeleteNode(Arc<Node>),
    Release,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub action: Option<Action>,
    pub vm: Option<Want>,
    pub order: Option<Order>,
    pub again: Option<Timestamp>,
    /// Written if there is no action, or if it fails. `None` leaves the status as it is.
    pub report: Option<Report>,
}

impl Action {
    /// The next step in removing the Node of a VM that is gone.
    pub fn remove_node(node: &Arc<Node>) -> Self {
        if node.uses_volumes { Self::ReleaseVolumes(node.clone()) } else { Self::DeleteNode(node.clone()) }
    }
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
    pub fn wanting(self, want: Want) -> Self {
        Self { vm: Some(want), ..self }
    }

    pub fn again_at(self, again: Option<Timestamp>) -> Self {
        Self { again, ..self }
    }

    pub fn after(self, action: impl Into<Option<Action>>) -> Self {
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
        (false, _) if seen.pool.is_missing => return Action::Orphan.into(),
        _ => {}
    }
    if let Some(plan) = of_another_cluster(seen) {
        return plan;
    }
    match (machine.vm_id(), &seen.record, &seen.launch) {
        (None, None, Some(Slot::Launched(record))) => {
            // Whatever repair was asked for, it was not of this VM.
            Action::Record(Box::new(MachineRecord {
                repairs: machine.spec.repair.map_or(0, |asked| asked.requests),
                ..*record.clone()
            }))
            .into()
        }
        // One of the two places that name the VM has been edited.
        (id, Some(record), _)
            if !record.is_lost && (id != Some(&record.provider_id) || machine.stored_record().is_none()) =>
        {
            Action::Record(Box::new(record.clone())).into()
        }
        // Its launch still has what the Machine has lost.
        (Some(id), None, Some(Slot::Launched(record))) if id == record.provider_id => {
            Action::Record(record.clone()).into()
        }
        (_, Some(record), _) => match &seen.cluster {
            None => Report::running(
                if machine.is_deleting() { Phase::Deleting } else { Phase::Unknown },
                cluster_missing(machine),
            )
            .into(),
            Some(cluster) if machine.is_deleting() => {
                retire::delete(seen, cluster).break_value().unwrap_or_else(|| Action::Release.into())
            }
            Some(cluster) => run(seen, record, cluster),
        },
        (_, _, Some(Slot::Pending)) if machine.is_deleting() => {
            let verdict = Verdict::working("Deleting", "waiting for the cloud to say whether its launch made a VM");
            Report::during(Phase::Deleting, Kind::Delete, Step::Launch, verdict).failing(seen.trouble.as_ref()).into()
        }
        (Some(id), None, _) => without_record(seen, id),
        _ if machine.is_deleting() => Action::Release.into(),
        (None, None, _) => create(seen),
    }
}

/// The cloud lists a VM only under the id that it was launched with, so under any other it would pass for gone.
fn of_another_cluster(seen: &Observed) -> Option<Plan> {
    let (machine, record, cluster) = (seen.machine, seen.record.as_ref()?, seen.cluster.as_ref()?);
    let other_id = record.cluster_id.as_ref().filter(|id| **id != cluster.id);
    let home = seen.node.present().and_then(|node| keys::annotation(&node.metadata, keys::NODE_NAMESPACE));
    let why = match other_id {
        Some(id) if seen.has_earlier_id => format!(
            "its VM is tagged with the id {id}, which Cluster {} has lost; make that the \"id\" in the JSON of the Cluster's annotation {}",
            machine.spec.cluster_name,
            keys::RECORD
        ),
        None if home.is_none() || home == machine.metadata.namespace.as_deref() => return None,
        _ if machine.is_deleting() => return Some(Action::Release.into()),
        _ => "it is a copy, and its VM belongs to a Cluster in another namespace; delete it, which ends no VM".into(),
    };
    Some(Report::running(Phase::Unknown, Verdict::stalled("ForeignVM", why).with_ready(Truth::Unknown)).into())
}

/// A Machine that names a VM, and has neither a record nor its mirror. It is a copy, unless the VM's Node names it too.
fn without_record(seen: &Observed, id: &str) -> Plan {
    let (machine, meta) = (seen.machine, &seen.machine.metadata);
    let is_owner = |node: &Node| {
        keys::annotation(&node.metadata, keys::NODE_MACHINE) == meta.name.as_deref()
            && keys::annotation(&node.metadata, keys::NODE_NAMESPACE) == meta.namespace.as_deref()
    };
    let may_have_nodes = seen.cluster.as_ref().is_some_and(|cluster| cluster.initialized && !cluster.deleting);
    match &seen.node {
        NodeView::Present(node) if is_owner(node) => {
            let version = node.version.unwrap_or(machine.spec.config.version);
            let (image_id, vm_type, checksum) = Default::default();
            Action::NoteVm(Applied { version, image_id, vm_type, failure_domain: None, checksum }).into()
        }
        NodeView::NotKnownYet if may_have_nodes => Plan::default(),
        NodeView::Unreachable if may_have_nodes => {
            Report::running(Phase::Unknown, unreachable(machine).with_ready(Truth::Unknown)).into()
        }
        _ if machine.is_deleting() => Action::Release.into(),
        _ => {
            let why = format!(
                "spec.providerID names {id}, which drover did not launch for this Machine; create it without that field"
            );
            Report::failed("ForeignProviderID", why).into()
        }
    }
}

/// Without a record, nobody can tell what an edit needs. So the VM is left as it is, and only its health is reported.
fn record_lost(seen: &Observed, record: &MachineRecord) -> Plan {
    let why = drover_api::newer_format(&seen.machine.metadata).unwrap_or_else(|| {
        format!(
            "the annotation {} is lost or damaged, so drover cannot tell what the VM has; put it back, undo the last \
             edit of the spec, or delete this Machine",
            keys::RECORD
        )
    });
    let mut plan = health(seen, record, true).after(None);
    if let Some(report) = &mut plan.report {
        report.verdict = Verdict::stalled("RecordLost", why).with_ready(report.verdict.ready);
    }
    plan
}

fn create(seen: &Observed) -> Plan {
    if seen.machine.state() == Some(State::Failed) {
        return Plan::default();
    }
    let launching = Report::during(
        Phase::Provisioning,
        creating(seen.machine),
        Step::Launch,
        Verdict::working("Provisioning", "launching a VM"),
    );
    if seen.launch.is_some() {
        return await_launch(seen, launching);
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
        Some(verdict) => Report::during(Phase::Waiting, creating(seen.machine), Step::WaitForCluster, verdict).into(),
        None => await_launch(seen, launching),
    }
}

fn await_launch(seen: &Observed, launching: Report) -> Plan {
    let report = launching.failing(seen.trouble.as_ref());
    let lacks_capacity = matches!(report.error_code, Some(ErrorCode::NoCapacity | ErrorCode::QuotaExceeded));
    if !(lacks_capacity && seen.pool.is_autoscaled) {
        return report.into();
    }
    let created = seen.machine.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
    let due = created + CAPACITY_PATIENCE;
    if seen.now < due {
        return Plan::from(report).again_at(Some(due));
    }
    // A launch that is under way may be for another type or zone than the one that was refused.
    let fails_for_autoscaler = seen.launch.is_none() || seen.machine.phase() == Some(Phase::Failed);
    Report { fails_for_autoscaler, ..report }.into()
}

/// A VM that follows another under the same name belongs to the operation that gave that one up.
fn creating(machine: &Machine) -> Kind {
    let last = machine.status.as_ref().and_then(|status| status.last_operation.as_ref()).map(|last| last.kind);
    if machine.vms_replaced() == 0 {
        Kind::Create
    } else {
        last.filter(|kind| *kind == Kind::Repair).unwrap_or(Kind::Update)
    }
}

fn run(seen: &Observed, record: &MachineRecord, cluster: &ClusterView) -> Plan {
    let machine = seen.machine;
    let is_giving_up_vm = record.updating().is_some_and(|update| update.step == Step::Terminate);
    if !is_giving_up_vm && (seen.vm.is_gone() || machine.state() == Some(State::Failed)) {
        return lost(seen);
    }
    if let Some(update) = record.updating() {
        return update::advance(seen, record, update, cluster).break_value().unwrap_or_else(|| Action::Unbind.into());
    }
    if matches!(seen.node, NodeView::NotKnownYet) && cluster.initialized {
        return Plan::default();
    }
    if record.is_lost {
        return record_lost(seen, record);
    }
    // A launch is kept until all its Machines have joined.
    let has_joined = seen.launch.is_none() || machine.state() == Some(State::Running);
    let has_node = seen.node.present().is_some_and(|node| node.has_booted(record));
    if let Some(plan) = repair::begin(seen, record, has_joined || has_node) {
        return plan;
    }
    let held_back = match update::begin(seen, record, cluster, has_joined || has_node) {
        Break(plan) => return plan,
        Continue(held_back) => held_back,
    };
    let mut plan = health(seen, record, has_joined);
    plan.again = plan.again.or(update::renewal_due(seen, record).filter(|due| *due > seen.now));
    let Some(report) = plan.report.as_mut().filter(|report| report.phase.state() == State::Running) else {
        return plan;
    };
    if let Some(verdict) = held_back.filter(|_| report.phase == Phase::Ready || record.update.is_some()) {
        report.verdict = verdict.with_ready(report.verdict.ready);
    }
    retag(seen, record, plan)
}

/// The cloud's reason for a VM's state, as a clause.
pub fn cloud_reason(seen: &Observed) -> String {
    seen.vm.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default()
}

fn lost(seen: &Observed) -> Plan {
    let id = seen.machine.vm_id().unwrap_or_default();
    // After a restart the cloud may no longer say why.
    let said = seen.machine.verdict().filter(|said| said.reason == VM_GONE).map(|said| said.message);
    let message = said.unwrap_or_else(|| {
        let has_pool = keys::owner_uid(&seen.machine.metadata).is_some();
        let next = if has_pool { "its pool replaces it" } else { "delete this Machine, and create it again" };
        format!("VM {id} no longer exists{}; {next}", cloud_reason(seen))
    });
    let plan = Plan::from(Report::failed(VM_GONE, message));
    match &seen.node {
        // A control plane's Node goes after its etcd member.
        NodeView::Present(node) if node.metadata.deletion_timestamp.is_some() || seen.machine.is_control_plane() => {
            plan
        }
        // Only the cloud's own word ends a Node: a status can be edited.
        NodeView::Present(node) if seen.vm.is_gone() => plan.after(Action::remove_node(node)),
        NodeView::Present(_) => plan.wanting(Want::Watch(Timestamp::UNIX_EPOCH)),
        _ => plan,
    }
}

fn health(seen: &Observed, record: &MachineRecord, has_joined: bool) -> Plan {
    let (machine, id) = (seen.machine, &record.provider_id);
    let joining = || join::wait(seen, record, creating(machine));
    let ailing =
        |phase, verdict| Plan::from(Report::running(phase, verdict)).wanting(Want::Watch(Timestamp::UNIX_EPOCH));
    let unhealthy = |reason, why| ailing(Phase::Unhealthy, Verdict::working(reason, why));
    match &seen.node {
        NodeView::Present(node) => {
            let patch = node_patch(machine, record, node).map(|patch| Action::PatchNode(node.clone(), patch));
            let plan = match (node.is_ready, has_joined) {
                (true, _) if has_joined || (patch.is_none() && node.has_booted(record)) => {
                    Report::running(Phase::Ready, Verdict::ready()).into()
                }
                (_, false) => joining(),
                _ if seen.vm.state == Some(VmState::Stopped) => unhealthy(
                    "VmStopped",
                    format!("VM {id} is stopped{}; start it, or delete this Machine", cloud_reason(seen)),
                ),
                _ => unhealthy("NodeNotReady", format!("Node {} is not Ready: {}", node.name(), node.trouble)),
            };
            plan.after(patch)
        }
        _ if !has_joined => joining(),
        NodeView::Absent => unhealthy(
            "NodeMissing",
            format!("no Node has the provider id {id}; restart its kubelet, or delete this Machine"),
        ),
        NodeView::NotKnownYet | NodeView::Unreachable => {
            let is_down =
                machine.is_control_plane() && seen.cluster.as_ref().is_some_and(|cluster| cluster.etcd.is_api_down);
            let why = "its API server answers neither the manager nor the load balancers; see its console, or ask for a reboot";
            let verdict = if is_down { Verdict::working(API_SERVER_DOWN, why) } else { unreachable(machine) };
            ailing(Phase::Unknown, verdict.with_ready(Truth::Unknown))
        }
    }
}

/// Gives the Node its labels and taints, and then lifts a cordon of drover's that no operation needs any more.
fn node_patch(machine: &Machine, record: &MachineRecord, node: &Node) -> Option<Value> {
    let mut wanted = machine.spec.config.node.clone();
    // A taint that evicts comes only after the drain that it was given.
    wanted.taints.retain(|taint| {
        !taint.evicts() || record.applied.evicting_taints().any(|applied| applied == taint.to_string())
    });
    let owner = [(keys::NODE_MACHINE, &machine.metadata.name), (keys::NODE_NAMESPACE, &machine.metadata.namespace)];
    let mut patch = node.patch_for(&wanted);
    for (key, value) in
        owner.into_iter().filter(|(key, value)| keys::annotation(&node.metadata, key) != value.as_deref())
    {
        patch.get_or_insert_default()["metadata"]["annotations"][key] = json!(value);
    }
    // The autoscaler is told that a new Node will have this label, and only a cloud's own controller would set it.
    if keys::label(&node.metadata, keys::INSTANCE_TYPE_LABEL).is_none() && !record.vm_type.is_empty() {
        let labels = &mut patch.get_or_insert_default()["metadata"]["labels"];
        if labels[keys::INSTANCE_TYPE_LABEL].is_null() {
            labels[keys::INSTANCE_TYPE_LABEL] = json!(record.vm_type);
        }
    }
    patch.or_else(|| node.uncordon_patch())
}

fn retag(seen: &Observed, record: &MachineRecord, plan: Plan) -> Plan {
    let wanted = &seen.machine.spec.config.vm.tags;
    if plan.action.is_some() || *wanted == record.tags {
        return plan;
    }
    // A call may take effect unanswered, so the tags that it changes are first noted as unknown.
    let keys = record.tags.keys().chain(wanted.keys());
    let in_doubt = keys.map(|key| {
        (
            key.clone(),
            record.tags.get(key).filter(|has| wanted.get(key) == Some(has)).cloned().unwrap_or_else(|| "\0".into()),
        )
    });
    let tags = in_doubt.collect();
    if tags != record.tags {
        return Action::Record(Box::new(MachineRecord { tags, ..record.clone() })).into();
    }
    let order = Order::Retag(TagChange::between(&record.tags, wanted));
    let report = match &seen.order {
        Some((done, Ok(_))) if *done == order => {
            return Action::Record(Box::new(MachineRecord { tags: wanted.clone(), ..record.clone() })).into();
        }
        Some((_, Err(error))) if !error.code.is_transient() => plan.report.map(|report| {
            let verdict = Verdict::stalled(error.code.to_string(), format!("cannot tag the VM: {}", error.message));
            Report { verdict: verdict.with_ready(report.verdict.ready), ..report }
        }),
        // A status of this generation would say that the tags are there. News of its health cannot wait, though.
        _ => plan.report.filter(|report| Some(report.phase) != seen.machine.phase()),
    };
    Plan { order: Some(order), report, ..plan }
}

fn cluster_missing(machine: &Machine) -> Verdict {
    let why = format!(
        "Cluster {} is missing or cannot be read, so the VM cannot be reached; restore it",
        machine.spec.cluster_name
    );
    Verdict::stalled("ClusterMissing", why).with_ready(Truth::Unknown)
}

pub fn unreachable(machine: &Machine) -> Verdict {
    let why = format!("the API server of Cluster {} does not answer; see its conditions", machine.spec.cluster_name);
    Verdict::working("ClusterUnreachable", why)
}
