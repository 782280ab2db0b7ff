//! Checks a cluster against its cloud account, before anything that costs money is made.

use async_trait::async_trait;
use drover_api::{Role, VmConfig};

use crate::{BootProfile, ClusterRef, Result, UserData};

/// The VMs that one MachineDeployment, lone MachineSet or lone Machine will ask for.
#[derive(Clone, Debug)]
pub struct PlannedVms {
    /// The object, as messages name it: `MachineDeployment demo-workers`.
    pub title: String,
    pub role: Role,
    pub vm: VmConfig,
    /// Its failure domains. If it names none, it may use any of the cluster's.
    pub zones: Vec<String>,
    /// As long as the real user data will be. Its token and keys are of no use.
    pub user_data: UserData,
}

/// What a provider can find out without making anything.
#[async_trait]
pub trait Preflight: Send + Sync {
    /// The profile that the cluster's infrastructure will have.
    fn boot_profile(&self, cluster: &ClusterRef) -> Result<BootProfile>;

    /// Every problem that would keep the cluster from coming up. Each names the object, the cause and the next step.
    ///
    /// An error means that the check could not be made, as when a call is throttled or the credentials are refused.
    async fn check(&self, cluster: &ClusterRef, planned: &[PlannedVms]) -> Result<Vec<String>>;
}
