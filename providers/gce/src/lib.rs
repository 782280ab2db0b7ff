//! Machines on Google Compute Engine.
//!
//! `project` signs in, paces calls and waits for operations; `network`, `firewall` and `balancer` make a cluster's
//! infrastructure; `backends` puts API servers behind it; `catalogue` chooses types and images; `launch` makes VMs and
//! `instances` looks after them. `preflight` and `permissions` check a cluster before any of that is made.

mod backends;
mod balancer;
mod catalogue;
mod error;
mod firewall;
mod instances;
mod launch;
mod network;
mod permissions;
mod preflight;
mod project;

use async_trait::async_trait;
use drover_api::{GceCluster, Image, ProviderChoice, SignedDuration};
use drover_provider::{
    ClusterRef, Error, Infrastructure, LaunchRequest, Offer, Preflight, Provider, Result, TagChange, Vm,
};
pub use project::Gce;
use project::Project;

const CLUSTER_LABEL: &str = "drover-cluster-id";
const LAUNCH_LABEL: &str = "drover-launch";

/// One cluster in one project.
struct Scope<'a> {
    api: &'a Project,
    cluster: &'a ClusterRef,
    settings: &'a GceCluster,
}

impl Project {
    fn scope<'a>(&'a self, cluster: &'a ClusterRef) -> Result<Scope<'a>> {
        let ProviderChoice::Gce(settings) = &cluster.spec.provider else {
            return Err(Error::invalid("the cluster is not on gce"));
        };
        Ok(Scope { api: self, cluster, settings })
    }
}

impl Scope<'_> {
    /// The name of something that drover makes. With the cluster's id in it, it can be nobody else's.
    fn name(&self, part: &str) -> String {
        format!("drover-{}-{part}", self.cluster.id)
    }

    /// cloud-init's instance id is the number. The host's name is the VM's, which is what a provider id has.
    fn identity(&self) -> String {
        format!(
            "node_name=$(cloud-init query v1.local_hostname)\nnode_name=${{node_name%%.*}}\n\
             zone=$(cloud-init query v1.availability_zone)\nprovider_id=gce://{}/$zone/$node_name",
            self.settings.project
        )
    }
}

#[async_trait]
impl Provider for Project {
    /// A launch returns only VMs that have been listed.
    fn listing_lag(&self) -> SignedDuration {
        SignedDuration::from_secs(10)
    }

    fn preflight(&self) -> Option<&dyn Preflight> {
        Some(self)
    }

    async fn ensure_infrastructure(&self, cluster: &ClusterRef) -> Result<Infrastructure> {
        let scope = self.scope(cluster)?;
        let (network, zones) = tokio::try_join!(scope.network(), scope.read_zones())?;
        let zones = zones.ordinary;
        let ((), addresses) =
            tokio::try_join!(scope.ensure_firewall(&network), scope.ensure_balancers(&network, &zones))?;
        let endpoint = drover_provider::firewall::endpoint(&cluster.spec, &addresses);
        let boot = self.boot_profile(cluster)?;
        Ok(Infrastructure { endpoint, zones, boot, account: None, registers_at_launch: false })
    }

    async fn delete_infrastructure(&self, cluster: &ClusterRef) -> Result<()> {
        let scope = self.scope(cluster)?;
        tokio::try_join!(scope.delete_balancers(), scope.delete_firewall(&[])).map(drop)
    }

    async fn set_api_servers(&self, cluster: &ClusterRef, ids: &[String]) -> Result<()> {
        self.scope(cluster)?.set_backends(ids).await
    }

    async fn unserved_api_servers(&self, cluster: &ClusterRef, ids: &[String]) -> Result<Vec<String>> {
        self.scope(cluster)?.unserved_backends(ids).await
    }

    async fn offer(&self, cluster: &ClusterRef, vm_type: Option<&str>, image: Option<&Image>) -> Result<Offer> {
        self.scope(cluster)?.offer(vm_type, image).await
    }

    async fn launch(&self, cluster: &ClusterRef, request: &LaunchRequest) -> Result<Vec<Vm>> {
        self.scope(cluster)?.launch(request).await
    }

    async fn describe(&self, cluster: &ClusterRef, ids: &[String]) -> Result<Vec<Vm>> {
        Ok(self.scope(cluster)?.find(ids).await?.into_iter().map(|found| found.vm).collect())
    }

    async fn list(&self, cluster: &ClusterRef, launch: Option<&str>) -> Result<Vec<Vm>> {
        self.scope(cluster)?.list(launch).await
    }

    async fn retag(&self, cluster: &ClusterRef, ids: &[String], change: &TagChange) -> Result<()> {
        self.scope(cluster)?.retag(ids, change).await
    }

    async fn reboot(&self, cluster: &ClusterRef, ids: &[String]) -> Result<()> {
        self.scope(cluster)?.reboot(ids).await
    }

    async fn console(&self, cluster: &ClusterRef, id: &str) -> Result<String> {
        self.scope(cluster)?.console(id).await
    }

    async fn terminate(&self, cluster: &ClusterRef, ids: &[String]) -> Result<Vec<Vm>> {
        self.scope(cluster)?.terminate(ids).await
    }
}
