//! The labels, annotations and finalizers that drover reads and writes.

use kube::core::ObjectMeta;

pub const CLUSTER_LABEL: &str = "cluster.drover.dev/cluster-name";
pub const DEPLOYMENT_LABEL: &str = "cluster.drover.dev/deployment-name";
pub const SET_LABEL: &str = "cluster.drover.dev/set-name";
/// On the Secrets that drover makes for a cluster.
pub const CLUSTER_ID_LABEL: &str = "cluster.drover.dev/cluster-id";
/// On the Secrets that hold launches, which are the only ones that the manager watches.
pub const LAUNCH_LABEL: &str = "cluster.drover.dev/launch";

/// Picks a Machine for the next scale-down.
pub const DELETE_MACHINE: &str = "cluster.drover.dev/delete-machine";
/// Stops all action on an object.
pub const PAUSED: &str = "cluster.drover.dev/paused";
/// What drover knows of an object and could not observe again.
pub const RECORD: &str = "cluster.drover.dev/record";
/// The keys that drover put on an object, so that it removes those and no others.
pub const MANAGED: &str = "cluster.drover.dev/managed";
/// Who made the change that a pool passed on to this Machine.
pub const REQUESTED_BY: &str = "cluster.drover.dev/requested-by";

pub const FINALIZER: &str = "cluster.drover.dev/cleanup";
/// The field manager of the controllers.
pub const MANAGER: &str = "drover-manager";

/// The key that holds the kubeconfig in its Secret.
pub const KUBECONFIG_KEY: &str = "value";

pub fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(key).map(String::as_str)
}

pub fn label<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.labels.as_ref()?.get(key).map(String::as_str)
}

/// A marker counts whatever its value, unless that value plainly says no.
pub fn is_marked(meta: &ObjectMeta, key: &str) -> bool {
    annotation(meta, key).is_some_and(|value| !value.eq_ignore_ascii_case("false"))
}

pub fn has_finalizer(meta: &ObjectMeta, finalizer: &str) -> bool {
    meta.finalizers.iter().flatten().any(|held| held == finalizer)
}

/// The uid of the drover object that controls this one.
pub fn owner_uid(meta: &ObjectMeta) -> Option<&str> {
    let mut owners = meta.owner_references.iter().flatten();
    let owner = owners.find(|owner| owner.controller == Some(true) && owner.api_version.starts_with(crate::GROUP))?;
    Some(&owner.uid)
}
