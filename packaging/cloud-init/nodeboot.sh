# shellcheck shell=sh
set -eu
umask 077
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

has_hash() {
    [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$2  -" ]
}

download() {
    if command -v curl >/dev/null; then
        curl -fsSLg --connect-timeout 10 --speed-limit 1 --speed-time 10 -o "$2" "$1"
    else
        wget -q --tries 1 --timeout 10 -O "$2" "$1"
    fi
}

# get_nodeboot SHA256 URL...: sets $nodeboot to a binary with that hash.
get_nodeboot() {
    folder=/usr/local/bin hash=$1 pause=1
    shift
    # As on Flatcar.
    [ -w /usr/local ] || folder=/opt/bin
    for nodeboot in /usr/bin/nodeboot "$folder/nodeboot"; do
        if has_hash "$nodeboot" "$hash"; then return; fi
    done
    (umask 022 && mkdir -p "$folder")
    staged=$folder/.nodeboot.partial
    while :; do
        for url; do
            if ! download "$url" "$staged"; then
                echo "nodeboot: cannot download ${url%%\?*}" >&2
            elif has_hash "$staged" "$hash"; then
                chmod 755 "$staged"
                sync "$staged"
                mv -f "$staged" "$nodeboot"
                return
            else
                echo "nodeboot: ${url%%\?*} does not have the hash $hash" >&2
            fi
        done
        sleep $((pause + $(od -An -N1 -tu1 /dev/urandom) % pause))
        pause=$((pause < 32 ? pause * 2 : 32))
    done
}
