//! What drover asks of a cloud.
//!
//! Every call takes a batch, is safe to repeat, and touches only the VMs of the cluster that it names.
//! [`conformance`] checks that a provider keeps these promises.

mod boot;
pub mod conformance;
mod error;
pub mod firewall;
pub mod limit;
mod preflight;
pub mod programs;
pub mod stock;
mod types;

use std::sync::Arc;

use async_trait::async_trait;
pub use boot::*;
use drover_api::{Cluster, Image, SignedDuration};
pub use error::*;
pub use preflight::*;
pub use types::*;

#[async_trait]
pub trait Provider: Send + Sync {
    /// How long after its launch a VM may be missing from reads. Until then, absent does not mean gone.
    fn listing_lag(&self) -> SignedDuration;

    /// `None` for a provider whose VMs cost nothing.
    fn preflight(&self) -> Option<&dyn Preflight> {
        None
    }

    /// Makes what the cluster needs before its first VM, or finds that it is there.
    async fn ensure_infrastructure(&self, cluster: &ClusterRef) -> Result<Infrastructure>;

    /// Deletes what [`Self::ensure_infrastructure`] made, and nothing else.
    async fn delete_infrastructure(&self, cluster: &ClusterRef) -> Result<()>;

    /// Leads the cluster's endpoint to these VMs, and to no others.
    async fn set_api_servers(&self, _cluster: &ClusterRef, _ids: &[String]) -> Result<()> {
        Ok(())
    }

    /// Those of these VMs that some load balancer of the cluster does not send traffic to yet.
    async fn unserved_api_servers(&self, _cluster: &ClusterRef, _ids: &[String]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Looks a type and an image up in the catalogue. `None` asks for the provider's own choice.
    async fn offer(&self, cluster: &ClusterRef, vm_type: Option<&str>, image: Option<&Image>) -> Result<Offer>;

    /// Launches at least one and at most `request.count` VMs. A repeat launches none and returns the same VMs.
    async fn launch(&self, cluster: &ClusterRef, request: &LaunchRequest) -> Result<Vec<Vm>>;

    /// Those of the VMs with these provider ids that the cloud knows.
    async fn describe(&self, cluster: &ClusterRef, ids: &[String]) -> Result<Vec<Vm>>;

    /// The cluster's VMs, or those of one launch. Terminated ones may be among them.
    async fn list(&self, cluster: &ClusterRef, launch: Option<&str>) -> Result<Vec<Vm>>;

    /// Sets and removes tags, and leaves all others alone. It fails unless the cloud knows every VM.
    async fn retag(&self, cluster: &ClusterRef, ids: &[String], change: &TagChange) -> Result<()>;

    /// Restarts these VMs, and starts those that are stopped.
    async fn reboot(&self, cluster: &ClusterRef, ids: &[String]) -> Result<()>;

    /// The end of what a VM has printed while it booted. It may hold secrets.
    async fn console(&self, cluster: &ClusterRef, id: &str) -> Result<String>;

    /// Makes sure that running VMs can install this version.
    async fn provide(&self, _version: drover_api::Version) -> Result<()> {
        Ok(())
    }

    /// Starts to end these VMs, and returns those that the cloud knows, as they now are.
    async fn terminate(&self, cluster: &ClusterRef, ids: &[String]) -> Result<Vec<Vm>>;
}

/// Hands out the providers that the manager's own settings grant.
#[async_trait]
pub trait Connector: Send + Sync {
    /// `secret` holds the Secret that the Cluster's credentials name, if they name one.
    async fn connect(&self, cluster: &Cluster, secret: &SecretData) -> Result<Arc<dyn Provider>>;
}
