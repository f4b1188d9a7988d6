# A pool for work that is sensitive to latency.
apiVersion: nodeboot/v1
kind: NodeConfig
tuning:
  cpuManager:
    policy: static
    options: {full-pcpus-only: true}
    reservedCpus: "0"
  topologyManager: {policy: single-numa-node, scope: pod}
  hugePages: {2Mi: 512, 1Gi: 2}
  gracefulShutdown: {period: 90s}
  conntrackMax: 1048576
  reservedPorts: [30000-32767, 9100, 29999]
  immutableRunc: true
assets:
  - name: runc
    urls: [https://mirror.example.com/runc]
    sha256: eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee
    install: {path: /usr/local/sbin/runc, mode: "0755"}

# So that the example stands alone. A real node has these from its own config and lock.
versions: {containerd: 2.1.7}
containerd: {binary: /usr/bin/containerd}
kubelet: {binary: /usr/bin/kubelet}
