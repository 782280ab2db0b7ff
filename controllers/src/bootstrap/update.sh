# shellcheck shell=bash
# The functions that an update in place adds to those of the boot script.

# upgrade_node VERSION: the first control plane node upgrades the cluster; all others follow what it has stored.
upgrade_node() {
  local stored
  mkdir -p /etc/kubernetes/manifests
  if [[ -e /etc/kubernetes/admin.conf ]]; then
    stored=$(admin --namespace kube-system get configmap kubeadm-config --output yaml)
    if ! grep -qE "kubernetesVersion: $1\$" <<<"$stored"; then
      kubeadm upgrade apply "$1" --yes --config /run/drover/kubeadm.yaml
      return
    fi
  fi
  kubeadm upgrade node --config /run/drover/kubeadm.yaml
}

# edit_kubeadm_flags REMOVED_FLAG...: takes flags that the new kubelet would exit on out of those that kubeadm wrote.
# It also pins the Node's name there. That keeps the list from being empty, on which kubeadm 1.35.0 fails.
edit_kubeadm_flags() {
  local file=/var/lib/kubelet/kubeadm-flags.env flag name flags kept=()
  read -ra flags <<<"$(sed -E 's/^KUBELET_KUBEADM_ARGS="(.*)"$/\1/' "$file")"
  for flag in "${flags[@]}"; do
    name=${flag%%=*}
    [[ " hostname-override $* " == *" ${name#--} "* ]] || kept+=("$flag")
  done
  kept+=("--hostname-override=$(</etc/drover/node-name)")
  write_file "$file" 0644 "KUBELET_KUBEADM_ARGS=\"${kept[*]}\""$'\n'
}

# switch_kubelet VERSION SUMS FLAGS: if the new kubelet does not stay up, the old one is put back.
switch_kubelet() {
  local program flags
  program=$(readlink -f /usr/local/bin/kubelet)
  flags=$(</etc/drover/kubelet.env)
  install_program kubelet "$1" "$2"
  set_kubelet_flags "$3"
  if ! restart_kubelet; then
    kubelet_error
    ln -sfn "$program" /usr/local/bin/kubelet
    write_file /etc/drover/kubelet.env 0644 "$flags"$'\n'
    systemctl restart kubelet
    echo "the new kubelet did not stay up, so the old one was put back"
    return 1
  fi
}

restart_kubelet() {
  local first
  systemctl restart kubelet
  first=$(systemctl show --value --property MainPID kubelet)
  sleep 4
  [[ $first != 0 && $first == "$(systemctl show --value --property MainPID kubelet)" ]]
}

# reissue_serving_certificate: kubeadm makes a new one only where there is none. The API server loads it by itself.
reissue_serving_certificate() {
  local pki=/etc/kubernetes/pki
  admin --namespace kube-system get configmap kubeadm-config --output 'jsonpath={.data.ClusterConfiguration}' >/run/drover/cluster.yaml
  mv "$pki"/apiserver.{crt,key} /run/drover/
  if ! kubeadm init phase certs apiserver --config /run/drover/cluster.yaml; then
    mv /run/drover/apiserver.{crt,key} "$pki/"
    return 1
  fi
}

# renew_certificates: the components read them only when they start, and the kubelet starts those that have ended.
renew_certificates() {
  kubeadm certs renew all
  pkill --exact 'etcd|kube-apiserver|kube-controller|kube-scheduler'
  sleep 5
}

# await_api_server: the node's own, and for long enough to outlast a restart by the new kubelet.
await_api_server() {
  local ready=0 deadline=$((SECONDS + 300))
  while ((ready < 10)); do
    if ((SECONDS > deadline)); then
      echo "the API server on this node is not ready"
      return 1
    fi
    if own_api_server get --raw /readyz &>/dev/null; then
      ready=$((ready + 1))
    else
      ready=0
    fi
    sleep 1
  done
}
