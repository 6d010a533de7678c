"""Runs the migrations on the connection that `open_database` passes in."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
