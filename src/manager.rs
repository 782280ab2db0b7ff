//! The two commands that run until they are stopped: `manager` and `sim`.

use std::{io::IsTerminal, sync::Arc};

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::{
    cli::{ManagerOptions, SimOptions, Target, WrongCall},
    management::Management,
    providers::Granted,
};

pub async fn run(target: &Target, options: ManagerOptions) -> Result<()> {
    start_logging();
    let management = Management::require(target).await?;
    let granted = Granted::new(&options, management.client.default_namespace())?;
    let controllers = drover_controllers::run(management.client, Arc::new(granted), target.namespace.clone());
    until_stopped(futures::FutureExt::map(controllers, Ok)).await
}

pub async fn run_sim(target: &Target, options: SimOptions) -> Result<()> {
    // Filling whatever cluster happens to be current with false Nodes would be a bad surprise.
    if target.kubeconfig.is_none() && target.context.is_none() && !target.embedded {
        bail!(WrongCall("name the cluster that the VMs join with --kubeconfig FILE".into()));
    }
    start_logging();
    let workload = Management::require(target).await?;
    let listener = tokio::net::TcpListener::bind(options.listen)
        .await
        .with_context(|| format!("cannot listen on {}", options.listen))?;
    tracing::info!(address = %listener.local_addr()?, "the simulated cloud is serving");
    let settings = drover_provider_sim::Settings { boot_delay: options.boot_delay.as_std(), state: options.state };
    until_stopped(drover_provider_sim::serve(listener, workload.client, settings)).await
}

pub fn start_logging() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| {
        EnvFilter::new("info,aws_config=off,google_cloud_auth=off,kube_client=off,kube_runtime=error")
    });
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr).init();
}

/// Every step is stored before it is taken, so stopping needs no more care than being killed.
async fn until_stopped(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = work => result,
        _ = terminate.recv() => Ok(()),
        result = tokio::signal::ctrl_c() => Ok(result?),
    }
}
