"""What the daemons share: configuration, logging, systemd integration, the web server and the CSV reader."""
