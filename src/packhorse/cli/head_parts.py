"""What plugs into a head, although the head does not import it."""

EXTENSIONS = ()
