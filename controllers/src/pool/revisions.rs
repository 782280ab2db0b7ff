//! The MachineSets in which a deployment records its revisions.

use drover_api::{Fingerprint, MachineDeployment, MachineSet, MachineSetSpec, PoolSpec, Template, keys, names};
use kube::{Resource, ResourceExt, core::ObjectMeta};

use super::template::with_live;

/// The same template always gives the same name, so that a repeated create makes no second set.
pub fn current_name(deployment: &MachineDeployment) -> String {
    let (name, config) = (deployment.name_any(), &deployment.spec.pool.template.spec);
    let parts = [name.clone(), Fingerprint::of(config).checksum(), config.vm.types.join(" ")];
    names::child(&name, &names::digest(&parts.each_ref().map(String::as_str), 5))
}

pub fn new_set(deployment: &MachineDeployment) -> MachineSet {
    let (pool, name) = (&deployment.spec.pool, current_name(deployment));
    let labels = [
        (keys::CLUSTER_LABEL.into(), pool.cluster_name.clone()),
        (keys::DEPLOYMENT_LABEL.into(), deployment.name_any()),
    ];
    MachineSet {
        spec: MachineSetSpec { pool: set_spec(pool, &name, pool, pool.replicas.unwrap_or_default()) },
        metadata: ObjectMeta {
            name: Some(name),
            namespace: deployment.namespace(),
            labels: Some(labels.into()),
            owner_references: Some(deployment.controller_owner_ref(&()).into_iter().collect()),
            ..ObjectMeta::default()
        },
        status: None,
    }
}

/// A revision's own template, with all that applies live taken from the deployment.
pub fn set_spec(deployment: &PoolSpec, name: &str, revision: &PoolSpec, replicas: u32) -> PoolSpec {
    let mut selector = deployment.selector.clone().unwrap_or_default();
    selector.match_labels.insert(keys::SET_LABEL.into(), name.into());
    let spec = with_live(&revision.template.spec, &deployment.template.spec);
    let template = Template { metadata: deployment.template.metadata.clone(), spec };
    PoolSpec { replicas: Some(replicas), selector: Some(selector), template, ..deployment.clone() }
}
