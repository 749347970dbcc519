"""Everything that a device needs: keys, the wire protocol, endpoints, transports and ComDet's watcher."""
