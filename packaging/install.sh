#!/bin/sh
# Usage: install.sh BASE-URL [DIR]
#
# Installs this machine's nodeboot from the release at BASE-URL into DIR, by default /usr/local/bin.
set -eu

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

# download NAME FILE. The hashes come from the same place as the binary, so only HTTPS makes them worth anything.
download() {
    curl --fail --silent --show-error --location --globoff --proto =https,file --proto-redir =https \
        --retry 3 --connect-timeout 10 --speed-limit 1 --speed-time 30 --output "$2" "$base/$1" ||
        fail "cannot download $1"
}

# A copy of this script that is cut short does nothing, since the last line calls this.
main() {
    case $#:${1:-} in
    [12]:https://?* | [12]:file:///*) base=$(printf %s "${1%/}" | sed 's/ /%20/g') dir=${2:-/usr/local/bin} ;;
    *) fail "usage: install.sh BASE-URL [DIR], where the URL starts with https:// or file:///" ;;
    esac
    case $(uname -sm) in
    'Linux x86_64') name=nodeboot-linux-amd64 ;;
    'Linux aarch64') name=nodeboot-linux-arm64 ;;
    *) fail "nodeboot runs on Linux for x86_64 and aarch64, and this is $(uname -sm)" ;;
    esac
    command -v curl >/dev/null || fail "curl is missing"
    [ -d "$dir" ] || fail "$dir is not a directory"
    [ -w "$dir" ] || fail "cannot write to $dir; use sudo, or name another directory after the URL"

    staged=$(mktemp -- "$dir/.nodeboot.XXXXXX")
    trap 'rm -f -- "$staged"' EXIT
    trap 'exit 1' HUP INT TERM
    download SHA256SUMS "$staged"
    expected=$(sed -n "s/^\([0-9a-f]\{64\}\) [ *]$name\r\?\$/\1/p" <"$staged" | sort -u)
    [ "$expected" ] || fail "SHA256SUMS does not list $name"
    download $name "$staged"
    [ "$(sha256sum <"$staged")" = "$expected  -" ] || fail "$name does not have the hash in SHA256SUMS"
    chmod 755 -- "$staged"
    sync -- "$staged"
    mv -fT -- "$staged" "$dir/nodeboot"
    echo "Installed $dir/nodeboot."
}

main "$@"
