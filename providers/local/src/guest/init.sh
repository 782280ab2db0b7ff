#!/bin/sh
# The first process of a sandbox.
set -eu
# Network settings belong to the sandbox, and may be written. All others are the host's.
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
echo 1 >/proc/sys/net/ipv4/ip_forward

# The kubelet finds the values that it wants here, and so changes none of the host's.
mkdir /run/sysctl
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 \
  "kernel/random/boot_id=$(cat /proc/sys/kernel/random/uuid)"; do
  cover=/run/sysctl/$(basename "${setting%=*}")
  echo "${setting#*=}" >"$cover"
  mount --bind "$cover" "/proc/sys/${setting%=*}"
done

# The user data runs once. If it was cut short before the join, nothing would finish it or say so.
log=/var/log/drover-boot.log
if [ -e $log ] && [ ! -e /etc/kubernetes/kubelet.conf ] && ! grep -q 'drover: failed' $log; then
  echo 'drover: failed to join, because the node was stopped during its first boot' >>$log
fi

ln -s /dev/null /dev/kmsg
mount --make-rshared /
exec /usr/lib/systemd/systemd --unit=multi-user.target
