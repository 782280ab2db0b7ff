#!/usr/bin/env bash
# releases.sh DIRECTORY NODE_ROOT: packs Debian's containerd, runc and CNI plugins as their makers publish theirs, under
# site/HOST/PATH, and writes their versions and sums to node-programs.yaml.
set -euo pipefail
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin
cd "$1"
trap 'rm -rf work; chown -R --reference . .' EXIT
debootstrap --download-only --variant=minbase --force-check-gpg --include=containerd,containernetworking-plugins testing work
arch=$(chroot "$2" dpkg --print-architecture)

upstream_version() {
  grep -oE '[0-9]+[.][0-9]+[.][0-9]+' | sed -n 1p
}

# unpack PACKAGE: also sets version.
unpack() {
  local packages=(work/var/cache/apt/archives/"$1"_*.deb)
  dpkg-deb --extract "${packages[0]}" "work/$1"
  version=$(dpkg-deb --field "${packages[0]}" Version | upstream_version)
}

# publish KEY REPOSITORY NAME: the file comes on the standard input.
publish() {
  local directory=site/github.com/$2/releases/download/v$version sum
  mkdir -p "$directory"
  sum=$(tee "$directory/$3" | sha256sum)
  echo "$1: {version: \"$version\", sha256: {$arch: \"${sum%% *}\"}}" >>node-programs.yaml
}

# The makers pack on GitHub's runners, whose user has owned the files of some releases.
pack() {
  tar --create --owner runner:1001 --group docker:127 "$@" | gzip -1
}

# A bare file. It is the nodes' own, since that of Debian testing needs a newer libc than sandboxes have.
version=$(chroot "$2" runc --version | upstream_version)
publish runc opencontainers/runc "runc.$arch" <"$2/usr/sbin/runc"

# Only bin/, with no systemd unit and no configuration.
unpack containerd
pack --directory work/containerd/usr bin |
  publish containerd containerd/containerd "containerd-static-$version-linux-$arch.tar.gz"

# The archive's entries begin with ./, which is an entry too, and two of them are no plugins.
unpack containernetworking-plugins
plugins=$(dirname "$(find work/containernetworking-plugins -type f -name host-local)")
echo text | tee "$plugins/README.md" >"$plugins/LICENSE"
pack --directory "$plugins" . | publish cniPlugins containernetworking/plugins "cni-plugins-linux-$arch-v$version.tgz"
