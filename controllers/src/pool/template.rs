//! The objects that a pool's template stands for.

use std::collections::BTreeMap;

use drover_api::{Machine, MachineConfig, MachineSet, MachineSpec, keys, to_json};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use serde_json::{Value, json};

use crate::managed::{Managed, map_patch};

/// What every Machine of one set should have.
pub struct Stamp<'a> {
    set: &'a MachineSet,
    labels: BTreeMap<String, String>,
    managed: Managed,
    note: Option<String>,
}

impl<'a> Stamp<'a> {
    pub fn of(set: &'a MachineSet) -> Self {
        let pool = &set.spec.pool;
        let mut labels = pool.template.metadata.labels.clone();
        let managed = Managed {
            labels: labels.keys().cloned().collect(),
            annotations: pool.template.metadata.annotations.keys().cloned().collect(),
            ..Managed::default()
        };
        labels.extend(pool.selector.iter().flat_map(|selector| selector.match_labels.clone()));
        labels.extend([
            (keys::CLUSTER_LABEL.into(), pool.cluster_name.clone()),
            (keys::SET_LABEL.into(), set.name_any()),
        ]);
        labels.extend(
            keys::label(set.meta(), keys::DEPLOYMENT_LABEL).map(|name| (keys::DEPLOYMENT_LABEL.into(), name.into())),
        );
        Self { set, labels, note: managed.note(), managed }
    }

    pub fn machine(&self, name: String, zone: Option<String>, requested_by: Option<&str>) -> Machine {
        let pool = &self.set.spec.pool;
        let mut annotations = pool.template.metadata.annotations.clone();
        annotations.extend(self.note.clone().map(|note| (keys::MANAGED.into(), note)));
        annotations.extend(requested_by.map(|who| (keys::REQUESTED_BY.into(), who.into())));
        Machine {
            metadata: ObjectMeta {
                name: Some(name),
                namespace: self.set.namespace(),
                labels: Some(self.labels.clone()),
                annotations: Some(annotations),
                // From the start, which saves a write.
                finalizers: Some(vec![keys::FINALIZER.into()]),
                owner_references: Some(self.set.controller_owner_ref(&()).into_iter().collect()),
                ..ObjectMeta::default()
            },
            spec: MachineSpec {
                cluster_name: pool.cluster_name.clone(),
                provider_id: None,
                failure_domain: zone,
                config: pool.template.spec.clone(),
            },
            status: None,
        }
    }

    /// The merge patch that gives a Machine what applies live, if it lacks any of it.
    pub fn live_patch(&self, machine: &Machine) -> Option<Value> {
        let (meta, template) = (machine.meta(), &self.set.spec.pool.template);
        let note_matches = keys::annotation(meta, keys::MANAGED) == self.note.as_deref();
        let parsed = (!note_matches).then(|| Managed::of(meta));
        let ours = parsed.as_ref().unwrap_or(&self.managed);
        let labels = map_patch(meta.labels.as_ref(), &ours.labels, &self.labels);
        let mut annotations = map_patch(meta.annotations.as_ref(), &ours.annotations, &template.metadata.annotations);
        if note_matches && labels.is_empty() && annotations.is_empty() && machine.spec.config.node == template.spec.node
        {
            return None;
        }
        annotations.insert(keys::MANAGED.into(), json!(self.note));
        let config = with_live(&machine.spec.config, &template.spec);
        let spec = difference(&to_json(&machine.spec.config), &to_json(&config));
        Some(json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}))
    }
}

/// `config`, with those of `live`'s settings that need no disruption.
pub fn with_live(config: &MachineConfig, live: &MachineConfig) -> MachineConfig {
    MachineConfig { node: live.node.clone(), ..config.clone() }
}

/// The merge patch that turns one object into another.
pub fn difference(from: &Value, to: &Value) -> Value {
    let (Value::Object(from), Value::Object(to)) = (from, to) else { return to.clone() };
    let removed = from.keys().filter(|field| !to.contains_key(*field)).map(|field| (field.clone(), Value::Null));
    let changed = to.iter().filter(|(field, value)| from.get(*field) != Some(value));
    let changed =
        changed.map(|(field, value)| (field.clone(), difference(from.get(field).unwrap_or(&Value::Null), value)));
    removed.chain(changed).collect()
}
