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
mod profile;
pub mod root;

pub use client::Local;
pub use profile::BUSYBOX;

/// The Debian package that has each missing program.
pub fn missing_packages(cache: &std::path::Path) -> Vec<(&'static str, &'static str)> {
    let always = [("runc", "runc"), ("ip", "iproute2"), ("nsenter", "util-linux"), ("unshare", "util-linux")];
    let once = (!root::path(cache).exists()).then_some(("debootstrap", "debootstrap"));
    let search = format!("{}:{}", std::env::var("PATH").unwrap_or_default(), host::SYSTEM_PATH);
    always
        .into_iter()
        .chain(once)
        .filter(|(program, _)| which::which_in(program, Some(&search), "/").is_err())
        .collect()
}
