//! Values in AWS's Parameter Store and Secrets Manager.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::user_data;
use crate::cloud::aws::{ApiError, Aws, Service};
use crate::cloud::{CloudClient, from_base64};
use crate::net::retry::{Fault, retry};
use crate::types::{SecretKind, SecretName};

/// Stores each text as a parameter under `prefix`. If one of them is there with another value,
/// nothing is written.
pub async fn create_all(
    via: &CloudClient,
    prefix: &SecretName,
    texts: &[(&str, String)],
) -> Result<()> {
    let mut missing = Vec::new();
    for (name, text) in texts {
        let child = prefix.child(name);
        if !holds(via, &child, text).await? {
            missing.push((child, text));
        }
    }
    for (child, text) in missing {
        let input = parameter(&child, text);
        let what = format!("writing {child}");
        let put = || call(via, &child, "PutParameter", &input);
        match retry(&what, via.http.deadline, put).await {
            // The first attempt may have worked, and only its reply was lost.
            Err(error) if ApiError::has_code(&error, "ParameterAlreadyExists") => {
                holds(via, &child, text).await?;
            }
            outcome => drop(outcome.with_context(|| format!("failed {what}"))?),
        }
    }
    Ok(())
}

/// Gives a parameter another value. SSM keeps the earlier ones in its history.
pub async fn replace(via: &CloudClient, secret: &SecretName, text: &str) -> Result<()> {
    let (mut input, what) = (parameter(secret, text), format!("writing {secret}"));
    input["Overwrite"] = json!(true);
    let put = || call(via, secret, "PutParameter", &input);
    let written = retry(&what, via.http.deadline, put).await;
    written.map(drop).with_context(|| format!("failed {what}"))
}

fn parameter(secret: &SecretName, text: &str) -> Value {
    // The tier rises by itself for a value over 4 KB, such as a long chain.
    json!({"Name": secret.pieces()[0], "Value": text, "Type": "SecureString", "Tier": "Intelligent-Tiering", "Overwrite": false})
}

/// Whether the secret holds `text`. It fails if the secret exists with another value.
async fn holds(via: &CloudClient, secret: &SecretName, text: &str) -> Result<bool> {
    match read(via, secret).await.map_err(Fault::into_cause) {
        Ok(held) if held.trim_ascii() == text.as_bytes().trim_ascii() => Ok(true),
        Ok(_) => bail!(
            "{secret} holds another value, and keys are never overwritten; choose another prefix"
        ),
        Err(error) if is_absent(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

async fn call(
    via: &CloudClient,
    secret: &SecretName,
    action: &str,
    input: &Value,
) -> Result<Value, Fault> {
    let (service, target) = match secret.kind {
        SecretKind::Parameter => (Service::Ssm, "AmazonSSM"),
        SecretKind::Secret => (Service::SecretsManager, "secretsmanager"),
    };
    let (region, action) = (secret.region.as_ref(), format!("{target}.{action}"));
    Aws(via).json(service, region, &action, input).await
}

async fn read_piece(via: &CloudClient, secret: &SecretName, name: &str) -> Result<Vec<u8>, Fault> {
    let (action, input) = match secret.kind {
        SecretKind::Parameter => (
            "GetParameter",
            json!({"Name": name, "WithDecryption": true}),
        ),
        SecretKind::Secret => ("GetSecretValue", json!({"SecretId": name})),
    };
    let answer = call(via, secret, action, &input).await?;
    if let Some(binary) = answer["SecretBinary"].as_str() {
        return Ok(from_base64(binary.as_bytes(), "the secret")?);
    }
    let parameter = answer["Parameter"]["Value"].as_str();
    let text = parameter.or(answer["SecretString"].as_str());
    Ok(text.context("the answer holds no value")?.into())
}

pub(super) async fn read(via: &CloudClient, secret: &SecretName) -> Result<Vec<u8>, Fault> {
    let mut joined = Vec::new();
    for name in secret.pieces() {
        // Each piece is retried separately, so that a throttled fleet does not read the first ones
        // again.
        let what = format!("reading {name}");
        let piece = retry(&what, via.http.deadline, || read_piece(via, secret, &name)).await;
        joined.extend(piece.with_context(|| format!("failed {what}"))?);
    }
    let packed = match (secret.chunks, secret.kind) {
        (None, _) => return Ok(joined),
        (Some(_), SecretKind::Secret) => joined,
        (Some(_), SecretKind::Parameter) => from_base64(&joined, "the joined text")?,
    };
    // The gzip checksum shows that no piece is missing.
    Ok(user_data::unwrap(packed)?)
}

/// Deletes every piece that is still there.
pub async fn delete(via: &CloudClient, secret: &SecretName) -> Result<()> {
    for name in secret.pieces() {
        let what = format!("deleting {name}");
        let (action, input) = match secret.kind {
            SecretKind::Parameter => ("DeleteParameter", json!({"Name": name})),
            SecretKind::Secret => (
                "DeleteSecret",
                json!({"SecretId": name, "ForceDeleteWithoutRecovery": true}),
            ),
        };
        let delete = || call(via, secret, action, &input);
        if let Err(error) = retry(&what, via.http.deadline, delete).await
            && !is_absent(&error)
        {
            return Err(error.context(format!("failed {what}")));
        }
    }
    Ok(())
}

fn is_absent(error: &anyhow::Error) -> bool {
    ApiError::has_code(error, "ParameterNotFound")
        || ApiError::has_code(error, "ResourceNotFoundException")
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;
    use crate::cloud::mock::aws_client;
    use crate::net::mock::{Mock, Reply};
    use crate::source::Sources;
    use crate::source::user_data::tests::gzip;

    #[tokio::test]
    async fn chunks_are_joined_as_cluster_api_splits_them() {
        let packed = gzip(b"kind: NodeConfig\n");
        let text = BASE64_STANDARD.encode(&packed);
        let mock = Mock::start(move |request| {
            let input: Value = serde_json::from_str(&request.text()).unwrap();
            let name = input["Name"].as_str().or(input["SecretId"].as_str());
            let answer = match name.unwrap() {
                "/capi/x/0" => json!({"Parameter": {"Value": text[..16]}}),
                "/capi/x/1" => json!({"Parameter": {"Value": text[16..]}}),
                "capi/x-0" => json!({"SecretBinary": BASE64_STANDARD.encode(&packed[..14])}),
                "capi/x-1" => json!({"SecretBinary": BASE64_STANDARD.encode(&packed[14..])}),
                _ => return Reply::status(400, r#"{"__type": "ParameterNotFound"}"#),
            };
            Reply::json(answer)
        })
        .await;
        for scheme in ["ssm", "secretsmanager"] {
            let read = async |count| {
                let location = format!("{scheme}://capi/x?chunks={count}").parse().unwrap();
                Sources::new(aws_client(&mock)).read(&location, 99).await
            };
            assert_eq!(read(2).await.unwrap(), b"kind: NodeConfig\n");
            assert!(read(1).await.is_err() && read(3).await.is_err());
        }
    }

    #[tokio::test]
    async fn nothing_is_written_under_a_prefix_that_holds_other_keys() {
        let mock = Mock::start(|request| match request.text().contains("/keys/b") {
            true => Reply::ok(r#"{"Parameter": {"Value": "theirs"}}"#),
            false => Reply::status(400, r#"{"__type": "ParameterNotFound"}"#),
        })
        .await;
        let prefix = SecretName::parse("ssm://keys").unwrap().unwrap();
        let texts = [("a", "ours".into()), ("b", "ours".into())];
        let created = create_all(&aws_client(&mock), &prefix, &texts).await;
        let refusal = created.unwrap_err().to_string();
        assert!(refusal.contains("never overwritten"), "{refusal}");
        assert_eq!(mock.lines().len(), 2);
    }
}
