//! The Cluster kind.

use ipnet::Ipv4Net;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, Version, is_default, keys, names};

/// Where a Kubernetes cluster's machines run, and how it is reached.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "cluster.drover.dev", version = "v1alpha1", kind = "Cluster", namespaced, status = "ClusterStatus")]
#[kube(shortname = "cl", category = "drover", doc = "A Kubernetes cluster whose machines drover manages.")]
#[serde(rename_all = "camelCase")]
pub struct ClusterSpec {
    /// Where the VMs run. Set exactly one field. The choice cannot change.
    pub provider: ProviderChoice,
    /// The address ranges inside the cluster. They cannot change.
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: Network,
    /// Adds workers to a control plane that was made elsewhere, with kubeadm. It cannot change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub existing: Option<Existing>,
    /// Stops all action on this cluster and its Machines, deletion included.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum ProviderChoice {
    /// Sandboxes on the manager's own Linux host, for development and tests.
    Local {},
    /// A simulated cloud, for rehearsal and scale tests. It needs `existing`.
    Sim {},
}

impl ProviderChoice {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Local {} => "local",
            Self::Sim {} => "sim",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Network {
    /// The IPv4 range of pods, /24 or larger. Default: 10.244.0.0/16.
    #[serde(default, rename = "podCIDR", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", length(max = 18))]
    pub pod_cidr: Option<Ipv4Net>,
    /// The IPv4 range of Services, from /12 to /28. Default: 10.96.0.0/12.
    #[serde(default, rename = "serviceCIDR", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", length(max = 18))]
    pub service_cidr: Option<Ipv4Net>,
}

impl Network {
    pub const DEFAULT_PODS: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 244, 0, 0), 16);
    pub const DEFAULT_SERVICES: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 96, 0, 0), 12);

    pub fn pods(&self) -> Ipv4Net {
        self.pod_cidr.unwrap_or(Self::DEFAULT_PODS).trunc()
    }

    pub fn services(&self) -> Ipv4Net {
        self.service_cidr.unwrap_or(Self::DEFAULT_SERVICES).trunc()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Existing {
    /// A Secret whose key `value` holds an administrator's kubeconfig, with its certificates or token inline.
    pub kubeconfig_secret_ref: NameRef,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NameRef {
    /// The object's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// What drover last saw of the cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    /// The id that the cluster's VMs are tagged with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Whether the provider has made the cluster's network and endpoint.
    pub provisioned: bool,
    /// Whether the cluster has ever answered. Once it has, `kubeadm init` never runs for it again.
    pub initialized: bool,
    /// The URL of the cluster's API server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// The version that the cluster's API server reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Version>,
    /// Ready means that the cluster's API server answers.
    pub conditions: Vec<Condition>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl Cluster {
    pub fn is_paused(&self) -> bool {
        self.spec.paused || keys::is_marked(&self.metadata, keys::PAUSED)
    }

    /// The Secret that holds the administrator's kubeconfig.
    pub fn kubeconfig_secret(&self) -> String {
        match &self.spec.existing {
            Some(existing) => existing.kubeconfig_secret_ref.name.clone(),
            None => names::kubeconfig_secret(self.metadata.name.as_deref().unwrap_or_default()),
        }
    }
}
