//! The two commands that run until they are stopped: `manager` and `sim`.

use std::{io::IsTerminal, sync::Arc};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use drover_api::{Cluster, ErrorCode, ProviderChoice};
use drover_embedded::fetch::Cache;
use drover_provider::{Connector, Provider};
use drover_provider_local::Local;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::{
    cli::{ManagerOptions, ProviderName, SimOptions, Target, WrongCall},
    management::Management,
};

/// The providers that the manager's flags grant.
struct Granted {
    local: Option<Arc<dyn Provider>>,
    sim: Option<Arc<dyn Provider>>,
}

#[async_trait]
impl Connector for Granted {
    async fn connect(&self, cluster: &Cluster) -> drover_provider::Result<Arc<dyn Provider>> {
        let (provider, flag) = match cluster.spec.provider {
            ProviderChoice::Local {} => (&self.local, "--providers local"),
            ProviderChoice::Sim {} => (&self.sim, "--sim-endpoint"),
        };
        let why =
            || format!("the manager does not offer provider {}; start it with {flag}", cluster.spec.provider.name());
        provider.clone().ok_or_else(|| drover_provider::Error::new(ErrorCode::Unauthorized, why()))
    }
}

pub async fn run(target: &Target, options: ManagerOptions) -> Result<()> {
    if options.providers.contains(&ProviderName::Sim) && options.sim_endpoint.is_none() {
        bail!(WrongCall("provider sim needs --sim-endpoint URL".into()));
    }
    start_logging();
    let mut granted = Granted { local: None, sim: None };
    if options.providers.contains(&ProviderName::Local) {
        granted.local = Some(Arc::new(Local::new(&drover_embedded::home()?, Cache::open()?)?));
    }
    if let Some(url) = &options.sim_endpoint {
        granted.sim = Some(Arc::new(drover_provider_sim::provider(url.as_str())?));
    }
    let management = Management::require(target).await?;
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
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_client=off,kube_runtime=error"));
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
