//! The manager's watch of the Secrets that Clusters name.

use std::sync::Arc;

use drover_api::{Cluster, keys, names};
use k8s_openapi::api::core::v1::Secret;
use kube::core::ObjectMeta;
use serde_json::json;

use crate::{
    context::Context,
    runtime::{Key, Next, Result, Stored, finalizers},
};

/// A Secret that a Cluster names. The manager keeps only enough of it to tell when its values change.
#[derive(Clone, Debug, serde::Deserialize, kube::Resource)]
#[resource(inherit = Secret)]
#[serde(from = "Secret")]
pub struct NamedSecret {
    metadata: ObjectMeta,
    pub digest: String,
}

impl NamedSecret {
    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}

impl From<Secret> for NamedSecret {
    fn from(secret: Secret) -> Self {
        let digest = names::digest(&[&drover_api::to_json(&secret.data).to_string()], 32);
        let metadata = ObjectMeta { labels: None, annotations: None, managed_fields: None, ..secret.metadata };
        Self { metadata, digest }
    }
}

impl Stored for NamedSecret {
    const LABEL: Option<&'static str> = Some(keys::IN_USE_LABEL);
}

/// Lets go of a deleted Secret whose marks name no Cluster beside it, as those on a copy from another namespace do.
pub async fn release_unused(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some(secret) = cx.named_secrets.get(&key).filter(|secret| secret.is_deleting()) else {
        return Ok(Next::default());
    };
    let neighbours = cx.clusters.keys().into_iter().filter(|cluster| cluster.namespace() == key.namespace());
    let neighbours = Vec::from_iter(neighbours.map(|cluster| cx.clusters.get(&cluster)));
    // A Cluster that cannot be read, or has no id yet, may be the one.
    let may_have = |cluster: &Option<Arc<Cluster>>, id: &str| {
        cluster
            .as_ref()
            .is_none_or(|cluster| cluster.known_record().map_or(cluster.owns_id(id), |known| known.id == id))
    };
    let meta = &secret.metadata;
    let Some(unused) = keys::users(meta).find(|id| !neighbours.iter().any(|cluster| may_have(cluster, id))) else {
        return Ok(Next::default());
    };
    let patch = json!({"metadata": {"finalizers": finalizers(meta, &keys::used_by(unused), false)}});
    cx.named_secrets.patch(meta, patch).await.map(|()| Next::default())
}
