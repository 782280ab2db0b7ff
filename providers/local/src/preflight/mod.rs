//! Whether this host can run local nodes. `probe` gathers the facts, and `problems` judges them.

mod inotify;
mod probe;
mod problems;

use std::{ffi::OsStr, path::PathBuf};

use drover_api::Role;
use drover_embedded::process;
pub use inotify::Inotify;
pub use probe::{probe, probe_tools};
pub use problems::problems;

use crate::host::system;

/// A number of nodes, by role.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Nodes {
    pub control_plane: u64,
    pub workers: u64,
}

impl Nodes {
    fn total(self, per_control_plane: u64, per_worker: u64) -> u64 {
        self.control_plane * per_control_plane + self.workers * per_worker
    }
}

impl FromIterator<(Role, u64)> for Nodes {
    fn from_iter<I: IntoIterator<Item = (Role, u64)>>(counts: I) -> Self {
        let mut nodes = Self::default();
        for (role, count) in counts {
            match role {
                Role::ControlPlane => nodes.control_plane += count,
                Role::Worker => nodes.workers += count,
            }
        }
        nodes
    }
}

/// How this process gets root.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Root {
    #[default]
    Itself,
    /// sudo asks for no password, or has just been given it.
    Sudo,
    /// It has no root and needs none, since the process that runs the sandboxes is up.
    NotNeeded,
    Unavailable,
}

impl Root {
    /// Runs a shell script as root. `None` if this process cannot.
    async fn run(self, script: &str, arguments: &[&OsStr]) -> Option<anyhow::Result<String>> {
        let mut shell = match self {
            Self::Itself => system("sh"),
            Self::Sudo => {
                let mut sudo = system("sudo");
                sudo.args(["--non-interactive", "sh"]);
                sudo
            }
            Self::NotNeeded | Self::Unavailable => return None,
        };
        Some(process::run(shell.args(["-c", script, "sh"]).args(arguments)).await)
    }
}

/// What is known of the host. A fact that could not be learnt is empty or `None`, and is never held against it.
#[derive(Debug, Default)]
pub struct Facts {
    pub root: Root,
    /// Each with the Debian package that has it.
    pub missing_programs: Vec<(&'static str, &'static str)>,
    /// The nodes' root is still to be built, and there are no keys to verify its packages.
    pub lacks_keyring: bool,
    /// Why root cannot make namespaces, as in an unprivileged container.
    pub namespace_error: Option<String>,
    pub cgroup_controllers: Option<Vec<String>>,
    /// Options that the kernel was built without.
    pub missing_kernel_options: Vec<&'static str>,
    /// Modules that the kernel was built with, and that are neither loaded nor on the disk.
    pub missing_modules: Vec<&'static str>,
    pub inotify: Option<Inotify>,
    pub cpus: Option<u32>,
    pub total_memory_mib: Option<u64>,
    /// With free swap.
    pub available_memory_mib: Option<u64>,
    /// The directory for the nodes' disks, or its nearest parent that exists.
    pub disk: PathBuf,
    pub free_disk_mib: Option<u64>,
    /// Why a trial overlay could not be mounted there.
    pub overlay_error: Option<String>,
}
