"""SimPLe's pixel-space world models."""
