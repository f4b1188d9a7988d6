arch: arm64
hostname: worker-2
addresses: [192.0.2.22, "2001:db8::22"]
mtu: 9001
cpus: 64
memoryBytes: 274877906944
cgroupVersion: 1
resolvConf: /run/systemd/resolve/resolv.conf
