//! The boot script that every provider's VMs run.

use std::collections::BTreeMap;

use drover_api::{Fingerprint, Mirror, Purpose, Role, Update, Version, keys};
use drover_provider::{BootProfile, Error, UserData};
use serde_json::{Value, json};

use super::{Boot, Mode, kubeadm};

/// Well within the Secret that stores a launch. A cloud may take less.
const MOST_USER_DATA: usize = 512 << 10;

/// A shell script made of the functions in `node.sh`, and calls to them.
struct Script(String);

impl Script {
    fn new(mirror: &Mirror) -> Result<Self, Error> {
        let mut script = Self(format!("#!/bin/bash\n{}\n", include_str!("node.sh")));
        mirror.files.iter().try_for_each(|url| script.call("use_mirror", &[url]))?;
        Ok(script)
    }

    /// Adds shell of drover's own.
    fn raw(&mut self, shell: &str) {
        self.0.push_str(shell);
        self.0.push('\n');
    }

    /// Adds a call whose arguments stay text, whatever they hold.
    fn call(&mut self, function: &str, arguments: &[&str]) -> Result<(), Error> {
        let arguments = shlex::try_join(arguments.iter().copied());
        let arguments = arguments
            .map_err(|_| Error::invalid("bootstrap holds a NUL character, which no script can carry; remove it"))?;
        self.raw(&format!("{function} {arguments}"));
        Ok(())
    }
}

pub fn user_data(boot: &Boot) -> Result<UserData, Error> {
    let (config, mut script) = (boot.config, Script::new(&boot.cluster.mirror)?);
    let (version, kubeadm_version) = (config.version.to_string(), boot.kubeadm_version.to_string());
    for file in &config.bootstrap.files {
        script.call("write_file", &[&file.path, file.permissions.as_deref().unwrap_or("0644"), &file.content])?;
    }
    for command in &config.bootstrap.pre_commands {
        script.call("run_command", &[command])?;
    }
    script.raw(&boot.made.boot.identity);
    if boot.made.boot.installs_runtime {
        script.raw(include_str!("runtime.sh"));
        script.call(
            "install_runtime",
            &[&boot.made.boot.task_image, boot.cluster.mirror.registry.as_deref().unwrap_or_default()],
        )?;
    }
    script.call("install_program", &["kubelet", &version])?;
    script.call("install_program", &["kubeadm", &kubeadm_version])?;
    if config.role == Role::ControlPlane {
        script.call("install_program", &["kubectl", &version])?;
    }
    script.call(r#"configure_kubelet "$provider_id" "$zone""#, &[&kubelet_flags(&config.bootstrap.kubelet_args)])?;

    let documents: Vec<_> = kubeadm::documents(boot).iter().map(Value::to_string).collect();
    script
        .call("write_file", &["/run/drover/kubeadm.yaml", "0600", &format!("---\n{}\n", documents.join("\n---\n"))])?;
    match boot.mode {
        Mode::Init { .. } => {
            script.raw(r#"init_cluster "$node_name""#);
            for manifest in &boot.made.boot.manifests {
                script.call("apply_manifest", &[manifest])?;
            }
        }
        Mode::Join { server, .. } => {
            let discovery = server.kubeconfig("cluster", json!({"token": boot.token.expose()}));
            script.call("write_file", &[kubeadm::DISCOVERY_FILE, "0600", &discovery.to_string()])?;
            script.raw(r#"join_cluster "$node_name""#);
        }
    }
    if config.role == Role::ControlPlane {
        script.call("note_certificates", &[keys::CERTIFICATES_EXPIRE])?;
    }
    for command in &config.bootstrap.post_commands {
        script.call("run_command", &[command])?;
    }
    let size = json!(script.0).to_string().len();
    if size > MOST_USER_DATA {
        let why = format!(
            "bootstrap: the user data has {size} bytes, and the most is {MOST_USER_DATA}; fetch large files in a command"
        );
        return Err(Error::invalid(why));
    }
    Ok(UserData(script.0))
}

/// The script that updates a running node, which has `from`.
pub fn update_script(
    role: Role,
    from: &Fingerprint,
    update: &Update,
    kubeadm_version: Version,
    profile: &BootProfile,
    mirror: &Mirror,
) -> Result<String, Error> {
    let (mut script, version) = (Script::new(mirror)?, update.to.version.to_string());
    script.raw(include_str!("update.sh"));
    let (to, is_control_plane) = (&update.to, role == Role::ControlPlane);
    if from.version != to.version {
        script.call("install_program", &["kubeadm", &kubeadm_version.to_string()])?;
        if is_control_plane {
            script.call("install_program", &["kubectl", &version])?;
        }
    }
    if from.version != to.version || to.differs(from, "bootstrap.kubeadm") {
        let document = kubeadm::upgrade_document(from, to, profile);
        script.call("write_file", &["/run/drover/kubeadm.yaml", "0600", &format!("---\n{document}\n")])?;
        if to.differs(from, drover_api::CERT_SANS) {
            script.raw("reissue_serving_certificate");
        }
        script.call("upgrade_node", &[&version])?;
    }
    if from.version != to.version || to.differs(from, "bootstrap.kubeletArgs") {
        script.call("switch_kubelet", &[&version, &kubelet_flags(&update.kubelet_args)])?;
    }
    if update.purpose == Purpose::RenewCertificates {
        script.raw("renew_certificates");
    }
    if is_control_plane {
        script.raw("await_api_server");
        script.call("note_certificates", &[keys::CERTIFICATES_EXPIRE])?;
    }
    Ok(script.0)
}

fn kubelet_flags(arguments: &BTreeMap<String, String>) -> String {
    let flags: Vec<_> = arguments.iter().map(|(flag, value)| format!("--{flag}={value}")).collect();
    flags.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_stays_text() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a dir/$(touch ran)'\"");
        let text = "$(touch ran) `touch ran` '; touch ran #\nEOF\n\\n %s !! é\r\n";
        let mut script = Script::new(&Mirror::default()).unwrap();
        script.call("write_file", &[path.to_str().unwrap(), "0640", text]).unwrap();

        let mut bash = std::process::Command::new("bash");
        assert!(bash.args(["-c", &script.0]).current_dir(&directory).status().unwrap().success());
        assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
        assert!(!directory.path().join("ran").exists());
    }
}
