"""The list of commands in `packhorse --help`, in sections by task."""

import sys

import click


class SectionedGroup(click.Group):
    """A group whose commands are added by section, so that each has its place in the help."""

    sections: dict[str, list[click.Command]]

    def add_sections(self, sections: dict[str, list[click.Command]]) -> None:
        self.sections = sections
        for commands in sections.values():
            for command in commands:
                self.add_command(command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in self.sections.items():
            with formatter.section(title):
                formatter.write_dl([(str(each.name).ljust(width), _summary(each)) for each in commands])


def _summary(command: click.Command) -> str:
    """The first sentence of its help. A long one is wrapped, where click would cut it off."""
    return command.get_short_help_str(limit=sys.maxsize)
