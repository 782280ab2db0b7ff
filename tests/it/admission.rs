//! What the API server refuses, and that `create cluster --dry-run` refuses the same without one.

use serde_json::{Value, json};

use crate::harness::*;

fn cluster(spec: Value) -> Value {
    object("Cluster", "demo", spec)
}

fn local(network: Value) -> Value {
    cluster(json!({"provider": {"local": {}}, "network": network}))
}

#[test]
fn bad_objects_are_refused_with_the_field_the_value_and_the_cure() {
    let world = World::without_manager();
    let template = |spec: Value| deployment("pool", 1, json!({"template": {"spec": spec}}));
    let cases = [
        (cluster(json!({"provider": {}})), &["spec.provider", "exactly one of"][..]),
        (cluster(json!({"provider": {"sim": {}}})), &["existing.kubeconfigSecretRef"]),
        (local(json!({"podCIDR": "10.244.0.0"})), &["spec.network.podCIDR", "\"10.244.0.0\"", "such as 10.244.0.0/16"]),
        (local(json!({"podCIDR": "10.96.0.0/16"})), &["spec.network", "overlap"]),
        (machine("m", json!({"version": "1.34"})), &["spec.version", "\"1.34\"", "v1.34.3"]),
        (machine("m", json!({"version": "v1.30.2_x"})), &["spec.version", "\"v1.30.2_x\"", "v1.34.3"]),
        (machine("m", json!({"role": "Master"})), &["spec.role", "Master", "ControlPlane"]),
        (machine(&"m".repeat(64), json!({})), &["metadata.name", "63"]),
        (
            machine("m", json!({"vm": {"image": {"id": "a", "name": "b"}}})),
            &["spec.vm.image", "exactly one of: id, name"],
        ),
        (machine("m", json!({"node": {"labels": {"a b": "c"}}})), &["spec.node.labels", "example.com/tier"]),
        (machine("m", json!({"node": {"labels": {"a": "c d"}}})), &["spec.node.labels", "\"c d\""]),
        (
            machine("m", json!({"bootstrap": {"files": [{"path": "motd", "content": ""}]}})),
            &["files[0].path", "\"motd\"", "/etc/motd"],
        ),
        (
            machine("m", json!({"bootstrap": {"kubeletArgs": {"--max-pods": "64"}}})),
            &["kubeletArgs", "without its dashes"],
        ),
        (machine("m", json!({"bootstrap": {"kubeletArgs": {"v": "2\" --x"}}})), &["kubeletArgs", "quotes"]),
        (deployment("pool", 1, json!({"minReady": "10"})), &["spec.minReady", "\"10\"", "90s"]),
        (deployment("pool", 1, json!({"rollout": {"maxSurge": "abc"}})), &["spec.rollout.maxSurge", "1 or 25%"]),
        (
            deployment("pool", 1, json!({"rollout": {"maxSurge": 0, "maxUnavailable": "0%"}})),
            &["spec.rollout", "both 0"],
        ),
        (machine("m", json!({"vm": {"tags": {"aws:name": "a"}}})), &["spec.vm.tags", "aws:"]),
        (deployment("pool", 1, json!({"replicas": -1})), &["spec.replicas", "-1", "0"]),
        (deployment("pool", 20_001, json!({})), &["spec.replicas", "20000"]),
        (
            machine("m", json!({"bootstrap": {"files": [{"path": "/a", "content": "a".repeat(131_073)}]}})),
            &["files[0].content", "131072"],
        ),
        (
            machine("m", json!({"bootstrap": {"files": vec![json!({"path": "/a", "content": ""}); 65]}})),
            &["bootstrap.files", "64"],
        ),
        (
            deployment("pool", 2, json!({"template": {"spec": {"role": "ControlPlane"}}})),
            &["replicas", "control plane"],
        ),
        (template(json!({"role": "ControlPlane", "vm": {"capacity": "Spot"}})), &["spot", "vm.capacity"]),
        (template(json!({"role": "ControlPlane", "version": "1.30.1"})), &["v1.31.0 or later"]),
    ];
    for (object, parts) in cases {
        assert_says(&world.try_apply(std::slice::from_ref(&object)).failed(1), parts);
        assert_says(
            &run(&mut world.home.command("create cluster --dry-run -f -"), &object.to_string()).failed(1),
            parts,
        );
    }
    assert_eq!(world.kubectl("get drover -o name").ok(), "");
}

#[test]
fn what_cannot_change_is_refused_through_edits_and_scale() {
    let world = World::without_manager();
    let control_plane = deployment("pool", 1, json!({"template": {"spec": {"role": "ControlPlane"}}}));
    world.apply(&[local(json!({})), control_plane, machine("m", json!({"providerID": "sim://a"}))]);
    for (object, spec, part) in [
        ("cluster/demo", json!({"network": {"podCIDR": "10.1.0.0/16"}}), "podCIDR cannot change"),
        ("machine/m", json!({"clusterName": "other"}), "spec.clusterName"),
        ("machine/m", json!({"role": "ControlPlane"}), "role cannot change"),
        ("machine/m", json!({"providerID": null}), "providerID cannot be changed"),
    ] {
        assert_says(&world.try_patch(object, json!({"spec": spec})).failed(1), &[part]);
    }
    assert_says(&world.kubectl("scale md pool --replicas 2").failed(1), &["control plane"]);
    // Writing out a default changes nothing.
    world.patch("cluster/demo", json!({"spec": {"network": {"podCIDR": "10.244.0.0/16"}}}));
    world.patch("machine/m", json!({"spec": {"role": "Worker"}}));
}

#[test]
fn naming_a_secret_needs_the_right_to_read_it() {
    let world = World::without_manager();
    let grant = |role: &str, rules: &str| {
        world.kubectl(&format!("create role {role} {rules}")).ok();
        world.kubectl(&format!("create rolebinding {role} --role {role} --user tenant")).ok();
    };
    let cluster =
        cluster(json!({"provider": {"sim": {}}, "existing": {"kubeconfigSecretRef": {"name": "prod"}}})).to_string();
    let create = || run(&mut world.command("create --as tenant --dry-run=server -f -"), &cluster);

    grant("clusters", "--verb create --resource clusters.cluster.drover.dev");
    until("the policy is enforced", create, |ran| ran.stderr.contains("right to get secrets/prod"));
    grant("secret", "--verb get --resource secrets --resource-name prod");
    until("it is allowed", create, |ran| ran.status == 0);
}
