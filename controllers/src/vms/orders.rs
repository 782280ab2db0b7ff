//! Calls about VMs that stay: tags, reboots and consoles.

use std::collections::BTreeMap;

use drover_api::SignedDuration;
use drover_provider::{Error, TagChange};

use super::Memory;
use crate::{
    context::Context,
    runtime::{self, Backoff, Pace, Result, cloud},
    site::{Cloud, Site},
    wiring,
};

const CONSOLES_A_ROUND: usize = 5;
const CONSOLE_ROUND: SignedDuration = SignedDuration::from_secs(30);

/// A call about a VM that stays.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    Retag(TagChange),
    /// Reads its console for the n-th time.
    Console(u32),
    /// For this request.
    Reboot(u32),
}

pub struct Pending {
    order: Order,
    pub backoff: Backoff,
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

    pub(super) fn open_orders(&self) -> impl Iterator<Item = (&String, &Pending)> {
        self.orders.iter().filter(|(_, pending)| !matches!(pending.outcome, Some(Ok(_))))
    }
}

/// Makes one call for all the VMs that have the same order. Returns whether it made any.
pub async fn carry_out(cx: &Context, cluster: &drover_api::Cluster, site: &Site) -> bool {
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
