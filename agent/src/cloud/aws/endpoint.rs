//! Where each service is, in each partition.

use anyhow::Result;
use url::Url;

use crate::cloud::Session;
use crate::config::values::{checked_text, expect, made_of};

checked_text!(
    /// An AWS region. It becomes part of host names.
    Region,
    |text| expect(made_of(text, "-", 40), text, "a region, such as `eu-west-1`")
);

impl Region {
    /// Where S3 and the global services of the commercial partition answer.
    pub fn fallback() -> Self {
        Self("us-east-1".into())
    }

    /// Each partition numbers its accounts by itself.
    pub fn shares_partition_with(&self, other: &Self) -> bool {
        let same = |prefix| self.starts_with(prefix) == other.starts_with(prefix);
        same("cn-") && same("us-gov-")
    }

    pub fn dns_suffix(&self) -> &'static str {
        match self.starts_with("cn-") {
            true => "amazonaws.com.cn",
            false => "amazonaws.com",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    AutoScaling,
    Ec2,
    Route53,
    S3,
    SecretsManager,
    Ssm,
    Sts,
}

impl Service {
    /// Its name in signatures and host names.
    pub fn name(self) -> &'static str {
        match self {
            Self::AutoScaling => "autoscaling",
            Self::Ec2 => "ec2",
            Self::Route53 => "route53",
            Self::S3 => "s3",
            Self::SecretsManager => "secretsmanager",
            Self::Ssm => "ssm",
            Self::Sts => "sts",
        }
    }

    /// The endpoint that the environment names, if any.
    pub fn overridden(self, session: &Session) -> Result<Option<Url>> {
        let id = match self {
            Self::AutoScaling => "AUTO_SCALING".into(),
            Self::Route53 => "ROUTE_53".into(),
            Self::SecretsManager => "SECRETS_MANAGER".into(),
            other => other.name().to_uppercase(),
        };
        match session.endpoint(&format!("AWS_ENDPOINT_URL_{id}"))? {
            None => session.endpoint("AWS_ENDPOINT_URL"),
            url => Ok(url),
        }
    }

    /// The endpoint for a caller in `region`, and the region to sign for.
    pub fn endpoint(self, session: &Session, region: &Region) -> Result<(Url, Region)> {
        let (name, suffix) = (self.name(), region.dns_suffix());
        let (host, signed) = match self {
            Self::Route53 if region.starts_with("us-gov-") => {
                (format!("{name}.us-gov.{suffix}"), "us-gov-west-1")
            }
            Self::Route53 if region.starts_with("cn-") => {
                (format!("{name}.{suffix}"), "cn-northwest-1")
            }
            Self::Route53 => (format!("{name}.{suffix}"), "us-east-1"),
            // The dual-stack name also serves an instance that has only IPv6.
            Self::S3 => (format!("{name}.dualstack.{region}.{suffix}"), &**region),
            _ => (format!("{name}.{region}.{suffix}"), &**region),
        };
        let url = match self.overridden(session)? {
            Some(url) => url,
            None => format!("https://{host}").parse()?,
        };
        Ok((url, Region(signed.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_its_own_hosts() {
        let at = |service: Service, region: &str| {
            let found = service.endpoint(&Session::default(), &region.parse().unwrap());
            let (url, signed) = found.unwrap();
            format!("{} {signed}", url.host_str().unwrap())
        };
        assert_eq!(
            [
                at(Service::Ssm, "cn-north-1"),
                at(Service::S3, "us-gov-east-1"),
                at(Service::Route53, "eu-west-1"),
                at(Service::Route53, "cn-north-1"),
                at(Service::Route53, "us-gov-east-1"),
            ],
            [
                "ssm.cn-north-1.amazonaws.com.cn cn-north-1",
                "s3.dualstack.us-gov-east-1.amazonaws.com us-gov-east-1",
                "route53.amazonaws.com us-east-1",
                "route53.amazonaws.com.cn cn-northwest-1",
                "route53.us-gov.amazonaws.com us-gov-west-1",
            ]
        );
    }
}
