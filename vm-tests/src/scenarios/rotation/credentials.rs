//! One credential from each key, with curl as the client.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::guest::Guest;
use crate::kubectl::Kubectl;
use crate::wait::wait_for;

const DIR: &str = "/root/old";
const API: &str = "6443/api";

/// They lie on a control-plane node.
pub struct OldCredentials {
    holder: Guest,
    /// curl's flags, and the port and path to ask.
    requests: Vec<(String, &'static str)>,
}

impl OldCredentials {
    pub fn collect(
        kubectl: &Kubectl,
        holder: &Guest,
        worker: &Guest,
        join_line: &str,
    ) -> Result<Self> {
        let account = json!({"kubernetes.io/service-account.name": "default"});
        kubectl.apply(&json!({
            "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token",
            "metadata": {"name": "lasting", "annotations": account},
        }))?;
        let join_token = join_line.rsplit(' ').next().and_then(|it| it.get(..23));
        let tokens = [
            kubectl.run("create token default --duration=24h")?,
            lasting_token(kubectl)?,
            join_token.context("the line has no token")?.into(),
        ];
        holder.write(
            &format!("{DIR}/kubelet.pem"),
            worker.read("/var/lib/kubelet/pki/kubelet-client-current.pem")?,
        )?;
        holder.run(&format!(
            "cd /etc/kubernetes; cp /etc/nodeboot/secrets/*ca.crt {DIR}
             cat pki/apiserver-etcd-client.{{crt,key}} >{DIR}/etcd.pem
             cat kube-apiserver/front-proxy-client.{{crt,key}} >{DIR}/proxy.pem
             cat kube-apiserver/kubelet-client.{{crt,key}} >{DIR}/api.pem"
        ))?;
        let mut requests = vec![
            ("--cert kubelet.pem".into(), API),
            (
                "--cert proxy.pem --header 'X-Remote-User: alice'".into(),
                API,
            ),
            ("--cert etcd.pem".into(), "2379/version"),
            ("--cert api.pem".into(), "10250/healthz"),
        ];
        requests.extend(tokens.map(|token| (format!("--oauth2-bearer {token}"), API)));
        let holder = holder.clone();
        Ok(Self { holder, requests })
    }

    /// The HTTP status, or 000 if the handshake is refused.
    fn answer(&self, server: &Guest, (flags, target): &(String, &str)) -> Result<String> {
        let url = format!("https://{}:{target}", server.address());
        self.holder.run(&format!(
            "cd {DIR}; curl --silent --insecure --max-time 20 --output /dev/null --write-out '%{{http_code}}' {flags} {url} ||
             [[ $? =~ ^(35|55|56)$ ]]"
        ))
    }

    pub fn expect_accepted(&self) -> Result<()> {
        self.requests.iter().try_for_each(|request| {
            wait_for("a credential is accepted", 60, || {
                let answer = self.answer(&self.holder, request)?;
                ensure!(answer == "200", "{request:?} got {answer}");
                Ok(())
            })
        })
    }

    pub fn expect_refused(&self, kubectl: &Kubectl, servers: [&Guest; 3]) -> Result<()> {
        for (server, request) in servers
            .iter()
            .flat_map(|it| self.requests.iter().map(move |one| (it, one)))
        {
            let refusal = if request.1.starts_with("2379") {
                "000"
            } else {
                "401"
            };
            // An API server remembers a token for ten seconds.
            wait_for("an old credential is refused", 30, || {
                let answer = self.answer(server, request)?;
                ensure!(
                    answer == refusal,
                    "{} answers {answer} to {request:?}",
                    server.name()
                );
                Ok(())
            })?;
        }
        let reissued = (format!("--oauth2-bearer {}", lasting_token(kubectl)?), API);
        let answer = self.answer(servers[0], &reissued)?;
        ensure!(answer == "200", "the token in the Secret gets {answer}");
        self.expect_unlisted(kubectl)
    }

    /// No ConfigMap tells a pod to trust an old CA.
    pub fn expect_unlisted(&self, kubectl: &Kubectl) -> Result<()> {
        let listed = kubectl.run("get configmaps --namespace=kube-system --output=json")?;
        for file in ["ca.crt", "front-proxy-ca.crt"] {
            let certificate = self.holder.read(&format!("{DIR}/{file}"))?;
            let line = certificate.lines().nth(1).context("it is empty")?;
            ensure!(!listed.contains(line), "a ConfigMap has the old {file}");
        }
        ensure!(listed.contains("requestheader-client-ca-file"), "{listed}");
        Ok(())
    }
}

fn lasting_token(kubectl: &Kubectl) -> Result<String> {
    wait_for("the Secret has a token", 60, || {
        let secret = kubectl.get("secret/lasting")?;
        let token = secret["data"]["token"].as_str().context("it has none")?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(token)?)?)
    })
}
