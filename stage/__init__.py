"""One engine on one device. It knows nothing of sockets, HTTP or text."""
