# Written by `nodeboot lock`. Pass it as another --config, beside the one it was made from.
apiVersion: nodeboot/v1
assets:
- install:
    mode: '0755'
    path: /usr/local/bin/kubelet
  name: kubelet
  sha256:
    amd64: 0e759f40bbc717c05227ae3994b77786f58f59ffa0137a34958c6b26fa5bcbbd
    arm64: 765b740e3ad9c590852652a2623424ec60e2dddce2c6280d7f042f56c8c98619
  urls:
    amd64:
    - https://dl.k8s.io/release/v1.34.3/bin/linux/amd64/kubelet
    arm64:
    - https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubelet
  version: 1.34.3
- extract:
    to: /usr/local
  name: containerd
  sha256:
    amd64: a04a39607d6a54f467c93fcd0b78ee31a1f4a3b90e76938dcfe9005ccf6a5f36
    arm64: 5e6a05fc6990912f856fab297bee13b6ba83ff4e9b6b3bc507da33da8c1f5b5f
  urls:
    amd64:
    - https://github.com/containerd/containerd/releases/download/v2.1.7/containerd-2.1.7-linux-amd64.tar.gz
    arm64:
    - https://github.com/containerd/containerd/releases/download/v2.1.7/containerd-2.1.7-linux-arm64.tar.gz
  version: 2.1.7
- install:
    mode: '0755'
    path: /usr/local/sbin/runc
  name: runc
  sha256:
    amd64: 66fa8390be8fb3b23dfbb60c767368bb5b51f1acfa88692bbff1a82953d4d9e9
    arm64: bd843d75a788e612c9df286b1fa519a44fcbb7a7b8d01e2268431433cc7c718c
  urls:
    amd64:
    - https://github.com/opencontainers/runc/releases/download/v1.3.5/runc.amd64
    arm64:
    - https://github.com/opencontainers/runc/releases/download/v1.3.5/runc.arm64
  version: 1.3.5
- extract:
    to: /opt/cni/bin
  name: cni
  sha256:
    amd64: ab3bda535f9d90766cccc90d3dddb5482003dd744d7f22bcf98186bf8eea8be6
    arm64: 57ce466fc3b79db1f19b8f4c63e07a1112306efa53c94fe810a2150dd9e07ddb
  urls:
    amd64:
    - https://github.com/containernetworking/plugins/releases/download/v1.8.0/cni-plugins-linux-amd64-v1.8.0.tgz
    arm64:
    - https://github.com/containernetworking/plugins/releases/download/v1.8.0/cni-plugins-linux-arm64-v1.8.0.tgz
  version: 1.8.0
kind: NodeConfig
