//! Describes, changes and terminates a cluster's VMs, in batches.
//!
//! Machines say what they want of their VM, and are woken when the answer changes. A Machine whose Node is
//! Ready wants nothing, so a healthy cluster makes no call.

mod orders;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use drover_api::{SignedDuration, Timestamp, names};
use drover_provider::{Error, Vm, VmState};

pub use orders::Order;
use orders::Pending;

use crate::{
    context::Context,
    group,
    runtime::{self, Backoff, Key, Next, Pace, Result, cloud, since},
    site::{Cloud, Site},
    wiring,
};

/// Lets requests gather between two rounds of calls.
const GATHER: Duration = Duration::from_millis(150);
/// How long an ended VM is remembered, in case its Node registers at the last moment.
const LINGER: SignedDuration = SignedDuration::from_mins(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Tell me if it has gone, from this time on.
    Watch(Timestamp),
    Terminate,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sighting {
    /// `None` until the cloud has said.
    pub state: Option<VmState>,
    /// The cloud's own words for why it has stopped or ended.
    pub reason: Option<String>,
    pub error: Option<Error>,
}

impl Sighting {
    pub fn is_gone(&self) -> bool {
        self.state == Some(VmState::Terminated)
    }
}

struct Subject {
    terminate: bool,
    launched_at: Timestamp,
    backoff: Backoff,
    seen: Sighting,
}

#[derive(Default)]
pub struct Memory {
    subjects: BTreeMap<String, Subject>,
    orders: BTreeMap<String, Pending>,
    next_consoles: Timestamp,
    /// The more VMs are watched, the less often.
    next_describe: Timestamp,
}

impl Memory {
    pub fn sighting(&self, id: &str) -> Sighting {
        self.subjects.get(id).map(|subject| subject.seen.clone()).unwrap_or_default()
    }

    /// Returns whether this is news.
    pub fn ask(&mut self, id: &str, want: Want, launched_at: Timestamp) -> bool {
        let terminate = want == Want::Terminate;
        if self.subjects.get(id).is_some_and(|known| known.seen.is_gone() || known.terminate >= terminate) {
            return false;
        }
        let until = if let Want::Watch(from) = want { from.max(self.next_describe) } else { Timestamp::UNIX_EPOCH };
        let seen = self.sighting(id);
        self.subjects
            .insert(id.into(), Subject { terminate, launched_at, backoff: Backoff { failures: 0, until }, seen });
        true
    }

    pub fn is_idle(&self) -> bool {
        self.subjects.is_empty()
    }

    pub fn forget(&mut self, id: &str) {
        self.subjects.remove(id);
    }

    /// When one VM is due, all those waiting for the same call go with it, so that they stay one batch.
    fn batch(&self, terminate: bool, now: Timestamp) -> Vec<String> {
        let open =
            || self.subjects.iter().filter(|(_, subject)| subject.terminate == terminate && !subject.seen.is_gone());
        let due = open().any(|(_, subject)| subject.backoff.is_due(now));
        open().filter(|_| due).map(|(id, _)| id.clone()).collect()
    }

    /// What the answer to a call that began at `asked` tells of each VM.
    fn states(
        &self,
        ids: &[String],
        answer: &Result<Vec<Vm>, Error>,
        lag: SignedDuration,
        asked: Timestamp,
    ) -> HashMap<String, (VmState, Option<String>)> {
        let Ok(vms) = answer else { return HashMap::new() };
        let listable =
            ids.iter().filter(|id| self.subjects.get(*id).is_some_and(|subject| asked >= subject.launched_at + lag));
        let absent = listable.map(|id| (id.clone(), (VmState::Terminated, None)));
        absent.chain(vms.iter().map(|vm| (vm.provider_id.clone(), (vm.state, vm.state_reason.clone())))).collect()
    }

    /// Takes those states in, with the error that came with them, and returns the ids whose sighting changed.
    fn learn(
        &mut self,
        ids: Vec<String>,
        states: &HashMap<String, (VmState, Option<String>)>,
        error: Option<&Error>,
        asked: Timestamp,
    ) -> Vec<String> {
        let watched = ids.iter().filter(|id| self.subjects.get(*id).is_some_and(|subject| !subject.terminate)).count();
        self.next_describe =
            self.next_describe.max(asked + SignedDuration::from_millis(watched.min(2_000) as i64 * 15));
        let changed = |id: &String| {
            let Some(subject) = self.subjects.get_mut(id) else { return false };
            let (state, reason) = states.get(id).cloned().unzip();
            let is_ending = matches!(state, Some(VmState::Terminating | VmState::Terminated));
            let error = error.filter(|_| !is_ending).cloned();
            let reason = reason.flatten().or_else(|| subject.seen.reason.clone());
            let seen = Sighting { state: state.or(subject.seen.state), reason, error };
            let code = |seen: &Sighting| seen.error.as_ref().map(|error| error.code);
            let changed = (seen.state, code(&seen)) != (subject.seen.state, code(&subject.seen));
            if seen.is_gone() {
                subject.backoff.until = asked + LINGER;
            } else {
                let pace = if subject.terminate { Pace::millis(500, 15_000) } else { Pace::millis(2_000, 60_000) };
                subject.backoff.fail(runtime::now(), pace);
                if !subject.terminate {
                    subject.backoff.until = subject.backoff.until.max(self.next_describe);
                }
            }
            subject.seen = seen;
            changed
        };
        ids.into_iter().filter(changed).collect()
    }
}

/// Wants something of a VM, and wakes this controller if that is news.
pub fn ask(cx: &Context, site: &Site, id: &str, want: Want, launched_at: Timestamp) {
    if site.vms.lock().ask(id, want, launched_at) {
        cx.queues.vms.wake(&site.key);
    }
}

pub async fn reconcile(cx: Arc<Context>, key: Key) -> Result<Next> {
    let Some((cluster, site)) = cx.cluster(&key).filter(|(cluster, _)| !cluster.is_paused()) else {
        return Ok(Next::default());
    };
    let mut rest = Duration::ZERO;
    for terminate in [true, false] {
        let asked = runtime::now();
        let ids = site.vms.lock().batch(terminate, asked);
        if ids.is_empty() {
            continue;
        }
        let mut lag = SignedDuration::ZERO;
        let mut call = async |terminate| {
            let call = async {
                let Cloud { provider, cluster } = Cloud::of(&cx, &cluster, &site).await?;
                lag = provider.listing_lag();
                if terminate {
                    provider.terminate(&cluster, &ids).await
                } else {
                    provider.describe(&cluster, &ids).await
                }
            };
            cloud(if terminate { "terminate" } else { "describe" }, call).await
        };
        let mut answer = call(terminate).await;
        match &answer {
            Err(error) => tracing::warn!(%error, terminate, vms = ids.len(), "a cloud call failed"),
            Ok(_) if terminate => tracing::info!(vms = ids.len(), "terminating"),
            Ok(_) => {}
        }
        // The refusal may be of one protected VM, while the others have ended.
        let refusal = answer.as_ref().err().filter(|error| terminate && !error.code.is_transient()).cloned();
        if refusal.is_some() {
            answer = call(false).await;
        }
        let states = site.vms.lock().states(&ids, &answer, lag, asked);
        if cluster.spec.existing.is_some() || !cluster.is_going() {
            let ended = states.iter().filter(|(_, (state, _))| *state == VmState::Terminated).map(|(id, _)| id);
            find_late_nodes(&cx, &site, ended.collect()).await?;
        }
        let changed = site.vms.lock().learn(ids, &states, refusal.or(answer.err()).as_ref(), asked);
        changed.iter().for_each(|id| wiring::wake_vm(&cx, &key, id));
        rest = GATHER;
    }
    if orders::carry_out(&cx, &cluster, &site).await {
        rest = GATHER;
    }
    let began = runtime::now();
    let orphans = tidy(&cx, &site);
    let scan = since(began);
    if let Some(workload) = site.link().workload() {
        let nodes = orphans.iter().filter_map(|identity| workload.node(identity));
        for node in nodes.filter(|node| node.metadata.deletion_timestamp.is_none()) {
            workload.nodes.delete(&node.metadata).await?;
        }
    }
    let memory = site.vms.lock();
    let retries = memory.open_orders().map(|(.., due)| due);
    let at = memory.subjects.values().map(|subject| subject.backoff.until).chain(retries).min();
    Ok(Next { at, rest }.after_scan(scan))
}

/// A VM may have registered just before it ended. Once its Machine has gone, nobody would know the Node for ours.
async fn find_late_nodes(cx: &Context, site: &Site, ended: Vec<&String>) -> Result<()> {
    let Some(workload) = site.link().workload() else { return Ok(()) };
    let is_unseen = |identity: &String| {
        workload.node(identity).is_none()
            && cx.machines.all_in(&group::vm(identity)).iter().all(|machine| machine.node_name().is_none())
    };
    let unseen: HashSet<_> = ended.into_iter().filter_map(|id| names::vm_identity(id)).filter(is_unseen).collect();
    if unseen.is_empty() {
        return Ok(());
    }
    for (_, node) in workload.live_nodes().await?.iter().filter(|(identity, _)| unseen.contains(identity)) {
        workload.nodes.refresh(node).await?;
    }
    Ok(())
}

/// Forgets VMs that nobody asks about any more, and returns the ended ones that have no Machine to delete their Node.
fn tidy(cx: &Context, site: &Site) -> Vec<String> {
    let now = runtime::now();
    let mut orphans = Vec::new();
    let has_machine = |id: &str| cx.has_machine_for(&site.key, id);
    site.vms.lock().orders.retain(|id, _| has_machine(id));
    site.vms.lock().subjects.retain(|id, subject| {
        if subject.terminate && !subject.seen.is_gone() {
            return true;
        }
        if has_machine(id) {
            if subject.seen.is_gone() {
                subject.backoff.until = now + LINGER;
            }
            return true;
        }
        orphans.extend(names::vm_identity(id).filter(|_| subject.seen.is_gone()));
        subject.seen.is_gone() && !subject.backoff.is_due(now)
    });
    orphans
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAG: SignedDuration = SignedDuration::from_mins(5);

    fn state_after(answer: Result<Vec<Vm>, Error>, age: SignedDuration) -> Option<VmState> {
        let mut memory = Memory::default();
        memory.ask("sim://a", Want::Terminate, Timestamp::UNIX_EPOCH);
        let (ids, asked) = (vec!["sim://a".to_owned()], Timestamp::UNIX_EPOCH + age);
        let states = memory.states(&ids, &answer, LAG, asked);
        memory.learn(ids, &states, answer.as_ref().err(), asked);
        memory.sighting("sim://a").state
    }

    #[test]
    fn a_vm_is_gone_only_if_a_good_answer_lacks_it_after_the_listing_lag() {
        assert_eq!(state_after(Ok(vec![]), LAG / 2), None);
        assert_eq!(state_after(Err(Error::unavailable("down")), LAG * 2), None);
        assert_eq!(state_after(Ok(vec![]), LAG * 2), Some(VmState::Terminated));
    }
}
