//! `drover create cluster`.

mod objects;
mod submit;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use drover_api::{Activity, Condition, ProviderChoice, Span, Truth, Version, keys};
use drover_embedded::{fetch::Cache, plane::Plane};
use drover_provider_local::dist;
use kube::ResourceExt;
use objects::Blueprint;
use serde_json::json;
use submit::Submitted;

use crate::{
    cli::{CreateOptions, Target},
    embedded,
    family::current_verdict,
    local_host,
    management::{Management, plain},
    manifest,
    terminal::{self, Progress},
};

pub async fn run(target: &Target, options: CreateOptions) -> Result<()> {
    let files = options.files;
    let mut blueprint = match &options.name {
        Some(name) => Blueprint::from_flags(name, &options.shape)?,
        None => Blueprint::from_objects(manifest::read(
            &[files.files, files.cluster.into_iter().chain(files.machines).collect()].concat(),
        )?)?,
    };
    let target = &Target { namespace: blueprint.namespace(target.namespace.as_deref())?, ..target.clone() };
    if options.dry_run {
        for object in blueprint.objects.iter_mut().filter(|object| manifest::is_drovers(object)) {
            target.namespace.iter().for_each(|namespace| object["metadata"]["namespace"] = json!(namespace));
        }
        return match options.output {
            Some(_) => terminal::print_json(&json!({"apiVersion": "v1", "kind": "List", "items": blueprint.objects})),
            None => terminal::print(&serde_saphyr::to_string_multiple(&blueprint.objects)?),
        };
    }

    let (name, provider) = (blueprint.cluster.name_any(), blueprint.cluster.spec.provider.clone());
    let elsewhere = other_management_cluster(target).await?;
    let joins_the_plane = provider == (ProviderChoice::Sim {}) && options.name.is_some();
    if joins_the_plane {
        if elsewhere.is_some() {
            bail!(
                "--provider sim runs beside the embedded plane; add --embedded, or describe the cluster in files and use -f"
            );
        }
        blueprint.check_skew(Version::DEFAULT)?;
    }
    if provider == (ProviderChoice::Local {}) {
        prepare_local(&blueprint).await?;
    }
    local_host::set_egress(&options.egress)?;
    let keeps_cloud_state_here = provider.is_cloud() && elsewhere.is_none();
    let home = drover_embedded::home()?.display().to_string();
    if keeps_cloud_state_here {
        crate::providers::require_built(
            clap::ValueEnum::from_str(provider.name(), false).map_err(anyhow::Error::msg)?,
        )?;
        if !options.yes {
            eprintln!(
                "There is no management cluster, so Cluster {name} would be managed from this host, and only while it runs."
            );
            terminal::confirm(&format!(
                "Create VMs on {}, which cost money, and keep their only record in {home}?",
                provider.name()
            ))?;
        }
    }
    let management = match elsewhere {
        Some(management) => management,
        None => {
            let (plane, management) = embedded::start(target, true).await?;
            embedded::make_current(&plane, target).await?;
            if provider == (ProviderChoice::Sim {}) {
                embedded::start_sim(&plane).await?;
                eprintln!("The simulated cloud is at http://{}.", embedded::sim_address(&plane));
            }
            if joins_the_plane {
                blueprint.objects.insert(0, plane_secret(&plane, &blueprint)?);
            }
            management
        }
    };
    let submitted = submit::submit(&management, &blueprint.objects).await?;
    let waited = wait(&name, &submitted, options.timeout).await;
    if keeps_cloud_state_here {
        eprintln!(
            "The cluster's state and keys are in {home}. Without that directory, drover can neither manage nor delete it.\n\
             Hand it to a lasting management cluster, or to itself, with `drover init` there and `drover move --to-kubeconfig FILE`."
        );
    }
    waited?;
    print_next_steps(&name, target, &submitted)
}

/// The management cluster to use, unless that is the embedded plane.
async fn other_management_cluster(target: &Target) -> Result<Option<Management>> {
    match Management::find(target).await? {
        Some(current) if current.plane()?.is_none() && current.has_api().await? => Ok(Some(current)),
        _ => Ok(None),
    }
}

async fn prepare_local(blueprint: &Blueprint) -> Result<()> {
    local_host::check().await?;
    let cache = Cache::open()?;
    let versions: std::collections::BTreeSet<_> = blueprint.machines().map(|(_, config)| config.version).collect();
    for version in &versions {
        embedded::fetch(&cache, &version.to_string()).await?;
    }
    local_host::start().await?;
    for version in versions.into_iter().filter(|version| !dist::is_ready(&cache, *version)) {
        Progress::during(format!("Building the container images of {version}, once"), dist::ensure(&cache, version))
            .await?;
    }
    Ok(())
}

/// Simulated VMs become Nodes of the embedded plane itself.
fn plane_secret(plane: &Plane, blueprint: &Blueprint) -> Result<serde_json::Value> {
    // With the Cluster's name on it, `delete cluster` knows that it may go too.
    let metadata = json!({"name": blueprint.cluster.kubeconfig_secret(), "labels": {keys::MADE_FOR_LABEL: blueprint.cluster.name_any()}});
    let data = json!({keys::KUBECONFIG_KEY: std::fs::read_to_string(plane.kubeconfig())?});
    Ok(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}))
}

async fn wait(name: &str, submitted: &[Submitted], timeout: Span) -> Result<()> {
    /// A stall that the next object mends is not worth stopping for.
    const STALL_GRACE: Duration = Duration::from_secs(2);
    let (mut progress, began) = (Progress::start(format!("Waiting for Cluster {name}")), Instant::now());
    let mut waiting: Vec<_> = submitted.iter().filter(|object| object.is_drovers).collect();
    let mut unstalled = Instant::now();
    while !waiting.is_empty() {
        let mut unready = Vec::new();
        for object in std::mem::take(&mut waiting) {
            // The first few tell how it is going; the rest are asked in their turn.
            if unready.len() < 8 {
                let stored = object.api.get(&object.name).await.map_err(plain)?;
                let conditions: Option<Vec<Condition>> =
                    serde_json::from_value(stored.data["status"]["conditions"].clone()).ok();
                let verdict = current_verdict(&stored.metadata, conditions.as_deref());
                if verdict.ready == Truth::True {
                    progress.done(&format!("{} is ready", object.title));
                    continue;
                }
                unready.push((verdict.activity == Activity::Stalled, format!("{}: {}", object.title, verdict.message)));
            }
            waiting.push(object);
        }
        let Some((stalled, message)) = unready.into_iter().min_by_key(|(stalled, _)| !stalled) else { break };
        if !stalled {
            unstalled = Instant::now();
        }
        if unstalled.elapsed() > STALL_GRACE || began.elapsed() > timeout.as_std() {
            let outcome = if stalled { "is stalled".into() } else { format!("is not ready after {timeout}") };
            bail!(
                "Cluster {name} {outcome}. {message}\nSee `drover describe cluster {name}`. Run this command again to go on \
                 waiting, or remove the cluster with `drover delete cluster {name}`."
            );
        }
        progress.update(message);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

fn print_next_steps(name: &str, target: &Target, submitted: &[Submitted]) -> Result<()> {
    let flags = [
        target.kubeconfig.as_ref().map(|path| format!(" --kubeconfig {}", path.display())),
        target.context.as_ref().map(|context| format!(" --context {context}")),
        target.namespace.as_ref().map(|namespace| format!(" -n {namespace}")),
    ];
    let drover: String = std::iter::once("drover".to_owned()).chain(flags.into_iter().flatten()).collect();
    let workers = submitted.iter().rfind(|object| object.title.starts_with("MachineDeployment"));
    let scale =
        workers.map(|pool| format!("  {drover} kubectl -- scale machinedeployment {} --replicas 3\n", pool.name));
    terminal::print(&format!(
        "\nCluster {name} is ready. Next:\n\n  \
         {drover} get kubeconfig {name} > {name}.kubeconfig\n  \
         drover kubectl -- --kubeconfig {name}.kubeconfig get nodes\n{}  \
         {drover} describe cluster {name}\n  \
         {drover} delete cluster {name}",
        scale.unwrap_or_default()
    ))
}
