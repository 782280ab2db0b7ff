//! `drover repair`, and the binary `drover-repairer`.

use anyhow::{Result, bail, ensure};
use clap::Args;
use drover_api::{Amount, ConditionMatch, RepairAction, Span, Timestamp};
use drover_repairer::{Decision, Options, Policy};
use serde_json::json;

use crate::{
    cli::{Output, Target},
    management::Management,
    terminal,
};

#[derive(Args)]
pub struct RepairOptions {
    /// Only this Cluster [default: all, in all namespaces unless -n is given]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Show what would be asked for, and ask for nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: Output,
    /// How long a Machine may be unhealthy before each step
    #[arg(long, default_value_t = Policy::default().unhealthy_after, help_heading = DEFAULTS)]
    unhealthy_after: Span,
    /// How long after its launch a VM may take to join
    #[arg(long, default_value_t = Policy::default().join_timeout, value_parser = join_timeout, help_heading = DEFAULTS)]
    join_timeout: Span,
    /// With more of a pool's Machines down than this, none is repaired
    #[arg(long, default_value_t = Policy::default().max_unhealthy, help_heading = DEFAULTS)]
    max_unhealthy: Amount,
    /// What to try, in order
    #[arg(long, value_delimiter = ',', default_value = "Reboot,Recreate", value_parser = step, help_heading = DEFAULTS)]
    steps: Vec<RepairAction>,
    /// A condition that makes a Node unhealthy, such as KernelDeadlock=True
    #[arg(long = "condition", value_name = "TYPE=STATUS", value_parser = condition, help_heading = DEFAULTS)]
    conditions: Vec<ConditionMatch>,
}

const DEFAULTS: &str = "For lone Machines, and for pools that do not say";

fn step(text: &str) -> Result<RepairAction> {
    match text.to_lowercase().as_str() {
        "reboot" => Ok(RepairAction::Reboot),
        "recreate" => Ok(RepairAction::Recreate),
        _ => bail!("use Reboot or Recreate"),
    }
}

fn join_timeout(text: &str) -> Result<Span> {
    let span: Span = text.parse()?;
    ensure!(span.0.is_positive(), "that would replace every new VM at once; allow some time, such as 15m");
    Ok(span)
}

fn condition(text: &str) -> Result<ConditionMatch> {
    let (kind, status) = text.split_once('=').unwrap_or((text, "True"));
    serde_json::from_value(json!({"type": kind, "status": status}))
        .or_else(|_| bail!("the status is True, False or Unknown"))
}

pub async fn run(target: &Target, options: RepairOptions) -> Result<()> {
    let RepairOptions { cluster, dry_run, output, unhealthy_after, join_timeout, max_unhealthy, steps, conditions } =
        options;
    let management = Management::connect(target).await?;
    let namespace = (target.namespace.is_some() || cluster.is_some()).then(|| management.namespace.clone());
    let defaults = Policy { unhealthy_after, join_timeout, max_unhealthy, steps, conditions };
    let findings =
        drover_repairer::run(&management.client, &Options { namespace, cluster, dry_run, defaults }, Timestamp::now())
            .await?;
    let missing_manager = management.missing_manager().await?;
    if let Some(why) = &missing_manager {
        say!("warning: {why}");
    }
    if output.is_json() {
        return terminal::print_json(&findings);
    }
    if findings.is_empty() {
        let outcome =
            missing_manager.map_or("No Machine needs repair.", |_| "Whether a Machine needs repair is unknown.");
        return terminal::print(outcome);
    }
    let rows = findings.into_iter().map(|found| {
        let action = match found.decision {
            Decision::Wait(why) => format!("Wait: {why}"),
            Decision::Hold(why) => format!("Hold: {why}"),
            asked => format!("{asked:?}{}", if dry_run { " (dry run)" } else { "" }),
        };
        [format!("{}/{}", found.namespace, found.machine), found.finding, action]
    });
    terminal::print(&terminal::table(["MACHINE", "FINDING", "ACTION"], rows))
}

/// Does for the embedded plane what the CronJob does elsewhere.
pub async fn every(period: Span, client: kube::Client, namespace: Option<String>) {
    let options = Options { namespace, ..Options::default() };
    loop {
        tokio::time::sleep(period.as_std()).await;
        match drover_repairer::run(&client, &options, Timestamp::now()).await {
            Ok(findings) => {
                for found in
                    findings.iter().filter(|found| matches!(found.decision, Decision::Reboot | Decision::Recreate))
                {
                    tracing::info!(found.namespace, found.machine, found.finding, action = ?found.decision, "asked for a repair");
                }
            }
            Err(error) => tracing::warn!(error = format!("{error:#}"), "the repairer failed"),
        }
    }
}
