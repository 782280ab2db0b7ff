//! A deployment, a lone set or a lone Machine: something that has a version of its own.

use drover_api::{
    Activity, Machine, MachineConfig, MachineDeployment, MachineSet, Role, State, Truth, UpdatePolicy, Verdict,
    Version, keys,
};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use serde::Serialize;
use serde_json::{Value, json};

/// The field managers of Flux and Argo CD. They would undo an edit.
const GITOPS: [&str; 4] =
    ["kustomize-controller", "helm-controller", "argocd-controller", "argocd-application-controller"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Kind {
    MachineDeployment,
    MachineSet,
    Machine,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    pub kind: Kind,
    pub name: String,
    pub role: Role,
    /// What its spec asks for.
    pub version: Version,
    /// The oldest that it or any of its Machines has.
    pub oldest: Version,
    pub machines: usize,
    pub policy: UpdatePolicy,
    /// Why it is not Ready.
    #[serde(skip)]
    pub trouble: Option<String>,
    #[serde(skip)]
    pub is_paused: bool,
    #[serde(skip)]
    pub gitops_owner: Option<String>,
    /// An earlier run has overridden its policy, and has not put it back.
    #[serde(skip)]
    pub is_overridden: bool,
    #[serde(skip)]
    pub config: MachineConfig,
}

impl Unit {
    /// The objects must have their managedFields.
    pub fn all(deployments: &[MachineDeployment], sets: &[MachineSet], machines: &[Machine]) -> Vec<Self> {
        let pool_of = |machine: &Machine| {
            let set = sets.iter().find(|set| set.meta().uid.as_deref() == keys::owner_uid(machine.meta()))?;
            keys::owner_uid(set.meta()).map(String::from).or(set.uid())
        };
        let owners: Vec<_> = machines.iter().map(pool_of).collect();
        let members = |uid: Option<String>| {
            machines
                .iter()
                .zip(&owners)
                .filter(|(_, owner)| **owner == uid)
                .map(|(machine, _)| machine)
                .collect::<Vec<_>>()
        };
        let verdict = |status: Option<&drover_api::PoolStatus>| Verdict::read(&status?.conditions);
        let deployments = deployments.iter().map(|own| {
            let unit = Self::new(
                Kind::MachineDeployment,
                own.meta(),
                &own.spec.pool.template.spec,
                &members(own.uid()),
                verdict(own.status.as_ref()),
            );
            Self { is_paused: unit.is_paused || own.spec.rollout.paused, ..unit }
        });
        let lone_sets = sets.iter().filter(|set| keys::owner_uid(set.meta()).is_none());
        let lone_sets = lone_sets.map(|set| {
            Self::new(
                Kind::MachineSet,
                set.meta(),
                &set.spec.pool.template.spec,
                &members(set.uid()),
                verdict(set.status.as_ref()),
            )
        });
        let lone =
            machines.iter().filter(|machine| keys::owner_uid(machine.meta()).is_none() && !machine.is_deleting());
        deployments
            .chain(lone_sets)
            .chain(lone.map(|own| Self::new(Kind::Machine, own.meta(), &own.spec.config, &[own], own.verdict())))
            .collect()
    }

    fn new(
        kind: Kind,
        meta: &ObjectMeta,
        config: &MachineConfig,
        machines: &[&Machine],
        verdict: Option<Verdict>,
    ) -> Self {
        let owns_version = |fields: &Value| {
            kind.config_path()
                .iter()
                .chain(&["version"])
                .try_fold(fields, |parent, field| parent.get(format!("f:{field}")))
                .is_some()
        };
        let owners = meta
            .managed_fields
            .iter()
            .flatten()
            .filter(|entry| entry.fields_v1.as_ref().is_some_and(|fields| owns_version(&fields.0)));
        let live = machines.iter().filter(|machine| machine.state() != Some(State::Failed));
        let trouble = match verdict {
            Some(verdict) if verdict.ready == Truth::True && verdict.activity == Activity::Settled => None,
            other => Some(other.map_or("it has no status".into(), |verdict| verdict.message)),
        };
        Self {
            kind,
            name: meta.name.clone().unwrap_or_default(),
            role: config.role,
            version: config.version,
            oldest: live
                .filter_map(|machine| Some(machine.record()?.applied.version))
                .fold(config.version, Version::min),
            machines: machines.len(),
            policy: config.policy(),
            trouble,
            is_paused: keys::is_marked(meta, keys::PAUSED),
            gitops_owner: owners
                .filter_map(|entry| entry.manager.clone())
                .find(|manager| GITOPS.contains(&manager.as_str())),
            is_overridden: keys::annotation(meta, keys::POLICY_BEFORE).is_some(),
            config: config.clone(),
        }
    }

    pub fn title(&self) -> String {
        format!("{:?} {}", self.kind, self.name)
    }

    /// An upgrade of it has been declared, and has not finished.
    pub fn is_under_way(&self) -> bool {
        self.oldest < self.version || self.is_overridden
    }
}

impl Kind {
    pub fn config_path(self) -> &'static [&'static str] {
        if self == Self::Machine { &["spec"] } else { &["spec", "template", "spec"] }
    }

    /// The merge patch that sets these fields of the Machines' settings.
    pub fn patch(self, config: Value) -> Value {
        self.config_path().iter().rev().fold(config, |inner, field| json!({*field: inner}))
    }
}
