# A service from an archive, with no Kubernetes. The URLs and the hashes are placeholders.
apiVersion: nodeboot/v1
kind: NodeConfig
assets:
  - name: exporter
    urls:
      amd64: [https://mirror.example.com/exporter-1.2.0-amd64.tar.gz]
      arm64: [https://mirror.example.com/exporter-1.2.0-arm64.tar.gz]
    sha256:
      amd64: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
      arm64: bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb
    extract: {to: /opt/exporter, stripComponents: 1, include: [bin]}
packages: [ethtool]
sysctls:
  vm.max_map_count: 262144
  net.netfilter.nf_conntrack_max: {value: 1048576, optional: true}
files:
  - {path: /etc/exporter/settings.ini, content: "port = 9100\n"}
  - {path: /etc/exporter/token, content: {from: /etc/nodeboot/token}}
  - {path: /usr/local/bin/exporter, link: /opt/exporter/bin/exporter}
units:
  - name: exporter.service
    enabled: true
    restartOn: [/opt/exporter, /etc/exporter]
    content: |
      [Service]
      ExecStart=/opt/exporter/bin/exporter --config /etc/exporter/settings.ini
      [Install]
      WantedBy=multi-user.target
  - name: systemd-journald.service
    dropins:
      - {name: memory, content: "[Service]\nMemoryHigh=256M\n"}
  - {name: motd-news.timer, masked: true}
