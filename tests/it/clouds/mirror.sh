# shellcheck shell=bash
# Serves what the boot script downloads. Debian's builds of containerd, runc and the plugins stand in for the releases.
set -eu
arch=$(dpkg --print-architecture)
for programs in /opt/drover/dist/v*; do
  mkdir -p "/srv/dl.k8s.io/release/${programs##*/}/bin/linux/$arch" && cd "$_"
  for program in kubeadm kubectl kubelet; do
    ln -s "$programs/$program" .
    sha256sum <"$program" | cut -c -64 | tr -d '\n' >"$program.sha256"
  done
done

mkdir -p /srv/github.com/opencontainers/runc/releases/download/v1.4.3 && cd "$_"
cp /usr/sbin/runc "runc.$arch" && touch runc.other
{ printf -- '-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n' && sha256sum runc.other "runc.$arch"; } >runc.sha256sum

mkdir -p /srv/github.com/containernetworking/plugins/releases/download/v1.9.0 && cd "$_"
archive=cni-plugins-linux-$arch-v1.9.0.tgz
tar -c -C /usr/lib/cni bridge host-local loopback portmap ptp | gzip -1 >"$archive" && sha256sum "$archive" >"$archive.sha256"

mkdir -p /srv/github.com/containerd/containerd/releases/download/v2.1.9 && cd "$_"
archive=containerd-static-2.1.9-linux-$arch.tar.gz
tar -c -C /usr bin/containerd bin/containerd-shim-runc-v2 | gzip -1 >"$archive" && sha256sum "$archive" >"$archive.sha256sum"

systemd-run busybox httpd -f -h /srv
