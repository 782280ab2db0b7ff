//! Decides a Cluster's next step, and what it reports.

use drover_api::{Cluster, ClusterRecord, Verdict, keys};

use crate::{launch::gate, site::ClusterView, workload::Outage};

pub struct Observed<'a> {
    pub cluster: &'a Cluster,
    pub view: ClusterView,
    /// The record, with what this manager has learnt since it was stored.
    pub record: ClusterRecord,
    /// This manager has had the provider bring the infrastructure into line with this spec.
    pub has_infrastructure: bool,
    /// The VMs that the endpoint should lead to, unless it is known to.
    pub api_servers: Option<Vec<String>>,
    /// The Secrets that this spec names are held, and its addons have been applied.
    pub is_furnished: bool,
    /// `None` while the link is being made.
    pub reach: Option<Result<(), Outage>>,
    /// A VM is running `kubeadm init`.
    pub is_initializing: bool,
    /// Control plane Machines whose VMs are gone.
    pub dead_members: usize,
    pub remains: Remains,
}

/// What is left of a cluster that is being deleted.
#[derive(Default)]
pub struct Remains {
    /// Objects that nobody has asked to delete yet, and whose turn it is.
    pub undeleted: bool,
    /// The object that deletion is waiting for, and why.
    pub blocker: Option<Verdict>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Finds the record of a Cluster that has none, and stores that.
    Identify,
    /// Stores the record, and the finalizer with it.
    Record(ClusterRecord),
    /// Checks the credentials and what the pools ask for. Nothing has been made yet.
    Preflight,
    Provision,
    SetApiServers(Vec<String>),
    Furnish,
    /// Has the cluster's own controllers delete what they made in the cloud.
    Clear,
    /// Fetches the CAs of the new control plane, and stores its kubeconfig.
    Claim,
    DeleteMembers,
    /// Ends stray VMs, deletes the infrastructure and the Secrets, and lets the Cluster go.
    Dismantle,
    Report(Verdict),
    Rest,
}

pub fn plan(seen: &Observed) -> Step {
    let (cluster, view) = (seen.cluster, &seen.view);
    let held = keys::has_finalizer(&cluster.metadata, keys::FINALIZER);
    if view.paused {
        let why =
            format!("nothing is done to this cluster; unset spec.paused and the annotation {} to go on", keys::PAUSED);
        return match &seen.reach {
            None if view.initialized => Step::Rest,
            reach => Step::Report(Verdict::working("Paused", why).with_ready(reach == &Some(Ok(())))),
        };
    }
    // Status may have lagged behind a record that is lost, so it cannot prove that `kubeadm init` has never run.
    let is_known = cluster.stored_record().is_some() || cluster.known_record().is_some_and(|known| known.initialized);
    if !is_known && (held || cluster.metadata.deletion_timestamp.is_none()) {
        return Step::Identify;
    }
    if view.is_deleted_but_protected {
        let why = if cluster.spec.deletion_protection {
            "it has been deleted, but has deletionProtection, and keeps running; unset that to let it go"
        } else {
            "it has been deleted, but hosts its own manager, and keeps running; take it elsewhere with `drover backup` and `restore`"
        };
        return Step::Report(Verdict::stalled("DeletionProtected", why).with_ready(seen.reach == Some(Ok(()))));
    }
    if view.deleting {
        return match &seen.remains {
            _ if !held => Step::Rest,
            _ if view.is_clearing => Step::Clear,
            Remains { undeleted: true, .. } => Step::DeleteMembers,
            Remains { blocker: Some(verdict), .. } => Step::Report(verdict.clone()),
            Remains { .. } => Step::Dismantle,
        };
    }
    let known =
        ClusterRecord { initialized: seen.record.initialized || seen.reach == Some(Ok(())), ..seen.record.clone() };
    if !held || cluster.stored_record().as_ref() != Some(&known) {
        return Step::Record(known);
    }
    if !known.has_passed_preflight() {
        return Step::Preflight;
    }
    if !seen.has_infrastructure {
        return Step::Provision;
    }
    if let Some(ids) = &seen.api_servers {
        return Step::SetApiServers(ids.clone());
    }
    let name = cluster.metadata.name.as_deref().unwrap_or_default();
    let waiting = |why: String| Step::Report(Verdict::working("WaitingForControlPlane", why));
    match (if view.initialized { &view.control_plane } else { &view.starting }, &seen.reach) {
        (_, Some(Ok(()))) if !seen.is_furnished => Step::Furnish,
        (_, Some(Ok(()))) => Step::Report(Verdict::ready()),
        (None, _) if !view.existing && view.initialized => Step::Report(gate::control_plane_lost(name)),
        (None, _) if !view.existing => {
            waiting("no Machine has the role ControlPlane; create a MachineDeployment that does".into())
        }
        (Some(_), _) if !view.initialized && seen.is_initializing => Step::Claim,
        (Some(first), _) if !view.initialized && !view.existing => {
            waiting(format!("waiting for Machine {first} to get a VM"))
        }
        (_, Some(Err(_))) if seen.dead_members * 2 >= view.control_plane_vms && seen.dead_members > 0 => {
            let (dead, all) = (seen.dead_members, view.control_plane_vms);
            let why = format!(
                "{dead} of the {all} control plane VMs are gone, so etcd has no quorum and nothing is removed; see docs/control-plane.md on restoring it"
            );
            Step::Report(Verdict::stalled("QuorumLost", why))
        }
        (_, Some(Err(Outage { cause, needs_person: true }))) => {
            Step::Report(Verdict::stalled("InvalidKubeconfig", cause))
        }
        (_, Some(Err(Outage { cause, .. }))) => {
            Step::Report(Verdict::working("ClusterUnreachable", format!("the API server does not answer: {cause}")))
        }
        (_, None) if view.initialized && cluster.status.is_some() => Step::Rest,
        (_, None) => Step::Report(Verdict::working("Connecting", "connecting to the API server")),
    }
}
