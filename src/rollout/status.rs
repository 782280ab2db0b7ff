//! `drover rollout status`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use drover_api::{Activity, MachineDeployment, Span, Truth, Verdict};
use futures::{Stream, StreamExt};
use kube::{
    ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;

use crate::{
    family::current_verdict,
    management::Management,
    terminal::{self, Progress},
};

fn verdict(deployment: &MachineDeployment) -> Verdict {
    current_verdict(&deployment.metadata, deployment.status.as_ref().map(|status| &status.conditions[..]))
}

/// Each state of the deployment, through any outage of the API server, until it is deleted.
fn states(management: &Management, name: &str) -> impl Stream<Item = MachineDeployment> + use<> {
    let config = watcher::Config::default().fields(&format!("metadata.name={name}")).timeout(60);
    let events = watcher(management.api::<MachineDeployment>(), config).default_backoff();
    let events = events.take_while(|event| std::future::ready(!matches!(event, Ok(watcher::Event::Delete(_)))));
    events.applied_objects().filter_map(async |state| state.ok())
}

/// Ends with an error once no manager has run for longer than a standby takes to step in.
async fn require_manager(management: &Management) -> Result<()> {
    for tries_left in (0..10).rev() {
        match management.missing_manager().await? {
            None => break,
            Some(why) if tries_left == 0 => bail!(why),
            Some(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
    Ok(())
}

async fn until_manager_has_gone(management: &Management) -> Result<()> {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        require_manager(management).await?;
    }
}

pub async fn run(
    management: &Management,
    mut deployment: MachineDeployment,
    watch: bool,
    timeout: Option<Span>,
    json: bool,
) -> Result<()> {
    let name = deployment.name_any();
    require_manager(management).await?;
    let is_over = |deployment: &MachineDeployment| verdict(deployment).activity != Activity::Reconciling;
    if watch && !is_over(&deployment) {
        let mut progress =
            Progress::start(format!("Waiting for machinedeployment/{name}: {}", verdict(&deployment).message));
        let follow = async {
            let mut states = std::pin::pin!(states(management, &name));
            while !is_over(&deployment) {
                progress.update(verdict(&deployment).message);
                deployment =
                    states.next().await.with_context(|| format!("machinedeployment/{name} has been deleted"))?;
            }
            anyhow::Ok(())
        };
        let follow = async {
            tokio::select! {
                ended = follow => ended,
                gone = until_manager_has_gone(management) => gone,
            }
        };
        let patience = timeout.map(Span::as_std).filter(|patience| !patience.is_zero()).unwrap_or(Duration::MAX);
        tokio::time::timeout(patience, follow).await.unwrap_or(Ok(()))?;
    }
    let Verdict { ready, activity, reason, message } = verdict(&deployment);
    if json {
        let outcome = json!({"name": name, "complete": ready == Truth::True, "reason": reason, "message": message, "status": deployment.status});
        terminal::print_json(&outcome)?;
    }
    match activity {
        Activity::Stalled => bail!("machinedeployment/{name} is stalled ({reason}): {message}"),
        Activity::Reconciling if watch => bail!("machinedeployment/{name} has not finished in time: {message}"),
        _ if json => Ok(()),
        Activity::Reconciling => terminal::print(&format!("Waiting for machinedeployment/{name}: {message}")),
        Activity::Settled => terminal::print(&format!("machinedeployment/{name} successfully rolled out")),
    }
}

/// Gives the manager a moment to take in an edit.
pub async fn until_no_longer_stalled(management: &Management, deployment: &MachineDeployment) -> Result<()> {
    let states = states(management, &deployment.name_any());
    let mut moving = std::pin::pin!(states.filter(|state| std::future::ready(verdict(state) != verdict(deployment))));
    // If it takes longer, the edit stands all the same.
    let _ = tokio::time::timeout(Duration::from_secs(5), moving.next()).await;
    Ok(())
}
