//! Gives `--version` the commit.

use std::process::Command;

fn git(arguments: &str) -> Option<String> {
    let output =
        Command::new("git").args(arguments.split(' ')).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn main() {
    // The log of HEAD grows with each commit and checkout.
    let log = git("rev-parse --git-path logs/HEAD").filter(|log| std::path::Path::new(log).exists());
    println!("cargo::rerun-if-changed={}", log.as_deref().unwrap_or("build.rs"));
    let commit = git("rev-parse --short=12 HEAD").unwrap_or_else(|| "unknown commit".into());
    println!("cargo::rustc-env=DROVER_VERSION={} ({commit})", env!("CARGO_PKG_VERSION"));
}
