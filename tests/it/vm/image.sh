#!/usr/bin/env bash
# image.sh DIRECTORY: fills it with QEMU, Debian's own kernel, and a disk like a cloud's stock image. Needs root.
set -euo pipefail
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin
suite=trixie
cd "$1"
trap 'rm -rf --one-file-system work; chown -R --reference . .' EXIT
mkdir -p work/initrd/bin qemu

# In mount namespaces of their own, so that an interrupted run leaves nothing mounted.
unshare --mount debootstrap --variant=minbase --force-check-gpg "$suite" work/root
cp /etc/hosts work/root/etc/hosts
printf '#!/bin/sh\nexit 101\n' >work/root/usr/sbin/policy-rc.d
chmod +x work/root/usr/sbin/policy-rc.d
apt_get() {
  DEBIAN_FRONTEND=noninteractive unshare --mount --pid --fork --root work/root --mount-proc \
    apt-get --quiet --yes --no-install-recommends --option Dpkg::Options::=--force-unsafe-io "$@"
}
archives=work/root/var/cache/apt/archives

# QEMU is unpacked with all its libraries, so that it runs on any host and replaces none of the host's packages.
apt_get clean
apt_get install --download-only --option Dir::State::status=/dev/null qemu-system-x86 busybox-static
for package in "$archives"/*.deb; do
  dpkg-deb --extract "$package" qemu
done

# The image has no container runtime and no conntrack. The guest that runs local nodes installs runc.deb itself.
apt_get install systemd-sysv udev dbus libpam-systemd sudo iproute2 iptables kmod procps openssh-server apparmor curl cloud-init
apt_get install --download-only linux-image-amd64 runc
cp "$archives"/runc_*.deb work/root/opt/runc.deb

# The kernel is unpacked, not installed: building Debian's initramfs, and emulating it, would take a minute.
for package in "$archives"/linux-image-[0-9]*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --directory work/root
done
release=$(ls work/root/usr/lib/modules)
chroot work/root depmod "$release"
mv "work/root/boot/vmlinuz-$release" kernel

cp qemu/usr/bin/busybox work/initrd/bin/
{
  echo '#!/bin/busybox sh'
  chroot work/root modprobe --set-version "$release" --show-depends --all virtio_pci virtio_blk crc32c_generic ext4 |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
    cp "work/root$module" work/initrd/
    echo "busybox insmod /${module##*/}"
  done
  echo 'busybox mkdir -p /dev /root; busybox mount -t devtmpfs dev /dev; busybox mount -t ext4 /dev/vda /root'
  echo 'exec busybox switch_root /root /sbin/init'
} >work/initrd/init
chmod +x work/initrd/init
(cd work/initrd && find . | bin/busybox cpio -o -H newc) >initrd

(
  cd work/root
  rm -r var/cache/apt/archives/*.deb etc/ssh/ssh_host_* usr/sbin/policy-rc.d
  # These three were the host's.
  echo stock >etc/hostname
  rm -f etc/resolv.conf && touch etc/resolv.conf
  echo '127.0.0.1 localhost' >etc/hosts
  : >etc/machine-id
  echo '/dev/vda / ext4 defaults 0 0' >etc/fstab
  # With NoCloud alone, cloud-init asks no metadata address. RSA keys take long to make under emulation.
  cat >etc/cloud/cloud.cfg.d/90-tests.cfg <<'END'
datasource_list: [NoCloud]
network: {config: disabled}
ssh_genkeytypes: [ed25519]
growpart: {mode: "off"}
resize_rootfs: false
locale: false
END
  # QEMU's gateway forwards nothing, but the kubelet finds its own address by the default route.
  cat >etc/systemd/network/50-wired.network <<'END'
[Match]
Type=ether
Driver=virtio_net

[Network]
Address=10.77.0.100/24
Gateway=10.77.0.254
LinkLocalAddressing=no
END
  chroot . systemctl enable systemd-networkd.service
  chroot . systemctl mask apt-daily.timer apt-daily-upgrade.timer
)
mkfs.ext4 -q -d work/root -E lazy_itable_init=0 disk 12G
