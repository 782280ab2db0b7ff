//! Ways in which machine operators fail, each played out once. The invariants are judged all along.

mod boots;
mod control_plane;
mod costs;
mod launches;
mod pools;
mod tenants;
mod watches;

use drover_api::{Machine, Phase};
use serde_json::{Value, json};

use super::{World, user::verdict};

impl World {
    fn settled(members: u32, workers: u32, spec: Value) -> Self {
        let mut world = Self::declare(0, members, workers, spec);
        world.settle();
        world
    }

    fn scale(&mut self, pool: &str, replicas: u32) {
        self.edit("machinedeployments", pool, json!({"replicas": replicas}));
    }

    #[track_caller]
    fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        assert!(self.run_until(super::minutes(60), holds), "it never came to that: {:?}", self.unsettled());
    }

    /// Watches one thing at every moment until all is Ready, and returns each value that it took.
    fn values<T: Ord>(&mut self, measure: impl Fn(&Self) -> T) -> Vec<T> {
        let seen = std::cell::RefCell::new(std::collections::BTreeSet::new());
        self.until(|world| {
            seen.borrow_mut().insert(measure(world));
            world.unsettled().is_none()
        });
        Vec::from_iter(seen.into_inner())
    }

    fn phases(&self, pool: &str) -> Vec<Phase> {
        self.machines(pool).iter().filter_map(Machine::phase).collect()
    }

    fn says(&self, plural: &str, name: &str) -> String {
        let said = verdict(self.management.get(plural, name).unwrap()).unwrap();
        format!("{}: {}", said.reason, said.message)
    }

    fn calls(&self, kind: &str) -> usize {
        self.cloud.calls.iter().filter(|(name, _)| *name == kind).count()
    }

    fn owner_of(&self, host: &str) -> String {
        self.cloud.hosts[host].member.name.clone()
    }
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}
