//! Carries out the steps of a Cluster's plan.

use std::sync::Arc;

use drover_api::{Cluster, ClusterRecord, ClusterStatus, ErrorCode, SignedDuration, Verdict, keys, names, stored};
use drover_provider::VmState;
use serde_json::json;

use super::{Secrets, addons, init_launch};
use crate::{
    bootstrap::claim,
    context::Context,
    runtime::{self, Backoff, Error, Next, Pace, Result, api, cloud, finalizers},
    site::{Cloud, Site},
    workload::{Link, leftovers},
};

/// How long a cluster's own controllers get to delete their load balancers.
const CLEAR_WITHIN: SignedDuration = SignedDuration::from_mins(10);

pub struct Executor<'a> {
    pub cx: &'a Context,
    pub cluster: &'a Cluster,
    pub site: &'a Site,
}

impl Executor<'_> {
    pub async fn record(&self, record: &ClusterRecord) -> Result<()> {
        let meta = &self.cluster.metadata;
        let annotations = json!({keys::RECORD: stored::write(record)});
        self.cx.clusters.patch(meta, json!({"metadata": {"annotations": annotations, "finalizers": finalizers(meta, keys::FINALIZER, true)}})).await
    }

    /// Runs a step that calls the provider, backs off if it fails, and reports why.
    pub async fn paced(&self, reason: &str, step: impl Future<Output = Result<()>>) -> Result<Next> {
        let retry = self.site.cluster.lock().retry;
        if !retry.is_due(runtime::now()) {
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
            Error::Invalid(why) => Verdict::stalled(format!("{reason}Failed"), why),
            Error::Refused(_) | Error::Unanswered(_) => return Err(error),
        };
        tracing::warn!(%error, "will try again");
        let pace = if verdict.reason == reason { Pace::millis(250, 15_000) } else { Pace::millis(2_000, 60_000) };
        self.site.cluster.lock().retry.fail(runtime::now(), pace);
        let answers = self.site.link().workload().is_some() && self.cluster.metadata.deletion_timestamp.is_none();
        // A cloud words the same error anew each time.
        let said = self.cluster.verdict();
        let is_clouds = matches!(error, Error::Provider(_));
        let is_repeat =
            |said: &Verdict| is_clouds && said.reason == verdict.reason && self.site.cluster.lock().retry.failures > 6;
        self.report(said.filter(is_repeat).unwrap_or(verdict).with_ready(answers)).await?;
        Ok(Next::now())
    }

    pub async fn preflight(&self) -> Result<()> {
        let Cloud { provider, cluster } = Cloud::of(self.cx, self.cluster, self.site).await?;
        cloud("list", provider.list(&cluster, None)).await?;
        let is_skipped = keys::annotation(&self.cluster.metadata, keys::SKIP_PREFLIGHT).is_some();
        if let Some(checks) = provider.preflight().filter(|_| !is_skipped) {
            super::preflight::check(self.cx, self.cluster, checks).await?;
        }
        self.record(&ClusterRecord { begun: true, ..self.cluster.record() }).await
    }

    pub async fn provision(&self) -> Result<()> {
        Secrets::of(self.cx, self.cluster).check_free().await?;
        let Cloud { provider, cluster } = Cloud::of(self.cx, self.cluster, self.site).await?;
        Secrets::of(self.cx, self.cluster).hold_borrowed(true).await?;
        let infrastructure = cloud("ensure_infrastructure", provider.ensure_infrastructure(&cluster)).await?;
        let url = infrastructure.endpoint.as_ref().map(|endpoint| format!("https://{}", endpoint.for_clients));
        *self.site.infrastructure.lock() = Some(Arc::new(infrastructure));
        // This needs no link, so it also mends a kubeconfig that expired while no manager ran.
        if let Some(url) = url.filter(|_| self.cluster.record().initialized) {
            let expires = Secrets::of(self.cx, self.cluster).renew_kubeconfig(&url, runtime::now()).await?;
            let before = std::mem::replace(&mut self.site.cluster.lock().kubeconfig_expires, expires);
            if before.is_some() && before != expires {
                self.site.reconnect(self.cx);
            }
        }
        self.site.cluster.lock().has_infrastructure = true;
        self.cx.queues.launch.wake(&self.site.key);
        Ok(())
    }

    pub async fn set_api_servers(&self, ids: Vec<String>) -> Result<()> {
        let Cloud { provider, cluster } = Cloud::of(self.cx, self.cluster, self.site).await?;
        // Anyone can write any id into a Machine, and the provider describes only this cluster's.
        let described =
            if ids.is_empty() { Vec::new() } else { cloud("describe", provider.describe(&cluster, &ids)).await? };
        let own: Vec<_> = described.into_iter().map(|vm| vm.provider_id).collect();
        cloud("set_api_servers", provider.set_api_servers(&cluster, &own)).await?;
        if own.len() < ids.len() {
            return Err(
                drover_provider::Error::unavailable("waiting for the cloud to list the control plane's VMs").into()
            );
        }
        self.site.cluster.lock().api_servers = Some(ids);
        Ok(())
    }

    pub async fn furnish(&self) -> Result<()> {
        let Some(workload) = self.site.link().workload() else { return Ok(()) };
        // The kubeconfig may not have existed when the cluster was provisioned.
        Secrets::of(self.cx, self.cluster).hold_borrowed(true).await?;
        let (manifests, record) = (addons::Manifests::read(self.cx, self.cluster).await?, self.cluster.record());
        let addons = manifests.digest(&record.id);
        if addons != record.addons {
            manifests.apply(&workload.client).await?;
        }
        let hosts_manager = self.is_stored_in(&workload.client).await?;
        let now = ClusterRecord { addons, hosts_manager, ..record.clone() };
        if now != record {
            self.record(&now).await?;
        }
        self.site.cluster.lock().is_furnished = true;
        Ok(())
    }

    /// Deleting such a cluster would end its manager halfway. An `existing` one keeps its control plane.
    async fn is_stored_in(&self, workload: &kube::Client) -> Result<bool> {
        if self.cluster.spec.existing.is_some() {
            return Ok(false);
        }
        let clusters = kube::Api::<Cluster>::namespaced(workload.clone(), self.site.key.namespace());
        let found = crate::runtime::api_opt(clusters.get_metadata(self.site.key.name())).await?;
        Ok(found.is_some_and(|found| found.metadata.uid == self.cluster.metadata.uid))
    }

    pub async fn clear(&self) -> Result<Next> {
        let (link, now) = (self.site.link(), runtime::now());
        let is_late =
            self.cluster.metadata.deletion_timestamp.as_ref().is_some_and(|asked| now > asked.0 + CLEAR_WITHIN);
        match &link {
            Link::Connecting => return Ok(Next::default()),
            Link::Down(_) => {
                tracing::warn!("the cluster does not answer; any load balancers of its Services stay in the cloud")
            }
            Link::Up(workload) => {
                let services = match api(leftovers::delete_load_balancers(&workload.client)).await {
                    Err(error) if is_late => vec![format!("unknown: {error}")],
                    answer => answer?,
                };
                if let Some(first) = services.first().filter(|_| !is_late) {
                    self.report(Verdict::working(
                        "Deleting",
                        format!("waiting for the load balancer of Service {first} to be deleted"),
                    ))
                    .await?;
                    return Ok(Next::at(now + SignedDuration::from_secs(1)));
                }
                let volumes = api(leftovers::volumes(&workload.client))
                    .await
                    .unwrap_or_else(|error| vec![format!("unknown: {error}")]);
                if !(volumes.is_empty() && services.is_empty()) {
                    tracing::warn!(?volumes, ?services, "these stay in the cloud");
                }
            }
        }
        self.site.cluster.lock().is_cleared = true;
        crate::wiring::wake_cluster(self.cx, &self.site.key);
        Ok(Next::now())
    }

    pub async fn claim(&self) -> Result<Next> {
        let (name, now) = (self.site.key.name(), runtime::now());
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
                    return Ok(Next::at(runtime::now() + wait));
                }
            };
        let secrets = Secrets::of(self.cx, self.cluster);
        // Each try gives the same dates, so it does not matter which one is stored last.
        let kubeconfig = claim::admin_kubeconfig(name, &url, &authorities, launch.created())?;
        let expires = claim::expiry(&kubeconfig);
        secrets.check_free().await?;
        secrets.store(&names::ca_secret(name), &authorities).await?;
        secrets.store(&names::kubeconfig_secret(name), &[(keys::KUBECONFIG_KEY.into(), kubeconfig)].into()).await?;
        self.site.cluster.lock().kubeconfig_expires = expires;
        self.site.cluster.lock().is_claiming = true;
        // If the Machine was deleted meanwhile, its VM is being ended and the next one must run `kubeadm init`.
        if init_launch(self.cx, &self.site.key).is_some_and(|still| still.frozen.request.id == frozen.request.id) {
            self.record(&ClusterRecord { initialized: true, ..self.cluster.record() }).await?;
            tracing::info!("the control plane is up");
        }
        Ok(Next::now())
    }

    pub async fn dismantle(&self) -> Result<()> {
        let clear = async {
            let Cloud { provider, cluster } = Cloud::of(self.cx, self.cluster, self.site).await?;
            let alive = |vms: Vec<drover_provider::Vm>| -> Vec<_> {
                vms.into_iter().filter(|vm| vm.state != VmState::Terminated).map(|vm| vm.provider_id).collect()
            };
            let strays = alive(provider.list(&cluster, None).await?);
            if !strays.is_empty() && !alive(provider.terminate(&cluster, &strays).await?).is_empty() {
                return Err(drover_provider::Error::unavailable("waiting for VMs that had no Machine to end"));
            }
            provider.delete_infrastructure(&cluster).await
        };
        let ClusterRecord { begun, provisioned, .. } = self.cluster.record();
        match cloud("dismantle", clear).await {
            // Credentials that never worked made nothing, and nor did a spec that names no real place.
            Err(error)
                if !provisioned && (error.code.is_permanent() || (error.code == ErrorCode::Unauthorized && !begun)) => {
            }
            other => other?,
        }
        let secrets = Secrets::of(self.cx, self.cluster);
        secrets.delete_own().await?;
        secrets.hold_borrowed(false).await?;
        crate::finalizers::release(&self.cx.clusters, &self.cluster.metadata).await?;
        tracing::info!("the cluster is gone");
        Ok(())
    }

    pub async fn report(&self, verdict: Verdict) -> Result<()> {
        let (meta, record) = (&self.cluster.metadata, self.cluster.record());
        let verdict = self.cx.failures.overlay::<Cluster>(&self.site.key, verdict);
        let before = self.cluster.status.clone().unwrap_or_default();
        let workload = self.site.link().workload();
        let status = ClusterStatus {
            id: self.cluster.known_record().map(|known| known.id),
            cluster_uid: record.cluster_uid,
            account: record.account,
            hosts_manager: record.hosts_manager,
            provisioned: record.provisioned,
            initialized: record.initialized,
            endpoint: workload.as_ref().map(|workload| workload.url.clone()).or(before.endpoint.clone()),
            version: workload.map(|workload| workload.version).or(before.version),
            relist: self
                .site
                .relist
                .lock()
                .result
                .clone()
                .filter(|result| before.relist.is_some() || *result != Default::default())
                .or(before.relist.clone()),
            kubeconfig_expires: self
                .site
                .cluster
                .lock()
                .kubeconfig_expires
                .map(drover_api::api_time)
                .or(before.kubeconfig_expires.clone()),
            conditions: verdict.conditions(&before.conditions, meta.generation, runtime::now()),
            observed_generation: meta.generation,
        };
        if status == before { Ok(()) } else { self.cx.clusters.set_status(meta, &status).await }
    }
}
