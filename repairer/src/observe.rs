//! Reads the objects, and keeps only what the plan needs: of the Machines that are well, just their number.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use drover_api::{
    Cluster, Fingerprint, Machine, MachineDeployment, MachineSet, PoolSpec, READY, SignedDuration, Timestamp, Truth,
    find_condition, keys, list,
};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ObjectReference};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

use crate::{Options, Policy, plan};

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
    /// Since when the cluster has answered. No Machine is blamed for the time before.
    pub answers_since: Timestamp,
    pub size: usize,
    pub down: Vec<Machine>,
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

async fn has_manager(client: &Client, scope: Option<&str>, now: Timestamp) -> Result<bool> {
    // The manager's clock and ours may differ.
    const SLACK: SignedDuration = SignedDuration::from_secs(5);
    let (namespace, name) = keys::lease(scope);
    let lease = Api::<Lease>::namespaced(client.clone(), namespace)
        .get_opt(name)
        .await
        .context("cannot read the manager's Lease")?;
    let lapses = lease
        .and_then(|lease| lease.spec)
        .filter(|spec| spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()));
    let lapses = lapses
        .and_then(|spec| Some(spec.renew_time?.0 + SignedDuration::from_secs(spec.lease_duration_seconds?.into())));
    Ok(lapses.is_some_and(|lapses| now < lapses + SLACK))
}

struct Surroundings {
    hold: Option<String>,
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
        // Before its first answer, a first control plane Machine that never came up is what to repair.
        () if ready.is_none() && (cluster.record().initialized || cluster.spec.existing.is_some()) => {
            Some(format!("Cluster {name} cannot be reached"))
        }
        () => None,
    };
    Surroundings { hold, answers_since: ready.map(|ready| ready.last_transition_time.0).unwrap_or_default() }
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
            managed.insert(
                namespace.clone(),
                has_manager(client, Some(&namespace), now).await? || has_manager(client, None, now).await?,
            );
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
        if plan::symptom(&machine, pool, now).is_some() {
            machine.metadata.managed_fields = None;
            pool.down.push(machine);
        }
    };
    each(client, options, "spec.clusterName", sort).await?;
    Ok(pools.into_values().filter(|pool| !pool.down.is_empty()).collect())
}
