//! Keeps the cluster autoscaler from costing a pool a healthy Machine.
//!
//! The autoscaler removes a Machine that failed to start by marking it and lowering `replicas` by one.
//! If that was a rollout's extra Machine, which `replicas` never counted, a second Machine would go too.
//! So drover deletes the marked one, and puts `replicas` back.

use drover_api::{MachineDeployment, SignedDuration, keys};
use kube::Resource;
use serde_json::json;

use super::{capacity::is_autoscaled, member::Member, observe::Pool};
use crate::runtime::{Key, Next, Result, entry_meta};

/// The autoscaler counts down from the number that it first read, and its marks come by another watch.
/// So it is given this long to finish.
const SETTLE: SignedDuration = SignedDuration::from_secs(3);

/// The marked Machines that were beyond the count `before` it was `lowered`, by their index in `members`.
fn marked_extras(members: &[Member], before: usize, lowered: usize) -> Vec<usize> {
    // The autoscaler marks one Machine for each that it takes off the count. Any other scale-down is a person's.
    if members.iter().filter(|member| member.marked).count() < lowered {
        return Vec::new();
    }
    let staying = || members.iter().enumerate().filter(|(_, member)| !member.leaving);
    let extra = staying().count().saturating_sub(before);
    let useless = staying().filter(|(_, member)| member.marked && member.is_worthless() && !member.untouchable);
    useless.map(|(index, _)| index).take(extra.min(lowered)).collect()
}

impl Pool<'_, MachineDeployment> {
    /// Deals with a scale-down that was meant for extra Machines. `None` if there is none.
    pub async fn remove_marked_extras(&self) -> Result<Option<Next>> {
        let (meta, wanted) = (self.object.meta(), self.object.spec.pool.replicas.unwrap_or_default() as usize);
        let before = self.sets.iter().filter_map(|set| set.spec.pool.replicas).sum::<u32>() as usize;
        if wanted >= before {
            return Ok(None);
        }
        let members = self.members(None);
        let staying = || self.machines.iter().zip(&members).filter(|(_, member)| !member.leaving);
        let has_extras = staying().count() > before && staying().any(|(_, member)| member.is_worthless());
        let lacks_marks =
            is_autoscaled(meta) && staying().filter(|(_, member)| member.marked).count() < before - wanted;
        if !has_extras && !lacks_marks {
            return Ok(None);
        }
        let seen = self.remember(|memory| {
            let known = memory.lowered.filter(|(generation, _)| *generation == meta.generation);
            memory.lowered.insert(known.unwrap_or((meta.generation, self.now))).1
        });
        if self.now < seen + SETTLE {
            return Ok(Some(Next::at(seen + SETTLE)));
        }
        let unmarked = staying().filter(|(_, member)| has_extras && member.is_worthless() && !member.marked);
        for (entry, _) in unmarked {
            let key = Key::of(entry_meta(entry));
            self.cx.machines.refresh(&key).await?;
            if self.cx.machines.get(&key).is_some_and(|now| keys::is_marked(now.meta(), keys::DELETE_MACHINE)) {
                return Ok(Some(Next::now()));
            }
        }
        let extras = marked_extras(&members, before, before - wanted);
        if extras.is_empty() {
            return Ok(None);
        }
        // In this order, a crash in between costs no Machine.
        self.cx.deployments.patch(meta, json!({"spec": {"replicas": wanted + extras.len()}})).await?;
        for index in extras {
            self.cx.machines.delete(entry_meta(&self.machines[index])).await?;
        }
        Ok(Some(Next::now()))
    }
}
