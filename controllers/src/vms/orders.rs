//! Calls about VMs that stay: tags, reboots and consoles.

use std::collections::BTreeMap;

use drover_api::{SignedDuration, Timestamp};
use drover_provider::{Error, TagChange};

use super::Memory;
use crate::{
    context::Context,
    runtime::{self, Backoff, Pace, Result, cloud},
    site::{Cloud, Site},
    wiring,
};

/// How many consoles of one cluster are read, and how often. Each is a call of its own.
const CLOUD_CONSOLES: (usize, SignedDuration) = (5, SignedDuration::from_secs(15));
const FREE_CONSOLES: (usize, SignedDuration) = (32, SignedDuration::from_secs(1));

/// A call about a VM that stays.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    Retag(TagChange),
    /// Reads its console again and again, until the order is taken back.
    Console,
    /// For this request.
    Reboot(u32),
}

pub struct Pending {
    order: Order,
    backoff: Backoff,
    outcome: Option<Result<String, Error>>,
}

impl Memory {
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

    /// The orders that are not done, each with the time from which it may be tried.
    pub(super) fn open_orders(&self) -> impl Iterator<Item = (&String, &Order, Timestamp)> {
        self.orders.iter().filter_map(|(id, pending)| match (&pending.order, &pending.outcome) {
            (Order::Console, _) => Some((id, &pending.order, pending.backoff.until.max(self.next_consoles))),
            (_, Some(Ok(_))) => None,
            (order, _) => Some((id, order, pending.backoff.until)),
        })
    }

    /// The calls to make now. VMs with the same order share one, and consoles take turns.
    fn due_calls(&mut self, now: Timestamp, consoles: (usize, SignedDuration)) -> Vec<(Order, Vec<String>)> {
        let mut batches = BTreeMap::<Order, Vec<String>>::new();
        for (id, order, _) in self.open_orders().filter(|(.., due)| *due <= now) {
            batches.entry(order.clone()).or_default().push(id.clone());
        }
        let mut unread = batches.remove(&Order::Console).unwrap_or_default();
        let (most, pause) = consoles;
        if !unread.is_empty() {
            self.next_consoles = now + pause;
        }
        unread.sort_by_key(|id| self.orders[id].backoff.until);
        batches.into_iter().chain(unread.into_iter().take(most).map(|id| (Order::Console, vec![id]))).collect()
    }
}

/// Makes the calls that are due. Returns whether there were any.
pub async fn carry_out(cx: &Context, cluster: &drover_api::Cluster, site: &Site) -> bool {
    let consoles = if site.console_is_free() { FREE_CONSOLES } else { CLOUD_CONSOLES };
    let batches = site.vms.lock().due_calls(runtime::now(), consoles);
    for (order, ids) in &batches {
        let call = async {
            let Cloud { provider, cluster } = Cloud::of(cx, cluster, site).await?;
            match order {
                Order::Retag(change) => provider.retag(&cluster, ids, change).await.map(|()| String::new()),
                Order::Reboot(_) => provider.reboot(&cluster, ids).await.map(|()| String::new()),
                Order::Console => {
                    provider.console(&cluster, &ids[0]).await.map(|output| crate::machine::console::excerpt(&output))
                }
            }
        };
        let name = match order {
            Order::Retag(_) => "retag",
            Order::Reboot(_) => "reboot",
            Order::Console => "console",
        };
        let outcome = cloud(name, call).await;
        // One wait for the whole batch keeps it one batch.
        let mut backoff = site.vms.lock().orders.get(&ids[0]).map(|pending| pending.backoff).unwrap_or_default();
        match outcome {
            Ok(_) => backoff = Backoff { failures: 0, until: runtime::now() },
            Err(_) => backoff.fail(runtime::now(), Pace::millis(1_000, 120_000)),
        }
        for id in ids {
            let mut is_news = false;
            if let Some(pending) = site.vms.lock().orders.get_mut(id).filter(|pending| pending.order == *order) {
                pending.backoff = backoff;
                is_news = pending.outcome.replace(outcome.clone()).as_ref() != Some(&outcome);
            }
            if is_news {
                wiring::wake_vm(cx, &site.key, id);
            }
        }
    }
    !batches.is_empty()
}
