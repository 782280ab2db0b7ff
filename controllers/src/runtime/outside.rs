//! The clock, chance, and the ways into a workload cluster. In tests the simulation stands in for this file.

use std::time::Duration;

use drover_api::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, Config, api::AttachParams};
use tokio::io::AsyncReadExt;

pub fn now() -> Timestamp {
    Timestamp::now()
}

pub fn sleep(duration: Duration) -> impl Future<Output = ()> {
    tokio::time::sleep(duration)
}

/// A number from 0 to 1.
pub fn chance() -> f64 {
    rand::random()
}

pub fn connect(config: Config) -> kube::Result<Client> {
    crate::client(config)
}

/// Runs a command in a container. Returns whether it succeeded, its output, and its complaints.
pub async fn exec(
    pods: &Api<Pod>,
    pod: &str,
    container: &str,
    words: Vec<String>,
) -> kube::Result<(bool, String, String)> {
    let (mut output, mut complaints) = (String::new(), String::new());
    let mut process =
        pods.exec(pod, words, &AttachParams::default().container(container).stdout(true).stderr(true)).await?;
    let status = process.take_status();
    if let (Some(mut stdout), Some(mut stderr)) = (process.stdout(), process.stderr()) {
        tokio::try_join!(stdout.read_to_string(&mut output), stderr.read_to_string(&mut complaints))
            .map_err(kube::Error::ReadEvents)?;
    }
    let status = futures::future::OptionFuture::from(status).await.flatten().and_then(|status| status.status);
    Ok((status.as_deref() == Some("Success"), output, complaints))
}
