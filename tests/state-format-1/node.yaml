apiVersion: nodeboot/v1
kind: NodeConfig
assets:
  - name: kubelet
    urls: [/nonexistent/tool]
    sha256: ae0bec9e9d33c56354bd612c8a6010840324fc5b9786ce0a18b696b304b09397
    install: {path: /opt/tool}
  - name: kit
    urls: [/nonexistent/kit.tar]
    sha256: a830d82ddc936beb19dec8d8466e3e1fcd830220a2450a5da5d2ecfd55316f10
    extract: {to: /opt}
units: [{name: a.service, restartOn: [/etc/motd]}]
files:
  - {path: /etc/motd, content: ours}
  - {path: /etc/link, link: motd}
  - {path: /etc/token, content: ours, mode: "0644", sensitive: true}
  - {path: /etc/late, content: ours}
