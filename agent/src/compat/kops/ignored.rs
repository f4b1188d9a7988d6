//! Settings that kOps writes for its other programs, or for other nodes.
//!
//! What a translation leaves unread is either listed here, or unknown to nodeup as well.

/// nodeup never acts on these on AWS or metal. They are paths, and cover all that is below them.
const NEVER: &str = "
    ClusterName DNSZone DefaultMachineType AzureAdminUser Openstack multizone nodeTags
    nodeInstancePrefix configStore.base images.name FileAssets.roles Hooks.roles
    VolumeMounts.formatOptions
    KubeletConfig.nodeLabels KubeletConfig.hostnameOverride KubeletConfig.clientCAFile
    KubeletConfig.tlsCertFile KubeletConfig.tlsPrivateKeyFile KubeletConfig.podInfraContainerImage
    KubeProxy.hostnameOverride
    containerdConfig.runc containerdConfig.packages containerdConfig.gvisor
    containerdConfig.nvidiaGPU NvidiaGPU.image NvidiaGPU.dcgmExporter
    APIServerConfig.API.access APIServerConfig.API.loadBalancer APIServerConfig.Authentication.aws
    APIServerConfig.KubeAPIServer.disableBasicAuth
    APIServerConfig.KubeAPIServer.appendAdmissionPlugins
    ControlPlaneConfig.KubeScheduler.usePolicyConfigMap
    Networking";

/// These count only in another role, on another architecture, or beside another setting.
const NOT_HERE: &str = "
    Assets images CAs KeypairIDs configStore containerdConfig NvidiaGPU GVisor GossipConfig
    Hooks FileAssets EnableLifecycleHook warmPoolImages UseCiliumEtcd usesNoneDNS UpdatePolicy
    ApiserverAdditionalIPs staticManifests EtcdClusterNames etcdManifests channelsManifest
    discoveryServiceWithUniverse disableSecurityGroupIngress elbSecurityGroup nlbSecurityGroupMode
    nodeIPFamilies ControlPlaneConfig.KubeScheduler.qps ControlPlaneConfig.KubeScheduler.burst";

/// These are expected only as a whole. A strange key inside one is unknown.
const WHOLE: &str = "APIServerConfig ControlPlaneConfig";

/// Splits unread paths into those that nodeup is known to ignore, and those that it does not know.
pub fn sort(unread: Vec<String>) -> (Vec<String>, Vec<String>) {
    unread.into_iter().partition(|path| {
        let keys = path.split('.').map(|key| key.split('[').next());
        let plain = Vec::from_iter(keys.flatten()).join(".").to_lowercase() + ".";
        let prefix = |listed: &str| listed.to_lowercase() + ".";
        let mut covering = NEVER.split_whitespace().chain(NOT_HERE.split_whitespace());
        covering.any(|listed| plain.starts_with(&prefix(listed)))
            || WHOLE.split(' ').any(|listed| plain == prefix(listed))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_strange_key_is_told_from_one_that_nodeup_passes_over() {
        let known = ["kubeletconfig.nodeLabels", "Hooks[0][1].roles"];
        let strange = ["KubeletConfig.nodeLabelz", "APIServerConfig.new"];
        let all = known.iter().chain(&strange).map(ToString::to_string);
        let (ignored, unknown) = super::sort(all.collect());
        assert_eq!(ignored, known);
        assert_eq!(unknown, strange);
    }
}
