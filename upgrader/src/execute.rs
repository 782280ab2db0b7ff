//! Makes each edit, and waits until the controllers have carried it out.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use drover_api::{
    Activity, Condition, Fingerprint, Machine, MachineConfig, RepairAction, Timestamp, Truth, UpdatePolicy, Verdict,
    Version, keys, patch_as,
};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams, Patch},
};
use serde_json::{Value, json};

use crate::{Event, Step, Upgrade, snapshot, unit::Kind};

const POLL: Duration = Duration::from_millis(250);
/// A stall that a moment mends, such as a version that the manager has not heard of yet, is no failure.
const STALL_GRACE: Duration = Duration::from_secs(20);
/// The management cluster may be the one that is being upgraded.
const OUTAGE: Duration = Duration::from_secs(600);
const UNSET: &str = "unset";

type Report<'a> = &'a mut (dyn FnMut(Event) + Send);

impl Upgrade {
    /// Stops at the first failure.
    pub async fn run(&self, steps: &[Step], report: Report<'_>) -> Result<()> {
        for step in steps {
            report(Event::Began(step));
            if step.snapshot {
                report(Event::Progress("saving etcd".into()));
                report(Event::Saved(
                    snapshot::save(self, step.from)
                        .await
                        .context("cannot save a snapshot of etcd, so nothing more was changed")?,
                ));
            }
            self.take(step, report)
                .await
                .with_context(|| format!("{} did not reach {}", step.unit.title(), step.to))?;
            report(Event::Finished(step));
        }
        Ok(())
    }

    fn api(&self, kind: Kind) -> Api<DynamicObject> {
        let resource = drover_api::resource(&format!("{kind:?}"));
        Api::namespaced_with(self.management.clone(), &self.cluster.namespace().unwrap_or_default(), &resource)
    }

    async fn edit(&self, kind: Kind, name: &str, patch: Value) -> Result<()> {
        let params = patch_as(&self.field_manager);
        Ok(self.api(kind).patch(name, &params, &Patch::Merge(patch)).await.map(drop)?)
    }

    async fn take(&self, step: &Step, report: Report<'_>) -> Result<()> {
        let (kind, name) = (step.unit.kind, step.unit.name.as_str());
        let object = self.api(kind).get(name).await?;
        let config = kind.config_path().iter().fold(&object.data, |parent, field| &parent[field]);
        let mut before = keys::annotation(&object.metadata, keys::POLICY_BEFORE).map(String::from);
        let mut patch = kind.patch(json!({"version": step.to}));
        if let Some(policy) = self.policy {
            // Kept on the object, so that a later run can put it back.
            let before = before.get_or_insert_with(|| config["updatePolicy"].as_str().unwrap_or(UNSET).into());
            patch = kind.patch(json!({"version": step.to, "updatePolicy": policy}));
            patch["metadata"]["annotations"][keys::POLICY_BEFORE] = json!(before);
        }
        // Running again is the way to try a failed step again.
        if config["version"].as_str().and_then(|version| version.parse().ok()) == Some(step.to)
            && verdict(&object).is_some_and(|said| said.activity == Activity::Stalled)
        {
            patch["metadata"]["annotations"][keys::RETRY] = json!(Timestamp::now());
        }
        self.edit(kind, name, patch).await?;
        if kind == Kind::MachineSet {
            self.bring_members(&object, step, report).await?;
        }
        self.follow(kind, name, step.to, report).await?;
        if let Some(before) = before {
            let mut patch = kind.patch(json!({"updatePolicy": (before != UNSET).then_some(before)}));
            patch["metadata"]["annotations"][keys::POLICY_BEFORE] = Value::Null;
            self.edit(kind, name, patch).await?;
        }
        Ok(())
    }

    /// A lone set applies a template to new Machines only, so its old ones are asked one at a time.
    async fn bring_members(&self, set: &DynamicObject, step: &Step, report: Report<'_>) -> Result<()> {
        let machines = Api::<Machine>::namespaced(self.management.clone(), &set.namespace().unwrap_or_default());
        let members =
            machines.list(&ListParams::default().labels(&format!("{}={}", keys::SET_LABEL, step.unit.name))).await?;
        for machine in members.iter().filter(|machine| {
            !machine.is_deleting() && machine.record().is_some_and(|record| record.applied.version < step.to)
        }) {
            let patch = if step.policy == UpdatePolicy::Recreate {
                json!({"spec": {"repair": {"action": RepairAction::Recreate, "requests": machine.next_repair_request()}}})
            } else {
                let checksum =
                    Fingerprint::of(&MachineConfig { version: step.to, ..machine.spec.config.clone() }).checksum();
                let annotations = json!({keys::UPDATE_GRANTED: checksum, keys::RETRY: Timestamp::now()});
                json!({"metadata": {"annotations": annotations}, "spec": {"version": step.to, "updatePolicy": step.policy}})
            };
            self.edit(Kind::Machine, &machine.name_any(), patch).await?;
            self.follow(Kind::Machine, &machine.name_any(), step.to, report).await?;
            self.follow(Kind::MachineSet, &step.unit.name, step.to, report).await?;
        }
        Ok(())
    }

    /// Waits until the object is Ready for its latest spec. A Machine that has gone is done with.
    async fn follow(&self, kind: Kind, name: &str, version: Version, report: Report<'_>) -> Result<()> {
        let (mut answered, mut moving) = (Instant::now(), Instant::now());
        loop {
            let object = match self.api(kind).get_opt(name).await {
                Ok(Some(object)) => object,
                Ok(None) if kind == Kind::Machine => return Ok(()),
                Ok(None) => bail!("it has been deleted"),
                Err(error) if answered.elapsed() > OUTAGE => return Err(error.into()),
                Err(_) => {
                    report(Event::Progress("the management cluster does not answer".into()));
                    tokio::time::sleep(POLL * 4).await;
                    continue;
                }
            };
            answered = Instant::now();
            let said = verdict(&object).unwrap_or_else(|| Verdict::working("", "waiting for the manager"));
            let is_applied = kind != Kind::Machine || object.data["status"]["applied"]["version"] == json!(version);
            match said.activity {
                Activity::Settled if said.ready == Truth::True && is_applied => return Ok(()),
                Activity::Stalled
                    if moving.elapsed() > STALL_GRACE
                        || (said.reason != "VersionSkew" && moving.elapsed() > POLL * 12) =>
                {
                    bail!(
                        "{}{}",
                        if kind == Kind::Machine { format!("Machine {name}: ") } else { String::new() },
                        said.message
                    );
                }
                Activity::Stalled => {}
                Activity::Settled | Activity::Reconciling => moving = Instant::now(),
            }
            report(Event::Progress(said.message));
            tokio::time::sleep(POLL).await;
        }
    }
}

fn verdict(object: &DynamicObject) -> Option<Verdict> {
    let conditions: Vec<Condition> = serde::Deserialize::deserialize(&object.data["status"]["conditions"]).ok()?;
    Verdict::current(&object.metadata, &conditions)
}
