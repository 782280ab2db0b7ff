//! Fetches the programs that drover runs, and verifies them.
//!
//! They come from their makers' releases (`official`), or from `conda` and `debian` on a host that has micromamba.

mod conda;
mod debian;
mod official;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
pub use official::Official;

use crate::files::build_once;

const KUBERNETES: &[&str] =
    &["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubectl", "kubelet"];

/// A program whose version is drover's choice.
pub struct Tool {
    name: &'static str,
    /// The version to take from its makers, and the one that a package has.
    pub official: &'static str,
    packaged: &'static str,
}

/// The packaged one is Debian's, since conda-forge's has no etcdutl.
pub const ETCD: Tool = Tool { name: "etcd", official: "3.6.14", packaged: debian::ETCD_VERSION };
pub const COREDNS: Tool = Tool { name: "coredns", official: "1.12.1", packaged: "1.8.4" };

impl Tool {
    pub fn programs(&self, version: &str) -> &'static [&'static str] {
        match self.name {
            // An embedded plane keeps the etcd that it was made with.
            "etcd" if version.starts_with("3.4.") => &["etcd", "etcdctl"],
            "etcd" => &["etcd", "etcdctl", "etcdutl"],
            _ => &["coredns"],
        }
    }
}

/// The programs that all homes share, and where more come from.
#[derive(Clone)]
pub struct Cache {
    pub root: PathBuf,
    pub official: Official,
    /// With it, packages are preferred.
    micromamba: Option<PathBuf>,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let micromamba = match std::env::var("DROVER_SOURCE").unwrap_or_default().as_str() {
            "" => which::which("micromamba").ok(),
            "official" => None,
            other => bail!("DROVER_SOURCE is {other:?}; set it to official, or unset it"),
        };
        Ok(Self { root: crate::cache()?, official: Official::default(), micromamba })
    }

    /// The same cache, filled from the makers' releases only, which is where cloud VMs download.
    pub fn without_packages(self) -> Self {
        Self { micromamba: None, ..self }
    }

    /// Where the programs of a Kubernetes version such as `v1.34.3` are, or will be.
    pub fn kubernetes_dir(&self, version: &str) -> PathBuf {
        self.root.join("kubernetes").join(version)
    }

    pub async fn kubernetes(&self, version: &str) -> Result<PathBuf> {
        let target = self.kubernetes_dir(version);
        let fill = async |into: &Path| match &self.micromamba {
            Some(micromamba) => {
                let number = version.trim_start_matches('v');
                let packages = ["server", "node", "client"].map(|part| format!("kubernetes-{part}=={number}"));
                let installed = conda::install(micromamba, &packages, KUBERNETES, into).await;
                if installed.is_err() {
                    let known = conda::releases(micromamba).await?;
                    ensure!(known.iter().any(|known| known == version), conda::lacks(&known));
                }
                installed
            }
            None => self.official.kubernetes(version, KUBERNETES, into).await,
        };
        require_linux()?;
        build_once(&target, fill).await.with_context(|| format!("cannot fetch Kubernetes {version}"))?;
        Ok(target)
    }

    /// The versions of Kubernetes that have been fetched.
    pub fn fetched_releases(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.root.join("kubernetes")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// Whether a version can be fetched, or has been.
    pub async fn has_release(&self, version: &str) -> Result<bool> {
        match &self.micromamba {
            _ if self.kubernetes_dir(version).exists() => Ok(true),
            Some(micromamba) => Ok(conda::releases(micromamba).await?.iter().any(|known| known == version)),
            None => self.official.has_release(version).await,
        }
    }

    /// What to do about a release that the source lacks.
    pub fn advice(&self) -> &'static str {
        match self.micromamba {
            Some(_) => "name one that conda-forge has, or set DROVER_SOURCE=official",
            None => "name one that Kubernetes has released",
        }
    }

    /// Releases that the source has. The newest of this minor version is among them, if there is one.
    pub async fn releases(&self, minor: u16) -> Result<Vec<String>> {
        match &self.micromamba {
            Some(micromamba) => conda::releases(micromamba).await,
            None => Ok(vec![self.official.newest_release(minor).await?]),
        }
    }

    /// The version of a tool that is cached already, or else the one that the source has.
    pub fn version_of(&self, tool: &Tool) -> &'static str {
        let is_cached = |version: &str| self.root.join(tool.name).join(version).exists();
        let has_package = self.micromamba.is_some() && (tool.name != ETCD.name || debian::is_usable());
        if !is_cached(tool.official) && (is_cached(tool.packaged) || has_package) {
            tool.packaged
        } else {
            tool.official
        }
    }

    pub async fn tool(&self, tool: &Tool, version: &str) -> Result<PathBuf> {
        let (name, programs) = (tool.name, tool.programs(version));
        let target = self.root.join(name).join(version);
        let fill = async |into: &Path| match &self.micromamba {
            _ if name == ETCD.name && version == debian::ETCD_VERSION && debian::is_usable() => {
                debian::etcd(programs, into).await
            }
            Some(micromamba) if conda::TOOLS.contains(&(name, version)) => {
                conda::install(micromamba, &[format!("{name}=={version}")], programs, into).await
            }
            _ if name == ETCD.name => self.official.etcd(version, programs, into).await,
            _ => self.official.coredns(version, into).await,
        };
        require_linux()?;
        build_once(&target, fill).await.with_context(|| format!("cannot fetch {name} {version}"))?;
        Ok(target)
    }
}

/// Moves programs out of an unpacked package.
fn take_programs(programs: &[&str], from: &Path, into: &Path) -> Result<()> {
    for program in programs {
        std::fs::rename(from.join(program), into.join(program))
            .with_context(|| format!("the package has no {program}"))?;
    }
    Ok(())
}

pub fn require_linux() -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "this needs Linux, where Kubernetes' servers run; use a Linux VM, or another management cluster"
    );
    Ok(())
}

/// This host's architecture, as Go and container images name it.
pub fn architecture() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("this host is {other}; drover fetches programs for x86-64 and Arm64 only"),
    }
}
