"""The operator API. `control_socket` and the dashboard call `operations`, a table of `queries` and `commands`."""
