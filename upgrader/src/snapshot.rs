//! Saves a snapshot of the cluster's etcd to a file that only this user can read.
//!
//! etcd's image has no program that could send a file, so it is asked through a forwarded port and its JSON gateway.

use std::{io::Write, os::unix::fs::DirBuilderExt, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::digest::{Context as Hash, SHA256};
use base64::{Engine, engine::general_purpose::STANDARD};
use drover_api::{SignedDuration, Timestamp, Version, names, pki::Pair};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::Value;

use crate::Upgrade;

const PORT: u16 = 2379;

pub async fn save(upgrade: &Upgrade, version: Version) -> Result<PathBuf> {
    let (http, directory) = (client(upgrade).await?, &upgrade.snapshot_dir);
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    let path = directory.join(format!(
        "{}-{version}-{}.db",
        upgrade.cluster.name_any(),
        Timestamp::now().strftime("%Y%m%dT%H%M%SZ")
    ));
    let pods = Api::<Pod>::namespaced(upgrade.workload.clone(), "kube-system");
    let mut failure = anyhow!("the cluster has no etcd pod");
    // An API server that has just been upgraded may take a moment to reach the kubelets.
    for attempt in 0..10 {
        tokio::time::sleep(Duration::from_secs(attempt)).await;
        let listed = pods.list(&ListParams::default().labels("component=etcd")).await;
        for pod in
            listed.map_err(|error| failure = anyhow!(error).context("cannot list etcd's pods")).into_iter().flatten()
        {
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            match download(&http, &pods, &pod.name_any(), file.as_file_mut()).await {
                Ok(()) => return Ok(file.persist(&path).map(|_| path)?),
                Err(error) => failure = error.context(pod.name_any()),
            }
        }
    }
    Err(failure)
}

async fn client(upgrade: &Upgrade) -> Result<reqwest::Client> {
    let name = names::ca_secret(&upgrade.cluster.name_any());
    let secret =
        Api::<Secret>::namespaced(upgrade.management.clone(), &upgrade.cluster.namespace().unwrap_or_default())
            .get(&name)
            .await?;
    let file = |key: &str| Some(String::from_utf8_lossy(&secret.data.as_ref()?.get(key)?.0).into_owned());
    let authority = file("etcd-ca.crt").zip(file("etcd-ca.key")).map(|(certificate, key)| Pair { certificate, key });
    let authority = authority.with_context(|| format!("Secret {name} lacks etcd's CA"))?;
    let own = authority.issue("drover-upgrader", "drover", Timestamp::now(), SignedDuration::from_hours(1))?;
    let builder = reqwest::Client::builder().no_proxy().read_timeout(Duration::from_secs(60)).pool_max_idle_per_host(0);
    let trusted = [reqwest::Certificate::from_pem(authority.certificate.as_bytes())?];
    Ok(builder
        .tls_certs_only(trusted)
        .identity(reqwest::Identity::from_pem((own.certificate + &own.key).as_bytes())?)
        .build()?)
}

async fn download(http: &reqwest::Client, pods: &Api<Pod>, pod: &str, file: &mut std::fs::File) -> Result<()> {
    let mut tunnel = pods.portforward(pod, &[PORT]).await?.take_stream(PORT).context("the port was not forwarded")?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("https://{}/v3/maintenance/snapshot", listener.local_addr()?);
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut listener.accept().await?.0, &mut tunnel).await });

    // One JSON object a line, each with a piece of the file. The last piece is the SHA-256 of the others.
    let mut answer = http.post(url).body("{}").send().await?.error_for_status()?;
    let (mut unread, mut hash, mut last) = (Vec::new(), Hash::new(&SHA256), Vec::new());
    while let Some(chunk) = answer.chunk().await? {
        unread.extend_from_slice(&chunk);
        while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            let line: Value = serde_json::from_slice(&unread.drain(..=end).collect::<Vec<_>>())?;
            hash.update(&last);
            last = STANDARD
                .decode(line["result"]["blob"].as_str().with_context(|| format!("etcd answered {}", line["error"]))?)?;
            file.write_all(&last)?;
        }
    }
    ensure!(hash.finish().as_ref() == last, "the snapshot does not match its checksum");
    Ok(file.sync_all()?)
}
