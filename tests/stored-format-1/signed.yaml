# nodeboot-signature v1 7 89b8b0365a58ca4252e72b6080b9298c672cb48a8fed542f121196cd50fdc07af0e27e150c3f909cc8b6bda6f6a53537ba52da76afb507b0790283d53f72ac09
apiVersion: nodeboot/v1
kind: NodeConfig
assets:
  - name: tool
    urls: [/tmp/stored/tool]
    sha256: 7692c3ad3540bb803c020b3aee66cd8887123234ea0c6e7143c0add73ff431ed
    install: {path: /opt/tool}
files: [{path: /etc/motd, content: one}]
hooks:
  - {name: greet, per: change, watch: [/etc/motd, /opt/tool], command: [/bin/cat, /etc/motd]}
