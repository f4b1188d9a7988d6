# crun, gVisor, and NVIDIA's runtime with a driver from a verified installer.
apiVersion: nodeboot/v1
kind: NodeConfig
runtimes:
  handlers:
    - {name: crun, binary: /usr/bin/crun}
  gvisor:
    flags: {platform: systrap}
  nvidia: {cdi: true, timeSlices: 4}
# The toolkit's repository is in the image, or among `files`.
packages: [crun, runsc, nvidia-container-toolkit]
assets:
  - name: nvidia-driver
    urls: [https://mirror.example.com/NVIDIA-Linux.run]
    sha256: dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd
    install: {path: /opt/nvidia/driver.run, mode: "0755"}
hooks:
  - name: nvidia-driver
    per: change
    watch: [/opt/nvidia/driver.run]
    before: [nodeboot-nvidia-cdi.service, kubelet]
    timeout: 20m
    command: [/opt/nvidia/driver.run, --silent, --dkms]

# So that the example stands alone. A real node has these from its own config and lock.
versions: {containerd: 2.1.7}
containerd: {binary: /usr/bin/containerd}
kubelet: {binary: /usr/bin/kubelet}
