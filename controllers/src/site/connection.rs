//! A cluster's way to its provider.

use std::{sync::Arc, time::Duration};

use drover_api::{Cluster, Timestamp};
use drover_provider::{ClusterRef, Provider};

use super::Site;
use crate::{
    cluster,
    context::Context,
    runtime::{self, cloud, since},
};

/// A rotated Secret is picked up by the first cloud call after this long.
const REREAD_SECRET: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connection {
    provider: Arc<dyn Provider>,
    /// Of the spec that it was made for.
    generation: Option<i64>,
    made: Timestamp,
}

/// A provider, and the cluster that it is called for.
pub struct Cloud {
    pub provider: Arc<dyn Provider>,
    pub cluster: ClusterRef,
}

impl Cloud {
    pub async fn of(cx: &Context, cluster: &Cluster, site: &Site) -> drover_provider::Result<Self> {
        // Under a wrong id the cloud would list no VM, and every Machine would be taken for lost.
        if cluster.known_record().is_none() {
            return Err(drover_provider::Error::unavailable("the Cluster has no id yet; see its conditions"));
        }
        let generation = cluster.metadata.generation;
        let known = site
            .connection
            .lock()
            .clone()
            .filter(|known| known.generation == generation && since(known.made) < REREAD_SECRET);
        if let Some(Connection { provider, .. }) = known {
            return Ok(Self { provider, cluster: cluster.into() });
        }
        let secret = cluster::Secrets::of(cx, cluster).credentials().await?;
        let provider = cloud("connect", cx.connector.connect(cluster, &secret)).await?;
        *site.connection.lock() = Some(Connection { provider: provider.clone(), generation, made: runtime::now() });
        Ok(Self { provider, cluster: cluster.into() })
    }
}
