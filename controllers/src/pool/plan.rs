//! Decides every create, delete and move among the Machines of one pool.

use drover_api::{Budget, DeletionOrder, Method};

use super::{
    member::{Health, Member, Updating},
    tally::Tally,
};

pub struct Observed<'a> {
    pub replicas: usize,
    pub budget: Budget,
    pub mode: Mode,
    /// The zones of the goal, and of the last good revision.
    pub zones: [&'a [String]; 2],
    pub order: DeletionOrder,
    /// There is a last good revision other than the goal.
    pub has_fallback: bool,
    /// A control plane gains one member at a time.
    pub one_at_a_time: bool,
    /// The backoff after the last failure has passed.
    pub may_replace: bool,
    pub members: &'a [Member],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Brings every Machine to the goal.
    Roll,
    /// Brings one Machine to the goal.
    Canary,
    /// Only keeps the count.
    Hold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Goal,
    /// From the goal, to stand in while others are updated in place.
    Spare,
    LastGood,
}

/// One write. Machines are named by their index in `members`.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Create(Source, Option<String>),
    Delete(usize),
    /// Into the goal's set, with nothing to disrupt.
    Move(usize),
    /// Into the goal's set, with leave to drain and update.
    Update(usize),
}

/// The actions keep the budget in any order, and whichever of them are carried out.
pub fn plan(seen: &Observed) -> Vec<Action> {
    let mut tally = Tally::new(seen);
    // Without every Machine's health there is no telling which is safe to lose.
    let can_see = seen.replicas == 0 || !tally.staying().any(|member| member.health == Health::Unobserved);
    if seen.mode != Mode::Hold {
        // An update that is only draining is called off if the goal no longer needs it.
        tally.move_all(|member| {
            member.needs == Some(Method::Live) && member.update != Updating::Applying && !member.has_failed()
        });
    }
    if can_see {
        // One that is down costs the budget nothing. One that serves is replaced like any outdated Machine.
        tally.delete(usize::MAX, |member| member.is_condemned && (!member.serves() || seen.mode == Mode::Hold));
    }
    match seen.mode {
        Mode::Roll if can_see => roll(seen, &mut tally),
        Mode::Canary if can_see && !tally.staying().any(|member| member.is_trial) => start_canary(seen, &mut tally),
        _ => hold(seen, &mut tally, can_see),
    }
    tally.actions
}

fn is_replaced(member: &Member) -> bool {
    member.needs == Some(Method::Recreate)
}

fn awaits_update(member: &Member) -> bool {
    member.needs == Some(Method::InPlace) && member.update != Updating::Failed
}

fn roll(seen: &Observed, tally: &mut Tally) {
    let spares = spares_needed(seen, tally);
    let kept = |tally: &Tally| tally.count(|member| !is_replaced(member));
    tally.shrink(kept(tally).saturating_sub(seen.replicas + spares), |member| !is_replaced(member));
    replace_failed(seen, tally);

    tally.delete(usize::MAX, |member| is_replaced(member) && member.is_worthless());
    // Old Machines that are down may come back, so they too go only as fast as new ones prove themselves.
    let unproven = tally.count(|member| !is_replaced(member) && !member.is_available());
    tally.delete(tally.count(|_| true).saturating_sub(tally.floor + unproven), is_replaced);
    tally.update(usize::MAX, awaits_update);

    if !tally.staying().any(|member| member.health == Health::Doomed) {
        let kept = kept(tally);
        tally.create(seen.replicas.saturating_sub(kept), Source::Goal);
        tally.create((seen.replicas + spares).saturating_sub(kept.max(seen.replicas)), Source::Spare);
    }
}

/// Where no Machine may be unavailable, an update in place needs others to stand in.
fn spares_needed(seen: &Observed, tally: &Tally) -> usize {
    let in_place = tally.count(|member| awaits_update(member) || member.is_busy());
    if seen.budget.unavailable == 0 && seen.replicas > 0 { in_place.min(seen.budget.surge) } else { 0 }
}

fn start_canary(seen: &Observed, tally: &mut Tally) {
    tally.shrink(tally.count(|_| true).saturating_sub(seen.replicas), |_| true);
    let is_short = tally.count(|_| true) < seen.replicas;
    if seen.replicas == 0 || (!is_short && tally.update(1, awaits_update) == 1) {
        return;
    }
    let needs_new = is_short || tally.staying().any(is_replaced);
    if needs_new || spares_needed(seen, tally) > 0 {
        let made = tally.create(1, if needs_new { Source::Goal } else { Source::Spare });
        // With no surge, one old Machine makes room first.
        if made == 0 && !is_short && !seen.members.iter().any(|member| member.leaving) && tally.actions.is_empty() {
            tally.delete(1, is_replaced);
        }
    }
}

fn hold(seen: &Observed, tally: &mut Tally, can_see: bool) {
    let on_trial = |member: &Member| seen.has_fallback && member.is_trial;
    // The Machines that the rollout added stay, as its canary or as the evidence of its failure.
    let stands_in = tally.staying().any(is_replaced);
    let is_canary = |member: &Member| seen.mode == Mode::Canary && (stands_in || member.spare);
    // Even with no revision to fall back on, or the canary would be deleted and made again for ever.
    let is_extra = |member: &Member| {
        (on_trial(member) || (member.is_trial && seen.mode == Mode::Canary))
            && (!member.is_available() || is_canary(member))
    };
    // A Machine that serves, and that a repair asks a new VM for, goes only once another has taken its place.
    let condemned = if can_see && seen.mode == Mode::Hold { tally.count(|member| member.is_condemned) } else { 0 };
    let wanted = seen.replicas + condemned.min(seen.budget.surge).min(seen.replicas);
    if can_see {
        let extra =
            tally.count(|member| is_extra(member) && !member.is_busy()).min(seen.budget.surge).min(seen.replicas);
        tally.shrink(tally.count(|_| true).saturating_sub(wanted + extra), |member| {
            extra == 0 || !is_extra(member) || member.marked
        });
        tally.shrink(tally.count(|_| true).saturating_sub(wanted + extra), |_| true);
    }
    replace_failed(seen, tally);
    if seen.has_fallback || !tally.staying().any(|member| member.health == Health::Doomed) {
        let counted = tally.count(|member| {
            !(on_trial(member) && (member.is_worthless() || (is_canary(member) && seen.budget.surge > 0)))
        });
        tally.create(wanted.saturating_sub(counted), if seen.has_fallback { Source::LastGood } else { Source::Goal });
    }
}

fn replace_failed(seen: &Observed, tally: &mut Tally) {
    if seen.may_replace {
        tally.delete(usize::MAX, |member| member.health == Health::Failed);
    }
}
