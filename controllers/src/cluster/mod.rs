//! The Cluster controller.

mod addons;
mod execute;
mod identity;
mod members;
mod named_secret;
mod plan;
mod preflight;
mod secrets;

use std::sync::Arc;

use drover_api::{Cluster, SignedDuration, State, Timestamp};
use execute::Executor;
pub use named_secret::{NamedSecret, release_unused};
use plan::{Observed, Step};
pub use secrets::Secrets;

use crate::{
    bootstrap::claim,
    context::Context,
    group,
    launch::Launch,
    runtime::{self, Backoff, Key, Next, Result, since},
    site::Site,
    workload::{Link, LinkTask},
};

#[derive(Default)]
pub struct Memory {
    /// Paces calls to the provider, however often the Cluster is woken. An edit of its spec ends the wait.
    retry: Backoff,
    generation: Option<i64>,
    has_infrastructure: bool,
    is_furnished: bool,
    api_servers: Option<Vec<String>>,
    pub is_cleared: bool,
    /// The write that makes the cluster initialized may be on its way, or may have landed unanswered.
    pub is_claiming: bool,
    kubeconfig_expires: Option<Timestamp>,
}

impl Memory {
    fn renewal(&self) -> Option<Timestamp> {
        self.kubeconfig_expires.map(|expires| expires - claim::ADMIN_VALIDITY / 2)
    }

    pub fn end_wait(&mut self) {
        self.retry = Backoff::default();
    }

    /// Makes the controller check the infrastructure, the kubeconfig and the addons again.
    pub fn refresh(&mut self) {
        (self.has_infrastructure, self.is_furnished, self.api_servers) = (false, false, None);
    }
}

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    cx.clusters.settle().await?;
    let Some((cluster, site)) = cx.cluster(&key) else {
        if cx.clusters.entry(&key).is_none() {
            cx.sites.lock().remove(&key);
        }
        return Ok(Next::default());
    };
    if !cluster.record().initialized && std::mem::take(&mut site.cluster.lock().is_claiming) {
        crate::wiring::wake_control_plane(&cx, &key);
    }
    let began = runtime::now();
    let seen = observe(&cx, &cluster, &site);
    let scan = since(began);
    if seen.view.existing || seen.view.initialized {
        site.link_task.lock().get_or_insert_with(|| LinkTask::start(cx.clone(), &site, &cluster));
    }
    let executor = Executor { cx: &cx, cluster: &cluster, site: &site };
    match plan::plan(&seen) {
        Step::Identify => executor.record(&identity::find_record(&cx, &cluster).await?).await?,
        Step::Record(record) => executor.record(&record).await?,
        Step::Preflight => return executor.paced("Preflight", executor.preflight()).await,
        Step::Provision => return executor.paced("Provisioning", executor.provision()).await,
        Step::SetApiServers(ids) => return executor.paced("Provisioning", executor.set_api_servers(ids)).await,
        Step::Furnish => return executor.paced("Addons", executor.furnish()).await,
        Step::Clear => return executor.clear().await,
        Step::Claim => return executor.claim().await,
        Step::DeleteMembers => members::Due::of(&cx, &key).delete(&cx).await?,
        Step::Dismantle => return executor.paced("Deleting", executor.dismantle()).await,
        Step::Report(verdict) => {
            executor.report(verdict).await?;
            // While Machines are being deleted, one of them may stall without anything else changing.
            let recheck = seen.view.deleting.then(|| runtime::now() + SignedDuration::from_secs(5));
            return Ok(Next::at(recheck.or(site.cluster.lock().renewal())).after_scan(scan));
        }
        Step::Rest => return Ok(Next::default()),
    }
    Ok(Next::now())
}

fn observe<'a>(cx: &Context, cluster: &'a Cluster, site: &Site) -> Observed<'a> {
    let view = site.view(cx, cluster);
    let mut record = cluster.record();
    if let Some(infrastructure) = site.infrastructure.lock().as_ref() {
        (record.provisioned, record.account) = (true, record.account.or(infrastructure.account.clone()));
    }
    let link = site.link();
    if let Some(workload) = link.workload().filter(|_| view.existing) {
        record.cluster_uid = record.cluster_uid.or(workload.uid.clone());
    }
    record.relisted = record.relisted.max(site.relist.lock().result.as_ref().map_or(0, |result| result.requests));
    let is_dead = |machine: &&Arc<drover_api::Machine>| {
        machine
            .vm_id()
            .is_some_and(|id| machine.state() == Some(State::Failed) || site.vms.lock().sighting(id).is_gone())
    };
    let dead_members = cx.machines.all_in(&group::control_plane(&site.key)).iter().filter(is_dead).count();
    let api_servers = api_servers(cx, site, view.initialized);
    let (has_infrastructure, is_furnished, is_served) = {
        let mut memory = site.cluster.lock();
        if std::mem::replace(&mut memory.generation, cluster.metadata.generation) != memory.generation {
            memory.end_wait();
            memory.refresh();
        }
        if memory.renewal().is_some_and(|due| runtime::now() >= due) {
            memory.has_infrastructure = false;
        }
        (memory.has_infrastructure, memory.is_furnished, memory.api_servers.as_ref() == Some(&api_servers))
    };
    Observed {
        cluster,
        record,
        has_infrastructure,
        is_furnished,
        api_servers: (!is_served && !view.existing).then_some(api_servers),
        reach: match link {
            Link::Connecting => None,
            Link::Up(_) => Some(Ok(())),
            Link::Down(outage) => Some(Err(outage)),
        },
        is_initializing: !view.initialized && init_launch(cx, &site.key).is_some(),
        dead_members,
        remains: if view.deleting { members::remains(cx, &site.key) } else { Default::default() },
        view,
    }
}

/// The VMs that belong behind the cluster's load balancers.
///
/// A VM that is behind GCE's balancer reaches only itself through it, so there a member is added once it has joined.
/// The first must be there at once, since it has only itself to reach.
fn api_servers(cx: &Context, site: &Site, initialized: bool) -> Vec<String> {
    let cluster = &site.key;
    let at_launch = site.infrastructure.lock().as_ref().is_some_and(|made| made.registers_at_launch);
    let launches = cx.launches.all_in(&group::cluster(cluster));
    let serves = |machine: &&Arc<drover_api::Machine>| {
        let is_first =
            launches.iter().any(|launch| launch.frozen.runs_init && launch.slot(&machine.incarnation()).is_some());
        match machine.state() {
            Some(State::Failed) => false,
            Some(State::Terminating) => initialized && machine.deletion_step() <= Some(drover_api::Step::Drain),
            Some(State::Pending) => at_launch || is_first || machine.node_name().is_some(),
            Some(State::Running) | None => true,
        }
    };
    cx.machines
        .all_in(&group::control_plane(cluster))
        .iter()
        .filter(serves)
        .filter_map(|machine| machine.vm_id().map(String::from))
        .collect()
}

/// The launch whose VM is running `kubeadm init`, unless its Machine is on its way out.
fn init_launch(cx: &Context, cluster: &Key) -> Option<Arc<Launch>> {
    cx.launches.all_in(&group::cluster(cluster)).into_iter().find(|launch| {
        let machine =
            launch.claimed().first().and_then(|member| cx.machines.get(&Key::beside(&launch.metadata, &member.name)));
        let stays = machine.is_some_and(|machine| !machine.is_deleting() && machine.state() != Some(State::Failed));
        launch.frozen.runs_init && launch.outcome.is_some() && stays
    })
}
