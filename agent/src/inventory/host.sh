# shellcheck shell=sh
# Run as root over SSH, where a host may have no nodeboot yet. Some shells read the text first, so
# it has no backslash.
set -eu
PATH=/usr/local/bin:/opt/bin:/usr/bin:/bin
# A profile may have printed something before this line.
echo nodeboot-ssh
step=$1
shift
case $step in
probe)
    uname -m
    cat /proc/sys/kernel/random/boot_id
    if [ -e /var/lib/nodeboot/config.json ]; then echo used; else echo unused; fi
    nodeboot=$(command -v nodeboot) || exit 0
    sha256sum <"$nodeboot"
    nodeboot remote "$@" || true
    ;;
install)
    size=$1 hash=$2 dir=/usr/local/bin
    [ -w /usr/local ] || dir=/opt/bin
    umask 022
    mkdir -p $dir
    staged=$dir/.nodeboot.partial
    trap 'rm -f $staged' EXIT
    head -c "$size" >$staged
    if [ "$(sha256sum <$staged)" != "$hash  -" ]; then
        echo "error: the copy of nodeboot does not have its hash" >&2
        exit 1
    fi
    chmod 755 $staged
    $staged --version
    sync $staged
    mv -f $staged $dir/nodeboot
    ;;
*)
    exec nodeboot remote "$@"
    ;;
esac
