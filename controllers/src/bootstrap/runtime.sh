# shellcheck shell=bash disable=SC2154 # node.sh sets dist.
# The functions that give a node its container runtime. What an image already has is kept.

containerd_unit='[Unit]
After=network.target

[Service]
Type=notify
ExecStart=/usr/local/bin/containerd
Delegate=yes
KillMode=process
Restart=always
TasksMax=infinity
OOMScoreAdjust=-999

[Install]
WantedBy=multi-user.target'

# install_runc HOST/PATH SUMS
install_runc() {
  command -v runc >/dev/null || download "$1" "$2" /usr/local/sbin/runc
}

# install_cni_plugins HOST/PATH SUMS
install_cni_plugins() {
  [[ -x /opt/cni/bin/bridge ]] || unpack "$1" "$2" /opt/cni/bin
}

# install_containerd HOST/PATH SUMS PAUSE_IMAGE REGISTRY_MIRROR
install_containerd() {
  if ! command -v containerd >/dev/null; then
    unpack "$1" "$2" /usr/local
    configure_containerd "$3" "$4"
  fi
  prepare_kernel
  systemctl enable --now containerd.service
}

# upgrade_containerd HOST/PATH SUMS OLDEST KUBERNETES_VERSION: replaces a containerd that is too old for that kubelet.
# Containers keep running through its restart.
upgrade_containerd() {
  local has
  has=$(containerd --version | grep -oE '[0-9]+[.][0-9]+[.][0-9]+' | sed -n 1p)
  if printf '%s\n' "$3" "$has" | sort --version-sort --check=quiet; then
    return
  elif [[ -x $dist/$4/containerd ]]; then
    install "$dist/$4"/containerd{,-shim-runc-v2} "$(dirname "$(command -v containerd)")"
  elif cmp --quiet /etc/systemd/system/containerd.service - <<<"$containerd_unit"; then
    unpack "$1" "$2" /usr/local
  else
    echo "drover: Kubernetes $4 should have containerd $3 or later, but the image's own $has is kept"
    return
  fi
  systemctl restart containerd.service
}

# unpack HOST/PATH SUMS DIRECTORY
unpack() {
  download "$1" "$2" /var/tmp/drover.tar.gz
  mkdir -p "$3"
  tar --extract --no-same-owner --file /var/tmp/drover.tar.gz --directory "$3"
  rm /var/tmp/drover.tar.gz
}

# configure_containerd PAUSE_IMAGE REGISTRY_MIRROR: a configuration from bootstrap.files is kept.
configure_containerd() {
  local registry
  [[ -e /etc/containerd/config.toml ]] || write_file /etc/containerd/config.toml 0644 "version = 3
[plugins.'io.containerd.cri.v1.images']
pinned_images.sandbox = '$1'
registry.config_path = '/etc/containerd/certs.d'
[plugins.'io.containerd.cri.v1.runtime']
containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
containerd.runtimes.runc.options.SystemdCgroup = true
"
  for registry in ${2:+registry.k8s.io ghcr.io}; do
    write_file "/etc/containerd/certs.d/$registry/hosts.toml" 0644 "server = '$2'
[host.'$2']
"
  done
  write_file /etc/systemd/system/containerd.service 0644 "$containerd_unit"$'\n'
}

prepare_kernel() {
  local module
  for module in overlay br_netfilter; do
    [[ -d /sys/module/$module ]] || modprobe "$module" || echo "drover: cannot load $module, which may be built in"
  done
  write_file /etc/modules-load.d/drover.conf 0644 $'overlay\nbr_netfilter\n'
  write_file /etc/sysctl.d/90-drover.conf 0644 $'net.ipv4.ip_forward = 1\nnet.bridge.bridge-nf-call-iptables = 1\n'
  sysctl --quiet --ignore --load /etc/sysctl.d/90-drover.conf
}

# keep_pods_from ADDRESS: the node reaches the metadata service there, and pods only its DNS. It lasts through reboots.
# systemd-networkd removes routing rules that it does not know, unless their protocol is "kernel".
keep_pods_from() {
  write_file /etc/drover/metadata-rules 0644 "rule add priority 10 to $1 iif lo lookup main protocol kernel
rule add priority 11 to $1 ipproto 6 dport 53 lookup main protocol kernel
rule add priority 12 to $1 ipproto 6 prohibit protocol kernel
"
  write_file /etc/systemd/system/drover-metadata.service 0644 '[Unit]
Description=Keep pods from the metadata service
Before=containerd.service kubelet.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=ip -batch /etc/drover/metadata-rules

[Install]
RequiredBy=kubelet.service
'
  systemctl enable --now drover-metadata.service
}
