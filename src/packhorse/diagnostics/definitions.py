"""The rules of a test's definition, and how its parameters become arguments."""

import re
from collections.abc import Iterable, Mapping

from packhorse.diagnostics import model
from packhorse.diagnostics.model import DiagnosticParameter, DiagnosticTest, ParameterType, Step, StepArgument
from packhorse.model.errors import InvalidRequest, NotFound, at_fault, suggestion
from packhorse.model.spec import grammar
from packhorse.model.spec.checks import check_variables
from packhorse.model.spec.properties import parse_value

_FORMAT_WORD = re.compile(r'(?:"[^"]*"|\S)+')
_FORMAT_FIELD = re.compile(r'\{([01])\}|"')


def check(test: DiagnosticTest) -> None:
    try:
        _check(test)
    except InvalidRequest as error:
        raise InvalidRequest(f"Test {test.alias}: {error}") from None


def find(tests: Iterable[DiagnosticTest], typed: str, company: str = "") -> DiagnosticTest:
    """By its id or alias."""
    known = [test for test in tests if company.lower() in ("", test.company.lower())]
    found = [test for test in known if typed.lower() in (str(test.id), test.alias.lower())]
    if len(found) > 1:
        companies = " and ".join(test.company for test in found)
        raise InvalidRequest(f"{companies} each have a test {typed}. Choose with /company, or give its id.")
    if not found:
        advice = suggestion(typed, (test.alias for test in known)) or " `packhorse test listtests` lists them."
        raise NotFound(f"There is no test {typed!r}{f' of {company}' if company else ''}.{advice}")
    return found[0]


def values_for(test: DiagnosticTest, given: Mapping[str, str]) -> dict[str, str]:
    """Every parameter's value, under its own name. `given` may use any letter case, or the name of the switch."""
    visible = [each for each in test.parameters if each.visible]
    spellings = {each.switch.lower(): each for each in visible} | {each.name.lower(): each for each in visible}
    values = {each.name: each.default for each in test.parameters}
    for name, text in given.items():
        if not name or name.lower() not in spellings:
            names = [each.name for each in visible]
            advice = suggestion(name, names) or f" It has {', '.join(names) or 'none'}."
            raise InvalidRequest(f"The test {test.alias} has no parameter {name!r}.{advice}")
        parameter = spellings[name.lower()]
        with at_fault(parameter.name):
            values[parameter.name] = _value(parameter, text)
    return values


def parameter_named(test: DiagnosticTest, name: str) -> DiagnosticParameter | None:
    return next((each for each in test.parameters if each.name.lower() == name.lower()), None)


def arguments_for(
    test: DiagnosticTest, step: Step, values: Mapping[str, str], overrides: Iterable[StepArgument] = ()
) -> list[str]:
    """The words that follow a step's command: its own arguments, and then the test's parameters."""
    arguments = list(test.steps[step].arguments) if step in test.steps else []
    arguments += (
        StepArgument(name=each.switch or each.name, value=values[each.name], format=each.format)
        for each in test.parameters
        if step in each.steps
    )
    for override in overrides:
        parameter = parameter_named(test, override.name)
        name = parameter.switch if parameter and parameter.switch else override.name
        old = next((each for each in arguments if each.name.lower() == name.lower()), None)
        if old is None:
            arguments.append(override)
        else:
            chosen = old.format if override.format == StepArgument(name="", value="").format else override.format
            arguments[arguments.index(old)] = StepArgument(name=old.name, value=override.value, format=chosen)
    return [word for argument in arguments for word in _words(argument)]


def _words(argument: StepArgument) -> list[str]:
    """The format is split before it is filled, so a value stays one word, whatever it holds."""
    fields = {"0": argument.name, "1": argument.value, None: ""}
    return [_FORMAT_FIELD.sub(lambda found: fields[found[1]], word) for word in _FORMAT_WORD.findall(argument.format)]


def _value(parameter: DiagnosticParameter, text: str) -> str:
    subject = f"The parameter {parameter.name}"
    if parameter.type is ParameterType.BOOLEAN:
        text = str(parse_value(subject, grammar.BOOLEAN, text))
    elif parameter.type is ParameterType.INTEGER:
        number = parse_value(subject, grammar.INTEGER, text)
        if parameter.minimum is not None and number < parameter.minimum:
            raise InvalidRequest(f"{subject} cannot be {number}. The least is {parameter.minimum}.")
        if parameter.maximum is not None and number > parameter.maximum:
            raise InvalidRequest(f"{subject} cannot be {number}. The most is {parameter.maximum}.")
        text = str(number)
    allowed = {each.lower(): each for each in parameter.allowed}
    if allowed and text.lower() not in allowed:
        raise InvalidRequest(f"{subject} cannot be {text!r}. Expected one of {', '.join(parameter.allowed)}.")
    return allowed.get(text.lower(), text)


def _check(test: DiagnosticTest) -> None:
    if test.company.strip().lower() == model.SYSTEM.lower():
        raise InvalidRequest(f"the company {model.SYSTEM} is kept for the built-in tests.")
    if test.alias.isdigit():
        raise InvalidRequest("an alias cannot be a number, which would be taken for an id.")
    if not test.steps.keys() & {Step.PRE, Step.RUN}:
        raise InvalidRequest("it needs a RunStep, or a PreStep that adds tasks to the RunStep's job.")
    for step, definition in test.steps.items():
        if not definition.command.strip():
            raise InvalidRequest(f"its {step} has no Command.")
        check_variables(test.env | definition.env)
    for parameter in test.parameters:
        if parameter_named(test, parameter.name) is not parameter:
            raise InvalidRequest(f"two parameters are named {parameter.name}.")
        _value(parameter, parameter.default)
    if test.judging and (Step.POST in test.steps or Step.RUN not in test.steps):
        raise InvalidRequest("AutoGenerateResult needs a RunStep, and takes the place of the PostStep.")
    if test.judging is model.Judging.COMPARISON and parameter_named(test, test.expected) is None:
        raise InvalidRequest(f"ExpectedValue must be the name of one of its parameters, and {test.expected!r} is not.")
