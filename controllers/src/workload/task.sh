# shellcheck shell=bash
# task NAME SCRIPT: runs SCRIPT once, under systemd so that it outlives this pod, and ends as it did.
set -eu
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
task=/var/lib/drover/tasks/$1
if [[ ! -e $task/status ]] && ! systemctl --quiet is-active "$1"; then
  (umask 077 && mkdir -p "$task")
  printf %s "$2" >"$task/script"
  echo 'bash script >log 2>&1; echo $? >status; rm script' >"$task/run"
  systemd-run --quiet --collect --unit "$1" --working-directory "$task" /bin/bash run
fi
while systemctl --quiet is-active "$1"; do sleep 0.2; done
tail -n 8 "$task/log" | cut -c -240
exit "$(cat "$task/status" || echo 1)"
