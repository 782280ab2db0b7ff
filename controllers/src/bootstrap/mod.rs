//! How a VM becomes a Node.
//!
//! `script` writes the user data, round the configuration from `kubeadm`. It holds a short-lived `token` and no
//! CA key: the first control plane makes its own CAs, and `claim` fetches them.

pub mod claim;
mod kubeadm;
mod script;
pub mod token;

use drover_api::{ClusterSpec, MachineConfig, Version};
use drover_provider::{Endpoint, Infrastructure, programs::NodePrograms};
pub use kubeadm::components;
#[cfg(test)]
pub use kubeadm::merge;
pub use script::{update_script, user_data};
pub use token::Token;

use crate::workload::kubeconfig::Server;

pub struct Boot<'a> {
    pub cluster: &'a ClusterSpec,
    pub config: &'a MachineConfig,
    pub made: &'a Infrastructure,
    pub programs: &'a NodePrograms,
    pub kubeadm_version: Version,
    pub token: &'a Token,
    pub mode: Mode<'a>,
}

pub enum Mode<'a> {
    Init {
        cluster: &'a str,
        endpoint: &'a Endpoint,
        certificate_key: &'a str,
    },
    /// With a key, it joins the control plane.
    Join {
        server: &'a Server,
        certificate_key: Option<&'a str>,
    },
}

pub fn yaml(value: &serde_json::Value) -> String {
    serde_saphyr::to_string(value).expect("JSON is YAML")
}
