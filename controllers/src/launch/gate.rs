//! Whether a Machine may be launched yet. The launcher obeys the answer, and the Machine reports it.

use drover_api::{Machine, Verdict};

use crate::site::ClusterView;

pub fn obstacle(machine: &Machine, cluster: Option<&ClusterView>) -> Option<Verdict> {
    let name = &machine.spec.cluster_name;
    let waiting = |what: &str| Some(Verdict::working("WaitingForCluster", format!("Cluster {name} {what}")));
    let Some(cluster) = cluster else {
        return waiting("does not exist in this namespace; create it");
    };
    if cluster.deleting {
        return waiting("is being deleted");
    }
    if !cluster.provisioned {
        return waiting("has no infrastructure yet; see its conditions");
    }
    if machine.is_control_plane() {
        let refuse = |why: String| Some(Verdict::stalled("ControlPlaneExists", format!("Cluster {name} {why}")));
        return match &cluster.control_plane {
            _ if cluster.existing => refuse("has a control plane that was made elsewhere; use role Worker".into()),
            Some(first) if Some(first) != machine.metadata.name.as_ref() => {
                refuse(format!("has its one control plane Machine in {first}; delete this one"))
            }
            _ if cluster.initialized => Some(control_plane_lost(name)),
            _ => None,
        };
    }
    match cluster.version {
        Some(control_plane) if cluster.initialized => {
            machine.spec.config.version.skew_error(control_plane).map(|why| Verdict::stalled("VersionSkew", why))
        }
        _ => waiting("has no API server that answers yet; see its conditions"),
    }
}

pub fn control_plane_lost(cluster: &str) -> Verdict {
    let message = format!(
        "Cluster {cluster} has lost its control plane, and a new one would start empty; restore it from an etcd \
         snapshot, or delete the Cluster"
    );
    Verdict::stalled("ControlPlaneLost", message)
}
