# shellcheck shell=bash disable=SC2154 # The test sets releases.
# Serves what the boot script downloads, as awkwardly as the real servers do. It logs each answer to its console.
set -eu
curl --fail --silent "$releases" | tar -x -C /srv
arch=$(dpkg --print-architecture)
for programs in /opt/drover/dist/v*; do
  mkdir -p "/srv/site/dl.k8s.io/release/${programs##*/}/bin/linux/$arch" && cd "$_"
  for program in kubeadm kubectl kubelet; do
    ln -s "$programs/$program" .
    # A bare sum, without a newline.
    sha256sum <"$program" | cut -c -64 | tr -d '\n' >"$program.sha256"
  done
done

# Answers one request, on its standard input and output.
answer() {
  local path line file
  read -r _ path _
  while read -r line && [[ $line != $'\r' ]]; do :; done
  reply() {
    echo "mirror: $1 $path" >>/var/log/drover-boot.log
    printf 'HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %s\r\n%b\r\n' "$1" "$2" "${3:-}"
  }
  is_first_try() {
    mkdir "/run/tried-${path//\//_}" 2>/dev/null
  }
  # Both hosts redirect to a store, where the file has another name, and a query string that must be kept.
  if [[ $path =~ ^/assets/([0-9a-f]+)\?signature=a%2Fb\&expires=1$ ]]; then
    file=/run/asset-${BASH_REMATCH[1]}
    if is_first_try; then
      reply '200 Cut short' "$(stat -Lc %s "$file")"
      head -c 40 "$file"
    else
      reply '200 OK' "$(stat -Lc %s "$file")" 'Content-Type: application/octet-stream\r\n'
      cat "$file"
    fi
  elif [[ ! -f /srv/site$path ]]; then
    reply '404 Not Found' 9
    printf 'Not Found'
  elif [[ $path == /github.com/* ]] && is_first_try; then
    reply '503 Service Unavailable' 21
    printf '<html>Unicorn!</html>'
  else
    file=$(md5sum <<<"$path" | cut -c -32)
    ln -sf "/srv/site$path" "/run/asset-$file"
    reply '302 Found' 0 "Location: /assets/$file?signature=a%2Fb&expires=1\r\n"
  fi
}
{ declare -f answer && echo answer; } >/srv/answer
systemd-run systemd-socket-activate --listen 0.0.0.0:80 --accept --inetd bash /srv/answer
