//! Machines on Amazon EC2.
//!
//! `account` signs in and paces calls, `network`, `groups` and `balancer` make a cluster's infrastructure,
//! `targets` puts API servers behind it, `catalogue` chooses types and images, `launch` makes VMs and `instances` looks
//! after them. `preflight` checks a cluster before any of that is made.

mod account;
mod balancer;
mod catalogue;
mod error;
mod groups;
mod instances;
mod launch;
mod network;
mod preflight;
mod tagging;
mod targets;

use account::Account;
pub use account::Aws;
use async_trait::async_trait;
use drover_api::{AwsCluster, CloudProvider, Image, ProviderChoice, SignedDuration};
use drover_provider::{
    ClusterRef, Error, Infrastructure, LaunchRequest, Offer, Preflight, Provider, Result, TagChange, Vm, firewall,
};

const CLUSTER_TAG: &str = "drover:cluster-id";
const LAUNCH_TAG: &str = "drover:launch";

/// The cloud's controller manager accepts the instance id as a Node's name, and unlike an address it is never reused.
const IDENTITY: &str = "node_name=$(cloud-init query v1.instance_id)
zone=$(cloud-init query v1.availability_zone)
provider_id=aws:///$zone/$node_name";

/// One cluster in one account.
struct Scope<'a> {
    account: &'a Account,
    cluster: &'a ClusterRef,
    settings: &'a AwsCluster,
}

impl Account {
    fn scope<'a>(&'a self, cluster: &'a ClusterRef) -> Result<Scope<'a>> {
        let ProviderChoice::Aws(settings) = &cluster.spec.provider else {
            return Err(Error::invalid("the cluster is not on aws"));
        };
        // In another account every VM would seem to be gone.
        match cluster.account.as_ref().filter(|own| **own != self.id) {
            Some(own) => Err(Error::unauthorized(format!(
                "the credentials are for account {}, but the cluster is in {own}; change them back",
                self.id
            ))),
            None => Ok(Scope { account: self, cluster, settings }),
        }
    }
}

impl Scope<'_> {
    /// The tags of something that drover makes. `for_kubernetes` lets the cloud's controller manager find it.
    fn own_tags(&self, name: String, for_kubernetes: bool) -> Vec<(String, String)> {
        let is_external = for_kubernetes && self.cluster.spec.cloud_provider == CloudProvider::External;
        let owned = is_external.then(|| (format!("kubernetes.io/cluster/{}", self.cluster.id), "owned".into()));
        [("Name".into(), name), (CLUSTER_TAG.into(), self.cluster.id.clone())].into_iter().chain(owned).collect()
    }
}

#[async_trait]
impl Provider for Account {
    fn listing_lag(&self) -> SignedDuration {
        SignedDuration::from_mins(5)
    }

    fn preflight(&self) -> Option<&dyn Preflight> {
        Some(self)
    }

    async fn ensure_infrastructure(&self, cluster: &ClusterRef) -> Result<Infrastructure> {
        let scope = self.scope(cluster)?;
        let network = scope.find_network().await?;
        let groups = scope.ensure_groups(&network).await?;
        let addresses = scope.ensure_balancers(&network, &groups).await?;
        let zones = network.zones.clone();
        self.placements.lock().insert(cluster.id.clone(), (network, groups).into());
        let boot = self.boot_profile(cluster)?;
        Ok(Infrastructure {
            endpoint: firewall::endpoint(&cluster.spec, &addresses),
            zones,
            boot,
            account: Some(self.id.clone()),
            registers_at_launch: true,
        })
    }

    async fn delete_infrastructure(&self, cluster: &ClusterRef) -> Result<()> {
        let scope = self.scope(cluster)?;
        self.placements.lock().remove(&cluster.id);
        scope.delete_balancers().await?;
        scope.delete_groups().await
    }

    async fn set_api_servers(&self, cluster: &ClusterRef, ids: &[String]) -> Result<()> {
        self.scope(cluster)?.set_targets(ids).await
    }

    async fn unserved_api_servers(&self, cluster: &ClusterRef, ids: &[String]) -> Result<Vec<String>> {
        self.scope(cluster)?.unserved_targets(ids).await
    }

    async fn offer(&self, cluster: &ClusterRef, vm_type: Option<&str>, image: Option<&Image>) -> Result<Offer> {
        self.scope(cluster)?.offer(vm_type, image).await
    }

    async fn launch(&self, cluster: &ClusterRef, request: &LaunchRequest) -> Result<Vec<Vm>> {
        self.scope(cluster)?.launch(request).await
    }

    async fn describe(&self, cluster: &ClusterRef, ids: &[String]) -> Result<Vec<Vm>> {
        self.scope(cluster)?.describe(ids).await
    }

    async fn list(&self, cluster: &ClusterRef, launch: Option<&str>) -> Result<Vec<Vm>> {
        self.scope(cluster)?.list(launch.map(|id| tagging::filter(&format!("tag:{LAUNCH_TAG}"), [id]))).await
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
