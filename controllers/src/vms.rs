//! Describes, changes and terminates a cluster's VMs, in batches.
//!
//! Machines say what they want of their VM, and are woken when the answer changes. A Machine whose Node is
//! Ready wants nothing, so a healthy cluster makes no call.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use drover_api::{SignedDuration, Timestamp, names};
use drover_provider::{Error, TagChange, Vm, VmState};

use crate::{
    context::Context,
    runtime::{self, Backoff, Key, Next, Pace, Result, cloud, since},
    site::{Cloud, Site},
    wiring,
};

/// Lets requests gather between two rounds of calls.
const GATHER: Duration = Duration::from_millis(150);
const CONSOLES_A_ROUND: usize = 5;
const CONSOLE_ROUND: SignedDuration = SignedDuration::from_secs(30);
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

/// A call about a VM that stays.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    Retag(TagChange),
    /// Reads its console for the n-th time.
    Console(u32),
    /// For this request.
    Reboot(u32),
}

struct Pending {
    order: Order,
    backoff: Backoff,
    outcome: Option<Result<String, Error>>,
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

    /// Makes `order` the VM's one open order. Returns whether this is news.
    pub fn order(&mut self, id: &str, order: Option<&Order>) -> bool {
        let news = self.orders.get(id).map(|pending| &pending.order) != order;
        match order {
            Some(order) if news => self
                .orders
                .insert(id.into(), Pending { order: order.clone(), backoff: Backoff::default(), outcome: None }),
            Some(_) => None,
            None => self.orders.remove(id),
        };
        news && order.is_some()
    }

    /// The VM's order, and how the last try at it went.
    pub fn outcome(&self, id: &str) -> Option<(Order, Result<String, Error>)> {
        self.orders.get(id).and_then(|pending| Some((pending.order.clone(), pending.outcome.clone()?)))
    }

    fn open_orders(&self) -> impl Iterator<Item = (&String, &Pending)> {
        self.orders.iter().filter(|(_, pending)| !matches!(pending.outcome, Some(Ok(_))))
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

    /// Takes in the answer to a call that began at `asked`, and returns the ids whose sighting changed.
    fn learn(
        &mut self,
        ids: Vec<String>,
        answer: &Result<Vec<Vm>, Error>,
        lag: SignedDuration,
        asked: Timestamp,
    ) -> Vec<String> {
        let states: HashMap<_, _> = answer.iter().flatten().map(|vm| (vm.provider_id.as_str(), vm.state)).collect();
        let watched = ids.iter().filter(|id| self.subjects.get(*id).is_some_and(|subject| !subject.terminate)).count();
        self.next_describe =
            self.next_describe.max(asked + SignedDuration::from_millis(watched.min(2_000) as i64 * 15));
        let changed = |id: &String| {
            let Some(subject) = self.subjects.get_mut(id) else { return false };
            let absent_for_good = answer.is_ok() && asked >= subject.launched_at + lag;
            let state = states.get(id.as_str()).copied().or(absent_for_good.then_some(VmState::Terminated));
            let seen = Sighting { state: state.or(subject.seen.state), error: answer.as_ref().err().cloned() };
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
        let call = async {
            let Cloud { provider, cluster } = Cloud::of(&cx, &cluster, &site).await?;
            lag = provider.listing_lag();
            if terminate { provider.terminate(&cluster, &ids).await } else { provider.describe(&cluster, &ids).await }
        };
        let answer = cloud(if terminate { "terminate" } else { "describe" }, call).await;
        match &answer {
            Err(error) => tracing::warn!(%error, terminate, vms = ids.len(), "a cloud call failed"),
            Ok(_) if terminate => tracing::info!(vms = ids.len(), "terminating"),
            Ok(_) => {}
        }
        let changed = site.vms.lock().learn(ids, &answer, lag, asked);
        changed.iter().for_each(|id| wiring::wake_vm(&cx, &key, id));
        rest = GATHER;
    }
    if carry_out_orders(&cx, &cluster, &site).await {
        rest = GATHER;
    }
    let began = runtime::now();
    let orphans = tidy(&cx, &site);
    let scan = since(began);
    if let Some(workload) = site.link().workload() {
        for node in orphans.iter().filter_map(|identity| workload.node(identity)) {
            workload.nodes.delete(&node.metadata).await?;
        }
    }
    let memory = site.vms.lock();
    let retries = memory.open_orders().map(|(_, pending)| pending.backoff.until);
    let at = memory.subjects.values().map(|subject| subject.backoff.until).chain(retries).min();
    Ok(Next { at, rest }.after_scan(scan))
}

/// Makes one call for all the VMs that have the same order. Returns whether it made any.
async fn carry_out_orders(cx: &Context, cluster: &drover_api::Cluster, site: &Site) -> bool {
    let (mut batches, now) = (BTreeMap::<Order, Vec<String>>::new(), runtime::now());
    for (id, pending) in site.vms.lock().open_orders().filter(|(_, pending)| pending.backoff.is_due(now)) {
        batches.entry(pending.order.clone()).or_default().push(id.clone());
    }
    let (consoles, mut batches): (Vec<_>, Vec<_>) =
        batches.into_iter().partition(|(order, _)| matches!(order, Order::Console(_)));
    // Each console is a call of its own. When many VMs fail to join, a few tell why.
    for (index, (order, id)) in
        consoles.into_iter().flat_map(|(order, ids)| ids.into_iter().map(move |id| (order.clone(), id))).enumerate()
    {
        if index < CONSOLES_A_ROUND && now >= site.vms.lock().next_consoles {
            batches.push((order, vec![id]));
        } else if let Some(pending) = site.vms.lock().orders.get_mut(&id) {
            pending.backoff.until = now + CONSOLE_ROUND;
        }
    }
    if batches.iter().any(|(order, _)| matches!(order, Order::Console(_))) {
        site.vms.lock().next_consoles = now + CONSOLE_ROUND;
    }
    for (order, ids) in &batches {
        let call = async {
            let Cloud { provider, cluster } = Cloud::of(cx, cluster, site).await?;
            match order {
                Order::Retag(change) => provider.retag(&cluster, ids, change).await.map(|()| String::new()),
                Order::Reboot(_) => provider.reboot(&cluster, ids).await.map(|()| String::new()),
                Order::Console(_) => {
                    provider.console(&cluster, &ids[0]).await.map(|output| crate::machine::console::excerpt(&output))
                }
            }
        };
        let name = match order {
            Order::Retag(_) => "retag",
            Order::Reboot(_) => "reboot",
            Order::Console(_) => "console",
        };
        let outcome = cloud(name, call).await;
        // One wait for the whole batch keeps it one batch.
        let mut backoff = site.vms.lock().orders.get(&ids[0]).map(|pending| pending.backoff).unwrap_or_default();
        backoff.fail(runtime::now(), Pace::millis(1_000, 120_000));
        for id in ids {
            if let Some(pending) = site.vms.lock().orders.get_mut(id).filter(|pending| pending.order == *order) {
                (pending.outcome, pending.backoff) = (Some(outcome.clone()), backoff);
            }
            wiring::wake_vm(cx, &site.key, id);
        }
    }
    !batches.is_empty()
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
        memory.learn(vec!["sim://a".into()], &answer, LAG, Timestamp::UNIX_EPOCH + age);
        memory.sighting("sim://a").state
    }

    #[test]
    fn a_vm_is_gone_only_if_a_good_answer_lacks_it_after_the_listing_lag() {
        assert_eq!(state_after(Ok(vec![]), LAG / 2), None);
        assert_eq!(state_after(Err(Error::unavailable("down")), LAG * 2), None);
        assert_eq!(state_after(Ok(vec![]), LAG * 2), Some(VmState::Terminated));
    }
}
