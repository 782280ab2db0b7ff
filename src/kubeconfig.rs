//! `drover get kubeconfig`.

use anyhow::{Context, Result};
use drover_api::keys;
use k8s_openapi::api::core::v1::Secret;

use crate::{
    cli::Target,
    management::{Management, plain},
    terminal,
};

pub async fn print(target: &Target, name: &str) -> Result<()> {
    let management = Management::connect(target).await?;
    let secret_name = management.cluster(name).await?.kubeconfig_secret();
    let secret = management.api::<Secret>().get_opt(&secret_name).await.map_err(plain)?;
    let kubeconfig = secret.and_then(|secret| secret.data?.remove(keys::KUBECONFIG_KEY));
    let kubeconfig = kubeconfig.with_context(|| {
        format!("Secret {secret_name} holds no kubeconfig yet; see `drover describe cluster {name}`")
    })?;
    terminal::print(&String::from_utf8_lossy(&kubeconfig.0))
}
