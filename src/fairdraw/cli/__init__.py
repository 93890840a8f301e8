"""The `fairdraw` command. It parses and prints, and imports the rest on demand."""
