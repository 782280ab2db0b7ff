//! Bootstrap tokens.

use std::fmt;

use drover_api::{Role, SignedDuration, Timestamp, api_time, keys};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::runtime::{Result, api, api_opt};

/// A join token lapses this long after it was last extended.
pub const LIFETIME: SignedDuration = SignedDuration::from_mins(15);

const NODES: &str = "system:bootstrappers:kubeadm:default-node-token";
/// Only this group may read the uploaded CAs.
pub const CONTROL_PLANE_GROUP: &str = "system:bootstrappers:drover:control-plane";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    secret: String,
}

impl fmt::Debug for Token {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Token({})", self.id)
    }
}

/// Lower-case letters and digits from a cryptographic generator.
pub fn random_text(length: usize) -> String {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";
    (0..length).map(|_| char::from(ALPHABET[rand::random_range(0..ALPHABET.len())])).collect()
}

pub fn system_secrets(client: &Client) -> Api<Secret> {
    Api::namespaced(client.clone(), "kube-system")
}

impl Token {
    pub fn generate() -> Self {
        Self { id: random_text(6), secret: random_text(16) }
    }

    /// The part that signs `cluster-info`.
    pub fn secret(&self) -> &str {
        &self.secret
    }

    pub fn expose(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }

    /// Makes the token work in the cluster for another [`LIFETIME`].
    pub async fn extend(&self, workload: &Client, role: Role, now: Timestamp) -> Result<()> {
        let groups = [NODES].into_iter().chain((role == Role::ControlPlane).then_some(CONTROL_PLANE_GROUP));
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": self.secret_name()},
            "type": "bootstrap.kubernetes.io/token",
            "stringData": {
                "description": "Lets the Machines of one drover launch join.",
                "token-id": self.id,
                "token-secret": self.secret,
                "expiration": api_time(now + LIFETIME),
                "usage-bootstrap-authentication": "true",
                "auth-extra-groups": groups.collect::<Vec<_>>().join(","),
            },
        });
        let apply = PatchParams::apply(keys::MANAGER).force();
        api(system_secrets(workload).patch(&self.secret_name(), &apply, &Patch::Apply(secret))).await.map(drop)
    }

    pub async fn revoke(&self, workload: &Client) -> Result<()> {
        api_opt(system_secrets(workload).delete(&self.secret_name(), &DeleteParams::default())).await.map(drop)
    }

    fn secret_name(&self) -> String {
        format!("bootstrap-token-{}", self.id)
    }
}
