//! EC2's metadata service, in its version 2.

use super::server::Request;

const TOKEN: &str = "metadata-token";

/// `holds` gives what the instance has at a path under `/latest`.
pub fn answer(request: &Request, holds: impl FnOnce(&str) -> Option<String>) -> (u16, String) {
    if request.line == "PUT /latest/api/token" {
        return match request.header("x-aws-ec2-metadata-token-ttl-seconds") {
            "" => (400, "Bad Request".into()),
            _ => (200, TOKEN.into()),
        };
    }
    if request.header("x-aws-ec2-metadata-token") != TOKEN {
        return (401, "Unauthorized".into());
    }
    let found = request.line.strip_prefix("GET /latest/").and_then(holds);
    found.map_or((404, "Not Found".into()), |value| (200, value))
}
