"""Which addresses a caller's URL may lead to. The server's own network is closed unless it is opened."""

from ipaddress import IPv4Address, IPv6Address, ip_network

from graft_store.settings import ImageSettings

Address = IPv4Address | IPv6Address

NAT64 = ip_network("64:ff9b::/96")
GLOBAL_UNICAST = ip_network("2000::/3")
# Some versions of Python take these for global.
NOT_PUBLIC = (
    ip_network("168.63.129.16/32"),  # Azure's agent on the host.
    ip_network("192.0.0.0/24"),  # Oracle's metadata service is here.
    ip_network("192.88.99.0/24"),  # 6to4, as is the next.
    ip_network("2002::/16"),
    ip_network("3fff::/20"),  # For documentation.
)


def may_connect(address: Address, settings: ImageSettings) -> bool:
    address = _unwrapped(address)
    is_named = any(address in network for network in settings.networks)
    return is_named or (settings.from_public_addresses and _is_public(address))


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one leads to, if there is one."""
    if isinstance(address, IPv4Address):
        return address
    return IPv4Address(address.packed[-4:]) if address in NAT64 else address.ipv4_mapped or address


def _is_public(address: Address) -> bool:
    is_unicast = not address.is_multicast if address.version == 4 else address in GLOBAL_UNICAST
    return is_unicast and address.is_global and not any(address in network for network in NOT_PUBLIC)
