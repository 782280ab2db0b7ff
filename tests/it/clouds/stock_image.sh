# shellcheck shell=bash disable=SC2154 # The test sets packages, meta_data and user_data.
# Makes a sandbox like a cloud's stock image, with cloud-init and without Kubernetes, and hands it the user data.
set -eu
systemctl stop containerd
umount /opt/drover/dist
rm -r /usr/bin/containerd* /usr/sbin/runc /usr/lib/cni /etc/containerd /etc/systemd/system/containerd.service /etc/drover/vm.env \
  /etc/drover/patches/etcd+strategic.yaml /usr/bin/ctr /usr/sbin/conntrack
# What a sandbox needs, and a VM does not.
mkdir /etc/systemd/system/containerd.service.d
cat >/etc/systemd/system/containerd.service.d/sandbox.conf <<'END'
[Service]
ExecStartPre=/bin/sh -c 'grep -q restrict_oom /etc/containerd/config.toml || echo "restrict_oom_score_adj = true" >>/etc/containerd/config.toml'
END
echo 'evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}' >/etc/drover/patches/kubeletconfiguration+merge.yaml

curl --fail --silent "$packages" | tar -x -C /var/tmp
for package in /var/tmp/packages/{cloud-init,python3,libpython3,libyaml,libexpat,libsqlite3,libreadline,libncursesw}*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink --skip-old-files -C /
done
# Only the local data source, and only the module that runs scripts: the others would look for disks to resize.
rm -r /etc/cloud/cloud.cfg.d
cat >/etc/cloud/cloud.cfg <<'END'
datasource_list: [NoCloud]
network: {config: disabled}
cloud_init_modules: []
cloud_config_modules: []
cloud_final_modules: [scripts-user]
system_info: {distro: debian}
END
mkdir -p /var/lib/cloud/seed/nocloud
echo "$meta_data" >/var/lib/cloud/seed/nocloud/meta-data
base64 -d <<<"$user_data" >/var/lib/cloud/seed/nocloud/user-data
cloud-init init --local
cloud-init init >/dev/null
cloud-init modules --mode final
