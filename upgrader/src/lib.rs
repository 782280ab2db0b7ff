//! Takes a cluster to a version. It knows no provider, and only edits declarations: the controllers act.
//!
//! `unit` is what can be edited, `plan` orders the edits, `checks` says what stands in the way, `execute` makes the
//! edits and follows them, and `snapshot` saves etcd. It keeps no state, so running it again goes on where it stopped.

mod checks;
mod execute;
mod plan;
mod snapshot;
mod unit;

use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
pub use checks::{Check, Problem};
use drover_api::{Cluster, UpdatePolicy, Version};
use kube::Client;
pub use plan::Step;
pub use unit::Unit;

/// Where the versions come from that nodes can install.
#[async_trait]
pub trait Releases: Sync {
    async fn exists(&self, version: Version) -> Result<bool>;
    async fn newest(&self, minor: u16) -> Result<Version>;
    /// What to do about a version that does not exist.
    fn advice(&self) -> &'static str;
}

pub enum Event<'a> {
    Began(&'a Step),
    Saved(PathBuf),
    Progress(String),
    Finished(&'a Step),
}

pub struct Upgrade {
    pub management: Client,
    pub workload: Client,
    pub cluster: Cluster,
    pub units: Vec<Unit>,
    pub to: Version,
    /// The patch versions to pass through, in place of the newest.
    pub via: Vec<Version>,
    pub policy: Option<UpdatePolicy>,
    pub snapshot_dir: PathBuf,
    pub field_manager: String,
}
