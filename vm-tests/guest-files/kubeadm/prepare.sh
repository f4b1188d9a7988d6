#!/bin/sh
# What `cargo lab bench` runs before kubeadm. The units and configs are in place already.
set -eu
sh /root/install.sh /root/assets
sysctl --quiet net.ipv4.ip_forward=1
systemctl enable --quiet containerd kubelet
systemctl start containerd
for image in /var/cache/bootstrap/*.image; do
    ctr --namespace k8s.io images import --local "$image"
done
