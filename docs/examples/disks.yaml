# The instance's local NVMe disks under containerd and kubelet, and a volume for data.
apiVersion: nodeboot/v1
kind: NodeConfig
disks:
  - name: scratch
    local: true
    options: [noatime]
    carries: [containerd, kubelet, podLogs]
  - name: data
    volume: vol-0123456789abcdef0
    path: /srv/data
    filesystem: xfs

# So that the example stands alone. A real node has these from its own config and lock.
versions: {containerd: 2.1.7}
containerd: {binary: /usr/bin/containerd}
kubelet: {binary: /usr/bin/kubelet}
