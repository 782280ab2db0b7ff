//! Decides every create and delete among the Machines of one pool.

use std::collections::BTreeMap;

use drover_api::{DeletionOrder, Timestamp};

use super::member::{Health, Member};

pub struct Observed<'a> {
    pub replicas: usize,
    pub zones: &'a [String],
    pub order: DeletionOrder,
    /// A control plane's replacement cannot start while the old Machine holds the data.
    pub waits_for_leavers: bool,
    /// The backoff after the last failure has passed.
    pub may_replace: bool,
    pub members: &'a [Member],
}

/// One write. Machines are named by their index in `members`.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Create { zone: Option<String> },
    Delete(usize),
}

pub fn plan(seen: &Observed) -> Vec<Action> {
    let mut staying = Staying::new(seen);
    let mut actions = Vec::new();
    // Without a Machine's status there is no telling which is the best to lose.
    if !staying.members().any(|member| member.health == Health::Unobserved) {
        let excess = staying.len().saturating_sub(seen.replicas);
        actions.extend(staying.take(excess, |_| true).into_iter().map(Action::Delete));
    }
    if seen.may_replace {
        let failed = staying.take(usize::MAX, |member| member.health == Health::Failed);
        actions.extend(failed.into_iter().map(Action::Delete));
    }
    let taken = if seen.waits_for_leavers { seen.members.len() } else { staying.len() };
    if !staying.members().any(|member| member.health == Health::Doomed) {
        actions.extend((taken..seen.replicas).map(|_| Action::Create { zone: staying.place() }));
    }
    actions
}

/// The Machines that will be left once the actions so far have been carried out.
struct Staying<'a> {
    seen: &'a Observed<'a>,
    indexes: Vec<usize>,
    per_zone: BTreeMap<Option<&'a str>, usize>,
}

impl<'a> Staying<'a> {
    fn new(seen: &'a Observed<'a>) -> Self {
        let indexes: Vec<_> = (0..seen.members.len()).filter(|&index| !seen.members[index].leaving).collect();
        let mut per_zone = BTreeMap::new();
        indexes.iter().for_each(|&index| *per_zone.entry(seen.members[index].zone.as_deref()).or_default() += 1);
        Self { seen, indexes, per_zone }
    }

    fn len(&self) -> usize {
        self.indexes.len()
    }

    fn members(&self) -> impl Iterator<Item = &'a Member> {
        self.indexes.iter().map(|&index| &self.seen.members[index])
    }

    /// The emptiest zone, for one more Machine.
    fn place(&mut self) -> Option<String> {
        let zone =
            self.seen.zones.iter().min_by_key(|zone| self.per_zone.get(&Some(zone.as_str())).copied().unwrap_or(0))?;
        *self.per_zone.entry(Some(zone)).or_default() += 1;
        Some(zone.clone())
    }

    /// Takes out up to `count` eligible Machines: the least worth keeping, then from the fullest zone, then by age.
    fn take(&mut self, count: usize, eligible: impl Fn(&Member) -> bool) -> Vec<usize> {
        if count == 0 {
            return Vec::new();
        }
        let members = self.seen.members;
        let urgency = |index: usize| {
            let age = members[index].created.duration_since(Timestamp::UNIX_EPOCH);
            (if self.seen.order == DeletionOrder::Newest { age } else { -age }, index)
        };
        let mut ranks: BTreeMap<u8, BTreeMap<Option<&str>, Vec<usize>>> = BTreeMap::new();
        for &index in self.indexes.iter().filter(|&&index| !members[index].untouchable && eligible(&members[index])) {
            ranks
                .entry(members[index].worth())
                .or_default()
                .entry(members[index].zone.as_deref())
                .or_default()
                .push(index);
        }
        let mut taken = Vec::new();
        for mut zones in ranks.into_values() {
            zones.values_mut().for_each(|queue| queue.sort_by_key(|&index| urgency(index)));
            while taken.len() < count {
                let heads = zones
                    .iter()
                    .filter_map(|(zone, queue)| Some((self.per_zone[zone], urgency(*queue.last()?), *zone)));
                let Some((.., zone)) = heads.max() else { break };
                taken.extend(zones.get_mut(&zone).and_then(Vec::pop));
                self.per_zone.entry(zone).and_modify(|count| *count -= 1);
            }
        }
        let gone: std::collections::HashSet<_> = taken.iter().collect();
        self.indexes.retain(|index| !gone.contains(index));
        taken
    }
}
