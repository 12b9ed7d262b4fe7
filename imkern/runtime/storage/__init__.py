"""Writing files safely, and the versions and checksums of what is stored."""
