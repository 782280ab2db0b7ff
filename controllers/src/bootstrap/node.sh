# shellcheck shell=bash
# The functions of the boot script. The manager appends the calls, with every value quoted.
set -euo pipefail
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
dist=/opt/drover/dist
trap 'echo "drover: failed in ${FUNCNAME[0]:-the boot script} with status $?" >&2' ERR
set -E

# write_file PATH MODE TEXT
write_file() {
  mkdir -p "$(dirname "$1")"
  (umask 077 && printf %s "$3" >"$1")
  chmod "$2" "$1"
}

# run_command TEXT: one of the user's commands, in a shell of its own.
run_command() {
  bash -e <(printf '%s\n' "$1")
}

architecture() {
  if [[ $(uname -m) == aarch64 ]]; then echo arm64; else echo amd64; fi
}

# use_mirror URL
use_mirror() {
  mirror=${1%/}/
}

# download FILE CHECKSUMS TARGET: both are HOST/PATH. The checksums are one bare sum, or lines as sha256sum prints them.
download() {
  local curl=(curl --fail --silent --show-error --location --retry 8 --retry-all-errors --connect-timeout 15) sum
  sum=$("${curl[@]}" "${mirror:-https://}$2" | awk -v name="${1##*/}" '{ sub(/.*[*\/]/, "", $2) } length($1) == 64 && (NF == 1 || $2 == "" || $2 == name) { print $1 }')
  mkdir -p "$(dirname "$3")"
  "${curl[@]}" --output "$3.partial" "${mirror:-https://}$1"
  if ! sha256sum --status --check <<<"$sum  $3.partial"; then
    echo "drover: $1 does not have its published checksum" >&2
    return 1
  fi
  chmod 0755 "$3.partial"
  mv "$3.partial" "$3"
}

# install_program NAME VERSION: an image may have it already, under $dist or on the PATH.
install_program() {
  local program=$dist/$2/$1 file own
  if [[ ! -x $program ]]; then
    own=$(readlink -f "$(command -v "$1")" || true)
    if [[ -n $own ]] && { "$own" --version || "$own" version --output json --client || "$own" version; } 2>/dev/null | grep -E "[ \"]$2(\"|\$)" >/dev/null; then
      [[ $own == "/usr/local/bin/$1" ]] && return
      program=$own
    else
      file=dl.k8s.io/release/$2/bin/linux/$(architecture)/$1
      download "$file" "$file.sha256" "$program"
    fi
  fi
  ln -sfn "$program" "/usr/local/bin/$1"
}

# set_kubelet_flags FLAGS: they are kept apart from kubeadm's, which an upgrade rewrites.
set_kubelet_flags() {
  write_file /etc/drover/kubelet.env 0644 "DROVER_KUBELET_ARGS=\"$1\""$'\n'
}

# configure_kubelet PROVIDER_ID ZONE FLAGS
configure_kubelet() {
  set_kubelet_flags "$3"
  local identity="--provider-id=$1${2:+ --node-labels=topology.kubernetes.io/zone=$2}"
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
  mkdir -p /etc/drover/patches
  systemctl enable kubelet.service
}

# init_cluster NODE_NAME
init_cluster() {
  write_file /etc/drover/node-name 0644 "$1"
  kubeadm init --config /run/drover/kubeadm.yaml --node-name "$1" --upload-certs \
    --skip-token-print --skip-certificate-key-print
  rm -r /run/drover
}

# join_cluster NODE_NAME
join_cluster() {
  write_file /etc/drover/node-name 0644 "$1"
  kubeadm join --config /run/drover/kubeadm.yaml --node-name "$1"
  rm -r /run/drover
}

admin() {
  kubectl --kubeconfig /etc/kubernetes/admin.conf "$@"
}

# apply_manifest TEXT
apply_manifest() {
  admin apply --server-side --filename - <<<"$1"
}

# note_certificates ANNOTATION: tells the manager when the first of this node's certificates expires.
note_certificates() {
  local node first attempt
  node=$(</etc/drover/node-name)
  for attempt in 1 2 3 4 5; do
    first=$(kubeadm certs check-expiration --output 'jsonpath={.certificates[*].expirationDate}' | grep -oE '2[0-9-]{9}T[0-9:]{8}Z' | sort | sed -n 1p) &&
      admin annotate --overwrite node "$node" "$1=$first" && return
    sleep "$attempt"
  done
  return 1
}
