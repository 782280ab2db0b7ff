//! The settings of a Machine that cannot be changed live.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{MachineConfig, Version, is_default, names, to_json};

pub(crate) const EVICTING_TAINTS: &str = "node.taints";

pub const CERT_SANS: &str = "bootstrap.kubeadm.apiServer.certSANs";
pub const ETCD: &str = "bootstrap.kubeadm.etcd";

/// Each setting that differs from its default, by its path in the spec.
///
/// Defaults are left out, so a field that a later drover adds changes no fingerprint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub version: Version,
    #[serde(default, skip_serializing_if = "is_default")]
    pub fields: BTreeMap<String, String>,
}

impl Fingerprint {
    pub fn of(config: &MachineConfig) -> Self {
        let (vm, bootstrap) = (&config.vm, &config.bootstrap);
        let mut taints: Vec<_> =
            config.node.taints.iter().filter(|taint| taint.evicts()).map(ToString::to_string).collect();
        taints.sort();
        let fields = [
            (EVICTING_TAINTS, (!taints.is_empty()).then(|| taints.join(" "))),
            ("vm.image", shown(&vm.image)),
            ("vm.diskGiB", shown(&vm.disk_gib)),
            ("vm.capacity", shown(&vm.capacity)),
            ("vm.aws", shown(&vm.aws.clone().unwrap_or_default())),
            ("vm.gce", shown(&vm.gce.clone().unwrap_or_default())),
            ("bootstrap.files", hidden(&bootstrap.files)),
            ("bootstrap.preCommands", hidden(&bootstrap.pre_commands)),
            ("bootstrap.postCommands", hidden(&bootstrap.post_commands)),
            ("bootstrap.kubeadm.apiServer", hidden(&bootstrap.kubeadm.api_server.component)),
            (CERT_SANS, shown(&bootstrap.kubeadm.api_server.cert_sans)),
            ("bootstrap.kubeadm.controllerManager", hidden(&bootstrap.kubeadm.controller_manager)),
            ("bootstrap.kubeadm.scheduler", hidden(&bootstrap.kubeadm.scheduler)),
            (ETCD, shown(&bootstrap.kubeadm.etcd)),
            ("bootstrap.kubeletArgs", shown(&bootstrap.kubelet_args)),
        ];
        let fields = fields.into_iter().filter_map(|(path, value)| Some((path.to_owned(), value?))).collect();
        Self { version: config.version, fields }
    }

    pub fn evicting_taints(&self) -> impl Iterator<Item = &str> {
        self.fields.get(EVICTING_TAINTS).into_iter().flat_map(|taints| taints.split(' '))
    }

    /// Whether any setting whose path has this prefix is different in `other`.
    pub fn differs(&self, other: &Self, prefix: &str) -> bool {
        let mut paths = self.fields.keys().chain(other.fields.keys()).filter(|path| path.starts_with(prefix));
        paths.any(|path| self.fields.get(path) != other.fields.get(path))
    }

    pub fn checksum(&self) -> String {
        let version = self.version.to_string();
        let fields = self.fields.iter().flat_map(|(path, value)| [path.as_str(), value.as_str()]);
        names::digest(&std::iter::once(version.as_str()).chain(fields).collect::<Vec<_>>(), 16)
    }
}

/// The value as messages quote it, or its digest if it is long.
fn shown<T: Default + PartialEq + Serialize>(value: &T) -> Option<String> {
    const LONGEST: usize = 120;
    let text = canonical(value)?;
    if text.len() > LONGEST { hidden(value) } else { Some(text.trim_matches('"').to_owned()) }
}

/// The digest of a value that may be large or hold a secret.
fn hidden<T: Default + PartialEq + Serialize>(value: &T) -> Option<String> {
    Some(format!("digest:{}", names::digest(&[&canonical(value)?], 16)))
}

fn canonical<T: Default + PartialEq + Serialize>(value: &T) -> Option<String> {
    (!is_default(value)).then(|| {
        let mut json = to_json(value);
        // Any crate in the build can turn on serde_json's `preserve_order`.
        json.sort_all_objects();
        json.to_string()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn checksum(spec: serde_json::Value) -> String {
        Fingerprint::of(&serde_json::from_value(spec).unwrap()).checksum()
    }

    #[test]
    fn a_default_counts_the_same_written_or_not() {
        let written =
            json!({"version": "1.34.3", "role": "Worker", "vm": {"capacity": "OnDemand"}, "bootstrap": {"files": []}});
        assert_eq!(checksum(written), checksum(json!({"version": "v1.34.3"})));
    }

    #[test]
    fn checksums_never_change_since_a_change_would_start_a_rollout() {
        let spec = json!({
            "version": "v1.34.3",
            "vm": {"image": {"id": "a"}, "diskGiB": 40, "capacity": "Spot"},
            "bootstrap": {
                "files": [{"path": "/a", "content": "b", "permissions": "0600"}],
                "preCommands": ["c"], "postCommands": ["d"], "kubeletArgs": {"max-pods": "64"},
            },
        });
        assert_eq!(checksum(spec), "x4q5jwkdvtpjh2rx");
    }
}
