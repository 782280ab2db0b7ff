//! Tells one process from every other.

use std::{
    fs,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::process::POLL;

/// One process. A pid alone is reused, and could come to name somebody else's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    started: String,
}

impl Identity {
    pub fn of(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        // The first thread can be a zombie while the others still hold the ports.
        let ended = fields[0] == "Z" && fields.get(17) == Some(&"1");
        (!ended).then_some(Self { pid, started: format!("{} {}", boot.trim(), fields.get(19)?) })
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self)
    }

    /// A name for this very process, which no other process anywhere has.
    pub fn own_name() -> String {
        let own = std::process::id().try_into().ok().and_then(Self::of).filter(|_| Self::pid_namespace().is_some());
        let own = own.map(|own| format!("{} {} {}", Self::pid_namespace().unwrap_or_default(), own.pid, own.started));
        own.unwrap_or_else(|| format!("{:x}", rand::random::<u128>()))
    }

    /// Whether the process of that name ran where this one does, and has ended.
    pub fn has_ended(name: &str) -> bool {
        let own = Self::own_name();
        let ([place, pid, boot, started], [here, _, this_boot, _]) =
            match [name, &own].map(|name| <[&str; 4]>::try_from(name.split(' ').collect::<Vec<_>>())) {
                [Ok(theirs), Ok(ours)] => (theirs, ours),
                _ => return false,
            };
        (place, boot) == (here, this_boot)
            && pid.parse().is_ok_and(|pid| !Self { pid, started: format!("{boot} {started}") }.is_alive())
    }

    fn pid_namespace() -> Option<String> {
        Some(fs::read_link("/proc/self/ns/pid").ok()?.display().to_string())
    }

    /// Whether it ended within `patience`.
    pub async fn ends_within(&self, patience: Duration) -> bool {
        let began = Instant::now();
        while self.is_alive() && began.elapsed() < patience {
            tokio::time::sleep(POLL).await;
        }
        !self.is_alive()
    }
}
