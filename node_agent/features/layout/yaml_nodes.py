"""Takes values out of YAML's nodes, with errors that name the file and line."""

import difflib
from collections.abc import Sequence

import yaml

from node_agent import yaml_limits
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

Fields = dict[str, yaml.Node]

_MERGE = "tag:yaml.org,2002:merge"
_FLAGS = yaml.constructor.SafeConstructor.bool_values
_MOST_VALUES = 200_000
_REMEDY = "Nothing is changed until the layout file is corrected."


class Reader:
    """A reader of one text, which starts after `offset` lines of its file."""

    def __init__(self, path: str, offset: int = 0, values_so_far: int = 0) -> None:
        self._path = path
        self._offset = offset
        self.values = values_so_far
        """How many values the file has had up to the end of this text."""

    def compose(self, text: str) -> list[yaml.Node]:
        """Return the documents that are not empty."""
        try:
            self.values = yaml_limits.count_values(text, _MOST_VALUES, self.values)
            found = [node for node in yaml.compose_all(text, yaml_limits.LOADER) if node.value]
        except yaml_limits.TooMuchError as error:
            raise self._at(error.line, str(error)) from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            raise self._at(line, f"it is not YAML: {error.problem}") from None
        except (yaml.YAMLError, ValueError, OverflowError):
            raise self._at(0, "it is not YAML") from None
        if not found:
            raise self._at(0, "it is empty")
        return found

    def error(self, node: yaml.Node, problem: str) -> BadInput:
        return self._at(node.start_mark.line, problem)

    def fields(self, node: yaml.Node, allowed: Sequence[str] = (), depth: int = 0) -> Fields:
        """Return a mapping's values by key, with those of `<<` beneath its own."""
        if not isinstance(node, yaml.MappingNode) or depth > 16:
            raise self.error(node, "keys with values are expected here")
        merged = Fields()
        own = Fields()
        for key, value in node.value:
            if key.tag == _MERGE:
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in bases:
                    for name, inherited in self.fields(base, allowed, depth + 1).items():
                        merged.setdefault(name, inherited)
                continue
            name = self.text(key)
            if allowed and name not in allowed:
                near = difflib.get_close_matches(name, allowed, 1)
                hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(allowed)}"
                raise self.error(key, f"{name} is an unknown key; {hint}")
            if name in own:
                raise self.error(key, f"{name} is given twice")
            own[name] = value
        return merged | own

    def items(self, node: yaml.Node, may_be_empty: bool = False) -> list[yaml.Node]:
        if not isinstance(node, yaml.SequenceNode) or not (node.value or may_be_empty):
            raise self.error(node, "a list with entries is expected here")
        return list(node.value)

    def text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
            raise self.error(node, "a single value is expected here")
        return str(node.value).strip()

    def flag(self, node: yaml.Node) -> bool:
        if (value := _FLAGS.get(self.text(node).lower())) is None:
            raise self.error(node, "true or false is expected here")
        return bool(value)

    def number(self, node: yaml.Node, least: int, most: int) -> int:
        text = self.text(node)
        is_number = text.isascii() and text.isdecimal() and len(text) < 5
        if not (is_number and least <= int(text) <= most):
            raise self.error(node, f"a number from {least} to {most} is expected here")
        return int(text)

    def _at(self, line: int, problem: str) -> BadInput:
        place = f"{self._path}:{self._offset + line + 1}"
        return BadInput("LayoutInvalid", f"{place}: {one_line(problem, 300)}", _REMEDY)
