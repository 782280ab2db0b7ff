# shellcheck shell=bash
# cache_disk.sh DISK CACHE PATH...: makes a disk that holds these paths of drover's cache. Needs root.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
disk=$1
cd "$2"
shift 2
stage=$(mktemp -d "$PWD/tests/stage-XXXXXX")
trap 'rm -rf "$stage"' EXIT
cp --archive --link --parents "$@" "$stage"
mkfs.ext4 -q -d "$stage" "$disk" 6G
chown --reference "$(dirname "$disk")" "$disk"
