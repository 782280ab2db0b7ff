//! The Secrets of a cluster: those that drover makes for it, and the one that it borrows.

use std::collections::BTreeMap;

use drover_api::{Cluster, keys, names};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::json;

use crate::{
    context::Context,
    runtime::{Error, Result, api, api_opt, finalizers},
};

pub struct Secrets<'a> {
    api: Api<Secret>,
    cluster: &'a Cluster,
    id: String,
}

impl<'a> Secrets<'a> {
    pub fn of(cx: &Context, cluster: &'a Cluster) -> Self {
        Self { api: cx.secrets(&cluster.namespace().unwrap_or_default()), cluster, id: cluster.record().id }
    }

    fn own_names(&self) -> Vec<String> {
        let name = self.cluster.name_any();
        if self.cluster.spec.existing.is_some() {
            Vec::new()
        } else {
            vec![names::kubeconfig_secret(&name), names::ca_secret(&name)]
        }
    }

    fn is_ours(&self, secret: &Secret) -> bool {
        keys::label(&secret.metadata, keys::CLUSTER_ID_LABEL) == Some(&self.id)
    }

    /// Fails if a Secret that drover would write is somebody else's.
    pub async fn check_free(&self) -> Result<()> {
        for name in self.own_names() {
            if api_opt(self.api.get(&name)).await?.is_some_and(|secret| !self.is_ours(&secret)) {
                return Err(Error::Invalid(format!(
                    "Secret {name} exists and is not this cluster's; delete it, or name the Cluster differently"
                )));
            }
        }
        Ok(())
    }

    pub async fn store(&self, name: &str, data: &BTreeMap<String, String>) -> Result<()> {
        let labels = json!({keys::CLUSTER_LABEL: self.cluster.name_any(), keys::CLUSTER_ID_LABEL: self.id});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "labels": labels}, "stringData": data});
        api(self.api.patch(name, &PatchParams::apply(keys::MANAGER).force(), &Patch::Apply(secret))).await.map(drop)
    }

    pub async fn delete_own(&self) -> Result<()> {
        for name in self.own_names() {
            if let Some(secret) = api_opt(self.api.get(&name)).await?.filter(|secret| self.is_ours(secret)) {
                let same =
                    DeleteParams::default().preconditions(Preconditions { uid: secret.uid(), resource_version: None });
                api_opt(self.api.delete(&name, &same)).await?;
            }
        }
        Ok(())
    }

    /// Keeps the kubeconfig of an existing cluster until the last Node has been removed with it, or lets it go.
    pub async fn hold_borrowed(&self, hold: bool) -> Result<()> {
        let Some(existing) = &self.cluster.spec.existing else { return Ok(()) };
        let (name, finalizer) =
            (&existing.kubeconfig_secret_ref.name, format!("{}/used-by-{}", drover_api::GROUP, self.id));
        let Some(Secret { metadata, .. }) = api_opt(self.api.get(name)).await? else { return Ok(()) };
        if keys::has_finalizer(&metadata, &finalizer) == hold || (hold && metadata.deletion_timestamp.is_some()) {
            return Ok(());
        }
        let patch = json!({"metadata": {"resourceVersion": metadata.resource_version, "finalizers": finalizers(&metadata, &finalizer, hold)}});
        let params = PatchParams { field_manager: Some(keys::MANAGER.into()), ..PatchParams::default() };
        api_opt(self.api.patch(name, &params, &Patch::Merge(patch))).await.map(drop)
    }
}
