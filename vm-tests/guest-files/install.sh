#!/bin/sh
# What a careful operator would write in nodeboot's place, and so the baseline in `cargo lab bench`.
# Usage: install.sh LIST [ROOT], with lines of "NAME URL SHA256" in LIST.
set -eu
list=$1
root=${2:-}
cache=$root/var/cache/bootstrap
mkdir -p "$cache" "$root/usr/local/bin" "$root/usr/local/sbin" "$root/opt/cni/bin"

# OpenSSL uses the processor's SHA extensions, and coreutils may not.
has_hash() {
    [ -e "$1" ] && [ "$(openssl dgst -sha256 -r <"$1")" = "$2 *stdin" ]
}

# fetch NAME URL SHA256
fetch() {
    case $1 in
    kubelet | kubeadm) file=$root/usr/local/bin/$1 ;;
    runc) file=$root/usr/local/sbin/runc ;;
    *.image) file=$cache/$1 ;;
    *) file=$cache/$1.tar.gz ;;
    esac
    if has_hash "$file" "$3"; then
        return
    fi
    curl --fail --silent --show-error --location --output "$file.new" "$2"
    has_hash "$file.new" "$3"
    case $1 in
    containerd) tar -xzf "$file.new" -C "$root/usr/local" ;;
    cni) tar -xzf "$file.new" -C "$root/opt/cni/bin" ;;
    *) chmod 755 "$file.new" ;;
    esac
    mv "$file.new" "$file"
}

jobs=
while read -r name url sha256; do
    fetch "$name" "$url" "$sha256" &
    jobs="$jobs $!"
done <"$list"
for job in $jobs; do
    wait "$job"
done
sync --file-system "$root/"
