#!/bin/bash
# Takes the steps of kOps's user data. The lab puts its variables in place of the next line.
# VARIABLES
set -euo pipefail

mkdir -p /opt/kops/bin /opt/kops/conf
printf %s "${KUBE_ENV:?}" >/opt/kops/conf/kube_env.yaml
cd /opt/kops/bin
curl --fail --silent --show-error --output nodeup "${NODEUP_URL:?}"
echo "${NODEUP_HASH:?}  nodeup" | sha256sum --check --quiet
chmod +x nodeup
./nodeup --install-systemd-unit --conf=/opt/kops/conf/kube_env.yaml --v=8
