"""Settings, named sets, overrides, component specs and tensor2tensor's names."""
