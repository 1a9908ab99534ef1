"""Policy scores, model diagnostics and videos."""
