//! OpenStack.

mod keystone;

use serde::Deserialize;

pub(crate) use keystone::Swift;

use super::instance::node_name;
use super::metadata::{Address, OUR_VARIABLE};
use super::{Attempt, Cloud, Dmi, Instance, Provider, Session};

const METADATA: Address = Address {
    cloud: Cloud::OpenStack,
    variable: OUR_VARIABLE,
    header: None,
    defaults: &["http://169.254.169.254"],
};

pub(super) struct OpenStack;

#[derive(Deserialize)]
struct Server {
    uuid: String,
    hostname: String,
    availability_zone: Option<String>,
}

impl Provider for OpenStack {
    fn is_named_by(&self, dmi: &Dmi) -> bool {
        let names = ["OpenStack Nova", "OpenStack Compute"];
        names.contains(&&*dmi.product) || names.contains(&&*dmi.asset_tag)
    }

    fn instance<'a>(&self, session: &'a Session) -> Attempt<'a, Instance> {
        Box::pin(async move {
            let (server, instance_type): (Server, _) = tokio::try_join!(
                METADATA.json(session, "openstack/latest/meta_data.json", &[]),
                METADATA.text(session, "latest/meta-data/instance-type"),
            )?;
            Ok(Instance {
                provider: Cloud::OpenStack,
                // The rest is a domain of the installation's, such as `novalocal`.
                name: node_name(server.hostname.split('.').next().unwrap_or_default())?,
                provider_id: format!("openstack:///{}", server.uuid),
                id: server.uuid,
                // No port is marked as the primary one, so the machine's own routes decide.
                addresses: Vec::new(),
                region: None,
                zone: server.availability_zone,
                instance_type,
                spot: false,
                standby: false,
                pod_capacity: None,
            })
        })
    }

    fn user_data<'a>(&self, session: &'a Session) -> Attempt<'a, Option<Vec<u8>>> {
        Box::pin(METADATA.bytes(session, "openstack/latest/user_data", &[]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::mock::{Mock, NO_HEADER};

    #[tokio::test]
    async fn a_server_is_named_without_the_installations_domain() {
        let document = r#"{"uuid": "d8e0", "name": "My Server", "hostname": "my-server.novalocal",
            "availability_zone": "nova"}"#;
        let routes = [
            ("GET /openstack/latest/meta_data.json", document),
            ("GET /openstack/latest/user_data", "data"),
        ];
        let mock = Mock::fixed(NO_HEADER, &routes).await;
        let expected = serde_json::json!({
            "provider": "openstack", "id": "d8e0", "name": "my-server", "providerId": "openstack:///d8e0",
            "addresses": [], "region": null, "zone": "nova", "instanceType": null, "spot": false,
        });
        let found = mock.describes(Cloud::OpenStack, OUR_VARIABLE).await;
        assert_eq!(found, (expected, Some("data".into())));
    }
}
