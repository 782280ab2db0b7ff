# shellcheck shell=bash
# shellcheck disable=SC2154 # node.sh sets refused_flag.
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

# try_flags PROGRAM TAG FLAG...: has a program of the control plane parse its flags, while the old one still runs.
# It is the program of the image that runs now, or of the same image with TAG, unless that is empty.
try_flags() {
  local image root=/run/drover/image-$1-$$ said status=0
  image=$(sed -n 's/^ *image: //p' "/etc/kubernetes/manifests/$1.yaml")
  [[ -z $2 ]] || image=${image%:*}:$2
  mkdir -p "$root"
  if ! mount_image "$image" "$root" >/dev/null; then
    echo "drover: cannot open $image, so the flags of $1 are not tried beforehand"
    return
  fi
  said=$("$root/usr/local/bin/$1" "${@:3}" --help 2>&1) || status=$?
  ctr --namespace k8s.io images unmount --rm "$root" >/dev/null
  if ((status != 0)) && said=$(grep -E -m 1 "$refused_flag" <<<"$said"); then
    echo "$1: $said"
    echo "nothing was changed on this node"
    return 1
  fi
}

# mount_image IMAGE DIRECTORY
mount_image() {
  local ctr=(ctr --namespace k8s.io images)
  if [[ -z $("${ctr[@]}" list --quiet "name==$1") ]]; then
    "${ctr[@]}" pull --hosts-dir /etc/containerd/certs.d "$1" || return
  fi
  "${ctr[@]}" mount "$1" "$2"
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
