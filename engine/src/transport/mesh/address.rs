//! Host names and addresses as people write them.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

/// A host, and perhaps a port: `node-1:29500`, `10.0.0.1`, `[::1]:0` or `::1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The port, if one was given.
    pub port: Option<u16>,
}

impl FromStr for Address {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let text = text.trim();
        let text = text.strip_prefix("tcp://").unwrap_or(text);
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if text.parse::<Ipv6Addr>().is_err() && !text.ends_with(']') => {
                (host, Some(port.parse().map_err(drop)?))
            }
            _ => (text, None),
        };
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.unwrap_or(host);
        let is_name = (1..=253).contains(&host.len())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let is_valid = is_name || host.parse::<IpAddr>().is_ok();
        is_valid.then(|| Self { host: host.to_owned(), port }).ok_or(())
    }
}

/// A host and a port as a person would write them.
pub(super) fn show(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn hosts_and_ports_are_told_apart() {
        for (text, host, port) in [
            ("node-1.lab:29500", "node-1.lab", Some(29500)),
            ("tcp://10.0.0.1", "10.0.0.1", None),
            ("[::1]:0", "::1", Some(0)),
            ("[::1]", "::1", None),
            ("fd00::1:2", "fd00::1:2", None),
        ] {
            assert_eq!(text.parse(), Ok(Address { host: host.to_owned(), port }));
        }
        for bad in ["", ":1", "a:b", "a:70000", "a b", "[::1", "http://a"] {
            assert_eq!(bad.parse::<Address>(), Err(()), "{bad}");
        }
    }
}
