//! One dual-stack control-plane node with the operator's own CA and most options, and its credentials.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{
    admin, control_plane_config, expect_proxy_mode, expect_service_by_name, init, join,
    join_worker, node_config,
};
use crate::cluster::ETCDCTL;
use crate::files;
use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::lab::Lab;
use crate::wait::{in_parallel, wait_for};

/// The object comes before its definition, as it may in a vendor's file.
const MANIFEST: &str = "\
apiVersion: lab.test/v1
kind: Widget
metadata: {name: one}
--- # The controller manager fills these rules.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: widgets}
aggregationRule: {clusterRoleSelectors: [{matchLabels: {lab.test/widgets: none}}]}
rules: []
--- # Server-side apply refuses this one.
apiVersion: apps/v1
kind: Deployment
metadata: {name: repeated}
spec:
  replicas: 0
  selector: {matchLabels: {app: a}}
  template:
    metadata: {labels: {app: a}}
    spec: {containers: [{name: a, image: a, env: [{name: A, value: b}, {name: A, value: c}]}]}
--- # its definition
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.lab.test}
spec:
  group: lab.test
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: yes, storage: true, schema: {openAPIV3Schema: {type: object}}}]
";

pub fn run(lab: &Lab) -> Result<()> {
    let guests = in_parallel(["a", "w"], |name| lab.boot(name))?;
    let (control_plane, worker) = (&guests[0], &guests[1]);
    let id_token = lab.step(
        "init takes the operator's RSA CA, and an OIDC issuer runs",
        || prepare(control_plane),
    )?;
    let config = config(lab)?;
    let kubectl = lab.step("the control-plane node becomes a cluster by itself", || {
        join(control_plane, &config)?;
        let kubectl = admin(lab, control_plane)?;
        kubectl.wait_until_ready(control_plane)?;
        Ok(kubectl)
    })?;
    lab.step("a worker joins with a token from `token create`", || {
        let mut config = node_config(lab)?;
        config["cluster"]["token"] = control_plane
            .run("nodeboot token create --cloud none --ttl 1h")?
            .into();
        join_worker(control_plane, worker, &config)?;
        kubectl.wait_until_ready(worker)?;
        route_assigned_ranges(&kubectl, &guests)
    })?;
    lab.step(
        "a pod has both families, and reaches a Service through nftables",
        || {
            let pod = expect_service_by_name(&kubectl, worker)?;
            let addresses = &pod["status"]["podIPs"];
            ensure!(addresses.as_array().map(Vec::len) == Some(2), "{addresses}");
            expect_proxy_mode(worker, "nftables")
        },
    )?;
    lab.step("the control-plane node has its label and its taint", || {
        let (node, role) = (
            kubectl.get("node/a")?,
            "node-role.kubernetes.io/control-plane",
        );
        ensure!(
            node["metadata"]["labels"][role] == "" && node["spec"]["taints"][0]["key"] == role,
            "{node}"
        );
        Ok(())
    })?;
    lab.step("the operator's manifest is applied", || {
        wait_for("the widget exists", 120, || {
            kubectl.get("widgets.lab.test/one")
        })?;
        wait_for("so does the Deployment", 60, || {
            kubectl.get("deployment/repeated")
        })?;
        let role = kubectl.run("get clusterrole widgets --output=json --show-managed-fields")?;
        let role: Value = serde_json::from_str(&role)?;
        let mut owners = role["metadata"]["managedFields"]
            .as_array()
            .into_iter()
            .flatten();
        let ours = owners.find(|owner| owner["manager"] == "nodeboot");
        ensure!(
            ours.is_some_and(|ours| ours["fieldsV1"]["f:rules"].is_null()),
            "{role}"
        );
        Ok(())
    })?;
    lab.step("admission, audit, OIDC and extra flags take effect", || {
        expect_options(control_plane, &kubectl, &id_token)
    })?;
    lab.step("a node is refused a certificate for the API's name", || {
        expect_denial(worker, &kubectl)
    })?;
    lab.step("`kubeconfig` gives a short-lived administrator", || {
        let command = format!(
            "nodeboot kubeconfig --cloud none --ttl 10m --user oncall --server https://{}:6443",
            control_plane.address()
        );
        let identity = Kubectl::new(lab, &control_plane.run(&command)?)?.run("auth whoami")?;
        ensure!(identity.contains("oncall"), "{identity}");
        Ok(())
    })?;
    lab.step("another apply changes nothing", || {
        control_plane.apply(&config)?.expect_no_change()
    })?;
    lab.step("one command moves every Secret to a new key", || {
        rotate(control_plane, &kubectl)
    })
}

/// As a cloud's route controller would.
pub fn route_assigned_ranges(kubectl: &Kubectl, guests: &[Guest]) -> Result<()> {
    guests.iter().try_for_each(|guest| {
        let range = kubectl.run(&format!(
            "get node {} --output=jsonpath={{.spec.podCIDR}}",
            guest.name()
        ))?;
        crate::network::ip(&format!(
            "route replace {range} via {}",
            guest.address().v4()
        ))
    })
}

/// Returns an ID token of the issuer.
fn prepare(control_plane: &Guest) -> Result<String> {
    control_plane.write(
        "/root/oidc/make",
        include_str!("../../../guest-files/issuer.sh"),
    )?;
    let id_token = control_plane.run("cd /root/oidc; bash make")?;
    control_plane.run(
        "cd /root/oidc/www
         systemd-run --quiet --same-dir openssl s_server -quiet -WWW -accept 127.0.0.1:8443 -cert ../issuer.crt -key ../issuer.key
         cd /root
         openssl req -x509 -newkey rsa:2048 -nodes -days 9 -subj /CN=corporate -keyout own.key -out own.crt",
    )?;
    init(
        control_plane,
        &format!(
            "--control-plane a={} --ca-cert /root/own.crt --ca-key /root/own.key --service-cidr 10.96.0.0/12,fd00:96::/108",
            control_plane.address()
        ),
    )?;
    control_plane.run("cmp /root/own.crt /etc/nodeboot/secrets/ca.crt")?;
    Ok(id_token)
}

fn config(lab: &Lab) -> Result<Value> {
    let url = lab.mirror.publish("/widgets.yaml", MANIFEST)?;
    let sha256 = files::sha256(lab.mirror.published("/widgets.yaml"))?;
    let mut config = control_plane_config(lab)?;
    config["cluster"]["kubeProxy"] = json!({"mode": "nftables"});
    // Each phase of the rotation is verified for this long.
    config["daemon"] = json!({"healthyFor": "4s", "checkInterval": "2s"});
    let plane = &mut config["controlPlane"];
    plane["manifests"] = json!([{"name": "widgets", "urls": [url], "sha256": sha256}]);
    plane["audit"] = json!({"policy": {"rules": [{"level": "Metadata", "resources": [{"group": "", "resources": ["secrets"]}]}]}});
    plane["admission"] = json!({
        "podSecurity": {"defaults": {"enforce": "baseline"}},
        "eventRateLimit": {"limits": [{"type": "User", "qps": 1, "burst": 2}]},
    });
    plane["oidc"] = json!({
        "issuer": "https://127.0.0.1:8443",
        "clientId": "lab",
        "usernamePrefix": "$(oidc)$$:",
        "groupsClaim": "teams",
        "ca": {"from": "/root/oidc/issuer.crt"},
    });
    plane["scheduler"] =
        json!({"flags": {"log-flush-frequency": "7s"}, "mounts": [{"path": "/root/oidc/www"}]});
    Ok(config)
}

fn expect_options(control_plane: &Guest, kubectl: &Kubectl, id_token: &str) -> Result<()> {
    let refusal = |outcome: Result<()>| {
        format!(
            "{:#}",
            outcome.err().unwrap_or(anyhow::anyhow!("it was accepted"))
        )
    };
    let privileged = refusal(kubectl.apply(&json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "privileged"},
        "spec": {"hostPID": true, "containers": [{"name": "c", "image": "none"}]},
    })));
    ensure!(privileged.contains("violates PodSecurity"), "{privileged}");

    let event = |number| json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": format!("e{number}")}, "involvedObject": {"namespace": "default"}});
    let flood = refusal(kubectl.apply(
        &json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..20).map(event))}),
    ));
    ensure!(flood.contains("limit reached"), "{flood}");

    control_plane.run("grep -q bootstrap-token /var/log/kubernetes/audit/audit.log")?;
    control_plane.run("pid=$(pidof kube-scheduler); grep -q log-flush-frequency=7s /proc/$pid/cmdline; test -e /proc/$pid/root/root/oidc/www/keys")?;
    let review = format!(
        "curl --silent --fail --cacert /etc/kubernetes/pki/ca.crt --header 'Authorization: Bearer {id_token}' --json {{}} \
         https://127.0.0.1:6443/apis/authentication.k8s.io/v1/selfsubjectreviews"
    );
    let identity: Value =
        serde_json::from_str(&control_plane.wait_for("the ID token is accepted", 60, &review)?)?;
    let user = &identity["status"]["userInfo"];
    ensure!(
        user["username"] == "$(oidc)$$:tester" && user["groups"][0] == "ops",
        "{user}"
    );
    Ok(())
}

fn expect_denial(worker: &Guest, kubectl: &Kubectl) -> Result<()> {
    let request = worker.run(
        "openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/null \
         -subj /O=system:nodes/CN=system:node:w -addext subjectAltName=DNS:w,DNS:api.internal.one.lab.test",
    )?;
    let request = json!({
        "metadata": {"name": "greedy"},
        "spec": {"signerName": "kubernetes.io/kubelet-serving", "usages": ["digital signature", "server auth"], "request": BASE64_STANDARD.encode(request)},
    });
    worker.run(&format!(
        "curl --silent --fail --cacert /etc/kubernetes/pki/ca.crt --cert /var/lib/kubelet/pki/kubelet-client-current.pem \
         --json '{request}' https://127.0.0.1:6444/apis/certificates.k8s.io/v1/certificatesigningrequests"
    ))?;
    wait_for("the request is denied", 60, || {
        let status = &kubectl.get("csr/greedy")?["status"];
        ensure!(status["conditions"][0]["type"] == "Denied", "{status}");
        Ok(())
    })
}

fn rotate(control_plane: &Guest, kubectl: &Kubectl) -> Result<()> {
    let keys_in_use = format!(
        "{ETCDCTL} get --prefix /registry/secrets/ | grep -ao 'k8s:enc:secretbox:v1:key[0-9]' | sort -u"
    );
    kubectl.run("create secret generic kept --from-literal=word=swordfish")?;
    control_plane.expect(&keys_in_use, "k8s:enc:secretbox:v1:key1")?;
    control_plane.rotate("nodeboot secrets rotate --cloud none")?;
    control_plane.expect(&keys_in_use, "k8s:enc:secretbox:v1:key2")?;
    let secret = kubectl.get("secret/kept")?;
    ensure!(
        secret["data"]["word"] == BASE64_STANDARD.encode("swordfish"),
        "{secret}"
    );
    Ok(())
}
