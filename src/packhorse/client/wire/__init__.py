"""The bytes between a client and a head: TLS, HTTP and WebSocket."""
