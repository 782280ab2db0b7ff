//! Starts the part of provider local that needs root.

use std::{io::IsTerminal, path::Path};

use anyhow::{Context, Result, bail, ensure};
use drover_embedded::{
    fetch::{Cache, require_linux},
    process::{self, Daemon},
};
use drover_provider_local::{Local, host, missing_packages, root};
use tokio::process::Command;

use crate::{cli::LocalHostOptions, terminal::Progress};

const NO_ROOT_NEEDED: &str = "or use --provider sim, which needs no root";

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

async fn is_running(home: &Path, cache: &Cache) -> Result<bool> {
    Ok(Local::state_dir(home).exists() && Local::new(home, cache.clone())?.is_running().await)
}

/// Fails with the cure if this host cannot run local nodes. It may ask for sudo's password, and makes nothing.
pub async fn check() -> Result<()> {
    require_linux()?;
    let cache = Cache::open()?;
    if is_running(&drover_embedded::home()?, &cache).await? {
        return Ok(());
    }
    let (programs, mut packages): (Vec<_>, Vec<_>) = missing_packages(&cache.root).into_iter().unzip();
    packages.dedup();
    ensure!(
        programs.is_empty(),
        "provider local needs {}; install with `sudo apt-get install {}` or the like, {NO_ROOT_NEEDED}",
        programs.join(", "),
        packages.join(" ")
    );
    if is_root() || process::run(Command::new("sudo").args(["--non-interactive", "true"])).await.is_ok() {
        return Ok(());
    }
    let mut ask = Command::new("sudo");
    ask.args(["--validate", "--prompt", "Local nodes need root. Password for %p: "]);
    if !(std::io::stdin().is_terminal() && ask.status().await.is_ok_and(|status| status.success())) {
        bail!("provider local needs root for its sandboxes; run as root or as a user who may sudo, {NO_ROOT_NEEDED}");
    }
    Ok(())
}

pub async fn start() -> Result<()> {
    check().await?;
    let (home, cache) = (drover_embedded::home()?, Cache::open()?);
    if is_running(&home, &cache).await? {
        return Ok(());
    }
    // Made here, so that they belong to the user.
    let local = Local::new(&home, cache.clone())?;
    std::fs::create_dir_all(cache.root.join("kubernetes"))?;
    let drover = std::env::current_exe()?;
    let mut command = if is_root() { Command::new(&drover) } else { Command::new("sudo") };
    command
        .args((!is_root()).then_some(&drover))
        .args(["local-host", "--detach", "--state"])
        .arg(Local::state_dir(&home));
    let status = command.arg("--cache").arg(&cache.root).status().await.context("cannot run sudo")?;
    ensure!(status.success() && local.is_running().await, "the process that runs the local nodes did not start");
    Ok(())
}

pub async fn run(LocalHostOptions { state, cache, detach }: LocalHostOptions) -> Result<()> {
    if !detach {
        crate::manager::start_logging(false);
        return host::serve(host::Places { state, cache }).await;
    }
    if !root::path(&cache).exists() {
        Progress::during("Building the nodes' Debian root, once (about a minute)", root::ensure(&cache)).await?;
    }
    let _turn = drover_embedded::files::lock(&state).await?;
    let daemon = Daemon::new("host", &state);
    let arguments =
        ["local-host".as_ref(), "--state".as_ref(), state.as_os_str(), "--cache".as_ref(), cache.as_os_str()];
    daemon.start(&std::env::current_exe()?, arguments)?;
    let local = Local::new(state.parent().unwrap_or(&state), Cache::open()?)?;
    daemon.wait_until(|| local.is_running()).await
}

pub fn load_image(archive: &std::path::Path) -> Result<()> {
    let images = drover_provider_local::oci::Images::in_state(&drover_provider_local::Local::state_dir(
        &drover_embedded::home()?,
    ));
    drover_embedded::files::private_dir(&images.0)?;
    let names = drover_provider_local::load::load(&images, archive).map_err(|error| {
        anyhow::anyhow!("cannot load {}: {error:#}; make it with `docker save NAME:TAG -o FILE`", archive.display())
    })?;
    crate::terminal::print(&names.join("\n"))
}

pub fn set_egress(wanted: &crate::cli::Egress) -> Result<()> {
    let Some(is_on) = wanted.egress else { return Ok(()) };
    let state = Local::state_dir(&drover_embedded::home()?);
    let switch = host::egress::switch(&state);
    if !is_on {
        return if switch.exists() { Ok(std::fs::remove_file(&switch)?) } else { Ok(()) };
    }
    let relay = std::process::Command::new("slirp4netns").arg("--version").output();
    relay.context("--egress needs slirp4netns; install it with `sudo apt-get install slirp4netns` or the like")?;
    drover_embedded::files::private_dir(&state)?;
    drover_embedded::files::write_private(&switch, b"")
}
