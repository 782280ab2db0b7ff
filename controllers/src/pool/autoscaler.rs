//! Keeps the cluster autoscaler from costing a pool a healthy Machine.
//!
//! The autoscaler removes a Machine that failed to start by marking it and lowering `replicas` by one.
//! If that was a rollout's extra Machine, which `replicas` never counted, a second Machine would go too.
//! It also lowers `replicas` again at each pass, for as long as that Machine is not being deleted.
//! So drover takes off the count only the marked Machines that it held.

use drover_api::{MachineDeployment, SignedDuration, keys};
use kube::Resource;
use serde_json::json;

use super::{capacity::is_autoscaled, member::Member, observe::Pool};
use crate::runtime::{Key, Next, Result, entry_meta};

/// The autoscaler counts down from the number that it first read, and its marks come by another watch.
/// So it is given this long to finish.
const SETTLE: SignedDuration = SignedDuration::from_secs(3);
/// For this long the autoscaler may go on lowering the count for Machines that drover has just deleted.
const ECHO: SignedDuration = SignedDuration::from_secs(30);

/// Who may have lowered the count.
#[derive(Clone, Copy, PartialEq)]
enum Scaler {
    /// The pool has no bounds for the autoscaler.
    Person,
    Autoscaler,
    /// The autoscaler, whose count has just been corrected.
    Echo,
}

/// What a scale-down from `before` to `wanted` was meant to do, if that is less than it asks for.
///
/// Returns the right count, and the marked Machines that were never part of it, by their index in `members`.
fn correction(members: &[Member], before: usize, wanted: usize, scaler: Scaler) -> Option<(usize, Vec<usize>)> {
    let staying = || members.iter().enumerate().filter(|(_, member)| !member.leaving);
    let marked = staying().filter(|(_, member)| member.marked).count();
    let useless = staying().filter(|(_, member)| member.marked && member.is_worthless() && !member.untouchable);
    let mut extras = Vec::from_iter(useless.map(|(index, _)| index));
    let is_meant = match scaler {
        Scaler::Person => extras.is_empty() || marked < before - wanted,
        Scaler::Autoscaler => extras.is_empty(),
        Scaler::Echo => false,
    };
    if is_meant {
        return None;
    }
    extras.truncate(staying().count().saturating_sub(before));
    let count = before.saturating_sub(marked - extras.len());
    (count > wanted).then_some((count, extras))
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
        let scaler = match self.remember(|memory| memory.corrected) {
            _ if !is_autoscaled(meta) => Scaler::Person,
            Some(corrected) if seen < corrected + ECHO => Scaler::Echo,
            _ => Scaler::Autoscaler,
        };
        let Some((count, extras)) = correction(&members, before, wanted, scaler) else { return Ok(None) };
        if scaler != Scaler::Echo {
            self.remember(|memory| memory.corrected = Some(self.now));
        }
        // In this order, a crash in between costs no Machine.
        self.cx.deployments.patch(meta, json!({"spec": {"replicas": count}})).await?;
        for index in extras {
            self.cx.machines.delete(entry_meta(&self.machines[index])).await?;
        }
        Ok(Some(Next::now()))
    }
}
