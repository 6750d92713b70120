"""Getting through NAT: hole punching, port mapping, and the forwards of rented containers."""
