"""The release. It is here, not in a package's metadata, so that a clone runs uninstalled."""

VERSION = "0.1.0"
