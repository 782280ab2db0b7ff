//! drover's controllers. Each observes, decides in pure functions, and executes.
//!
//! ```text
//! watch ─▶ store ─▶ wiring ─▶ queue ─▶ observe ─▶ plan ─▶ act ─▶ API server or provider
//!            ▲────────────────── each write's answer ─────────────┘
//! ```
//!
//! | Module | Runs for each | Decides |
//! | --- | --- | --- |
//! | `cluster` | Cluster | infrastructure, the kubeconfig, the order of deletion |
//! | `pool` | deployment or lone set | which Machines to create and delete |
//! | `pool::capacity` | autoscaled pool | what the autoscaler is told of its Nodes |
//! | `machine` | Machine | its next step, and its status |
//! | `launch` | Cluster | which waiting Machines share a launch |
//! | `vms` | Cluster | when to describe and terminate VMs, in batches |
//! | `relist` | Cluster | which VMs have no Machine |
//! | `control_plane` | Cluster | which etcd member may join, leave or be disrupted |

mod bootstrap;
mod client;
mod cluster;
mod context;
mod control_plane;
mod failures;
mod finalizers;
mod group;
mod launch;
mod lease;
mod machine;
mod managed;
mod pool;
mod relist;
mod runtime;
#[cfg(test)]
mod simulation;
mod site;
mod telemetry;
mod vms;
mod wiring;
mod workload;

use std::sync::Arc;

pub use client::client;
use drover_provider::{Connector, programs::NodePrograms};
pub use lease::Candidate;
pub use pool::preview;
pub use telemetry::render as metrics;
pub use workload::{drain, kubeconfig, leftovers};

/// Runs the controllers over one namespace or all, for as long as a [`Candidate`] keeps its Lease.
pub async fn run(
    client: kube::Client,
    connector: Arc<dyn Connector>,
    programs: NodePrograms,
    namespace: Option<String>,
) {
    let cx = Arc::new(context::Context::new(client, connector, programs));
    wiring::connect(&cx);
    let namespace = namespace.as_deref();
    let start = async {
        // An empty store looks like a world without Machines, so nothing is planned until all are filled.
        tokio::join!(
            cx.clusters.synced(),
            cx.deployments.synced(),
            cx.sets.synced(),
            cx.machines.synced(),
            cx.launches.synced()
        );
        tracing::info!("the controllers are running");
        wiring::start(&cx);
    };
    tokio::join!(
        cx.clusters.follow(namespace),
        cx.deployments.follow(namespace),
        cx.sets.follow(namespace),
        cx.machines.follow(namespace),
        cx.launches.follow(namespace),
        cx.named_secrets.follow(namespace),
        start,
    );
}
