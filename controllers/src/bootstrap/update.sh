# shellcheck shell=bash
# The functions that an update in place adds to those of the boot script.

# upgrade_node VERSION: the first control plane node upgrades the cluster; all others follow what it has stored.
upgrade_node() {
  local admin=/etc/kubernetes/admin.conf stored
  if [[ -e $admin ]]; then
    stored=$(kubectl --kubeconfig "$admin" --namespace kube-system get configmap kubeadm-config --output yaml)
    if ! grep -qE "kubernetesVersion: $1\$" <<<"$stored"; then
      kubeadm upgrade apply "$1" --yes --config /run/drover/kubeadm.yaml
      return
    fi
  fi
  kubeadm upgrade node --config /run/drover/kubeadm.yaml
}

# switch_kubelet VERSION FLAGS: if the new kubelet does not stay up, the old one is put back.
switch_kubelet() {
  local program flags
  program=$(readlink -f /usr/local/bin/kubelet)
  flags=$(</etc/drover/kubelet.env)
  install_program kubelet "$1"
  set_kubelet_flags "$2"
  if ! restart_kubelet; then
    journalctl --unit kubelet --since -10s --output cat | grep -E '^(E[0-9]|[Ee]rror)' | tail -n 1 || true
    ln -sfn "$program" /usr/local/bin/kubelet
    write_file /etc/drover/kubelet.env 0644 "$flags"$'\n'
    systemctl restart kubelet
    echo "the new kubelet did not stay up, so the old one was put back"
    exit 1
  fi
}

restart_kubelet() {
  local first
  systemctl restart kubelet
  first=$(systemctl show --value --property MainPID kubelet)
  sleep 4
  [[ $first != 0 && $first == "$(systemctl show --value --property MainPID kubelet)" ]]
}
