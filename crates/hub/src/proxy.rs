//! The user's proxy. Not `ureq`'s own reading: there, a domain in `NO_PROXY` does not cover the hosts in it.

use ureq::Proxy;
use ureq::http::uri::Authority;

use crate::{Error, Result};

const VARIABLES: [&str; 6] =
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let Some((name, address)) = VARIABLES.into_iter().find_map(|name| Some((name, variable(name)?))) else {
        return Ok(None);
    };
    let exempt = ["NO_PROXY", "no_proxy"].map(|name| variable(name).unwrap_or_default()).join(",");
    // The value may hold a password, so it is not shown.
    let malformed = Error::Variable { name, problem: "is not a proxy's address, such as http://host:3128" };
    with_exemptions(&address, &exempt).map(Some).map_err(|_| malformed)
}

fn with_exemptions(address: &str, exempt: &str) -> Result<Proxy, ureq::Error> {
    let plain = Proxy::new(address)?;
    let mut proxy = Proxy::builder(plain.protocol()).host(plain.host()).port(plain.port());
    if let Some(user) = plain.username() {
        proxy = proxy.username(user).password(plain.password().unwrap_or_default());
    }
    for entry in exempt.split([',', ' ']).filter(|entry| !entry.is_empty()) {
        let authority = entry.parse::<Authority>();
        let host = authority.as_ref().map_or(entry, Authority::host).trim_start_matches('.');
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build()
}
