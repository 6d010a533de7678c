"""Job template XML: what it means, that it survives a round trip, and that no document causes a traceback."""

import random

import pytest

from packhorse.hpcpack.xml.templatexml import read_template, write_template
from packhorse.model.errors import InvalidRequest
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.model.spec.states import Unit
from packhorse.model.templates.items import KINDS, checked_template
from packhorse.model.templates.rules import Rules
from packhorse.model.templates.sizes import check_size, default_resources
from packhorse.model.templates.template import Item

SAMPLE = """<?xml version="1.0" encoding="utf-8"?>
<JobTemplate Name="Rendering" Description="Frames &amp; stills, café" CreateTime="whenever">
  <TemplateItem PropertyName="MaxNodes" Default="2" MinVal="1" MaxVal="6" />
  <TemplateItem PropertyName="isexclusive" Default="false" ValueRange="true, false" ReadOnly="True" />
  <TemplateItem PropertyName="NodeGroups" Default="Farm, Big" ValueRange="" RequiredValues="farm" />
  <TemplateItem PropertyName="Priority" Default="BelowNormal" ValueRange="Lowest,Normal,BelowNormal" />
</JobTemplate>"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_items_are_read_into_normal_form(encoding):
    template = read_template(SAMPLE.encode(encoding)).template
    assert (template.name, template.description) == ("Rendering", "Frames & stills, café")
    assert template.items == {
        "MaxNodes": Item(default="2", min=1, max=6),
        "IsExclusive": Item(default="False", allowed=("True", "False"), read_only=True),
        "NodeGroups": Item(default="Farm,Big", required=("farm",)),
        "ExpandedPriority": Item(default="1000", min=0, max=2000),
    }


def test_a_repeated_item_keeps_the_last_and_says_so():
    file = read_template(
        SAMPLE.replace('"isexclusive"', '"Project"').replace('"NodeGroups"', '"Project"').replace('"farm"', '""')
    )
    assert file.template.items["Project"] == Item(default="Farm, Big")
    assert file.notes == ["Line 5: this Project replaces the earlier one."]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"MaxNodes"', '"MaxNode"', "Line 3: A template has no property 'MaxNode'. Did you mean MaxNodes?"),
        ('MaxVal="6"', 'MaxValue="6"', "Line 3: a TemplateItem has no attribute MaxValue. Did you mean MaxVal?"),
        ('MaxVal="6"', "", "Line 3: MaxNodes needs a Default, a MinVal and a MaxVal"),
        ('MaxVal="6"', 'MaxVal="six"', "Line 3: MaxVal cannot be 'six'"),
        ('MinVal="1"', 'MinVal="-1"', "Line 3: MinVal must be from 0"),
        ('Default="2"', 'Default="7"', "Line 3: The Default of MaxNodes, 7, is outside MinVal 1 to MaxVal 6"),
        ('"true, false"', '"true"', "Line 4: The Default of IsExclusive has 'False', which its ValueRange lacks"),
        ('"farm"', '"Gpu"', "Line 5: The Default of NodeGroups lacks 'Gpu', one of its RequiredValues"),
        ('"Rendering"', '"a/b"', "Line 2: A template cannot be named 'a/b'"),
        ("JobTemplate", "Job", "Line 2: the document is a Job, not a JobTemplate"),
    ],
)
def test_an_error_gives_the_line_and_the_attribute(old, new, message):
    with pytest.raises(InvalidRequest) as refusal:
        read_template(SAMPLE.replace(old, new))
    assert message in str(refusal.value)


VALUES = [
    "",
    " ",
    "0",
    "1",
    "7",
    "4001",
    "2147483647",
    "9" * 30,
    "-1",
    "True",
    "false,TRUE",
    "a",
    "A, b",
    "Node",
    "Union",
]
VALUES += ["Highest", "/bin/x", "cfd:2", "-memory,cores", "a&#10;b", "&lt;&quot;", "İ", "x" * 2000]


def random_document(chance):
    def item():
        sizes = {"MinVal": chance.choice("01"), "MaxVal": chance.choice(["7", "2147483647"])}
        attributes = {"PropertyName": chance.choice([*KINDS, "Priority"]), "Default": chance.choice(VALUES)}
        attributes |= sizes if chance.random() < 0.4 else {}
        for name in chance.sample(
            ["MinVal", "MaxVal", "ValueRange", "RequiredValues", "ReadOnly"], chance.randrange(2)
        ):
            attributes[name] = chance.choice([*VALUES, attributes["Default"]])
        return "<TemplateItem " + " ".join(f'{name}="{value}"' for name, value in attributes.items()) + "/>"

    items = "".join(item() for _ in range(chance.randint(1, 2)))
    document = bytearray(f'<JobTemplate Name="t" Description="{chance.choice(VALUES)}">{items}</JobTemplate>'.encode())
    if chance.random() < 0.1:
        document[chance.randrange(len(document))] = chance.randrange(256)
    return bytes(document)


def test_any_document_is_refused_with_its_line_or_gives_a_usable_template_that_survives_export():
    chance, accepted = random.Random(7), 0
    for _ in range(8000):
        try:
            template = read_template(random_document(chance), fallback_name="t").template
        except InvalidRequest as error:
            assert str(error).startswith("Line ")
            continue
        accepted += 1
        assert read_template(write_template(template)).template == checked_template(template) == template
        rules, tasks = Rules(template.name, template.items), [TaskSpec("true")]
        spec = rules.with_defaults(JobSpec(), ())
        default_resources(rules, None, tasks)
        try:
            rules.check(spec)
            check_size(rules, spec, chance.choice(list(Unit)), tasks, lambda *_: 4)
        except InvalidRequest as error:
            assert str(error).startswith(f"The job template {template.name} allows")
    assert accepted > 300
