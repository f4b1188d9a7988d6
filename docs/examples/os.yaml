# The machine's own settings, the same for every distribution. Add it to a node's config.
apiVersion: nodeboot/v1
kind: NodeConfig
updates: {automatic: false}
os:
  caCertificates: [{from: /etc/nodeboot/ca.pem}]
  timeServers: [ntp1.example.com, 192.0.2.123]
  journalMiB: 512
  logRotation: {fileMiB: 50, keep: 3, files: [/var/log/demo/*.log]}
users:
  - name: ops
    uid: 2000
    groups: [systemd-journal]
    sudo: true
    sshKeys: ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ops"]
  - {name: exporter, system: true}
