//! Reads the objects, and keeps only what the plan needs: of the Machines that are well, just their number.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use drover_api::{
    Cluster, Fingerprint, Machine, MachineDeployment, MachineSet, PoolSpec, READY, State, Timestamp, Truth,
    find_condition, keys, list,
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

use crate::{
    Options, Policy, manager,
    plan::{self, Symptom},
};

/// The Machines that are judged together: those of a deployment or a lone set, or a cluster's lone ones of one role.
pub struct Pool {
    /// The object that keeps the pool's streak of recreations. Lone Machines each keep their own.
    pub owner: Option<ObjectReference>,
    pub streak: Option<String>,
    /// Changes when the template does.
    pub template: String,
    pub policy: Policy,
    /// Why nothing may be repaired.
    pub hold: Option<String>,
    /// Says so if the cluster does not answer.
    pub unreachable: Option<String>,
    pub census: Arc<Census>,
    /// Since when the cluster has answered. No Machine is blamed for the time before.
    pub answers_since: Timestamp,
    pub size: usize,
    pub down: Vec<Machine>,
}

/// A cluster's Machines that have joined, across its pools.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub cluster: Count,
    pub zones: HashMap<String, Count>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub size: usize,
    pub down: usize,
}

impl Census {
    fn add(&mut self, machine: &Machine, is_down: bool) {
        let in_zone = zone(machine).map(|zone| self.zones.entry(zone.into()).or_default());
        for count in in_zone.into_iter().chain([&mut self.cluster]) {
            count.size += 1;
            count.down += usize::from(is_down);
        }
    }
}

pub fn zone(machine: &Machine) -> Option<&str> {
    machine.status.as_ref()?.applied.as_ref()?.failure_domain.as_deref()
}

async fn each<K>(client: &Client, options: &Options, field: &str, mut visit: impl FnMut(K)) -> Result<()>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let field_selector = options.cluster.as_ref().map(|name| format!("{field}={name}"));
    let filter = ListParams { field_selector, ..ListParams::default() };
    // Each request for a repair names the version of the Machine that was read, so an old one asks nothing.
    let filter = if K::kind(&()) == "Machine" { list::cached(filter) } else { filter };
    // One that cannot be read is the manager's to report, and is not repaired.
    let visit = |item: &str| {
        serde_json::from_str(item).into_iter().for_each(&mut visit);
        Ok(())
    };
    let url = K::url_path(&(), options.namespace.as_deref());
    let listed = list::each(&url, filter, |request| client.request_text(request), visit).await;
    listed.map(drop).with_context(|| format!("cannot list the {}s", K::kind(&())))
}

struct Surroundings {
    hold: Option<String>,
    unreachable: Option<String>,
    answers_since: Timestamp,
}

fn surroundings(cluster: &Cluster, has_manager: bool) -> Surroundings {
    let name = cluster.name_any();
    let ready = cluster
        .status
        .as_ref()
        .and_then(|status| find_condition(&status.conditions, READY))
        .filter(|ready| ready.status == Truth::True);
    let hold = match () {
        () if !has_manager => Some("the manager is not running, so the Machine's status may be stale".into()),
        () if cluster.is_paused() => Some(format!("Cluster {name} is paused")),
        () if cluster.metadata.deletion_timestamp.is_some() => Some(format!("Cluster {name} is being deleted")),
        () => None,
    };
    // Before its first answer, a first control plane Machine that never came up is what to repair.
    let is_silent = ready.is_none() && (cluster.record().initialized || cluster.spec.existing.is_some());
    Surroundings {
        hold,
        unreachable: is_silent.then(|| format!("Cluster {name} cannot be reached")),
        answers_since: ready.map(|ready| ready.last_transition_time.0).unwrap_or_default(),
    }
}

pub async fn pools(client: &Client, options: &Options, now: Timestamp) -> Result<Vec<Pool>> {
    let (mut clusters, mut deployments, mut sets) = (Vec::new(), Vec::new(), Vec::new());
    futures::future::try_join3(
        each(client, options, "metadata.name", |cluster: Cluster| clusters.push(cluster)),
        each(client, options, "spec.clusterName", |deployment: MachineDeployment| deployments.push(deployment)),
        each(client, options, "spec.clusterName", |set: MachineSet| sets.push(set)),
    )
    .await?;
    ensure!(
        options.cluster.is_none() || !clusters.is_empty(),
        "there is no Cluster {}; see `kubectl get clusters -A`",
        options.cluster.as_deref().unwrap_or_default()
    );
    let (mut places, mut managed) = (HashMap::new(), HashMap::new());
    for cluster in &clusters {
        let namespace = cluster.namespace().unwrap_or_default();
        if !managed.contains_key(&namespace) {
            managed.insert(namespace.clone(), manager(client, &namespace, now).await?.is_some());
        }
        places.insert((cluster.namespace(), cluster.name_any()), surroundings(cluster, managed[&namespace]));
    }
    let new_pool = |namespace: Option<String>, cluster: &str, policy: Policy| {
        let place = places.get(&(namespace, cluster.to_owned()));
        let hold = place.map_or_else(|| Some(format!("Cluster {cluster} does not exist")), |place| place.hold.clone());
        let answers_since = place.map(|place| place.answers_since).unwrap_or_default();
        Pool {
            owner: None,
            streak: None,
            template: String::new(),
            policy,
            hold,
            unreachable: place.and_then(|place| place.unreachable.clone()),
            census: Arc::default(),
            answers_since,
            size: 0,
            down: Vec::new(),
        }
    };
    let owned_pool = |owner: ObjectReference, meta: &kube::core::ObjectMeta, spec: &PoolSpec| {
        let pool = new_pool(meta.namespace.clone(), &spec.cluster_name, options.defaults.overridden(&spec.repair));
        let paused = keys::is_marked(meta, keys::PAUSED).then(|| {
            format!(
                "{} {} is paused",
                owner.kind.as_deref().unwrap_or_default(),
                meta.name.as_deref().unwrap_or_default()
            )
        });
        let (streak, template) = (
            keys::annotation(meta, keys::RECREATIONS).map(String::from),
            Fingerprint::of(&spec.template.spec).checksum(),
        );
        (
            (meta.namespace.clone(), meta.uid.clone().unwrap_or_default()),
            Pool {
                owner: Some(ObjectReference { resource_version: meta.resource_version.clone(), ..owner }),
                streak,
                template,
                hold: pool.hold.clone().or(paused),
                ..pool
            },
        )
    };
    let lone_sets = sets
        .iter()
        .filter(|set| keys::owner_uid(set.meta()).is_none())
        .map(|set| owned_pool(set.object_ref(&()), set.meta(), &set.spec.pool));
    let mut pools: BTreeMap<_, _> = deployments
        .iter()
        .map(|own| owned_pool(own.object_ref(&()), own.meta(), &own.spec.pool))
        .chain(lone_sets)
        .collect();
    let pool_of_set: HashMap<_, _> = sets
        .iter()
        .filter_map(|set| {
            Some((set.meta().uid.as_deref()?, keys::owner_uid(set.meta()).or(set.meta().uid.as_deref())?))
        })
        .collect();

    let mut censuses = HashMap::<_, Census>::new();
    let cluster_of = |machine: &Machine| (machine.namespace(), machine.spec.cluster_name.clone());
    let sort = |mut machine: Machine| {
        let pool = match keys::owner_uid(machine.meta()) {
            Some(set) => pool_of_set.get(set).and_then(|pool| pools.get_mut(&(machine.namespace(), pool.to_string()))),
            None => {
                let key =
                    (machine.namespace(), format!("{} {:?}", machine.spec.cluster_name, machine.spec.config.role));
                Some(pools.entry(key).or_insert_with(|| {
                    new_pool(machine.namespace(), &machine.spec.cluster_name, options.defaults.clone())
                }))
            }
        };
        let Some(pool) = pool.filter(|_| !machine.is_deleting()) else { return };
        pool.size += 1;
        let symptom = plan::symptom(&machine, pool, now);
        // Machines that never came up tell of their template, and not of an outage.
        if machine.state() == Some(State::Running) {
            censuses
                .entry(cluster_of(&machine))
                .or_default()
                .add(&machine, matches!(symptom, Some(Symptom::Unhealthy { .. })));
        }
        if symptom.is_some() {
            machine.metadata.managed_fields = None;
            pool.down.push(machine);
        }
    };
    each(client, options, "spec.clusterName", sort).await?;
    let censuses: HashMap<_, _> = censuses.into_iter().map(|(cluster, census)| (cluster, Arc::new(census))).collect();
    let with_census = |pool: Pool| {
        let census = censuses.get(&cluster_of(pool.down.first()?)).cloned().unwrap_or_default();
        Some(Pool { census, ..pool })
    };
    Ok(pools.into_values().filter_map(with_census).collect())
}
