//! How many writes and cloud calls work takes. Here the counts depend on no clock.

use serde_json::{Value, json};

use crate::simulation::{
    World,
    user::{DEPLOYMENTS, image, template},
};

#[test]
fn a_hundred_machines_are_created_replaced_and_deleted_within_their_counts() {
    let mut world = World::settled(1, 0, json!({"rollout": {"maxSurge": "25%"}}));
    (world.cloud.boot_seconds, world.is_instant) = ((0.0, 0.0), true);
    let mut cost = |spec: Value| {
        let before = (world.management_writes, world.cloud.calls.len());
        world.edit(DEPLOYMENTS, "workers", spec);
        world.settle();
        (world.management_writes - before.0, world.cloud.calls.len() - before.1)
    };
    let costs = [json!({"replicas": 100}), template(image("new")), json!({"replicas": 0})].map(&mut cost);
    let limits = [(520, 5), (920, 30), (420, 5)];
    assert!(costs.iter().zip(limits).all(|(cost, most)| cost.0 <= most.0 && cost.1 <= most.1), "{costs:?}");
}
