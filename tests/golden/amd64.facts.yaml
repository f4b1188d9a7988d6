arch: amd64
hostname: Worker-1.example.com.
addresses: [192.0.2.21, "2001:db8::21"]
mtu: 1500
cpus: 2
memoryBytes: 8589934592
