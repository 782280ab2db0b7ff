//! Keeps the MachineSets in which a deployment records its revisions.

use std::{collections::BTreeMap, sync::Arc};

use drover_api::{
    MachineDeployment, MachineSet, MachineSetSpec, PoolSpec, RevisionRecord, Template, Timestamp, keys, merge_patch,
    stored, to_json,
};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use serde_json::{Value, json};

use super::{
    course::{Course, last_good},
    plan::Mode,
};

const HISTORY: u32 = 10;

/// The annotations of a set that has just become the newest.
pub fn annotations(deployment: &MachineDeployment, sets: &[Arc<MachineSet>], record: &RevisionRecord) -> Value {
    let number = sets.iter().map(|set| set.revision()).max().unwrap_or(0) + 1;
    let cause = keys::annotation(deployment.meta(), keys::CHANGE_CAUSE);
    let editor = crate::runtime::last_editor(deployment.meta());
    // Only a change of the image, or a restart, looks its name up again.
    let image = &deployment.spec.pool.template.spec.vm.image;
    let newest = sets.iter().max_by_key(|set| set.revision());
    let heir_to = newest.filter(|set| {
        set.spec.pool.template.spec.vm.image == *image && set.record().restart_after >= record.restart_after
    });
    let own = sets.iter().find(|set| set.is_revision_of(deployment, record.restart_after.unwrap_or(Timestamp::MIN)));
    let pins = own.into_iter().chain(heir_to).find_map(|set| keys::annotation(set.meta(), keys::IMAGES));
    json!({keys::IMAGES: pins, keys::REVISION: number.to_string(), keys::AUTOSCALER_REVISION: number.to_string(), keys::RECORD: stored::write(record), keys::CHANGE_CAUSE: cause, keys::REQUESTED_BY: editor})
}

pub fn labels(deployment: &MachineDeployment) -> BTreeMap<String, String> {
    BTreeMap::from([
        (keys::CLUSTER_LABEL.into(), deployment.spec.pool.cluster_name.clone()),
        (keys::DEPLOYMENT_LABEL.into(), deployment.name_any()),
        (keys::AUTOSCALER_DEPLOYMENT_LABEL.into(), deployment.name_any()),
    ])
}

/// The set that records `revision`.
pub fn new_set(deployment: &MachineDeployment, name: String, revision: &PoolSpec, annotations: &Value) -> MachineSet {
    let annotations = annotations
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())));
    MachineSet {
        spec: MachineSetSpec {
            pool: set_spec(&deployment.spec.pool, &name, revision, revision.replicas.unwrap_or_default()),
        },
        metadata: ObjectMeta {
            name: Some(name),
            namespace: deployment.namespace(),
            labels: Some(labels(deployment)),
            annotations: Some(annotations.collect()),
            owner_references: Some(deployment.controller_owner_ref(&()).into_iter().collect()),
            ..ObjectMeta::default()
        },
        status: None,
    }
}

/// A revision's own template and zones, with all that applies live taken from `live`.
fn set_spec(live: &PoolSpec, name: &str, revision: &PoolSpec, replicas: u32) -> PoolSpec {
    let mut selector = live.selector.clone().unwrap_or_default();
    selector.match_labels.insert(keys::SET_LABEL.into(), name.into());
    let mut metadata = live.template.metadata.clone();
    metadata.annotations.retain(|key, _| !keys::is_own(key));
    let template = Template { metadata, spec: revision.template.spec.with_live(&live.template.spec) };
    PoolSpec {
        replicas: Some(replicas),
        selector: Some(selector),
        template,
        failure_domains: revision.failure_domains.clone(),
        ..live.clone()
    }
}

pub struct Upkeep<'a> {
    pub set: &'a MachineSet,
    /// `None` deletes it.
    pub patch: Option<Value>,
    /// Only its count changes.
    pub is_count: bool,
    /// Machines are merely moving between sets, so it can wait.
    pub is_progress: bool,
}

/// The sets' counts add up to the deployment's, which is how that count is remembered.
pub fn upkeep<'a>(
    deployment: &MachineDeployment,
    sets: &'a [Arc<MachineSet>],
    course: &Course,
    size: impl Fn(&MachineSet) -> (u32, u32),
) -> Vec<Upkeep<'a>> {
    let mut by_age: Vec<_> = sets.iter().map(Arc::as_ref).collect();
    by_age.sort_by_key(|set| (set.meta().uid == course.goal.meta().uid, std::cmp::Reverse(set.revision())));
    let newest = sets.iter().map(|set| set.revision()).max();
    let (wanted, mut history) = (deployment.spec.pool.replicas.unwrap_or_default(), 0);
    let adds_up = sets.iter().filter_map(|set| set.spec.pool.replicas).sum::<u32>() == wanted;
    let mut unassigned = wanted;
    let keep = |set: &'a MachineSet| {
        let ((staying, all), is_goal) = (size(set), set.meta().uid == course.goal.meta().uid);
        if all == 0 && !is_goal && Some(set.revision()) != newest {
            history += 1;
            let is_needed = last_good(sets).is_some_and(|good| good.meta().uid == set.meta().uid);
            if history > deployment.spec.revision_history_limit.unwrap_or(HISTORY) && !is_needed {
                return set.meta().deletion_timestamp.is_none().then_some(Upkeep {
                    set,
                    patch: None,
                    is_count: false,
                    is_progress: false,
                });
            }
        }
        let replicas = if is_goal { unassigned } else { staying.min(unassigned) };
        unassigned -= replicas;
        let own = &set.spec.pool;
        let spec = set_spec(if course.is_frozen { own } else { &deployment.spec.pool }, &set.name_any(), own, replicas);
        let is_count = PoolSpec { replicas: own.replicas, ..spec.clone() } == *own;
        // The autoscaler takes Machines outside the highest revision for a rollout, and does not scale down during one.
        let is_in_use = is_goal || (course.verdict.is_some() && course.mode == Mode::Hold && (all > 0 || replicas > 0));
        let shown = if is_in_use { newest.unwrap_or_default() } else { set.revision() }.to_string();
        let is_shown = keys::annotation(set.meta(), keys::AUTOSCALER_REVISION) == Some(&shown);
        let annotations = json!({keys::AUTOSCALER_REVISION: shown});
        (spec != *own || !is_shown).then(|| Upkeep {
            set,
            patch: Some(
                json!({"metadata": {"annotations": annotations}, "spec": merge_patch(&to_json(own), &to_json(&spec))}),
            ),
            is_count,
            is_progress: is_shown && is_count && adds_up && replicas > 0,
        })
    };
    by_age.into_iter().filter_map(keep).collect()
}
