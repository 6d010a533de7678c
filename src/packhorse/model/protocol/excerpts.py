"""Shows a stream of which only the two ends were kept."""

EXCERPT_BYTES = 2048
"""A result carries this much of the start of a stream, and as much of its end."""


def from_excerpt(excerpt: bytes, size: int, offset: int = 0) -> bytes:
    """What is known of a stream of `size` bytes from `offset` on, with the cut marked."""
    if size <= len(excerpt):
        return excerpt[offset:]
    end_begins = size - EXCERPT_BYTES
    missing = end_begins - max(offset, EXCERPT_BYTES)
    if missing <= 0:
        return excerpt[EXCERPT_BYTES + offset - end_begins :]
    mark = f"\n[... {missing:,} bytes truncated ...]\n".encode()
    return excerpt[offset:EXCERPT_BYTES] + mark + excerpt[EXCERPT_BYTES:]
