//! Fetches the programs that drover runs, and verifies them.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use tokio::process::Command;

use crate::{files::build_once, process};

const KUBERNETES: &[&str] =
    &["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubectl", "kubelet"];

/// A program whose version is drover's choice. conda-forge has only old ones.
pub struct Tool {
    name: &'static str,
    programs: &'static [&'static str],
    official: &'static str,
    conda: &'static str,
}

pub const ETCD: Tool = Tool { name: "etcd", programs: &["etcd", "etcdctl"], official: "3.5.24", conda: "3.4.16" };
pub const COREDNS: Tool = Tool { name: "coredns", programs: &["coredns"], official: "1.12.1", conda: "1.8.4" };

#[derive(Clone)]
pub enum Source {
    /// Each download is checked against the checksum that is published beside it.
    Official { kubernetes: String, github: String },
    /// micromamba checks each package against the channel's index.
    Conda(PathBuf),
}

#[derive(Clone)]
pub struct Cache {
    pub root: PathBuf,
    source: Source,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let official =
            || Source::Official { kubernetes: "https://dl.k8s.io".into(), github: "https://github.com".into() };
        let source = match std::env::var("DROVER_SOURCE").unwrap_or_default().as_str() {
            "" => which::which("micromamba").map_or_else(|_| official(), Source::Conda),
            "official" => official(),
            other => bail!("DROVER_SOURCE is {other:?}; set it to official, or unset it"),
        };
        Ok(Self { root: crate::cache()?, source })
    }

    /// Where the programs of a Kubernetes version such as `v1.34.3` are, or will be.
    pub fn kubernetes_dir(&self, version: &str) -> PathBuf {
        self.root.join("kubernetes").join(version)
    }

    pub async fn kubernetes(&self, version: &str) -> Result<PathBuf> {
        let target = self.kubernetes_dir(version);
        let fill = async |into: &Path| match &self.source {
            Source::Conda(micromamba) => {
                let packages = ["server", "node", "client"]
                    .map(|part| format!("kubernetes-{part}=={}", version.trim_start_matches('v')));
                self.install_packages(micromamba, &packages, KUBERNETES, into).await
            }
            Source::Official { kubernetes, .. } => {
                for program in KUBERNETES {
                    let url = format!("{kubernetes}/release/{version}/bin/linux/{}/{program}", architecture()?);
                    install(&into.join(program), &download(&url, &format!("{url}.sha256")).await?)?;
                }
                Ok(())
            }
        };
        require_linux()?;
        build_once(&target, fill).await.with_context(|| format!("cannot fetch Kubernetes {version}"))?;
        Ok(target)
    }

    /// Whether a version can be fetched, or has been.
    pub async fn has_release(&self, version: &str) -> Result<bool> {
        match &self.source {
            _ if self.kubernetes_dir(version).exists() => Ok(true),
            Source::Conda(micromamba) => Ok(conda_releases(micromamba).await?.iter().any(|known| known == version)),
            Source::Official { kubernetes, .. } => {
                let answer = http()?
                    .get(format!("{kubernetes}/release/{version}/bin/linux/amd64/kubelet.sha256"))
                    .send()
                    .await?;
                Ok(answer.status() != reqwest::StatusCode::NOT_FOUND && answer.error_for_status().is_ok())
            }
        }
    }

    /// Releases of a minor version, among them the newest.
    pub async fn releases_of(&self, minor: u16) -> Result<Vec<String>> {
        let mut found = match &self.source {
            Source::Conda(micromamba) => conda_releases(micromamba).await?,
            Source::Official { kubernetes, .. } => {
                vec![
                    http()?
                        .get(format!("{kubernetes}/release/stable-1.{minor}.txt"))
                        .send()
                        .await?
                        .error_for_status()?
                        .text()
                        .await?
                        .trim()
                        .into(),
                ]
            }
        };
        found.retain(|version| version.starts_with(&format!("v1.{minor}.")));
        Ok(found)
    }

    /// The version of a tool that is cached already, or else the one that the source has.
    pub fn version_of(&self, tool: &Tool) -> &'static str {
        let cached =
            [tool.official, tool.conda].into_iter().find(|version| self.root.join(tool.name).join(version).exists());
        cached.unwrap_or(if matches!(self.source, Source::Conda(_)) { tool.conda } else { tool.official })
    }

    pub async fn tool(&self, tool: &Tool, version: &str) -> Result<PathBuf> {
        let (name, target) = (tool.name, self.root.join(tool.name).join(version));
        let fill = async |into: &Path| match &self.source {
            Source::Conda(micromamba) => {
                self.install_packages(micromamba, &[format!("{name}=={version}")], tool.programs, into).await
            }
            Source::Official { github, .. } => {
                let arch = architecture()?;
                let (archive, checksums) = if name == ETCD.name {
                    let release = format!("{github}/etcd-io/etcd/releases/download/v{version}");
                    (format!("{release}/etcd-v{version}-linux-{arch}.tar.gz"), format!("{release}/SHA256SUMS"))
                } else {
                    let archive = format!(
                        "{github}/coredns/coredns/releases/download/v{version}/coredns_{version}_linux_{arch}.tgz"
                    );
                    (archive.clone(), format!("{archive}.sha256"))
                };
                unpack(&download(&archive, &checksums).await?, tool.programs, into)
            }
        };
        require_linux()?;
        build_once(&target, fill).await.with_context(|| format!("cannot fetch {name} {version}"))?;
        Ok(target)
    }

    async fn install_packages(
        &self,
        micromamba: &Path,
        packages: &[String],
        programs: &[&str],
        into: &Path,
    ) -> Result<()> {
        let scratch = into.join("conda");
        let mut create = Command::new(micromamba);
        create.args(["create", "--quiet", "--yes", "--no-deps", "--override-channels", "--channel", "conda-forge"]);
        create.arg("--prefix").arg(scratch.join("env")).args(packages);
        // With a home of its own, micromamba leaves no list of environments in the user's.
        create
            .env("MAMBA_ROOT_PREFIX", scratch.join("root"))
            .env("CONDA_REGISTER_ENVS", "false")
            .env("MAMBA_REGISTER_ENVS", "false");
        let advice = "conda-forge has only some versions; choose another, or set DROVER_SOURCE=official";
        process::run(&mut create).await.context(advice)?;
        for program in programs {
            fs::rename(scratch.join("env/bin").join(program), into.join(program))
                .with_context(|| format!("the package has no {program}"))?;
        }
        crate::files::remove_dir(&scratch)
    }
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

fn http() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().connect_timeout(Duration::from_secs(15)).read_timeout(Duration::from_secs(60)).build()
}

async fn conda_releases(micromamba: &Path) -> Result<Vec<String>> {
    let mut search = Command::new(micromamba);
    search.args(["search", "--json", "--override-channels", "--channel", "conda-forge", "kubernetes-server"]);
    let found: serde_json::Value = serde_json::from_str(&process::run(&mut search).await?)?;
    Ok(found["result"]["pkgs"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|package| Some(format!("v{}", package["version"].as_str()?)))
        .collect())
}

/// `checksums` holds a bare SHA-256, or lines as `sha256sum` prints them.
async fn download(url: &str, checksums: &str) -> Result<Vec<u8>> {
    let http = http()?;
    let published = http.get(checksums).send().await?.error_for_status()?.text().await?;
    let name = url.rsplit('/').next();
    let wanted = published.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|_| words.next().is_none_or(|file| file.rsplit(['/', '*']).next() == name))
    });
    let wanted = wanted.with_context(|| format!("{checksums} has no checksum for {url}"))?;
    let bytes = http.get(url).send().await?.error_for_status()?.bytes().await?;
    let found = hex::encode(digest(&SHA256, &bytes));
    ensure!(
        found == wanted,
        "{url} has the checksum {found}, but {wanted} is published; try again, and check any proxy"
    );
    Ok(bytes.into())
}

fn unpack(archive: &[u8], programs: &[&str], into: &Path) -> Result<()> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(program) =
            programs.iter().find(|program| path.ends_with(program) && entry.header().entry_type().is_file())
        {
            entry.unpack(into.join(program))?;
        }
    }
    match programs.iter().find(|program| !into.join(program).exists()) {
        Some(program) => bail!("the archive has no {program}"),
        None => Ok(()),
    }
}

fn install(path: &Path, program: &[u8]) -> Result<()> {
    fs::write(path, program)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn etcd_archive() -> Vec<u8> {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for name in ["etcd-v3/etcd", "etcd-v3/etcdctl", "etcd-v3/README.md"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(4);
            header.set_mode(0o755);
            archive.append_data(&mut header, name, &b"etcd"[..]).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    /// A release server on which the kubelet of v1.0.1 has been tampered with.
    async fn cache(root: &Path) -> Cache {
        let serve = async |uri: axum::http::Uri| {
            let sum = |bytes: &[u8]| hex::encode(digest(&SHA256, bytes));
            let archive = format!("etcd-v3.5.24-linux-{}.tar.gz", architecture().unwrap());
            match uri.path() {
                path if path.ends_with("SHA256SUMS") => {
                    format!("00  other.zip\n{}  {archive}\n", sum(&etcd_archive())).into_bytes()
                }
                path if path.ends_with(&archive) => etcd_archive(),
                path if path.ends_with(".sha256") => sum(b"program").into_bytes(),
                path if path.contains("v1.0.1") && path.ends_with("kubelet") => b"tampered".to_vec(),
                _ => b"program".to_vec(),
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(serve)).into_future());
        Cache { root: root.into(), source: Source::Official { kubernetes: url.clone(), github: url } }
    }

    #[tokio::test]
    async fn official_downloads_are_kept_only_if_their_checksums_match() {
        let root = tempfile::tempdir().unwrap();
        let cache = cache(root.path()).await;
        assert_eq!(fs::read(cache.kubernetes("v1.0.0").await.unwrap().join("kubelet")).unwrap(), b"program");
        assert_eq!(
            fs::read(cache.tool(&ETCD, cache.version_of(&ETCD)).await.unwrap().join("etcdctl")).unwrap(),
            b"etcd"
        );

        let refusal = format!("{:#}", cache.kubernetes("v1.0.1").await.unwrap_err());
        assert!(refusal.contains("kubelet has the checksum"), "{refusal}");
        assert_eq!(fs::read_dir(root.path().join("kubernetes")).unwrap().count(), 1);
    }
}
