# shellcheck shell=bash
# The functions of the boot script that turn a stock image into a node. What an image already has is kept.

# install_runtime PAUSE_IMAGE REGISTRY_MIRROR
install_runtime() {
  local releases=github.com containerd=2.1.9 runc=1.4.3 cni=1.9.0 file
  if ! command -v runc >/dev/null; then
    file=$releases/opencontainers/runc/releases/download/v$runc/runc
    download "$file.$(architecture)" "$file.sha256sum" /usr/local/sbin/runc
  fi
  if [[ ! -x /opt/cni/bin/bridge ]]; then
    file=$releases/containernetworking/plugins/releases/download/v$cni/cni-plugins-linux-$(architecture)-v$cni.tgz
    unpack "$file" "$file.sha256" /opt/cni/bin
  fi
  if ! command -v containerd >/dev/null; then
    file=$releases/containerd/containerd/releases/download/v$containerd/containerd-static-$containerd-linux-$(architecture).tar.gz
    unpack "$file" "$file.sha256sum" /usr/local
    configure_containerd "$1" "$2"
  fi
  systemctl enable --now containerd.service
  prepare_kernel
}

# unpack FILE CHECKSUMS DIRECTORY
unpack() {
  download "$1" "$2" /var/tmp/drover.tar.gz
  mkdir -p "$3"
  tar --extract --no-same-owner --file /var/tmp/drover.tar.gz --directory "$3"
  rm /var/tmp/drover.tar.gz
}

# configure_containerd PAUSE_IMAGE REGISTRY_MIRROR: a configuration from bootstrap.files is kept.
configure_containerd() {
  local registry
  [[ -e /etc/containerd/config.toml ]] || write_file /etc/containerd/config.toml 0644 "version = 2
[plugins.'io.containerd.grpc.v1.cri']
sandbox_image = '$1'
registry.config_path = '/etc/containerd/certs.d'
containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
containerd.runtimes.runc.options.SystemdCgroup = true
"
  for registry in ${2:+registry.k8s.io ghcr.io}; do
    write_file "/etc/containerd/certs.d/$registry/hosts.toml" 0644 "server = '$2'
[host.'$2']
"
  done
  write_file /etc/systemd/system/containerd.service 0644 '[Unit]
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
WantedBy=multi-user.target
'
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
