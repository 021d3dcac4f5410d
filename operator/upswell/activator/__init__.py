"""The per-node proxy that holds requests while their target wakes.

A `Listener` accepts a client's connection, and `detection` gives it to `http1`, `http2` or `tcp`. Each request, stream
or TCP relay is an `Exchange`, which asks its route's `Throttler` for a pod and waits in a `PortQueue` if none has room.
The `LinkClient` fills the `RouteTable` with the operator's routes, and the `Reporter` sends their load back.
"""
