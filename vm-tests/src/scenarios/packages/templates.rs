//! The templates for other tools, as those tools read them.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::agent::config_file;
use crate::delivery::{BINARY_PATH, checkout, user_data};
use crate::files;
use crate::guest::Guest;
use crate::lab::Lab;
use crate::payload::debian;
use crate::process::{Run, isolated};

const AWS_PROVIDER: &str = "6.46.0";

pub fn check(lab: &Lab, guest: &Guest) -> Result<()> {
    lab.step("OpenTofu renders what user-data prints", || terraform(lab))?;
    lab.step("OpenTofu validates the AWS example", || aws_example(lab))?;
    lab.step("Packer accepts the template", || packer(lab, guest))?;
    lab.step("Ignition accepts its format", || ignition(lab))
}

fn terraform(lab: &Lab) -> Result<()> {
    let program = lab.payload.conda_tools(&["opentofu"])?.join("bin/tofu");
    let dir = lab.scratch("terraform")?;
    isolated("cp")
        .arg("-r")
        .arg(checkout("packaging"))
        .arg(&dir)
        .run()?;
    let module = dir.join("packaging/terraform");
    let tofu = |arguments: &str| {
        let mut tofu = isolated(&program);
        tofu.args(arguments.split(' ')).current_dir(&module);
        tofu
    };
    tofu("fmt -check -recursive -diff").run()?;

    let config =
        config_file(&json!({"files": [{"path": "/etc/motd", "content": "it's ${x} $(y)"}]}))?;
    let embedded = dir.join("node.yaml");
    files::write(&embedded, &config)?;
    let mut variables = json!({
        "binary_urls": [lab.mirror.url(BINARY_PATH)],
        "binary_sha256": files::sha256(&lab.binary)?,
        "config_locations": ["s3://bucket/pool.yaml"],
        "config": config,
        "cloud": "none",
    });
    let evaluate = |variables: &Value| {
        files::write(module.join("terraform.tfvars.json"), variables.to_string())?;
        tofu("apply -auto-approve -input=false -no-color").run()?;
        anyhow::Ok(tofu("output -raw user_data").run()? + "\n")
    };
    for format in ["shell", "mime", "cloud-config"] {
        variables["format"] = format.into();
        let configs = [
            "--config",
            "s3://bucket/pool.yaml",
            "--config",
            &embedded.to_string_lossy(),
        ];
        let ours = user_data(lab, &[&["--format", format], &configs[..]].concat())?;
        let theirs = evaluate(&variables)?;
        let meaning = |text: &str| serde_yaml::from_str::<Value>(text).ok();
        let is_same = match format {
            "cloud-config" => meaning(&ours).is_some() && meaning(&ours) == meaning(&theirs),
            _ => ours == theirs,
        };
        ensure!(
            is_same,
            "nodeboot printed\n{ours}\nand the module\n{theirs}"
        );
    }
    let key = "-----BEGIN PRIVATE KEY-----";
    for (config, allowed, advice) in [
        (
            "hooks: [{environment: {TOKEN: hunter2}}]",
            false,
            "allow_secrets",
        ),
        (
            "proxy: {http: 'http://me:hunter2@p.test'}",
            false,
            "allow_secrets",
        ),
        (key, true, "refer to the private key"),
        (
            &BASE64_STANDARD.encode(key),
            true,
            "refer to the private key",
        ),
    ] {
        (variables["config"], variables["allow_secrets"]) = (config.into(), allowed.into());
        let refusal = evaluate(&variables).err();
        let refusal = format!(
            "{:#}",
            refusal.with_context(|| format!("it embeds {config}"))?
        );
        ensure!(
            refusal.contains(advice) && !refusal.contains("hunter2"),
            "{refusal}"
        );
    }
    variables["config"] = "password: hunter2".into();
    ensure!(
        evaluate(&variables)?.contains("hunter2"),
        "allow_secrets does not embed it"
    );
    let shown = tofu("output -no-color").run()?;
    ensure!(!shown.contains("hunter2"), "the output is not sensitive");
    Ok(())
}

/// `validate` reads the provider's schema, and neither looks for credentials nor calls AWS.
fn aws_example(lab: &Lab) -> Result<()> {
    let program = lab.payload.conda_tools(&["opentofu"])?.join("bin/tofu");
    let provider = lab
        .payload
        .conda_tools(&[&format!("terraform-provider-aws={AWS_PROVIDER}")])?;
    let mut find = isolated("find");
    find.arg(provider).args([
        "-type",
        "f",
        "-name",
        "terraform-provider-aws*",
        "-executable",
    ]);
    let plugins = lab.scratch("plugins")?;
    let dir = format!("local.test/hashicorp/aws/{AWS_PROVIDER}/linux_amd64");
    files::link(
        find.run()?,
        plugins.join(dir).join("terraform-provider-aws"),
    )?;
    let example = lab
        .scratch("terraform")?
        .join("packaging/terraform/examples/aws");
    let source = json!({"terraform": {"required_providers": {"aws": {"source": "local.test/hashicorp/aws"}}}});
    files::write(example.join("override.tf.json"), source.to_string())?;
    let local = format!("-plugin-dir={}", plugins.display());
    for arguments in [["init", &local], ["validate", "-no-color"]] {
        let mut tofu = isolated(&program);
        tofu.env("AWS_EC2_METADATA_DISABLED", "true");
        tofu.args(arguments).current_dir(&example).run()?;
    }
    Ok(())
}

/// Today's Packer lacks its AWS plugin offline. Debian 12's has it built in, and checks its fields.
fn packer(lab: &Lab, guest: &Guest) -> Result<()> {
    let current = lab.payload.conda_tools(&["packer"])?.join("bin/packer");
    let mut syntax = isolated(current);
    syntax
        .env("CHECKPOINT_DISABLE", "1")
        .env("HOME", lab.scratch("packer")?);
    syntax
        .args(["validate", "-syntax-only"])
        .arg(checkout("images"))
        .run()?;

    let old = lab.payload.cache.entry("packer-bookworm-1", |tree| {
        debian::extract("bookworm", &["packer"], tree)
    })?;
    guest.upload(&old.join("usr/bin/packer"), "/root/packer")?;
    guest.upload(&checkout("images"), "/root/images")?;
    let validate = "cd /root/images; CHECKPOINT_DISABLE=1 AWS_EC2_METADATA_DISABLED=true /root/packer validate \
        -var nodeboot=/bin/true -var config=/root/images -var name=node -var region=eu-west-1 ami.pkr.hcl";
    guest.run(validate)?;
    guest.run("sed -i s/ssh_username/ssh_usrname/ /root/images/ami.pkr.hcl")?;
    ensure!(
        !guest.try_run(validate)?.succeeded(),
        "Packer accepts a wrong field too"
    );
    Ok(())
}

fn ignition(lab: &Lab) -> Result<()> {
    let tools = lab.payload.debian_tools(&["ignition"])?;
    let config = checkout("docs/examples/first-look.yaml");
    let text = user_data(
        lab,
        &["--format=ignition", "--config", &config.to_string_lossy()],
    )?;
    let mut validate = tools.command("usr/bin/ignition-validate");
    let remarks = validate
        .arg("-")
        .feed(text.as_bytes())?
        .success("ignition-validate")?;
    ensure!(remarks.is_empty(), "it remarks {remarks}");
    Ok(())
}
