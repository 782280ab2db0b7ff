# shellcheck shell=bash
# The functions of the boot script. The manager appends the calls, with every value quoted.
set -euo pipefail
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
dist=/opt/drover/dist
# How Kubernetes' programs and etcd word it.
refused_flag='Error: (unknown flag|invalid argument)|flag provided but not defined|invalid (boolean )?value .* for (flag )?-'
fatal_error='"command failed"|"level":"fatal"'

# The manager looks for "drover: failed" on the console, so that is printed last, and only if the script ends in failure.
set -E
failed_in=
trap 'failed_in=${FUNCNAME[0]:-}' ERR
trap 'status=$?; ((status == 0)) || echo "drover: failed in ${failed_in:-the boot script} with status $status" >&2' EXIT

# write_file PATH MODE TEXT
write_file() {
  mkdir -p "$(dirname "$1")"
  (umask 077 && printf %s "$3" >"$1")
  chmod "$2" "$1"
}

# run_command FIELD TEXT: one of the user's commands, in a shell of its own. Its text may hold a secret, and is not shown.
run_command() {
  bash -e <(printf '%s\n' "$2") || {
    local status=$?
    echo "drover: $1 has failed" >&2
    return "$status"
  }
}

architecture() {
  if [[ $(uname -m) == aarch64 ]]; then echo arm64; else echo amd64; fi
}

# use_mirror URL
use_mirror() {
  mirror=${1%/}/
}

# retry SECONDS COMMAND...
retry() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || return 1
    sleep 2
  done
}

# fetch HOST/PATH TARGET: a transfer that stalls is tried again too.
fetch() {
  local url=${mirror:-https://}$1
  if ! curl --fail --silent --show-error --location --retry 10 --retry-delay 3 --retry-all-errors \
    --connect-timeout 15 --speed-limit 1024 --speed-time 30 --output "$2" "$url"; then
    echo "drover: cannot download $url; check the version, and the VM's route or spec.mirror" >&2
    return 1
  fi
}

# download HOST/PATH SUMS TARGET: ARCH in the path stands for this VM's. SUMS has a word ARCH=SHA256 for each that is known.
download() {
  local file=${1//ARCH/$(architecture)}
  if [[ ! $2 =~ $(architecture)=([0-9a-f]{64}) ]]; then
    echo "drover: there is no SHA-256 for $file; add it to the manager's --node-programs" >&2
    return 1
  fi
  local sum=${BASH_REMATCH[1]}
  mkdir -p "$(dirname "$3")"
  fetch "$file" "$3.partial"
  if ! sha256sum --status --check <<<"$sum  $3.partial"; then
    echo "drover: $file has the wrong SHA-256; check spec.mirror, and the manager's --node-programs" >&2
    return 1
  fi
  chmod 0755 "$3.partial"
  mv "$3.partial" "$3"
}

# install_program NAME VERSION SUMS: an image may have it already, under $dist or on the PATH.
install_program() {
  local program=$dist/$2/$1 sums=$3 file own
  if [[ ! -x $program ]]; then
    own=$(readlink -f "$(command -v "$1")" || true)
    if [[ -n $own ]] && { "$own" --version || "$own" version --output json --client || "$own" version; } 2>/dev/null | grep -E "[ \"]$2(\"|\$)" >/dev/null; then
      [[ $own == "/usr/local/bin/$1" ]] && return
      program=$own
    else
      file=dl.k8s.io/release/$2/bin/linux/$(architecture)/$1
      if [[ -z $sums ]]; then
        # The table does not have this release. What Kubernetes publishes beside a program is its bare sum.
        mkdir -p "$dist/$2"
        fetch "$file.sha256" "$program.sha256"
        sums=$(architecture)=$(<"$program.sha256")
      fi
      download "$file" "$sums" "$program"
    fi
  fi
  ln -sfn "$program" "/usr/local/bin/$1"
}

# set_kubelet_flags FLAGS: they are kept apart from kubeadm's, which an upgrade rewrites.
set_kubelet_flags() {
  write_file /etc/drover/kubelet.env 0644 "DROVER_KUBELET_ARGS=\"$1\""$'\n'
}

# configure_kubelet PROVIDER_ID NODE_NAME ZONE FLAGS
configure_kubelet() {
  set_kubelet_flags "$4"
  write_file /etc/drover/node-name 0644 "$2"
  # The kubelet's certificate is for this name, and a cloud may change the host's name at a reboot.
  local identity="--provider-id=$1 --hostname-override=$2${3:+ --node-labels=topology.kubernetes.io/zone=$3}"
  write_file /etc/drover/identity.env 0644 "DROVER_IDENTITY_ARGS=\"$identity\""$'\n'
  # shellcheck disable=SC2016 # systemd expands these.
  write_file /etc/systemd/system/kubelet.service 0644 '[Unit]
Description=The Kubernetes node agent
Wants=containerd.service
After=containerd.service
ConditionPathExists=/var/lib/kubelet/config.yaml
StartLimitIntervalSec=0

[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=/etc/drover/identity.env
EnvironmentFile=/etc/drover/kubelet.env
ExecStart=/usr/local/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml \
  $KUBELET_KUBEADM_ARGS $DROVER_IDENTITY_ARGS $DROVER_KUBELET_ARGS
Restart=always
RestartSec=1

[Install]
WantedBy=multi-user.target
'
  # A kubelet package of the image's own would override the unit.
  rm -f /{etc,lib,usr/lib}/systemd/system/kubelet.service.d/10-kubeadm.conf
  # The kubelet logs an error each second while its directory of static pods is missing.
  mkdir -p /etc/drover/patches /etc/kubernetes/manifests
  systemctl enable kubelet.service
}

# run_kubeadm ARGUMENTS...: for init and join.
run_kubeadm() {
  local status=0 kubeadm watcher
  kubeadm "$@" --config /run/drover/kubeadm.yaml --node-name "$(</etc/drover/node-name)" &
  kubeadm=$!
  # kubeadm would wait four minutes for a program that can never start.
  { until is_hopeless; do sleep 2; done && kill "$kubeadm"; } &>/dev/null &
  watcher=$!
  wait "$kubeadm" || status=$?
  kill "$watcher" 2>/dev/null || true
  rm -r /run/drover
  ((status == 0)) && return
  # kubeadm only says that something is not healthy.
  pod_errors "$fatal_error|$refused_flag" || true
  kubelet_error
  return 1
}

# is_hopeless: the kubelet keeps exiting, or a program of the control plane refuses its flags.
is_hopeless() {
  (($(systemctl show --value --property NRestarts kubelet) >= 10)) || pod_errors "$refused_flag"
}

# pod_errors PATTERN: prints the last such line of each program of the control plane. It fails if there is none.
pod_errors() {
  local program line status=1
  for program in etcd kube-apiserver kube-controller-manager kube-scheduler; do
    line=$(grep -shE "^\S+ stderr F .*($1)" /var/log/pods/kube-system_"$program"-*/*/*.log | tail -n 1) || true
    if [[ -n $line ]]; then
      echo "$program: ${line#* F }"
      status=0
    fi
  done
  return "$status"
}

init_cluster() {
  run_kubeadm init --upload-certs --skip-token-print --skip-certificate-key-print
}

join_cluster() {
  run_kubeadm join
}

# kubelet_error: prints why the kubelet last exited, if it has.
kubelet_error() {
  journalctl --unit kubelet --boot --output cat | grep -E '"command failed"|^[Ee]rror:' | tail -n 1 | sed 's/^[^]]*\] //; s/^/kubelet: /' || true
}

admin() {
  kubectl --kubeconfig /etc/kubernetes/admin.conf "$@"
}

# own_api_server ARGUMENTS...: kubectl without the load balancer, which may take minutes to serve a new member.
own_api_server() {
  admin --server https://127.0.0.1:6443 --tls-server-name kubernetes --request-timeout 10s "$@"
}

# apply_manifest TEXT
apply_manifest() {
  write_file /run/drover-manifest.yaml 0600 "$1"
  retry 300 own_api_server apply --server-side --filename /run/drover-manifest.yaml
}

# note_boot ANNOTATION: tells the manager that the user's commands have all succeeded. A worker has no kubectl.
note_boot() {
  local node server
  node=$(</etc/drover/node-name)
  if [[ -e /etc/kubernetes/admin.conf ]]; then
    retry 300 own_api_server annotate --overwrite node "$node" "$1="
    return
  fi
  server=$(sed -n 's/^ *server: //p' /etc/kubernetes/kubelet.conf)
  retry 300 curl --fail --silent --show-error --max-time 10 --output /dev/null \
    --cacert /etc/kubernetes/pki/ca.crt --cert /var/lib/kubelet/pki/kubelet-client-current.pem \
    --request PATCH --header 'Content-Type: application/merge-patch+json' \
    --data "{\"metadata\":{\"annotations\":{\"$1\":\"\"}}}" "$server/api/v1/nodes/$node"
}

# note_certificates ANNOTATION: tells the manager when the first of this node's certificates expires.
note_certificates() {
  retry 300 annotate_first_expiry "$1"
}

annotate_first_expiry() {
  local first
  first=$(kubeadm certs check-expiration --output 'jsonpath={.certificates[*].expirationDate}' | grep -oE '2[0-9-]{9}T[0-9:]{8}Z' | sort | sed -n 1p) &&
    own_api_server annotate --overwrite node "$(</etc/drover/node-name)" "$1=$first"
}
