//! The commands and their flags.

use std::{ffi::OsString, fmt, net::SocketAddr, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use drover_api::{Span, Version};

use crate::{repair::RepairOptions, upgrade::UpgradeOptions};

/// Manages the machines of Kubernetes clusters.
#[derive(Parser)]
#[command(version = env!("DROVER_VERSION"), max_term_width = 110)]
pub struct Cli {
    #[command(flatten)]
    pub target: Target,
    #[command(subcommand)]
    pub command: Command,
}

/// Finds Machines that are unhealthy or never joined, asks for their repair, and exits.
#[derive(Parser)]
#[command(name = "drover-repairer", version = env!("DROVER_VERSION"), max_term_width = 110)]
pub struct Repairer {
    #[command(flatten)]
    pub options: RepairOptions,
    #[command(flatten)]
    pub target: Target,
}

/// Takes a cluster to a Kubernetes version. Run it again to go on after an interruption.
#[derive(Parser)]
#[command(name = "drover-upgrader", version = env!("DROVER_VERSION"), max_term_width = 110)]
pub struct Upgrader {
    /// The Cluster
    #[arg(long, value_name = "NAME")]
    pub cluster: String,
    #[command(flatten)]
    pub options: UpgradeOptions,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Management cluster")]
pub struct Target {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The namespace [default: the context's; for `manager`, all]
    #[arg(long, short, global = true)]
    pub namespace: Option<String>,
    /// Use the embedded management plane, whatever the current context is
    #[arg(long, global = true, conflicts_with = "context")]
    pub embedded: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a cluster
    #[command(subcommand)]
    Create(Create),
    /// Print a cluster's kubeconfig
    #[command(subcommand)]
    Get(Get),
    /// Show a cluster as a tree, with what blocks and why
    #[command(subcommand)]
    Describe(Describe),
    /// Delete a cluster and all its VMs
    #[command(subcommand)]
    Delete(Delete),
    /// Compare a cluster's VMs with its Machines now
    #[command(subcommand)]
    Relist(Relist),
    /// Show what applying manifests would do to which Machines, and why. It changes nothing
    Plan {
        /// Files, directories, or - for standard input
        #[arg(long = "filename", short, num_args = 1.., required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Follow or steer a MachineDeployment's rollout
    #[command(subcommand)]
    Rollout(Rollout),
    /// Find Machines that are unhealthy or never joined, and ask for their repair
    Repair(RepairOptions),
    /// Take a cluster to a Kubernetes version
    #[command(subcommand)]
    Upgrade(Upgrade),
    /// Install or upgrade drover in the management cluster
    Init(InitOptions),
    /// Hand Clusters over to another management cluster. Run it again to go on after an interruption
    Move(MoveOptions),
    /// Save Clusters, with their keys and credentials, in a private file
    Backup {
        /// The file to write
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
        /// Only this Cluster [default: all in the namespace]
        #[arg(long, value_name = "NAME")]
        cluster: Option<String>,
    },
    /// Bring the Clusters of a backup back, paused
    Restore { file: PathBuf },
    /// Give local nodes an image
    #[command(subcommand)]
    Load(Load),
    /// Start the embedded management plane, and its local nodes
    Start {
        /// Start no manager; you run `drover manager` yourself
        #[arg(long)]
        no_manager: bool,
        #[command(flatten)]
        egress: Egress,
    },
    /// Stop the embedded management plane and its local nodes, keeping their state
    Stop,
    /// Run the kubectl that drover fetched, as in `drover kubectl -- get machines`
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run the controllers
    Manager(ManagerOptions),
    /// Run a simulated cloud whose VMs become Nodes of the cluster in --kubeconfig
    Sim(SimOptions),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    /// The part of provider local that runs as root
    #[command(hide = true)]
    LocalHost(LocalHostOptions),
}

#[derive(Subcommand)]
pub enum Create {
    /// Create a cluster and wait until its Nodes are Ready. Run it again to go on after an interruption
    Cluster(Box<CreateOptions>),
}

#[derive(Args)]
pub struct CreateOptions {
    /// The cluster's name. Its deployments are NAME-control-plane and NAME-workers
    #[arg(required_unless_present = "Files", conflicts_with = "Files")]
    pub name: Option<String>,
    #[command(flatten)]
    pub shape: Shape,
    #[command(flatten)]
    pub files: Files,
    #[command(flatten)]
    pub egress: Egress,
    /// Check and print the objects, and make nothing. It needs no cluster
    #[arg(long)]
    pub dry_run: bool,
    /// Print the objects of --dry-run as JSON
    #[arg(long, short, requires = "dry_run", value_name = "FORMAT")]
    pub output: Option<Format>,
    /// Do not ask before a cloud cluster's state is put on this host
    #[arg(long, short)]
    pub yes: bool,
    /// Do not check the host or the cloud account first
    #[arg(long)]
    pub skip_preflight: bool,
    /// How long to wait for the Nodes
    #[arg(long, default_value = "30m")]
    pub timeout: Span,
}

#[derive(Args)]
#[group(conflicts_with = "Files")]
pub struct Shape {
    /// Where the VMs run
    #[arg(long, default_value = "local")]
    pub provider: ProviderName,
    /// The region, for aws and gce
    #[arg(long, required_if_eq_any = [("provider", "aws"), ("provider", "gce")])]
    pub region: Option<String>,
    /// The project, for gce
    #[arg(long, required_if_eq("provider", "gce"))]
    pub project: Option<String>,
    #[arg(long, value_name = "VERSION", help = format!(
        "The version of all the Nodes [default: ${}, or else {} on a cloud, the newest that this host can fetch on \
         local, and the embedded plane's on sim]",
        crate::versions::VARIABLE,
        Version::CLOUD_DEFAULT
    ))]
    pub kubernetes_version: Option<Version>,
    /// The instance type of all the VMs. With several, the first that has capacity [default: the provider's choice]
    #[arg(long, value_delimiter = ',', value_name = "TYPES")]
    pub vm_type: Vec<String>,
    /// 1, 3 or 5 [default: 1; sim has none]
    #[arg(long, value_name = "N")]
    pub control_plane_machine_count: Option<u32>,
    /// How many workers
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub worker_machine_count: u32,
}

#[derive(Args)]
pub struct Egress {
    /// Give all this home's local nodes a way out, through slirp4netns. It lasts until --egress=false
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub egress: Option<bool>,
}

#[derive(Args)]
pub struct Files {
    /// Manifests to create instead: files, directories, or - for standard input
    #[arg(long = "filename", short, num_args = 1.., value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The same as -f, for the file with the Cluster
    #[arg(long, short, value_name = "FILE")]
    pub cluster: Option<PathBuf>,
    /// The same as -f, for the file with the machines
    #[arg(long, short, value_name = "FILE")]
    pub machines: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ProviderName {
    /// Sandboxes on this host; needs root or sudo
    Local,
    /// Amazon EC2
    Aws,
    /// Google Compute Engine
    Gce,
    /// A simulated cloud
    Sim,
}

impl ProviderName {
    pub fn is_cloud(self) -> bool {
        matches!(self, Self::Aws | Self::Gce)
    }
}

impl fmt::Display for ProviderName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Subcommand)]
pub enum Get {
    /// Print a cluster's administrator kubeconfig
    Kubeconfig { name: String },
}

#[derive(Subcommand)]
pub enum Describe {
    /// Show a cluster as a tree, with what blocks and why
    Cluster {
        name: String,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Subcommand)]
pub enum Delete {
    /// Delete a cluster, and wait until its VMs and infrastructure are gone
    Cluster(DeleteOptions),
}

#[derive(Args)]
pub struct DeleteOptions {
    pub name: String,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// How long to wait
    #[arg(long, default_value = "30m")]
    pub timeout: Span,
}

#[derive(Subcommand)]
pub enum Upgrade {
    /// Check, show the plan, ask, and upgrade. Run it again to go on after an interruption
    Cluster {
        name: String,
        #[command(flatten)]
        options: UpgradeOptions,
    },
}

#[derive(Subcommand)]
pub enum Relist {
    /// Refresh what the provider offers, and list the cluster's VMs that have no Machine
    Cluster(RelistOptions),
}

#[derive(Args)]
pub struct RelistOptions {
    pub name: String,
    /// Terminate those VMs, even if they are young or are Nodes
    #[arg(long)]
    pub prune: bool,
    /// Do not ask
    #[arg(long, short, requires = "prune")]
    pub yes: bool,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Subcommand)]
pub enum Rollout {
    /// Wait for the rollout. The exit status is 0 if it finishes, and 1 if it stalls or time runs out
    Status {
        #[command(flatten)]
        subject: Subject,
        /// With false, show where it stands and return
        #[arg(long, short, default_value_t = true, action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        watch: bool,
        /// How long to wait [default: for good]
        #[arg(long)]
        timeout: Option<Span>,
        #[command(flatten)]
        output: Output,
    },
    /// List the revisions
    History {
        #[command(flatten)]
        subject: Subject,
        /// Print this revision's template instead
        #[arg(long, value_name = "N")]
        revision: Option<u64>,
        #[command(flatten)]
        output: Output,
    },
    /// Put an earlier revision's template back
    Undo {
        #[command(flatten)]
        subject: Subject,
        /// [default: the one before]
        #[arg(long, value_name = "N")]
        to_revision: Option<u64>,
    },
    /// Hold back changes to the template
    Pause(Subject),
    /// Go on with a paused rollout, or try a failed one again
    Resume(Subject),
    /// Give every Machine a new VM, within the budget
    Restart(Subject),
}

#[derive(Args)]
pub struct Subject {
    #[arg(value_name = "machinedeployment/NAME", required = true, num_args = 1..=2)]
    pub words: Vec<String>,
}

#[derive(Args)]
pub struct InitOptions {
    /// Install only the API; you run `drover manager` yourself
    #[arg(long)]
    pub no_manager: bool,
    /// The image of the manager and the repairer
    #[arg(long, default_value = "drover:latest", conflicts_with = "no_manager")]
    pub image: String,
    /// More flags for the manager
    #[arg(last = true, conflicts_with = "no_manager")]
    pub manager_flags: Vec<String>,
}

#[derive(Args)]
pub struct MoveOptions {
    /// The target's kubeconfig. It must have drover installed, and its manager running
    #[arg(long, value_name = "FILE")]
    pub to_kubeconfig: PathBuf,
    /// That kubeconfig's context [default: its current one]
    #[arg(long, value_name = "CONTEXT")]
    pub to_context: Option<String>,
    /// Only this Cluster [default: all in the namespace]
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<String>,
}

#[derive(Subcommand)]
pub enum Load {
    /// Let this home's local nodes pull the images of an archive from `docker save`, `podman save` or `make image`
    Image { file: PathBuf },
}

#[derive(Args)]
pub struct ManagerOptions {
    /// The providers that Clusters may use, beside sim [default: aws,gce]
    #[arg(long, value_delimiter = ',')]
    pub providers: Option<Vec<ProviderName>>,
    /// The namespaces whose Clusters may use the manager's own cloud identity, or * [default: the manager's]
    #[arg(long, value_delimiter = ',', value_name = "NAMESPACES")]
    pub ambient_namespaces: Option<Vec<String>>,
    /// The simulated cloud that provider sim uses
    #[arg(long, value_name = "URL")]
    pub sim_endpoint: Option<reqwest::Url>,
    /// The versions and SHA-256 sums of what cloud VMs install [default: those of config/node-programs.yaml]
    #[arg(long, value_name = "FILE")]
    pub node_programs: Option<PathBuf>,
    /// Also run the repairer this often, where no CronJob does
    #[arg(long, value_name = "DURATION")]
    pub repair_every: Option<Span>,
    /// Serve /metrics and /healthz here, such as 127.0.0.1:8080 [default: nowhere]
    #[arg(long, value_name = "ADDR")]
    pub metrics_bind_address: Option<SocketAddr>,
    /// Log for programs instead
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<Format>,
}

#[derive(Args)]
pub struct SimOptions {
    /// The address to serve on, such as 127.0.0.1:8080. Whoever reaches it controls the cloud
    #[arg(long, value_name = "ADDR")]
    pub listen: SocketAddr,
    /// How long a VM takes to become a Node
    #[arg(long, default_value = "0s")]
    pub boot_delay: Span,
    /// A file in which the VMs outlive a restart
    #[arg(long, value_name = "FILE")]
    pub state: Option<PathBuf>,
}

#[derive(Args)]
pub struct LocalHostOptions {
    #[arg(long)]
    pub state: PathBuf,
    #[arg(long)]
    pub cache: PathBuf,
    /// Prepare, start the host in the background, and return
    #[arg(long)]
    pub detach: bool,
}

#[derive(Args)]
pub struct Output {
    /// Print for programs instead
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Json,
}

impl Output {
    pub fn is_json(&self) -> bool {
        self.output.is_some()
    }
}

/// The command was called wrongly, which gives the exit status 2.
#[derive(Debug)]
pub struct WrongCall(pub String);

impl fmt::Display for WrongCall {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for WrongCall {}
