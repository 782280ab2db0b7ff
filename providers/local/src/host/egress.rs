//! A way out for a cluster's nodes, through ordinary sockets of this host, whose links and firewall stay as they are.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};
use tokio::process::Child;

use super::{Places, fabric::Fabric, system};

/// While this file exists, nodes have a way out.
pub fn switch(state: &Path) -> PathBuf {
    state.join("egress")
}

#[derive(Default)]
pub struct Egress(Option<Child>);

impl Egress {
    pub async fn converge(&mut self, places: &Places, fabric: &Fabric) -> Result<()> {
        let is_wanted = switch(&places.state).exists();
        if self.0.take_if(|relay| !is_wanted || !matches!(relay.try_wait(), Ok(None))).is_some() {
            fabric.refuse_lookups(true).await?;
        }
        if !is_wanted || self.0.is_some() {
            return Ok(());
        }
        // The nodes' root has iptables, which the host may lack.
        let mut masquerade = system("nsenter");
        masquerade
            .arg(format!("--net={}", fabric.namespace.display()))
            .arg("chroot")
            .arg(crate::root::path(&places.cache));
        let rules = "iptables-nft -t nat -F; iptables-nft -t nat -A POSTROUTING -o out0 -j MASQUERADE";
        drover_embedded::process::run(masquerade.args(["sh", "-ec", rules])).await?;
        // It ends when its input closes, so it cannot outlive this process.
        let mut relay = system("slirp4netns");
        relay.args(["--configure", "--disable-host-loopback", "--exit-fd=0", "--netns-type=path"]);
        relay.arg(&fabric.namespace).arg("out0").stdin(Stdio::piped()).kill_on_drop(true);
        self.0 = Some(relay.spawn().context("cannot run slirp4netns")?);
        fabric.refuse_lookups(false).await
    }
}
