"""The command-line interface: shared arguments, console output and exit statuses."""
