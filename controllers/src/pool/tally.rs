//! A plan in the making. Every action passes through here, which is where the budget is kept.

use std::collections::{BTreeMap, HashSet};

use drover_api::{DeletionOrder, Method, Timestamp};

use super::{
    member::{Health, Member},
    plan::{Action, Observed, Source},
};

pub struct Tally<'a> {
    seen: &'a Observed<'a>,
    pub actions: Vec<Action>,
    /// The fewest Machines that must stay available.
    pub floor: usize,
    available: usize,
    /// Those that have not been Ready for long enough count too. After an outage of the API server, that is all.
    serving: usize,
    /// How many more Machines may exist.
    room: usize,
    staying: Vec<usize>,
    /// Those that have an action, and may have no second.
    touched: HashSet<usize>,
    created: BTreeMap<&'a str, usize>,
}

impl<'a> Tally<'a> {
    pub fn new(seen: &'a Observed<'a>) -> Self {
        let members = seen.members;
        let is_rolling =
            seen.has_fallback || members.iter().any(|member| member.is_outdated() || member.is_busy() || member.spare);
        let vms = members.iter().filter(|member| !member.has_lost_vm).count();
        let room = match () {
            () if seen.one_at_a_time
                && members.iter().any(|member| !member.leaving && member.health == Health::Joining) =>
            {
                0
            }
            () if seen.one_at_a_time => (seen.replicas + 1).saturating_sub(vms).min(1),
            // Machines that are leaving still have their VMs, so they count.
            () if is_rolling => (seen.replicas + seen.budget.surge).saturating_sub(vms),
            () => usize::MAX,
        };
        Self {
            seen,
            actions: Vec::new(),
            floor: seen.replicas.saturating_sub(seen.budget.unavailable),
            available: members.iter().filter(|member| member.is_available()).count(),
            serving: members.iter().filter(|member| member.serves()).count(),
            room,
            staying: (0..members.len()).filter(|&index| !members[index].leaving).collect(),
            touched: HashSet::new(),
            created: BTreeMap::new(),
        }
    }

    pub fn staying(&self) -> impl Iterator<Item = &'a Member> {
        self.staying.iter().map(|&index| &self.seen.members[index])
    }

    pub fn count(&self, counts: impl Fn(&Member) -> bool) -> usize {
        self.staying().filter(|member| counts(member)).count()
    }

    pub fn move_all(&mut self, eligible: impl Fn(&Member) -> bool) {
        for &index in &self.staying {
            let member = &self.seen.members[index];
            if !member.untouchable && eligible(member) {
                self.touched.insert(index);
                self.actions.push(Action::Move(index));
            }
        }
    }

    /// Deletes up to `count` of the eligible Machines, as far as the budget allows.
    pub fn delete(&mut self, count: usize, eligible: impl Fn(&Member) -> bool) {
        let picked = self.pick(count, eligible, |_| true);
        self.remove(picked);
    }

    /// The same for a scale-down, in which a marked Machine goes whatever the state of the others.
    pub fn shrink(&mut self, count: usize, eligible: impl Fn(&Member) -> bool) {
        let picked = self.pick(count, eligible, |member| !member.marked);
        self.remove(picked);
    }

    fn remove(&mut self, picked: Vec<usize>) {
        let gone: HashSet<_> = picked.iter().copied().collect();
        self.staying.retain(|index| !gone.contains(index));
        self.actions.retain(|action| !matches!(action, Action::Move(index) if gone.contains(index)));
        self.actions.extend(picked.into_iter().map(Action::Delete));
    }

    /// Updates up to `count` of the eligible Machines in place, as far as the budget allows, and returns how many.
    pub fn update(&mut self, count: usize, eligible: impl Fn(&Member) -> bool) -> usize {
        // An update needs a kubelet that answers.
        let picked = self.pick(count, |member| member.health == Health::Available && eligible(member), |_| true);
        let count = picked.len();
        self.actions.extend(picked.into_iter().map(Action::Update));
        count
    }

    /// Creates up to `count` Machines, each in the emptiest zone, as far as the surge allows, and returns how many.
    pub fn create(&mut self, count: usize, source: Source) -> usize {
        let count = count.min(self.room);
        self.room -= count;
        let zones = self.seen.zones[usize::from(source == Source::LastGood)];
        // A zone counts as it will be once the rollout is over.
        let stays = |member: &Member| source == Source::LastGood || member.needs != Some(Method::Recreate);
        let sizes: Vec<_> = zones
            .iter()
            .filter(|_| count > 0)
            .map(|zone| self.count(|member| stays(member) && member.zone.as_ref() == Some(zone)))
            .collect();
        for _ in 0..count {
            let emptiest = zones
                .iter()
                .zip(&sizes)
                .min_by_key(|(zone, size)| *size + self.created.get(zone.as_str()).unwrap_or(&0));
            let zone = emptiest.map(|(zone, _)| zone);
            zone.into_iter().for_each(|zone| *self.created.entry(zone).or_default() += 1);
            self.actions.push(Action::Create(source, zone.cloned()));
        }
        count
    }

    /// The least worth keeping, then from the fullest zone, then by age.
    fn pick(
        &mut self,
        count: usize,
        eligible: impl Fn(&Member) -> bool,
        is_budgeted: impl Fn(&Member) -> bool,
    ) -> Vec<usize> {
        let members = self.seen.members;
        let is_open = |index: usize| {
            !(members[index].untouchable || self.touched.contains(&index) && members[index].is_outdated())
        };
        let mut ranks: BTreeMap<u8, BTreeMap<Option<&str>, Vec<usize>>> = BTreeMap::new();
        for &index in self.staying.iter().filter(|&&index| count > 0 && eligible(&members[index]) && is_open(index)) {
            ranks
                .entry(members[index].worth())
                .or_default()
                .entry(members[index].zone.as_deref())
                .or_default()
                .push(index);
        }
        let mut sizes: BTreeMap<Option<&str>, usize> = BTreeMap::new();
        self.staying()
            .filter(|_| !ranks.is_empty())
            .for_each(|member| *sizes.entry(member.zone.as_deref()).or_default() += 1);
        let order = self.seen.order;
        let urgency = |index: usize| {
            let birth = members[index].created.duration_since(Timestamp::UNIX_EPOCH);
            (if order == DeletionOrder::Newest { birth } else { -birth }, index)
        };

        let mut picked = Vec::new();
        for mut zones in ranks.into_values() {
            zones.values_mut().for_each(|queue| queue.sort_by_key(|&index| urgency(index)));
            while picked.len() < count {
                let heads =
                    zones.iter().filter_map(|(zone, queue)| Some((sizes[zone], urgency(*queue.last()?), *zone)));
                let Some(index) = heads.max().and_then(|(.., zone)| zones.get_mut(&zone)?.pop()) else { break };
                let member = &members[index];
                let left = if member.is_available() { self.available } else { self.serving };
                // Taking a worthier one instead would be no cheaper.
                if member.serves() && is_budgeted(member) && left <= self.floor {
                    return self.touch(picked);
                }
                self.available -= usize::from(member.is_available());
                self.serving -= usize::from(member.serves());
                sizes.entry(member.zone.as_deref()).and_modify(|size| *size -= 1);
                picked.push(index);
            }
        }
        self.touch(picked)
    }

    fn touch(&mut self, picked: Vec<usize>) -> Vec<usize> {
        self.touched.extend(&picked);
        picked
    }
}
