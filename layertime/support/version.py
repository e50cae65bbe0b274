"""The version, which the package metadata reads too."""

VERSION = "0.2.0"
