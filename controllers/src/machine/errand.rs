//! The work on a Node that takes several calls: a drain, or a task. Neither is watched, so each is looked at again
//! and again while it lasts.

use std::sync::Arc;

use drover_api::{Cluster, Machine, Timestamp, Update, keys, names};
use serde_json::json;

use crate::{
    bootstrap,
    context::Context,
    runtime::{Backoff, Error, Pace, Result},
    site::Site,
    workload::{
        Node, Workload,
        drain::EvictionOrder,
        evict::{self, Left},
        task::{self, Progress, Task},
    },
};

const PACE: Pace = Pace::millis(100, 5_000);

/// What the last look showed. It counts only for the `subject` that it was taken for.
#[derive(Clone, Debug)]
pub struct Look {
    /// When the drain, or the step of the update, began.
    pub subject: Timestamp,
    pub finding: Finding,
    /// When the finding was first of this kind.
    pub since: Timestamp,
    pub again: Backoff,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Drain(Left),
    Task(Progress),
    /// The task has not begun, and must ask the gate again first.
    Held,
    Unavailable(String),
}

impl Look {
    pub fn is_held(&self, update: &Update) -> bool {
        self.subject == update.since && self.finding == Finding::Held
    }

    pub fn after(last: Option<&Look>, subject: Timestamp, finding: Result<Finding>, now: Timestamp) -> Self {
        let finding = finding.unwrap_or_else(|error| Finding::Unavailable(error.to_string()));
        let kind = |finding: &Finding| (matches!(finding, Finding::Drain(Left::Volumes(_))), *finding == Finding::Held);
        let last = last.filter(|last| last.subject == subject);
        let since = last.filter(|last| kind(&last.finding) == kind(&finding)).map_or(now, |last| last.since);
        // While something moves, the next move is near.
        let mut again = last.filter(|last| last.finding == finding).map(|last| last.again).unwrap_or_default();
        again.fail(now, PACE);
        Self { subject, finding, since, again }
    }
}

pub async fn drain(workload: &Workload, node: &Node, cordoned: Timestamp, order: EvictionOrder) -> Result<Finding> {
    evict::pass(&workload.client, node, cordoned, order).await.map(Finding::Drain)
}

pub fn task_name(machine: &Machine, update: &Update) -> String {
    format!("drover-update-{}", names::digest(&[machine.vm_id().unwrap_or_default(), &update.since.to_string()], 10))
}

pub async fn apply(
    cx: &Context,
    (cluster, site): &(Arc<Cluster>, Arc<Site>),
    workload: &Workload,
    machine: &Machine,
    node: &Node,
    update: &Update,
    may_start: bool,
) -> Result<Finding> {
    let infrastructure = site
        .infrastructure
        .lock()
        .clone()
        .ok_or_else(|| Error::Unanswered("the provider has not answered yet".into()))?;
    let from = &machine.record().map_or_else(|| update.to.clone(), |record| record.applied);
    let kubeadm_version = if machine.is_control_plane() { update.to.version } else { workload.version };
    let script = bootstrap::update_script(
        machine.spec.config.role,
        from,
        update,
        kubeadm_version,
        &infrastructure.boot,
        &cluster.spec.mirror,
        &cx.programs,
    )?;
    let annotations = json!({keys::TASK_VERSION: update.to.version});
    // A task runs the Node's own programs, so any image will do.
    let image = &infrastructure.boot.pause_image(from.version);
    let task = Task { name: task_name(machine, update), node, image, script, annotations };
    if let Some(progress) = task::progress(&workload.client, &task.name).await? {
        return Ok(Finding::Task(progress));
    }
    if !may_start {
        return Ok(Finding::Held);
    }
    if machine.is_control_plane() && update.purpose == drover_api::Purpose::Change {
        crate::control_plane::settings::store(&workload.client, &cluster.spec, &infrastructure, &update.kubeadm, None)
            .await?;
    }
    task::start(&workload.client, &task).await.map(Finding::Task)
}
