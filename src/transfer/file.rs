//! `drover backup` and `drover restore`: a move with a file in between.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use drover_api::{Cluster, Timestamp, keys};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{RESTORED, bundle::Bundle, chosen, place::Place, stage};
use crate::{cli::Target, management::Management, terminal::count};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Backup {
    format: u32,
    taken: Timestamp,
    /// A Cluster's id holds a digest of its namespace, so it can come back only there.
    namespace: String,
    clusters: Vec<Bundle>,
}

pub async fn backup(target: &Target, cluster: Option<&str>, path: &Path) -> Result<()> {
    let (management, mut clusters) = (Management::connect(target).await?, Vec::new());
    for cluster in chosen(&management, cluster).await?.iter().filter(|cluster| !cluster.is_going()) {
        clusters.push(Bundle::read(&management, &cluster.name_any()).await?.without_pending());
    }
    let namespace = management.namespace;
    ensure!(!clusters.is_empty(), "namespace {namespace} has no Cluster to back up; name another with -n");
    let saved = count(clusters.len(), "Cluster");
    let backup = Backup { format: FORMAT, taken: Timestamp::now(), namespace, clusters };
    drover_embedded::files::write_private(&std::path::absolute(path)?, &serde_json::to_vec(&backup)?)?;
    eprintln!("{} holds {saved}, with keys and credentials. Only you can read it.", path.display());
    Ok(())
}

pub async fn restore(target: &Target, path: &Path) -> Result<()> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    // The parser's own message could quote a key.
    let backup = serde_json::from_slice::<Backup>(&bytes).ok().filter(|backup| backup.format == FORMAT);
    let Backup { taken, namespace, clusters, .. } = backup.with_context(|| {
        format!("{} is not a whole backup that this drover can read; make one with `drover backup`", path.display())
    })?;
    ensure!(
        target.namespace.as_ref().is_none_or(|asked| *asked == namespace),
        "it can be restored to namespace {namespace} only"
    );
    let management = Management::connect(&Target { namespace: Some(namespace.clone()), ..target.clone() }).await?;
    let place = Place(&management);
    for bundle in &clusters {
        let (cluster, name) = (bundle.cluster.clone().try_parse::<Cluster>()?, bundle.cluster.name_any());
        let restore = async {
            let namesake = place.namesake(&cluster).await?;
            ensure!(namesake.is_none_or(|other| stage(&other) == Some(RESTORED)), "it is managed here already");
            place.unpack(bundle, RESTORED).await?;
            place.resume_pools(&name).await
        };
        restore.await.with_context(|| format!("cannot restore Cluster {name}"))?;
        eprintln!(
            "Cluster {name} is back as of {taken:.0}, and paused. Once no other manager has it, and its specs are what you want now:\n  \
             kubectl annotate -n {namespace} cluster {name} {}-",
            keys::PAUSED
        );
    }
    Ok(())
}
