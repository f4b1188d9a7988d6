# A file, a kernel setting and a service. Nothing here needs a network.
apiVersion: nodeboot/v1
kind: NodeConfig
files:
  - {path: /etc/motd, content: "This machine is managed by nodeboot.\n"}
  - {path: /etc/demo/token, content: "not-a-real-secret", mode: 0600, sensitive: true}
modules: [br_netfilter]
sysctls: {net.ipv4.ip_forward: 1}
units:
  - name: demo.service
    enabled: true
    restartOn: [/etc/demo/token]
    content: |
      [Service]
      ExecStart=/bin/sleep infinity
      [Install]
      WantedBy=multi-user.target
