//! Keeps a pool that is being restored from replacing Machines that have yet to arrive.
//!
//! Velero and `kubectl apply` create objects one at a time, and a pool may come before its Machines.

use drover_api::{SignedDuration, Verdict, keys, names};
use kube::ResourceExt;

use super::{kind::PoolKind, observe::Pool};
use crate::{runtime::Key, workload::Workload};

/// A restore that has not brought a Machine by then never will.
const PATIENCE: SignedDuration = SignedDuration::from_mins(10);

impl<P: PoolKind> Pool<'_, P> {
    /// What to report while the pool waits for the rest of a restore.
    pub fn awaited(&self) -> Option<Verdict> {
        if self.remember(|memory| memory.is_whole) {
            return None;
        }
        let ends = self.object.creation_timestamp().map(|time| time.0).unwrap_or_default() + PATIENCE;
        let why = self.why_wait().filter(|_| self.now < ends);
        self.remember(|memory| memory.is_whole = why.is_none());
        let until = ends.strftime("%FT%TZ");
        let message = format!("{}; waiting until {until} for a restore to bring its Machines", why?);
        Some(Verdict::working("WaitingForMachines", message))
    }

    fn why_wait(&self) -> Option<String> {
        let meta = self.object.meta();
        let is_short = self.object.pool().replicas.is_none_or(|wanted| self.machines.len() < wanted as usize);
        if !is_short || meta.deletion_timestamp.is_some() {
            return None;
        }
        if let Some(workload) = self.link.workload() {
            return self.missing_machine(&workload).map(|name| format!("Machine {name} is missing, but its Node runs"));
        }
        // A new pool has nothing of drover's on it yet.
        let was_managed = keys::has_finalizer(meta, keys::FINALIZER)
            || keys::annotation(meta, keys::REVISION).is_some()
            || keys::label(meta, keys::DEPLOYMENT_LABEL).is_some();
        let may_have_nodes = self.cluster.as_ref().is_none_or(|cluster| cluster.record().initialized);
        (may_have_nodes && was_managed).then(|| "the cluster's Nodes cannot be seen yet".into())
    }

    /// A Machine that a Ready Node names, that would be one of this pool's by its name, and that does not exist.
    fn missing_machine(&self, workload: &Workload) -> Option<String> {
        let meta = self.object.meta();
        // An update in place moves a Machine to another set, so only the deployment's name tells.
        let family = keys::label(meta, keys::DEPLOYMENT_LABEL).or(meta.name.as_deref()).unwrap_or_default();
        // A Machine's name is that with two suffixes, for which a long name is cut short.
        let prefix = names::child(family, "00000-00000");
        let prefix = prefix.trim_end_matches("-00000-00000");
        let machine_of = |key: Key| {
            let node = workload.nodes.get(&key).filter(|node| node.is_ready)?;
            let name = keys::annotation(&node.metadata, keys::NODE_MACHINE)?;
            let is_missing = name.starts_with(prefix)
                && keys::annotation(&node.metadata, keys::NODE_NAMESPACE) == meta.namespace.as_deref()
                && self.cx.machines.entry(&Key::beside(meta, name)).is_none();
            is_missing.then(|| name.to_owned())
        };
        workload.nodes.keys().into_iter().find_map(machine_of)
    }
}
