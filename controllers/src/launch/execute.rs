//! Stores, sends and retires launches.

use std::sync::Arc;

use drover_api::{Fingerprint, Machine, SignedDuration, Timestamp, keys, stored};
use drover_provider::{LaunchRequest, Offer, Placement, Vm};
use serde_json::json;

use super::{
    Frozen, Launch, Launcher, Member, Outcome, offers,
    plan::{self, Action},
    shape,
};
use crate::{
    bootstrap::{self, Boot, Mode, Token, claim, token::random_text},
    runtime::{self, Error, Key, Pace, Result, cloud},
    site::Cloud,
    vms::{self, Want},
    wiring,
};

const ROUND: SignedDuration = SignedDuration::from_millis(200);
const RETRY: Pace = Pace::millis(300, 60_000);
const COOL_DOWN: Pace = Pace::millis(10_000, 300_000);
/// Until then, a cloud may still be adding VMs to those that it lists for a launch.
const LAUNCH_ENDS_WITHIN: SignedDuration = SignedDuration::from_mins(15);

impl Launcher<'_> {
    pub async fn act(&self, action: Action) -> Result<()> {
        let (launch, result) = match action {
            Action::Store { machines, placement } => return self.store(&machines, placement).await,
            Action::End(launch, ids) => {
                self.end(&launch, ids);
                return Ok(());
            }
            Action::Send(launch) => (launch.clone(), async { self.send(&*self.secure(&launch).await?).await }.await),
            Action::LookFor(launch) => (launch.clone(), self.look_for(&launch).await),
            Action::ExtendToken(launch) => (launch.clone(), self.extend_token(&launch).await),
            Action::Retire(launch) => (launch.clone(), self.retire(&launch).await),
        };
        // A person must lift a refusal, so it goes on to the statuses.
        if result.as_ref().is_err_and(Error::is_refusal) {
            return result;
        }
        // Each launch backs off alone, so that one that keeps failing delays no other.
        self.progress(&launch, |progress| match &result {
            Ok(()) => progress.retry = Default::default(),
            Err(error) => {
                tracing::warn!(launch = launch.frozen.request.id, %error, "will try again");
                progress.retry.fail(runtime::now(), RETRY);
            }
        });
        Ok(())
    }

    fn progress<T>(&self, launch: &Launch, edit: impl FnOnce(&mut plan::Progress) -> T) -> T {
        edit(self.site.launcher.lock().progress.entry(launch.frozen.request.id.clone()).or_default())
    }

    async fn store(&self, machines: &[Arc<Machine>], placement: Placement) -> Result<()> {
        let members: Vec<_> = machines.iter().map(|machine| Member::of(machine)).collect();
        let first = &machines[0];
        let offer = offers::pinned(self.cx, self.cluster, self.site, first, placement.vm_type.clone()).await;
        let frozen = match offer.and_then(|offer| self.freeze(first, members.clone(), placement, offer)) {
            Err(Error::Provider(error)) if error.code.is_permanent() => {
                self.reject(&members, &error);
                return Ok(());
            }
            Err(Error::Provider(error)) => {
                let (shape, mut memory) = (shape(&first.spec.config), self.site.launcher.lock());
                let backoff = memory.lookups.entry(shape.clone()).or_default();
                backoff.fail(runtime::now(), RETRY);
                let worth_telling = !error.code.is_transient() || backoff.failures > 4;
                drop(memory);
                if worth_telling {
                    self.tell(&shape, &error);
                }
                return Ok(());
            }
            other => other?,
        };
        let secret = frozen.secret(&self.cluster.metadata, &self.cluster.record().id);
        self.site.launcher.lock().next_round = runtime::now() + ROUND;
        self.cx.launches.create(&secret.metadata, &secret).await?;
        self.site.launcher.lock().progress.entry(frozen.request.id).or_default().unsent = true;
        Ok(())
    }

    fn freeze(&self, first: &Machine, members: Vec<Member>, placement: Placement, offer: Offer) -> Result<Frozen> {
        let (config, token) = (&first.spec.config, Token::generate());
        let infrastructure = self.site.infrastructure.lock().clone().unwrap_or_default();
        let workload = self.site.link().workload();
        let certificate_key = first.is_control_plane().then(claim::generate_certificate_key);
        let runs_init = first.is_control_plane() && !self.view.initialized;
        let (mode, kubeadm_version) = match (certificate_key.as_deref(), &infrastructure.endpoint, &workload) {
            (Some(certificate_key), Some(endpoint), _) if runs_init => {
                (Mode::Init { cluster: self.site.key.name(), endpoint, certificate_key }, config.version)
            }
            (certificate_key, _, Some(workload)) => {
                let kubeadm_version = if first.is_control_plane() { config.version } else { workload.version };
                (Mode::Join { server: &workload.join, certificate_key }, kubeadm_version)
            }
            _ => return Err(Error::silent_cluster()),
        };
        let request = LaunchRequest {
            id: random_text(16),
            count: members.len(),
            role: config.role,
            version: config.version,
            kubeadm_version,
            placement: Placement { vm_type: Some(offer.vm_type), ..placement.clone() },
            image_id: offer.image_id,
            vm: config.vm.clone(),
            user_data: bootstrap::user_data(&Boot {
                cluster: &self.cluster.spec,
                config,
                made: &infrastructure,
                programs: &self.cx.programs,
                kubeadm_version,
                token: &token,
                mode,
            })?,
        };
        Ok(Frozen {
            request,
            members,
            shape: shape(config),
            applied: Fingerprint::of(config),
            token,
            certificate_key,
            runs_init,
            kubeadm: config.bootstrap.kubeadm.clone(),
            choice: placement,
            reports_boot: !config.bootstrap.post_commands.is_empty(),
        })
    }

    /// A write that lets a deleted launch go may still be on its way. This makes it stale before any VM is asked for.
    async fn secure(&self, launch: &Arc<Launch>) -> Result<Arc<Launch>> {
        let meta = &launch.metadata;
        if meta.deletion_timestamp.is_none() {
            return Ok(launch.clone());
        }
        self.cx
            .launches
            .patch(meta, json!({"metadata": {"annotations": {keys::RESENT: meta.resource_version}}}))
            .await?;
        self.cx.launches.get(&Key::of(meta)).ok_or_else(|| Error::Unanswered("the launch has gone".into()))
    }

    async fn send(&self, launch: &Launch) -> Result<()> {
        let (request, now) = (&launch.frozen.request, runtime::now());
        let (unsent, extended) = self.progress(launch, |progress| (progress.unsent, progress.token_extended));
        let mut listed_by_now = false;
        let call = async {
            if !launch.frozen.runs_init && now > extended + bootstrap::token::LIFETIME / 3 {
                // A launch that may have VMs must be settled even if they cannot join.
                if let (Err(error), true) = (self.extend_token(launch).await, unsent) {
                    return Err(drover_provider::Error::unavailable(format!(
                        "cannot give the cluster a join token: {error}"
                    )));
                }
            }
            let account = Cloud::of(self.cx, self.cluster, self.site).await?;
            let mut found = Vec::new();
            if !unsent {
                // A cloud may forget an idempotency key, but not a tag.
                (found, listed_by_now) = self.list(&account, launch, now).await?;
                let has_ended = listed_by_now && now > launch.created() + LAUNCH_ENDS_WITHIN;
                if found.len() >= request.count || (has_ended && !found.is_empty()) {
                    return Ok(found);
                }
            }
            self.progress(launch, |progress| progress.unsent = false);
            let answer = cloud("launch", account.provider.launch(&account.cluster, request)).await;
            if answer.as_ref().err().is_none_or(|error| error.code == drover_api::ErrorCode::Unavailable) {
                self.progress(launch, |progress| progress.in_doubt_since = Some(runtime::now()));
            }
            match answer {
                // Some VMs exist, so this is no refusal of the launch.
                Err(error) if !found.is_empty() => Err(drover_provider::Error::unavailable(error.message)),
                answer => answer,
            }
        };
        let empty = || drover_provider::Error::unavailable("the provider launched no VM and gave no reason");
        match call.await.and_then(|vms| Outcome::of(vms, runtime::now()).ok_or_else(empty)) {
            Ok(outcome) => {
                tracing::info!(launch = request.id, vms = outcome.vms.len(), "launched");
                if let Some(refusals) = self.site.launcher.lock().refusals.get_mut(&launch.frozen.shape) {
                    refusals.last = None;
                    refusals.cooling.remove(&launch.frozen.choice);
                }
                self.note(launch, &outcome).await
            }
            Err(error) => self.failed(launch, error, unsent, listed_by_now).await,
        }
    }

    /// The VMs that have the launch's tag, and whether any that it made would be listed by now.
    async fn list(&self, account: &Cloud, launch: &Launch, now: Timestamp) -> drover_provider::Result<(Vec<Vm>, bool)> {
        let found = cloud("list", account.provider.list(&account.cluster, Some(&launch.frozen.request.id))).await?;
        let in_doubt_since = self.progress(launch, |progress| *progress.in_doubt_since.get_or_insert(now));
        Ok((found, now > in_doubt_since + account.provider.listing_lag()))
    }

    async fn look_for(&self, launch: &Launch) -> Result<()> {
        let now = runtime::now();
        let (found, listed_by_now) =
            self.list(&Cloud::of(self.cx, self.cluster, self.site).await?, launch, now).await?;
        if found.len() < launch.frozen.request.count && !listed_by_now {
            return Err(Error::Unanswered("the cloud may yet list VMs of this launch".into()));
        }
        match Outcome::of(found, now) {
            Some(outcome) => self.note(launch, &outcome).await,
            None => self.retire(launch).await,
        }
    }

    async fn note(&self, launch: &Launch, outcome: &Outcome) -> Result<()> {
        let note = json!({"metadata": {"annotations": {keys::LAUNCHED: stored::write(outcome)}}});
        self.cx.launches.patch(&launch.metadata, note).await
    }

    async fn failed(
        &self,
        launch: &Launch,
        error: drover_provider::Error,
        unsent: bool,
        listed_by_now: bool,
    ) -> Result<()> {
        let is_final = plan::is_final_refusal(error.code, unsent, listed_by_now);
        if unsent && error.code != drover_api::ErrorCode::Unavailable {
            self.progress(launch, |progress| progress.unsent = true);
        }
        if is_final && error.code.is_permanent() {
            self.reject(&launch.frozen.members, &error);
        } else {
            if is_final {
                let mut memory = self.site.launcher.lock();
                let cooling = &mut memory.refusals.entry(launch.frozen.shape.clone()).or_default().cooling;
                cooling.entry(launch.frozen.choice.clone()).or_default().fail(runtime::now(), COOL_DOWN);
            }
            // One lost or throttled call is not worth a write to every Machine.
            if !error.code.is_transient() || runtime::now() > launch.created() + SignedDuration::from_secs(5) {
                self.tell(&launch.frozen.shape, &error);
            }
        }
        if !is_final {
            return Err(error.into());
        }
        tracing::warn!(launch = launch.frozen.request.id, %error, "the launch was refused");
        self.retire(launch).await
    }

    /// Has the waiting Machines of a shape report an error.
    fn tell(&self, shape: &str, error: &drover_provider::Error) {
        let last = self.site.launcher.lock().refusals.entry(shape.into()).or_default().last.replace(error.clone());
        if last.is_none_or(|last| last.code != error.code) {
            wiring::wake_unbound(self.cx, &self.site.key);
        }
    }

    fn reject(&self, members: &[Member], error: &drover_provider::Error) {
        self.site
            .launcher
            .lock()
            .rejected
            .extend(members.iter().map(|member| (member.incarnation.clone(), error.clone())));
        wiring::wake_unbound(self.cx, &self.site.key);
    }

    async fn extend_token(&self, launch: &Launch) -> Result<()> {
        let (workload, now) = (self.site.link().workload().ok_or_else(Error::silent_cluster)?, runtime::now());
        if let Some(key) = &launch.frozen.certificate_key {
            let made = self.site.infrastructure.lock().clone().ok_or_else(Error::silent_cluster)?;
            let (settings, version) = (&launch.frozen.kubeadm, Some(launch.frozen.request.version));
            crate::control_plane::settings::store(&workload.client, &self.cluster.spec, &made, settings, version)
                .await?;
            claim::upload(
                &workload.client,
                &crate::cluster::Secrets::of(self.cx, self.cluster).authorities().await?,
                key,
            )
            .await?;
        }
        launch.frozen.token.extend(&workload.client, launch.frozen.request.role, now).await?;
        self.progress(launch, |progress| progress.token_extended = now);
        Ok(())
    }

    fn end(&self, launch: &Launch, ids: Vec<String>) {
        let launched_at = launch.outcome.as_ref().map(|outcome| outcome.launched_at).unwrap_or_default();
        for id in ids {
            // A Machine that was deleted and created again may have brought its VM back with it.
            if self.cx.is_recorded(&self.site.key, &id) || self.site.vms.lock().sighting(&id).is_gone() {
                self.progress(launch, |progress| progress.ended.insert(id));
                self.cx.queues.launch.wake(&self.site.key);
            } else {
                vms::ask(self.cx, self.site, &id, Want::Terminate, launched_at);
            }
        }
    }

    async fn retire(&self, launch: &Launch) -> Result<()> {
        let revoke = async {
            let workload = self.site.link().workload().ok_or_else(Error::silent_cluster)?;
            if launch.frozen.certificate_key.is_some() {
                claim::delete_upload(&workload.client).await?;
            }
            launch.frozen.token.revoke(&workload.client).await
        };
        // A token that no VM was given, or whose cluster is going or never came, can be left to lapse.
        let must_revoke = launch.outcome.is_some() && self.view.initialized && !self.view.deleting;
        revoke.await.or_else(|error| if must_revoke { Err(error) } else { Ok(()) })?;

        super::delete(self.cx, &launch.metadata).await
    }
}
