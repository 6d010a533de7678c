"""What plugs into a head, although the head does not import it."""

from packhorse.head.routing import Site


async def _run_filters(site: Site) -> None:
    """Most heads have no filter, so nothing is loaded until one has a job to look at."""
    first = await site.head.consultations.get()
    from packhorse.cli.filter_wiring import consultant

    await consultant(site).run(first)


EXTENSIONS = (_run_filters,)
