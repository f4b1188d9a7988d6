# A private mirror, an image pulled ahead, image streaming, and ECR's credential provider.
apiVersion: nodeboot/v1
kind: NodeConfig
containerd:
  binary: /usr/bin/containerd
  registries:
    - name: docker.io
      mirrors: ["https://mirror.example.com:5000/v2/hub"]
    - name: mirror.example.com:5000
      ca: {from: /etc/nodeboot/ca.pem}
      username: nodes
      password: {from: /etc/nodeboot/token}
  snapshotter:
    name: stargz
    socket: /run/containerd-stargz-grpc/containerd-stargz-grpc.sock
    unit: stargz-snapshotter.service
images:
  - name: busybox:1.37@sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb
    pinned: true
kubelet:
  binary: /usr/bin/kubelet
  credentialProviders:
    - name: ecr-credential-provider
      matchImages: ["*.dkr.ecr.*.amazonaws.com"]
      cacheDuration: 12h
assets:
  - name: ecr-credential-provider
    urls: [https://mirror.example.com/ecr-credential-provider]
    sha256: cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc
    install: {path: /usr/local/bin/ecr-credential-provider, mode: "0755"}

# So that the example stands alone. A real node has these from its own config and lock.
versions: {containerd: 2.1.7}
