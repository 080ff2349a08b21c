//! Finding this host's ports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs, mem, ptr};

use rdma_sys::{ibv_port_attr, ibv_port_state};

use crate::Error;
use crate::error::{returns_errno, sets_errno};
use crate::library::text;
use crate::manager::Id;

/// A port that is up, and one of its addresses.
#[derive(Clone)]
pub struct Port {
    /// Bound to the address, which keeps the adapter open.
    pub(crate) id: Arc<Id>,
    adapter: String,
    number: u8,
    interface: Interface,
    longest_message: u32,
}

impl Port {
    /// Every address of every port that is up. If there is none, the error says why.
    pub fn all() -> Result<Vec<Self>, Error> {
        let active = active_ports(Path::new("/sys/class/infiniband"))?;
        let mut ports = Vec::new();
        for interface in interfaces()? {
            ports.extend(Self::behind(interface)?);
        }
        match ports.is_empty() {
            true => Err(Error::NoAddress(active.join(", "))),
            false => Ok(ports),
        }
    }

    fn behind(interface: Interface) -> Result<Option<Self>, Error> {
        let id = Id::new()?;
        // Binding fails, or finds no adapter, for an ordinary interface.
        if id.bind(SocketAddr::new(interface.address, 0)).is_err() || id.context().is_null() {
            return Ok(None);
        }
        let (library, context, number) = (id.library, id.context(), id.port_number());
        // SAFETY: the id holds the context open, and the attributes are plain numbers of which the
        // library fills a prefix.
        let (adapter, attributes) = unsafe {
            let mut attributes: ibv_port_attr = mem::zeroed();
            let result = (library.ibv_query_port)(context, number, (&raw mut attributes).cast());
            returns_errno(result, "query an RDMA port")?;
            let name = (library.ibv_get_device_name)((*context).device);
            (text(name), attributes)
        };
        let port = Self {
            id: Arc::new(id),
            adapter,
            number,
            interface,
            longest_message: attributes.max_msg_sz,
        };
        Ok((attributes.state == ibv_port_state::IBV_PORT_ACTIVE).then_some(port))
    }

    /// Its adapter's name, such as `mlx5_0`.
    pub fn adapter(&self) -> &str {
        &self.adapter
    }

    /// Whether `name` is its adapter, its adapter and number as in `mlx5_0/1`, or its interface.
    pub fn is_named(&self, name: &str) -> bool {
        [&self.adapter, &self.to_string(), &self.interface.name].contains(&&name.to_owned())
    }

    /// Whether the two are addresses of one port.
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.adapter, self.number) == (&other.adapter, other.number)
    }

    /// Its address.
    pub fn address(&self) -> IpAddr {
        self.interface.address
    }

    /// Whether `other` is on its subnet.
    pub fn is_beside(&self, other: IpAddr) -> bool {
        let Interface { address, mask, .. } = self.interface;
        match (address, other, mask) {
            (IpAddr::V4(ours), IpAddr::V4(theirs), IpAddr::V4(mask)) => {
                ours & mask == theirs & mask
            }
            (IpAddr::V6(ours), IpAddr::V6(theirs), IpAddr::V6(mask)) => {
                ours & mask == theirs & mask
            }
            _ => false,
        }
    }

    /// The most bytes that one operation can move.
    pub fn longest_message(&self) -> u32 {
        self.longest_message
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.adapter, self.number)
    }
}

/// The names of the ports that are up, by the kernel's account under `class`.
fn active_ports(class: &Path) -> Result<Vec<String>, Error> {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let (mut active, mut others) = (Vec::new(), Vec::new());
    for adapter in list(class) {
        for port in list(&adapter.path().join("ports")) {
            let name = Path::new(&adapter.file_name()).join(port.file_name());
            // It reads like "4: ACTIVE".
            let state = fs::read_to_string(port.path().join("state")).unwrap_or_default();
            match state.split_whitespace().last().unwrap_or("unknown") {
                "ACTIVE" => active.push(name.display().to_string()),
                state => others.push(format!("{} is {state}", name.display())),
            }
        }
    }
    others.sort();
    match (active.is_empty(), others.is_empty()) {
        (true, true) => Err(Error::NoAdapter),
        (true, false) => Err(Error::PortsDown(others.join(", "))),
        (false, _) => Ok(active),
    }
}

#[derive(Clone)]
struct Interface {
    name: String,
    address: IpAddr,
    mask: IpAddr,
}

/// This host's addresses that another host could name.
fn interfaces() -> Result<Vec<Interface>, Error> {
    let mut list = ptr::null_mut();
    let mut found = Vec::new();
    // SAFETY: the list is only read, and freed after its last use.
    unsafe {
        sets_errno(libc::getifaddrs(&mut list), "list network interfaces")?;
        let mut next = list;
        while let Some(entry) = next.as_ref() {
            if let (Some(address), Some(mask)) = (ip(entry.ifa_addr), ip(entry.ifa_netmask)) {
                let name = text(entry.ifa_name);
                found.push(Interface {
                    name,
                    address,
                    mask,
                });
            }
            next = entry.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    found.retain(|interface| match interface.address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    });
    Ok(found)
}

/// # Safety
/// `address` must be null, or a socket address of the size that its family says.
unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: passed on to the caller.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(Ipv6Addr::from(address.sin6_addr.s6_addr).into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_adapter_is_told_from_ports_that_are_down() {
        let class = tempfile::tempdir().unwrap();
        let set = |port: &str, state: &str| {
            let folder = class.path().join("mlx5_0/ports").join(port);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("state"), state).unwrap();
            active_ports(class.path())
        };
        assert!(matches!(active_ports(class.path()), Err(Error::NoAdapter)));
        set("1", "1: DOWN\n").unwrap_err();
        let message = set("2", "2: INIT\n").unwrap_err().to_string();
        assert!(message.contains("(mlx5_0/1 is DOWN, mlx5_0/2 is INIT)"));
        assert_eq!(set("2", "4: ACTIVE\n").unwrap(), ["mlx5_0/2"]);
    }
}
