"""/api/v1/templates."""
