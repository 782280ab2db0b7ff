//! Real Kubernetes Nodes in sandboxes on this Linux host.
//!
//! ```text
//! manager ── Local ──socket──▶ host (root) ──▶ one network, balancer and set of sandboxes a cluster
//!              └─ dist: fetches programs and builds images, as the user
//! ```
//!
//! A sandbox is no security boundary: a privileged pod in it is root on the host's kernel.

mod client;
pub mod dist;
pub mod host;
pub mod load;
pub mod oci;
pub mod preflight;
mod profile;
pub mod root;

pub use client::Local;
pub use profile::BUSYBOX;
