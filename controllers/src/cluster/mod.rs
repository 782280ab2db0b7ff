//! The Cluster controller.

mod members;
mod plan;
mod secrets;

use std::{sync::Arc, time::Instant};

use drover_api::{
    Cluster, ClusterRecord, ClusterStatus, ErrorCode, SignedDuration, Timestamp, Verdict, keys, names, to_json,
};
use drover_provider::VmState;
use plan::{Observed, Step};
use secrets::Secrets;
use serde_json::json;

use crate::{
    bootstrap::claim,
    context::{Context, group},
    launch::Launch,
    runtime::{Backoff, Error, Key, Next, Pace, Result, cloud, finalizers},
    site::{Cloud, Site},
    workload::{Link, LinkTask},
};

#[derive(Default)]
pub struct Memory {
    /// Paces calls to the provider, however often the Cluster is woken. An edit of its spec ends the wait.
    retry: Backoff,
    generation: Option<i64>,
    holds_kubeconfig: bool,
}

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some((cluster, site)) = cx.cluster(&key) else {
        if cx.clusters.entry(&key).is_none() {
            cx.sites.lock().remove(&key);
        }
        return Ok(Next::default());
    };
    let began = Instant::now();
    let seen = observe(&cx, &cluster, &site);
    let scan = began.elapsed();
    if seen.view.existing || seen.view.initialized {
        site.link_task.lock().get_or_insert_with(|| LinkTask::start(cx.clone(), &site, cluster.kubeconfig_secret()));
    }
    let executor = Executor { cx: &cx, cluster: &cluster, site: &site };
    match plan::plan(&seen) {
        Step::Record(record) => executor.record(&record).await?,
        Step::Provision => return executor.paced("Provisioning", executor.provision()).await,
        Step::Claim => return executor.claim().await,
        Step::DeleteMembers => members::Due::of(&cx, &key).delete(&cx).await?,
        Step::Dismantle => return executor.paced("Deleting", executor.dismantle()).await,
        Step::Report(verdict) => {
            if verdict == Verdict::ready() && !site.cluster.lock().holds_kubeconfig {
                Secrets::of(&cx, &cluster).hold_borrowed(true).await?;
                site.cluster.lock().holds_kubeconfig = true;
            }
            executor.report(verdict).await?;
            // While Machines are being deleted, one of them may stall without anything else changing.
            let recheck = seen.view.deleting.then(|| Timestamp::now() + SignedDuration::from_secs(5));
            return Ok(Next::at(recheck).after_scan(scan));
        }
        Step::Rest => return Ok(Next::default()),
    }
    Ok(Next::now())
}

fn observe<'a>(cx: &Context, cluster: &'a Cluster, site: &Site) -> Observed<'a> {
    let view = site.view(cx, cluster);
    Observed {
        cluster,
        has_infrastructure: site.infrastructure.lock().is_some(),
        reach: match site.link() {
            Link::Connecting => None,
            Link::Up(_) => Some(Ok(())),
            Link::Down(outage) => Some(Err(outage)),
        },
        is_initializing: !view.initialized && init_launch(cx, &site.key).is_some(),
        remains: if view.deleting { members::remains(cx, &site.key) } else { Default::default() },
        view,
    }
}

/// The launch whose VM is running `kubeadm init`, unless its Machine is on its way out.
fn init_launch(cx: &Context, cluster: &Key) -> Option<Arc<Launch>> {
    cx.launches.all_in(&group::cluster(cluster)).into_iter().find(|launch| {
        let machine =
            launch.claimed().first().and_then(|member| cx.machines.get(&Key::beside(&launch.metadata, &member.name)));
        let stays =
            machine.is_some_and(|machine| !machine.is_deleting() && machine.state() != Some(drover_api::State::Failed));
        launch.frozen.certificate_key.is_some() && launch.outcome.is_some() && stays
    })
}

struct Executor<'a> {
    cx: &'a Context,
    cluster: &'a Cluster,
    site: &'a Site,
}

impl Executor<'_> {
    async fn record(&self, record: &ClusterRecord) -> Result<()> {
        let meta = &self.cluster.metadata;
        let annotations = json!({keys::RECORD: to_json(record).to_string()});
        self.cx.clusters.patch(meta, json!({"metadata": {"annotations": annotations, "finalizers": finalizers(meta, keys::FINALIZER, true)}})).await
    }

    /// Runs a step that calls the provider, backs off if it fails, and reports why.
    async fn paced(&self, reason: &str, step: impl Future<Output = Result<()>>) -> Result<Next> {
        let retry = {
            let mut memory = self.site.cluster.lock();
            if std::mem::replace(&mut memory.generation, self.cluster.metadata.generation) != memory.generation {
                memory.retry = Backoff::default();
            }
            memory.retry
        };
        if !retry.is_due(Timestamp::now()) {
            return Ok(Next::at(retry.until));
        }
        let Err(error) = step.await else {
            self.site.cluster.lock().retry = Backoff::default();
            return Ok(Next::now());
        };
        let verdict = match &error {
            Error::Provider(error) if !error.code.is_transient() => {
                Verdict::stalled(error.code.to_string(), &error.message)
            }
            Error::Provider(error) => Verdict::working(reason, &error.message),
            Error::Invalid(why) => Verdict::stalled("Conflict", why),
            Error::Refused(_) | Error::Unanswered(_) => return Err(error),
        };
        tracing::warn!(%error, "will try again");
        let pace = if verdict.reason == reason { Pace::millis(250, 15_000) } else { Pace::millis(2_000, 60_000) };
        self.site.cluster.lock().retry.fail(Timestamp::now(), pace);
        let answers = self.site.link().workload().is_some() && self.cluster.metadata.deletion_timestamp.is_none();
        self.report(verdict.with_ready(answers)).await?;
        Ok(Next::now())
    }

    async fn provision(&self) -> Result<()> {
        if !self.cluster.record().initialized {
            Secrets::of(self.cx, self.cluster).check_free().await?;
        }
        let Cloud { provider, cluster } = Cloud::of(self.cx, self.cluster).await?;
        let infrastructure = cloud(provider.ensure_infrastructure(&cluster)).await?;
        *self.site.infrastructure.lock() = Some(Arc::new(infrastructure));
        self.cx.queues.launch.wake(&self.site.key);
        Ok(())
    }

    async fn claim(&self) -> Result<Next> {
        let (name, now) = (self.site.key.name(), Timestamp::now());
        let endpoint = self.site.infrastructure.lock().as_ref().and_then(|made| made.endpoint.clone());
        let (Some(launch), Some(endpoint)) = (init_launch(self.cx, &self.site.key), endpoint) else {
            return Ok(Next::default());
        };
        let (url, frozen) = (format!("https://{}", endpoint.for_clients), &launch.frozen);
        let authorities =
            match claim::fetch_authorities(&url, &frozen.token, frozen.certificate_key.as_deref().unwrap_or_default())
                .await
            {
                Ok(authorities) => authorities,
                Err(error) => {
                    tracing::debug!(%error, "the new control plane is not ready");
                    let why = format!(
                        "waiting for Machine {} to finish kubeadm init and answer at {url}",
                        frozen.members[0].name
                    );
                    self.report(Verdict::working("WaitingForControlPlane", why)).await?;
                    let wait = (now.duration_since(launch.created()) / 60)
                        .clamp(SignedDuration::from_millis(250), SignedDuration::from_secs(15));
                    return Ok(Next::at(Timestamp::now() + wait));
                }
            };
        let secrets = Secrets::of(self.cx, self.cluster);
        let kubeconfig = claim::admin_kubeconfig(name, &url, &authorities, now)?;
        secrets.check_free().await?;
        secrets.store(&names::ca_secret(name), &authorities).await?;
        secrets.store(&names::kubeconfig_secret(name), &[(keys::KUBECONFIG_KEY.into(), kubeconfig)].into()).await?;
        // If the Machine was deleted meanwhile, its VM is being ended and the next one must run `kubeadm init`.
        if init_launch(self.cx, &self.site.key).is_some_and(|still| still.frozen.request.id == frozen.request.id) {
            self.record(&ClusterRecord { initialized: true, ..self.cluster.record() }).await?;
            tracing::info!("the control plane is up");
        }
        Ok(Next::now())
    }

    async fn dismantle(&self) -> Result<()> {
        let clear = async {
            let Cloud { provider, cluster } = Cloud::of(self.cx, self.cluster).await?;
            let alive = |vms: Vec<drover_provider::Vm>| -> Vec<_> {
                vms.into_iter().filter(|vm| vm.state != VmState::Terminated).map(|vm| vm.provider_id).collect()
            };
            let strays = alive(provider.list(&cluster, None).await?);
            if !strays.is_empty() && !alive(provider.terminate(&cluster, &strays).await?).is_empty() {
                return Err(drover_provider::Error::unavailable("waiting for VMs that had no Machine to end"));
            }
            provider.delete_infrastructure(&cluster).await
        };
        match cloud(clear).await {
            // Credentials that never worked made nothing.
            Err(error)
                if !self.cluster.record().provisioned
                    && (error.code == ErrorCode::Unauthorized || error.code.is_permanent()) => {}
            other => other?,
        }
        let secrets = Secrets::of(self.cx, self.cluster);
        secrets.delete_own().await?;
        secrets.hold_borrowed(false).await?;
        self.cx.clusters.release(&self.cluster.metadata).await?;
        tracing::info!("the cluster is gone");
        Ok(())
    }

    async fn report(&self, verdict: Verdict) -> Result<()> {
        let (meta, record) = (&self.cluster.metadata, self.cluster.record());
        let before = self.cluster.status.clone().unwrap_or_default();
        let workload = self.site.link().workload();
        let status = ClusterStatus {
            id: Some(record.id),
            provisioned: record.provisioned,
            initialized: record.initialized,
            endpoint: workload.as_ref().map(|workload| workload.url.clone()).or(before.endpoint.clone()),
            version: workload.map(|workload| workload.version).or(before.version),
            conditions: verdict.conditions(&before.conditions, meta.generation, Timestamp::now()),
            observed_generation: meta.generation,
        };
        if status == before { Ok(()) } else { self.cx.clusters.set_status(meta, &status).await }
    }
}
